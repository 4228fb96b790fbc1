// Copies between any two addresses, by any number of threads.
#pragma once
#include "platform.hpp"

namespace farside {
// Loads every `ROW`th of `left` units, `DEPTH` at most, and then stores them. They are held in arguments,
// since AMD's compiler makes many copies of an array that is filled under conditions.
// A `Held` that is wider than a unit takes the next one too, and the source starts `shift` bits into it.
template <class T, class Held, u32 ROW, u32 DEPTH, class... All>
FARSIDE_DEVICE void copy_column(Unit<T>* out, const Unit<T>* in, u32 left, u32 shift, All... held) {
  constexpr bool SHIFTS = sizeof(Held) > sizeof(T);
  if constexpr (sizeof...(held) < DEPTH) {
    constexpr u32 AT = sizeof...(held) * ROW;
    Held next{};
    if (AT < left) {
      next = in[AT].bits;
      if constexpr (SHIFTS) next |= Held(in[AT + 1].bits) << 8 * sizeof(T);
    }
    copy_column<T, Held, ROW, DEPTH>(out, in, left, shift, held..., next);
  } else {
    u32 at = 0;
    if constexpr (SHIFTS) ((at < left ? void(out[at].bits = T(held >> shift)) : void(), at += ROW), ...);
    else ((at < left ? void(out[at].bits = held) : void(), at += ROW), ...);
  }
}

// Copies `count` units to an aligned place. Each `ROW` threads take a tile of `DEPTH` rows at a time, so a thread has
// `DEPTH` loads in flight at constant offsets, which need no registers.
template <class T, class Held, u32 ROW, u32 DEPTH>
FARSIDE_DEVICE void copy_tiles(u8* to, const u8* from, usize count, u32 thread, u32 threads) {
  if (thread / ROW >= threads / ROW) return;
  const u32 skew = sizeof(Held) > sizeof(T) ? usize(from) % sizeof(T) : 0;
  FARSIDE_NO_UNROLL
  for (usize at = thread / ROW * ROW * DEPTH + thread % ROW; at < count; at += threads / ROW * ROW * DEPTH) {
    auto* out = reinterpret_cast<Unit<T>*>(to) + at;
    auto* in = reinterpret_cast<const Unit<T>*>(from - skew) + at;
    copy_column<T, Held, ROW, DEPTH>(out, in, u32(least(count - at, ROW * DEPTH)), 8 * skew);
  }
}

template <class T, u32 DEPTH, class Held = T>
FARSIDE_DEVICE void copy_units(u8* to, const u8* from, usize count, u32 thread, u32 threads) {
  if (threads >= 32) copy_tiles<T, Held, 32, DEPTH>(to, from, count, thread, threads);
  else copy_tiles<T, Held, 1, 4>(to, from, count, thread, threads);
}

// Makes the copy if it is whole aligned units, and at most one for each thread.
template <class T>
FARSIDE_DEVICE bool copy_one_each(u8* to, const u8* from, usize bytes, u32 thread, u32 threads) {
  if (u32(usize(to) | usize(from) | bytes) % sizeof(T) != 0 || bytes > threads * u32(sizeof(T))) return false;
  if (thread * u32(sizeof(T)) < u32(bytes)) {
    reinterpret_cast<Unit<T>*>(to)[thread].bits = reinterpret_cast<const Unit<T>*>(from)[thread].bits;
  }
  return true;
}

// This thread's share of a copy that `threads` threads make together, in the widest units that the
// two addresses allow, and at least words. Touches no byte outside either range, and orders nothing.
FARSIDE_DEVICE void copy(void* dest, const void* source, usize bytes, u32 thread, u32 threads) {
  u8* to = static_cast<u8*>(dest);
  const u8* from = static_cast<const u8*>(source);
  // A small copy's time goes on instructions, each of which waits for the last.
  if (copy_one_each<Quad>(to, from, bytes, thread, threads) || copy_one_each<u64>(to, from, bytes, thread, threads) ||
      copy_one_each<u32>(to, from, bytes, thread, threads)) {
    return;
  }
  // A few words for each thread are in flight at once, with no bytes left over.
  const u32 odd = u32(usize(to) | usize(from) | bytes) % 16;
  if (odd && odd % 4 == 0 && bytes <= threads * 32) return copy_units<u32, 8>(to, from, bytes / 4, thread, threads);
  const usize skew = usize(to) ^ usize(from);
  // Shifted words take up to 3 bytes from either side, which must lie in the range too.
  const usize unit = skew % 16 == 0 && bytes >= 16 ? 16 : 4, margin = skew % 4 ? 3 : 0;
  // Stores that straddle cache lines cost a long copy a fifth of its speed; loads that do cost nothing.
  const usize grain = threads >= 32 && bytes >= 32768 ? 128 : unit;
  const usize head = least(bytes, margin + ((0 - usize(to) - margin) & (grain - 1)));
  const usize body = (bytes - least(bytes, head + margin)) & ~(unit - 1);
  if (unit == 16) copy_units<Quad, 8>(to + head, from + head, body / 16, thread, threads);
  else if (!margin) copy_units<u32, 32>(to + head, from + head, body / 4, thread, threads);
  else copy_units<u32, 16, u64>(to + head, from + head, body / 4, thread, threads);
  FARSIDE_NO_UNROLL
  for (usize i = thread; i < bytes - body; i += threads) {
    const usize at = i < head ? i : i + body;
    to[at] = from[at];
  }
}
}  // namespace farside
