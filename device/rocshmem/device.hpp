// What rocSHMEM's calls do in a kernel: check their arguments, call the inner layer, and stop the job
// where that would return a failure.
#pragma once
#include "../farside/team/all_reduce.hpp"
#include "types.hpp"

#if defined(__HIP__)
#define FARSIDE_VARIABLE(space) __attribute__((space))
#elif defined(__CUDACC__)
#define FARSIDE_VARIABLE(space) __##space##__
#else
#define FARSIDE_VARIABLE(space)
#endif

#ifdef FARSIDE_MODULE
// `rocshmem_hipmodule_init` checks the layout and fills in the context's first word.
namespace rocshmem {
extern "C" {
FARSIDE_VARIABLE(device) rocshmem_ctx_t ROCSHMEM_CTX_DEFAULT = {};
FARSIDE_VARIABLE(device) unsigned farside_state_layout = farside::STATE_LAYOUT;
}
}  // namespace rocshmem
#else
// This translation unit's copy, which host.hpp registers. Unlike memory behind a pointer, it is not
// loaded again after each wait.
static FARSIDE_VARIABLE(constant) farside::State farside_state;
#endif

namespace farside::device {
#ifdef FARSIDE_MODULE
FARSIDE_DEVICE Context default_context() { return {rocshmem::ROCSHMEM_CTX_DEFAULT.ctx_opaque, nullptr}; }
FARSIDE_DEVICE const State* state() { return static_cast<const State*>(default_context().ctx_opaque); }
#else
static FARSIDE_DEVICE const State* state() { return &farside_state; }
FARSIDE_DEVICE Context default_context() { return {state()->home, nullptr}; }
#endif

// Holds this thread until the host, which prints the cause, ends the process. So no result of a failed
// call is ever used.
//
// In lockstep, a branch that never returns may be run last, when the other lanes may be waiting for this one.
// So there the loop has a way out, which is never taken.
FARSIDE_DEVICE void park() {
  while (load_relaxed(&state()->counts->stopping) <= 1 || !LOCKSTEP) pause();
}

FARSIDE_DEVICE void stop(Stop why, u64 first, u64 second = 0) {
  if (atomic_exchange(&state()->counts->stopping, 1) == 0) {
    Report* report = state()->report;
    report->values[0] = first, report->values[1] = second;
    // Pairs with the load in the host's `Pe::stopped`.
    store_release(&report->stop, u32(why));
  }
  park();
}

FARSIDE_DEVICE void need(bool ok) {
  if (!ok) park();
}

// As with `assert`, NDEBUG turns the checks of arguments off.
#ifdef NDEBUG
constexpr bool CHECKED = false;
#else
constexpr bool CHECKED = true;
#endif

FARSIDE_DEVICE void check(bool ok, Stop why, u64 first, u64 second = 0) {
  if (CHECKED && !ok) stop(why, first, second);
}

FARSIDE_DEVICE bool in_heap(const void* at, usize bytes) {
  const usize offset = usize(at) - usize(state()->heap), size = state()->heap_bytes;
  return offset <= size && bytes <= size - offset;
}

FARSIDE_DEVICE void check_symmetric(const void* at, usize bytes) {
  check(bytes == 0 || in_heap(at, bytes), Stop::BadAddress, u64(at), bytes);
}

// Its size is 0 if this PE has no such team.
FARSIDE_DEVICE TeamShape shape(TeamHandle team) {
  if (usize(team) == 1) return {0, 1, state()->size, state()->rank};
  return usize(team) - 1 < state()->max_teams ? state()->teams[usize(team) - 1].shape : TeamShape{};
}

FARSIDE_DEVICE TeamState* team_state(TeamHandle team) {
  check(shape(team).size != 0, Stop::BadTeam, u64(team));
  return state()->teams + (usize(team) - 1);
}

FARSIDE_DEVICE Remote target(Context ctx, const void* symmetric, usize bytes, int pe) {
  const TeamShape team = shape(team_of(ctx));
  if (CHECKED && (u32(pe) >= team.size || (bytes && !in_heap(symmetric, bytes)))) {
    const bool bad_pe = u32(pe) >= team.size;
    stop(bad_pe ? Stop::BadRank : Stop::BadAddress, bad_pe ? u64(pe) : u64(symmetric), bad_pe ? team.size : bytes);
  }
  return remote(state(), symmetric, rank_of(team, pe));
}

FARSIDE_DEVICE void* pointer(const void* symmetric, int pe) {
  return u32(pe) < state()->size && in_heap(symmetric, 1) ? remote(state(), symmetric, pe).mapped : nullptr;
}

// A group meets before a copy, so any of its threads may have written the source, and after it.
template <class Group>
FARSIDE_DEVICE void put(Context ctx, void* dest, const void* source, usize bytes, int pe) {
  const Remote to = target(ctx, dest, bytes, pe);
  Group::sync();
  need(farside::put(Group::lanes(), to, source, bytes));
  Group::sync();
}

template <class Group>
FARSIDE_DEVICE void get(Context ctx, void* dest, const void* source, usize bytes, int pe) {
  const Remote from = target(ctx, source, bytes, pe);
  Group::sync();
  need(farside::get(Group::lanes(), dest, from, bytes));
  Group::sync();
}

template <class Group>
FARSIDE_DEVICE void put_signal(Context ctx, void* dest, const void* source, usize bytes, Signal* word, Signal value,
                               int op, int pe) {
  check(u32(op) <= rocshmem::ROCSHMEM_SIGNAL_ADD, Stop::BadOperation, op);
  const Lanes lanes = Group::lanes();
  const Remote to = target(ctx, dest, bytes, pe);
  Group::sync();
  // The last thread has no part in a small copy, and finds the signal meanwhile.
  const bool signals = lanes.index == lanes.count - 1;
  const Remote at = signals ? target(ctx, word, sizeof *word, pe) : to;
  need(farside::put(lanes, to, source, bytes));
  Group::sync();
  if (signals) need(signal(at, op == rocshmem::ROCSHMEM_SIGNAL_ADD ? Rmw::Add : Rmw::Swap, value));
  Group::sync();
}

template <class T>
FARSIDE_DEVICE void put_value(Context ctx, T* dest, T value, int pe) {
  need(store(target(ctx, dest, sizeof value, pe), bit_cast<Word<T>>(value)));
}

template <class T>
FARSIDE_DEVICE T value_of(Reply reply) {
  need(reply.ok);
  return bit_cast<T>(Word<T>(reply.value));
}

template <class T>
FARSIDE_DEVICE T get_value(Context ctx, const T* source, int pe) {
  return value_of<T>(load<Word<T>>(target(ctx, source, sizeof(T), pe)));
}

template <class T>
FARSIDE_DEVICE T atomic(Context ctx, Rmw op, bool fetch, const T* word, T value, T expected, int pe) {
  const Remote at = target(ctx, word, sizeof(T), pe);
  return value_of<T>(farside::atomic(at, op, bit_cast<Word<T>>(value), bit_cast<Word<T>>(expected), fetch));
}

FARSIDE_DEVICE void fence(Context) { farside::fence(); }
FARSIDE_DEVICE void quiet(Context) { need(farside::quiet(state()->proxy, state()->alarm)); }

template <class T>
FARSIDE_DEVICE T peek(const T* at) {
  return bit_cast<T>(load_relaxed(reinterpret_cast<const Word<T>*>(at)));
}

// Gives `value`, which `peek` found, and makes visible what its writer ordered before it.
template <class T>
FARSIDE_DEVICE T acquired(T value) {
  // A loop of tests is a wait too. It has no count, so it looks for one microsecond in each thousand.
  if (state()->proxy && (nanoseconds() >> 10) % 1024 == 0) look(state()->alarm);
  fence_acquire();
  return value;
}

FARSIDE_DEVICE Compare comparison(int cmp) {
  check(u32(cmp) <= rocshmem::ROCSHMEM_CMP_LE, Stop::BadOperation, cmp);
  return Compare(cmp);
}

template <class Ready>
FARSIDE_DEVICE void await(Ready ready) {
  need(farside::await<true>(state()->alarm, ready));
}

// The first thread's `make()`, for every thread of the block.
template <class Make>
FARSIDE_DEVICE u64 from_first_thread(Make make) {
  FARSIDE_SHARED u64 value;
  block_sync();
  if (thread_index() == 0) value = make();
  block_sync();
  return value;
}

// A context holds nothing, since every thread reaches every PE. It is only counted against the limit.
FARSIDE_DEVICE int create_context(TeamHandle team, Context* ctx) {
  const bool made = from_first_thread([=] {
    if (shape(team).size == 0) return false;
    if (atomic_add(&state()->counts->contexts, 1) < state()->max_contexts) return true;
    atomic_add(&state()->counts->contexts, ~0u);
    store_relaxed(&state()->report->out_of_contexts, 1);
    return false;
  });
  *ctx = made ? Context{default_context().ctx_opaque, team} : Context{};
  block_sync();
  return !made;
}

FARSIDE_DEVICE void destroy_context(const Context* ctx) {
  block_sync();
  if (thread_index() == 0 && ctx->team_opaque) {
    if (state()->proxy) quiet(*ctx);
    atomic_add(&state()->counts->contexts, ~0u);
  }
  block_sync();
}

FARSIDE_DEVICE void exit_job(int status) { stop(Stop::Exit, u32(status)); }

template <class Group>
FARSIDE_DEVICE void sync(Context, TeamHandle team) {
  need(farside::sync<Group>(state(), team_state(team)));
}

template <class Group>
FARSIDE_DEVICE void barrier(Context, TeamHandle team) {
  need(farside::barrier<Group>(state(), team_state(team)));
}

template <class Group>
FARSIDE_DEVICE void broadcast(Context, TeamHandle team, void* dest, const void* source, usize bytes, int root) {
  TeamState* members = team_state(team);
  check(u32(root) < shape(team).size, Stop::BadRank, root, shape(team).size);
  check_symmetric(dest, bytes);
  need(farside::broadcast<Group>(state(), members, dest, source, bytes, root));
}

template <class Group>
FARSIDE_DEVICE void all_to_all(Context, TeamHandle team, void* dest, const void* source, usize bytes) {
  check_symmetric(dest, bytes * shape(team).size);
  need(farside::all_to_all<Group>(state(), team_state(team), dest, source, bytes));
}

template <class Group>
FARSIDE_DEVICE void all_gather(Context, TeamHandle team, void* dest, const void* source, usize bytes) {
  check_symmetric(dest, bytes * shape(team).size);
  need(farside::all_gather<Group>(state(), team_state(team), dest, source, bytes));
}

template <class T, int OP>
struct FoldOf : Just<Arithmetic<T, OP == rocshmem::ROCSHMEM_SUM   ? Op::Sum
                                   : OP == rocshmem::ROCSHMEM_MAX ? Op::Max
                                   : OP == rocshmem::ROCSHMEM_MIN ? Op::Min
                                                                  : Op::Prod>> {};
template <class T> struct FoldOf<T, rocshmem::ROCSHMEM_AND> : Just<Bitwise<Rmw::And>> {};
template <class T> struct FoldOf<T, rocshmem::ROCSHMEM_OR> : Just<Bitwise<Rmw::Or>> {};
template <class T> struct FoldOf<T, rocshmem::ROCSHMEM_XOR> : Just<Bitwise<Rmw::Xor>> {};

template <class Group, class T, int OP>
FARSIDE_DEVICE int all_reduce(Context, TeamHandle team, void* dest, const void* source, int count) {
  const usize bytes = usize(count) * sizeof(T);
  check_symmetric(dest, bytes);
  need(farside::all_reduce<typename FoldOf<T, OP>::Type, Group>(state(), team_state(team), dest, source, bytes));
  return rocshmem::ROCSHMEM_SUCCESS;
}
}  // namespace farside::device
