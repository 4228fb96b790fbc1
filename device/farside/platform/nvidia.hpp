// The platform for NVIDIA GPUs from sm_70. Ordered accesses are PTX, since compilers drop scopes.
#pragma once

#define FARSIDE_DEVICE __device__ __forceinline__
#ifdef __CUDACC_RTC__
#define FARSIDE_EITHER FARSIDE_DEVICE
#else
#define FARSIDE_EITHER __host__ FARSIDE_DEVICE
#endif
#define FARSIDE_COLD static __device__ __noinline__ __attribute__((unused))
// A loop that needs all registers, and would make its caller's loops spill.
#define FARSIDE_APART FARSIDE_COLD
#define FARSIDE_SHARED __shared__
#define FARSIDE_UNROLL _Pragma("unroll")
#define FARSIDE_NO_UNROLL _Pragma("unroll 1")
#define FARSIDE_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
// A kernel's parameter that is read in place.
#define FARSIDE_ARGUMENT const __grid_constant__
#define FARSIDE_IN_PLACE(only_parameter) only_parameter

namespace farside {
constexpr u32 WAVE = 32;
constexpr bool LOCKSTEP = false;
using Quad = Vec;

FARSIDE_DEVICE u32 thread_index() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
FARSIDE_DEVICE u32 block_threads() { return blockDim.x * blockDim.y * blockDim.z; }
FARSIDE_DEVICE u32 block_index() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
FARSIDE_DEVICE u32 block_count() { return gridDim.x * gridDim.y * gridDim.z; }
FARSIDE_DEVICE void assume_flat() {
  __builtin_assume(threadIdx.y == 0), __builtin_assume(threadIdx.z == 0), __builtin_assume(blockDim.y == 1);
  __builtin_assume(blockIdx.y == 0), __builtin_assume(blockIdx.z == 0), __builtin_assume(blockDim.z == 1);
}
FARSIDE_DEVICE void block_sync() { __syncthreads(); }
FARSIDE_DEVICE void wave_sync() { __syncwarp(); }
FARSIDE_DEVICE void pause() {}
FARSIDE_DEVICE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}
FARSIDE_DEVICE u32 leading_zeros(u32 word) { return __clz(word); }
FARSIDE_DEVICE void copy_bits(void* to, const void* from, usize bytes) { memcpy(to, from, bytes); }

// A kernel may be launched while its predecessor in the stream still runs. It calls `await_stream`
// before it touches what that one may write.
#if __CUDA_ARCH__ >= 900
FARSIDE_DEVICE void await_stream() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
FARSIDE_DEVICE void await_stream() {}
#endif

#define FARSIDE_ACCESS(load_order, store_order)                                                  \
  template <class T>                                                                             \
  FARSIDE_DEVICE T load_##load_order(const T* at) {                                              \
    u64 wide = 0;                                                                                \
    u32 word = 0;                                                                                \
    if (sizeof(T) == 1) asm volatile("ld." #load_order ".sys.global.u8 %0, [%1];" : "=r"(word) : "l"(at) : "memory");  \
    if (sizeof(T) == 2) asm volatile("ld." #load_order ".sys.global.u16 %0, [%1];" : "=r"(word) : "l"(at) : "memory"); \
    if (sizeof(T) == 4) asm volatile("ld." #load_order ".sys.global.u32 %0, [%1];" : "=r"(word) : "l"(at) : "memory"); \
    if (sizeof(T) == 8) asm volatile("ld." #load_order ".sys.global.u64 %0, [%1];" : "=l"(wide) : "l"(at) : "memory"); \
    return sizeof(T) == 8 ? T(wide) : T(word);                                                   \
  }                                                                                              \
  template <class T>                                                                             \
  FARSIDE_DEVICE void store_##store_order(T* at, typename Just<T>::Type value) {                 \
    if (sizeof(T) == 1) asm volatile("st." #store_order ".sys.global.u8 [%0], %1;" ::"l"(at), "r"(u32(value)) : "memory");  \
    if (sizeof(T) == 2) asm volatile("st." #store_order ".sys.global.u16 [%0], %1;" ::"l"(at), "r"(u32(value)) : "memory"); \
    if (sizeof(T) == 4) asm volatile("st." #store_order ".sys.global.u32 [%0], %1;" ::"l"(at), "r"(u32(value)) : "memory"); \
    if (sizeof(T) == 8) asm volatile("st." #store_order ".sys.global.u64 [%0], %1;" ::"l"(at), "l"(u64(value)) : "memory"); \
  }
FARSIDE_ACCESS(relaxed, relaxed)
FARSIDE_ACCESS(acquire, release)
#undef FARSIDE_ACCESS

FARSIDE_DEVICE void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
FARSIDE_DEVICE void fence_acquire() { asm volatile("fence.acquire.sys;" ::: "memory"); }
#else
FARSIDE_DEVICE void fence_acquire() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
#endif

#define FARSIDE_ATOMIC(name, instruction)                                                              \
  template <class T>                                                                                   \
  FARSIDE_DEVICE T atomic_##name(T* at, typename Just<T>::Type value) {                                \
    static_assert(sizeof(T) >= 4, "atomics are 32 or 64 bits wide");                                   \
    u64 wide = 0;                                                                                      \
    u32 word = 0;                                                                                      \
    if (sizeof(T) == 4)                                                                                \
      asm volatile("atom.relaxed.sys.global." instruction "32 %0, [%1], %2;" : "=r"(word) : "l"(at), "r"(u32(value)) : "memory"); \
    else                                                                                               \
      asm volatile("atom.relaxed.sys.global." instruction "64 %0, [%1], %2;" : "=l"(wide) : "l"(at), "l"(u64(value)) : "memory"); \
    return sizeof(T) == 8 ? T(wide) : T(word);                                                         \
  }
FARSIDE_ATOMIC(add, "add.u")
FARSIDE_ATOMIC(and, "and.b")
FARSIDE_ATOMIC(or, "or.b")
FARSIDE_ATOMIC(xor, "xor.b")
FARSIDE_ATOMIC(exchange, "exch.b")
#undef FARSIDE_ATOMIC

template <class T>
FARSIDE_DEVICE void post_add(T* at, T value) {
  if (sizeof(T) == 4) asm volatile("red.relaxed.sys.global.add.u32 [%0], %1;" ::"l"(at), "r"(u32(value)) : "memory");
  else asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(at), "l"(u64(value)) : "memory");
}

template <class T>
FARSIDE_DEVICE T atomic_compare(T* at, typename Just<T>::Type expected, typename Just<T>::Type value) {
  if (sizeof(T) == 4) return T(atomicCAS_system(reinterpret_cast<u32*>(at), u32(expected), u32(value)));
  return T(atomicCAS_system(reinterpret_cast<u64*>(at), u64(expected), u64(value)));
}

FARSIDE_DEVICE Pair load_pair(const void* at) {
  Pair pair;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(pair.low), "=l"(pair.high) : "l"(at) : "memory");
  return pair;
}
FARSIDE_DEVICE void store_pair(void* at, Pair pair) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(pair.low), "l"(pair.high) : "memory");
}

// Left to itself, the compiler makes a branch of each.
#define FARSIDE_IF(operand, instruction) "{.reg .pred p; setp.ne.u32 p, %" #operand ", 0; @p " instruction "}"
FARSIDE_DEVICE void load_pair_if(bool wanted, const void* at, Pair& pair) {
  asm volatile(FARSIDE_IF(3, "ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];")
               : "+l"(pair.low), "+l"(pair.high) : "l"(at), "r"(u32(wanted)) : "memory");
}
FARSIDE_DEVICE void store_pair_if(bool wanted, void* at, Pair pair) {
  asm volatile(FARSIDE_IF(3, "st.relaxed.sys.global.v2.u64 [%0], {%1, %2};")
               ::"l"(at), "l"(pair.low), "l"(pair.high), "r"(u32(wanted)) : "memory");
}
#define FARSIDE_GUARDED(T, Register, kind, hint)                                                                  \
  FARSIDE_DEVICE Register load_if(bool wanted, const T* at) {                                                 \
    Register value = 0;                                                                                       \
    asm volatile(FARSIDE_IF(2, "ld.global." hint #T " %0, [%1];") : "+" kind(value) : "l"(at), "r"(u32(wanted)) : "memory"); \
    return value;                                                                                             \
  }                                                                                                           \
  FARSIDE_DEVICE void store_if(bool wanted, T* at, u64 value) {                                               \
    asm volatile(FARSIDE_IF(2, "st.global." #T " [%0], %1;")::"l"(at), kind(Register(value)), "r"(u32(wanted)) : "memory"); \
  }
FARSIDE_GUARDED(u8, u32, "r", "cs.")
FARSIDE_GUARDED(u16, u32, "r", "cs.")
FARSIDE_GUARDED(u32, u32, "r", "cs.")
FARSIDE_GUARDED(u64, u64, "l", "")
#undef FARSIDE_GUARDED
#undef FARSIDE_IF

FARSIDE_DEVICE Vec load_once(const void* at) {
  Vec v;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3]) : "l"(at) : "memory");
  return v;
}
FARSIDE_DEVICE void store_once(void* at, Vec v) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(at), "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3]) : "memory");
}
FARSIDE_DEVICE void store_kept(void* at, Vec v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(at), "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3]) : "memory");
}

// Conversions that the hardware has; formats.hpp does the others. `pack` rounds two, the first lowest.
#define FARSIDE_NATIVE_F16
FARSIDE_DEVICE float f16_widen(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
FARSIDE_DEVICE u32 f16_pack(float a, float b) {
  u32 bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(a), "f"(b));
#else
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}" : "=r"(bits) : "f"(a), "f"(b));
#endif
  return bits;
}

#if __CUDA_ARCH__ >= 800
#define FARSIDE_NATIVE_BF16
FARSIDE_DEVICE u32 bf16_pack(float a, float b) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(a), "f"(b));
  return bits;
}
#endif

#if __CUDA_ARCH__ >= 890
#define FARSIDE_NATIVE_FP8
#define FARSIDE_FP8(name)                                                            \
  FARSIDE_DEVICE float name##_widen(u16 bits) {                                      \
    u32 halves;                                                                      \
    asm("cvt.rn.f16x2." #name "x2 %0, %1;" : "=r"(halves) : "h"(bits));              \
    return f16_widen(u16(halves));                                                   \
  }                                                                                  \
  FARSIDE_DEVICE u32 name##_pack(float a, float b) {                                 \
    u16 bits;                                                                        \
    asm("cvt.rn.satfinite." #name "x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(a), "f"(b)); \
    return bits;                                                                     \
  }
FARSIDE_FP8(e4m3)
FARSIDE_FP8(e5m2)
#undef FARSIDE_FP8
#endif
}  // namespace farside
