// Generated from src/device/proxy.rs, which has the comments.
#pragma once
#include "../platform.hpp"

namespace farside {
constexpr u32 PROXY_SLOTS = 1024u;
constexpr u32 PROXY_BOUNCE_BYTES = 4096u;
constexpr u32 PROXY_POSTED = 1u;
constexpr u32 PROXY_ANSWERED = 2u;
constexpr u32 PROXY_TURNS = 3u;
enum class Errand : u8 { Put, Get, PutSignal, Store, Load, Atomic, Quiet };
enum class Rmw : u8 { Load, Swap, CompareSwap, Add, And, Or, Xor };
struct alignas(8) ProxyRequest {
  u64 turn;
  Errand errand;
  Rmw atomic;
  u16 reply;
  u32 rank;
  u32 segment;
  u32 words;
  u64 offset;
  u64 bytes;
  u64 source;
  u64 operand;
  u64 value;
};
static_assert(sizeof(ProxyRequest) == 64, "as in Rust");
struct alignas(8) ProxyQueue {
  u64 tail;
  u64 quiet;
  ProxyRequest *requests;
  u8 *bounce;
};
static_assert(sizeof(ProxyQueue) == 32, "as in Rust");
}  // namespace farside
