// Kernels that check rocSHMEM's device calls against values worked out without them. `farside check`
// compiles them at run time, and tests/device/checks.cu ahead of time.
#pragma once
#include "rocshmem/rocshmem.hpp"

namespace checks {
using namespace rocshmem;
using namespace farside;

constexpr u32 BLOCKS = 3;
// Each block has three buffers of this size, and a page of words.
constexpr usize BUFFER = 1 << 20, WORDS = 512, ARENA = BLOCKS * (3 * BUFFER + WORDS * 8);

struct Launch {
  // Symmetric, of ARENA bytes, and zeroed.
  u8* arena;
  // The first line whose expectation failed.
  u32* failure;
  // A copy of the world for each block, and the odd PEs in reverse order.
  rocshmem_team_t teams[BLOCKS], odd;
  u32 check, rounds;
};

#define EXPECT(condition) ((condition) ? 0 : atomic_compare(failure, 0, __LINE__))
#define EACH(i, count) for (usize i = thread_index(); i < usize(count); i += block_threads())

// What one block of one PE works with.
struct Rig {
  u32* failure;
  u32 rounds;
  rocshmem_team_t team, odd;
  u8 *a, *b, *c;
  Signal* words;
  int me, pes, next, previous;

  FARSIDE_DEVICE void barrier() const { rocshmem_barrier_wg(team); }
  FARSIDE_DEVICE bool first() const { return thread_index() == 0; }

  // A number that differs with each argument and with the block.
  static FARSIDE_DEVICE u32 mix(u32 pe, u32 round, usize i) {
    const u32 x = (u32(i) + 0x9e3779b9u * (pe + 1) + 0x85ebca6bu * (round + 77 * block_index())) * 0xc2b2ae35u;
    return x ^ x >> 15;
  }

  // Sizes from 0 to `most`, even in their logarithm.
  static FARSIDE_DEVICE usize size(u32 round, usize most) { return mix(0, round, 1) % ((most >> round % 16) + 1); }

  FARSIDE_DEVICE void fill(u8* at, usize bytes, u32 round) const { EACH(i, bytes) at[i] = u8(mix(me, round, i)); }

  // Which group makes a call in a round: the block, its last wave, which may be short, or one thread.
  enum Caller { BY_BLOCK, BY_WAVE, BY_THREAD, BY_OTHERS };
  static FARSIDE_DEVICE Caller caller(u32 round) {
    if (round % 3 == 1) return thread_index() / WAVE == (block_threads() - 1) / WAVE ? BY_WAVE : BY_OTHERS;
    return round % 3 == 0 ? BY_BLOCK : thread_index() == 1 ? BY_THREAD : BY_OTHERS;
  }
#define BY_ANY_GROUP(round, call, ...)                         \
  do {                                                         \
    block_sync();                                              \
    if (caller(round) == BY_BLOCK) call##_wg(__VA_ARGS__);     \
    if (caller(round) == BY_WAVE) call##_wave(__VA_ARGS__);    \
    if (caller(round) == BY_THREAD) call(__VA_ARGS__);         \
    block_sync();                                              \
  } while (0)

  FARSIDE_DEVICE void copies() const {
    for (u32 round = 0; round < rounds; round++) {
      const usize bytes = size(round, round % 3 == 2 ? 20000 : 300000), step = usize(1) << round / 3 % 5;
      const usize from = mix(0, round, 2) % 8 * step, to = mix(0, round, 3) % 8 * step, end = to + bytes + 32;
      fill(a + from, bytes, round);
      EACH(i, end) b[i] = c[i] = 0xee;
      barrier();
      BY_ANY_GROUP(round, rocshmem_putmem, b + to, a + from, bytes, next);
      BY_ANY_GROUP(round, rocshmem_getmem_nbi, c + to, a + from, bytes, next);
      barrier();
      EACH(i, end) {
        EXPECT(b[i] == (i - to < bytes ? u8(mix(previous, round, i - to)) : 0xee));
        EXPECT(c[i] == (i - to < bytes ? u8(mix(next, round, i - to)) : 0xee));
      }
      block_sync();
    }
  }

  FARSIDE_DEVICE void private_memory() const {
    FARSIDE_SHARED int shared[1500];
    int* far = reinterpret_cast<int*>(a);
    short* shorts = reinterpret_cast<short*>(b) + 4 * thread_index();
    double* real = reinterpret_cast<double*>(c) + thread_index();
    short stack[3] = {short(me), short(-1), short(thread_index())};
    EACH(i, 1500) shared[i] = mix(me, 0, i);
    rocshmem_int_put_wg(far, shared, 1500, next);
    rocshmem_short_put(shorts, stack, 3, next);
    rocshmem_char_p(reinterpret_cast<char*>(shorts + 3), 7, next);
    rocshmem_double_p(real, me + 0.5, next);
    barrier();
    EACH(i, 1500) EXPECT(far[i] == int(mix(previous, 0, i)));
    EXPECT(shorts[0] == previous && shorts[1] == -1 && shorts[3] == 7 && *real == previous + 0.5);
    rocshmem_int_get_wg(shared, far, 1500, previous);
    rocshmem_short_get(stack, shorts, 3, previous);
    const int origin = (me + 2 * pes - 2) % pes;
    EACH(i, 1500) EXPECT(shared[i] == int(mix(origin, 0, i)));
    EXPECT(stack[0] == origin && stack[2] == short(thread_index()));
    EXPECT(rocshmem_double_g(real, next) == me + 0.5 && rocshmem_short_g(shorts + 1, next) == -1);
    EXPECT(rocshmem_ptr(far, me) == far && !rocshmem_ptr(stack, me) && !rocshmem_ptr(far, pes));
  }

  // Each round's reads leave the old data in the receiver's caches.
  FARSIDE_DEVICE void data_before_flag() const {
    for (u32 round = 1; round <= 4 * rounds; round++) {
      const usize bytes = 1 + size(round, 30000);
      const u32 way = round / 3 % 4;
      fill(a, bytes, round);
      if (way == 0) BY_ANY_GROUP(round, rocshmem_putmem_signal, b, a, bytes, words, round, ROCSHMEM_SIGNAL_SET, next);
      if (way == 1) BY_ANY_GROUP(round, rocshmem_putmem_signal_nbi, b, a, bytes, words, 1, ROCSHMEM_SIGNAL_ADD, next);
      if (way >= 2) BY_ANY_GROUP(round, rocshmem_putmem_nbi, b, a, bytes, next);
      if (way >= 2 && first()) rocshmem_fence();
      if (way == 2 && first()) rocshmem_ulong_p(words, round, next);
      if (way == 3 && first()) rocshmem_ulong_atomic_inc(words, next);
      if (first()) rocshmem_ulong_wait_until(words, ROCSHMEM_CMP_EQ, round);
      block_sync();
      EACH(i, bytes) EXPECT(b[i] == u8(mix(previous, round, i)));
      EXPECT(rocshmem_signal_fetch_wg(words) == round);
      if (first()) {
        rocshmem_fence();
        rocshmem_ulong_p(words + 1, round, previous);
        rocshmem_ulong_wait_until(words + 1, ROCSHMEM_CMP_GE, round);
      }
    }
  }

  // After a quiet, a third PE that is told of a put finds it at its target.
  FARSIDE_DEVICE void quiet_completes() const {
    const int third = (me + 2) % pes, origin = (me + 2 * pes - 2) % pes;
    for (u32 round = 1; round <= rounds; round++) {
      fill(a, 5000, round);
      rocshmem_putmem_nbi_wg(b, a, 5000, next);
      if (first()) {
        rocshmem_quiet();
        rocshmem_ulong_p(words, round, third);
        rocshmem_ulong_wait_until(words, ROCSHMEM_CMP_EQ, round);
      }
      rocshmem_getmem_wg(c, b, 5000, previous);
      EACH(i, 5000) EXPECT(c[i] == u8(mix(origin, round, i)));
      barrier();
    }
  }

  FARSIDE_DEVICE void atomics() const {
    const u32 threads = block_threads(), all = pes * threads, id = me * threads + thread_index(), last = pes - 1;
    u32 *halves = reinterpret_cast<u32*>(words + 8), *drawn = reinterpret_cast<u32*>(a);
    float* real = reinterpret_cast<float*>(words + 16);
    const u32 ticket = rocshmem_uint_atomic_fetch_inc(halves, last);
    EXPECT(ticket < all);
    rocshmem_uint32_atomic_add(drawn + ticket % all, 1, 0);
    rocshmem_ulong_atomic_add(words, (Signal(1) << 33) + id, 0);
    rocshmem_uint64_atomic_or(words + 1, Signal(1) << id % 50, last);
    rocshmem_ulong_atomic_fetch_xor(words + 2, mix(0, 0, id), 0);
    rocshmem_long_atomic_add(reinterpret_cast<long*>(words + 3), -2, me);
    if (first()) {
      // A lock on the last PE guards a plain counter on the first.
      for (u32 round = 0; round < least(rounds, 50); round++) {
        while (rocshmem_uint_atomic_compare_swap(halves + 2, 0, me + 1, last) != 0) farside::pause();
        rocshmem_ulong_p(words + 4, rocshmem_ulong_g(words + 4, 0) + 1, 0);
        rocshmem_quiet();
        EXPECT(rocshmem_uint_atomic_swap(halves + 2, 0, last) == u32(me + 1));
      }
      rocshmem_float_atomic_set(real, 1.5f, next);
      rocshmem_uint_atomic_set(halves + 5, 0xff0, next);
      rocshmem_fence();
      EXPECT(rocshmem_float_atomic_swap(real, -2.f, next) == 1.5f && rocshmem_float_atomic_fetch(real, next) == -2.f);
      EXPECT(rocshmem_uint_atomic_fetch_and(halves + 5, 0x0ff, next) == 0xff0);
    }
    barrier();
    u32 all_xor = 0;
    for (u32 i = 0; i < all; i++) all_xor ^= mix(0, 0, i);
    EXPECT(long(words[3]) == -2 * long(threads) && halves[1] == 0 && halves[4] == 0 && halves[5] == 0x0f0);
    if (me == 0) EACH(i, all) EXPECT(drawn[i] == 1);
    if (me == 0) EXPECT(words[0] == (Signal(all) << 33) + Signal(all) * (all - 1) / 2 && words[2] == all_xor);
    if (me == 0) EXPECT(words[4] == pes * least(rounds, 50));
    if (u32(me) == last) EXPECT(halves[0] == all && words[1] == (Signal(1) << 50) - 1);
  }

  FARSIDE_DEVICE void waits() const {
    if (!first()) return;
    int* flags = reinterpret_cast<int*>(a);
    const int skip[4] = {1, 0, 0, 1}, none[4] = {1, 1, 1, 1}, values[4] = {0, -5, 9, 0};
    usize found[4] = {};
    rocshmem_int_p(flags + 2, 9, next);
    EXPECT(rocshmem_int_wait_until_any(flags, 4, nullptr, ROCSHMEM_CMP_GT, 0) == 2);
    rocshmem_int_p(flags + 1, -5, previous);
    rocshmem_int_wait_until_all(flags, 4, skip, ROCSHMEM_CMP_NE, 0);
    rocshmem_int_wait_until_all_vector(flags, 4, nullptr, ROCSHMEM_CMP_EQ, values);
    EXPECT(rocshmem_int_wait_until_some(flags, 4, found, nullptr, ROCSHMEM_CMP_LE, 0) == 3 && found[2] == 3);
    EXPECT(rocshmem_int_wait_until_some_vector(flags, 4, found, skip, ROCSHMEM_CMP_GE, values) == 2 && found[0] == 1);
    EXPECT(rocshmem_int_wait_until_any(flags, 4, none, ROCSHMEM_CMP_EQ, 1) == ~usize(0));
    EXPECT(rocshmem_int_wait_until_some(flags, 0, found, nullptr, ROCSHMEM_CMP_EQ, 1) == 0);
    EXPECT(rocshmem_int_test(flags + 1, ROCSHMEM_CMP_LT, 0) && !rocshmem_int_test(flags + 2, ROCSHMEM_CMP_LT, 9));
    EXPECT(rocshmem_uint_test(reinterpret_cast<u32*>(flags + 1), ROCSHMEM_CMP_GT, 9));
  }

  FARSIDE_DEVICE void contexts_and_teams() const {
    FARSIDE_SHARED rocshmem_ctx_t ctx;
    const int odds = pes / 2, mine = me % 2 ? odds - 1 - me / 2 : -1;
    EXPECT(rocshmem_wg_ctx_create(ROCSHMEM_CTX_WG_PRIVATE, &ctx) == 0);
    EXPECT(ctx != ROCSHMEM_CTX_INVALID && ctx != ROCSHMEM_CTX_DEFAULT && rocshmem_ctx_my_pe(ctx) == me);
    rocshmem_wg_ctx_destroy(&ctx);
    EXPECT(rocshmem_team_my_pe(odd) == mine && rocshmem_team_translate_pe(team, me, odd) == mine);
    EXPECT((rocshmem_wg_team_create_ctx(odd, 0, &ctx) == 0) == (mine >= 0));
    if (mine >= 0) {
      EXPECT(rocshmem_ctx_n_pes(ctx) == odds && rocshmem_team_translate_pe(odd, 0, ROCSHMEM_TEAM_WORLD) == 2 * odds - 1);
      if (first()) rocshmem_ctx_ulong_p(ctx, words, me, (mine + 1) % odds);
      rocshmem_ulong_wait_until(words, ROCSHMEM_CMP_NE, 0);
      EXPECT(int(words[0]) == (mine == 0 ? 1 : me + 2));
    }
    if (mine >= 0 && block_index() == 0) {
      int* all = reinterpret_cast<int*>(a);
      rocshmem_ctx_int_fcollect_wg(ctx, odd, all, &me, 1);
      EACH(i, odds) EXPECT(all[i] == 2 * (odds - int(i)) - 1);
    }
    rocshmem_wg_ctx_destroy(&ctx);
  }

  FARSIDE_DEVICE void barriers() const {
    Signal* marks = reinterpret_cast<Signal*>(a);
    for (u32 round = 1; round <= 4 * rounds; round++) {
      EACH(pe, pes) rocshmem_ulong_p(marks + round % 2 * pes + me, round, int(pe));
      BY_ANY_GROUP(round, rocshmem_barrier, team);
      EACH(pe, pes) EXPECT(marks[round % 2 * pes + pe] == round);
      if (round % 5 == 0 && block_index() == 0) rocshmem_wg_sync_all();
    }
  }

  // Nothing else holds the PEs in step here, so a peer's early write would be seen.
  FARSIDE_DEVICE void exchanges() const {
    for (u32 round = 0; round < rounds; round++) {
      // The seventh is a broadcast of two hops.
      const usize most = least(BUFFER / pes - 64, round == 7 ? 150'001 : round % 3 == 2 ? 6000 : 60000);
      const int count = int(round == 7 ? most : size(round, most)), root = round % pes;
      const u32 kind = round / 3 % 3;
      u8 *source = a + round % 2 * (round % 9), *dest = b + round % 2 * (round % 5);
      const usize bytes = kind == 2 ? count : usize(count) * pes;
      fill(source, usize(count) * pes, round);
      EACH(i, bytes + 16) dest[i] = 0xee;
      if (kind == 0) BY_ANY_GROUP(round, rocshmem_uchar_alltoall, team, dest, source, count);
      if (kind == 1) BY_ANY_GROUP(round, rocshmem_uchar_fcollect, team, dest, source, count);
      if (kind == 2) BY_ANY_GROUP(round, rocshmem_uchar_broadcast, team, dest, source, count, root);
      EACH(i, bytes) {
        const usize at = i % count + (kind == 0 ? usize(me) * count : 0);
        EXPECT(dest[i] == u8(mix(kind == 2 ? root : u32(i / count), round, at)));
      }
      EACH(i, 16) EXPECT(dest[bytes + i] == 0xee);
      block_sync();
    }
  }

  // Winds a team's count of rounds on until its flags repeat, with old packets still in its inboxes.
  FARSIDE_DEVICE void flags_wrap() const {
    u32 *rounds_made = &device::team_state(team)->rounds, *all = reinterpret_cast<u32*>(b);
    const u32 start = *rounds_made;
    for (u32 stage = 0; stage < 3; stage++) {
      block_sync();
      if (first()) *rounds_made = stage == 1 ? (1u << 30) - 2 + start % 2 : start + (stage << 30);
      for (u32 round = 0, count = stage == 1 ? 1 : 64; round < (stage == 1 ? 4 : 2); round++) {
        EACH(i, count) reinterpret_cast<u32*>(a)[i] = mix(me, 4 * stage + round, i);
        block_sync();
        rocshmem_uint_fcollect_wg(team, all, reinterpret_cast<u32*>(a), count);
        EACH(i, count * pes) EXPECT(all[i] == mix(u32(i / count), 4 * stage + round, i % count));
      }
    }
  }

  // `input` gives an element from random bits, and `fold` is exact on such elements.
  template <class T, class Input, class Fold, class Call>
  FARSIDE_DEVICE void reduction(u32 rounds, Input input, Fold fold, Call call) const {
    for (u32 round = 0; round < rounds; round++) {
      const int count = int(size(round * 5, round % 3 == 2 ? 6000 : 400000) / sizeof(T));
      T *source = reinterpret_cast<T*>(a) + round % 2, *dest = round % 4 == 3 ? source : reinterpret_cast<T*>(b);
      EACH(i, count) source[i] = input(mix(me, round, i));
      if (first()) dest[count] = T(99);
      block_sync();
      call(round, dest, source, count);
      EACH(i, count) {
        T total = input(mix(0, round, i));
        for (int pe = 1; pe < pes; pe++) total = T(fold(total, input(mix(pe, round, i))));
        EXPECT(dest[i] == total);
      }
      EXPECT(dest[count] == T(99));
      block_sync();
    }
  }

  FARSIDE_DEVICE void sums() const {
    const auto call = [&](u32 round, float* dest, float* source, int count) {
      BY_ANY_GROUP(round, rocshmem_float_sum_reduce, team, dest, source, count);
    };
    reduction<float>(rounds, [](u32 bits) { return bits % 1000 - 499.5f; }, [](float x, float y) { return x + y; }, call);
  }

  FARSIDE_DEVICE void other_reductions() const {
#define REDUCTION(T, name, fold)                                                                                 \
  reduction<T>(4 + rounds / 8, [](u32 bits) { return T(i32(bits)); }, [](T x, T y) { return fold; },             \
               [&](u32, T* dest, T* source, int count) { rocshmem_##name##_reduce_wg(team, dest, source, count); })
    REDUCTION(long, long_min, x < y ? x : y);
    REDUCTION(short, short_prod, x * y);
    REDUCTION(u8, uchar_xor, x ^ y);
    // Brain floats: 256 and 1 make 256 again, but 2 is not lost.
    u16* brain = reinterpret_cast<u16*>(c);
    if (first()) *brain = me == 0 ? 0x4380 : me == 1 ? 0x4000 : 0;
    rocshmem_bfloat16_sum_reduce_wg(team, brain, brain, 1);
    EXPECT(*brain == (pes > 1 ? 0x4381 : 0x4380));
  }
};

#define FARSIDE_CHECKS(X)                                                                                   \
  X(copies) X(private_memory) X(data_before_flag) X(quiet_completes) X(atomics) X(waits) X(contexts_and_teams) \
  X(barriers) X(exchanges) X(flags_wrap) X(sums) X(other_reductions)

#define FARSIDE_CHECK(name) name,
enum class Check { FARSIDE_CHECKS(FARSIDE_CHECK) };
#undef FARSIDE_CHECK

// A function for each check, so that compilers meet them one at a time.
#define FARSIDE_CHECK(name) \
  FARSIDE_COLD void name(Rig rig) { rig.name(); }
FARSIDE_CHECKS(FARSIDE_CHECK)
#undef FARSIDE_CHECK
}  // namespace checks

// A bit for each check that is compiled. Several modules of a few compile sooner than one of all.
#ifndef FARSIDE_CHOSEN_CHECKS
#define FARSIDE_CHOSEN_CHECKS ~0u
#endif

// BLOCKS blocks of at least 50 threads run one check.
FARSIDE_KERNEL(256) farside_check(checks::Launch launch) {
  using namespace checks;
  const int me = rocshmem_my_pe(), pes = rocshmem_n_pes();
  u8* a = launch.arena + block_index() * (ARENA / BLOCKS);
  const Rig rig{launch.failure, launch.rounds, launch.teams[block_index()], launch.odd, a, a + BUFFER, a + 2 * BUFFER,
                reinterpret_cast<Signal*>(a + 3 * BUFFER), me, pes, (me + 1) % pes, (me + pes - 1) % pes};
#define FARSIDE_CHECK(name) \
  if constexpr (FARSIDE_CHOSEN_CHECKS >> u32(Check::name) & 1) launch.check == u32(Check::name) ? name(rig) : void();
  FARSIDE_CHECKS(FARSIDE_CHECK)
#undef FARSIDE_CHECK
}
