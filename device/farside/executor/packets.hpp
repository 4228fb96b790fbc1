// Runs a plan of packets, in the form of a `Burst`.
//
// A packet is 8 bytes of data as two 8-byte stores, each with the call's tag in its upper half. It
// needs no fence: whoever sees the tag has the data. A thread handles the same word of every slice,
// so it needs no other thread of its rank, in place either.
//
// A small call takes as long as this code does, so it is unrolled over the peers and has no branch
// for any of them.
#pragma once
#include "call.hpp"

namespace farside {
// `WAYS` is `NEAR`, or 1 for a message. `WHOLE` promises aligned words of 8 bytes.
template <class T, u32 WAYS, bool WHOLE>
struct Packets {
  const Call<T, true>& call;
  const Burst& burst;
  // Counted over the track's blocks, without their clerks.
  const Crew crew;

// Runs the statement for each of the burst's ways, stopping early in a small team.
#define FARSIDE_EACH(i) \
  FARSIDE_UNROLL        \
  for (u32 i = 0; i < WAYS && !((i == 2 || i == 4) && i >= call.launch.size); i++)

  FARSIDE_DEVICE u32 position(u32 i) const { return WAYS == 1 ? call.task.peer : i; }
  FARSIDE_DEVICE u32 tag() const { return u32(call.sequence) | 1u << 31; }
  FARSIDE_DEVICE u32 packet_at(u32 ring, u32 at) const { return call.area(ring) + u32(sizeof(Area)) + call.cell() * burst.send.cell + 2 * at; }
  FARSIDE_DEVICE Pair packet(u64 word) const { return {u32(word) | u64(tag()) << 32, word >> 32 | u64(tag()) << 32}; }

  FARSIDE_DEVICE bool has(const Sweep& sweep, u32 i, u32 at) const { return sweep.offsets[position(i)] + at < sweep.total; }
  FARSIDE_DEVICE Place place(const Sweep& sweep, u32 i, u32 at) const {
    const u32 offset = sweep.offsets[position(i)];
    return {sweep.buffer + (offset + at), has(sweep, i, at), least(sweep.total - offset, sweep.bytes) - at};
  }

  FARSIDE_DEVICE void load(u64 (&words)[WAYS], const Sweep& sweep, u32 at) const {
    if (WHOLE) {
      FARSIDE_EACH(i) words[i] = load_word<true>(place(sweep, i, at));
    } else if (WAYS == 1 || sweep.total == sweep.bytes) {
      // All ways that have a word have the same.
      const u64 word = load_word<false>({sweep.buffer + at, at < sweep.bytes, sweep.bytes - at});
      FARSIDE_EACH(i) words[i] = word;
    } else if (((usize(sweep.buffer) | sweep.bytes | sweep.total) & 3) == 0) {
      FARSIDE_EACH(i) words[i] = load_units<u32>(place(sweep, i, at));
    } else {
      FARSIDE_EACH(i) words[i] = load_units<u8>(place(sweep, i, at));
    }
  }

  // Waits for the packet at `at` from each way that is `expected`. The other words are 0.
  template <class Expected>
  FARSIDE_DEVICE bool receive(u64 (&words)[WAYS], u32 at, Expected expected) const {
    Pair held[WAYS] = {};
    FARSIDE_EACH(i) held[i].low = held[i].high = expected(i) ? 0 : u64(tag()) << 32;
    const auto missing = [&](u32 i) { return u32(held[i].low >> 32) != tag() || u32(held[i].high >> 32) != tag(); };
    const bool arrived = wait_until(call.launch.alarm, [&] {
      bool any = false;
      FARSIDE_EACH(i) load_pair_if(missing(i), call.launch.inboxes[position(i)] + at, held[i]);
      FARSIDE_EACH(i) any |= missing(i);
      return !any;
    });
    FARSIDE_UNROLL
    for (u32 i = 0; i < WAYS; i++) words[i] = u32(held[i].low) | held[i].high << 32;
    call.require(arrived);
    return arrived;
  }

  // Sends, and copies what stays. `number` sets the call's number once the first loads are under
  // way, in every thread, and says whether to go on.
  template <class Number>
  FARSIDE_DEVICE void send(Number number) const {
    const Sweep& sweep = burst.send;
    u32 at = crew.thread * 8 < sweep.bytes ? crew.thread * 8 : NO_WAY;
    FARSIDE_NO_UNROLL
    do {
      u64 words[WAYS] = {};
      load(words, sweep, at);
      if (!number()) return;
      const u32 to = packet_at(sweep.ring, at);
      FARSIDE_EACH(i) store_pair_if(has(sweep, i, at), call.launch.outboxes[position(i)] + to, packet(words[i]));
    } while ((at += crew.threads * 8) < sweep.bytes);
    FARSIDE_NO_UNROLL
    for (at = crew.thread * 8; WAYS > 1 && at < burst.copied; at += crew.threads * 8) {
      const u64 word = load_word<WHOLE>({burst.copy_from + at, true, burst.copied - at});
      store_word<WHOLE>({burst.copy_to + at, true, burst.copied - at}, word);
    }
  }

  FARSIDE_DEVICE bool fold(const u64* factors) const {
    const Rule rule = call.rule(burst.flags, factors);
    const u32 me = call.launch.me, size = call.launch.size;
    FARSIDE_NO_UNROLL
    for (u32 at = crew.thread * 8; WAYS > 1 && at < burst.folded; at += crew.threads * 8) {
      u64 word = load_word<WHOLE>({burst.source + at, bool(burst.source), burst.folded - at}), words[WAYS];
      if (!receive(words, packet_at(0, at), [&](u32 i) { return burst.sources >> i & 1; })) return false;
      Accumulator<T, u64> sum = {};
      if (burst.source && rule.op == Op::Sum) {
        FARSIDE_EACH(i) if (i < size) fold_in(sum, i == me ? word : words[i], i == 0, i, Rule{Op::Sum, false, false, 0, 0, nullptr});
        word = sum.bits();
      } else if (burst.source) {
        FARSIDE_EACH(i) if (i < size) fold_in(sum, i == me ? word : words[i], i == 0, i, rule);
        word = result_of(sum, rule);
      } else {
        // A relay has one source, whose bits it keeps.
        FARSIDE_EACH(i) word |= words[i];
      }
      if (burst.dests) {
        FARSIDE_EACH(i) store_pair_if(burst.dests >> i & 1, call.launch.outboxes[i] + packet_at(1, at), packet(word));
      }
      store_word<WHOLE>({burst.dest + at, bool(burst.dest), burst.folded - at}, word);
    }
    return true;
  }

  FARSIDE_DEVICE void gather() const {
    const Sweep& sweep = burst.gather;
    FARSIDE_NO_UNROLL
    for (u32 at = crew.thread * 8; at < sweep.bytes; at += crew.threads * 8) {
      u64 words[WAYS];
      if (!receive(words, packet_at(sweep.ring, at), [&](u32 i) { return has(sweep, i, at); })) return;
      FARSIDE_EACH(i) if (WHOLE || has(sweep, i, at)) store_word<WHOLE>(place(sweep, i, at), words[i]);
    }
  }
#undef FARSIDE_EACH
};
}  // namespace farside
