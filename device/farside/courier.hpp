// Makes the copies that the host leaves at a desk. src/memory/courier.rs says why kernels do that.
#pragma once
#include "move.hpp"
#include "shared/courier.hpp"

namespace farside {
// Copies come in runs, so whoever has made one looks so often for the next. A run ends, or no stream would ever be idle.
constexpr u32 COURIER_LOOKS = 64, COURIER_RUN = 256;

// The number of an open copy, which this thread has now taken on; else 0.
FARSIDE_DEVICE u32 take_copy(CourierDesk* desk, u32 looks) {
  FARSIDE_NO_UNROLL
  for (; looks; looks--, pause()) {
    // Pairs with the host's store.
    const u32 taken = load_relaxed(&desk->taken), asked = load_acquire(&desk->asked);
    if (i32(asked - taken) <= 0 || atomic_compare(&desk->taken, taken, asked) != taken) continue;
    // Pairs with the fence in `withdraw`: one side sees the other.
    fence_release(), fence_acquire();
    if (i32(load_relaxed(&desk->withdrawn) - asked) < 0) return asked;
    store_relaxed(&desk->declined, asked);
  }
  return 0;
}

template <class T>
FARSIDE_DEVICE u32 copy_unit(u8* to, const u8* from, u32 left) {
  return left >= sizeof(T) && copy_one_each<T>(to, from, sizeof(T), 0, 1) ? sizeof(T) : 0;
}

// Slow, but every kernel that waits must have registers for it. A word arrives undivided.
FARSIDE_DEVICE void copy_alone(u8* to, const u8* from, u32 left) {
  FARSIDE_NO_UNROLL
  for (u32 step; left; to += step, from += step, left -= step) {
    step = copy_unit<Quad>(to, from, left);
    if (!step) step = copy_unit<u64>(to, from, left);
    if (!step) step = copy_unit<u32>(to, from, left);
    if (!step) step = copy_unit<u16>(to, from, left);
    if (!step) step = copy_unit<u8>(to, from, left);
  }
}

// For one thread of a kernel that has waited long, perhaps for this very copy.
FARSIDE_DEVICE void stand_in(CourierDesk* desk) {
  if (!load_relaxed(&desk->overdue)) return;
  FARSIDE_NO_UNROLL
  for (u32 made = 0, number; made < COURIER_RUN && (number = take_copy(desk, made ? COURIER_LOOKS : 1)); made++) {
    copy_alone(reinterpret_cast<u8*>(desk->to), reinterpret_cast<u8*>(desk->from), desk->bytes);
    // Pairs with the host's load.
    store_release(&desk->done, number);
  }
}

FARSIDE_DEVICE void courier(CourierDesk* desk) {
  FARSIDE_SHARED u32 number;
  const bool first = thread_index() == 0;
  if (first) store_relaxed(&desk->awake, 1), store_relaxed(&desk->overdue, 0);
  FARSIDE_NO_UNROLL
  for (u32 made = 0; made < COURIER_RUN; made++) {
    if (first) number = take_copy(desk, made ? COURIER_LOOKS : 1);
    block_sync();
    if (!number) break;
    const u32 bytes = desk->bytes;
    u8 *const to = reinterpret_cast<u8*>(desk->to), *const from = reinterpret_cast<u8*>(desk->from);
    if (bytes > 8) copy(to, from, bytes, thread_index(), block_threads());
    else if (first) copy_alone(to, from, bytes);
    block_sync();
    // Pairs with the host's load, and covers the whole block through the sync before it.
    if (first) store_release(&desk->done, number);
  }
  if (first) store_relaxed(&desk->awake, 0);
}
}  // namespace farside
