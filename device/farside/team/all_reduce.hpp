// All-reduce inside a kernel, with the bits that the library's other collectives give.
//
// `dest` is symmetric, may be `source`, and is written only once its owner has called.
#pragma once
#include "../reduce.hpp"
#include "exchange.hpp"

namespace farside {
// A fold has `start(bits)`, which gives an accumulator, and `step(accumulator, bits)`.
template <class T, Op OP>
struct Arithmetic {
  template <class Bits>
  static FARSIDE_DEVICE Accumulator<T, Bits> start(Bits bits) {
    return Accumulator<T, Bits>::of(bits);
  }
  template <class Bits>
  static FARSIDE_DEVICE void step(Accumulator<T, Bits>& total, Bits bits) {
    total.template fold_as<OP>(start(bits));
  }
};

// `OP` is And, Or or Xor, which need no element type.
template <Rmw OP>
struct Bitwise : Arithmetic<u64, Op::Sum> {
  template <class Bits>
  static FARSIDE_DEVICE void step(Accumulator<u64, Bits>& total, Bits bits) {
    const Accumulator<u64, Bits> next = start(bits);
    FARSIDE_UNROLL
    for (u32 i = 0; i < sizeof bits / 8; i++) {
      const u64 a = total.value[i], b = next.value[i];
      total.value[i] = OP == Rmw::And ? a & b : OP == Rmw::Or ? a | b : a ^ b;
    }
  }
};

// Folds `count` values from the left. `fetch(batch, first)` gives those from `first` on.
template <class Fold, class Bits, class Fetch>
FARSIDE_DEVICE Bits fold_in_batches(u32 count, Fetch fetch) {
  auto total = Fold::start(Bits{});
  FARSIDE_NO_UNROLL
  for (u32 first = 0; first < count; first += ROUND_BATCH) {
    Bits batch[ROUND_BATCH] = {};
    fetch(batch, first);
    FARSIDE_UNROLL
    for (u32 i = 0; i < ROUND_BATCH; i++) {
      if (first + i == 0) total = Fold::start(batch[i]);
      else if (first + i < count) Fold::step(total, batch[i]);
    }
  }
  return total.bits();
}

// Every member sends all it has to all, and folds all. A team that is `direct` is on one node.
template <class Fold, class Group>
FARSIDE_DEVICE bool reduce_in_a_round(const Round<Group>& round, u8* dest, const u8* source, u32 bytes) {
  const Lanes lanes = Group::lanes();
  const u32 members = round.shape.size;
  bool ok = true;
  FARSIDE_NO_UNROLL
  for (u32 packet = lanes.index; packet < round.packets; packet += lanes.count) {
    const u64 bits = read_packet(source + packet * 8, bytes - packet * 8);
    for (u32 step = 1; step <= members; step++) round.send(member_after(round.shape, step), packet, bits);
  }
  FARSIDE_NO_UNROLL
  for (u32 packet = lanes.index; packet < round.packets; packet += lanes.count) {
    const u64 total = fold_in_batches<Fold, u64>(members, [&](u64(&batch)[ROUND_BATCH], u32 first) {
      const auto place = [&](u32 i) { return (first + i) * round.packets + packet; };
      ok = ok && round.receive(batch, [&](u32 i) { return first + i < members; }, place);
    });
    if (ok) write_packet(dest + packet * 8, bytes - packet * 8, total);
  }
  round.end();
  return ok;
}

// Folds the members' slices, each `pitch` vectors after the last, into the first, in the team's order.
template <class Fold>
FARSIDE_DEVICE void fold_slices(Lanes lanes, const u32* run, Vec* slices, u32 pitch, u32 vectors) {
  FARSIDE_NO_UNROLL
  for (u32 count = *run; count; run += 1 + count, count = *run) {
    FARSIDE_NO_UNROLL
    for (u32 at = lanes.index; at < vectors; at += lanes.count) {
      slices[run[1] * pitch + at] = fold_in_batches<Fold, Vec>(count, [&](Vec(&batch)[ROUND_BATCH], u32 first) {
        FARSIDE_UNROLL
        for (u32 i = 0; i < ROUND_BATCH; i++) {
          if (first + i < count) batch[i] = slices[run[1 + first + i] * pitch + at];
        }
      });
    }
  }
}

// Reduce-scatter into the members' bulk buffers and all-gather from them, a buffer's worth at a time.
template <class Fold, class Group>
FARSIDE_DEVICE bool reduce_in_slices(const State* state, TeamState* team, u8* dest, const u8* source, usize bytes) {
  const u32 members = team->shape.size, me = team->shape.rank;
  const u32 most = u32(state->bulk_bytes) / sizeof(Vec) / members * members * sizeof(Vec);
  u8* bulk = team->area + SYNC_BYTES + 2 * INBOX_BYTES;
  bool ok = true;
  FARSIDE_NO_UNROLL
  for (usize done = 0; done < bytes; done += most) {
    const u32 piece = u32(least(bytes - done, most)), pitch = (piece - 1) / sizeof(Vec) / members + 1;
    const u32 slice = pitch * sizeof(Vec);
    const auto length = [&](u32 member) { return ok ? least(slice, piece - least(piece, member * slice)) : 0; };
    // Both halves are one loop, so that a user's kernel holds one copy of their code.
    FARSIDE_NO_UNROLL
    for (u32 gather = 0; gather < 2; gather++) {
      if (gather) fold_slices<Fold>(Group::lanes(), team->folds, reinterpret_cast<Vec*>(bulk), pitch, (length(me) + 15) / 16);
      Group::sync();
      const auto from = [&](u32 member) { return gather ? bulk : source + done + member * slice; };
      const auto part = [&](u32 member) { return length(gather ? me : member); };
      const auto to = [&](u32) { return (gather ? dest + done : bulk) + me * slice; };
      ok = put_to_all<Group>(state, team, to, from, part) && ok;
    }
  }
  return ok;
}

// `Fold` is such as `Arithmetic<float, Op::Sum>`, `Arithmetic<Bf16, Op::Max>` or `Bitwise<Rmw::Xor>`.
template <class Fold, class Group>
FARSIDE_DEVICE bool all_reduce(const State* state, TeamState* team, void* dest, const void* source, usize bytes) {
  if (bytes == 0) return true;
  const TeamState seen = *team;
  u8* to = static_cast<u8*>(dest);
  const u8* from = static_cast<const u8*>(source);
  if (!Round<Group>::fits(seen, bytes)) return reduce_in_slices<Fold, Group>(state, team, to, from, bytes);
  return reduce_in_a_round<Fold>(Round<Group>::begin(state, team, seen, u32(bytes)), to, from, u32(bytes));
}
}  // namespace farside
