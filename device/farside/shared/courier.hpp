// Generated from src/device/courier.rs, which has the comments.
#pragma once
#include "../platform.hpp"

namespace farside {
struct alignas(8) CourierDesk {
  u32 asked;
  u32 taken;
  u32 withdrawn;
  u32 declined;
  u32 done;
  u32 awake;
  u32 overdue;
  u64 to;
  u64 from;
  u32 bytes;
};
static_assert(sizeof(CourierDesk) == 56, "as in Rust");
}  // namespace farside
