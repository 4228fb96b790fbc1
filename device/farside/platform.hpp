// All that differs between NVIDIA, AMD and the host build. No vendor or standard header is needed.
//
// Each platform defines, in namespace farside:
//   who      WAVE, thread_index, block_threads, block_index, block_count (all flattened);
//            assume_flat promises a launch of one dimension; LOCKSTEP, if a wave runs one branch at a time
//   meeting  block_sync, wave_sync (each also orders memory among those threads), pause
//   ordered  load_relaxed, load_acquire, store_relaxed, store_release, fence_release, fence_acquire
//            and atomic_add, _and, _or, _xor, _exchange, _compare (relaxed), on integers in global
//            memory and at system scope, which reaches other GPUs, CPUs and NICs; post_add does not wait
//   pairs    load_pair, store_pair: 16 bytes, of which each half is a relaxed atomic
//   guarded  load_pair_if, store_pair_if, and the plain load_if (else 0) and store_if of unsigned integers
//   streams  load_once, store_once: plain accesses to data that is not worth caching; store_kept, to data that is
#pragma once

#ifdef __CUDACC__
#define FARSIDE_MAY_ALIAS
#else
#define FARSIDE_MAY_ALIAS [[gnu::may_alias]]
#endif

namespace farside {
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i32 = int;
using i64 = long long;
using usize = decltype(sizeof 0);

// The widest access, and the unit in which data moves.
struct alignas(16) FARSIDE_MAY_ALIAS Vec {
  u32 word[4];
};

struct alignas(16) Pair {
  u64 low, high;
};

template <class T>
struct FARSIDE_MAY_ALIAS Unit {
  T bits;
};

// Keeps an argument out of template deduction.
template <class T>
struct Just {
  using Type = T;
};
}  // namespace farside

#if defined(__CUDACC__) && !defined(__HIP__)
#include "platform/nvidia.hpp"
#elif defined(__HIP__)
#include "platform/amd.hpp"
#else
#include "platform/host.hpp"
#endif

namespace farside {
template <class To, class From>
FARSIDE_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "same size");
  To to;
  copy_bits(&to, &from, sizeof to);
  return to;
}

template <class T>
FARSIDE_DEVICE constexpr T least(T a, typename Just<T>::Type b) {
  return b < a ? b : a;
}
}  // namespace farside
