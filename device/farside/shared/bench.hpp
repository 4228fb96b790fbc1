// Generated from src/device/bench.rs, which has the comments.
#pragma once
#include "../platform.hpp"

namespace farside {
struct alignas(8) Repeat {
  u64 at;
  u64 bytes;
  u64 pattern;
  u32 period;
  u32 start;
  u64 differences;
};
static_assert(sizeof(Repeat) == 40, "as in Rust");
struct alignas(8) Product {
  u64 matrices;
  u64 side;
};
static_assert(sizeof(Product) == 16, "as in Rust");
struct alignas(8) Floor {
  u64 input;
  u64 reads;
  u64 output;
  u64 writes;
  u64 words;
  u64 ranks;
};
static_assert(sizeof(Floor) == 48, "as in Rust");
}  // namespace farside
