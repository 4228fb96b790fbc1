// The platform for AMD GPUs, on clang's builtins.
#pragma once

#define FARSIDE_DEVICE __attribute__((device, always_inline)) inline
#define FARSIDE_EITHER __attribute__((host)) FARSIDE_DEVICE
#define FARSIDE_COLD static __attribute__((device, noinline, unused))
// A call would save its registers in scratch memory.
#define FARSIDE_APART FARSIDE_DEVICE
#define FARSIDE_SHARED __attribute__((shared))
#define FARSIDE_UNROLL _Pragma("unroll")
#define FARSIDE_NO_UNROLL _Pragma("nounroll")
#define FARSIDE_KERNEL(threads) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void
#define FARSIDE_ARGUMENT const
#ifdef __HIP_DEVICE_COMPILE__
#define FARSIDE_GLOBAL(T, at) ((T __attribute__((address_space(1)))*)(at))
// The compiler copies a large parameter to each thread's scratch memory, unless it is read where it lies.
#define FARSIDE_IN_PLACE(only_parameter) (*(decltype(&only_parameter))__builtin_amdgcn_kernarg_segment_ptr())
#else
#define FARSIDE_IN_PLACE(only_parameter) only_parameter
#define FARSIDE_GLOBAL(T, at) ((T*)(at))
#endif

#include "builtins.hpp"

namespace farside {
#if defined(__GFX9__) || defined(FARSIDE_WAVE64) || !defined(__HIP_DEVICE_COMPILE__)
constexpr u32 WAVE = 64;
#else
constexpr u32 WAVE = 32;
#endif
constexpr bool LOCKSTEP = true;

#define FARSIDE_SIZE(axis) u32(__builtin_amdgcn_workgroup_size_##axis())
#define FARSIDE_BLOCKS(axis) (__builtin_amdgcn_grid_size_##axis() / FARSIDE_SIZE(axis))
FARSIDE_DEVICE u32 thread_index() {
  return __builtin_amdgcn_workitem_id_x() +
         FARSIDE_SIZE(x) * (__builtin_amdgcn_workitem_id_y() + FARSIDE_SIZE(y) * __builtin_amdgcn_workitem_id_z());
}
FARSIDE_DEVICE u32 block_threads() { return FARSIDE_SIZE(x) * FARSIDE_SIZE(y) * FARSIDE_SIZE(z); }
FARSIDE_DEVICE u32 block_index() {
  return __builtin_amdgcn_workgroup_id_x() +
         FARSIDE_BLOCKS(x) * (__builtin_amdgcn_workgroup_id_y() + FARSIDE_BLOCKS(y) * __builtin_amdgcn_workgroup_id_z());
}
FARSIDE_DEVICE u32 block_count() { return FARSIDE_BLOCKS(x) * FARSIDE_BLOCKS(y) * FARSIDE_BLOCKS(z); }
#undef FARSIDE_SIZE
#undef FARSIDE_BLOCKS

FARSIDE_DEVICE void block_sync() {
  // One wave's system fence stands for the whole block, but waits only for its own stores. From gfx90a to
  // gfx950 the fence below waits for none, so another wave's could still be on their way to a peer.
#if defined(__GFX9__) && defined(__HIP_DEVICE_COMPILE__)
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
// The real-time counter runs at 100 MHz, or at 25 up to gfx90a. From gfx11 on, a message asks for it.
FARSIDE_DEVICE u64 nanoseconds() {
#if defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
  return 40 * __builtin_amdgcn_s_memrealtime();
#elif defined(__GFX9__) || defined(__GFX10__)
  return 10 * __builtin_amdgcn_s_memrealtime();
#elif defined(__HIP_DEVICE_COMPILE__)
  return 10 * __builtin_amdgcn_s_sendmsg_rtnl(0x83);
#else
  return 0;
#endif
}
FARSIDE_DEVICE void wave_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
FARSIDE_DEVICE void pause() { __builtin_amdgcn_s_sleep(1); }

// 16 bytes that stay in registers. The compiler copies a structure through scratch memory.
using Quad = u32 __attribute__((ext_vector_type(4)));
using Words = u32 __attribute__((ext_vector_type(4), may_alias));
FARSIDE_DEVICE Vec load_once(const void* at) {
  const Words v = __builtin_nontemporal_load(FARSIDE_GLOBAL(const Words, at));
  return {{v.x, v.y, v.z, v.w}};
}
FARSIDE_DEVICE void store_once(void* at, Vec v) {
  __builtin_nontemporal_store(Words{v.word[0], v.word[1], v.word[2], v.word[3]}, FARSIDE_GLOBAL(Words, at));
}
FARSIDE_DEVICE void store_kept(void* at, Vec v) { *FARSIDE_GLOBAL(Words, at) = Words{v.word[0], v.word[1], v.word[2], v.word[3]}; }

#define FARSIDE_NATIVE_F16
FARSIDE_DEVICE float f16_widen(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
FARSIDE_DEVICE u32 f16_pack(float a, float b) {
  // Keeps a product from being rounded straight to f16, which would skip its rounding to f32.
#ifdef __HIP_DEVICE_COMPILE__
  asm("" : "+v"(a), "+v"(b));
#endif
  return __builtin_bit_cast(u16, _Float16(a)) | u32(__builtin_bit_cast(u16, _Float16(b))) << 16;
}

// NCCL's two 8-bit float types mean this chip's own encodings.
#ifdef __gfx942__
#define FARSIDE_FP8_FNUZ
#endif
}  // namespace farside
