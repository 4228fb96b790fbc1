// Waits that end when the world fails.
#pragma once
#include "courier.hpp"
#include "shared/alarm.hpp"

namespace farside {
// The abort word is across the bus, so it is read rarely: every few milliseconds on a GPU.
#if defined(__CUDACC__) || defined(__HIP__)
constexpr u32 SPINS_PER_LOOK = 1 << 14;
#else
constexpr u32 SPINS_PER_LOOK = 1 << 4;
#endif

// What a long wait does now and then. True if the world has failed.
FARSIDE_COLD bool look(const Alarm* alarm) {
  const bool failed = load_relaxed(&alarm->abort);
  if (const u64 desk = load_relaxed(&alarm->courier)) stand_in(reinterpret_cast<CourierDesk*>(desk));
  return failed;
}

// Spins until `ready()` (true) or until the world has failed (false). Orders nothing by itself.
template <class Ready>
FARSIDE_DEVICE bool wait_until(const Alarm* alarm, Ready ready) {
  FARSIDE_NO_UNROLL
  for (u32 spins = 1;; spins++) {
    // What arrived before the failure still counts.
    const bool failed = spins % SPINS_PER_LOOK == 0 && look(alarm);
    if (ready()) return true;
    if (failed) return false;
    pause();
  }
}

// The same, for a wait of which no count tells the host. Each look shows its watch for stalls when the first one was.
template <class Ready>
FARSIDE_DEVICE bool wait_in_view(const Alarm* alarm, Ready ready) {
  // A loop of its own, so that a short wait does not branch round the looks.
  FARSIDE_NO_UNROLL
  for (u32 spins = 0; spins < SPINS_PER_LOOK; spins++, pause())
    if (ready()) return true;
  const u32 began = load_relaxed(&alarm->epoch) + 1;
  FARSIDE_NO_UNROLL
  for (u32 spins = 0;; spins++, pause()) {
    const bool looks = spins % SPINS_PER_LOOK == 0, failed = looks && look(alarm);
    if (ready()) return true;
    if (failed) return false;
    if (looks && load_relaxed(&alarm->oldest_wait) - 1 >= began) store_relaxed(const_cast<u32*>(&alarm->oldest_wait), began);
  }
}
}  // namespace farside
