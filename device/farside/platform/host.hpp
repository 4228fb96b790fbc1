// The platform for tests without a GPU. A block is one thread, whose lanes are fibers that the test
// rig switches between.
#pragma once

#define FARSIDE_DEVICE inline
#define FARSIDE_EITHER inline
#define FARSIDE_COLD inline
#define FARSIDE_APART inline
#define FARSIDE_SHARED static thread_local
#define FARSIDE_UNROLL
#define FARSIDE_NO_UNROLL
#define FARSIDE_KERNEL(threads) extern "C" void
#define FARSIDE_ARGUMENT const
#define FARSIDE_IN_PLACE(only_parameter) only_parameter
#define FARSIDE_GLOBAL(T, at) (at)
#ifndef FARSIDE_HOST_WAVE
#define FARSIDE_HOST_WAVE 32
#endif

#include "builtins.hpp"

extern "C" {
struct FarsideLane {
  unsigned thread, threads, block, blocks;
};
const FarsideLane* farside_lane();
void farside_pause();
unsigned long long farside_nanoseconds();
void farside_block_sync();
void farside_wave_sync(unsigned width);
}

namespace farside {
constexpr u32 WAVE = FARSIDE_HOST_WAVE;
constexpr bool LOCKSTEP = false;
using Quad = Vec;

inline u32 thread_index() { return farside_lane()->thread; }
inline u32 block_threads() { return farside_lane()->threads; }
inline u32 block_index() { return farside_lane()->block; }
inline u32 block_count() { return farside_lane()->blocks; }
inline void block_sync() { farside_block_sync(); }
inline void wave_sync() { farside_wave_sync(WAVE); }
inline void pause() { farside_pause(); }
inline u64 nanoseconds() { return farside_nanoseconds(); }

inline Vec load_once(const void* at) { return *static_cast<const Vec*>(at); }
inline void store_once(void* at, Vec v) { *static_cast<Vec*>(at) = v; }
inline void store_kept(void* at, Vec v) { store_once(at, v); }
}  // namespace farside
