// How elements are folded. The rules are those of src/collective/reduce.rs, to the bit.
#pragma once
#include "formats.hpp"
#include "shared/element.hpp"

namespace farside {
// The type in which `T` accumulates, and the ways in and out. `T` is an integer, a float or a format.
template <class T, class = void>
struct Element {
  using Wide = T;
  static constexpr bool INTEGER = T(1) / T(2) == T(0);
  static FARSIDE_DEVICE Wide widen(T value) { return value; }
  static FARSIDE_DEVICE T narrow(Wide value) { return value; }
  static FARSIDE_DEVICE void narrow_two(T* to, Wide a, Wide b) { to[0] = a, to[1] = b; }
};

template <class T>
struct Element<T, decltype(void(T::bits))> {
  using Wide = float;
  static constexpr bool INTEGER = false;
  static FARSIDE_DEVICE Wide widen(T value) { return T::widen(value.bits); }
  static FARSIDE_DEVICE T narrow(Wide value) { return {decltype(T::bits)(T::pack(value, 0))}; }
  static FARSIDE_DEVICE void narrow_two(T* to, Wide a, Wide b) {
    const u32 both = T::pack(a, b);
    to[0].bits = decltype(T::bits)(both), to[1].bits = decltype(T::bits)(both >> 8 * sizeof(T));
  }
};

// One step of a fold, `a` being what has accumulated. Integers wrap; Max and Min pass over NaN.
template <class W>
FARSIDE_DEVICE W combine(Op op, W a, W b) {
  if (op == Op::Max) return b > a || a != a ? b : a;
  if (op == Op::Min) return b < a || a != a ? b : a;
  if constexpr (Element<W>::INTEGER) return W(op == Op::Prod ? u64(a) * u64(b) : u64(a) + u64(b));
  else return op == Op::Prod ? a * b : a + b;
}

// The elements in one `Bits`, a plain value of 8 or 16 bytes, while they are folded.
template <class T, class Bits>
struct Accumulator {
  using Wide = typename Element<T>::Wide;
  static constexpr u32 COUNT = sizeof(Bits) / sizeof(T);
  struct Items {
    T item[COUNT];
  };
  Wide value[COUNT];

  static FARSIDE_DEVICE Accumulator of(Bits bits) {
    const Items items = bit_cast<Items>(bits);
    Accumulator wide;
    FARSIDE_UNROLL
    for (u32 i = 0; i < COUNT; i++) wide.value[i] = Element<T>::widen(items.item[i]);
    return wide;
  }

  // `factor` holds a `Wide` in its low bytes.
  FARSIDE_DEVICE void scale(u64 factor) {
    Wide by;
    copy_bits(&by, &factor, sizeof by);
    FARSIDE_UNROLL
    for (u32 i = 0; i < COUNT; i++) value[i] = combine(Op::Prod, value[i], by);
  }

  // Chooses the operation once for all elements. An unsigned `T` stands for the signed type too, if it `is_signed`.
  FARSIDE_DEVICE void fold(Op op, Accumulator next, bool is_signed) {
    if (op == Op::Prod) return fold_as<Op::Prod>(next);
    if (op != Op::Max && op != Op::Min) return fold_as<Op::Sum>(next);
    flip_signs(is_signed), next.flip_signs(is_signed);
    if (op == Op::Max) fold_as<Op::Max>(next);
    else fold_as<Op::Min>(next);
    flip_signs(is_signed);
  }

  FARSIDE_DEVICE void flip_signs(bool is_signed) {
    if constexpr (Element<T>::INTEGER) {
      FARSIDE_UNROLL
      for (u32 i = 0; i < COUNT; i++) value[i] ^= Wide(is_signed) << (8 * sizeof(T) - 1);
    }
  }

  template <Op OP>
  FARSIDE_DEVICE void fold_as(const Accumulator& next) {
    FARSIDE_UNROLL
    for (u32 i = 0; i < COUNT; i++) value[i] = combine(OP, value[i], next.value[i]);
  }

  // Truncates towards zero. Does nothing to floats, which are scaled instead.
  FARSIDE_DEVICE Accumulator divided(u32 divisor, bool is_signed) const {
    Accumulator result = *this;
    if constexpr (Element<T>::INTEGER) {
      // For a byte, a product with this is exact.
      const float inverse = 1.0005f / float(divisor);
      FARSIDE_UNROLL
      for (u32 i = 0; i < COUNT; i++) {
        const bool negative = is_signed && value[i] >> (8 * sizeof(T) - 1);
        const Wide size = negative ? 0 - value[i] : value[i], part = sizeof(T) == 1 ? Wide(float(size) * inverse) : size / divisor;
        result.value[i] = negative ? 0 - part : part;
      }
    }
    return result;
  }

  FARSIDE_DEVICE Bits bits() const {
    Items items;
    if constexpr (COUNT == 1) items.item[0] = Element<T>::narrow(value[0]);
    FARSIDE_UNROLL
    for (u32 i = 0; i + 1 < COUNT; i += 2) Element<T>::narrow_two(&items.item[i], value[i], value[i + 1]);
    return bit_cast<Bits>(items);
  }
};
}  // namespace farside
