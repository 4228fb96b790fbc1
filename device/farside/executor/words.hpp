// Callers' buffers as 8-byte words, at any alignment and with a short last one, and how words are folded.
#pragma once
#include "../reduce.hpp"

namespace farside {
// The threads that share a loop.
struct Crew {
  u32 thread, threads;
};

// Where a word lies if it is `wanted`, and how many bytes remain from there.
struct Place {
  const u8* at;
  bool wanted;
  u32 bytes;

  // Its lowest bit is the widest unit in which the word can be moved.
  FARSIDE_DEVICE u32 grain() const { return wanted ? u32(usize(at)) | least(bytes, 8) | 8 : 8; }
};

// These touch no byte but the word's. They have no branch, so that the loads of many words can be in flight at once.
template <class U>
FARSIDE_DEVICE u64 load_units(Place place) {
  u64 word = 0;
  FARSIDE_UNROLL
  for (u32 at = 0; at < 8; at += sizeof(U))
    word |= u64(load_if(at < (place.wanted ? place.bytes : 0), reinterpret_cast<const U*>(place.at + at))) << 8 * at;
  return word;
}

template <class U>
FARSIDE_DEVICE void store_units(const u8* to, u64 word, u32 bytes) {
  FARSIDE_UNROLL
  for (u32 at = 0; at < 8; at += sizeof(U)) store_if(at < bytes, reinterpret_cast<U*>(usize(to) + at), word >> 8 * at);
}

FARSIDE_DEVICE u64 load_bytes(const u8* from, u32 bytes) { return load_units<u8>({from, true, bytes}); }
FARSIDE_DEVICE void store_bytes(u8* to, u64 word, u32 bytes) { store_units<u8>(to, word, bytes); }

// `WHOLE` promises an aligned word of 8 bytes.
template <bool WHOLE>
FARSIDE_DEVICE u64 load_word(Place place) {
  if (WHOLE || place.grain() % 8 == 0) return load_if(place.wanted, reinterpret_cast<const u64*>(place.at));
  return load_units<u8>(place);
}

template <bool WHOLE>
FARSIDE_DEVICE void store_word(Place place, u64 word) {
  if (WHOLE || place.grain() % 8 == 0) store_if(place.wanted, reinterpret_cast<u64*>(usize(place.at)), word);
  else if (place.grain() % 4 == 0) store_units<u32>(place.at, word, place.bytes);
  else store_units<u8>(place.at, word, place.bytes);
}

// How a fold reduces.
struct Rule {
  Op op;
  bool scales, is_signed;
  // 0 for none.
  u32 divisor;
  // The factor of every source, unless there is a table of them.
  u64 factor;
  const u64* factors;

  FARSIDE_DEVICE u64 factor_of(u32 source) const { return factors ? factors[source] : factor; }
};

template <class T, class Bits>
FARSIDE_DEVICE void fold_in(Accumulator<T, Bits>& sum, Bits bits, bool first, u32 source, const Rule& rule) {
  auto next = Accumulator<T, Bits>::of(bits);
  if (rule.scales) next.scale(rule.factor_of(source));
  if (first) sum = next;
  else sum.fold(rule.op, next, rule.is_signed);
}

template <class T>
FARSIDE_COLD u64 divide_word(u64 word, u32 divisor, bool is_signed) {
  return Accumulator<T, u64>::of(word).divided(divisor, is_signed).bits();
}

template <class T, class Bits>
FARSIDE_DEVICE Bits result_of(const Accumulator<T, Bits>& sum, const Rule& rule) {
  if (!Element<T>::INTEGER || !rule.divisor) return sum.bits();
  if constexpr (sizeof(T) == 1) return sum.divided(rule.divisor, rule.is_signed).bits();
  struct Words {
    u64 word[sizeof(Bits) / 8];
  } words = bit_cast<Words>(sum.bits());
  FARSIDE_UNROLL
  for (u64& word : words.word) word = divide_word<T>(word, rule.divisor, rule.is_signed);
  return bit_cast<Bits>(words);
}
}  // namespace farside
