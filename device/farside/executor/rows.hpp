// The loops that copy and fold a chunk at memory speed.
//
// A wave works on rows of vectors that lie side by side. Their distance is a constant, so many loads
// can be in flight without a register for each address.
#pragma once
#include "words.hpp"

namespace farside {
constexpr u32 ROW = WAVE * 16;

// Where this thread's first vector lies, if each wave takes `rows` rows at a time.
FARSIDE_DEVICE u32 first_vector(Crew crew, u32 rows) { return crew.thread / WAVE * rows * ROW + crew.thread % WAVE * 16; }

// A vector at any address, as the aligned words within it and the bytes at either end.
FARSIDE_DEVICE Vec load_skewed(const u8* at) {
  const u32 lead = (0 - usize(at)) % 4, trail = (0 - lead) % 4;
  const u32* const words = reinterpret_cast<const u32*>(at + lead);
  const u32 first = load_if(lead & 1, at) | load_if(lead & 2, reinterpret_cast<const u16*>(words) - 1) << 8 * (lead & 1);
  const u32 last = load_if(!lead, words + 3) | load_if(trail & 2, reinterpret_cast<const u16*>(words + 3)) |
                   load_if(trail & 1, at + 15) << 8 * (trail & 2);
  const u32 all[] = {u32(u64(first) << (32 - 8 * lead)), load_if(true, words), load_if(true, words + 1), load_if(true, words + 2), last};
  Vec v;
  FARSIDE_UNROLL
  for (u32 i = 0; i < 4; i++) v.word[i] = u32((all[i] | u64(all[i + 1]) << 32) << 8 * lead >> 32);
  return v;
}

FARSIDE_DEVICE void store_skewed(u8* at, Vec v) {
  const u32 lead = (0 - usize(at)) % 4, trail = (0 - lead) % 4;
  u32* const words = reinterpret_cast<u32*>(at + lead);
  store_if(lead & 1, at, v.word[0]), store_if(lead & 2, reinterpret_cast<u16*>(words) - 1, v.word[0] >> 8 * (lead & 1));
  FARSIDE_UNROLL
  for (u32 i = 0; i < 3; i++) store_if(true, words + i, (v.word[i] | u64(v.word[i + 1]) << 32) >> 8 * lead);
  store_if(!lead, words + 3, v.word[3]), store_if(trail & 2, reinterpret_cast<u16*>(words + 3), v.word[3] >> 8 * lead);
  store_if(trail & 1, at + 15, v.word[3] >> 24);
}

template <u32 COUNT>
struct Rows {
  Vec row[COUNT];

  // All handle the rows that start within `bytes`.
  FARSIDE_DEVICE void load(const u8* from, u32 bytes) {
    FARSIDE_UNROLL
    for (u32 i = 0; i < COUNT; i++)
      if (i * ROW < bytes) row[i] = load_once(from + i * ROW);
  }

  // Without a branch for any row, so that all are in flight at once. It waits for them.
  FARSIDE_DEVICE void load_any(const u8* from, u32 bytes) {
    FARSIDE_UNROLL
    for (u32 i = 0; i < COUNT; i++) row[i] = load_skewed(from + (i * ROW < bytes ? i * ROW : 0));
  }

  FARSIDE_DEVICE void store_any(u8* to, u32 bytes) const {
    FARSIDE_UNROLL
    for (u32 i = 0; i < COUNT; i++)
      if (i * ROW < bytes) store_skewed(to + i * ROW, row[i]);
  }

  // A result is not read again by this call. A slot is, and should stay in the cache until then.
  FARSIDE_DEVICE void store(u8* to, u32 bytes, bool result) const {
    if (result) {
      FARSIDE_UNROLL
      for (u32 i = 0; i < COUNT; i++)
        if (i * ROW < bytes) store_once(to + i * ROW, row[i]);
    } else {
      FARSIDE_UNROLL
      for (u32 i = 0; i < COUNT; i++)
        if (i * ROW < bytes) store_kept(to + i * ROW, row[i]);
    }
  }
};

// A wave copies so many rows at a time.
constexpr u32 CARRIED = 8;

FARSIDE_DEVICE void carry_rows(u8* to, const u8* from, u32 bytes, bool result, Crew crew) {
  FARSIDE_NO_UNROLL
  for (u32 at = first_vector(crew, CARRIED); at < bytes; at += crew.threads * 16 * CARRIED) {
    Rows<CARRIED> held = {};
    held.load(from + at, bytes - at);
    held.store(to + at, bytes - at, result);
  }
}

// The vector that starts `skew` bytes into `low`, and goes on in `high`.
FARSIDE_DEVICE Vec shifted(Vec low, Vec high, u32 skew) {
  // Masks, since AMD's compiler would make an array in scratch memory of a choice.
  const auto word = [&](u32 at) { return at < 4 ? low.word[at] : high.word[at - 4]; };
  const auto either = [&](u32 bit, u32 usual, u32 later) { return usual ^ ((usual ^ later) & (0 - u32(bool(skew & bit)))); };
  const auto half = [&](u32 at) { return either(8, word(at), word(at + 2)); };
  const auto whole = [&](u32 at) { return u64(either(4, half(at), half(at + 1))); };
  const auto part = [&](u32 at) { return u32((whole(at) | whole(at + 1) << 32) >> skew % 4 * 8); };
  return {{part(0), part(1), part(2), part(3)}};
}

// Stores whole cache lines, since a part of one costs as much as several. A step's time is that of the loads that follow
// each other, so the bytes at either end travel beside the first rows.
FARSIDE_APART void carry_skewed(u8* to, const u8* from, u32 bytes, bool result, Crew crew) {
  const u32 skew = u32(from - to) % 16, head = least(skew + (u32(0 - usize(to)) - skew) % 128, bytes);
  const u32 body = (bytes - least(head + (0 - skew) % 16, bytes)) & ~15u;
  const auto mine = [&](u32 i) { return crew.thread + i * crew.threads + (crew.thread + i * crew.threads < head ? 0 : body); };
  u32 edges[3];
  FARSIDE_UNROLL
  for (u32 i = 0; i < 3; i++) edges[i] = load_if(mine(i) < bytes, from + mine(i));
  FARSIDE_NO_UNROLL
  for (u32 at = first_vector(crew, CARRIED); at < body; at += crew.threads * 16 * CARRIED) {
    Rows<CARRIED> held = {}, next = {};
    held.load(from + head - skew + at, body - at);
    if (skew) next.load(from + head - skew + at + 16, body - at);
    FARSIDE_UNROLL
    for (u32 i = 0; i < CARRIED; i++) held.row[i] = shifted(held.row[i], next.row[i], skew);
    held.store(to + head + at, body - at, result);
  }
  FARSIDE_UNROLL
  for (u32 i = 0; i < 3; i++) store_if(mine(i) < bytes, to + mine(i), edges[i]);
  FARSIDE_NO_UNROLL
  for (u32 i = 3; mine(i) < bytes; i++) to[mine(i)] = from[mine(i)];
}

template <bool ALIGNED>
FARSIDE_DEVICE void carry(u8* to, const u8* from, u32 bytes, bool result, Crew crew) {
  if (!ALIGNED && (usize(to) | usize(from) | bytes) % 16) carry_skewed(to, from, bytes, result, crew);
  else carry_rows(to, from, bytes, result, crew);
}

// A fold's operands. Those of `to` from `results` on are results, the others slots.
struct Ends {
  const u8* const* from;
  u8* const* to;
  u32 sources, dests, results;
};

// One source that is neither scaled nor divided keeps its bits, NaNs too.
FARSIDE_DEVICE bool only_copies(const Ends& ends, const Rule& rule) { return ends.sources == 1 && !rule.scales && !rule.divisor; }

// Folds whole vectors, from byte `start` up to `bytes`.
template <class T, bool ALIGNED>
FARSIDE_DEVICE void fold_rows(const Ends& ends, const Rule& rule, u32 start, u32 bytes, Crew crew) {
  // Narrow elements take more registers while they accumulate.
  constexpr u32 DEPTH = sizeof(T) < 4 ? 2 : 4, BATCH = sizeof(T) == 2 ? 4 : 2;
  const bool copies = only_copies(ends, rule);
  const auto suits = [&](const u8* operand) { return ALIGNED || (usize(operand) + start) % 16 == 0; };
  FARSIDE_NO_UNROLL
  for (u32 at = start + first_vector(crew, DEPTH); at < bytes; at += crew.threads * 16 * DEPTH) {
    Accumulator<T, Vec> sums[DEPTH] = {};
    Rows<DEPTH> held[BATCH] = {};
    FARSIDE_NO_UNROLL
    for (u32 base = 0; base < ends.sources; base += BATCH) {
      FARSIDE_UNROLL
      for (u32 b = 0; b < BATCH; b++)
        if (base + b < ends.sources && suits(ends.from[base + b])) held[b].load(ends.from[base + b] + at, bytes - at);
      FARSIDE_UNROLL
      for (u32 b = 0; b < BATCH && !ALIGNED; b++)
        if (base + b < ends.sources && !suits(ends.from[base + b])) held[b].load_any(ends.from[base + b] + at, bytes - at);
      FARSIDE_UNROLL
      for (u32 b = 0; b < BATCH && !copies && base + b < ends.sources; b++) {
        const auto fold_as = [&](const Rule& known) {
          FARSIDE_UNROLL
          for (u32 i = 0; i < DEPTH; i++) fold_in(sums[i], held[b].row[i], base + b == 0, base + b, known);
        };
        // A sum, scaled or not, has code of its own, free of the other operations' selections.
        if (rule.op == Op::Sum || rule.scales) fold_as({Op::Sum, rule.scales, false, 0, rule.factor, rule.factors});
        else fold_as({rule.op, false, rule.is_signed, 0, 0, nullptr});
      }
    }
    FARSIDE_UNROLL
    for (u32 i = 0; i < DEPTH && !copies; i++) held[0].row[i] = result_of(sums[i], rule);
    FARSIDE_NO_UNROLL
    for (u32 d = 0; d < ends.dests; d++) {
      if (suits(ends.to[d])) held[0].store(ends.to[d] + at, bytes - at, d >= ends.results);
      else held[0].store_any(ends.to[d] + at, bytes - at);
    }
  }
}

// Apart from the usual loop, which has no registers to spare for it.
template <class T>
FARSIDE_APART void fold_skewed(Ends ends, Rule rule, u32 start, u32 bytes, Crew crew) {
  fold_rows<T, false>(ends, rule, start, bytes, crew);
}

// Folds the up to 8 `bytes` at `at`.
template <class T>
FARSIDE_COLD void fold_word(Ends ends, Rule rule, u32 at, u32 bytes) {
  Accumulator<T, u64> sum = {};
  u64 word = 0;
  FARSIDE_NO_UNROLL
  for (u32 i = 0; i < ends.sources; i++) fold_in(sum, word = load_bytes(ends.from[i] + at, bytes), i == 0, i, rule);
  if (!only_copies(ends, rule)) word = result_of(sum, rule);
  FARSIDE_NO_UNROLL
  for (u32 i = 0; i < ends.dests; i++) store_bytes(ends.to[i] + at, word, bytes);
}
}  // namespace farside
