// The part of a platform that the compiler's atomic builtins give, for AMD and the host. They have
// system scope.
#pragma once

namespace farside {
FARSIDE_DEVICE u32 leading_zeros(u32 word) { return __builtin_clz(word); }
FARSIDE_DEVICE void copy_bits(void* to, const void* from, usize bytes) { __builtin_memcpy(to, from, bytes); }
FARSIDE_DEVICE void await_stream() {}
FARSIDE_DEVICE void assume_flat() {}

template <class T>
FARSIDE_DEVICE T load_relaxed(const T* at) {
  return __atomic_load_n(FARSIDE_GLOBAL(const T, at), __ATOMIC_RELAXED);
}
template <class T>
FARSIDE_DEVICE T load_acquire(const T* at) {
  return __atomic_load_n(FARSIDE_GLOBAL(const T, at), __ATOMIC_ACQUIRE);
}
template <class T>
FARSIDE_DEVICE void store_relaxed(T* at, typename Just<T>::Type value) {
  __atomic_store_n(FARSIDE_GLOBAL(T, at), value, __ATOMIC_RELAXED);
}
template <class T>
FARSIDE_DEVICE void store_release(T* at, typename Just<T>::Type value) {
  __atomic_store_n(FARSIDE_GLOBAL(T, at), value, __ATOMIC_RELEASE);
}
FARSIDE_DEVICE void fence_release() { __atomic_thread_fence(__ATOMIC_RELEASE); }
FARSIDE_DEVICE void fence_acquire() { __atomic_thread_fence(__ATOMIC_ACQUIRE); }

#define FARSIDE_ATOMIC(name, builtin)                                   \
  template <class T>                                                    \
  FARSIDE_DEVICE T atomic_##name(T* at, typename Just<T>::Type value) { \
    return builtin(FARSIDE_GLOBAL(T, at), value, __ATOMIC_RELAXED);     \
  }
FARSIDE_ATOMIC(add, __atomic_fetch_add)
FARSIDE_ATOMIC(exchange, __atomic_exchange_n)
#undef FARSIDE_ATOMIC

template <class T>
FARSIDE_DEVICE void post_add(T* at, T value) {
  atomic_add(at, value);
}

template <class T>
FARSIDE_DEVICE T atomic_compare(T* at, typename Just<T>::Type expected, typename Just<T>::Type value) {
  __atomic_compare_exchange_n(FARSIDE_GLOBAL(T, at), &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

// PCIe carries only add, exchange and compare, and compilers use the other instructions unless told not to.
#define FARSIDE_ATOMIC(name, op)                                        \
  template <class T>                                                    \
  FARSIDE_DEVICE T atomic_##name(T* at, typename Just<T>::Type value) { \
    for (T old = load_relaxed(at), seen;; old = seen) {                 \
      seen = atomic_compare(at, old, old op value);                     \
      if (seen == old) return old;                                      \
    }                                                                   \
  }
FARSIDE_ATOMIC(and, &)
FARSIDE_ATOMIC(or, |)
FARSIDE_ATOMIC(xor, ^)
#undef FARSIDE_ATOMIC

FARSIDE_DEVICE Pair load_pair(const void* at) {
  return {load_relaxed(static_cast<const u64*>(at)), load_relaxed(static_cast<const u64*>(at) + 1)};
}
FARSIDE_DEVICE void store_pair(void* at, Pair pair) {
  store_relaxed(static_cast<u64*>(at), pair.low);
  store_relaxed(static_cast<u64*>(at) + 1, pair.high);
}

FARSIDE_DEVICE void load_pair_if(bool wanted, const void* at, Pair& pair) {
  if (wanted) pair = load_pair(at);
}
FARSIDE_DEVICE void store_pair_if(bool wanted, void* at, Pair pair) {
  if (wanted) store_pair(at, pair);
}
template <class T>
FARSIDE_DEVICE T load_if(bool wanted, const T* at) {
  return wanted ? FARSIDE_GLOBAL(const Unit<T>, reinterpret_cast<const Unit<T>*>(at))->bits : 0;
}
template <class T>
FARSIDE_DEVICE void store_if(bool wanted, T* at, u64 value) {
  if (wanted) FARSIDE_GLOBAL(Unit<T>, reinterpret_cast<Unit<T>*>(at))->bits = T(value);
}
}  // namespace farside
