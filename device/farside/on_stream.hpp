// The kernel behind stream-ordered puts, gets, atomics, signals and waits.
#pragma once
#include "remote.hpp"

namespace farside {
// Only a launch of one block may signal. A failure shows in the world's health, not here.
FARSIDE_DEVICE void run_on_stream(const StreamCall& call) {
  const Lanes grid{block_index() * block_threads() + thread_index(), block_count() * block_threads()};
  if (call.deed == Deed::Get) get(grid, call.local, call.data, call.bytes);
  if (call.deed == Deed::Put && call.bytes) put(grid, call.data, call.local, call.bytes);
  block_sync();
  if (grid.index != 0) return;

  u64* local = reinterpret_cast<u64*>(call.local);
  if (call.deed == Deed::Put && call.atomic != Rmw::Load) {
    // The signal may be mapped although the data is not, in another segment.
    if (call.word.mapped && call.data.proxy && !call.data.mapped) quiet(call.data.proxy, call.data.alarm);
    signal(call.word, call.atomic, call.value);
  } else if (call.deed == Deed::Atomic) {
    const Reply old = call.bytes == 4 ? atomic<u32>(call.word, call.atomic, u32(call.value), u32(call.expected), true)
                                      : atomic<u64>(call.word, call.atomic, call.value, call.expected, true);
    if (local) *local = old.value;
  } else if (call.deed == Deed::Wait) {
    await<true>(call.word.alarm, [&] { return compare(load_relaxed(local), call.compare, call.value); });
  } else if (call.deed == Deed::Quiet) {
    quiet(call.word.proxy, call.word.alarm);
  }
}
}  // namespace farside

FARSIDE_KERNEL(512) farside_on_stream(FARSIDE_ARGUMENT farside::StreamCall call) { farside::run_on_stream(call); }
