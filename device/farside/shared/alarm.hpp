// Generated from src/device/alarm.rs, which has the comments.
#pragma once
#include "../platform.hpp"

namespace farside {
struct alignas(8) Alarm {
  u32 abort;
  u32 faulted;
  u64 fault[8];
  u32 epoch;
  u32 oldest_wait;
  u64 courier;
};
static_assert(sizeof(Alarm) == 88, "as in Rust");
}  // namespace farside
