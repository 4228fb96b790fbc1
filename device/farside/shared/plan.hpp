// Generated from src/device/plan.rs, which has the comments.
#pragma once
#include "../platform.hpp"
#include "alarm.hpp"
#include "element.hpp"
#include "proxy.hpp"

namespace farside {
constexpr u32 MAX_BLOCKS = 128u;
constexpr u32 MAX_THREADS = 512u;
constexpr u32 MAX_PEERS = 256u;
constexpr u32 MAX_SLOTS = 128u;
constexpr u32 BODY_WORDS = 468u;
constexpr u32 NEAR = 8u;
constexpr u32 CELLS = 16u;
constexpr u32 LOG_MARKS = 256u;
constexpr u32 MARK_WAIT = 4u;
constexpr u32 MARK_END = 5u;
constexpr u32 NO_WAY = 1073741824u;
constexpr u16 NONE = 65535u;
constexpr u16 EACH = 65534u;
constexpr u8 PAIR_RING = 2u;
constexpr u32 WIPE_PERIOD = 1073741824u;
constexpr u8 SCALE = 1u;
constexpr u8 DIVIDE = 2u;
constexpr u8 READS_WINDOW = 4u;
constexpr u8 WRITES_WINDOW = 8u;
constexpr u8 LAGS = 16u;
constexpr u8 PIECES = 32u;
constexpr u8 NEARBY = 64u;
constexpr u32 TIER_SLOTS = 32u;
constexpr u32 LANE_SLOTS = 8u;
constexpr u32 TALLY_TAIL = 80u;
enum class Action : u8 { Fold, Scatter, Gather, Copy };
enum class Buffer : u8 { Input, Output, Bias, Scratch, Absent };
enum class Role : u8 { Collective, Send, Recv, Local };
struct alignas(2) Operand {
  Buffer buffer;
  u16 slice;
};
static_assert(sizeof(Operand) == 4, "as in Rust");
struct alignas(2) Peers {
  u16 first;
  u16 count;
  u16 holes[2];
};
static_assert(sizeof(Peers) == 8, "as in Rust");
struct alignas(2) Part {
  u16 start;
  u16 end;
};
static_assert(sizeof(Part) == 4, "as in Rust");
struct alignas(8) Step {
  Action action;
  u8 flags;
  u8 ring_in;
  u8 ring_out;
  u16 extent;
  u16 gap;
  Peers from;
  Peers to;
  Operand source;
  Operand other;
  Operand dest;
  u16 own;
  u16 sources;
  u16 ends;
  Part part;
};
static_assert(sizeof(Step) == 48, "as in Rust");
struct alignas(4) Way {
  Part part;
  u32 slots_at;
  u32 room;
};
static_assert(sizeof(Way) == 12, "as in Rust");
struct alignas(8) Reach {
  Way *ways;
  u32 *owners;
  u64 block;
  u32 piece;
  u32 pieces;
  u32 ranks;
  u16 near_slots;
  u16 near;
  u32 entry;
  Way way;
};
static_assert(sizeof(Reach) == 56, "as in Rust");
struct alignas(8) Sweep {
  u8 *buffer;
  u32 bytes;
  u32 total;
  u32 ring;
  u32 cell;
  u32 offsets[NEAR];
};
static_assert(sizeof(Sweep) == 56, "as in Rust");
struct alignas(8) Burst {
  Sweep send;
  u32 copied;
  u32 folded;
  u8 sources;
  u8 dests;
  u8 flags;
  u8 earlier;
  u8 *source;
  u8 *dest;
  Sweep gather;
  u8 *copy_from;
  u8 *copy_to;
};
static_assert(sizeof(Burst) == 160, "as in Rust");
struct alignas(8) Task {
  u8 *buffers[3];
  u64 stride;
  u64 total;
  u32 chunk;
  u32 rounds;
  u16 slots;
  u16 steps;
  u32 cell;
  u64 signature[4];
  u64 *windows[2];
  u64 factor;
  u16 peer;
  u16 tally;
  u16 next;
  Role role;
  Op op;
  bool packets;
  bool meets;
  u16 first_block;
  u16 blocks;
};
static_assert(sizeof(Task) == 128, "as in Rust");
struct alignas(8) Area {
  u64 arrived[MAX_SLOTS];
  u64 freed[MAX_SLOTS];
  u64 finished[16];
  u64 signature[4];
};
static_assert(sizeof(Area) == 2208, "as in Rust");
struct alignas(16) Peer {
  u8 *inbox;
  u8 *outbox;
  u32 rank;
  u32 remote;
  u64 offset;
};
static_assert(sizeof(Peer) == 32, "as in Rust");
struct alignas(8) Tally {
  u64 sequence[MAX_BLOCKS];
  u64 gate;
  u32 arrivals;
  u32 faulted;
};
static_assert(sizeof(Tally) == 1040, "as in Rust");
struct alignas(8) Launch {
  Peer *peers;
  Tally *tallies;
  Alarm *alarm;
  u16 size;
  u16 me;
  u8 others;
  u8 copies;
  u8 depth;
  bool is_signed;
  u32 area;
  u32 slots_at;
  u8 *inboxes[NEAR];
  u8 *outboxes[NEAR];
  u8 *scratch;
  ProxyQueue *proxy;
  u64 host_skew;
  u64 segment;
  u64 *log;
  u8 tracks[MAX_BLOCKS];
  u64 body[BODY_WORDS];
};
static_assert(sizeof(Launch) == 4080, "as in Rust");
}  // namespace farside
