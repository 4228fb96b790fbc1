// Runs a plan whose chunks travel through slots or windows, step by step.
//
// A block runs every `blocks`-th round, and needs no other block of its rank. Its last wave, the
// clerk, works out addresses, waits for flags and sets them, while the others only move data. If the
// next step's flags are already there, they go straight on to it.
#pragma once
#include "call.hpp"
#include "rows.hpp"

namespace farside {
// The threads of a block that move data. gfx906 and gfx908 have too few registers for more; launch.rs knows.
#if defined(__gfx906__) || defined(__gfx908__)
constexpr u32 WORKERS = MAX_THREADS / 2;
#else
constexpr u32 WORKERS = MAX_THREADS;
#endif

// One step of one round, as the clerk lays it out.
struct Order {
  // Each source and destination, and the length of each copy or of the fold.
  const u8* from[MAX_PEERS];
  u8* to[MAX_PEERS];
  u32 bytes[MAX_PEERS];
  // The position whose slot each source is, and each destination; `NONE` for other memory.
  u16 sender[MAX_PEERS], receiver[MAX_PEERS];
  // The step's index, or `NONE` after the last; and whether a flag was still missing.
  u32 step, late;
};

// What a block keeps at hand.
struct Desk {
  Peer peers[MAX_PEERS];
  // Each position's factor for PreMulSum.
  u64 factors[MAX_PEERS];
  // Whether this rank's signature has yet to leave for a position.
  bool owed[MAX_PEERS];
  Order orders[2];
  // How many marks the launch's log holds.
  u32 marks;
};

FARSIDE_DEVICE u32 position(const Peers& peers, u32 index) {
  u32 at = peers.first + index;
  at += at >= peers.holes[0];
  return at + (at >= peers.holes[1]);
}

// The clerk's view of an order. Offsets are in mailboxes.
struct Flags {
  // The slot's `arrived` word in the ring that the step takes from, and in the one that it gives to.
  u32 in, out;
  // The chunk that it gives.
  u32 data;
  // How many sources or destinations there are.
  u32 ends;
  // How often the ring has been gone round.
  u32 lap;
  // Whether the sender will need its slot again.
  bool frees;
};

// `PLAIN` promises that all addresses and lengths are multiples of 16, and that there is no log.
template <class T, bool TIERED, bool PLAIN = false>
struct Slots {
  static constexpr u32 FREED = Call<T, false, TIERED>::FREED;
  const Call<T, false, TIERED>& call;
  Desk& desk;
  const Launch& launch = call.launch;
  const Task& task = call.task;
  const Step* const steps = TIERED ? reinterpret_cast<const Step*>(&call.reach() + 1) : reinterpret_cast<const Step*>(&task + 1);
  // The next step to lay out, and its round unless it lags.
  u32 next = 0, front = call.block;
  // Where the slots of a tiered message lie.
  u32 mail_at = TIERED ? call.reach().way.slots_at : 0;

  // What `arrived` and `freed` hold for a round.
  FARSIDE_DEVICE u64 flag(const Flags& flags) const { return (call.sequence << 24) + flags.lap + 1; }

  FARSIDE_DEVICE u8* address(Operand operand, u32 each, u64 within) const {
    const u32 slice = operand.slice == EACH ? each : operand.slice;
    if (operand.buffer == Buffer::Scratch) return launch.scratch + u64(call.block * launch.depth + slice) * task.chunk;
    return operand.buffer == Buffer::Absent ? nullptr : task.buffers[u32(operand.buffer)] + slice * task.stride + within;
  }

  FARSIDE_DEVICE u32 length(u32 slice, u64 within) const {
    const u64 start = slice * task.stride + within, end = least((slice + 1) * task.stride, task.total);
    return slice == NONE || start >= end ? 0 : u32(least(end - start, task.chunk));
  }

  // Writes one end of a tiered order, whose source is position `p` if it `takes`, and whose destination `q` if it `gives`.
  FARSIDE_DEVICE void lay_end(Order& order, const Step& step, u32 i, u32 round, u32 slot, u32 p, bool takes, u32 q, bool gives) const {
    const Reach& reach = call.reach();
    const auto way = [&](u32 position) { return call.pairwise() ? Way{{}, mail_at, reach.way.room} : reach.ways[position]; };
    const u32 each = step.action == Action::Gather ? p : q;
    const Part part = step.part.end ? step.part : way(each).part;
    const u32 start = part.start * reach.piece, span = (part.end - part.start) * reach.piece;
    const u64 within = u64(round) * task.chunk;
    const auto in_ring = [&](u32 position, u32 ring) {
      const Way its = way(position);
      return its.slots_at + (ring % 2 * 2 + (u32(call.sequence) & 1)) * its.room + slot * span;
    };
    const auto local = [&](Operand operand) {
      const bool piecewise = step.flags & PIECES && operand.buffer < Buffer::Bias;
      return piecewise ? task.buffers[u32(operand.buffer)] + u64(round) * reach.piece : address(operand, each, within) + start;
    };
    const u32 filled = length(step.extent == EACH ? each : step.extent, within);
    order.from[i] = takes ? desk.peers[p].inbox + in_ring(p, step.ring_in)
                          : local(i != step.own && step.other.buffer != Buffer::Absent ? step.other : step.source);
    order.to[i] = gives ? desk.peers[q].outbox + in_ring(q, step.ring_out) : local(step.dest);
    order.bytes[i] = filled > start ? least(filled - start, span) : 0;
    order.sender[i] = u16(takes ? p : NONE), order.receiver[i] = u16(gives ? q : NONE);
  }

  // Writes the block's next order.
  FARSIDE_DEVICE Flags lay_out(Order& order) {
    u32 index, round;
    FARSIDE_NO_UNROLL
    do {
      if (front >= task.rounds + task.blocks) return order.step = NONE, order.late = false, Flags{};
      // With one slot for each block, two ranks that both lag would wait for each other.
      index = next, round = front - (steps[index].flags & LAGS && task.slots >= 2 * task.blocks ? task.blocks : 0);
      if (++next == task.steps) next = 0, front += task.blocks;
    } while (round >= task.rounds);
    const Step step = steps[index];
    const u32 slots = TIERED && step.flags & NEARBY ? call.reach().near_slots : task.slots;
    const u32 lap = round / slots, slot = round % slots, chunk = launch.slots_at + slot * task.chunk;
    const u32 in = call.area(step.ring_in), out = call.area(step.ring_out);
    const u64 within = u64(round) * task.chunk;
    const bool folds = step.action == Action::Fold;
    FARSIDE_NO_UNROLL
    for (u32 i = thread_index() % WAVE; i < step.ends; i += WAVE) {
      const bool sends = i < step.to.count, receives = folds ? step.from.count && i < step.sources && i != step.own : !sends;
      const u32 p = folds ? step.from.first + i : position(step.from, i), q = position(step.to, i);
      if constexpr (TIERED) {
        lay_end(order, step, i, round, slot, p, receives, q, sends && step.action != Action::Copy);
        continue;
      }
      const u32 rank = folds ? 0 : desk.peers[sends ? q : p].rank, each = rank - (rank > step.gap);
      const bool takes = receives && !(step.flags & READS_WINDOW);
      const bool gives = sends && !(step.flags & WRITES_WINDOW) && step.action != Action::Copy;
      const u8* from = address(i != step.own && step.other.buffer != Buffer::Absent ? step.other : step.source, each, within);
      u8* to = address(step.dest, each, within);
      if (receives && !takes) from += task.windows[0][p];
      if (sends && step.flags & WRITES_WINDOW) to += task.windows[1][q];
      order.from[i] = takes ? desk.peers[p].inbox + in + chunk : from;
      order.to[i] = gives ? desk.peers[q].outbox + out + chunk : to;
      order.bytes[i] = length(step.extent == EACH ? each : step.extent, within);
      order.sender[i] = u16(takes ? p : NONE), order.receiver[i] = u16(gives ? q : NONE);
    }
    order.step = index, order.late = false;
    return {in + 8 * slot, out + 8 * slot, out + chunk, step.ends, lap, round + slots < task.rounds};
  }

  // Whether this lane's sources have arrived, and its destinations are free.
  FARSIDE_DEVICE bool is_ready(const Order& order, const Flags& flags) const {
    const auto word = [&](u32 p, u32 at) { return reinterpret_cast<const u64*>(desk.peers[p].inbox + at); };
    bool ready = true;
    FARSIDE_NO_UNROLL
    for (u32 i = thread_index() % WAVE; i < flags.ends; i += WAVE) {
      const u32 p = order.sender[i], q = order.receiver[i];
      const u64 room = q != NONE && flags.lap ? load_relaxed(word(q, flags.out + FREED)) + 1 : flag(flags);
      // Pairs with the fence in `signal`.
      ready &= (p == NONE || load_acquire(word(p, flags.in)) == flag(flags)) && room == flag(flags);
    }
    return ready;
  }

  // Tells the peers of a finished order that their chunks were taken, and that one has arrived.
  FARSIDE_DEVICE void signal(const Order& order, const Flags& flags) const {
    FARSIDE_NO_UNROLL
    for (u32 i = thread_index() % WAVE; i < flags.ends; i += WAVE) {
      const u32 p = order.sender[i], q = order.receiver[i];
      // The chunk has been read, so its slot is freed without a fence.
      if (p != NONE && flags.frees) call.post(desk.peers[p], flags.in + FREED, flag(flags));
      if (q == NONE) continue;
      // Pairs with `is_ready`, and covers the whole block through the sync before it. A post to the proxy has its own.
      if (!desk.peers[q].remote) fence_release();
      call.post(desk.peers[q], flags.out, flag(flags), TIERED ? u32(order.to[i] - desk.peers[q].outbox) : flags.data, order.bytes[i], desk.owed[q]);
      desk.owed[q] = false;
    }
  }

  FARSIDE_DEVICE void fold(const Step& step, const Order& order, Crew crew) const {
    const u32 dests = step.to.count + (step.dest.buffer != Buffer::Absent), bytes = order.bytes[0];
    const Ends ends{order.from, order.to, step.sources, dests, step.flags & WRITES_WINDOW ? 0u : step.to.count};
    const Rule rule = call.rule(step.flags, desk.factors + step.from.first);
    if (PLAIN) return fold_rows<T, true>(ends, rule, 0, bytes, crew);
    // Slots are aligned and windows alike, so vectors that suit one peer's operand suit all but this rank's own.
    const u32 skew = usize(step.to.count ? order.to[0] : order.from[step.own ? 0 : step.sources - 1]) % 16;
    const u32 head = skew % sizeof(T) && !only_copies(ends, rule) ? 0 : least((0 - skew) % 16, bytes), tail = bytes - (bytes - head) % 16;
    // The last wave has the least to do.
    const u32 word = crew.threads - 1 - crew.thread, at = (word < 2 ? 0 : tail) + word % 2 * 8, end = word < 2 ? head : bytes;
    if (word < 4 && at < end) fold_word<T>(ends, rule, at, end - at);
    const auto is_aligned = [&](const u8* operand) { return (usize(operand) + head) % 16 == 0; };
    const bool reads_aligned = is_aligned(order.from[0]) && is_aligned(order.from[step.own == NONE ? 0 : step.own]) && is_aligned(order.from[step.sources - 1]);
    if (reads_aligned && is_aligned(order.to[0]) && is_aligned(order.to[dests - 1])) fold_rows<T, true>(ends, rule, head, tail, crew);
    else fold_skewed<T>(ends, rule, head, tail, crew);
  }

  // The waves split into a power of two of crews, each with its own peers.
  static FARSIDE_DEVICE void exchange(const Step& step, const Order& order, Crew all) {
    const u32 wave = all.thread / WAVE, shift = 31 - leading_zeros(least(2 * step.ends - !!step.ends, all.threads / WAVE) | 1);
    const Crew crew{(wave >> shift) * WAVE + all.thread % WAVE, all.threads >> shift};
    const bool result = step.action != Action::Scatter || step.flags & WRITES_WINDOW;
    FARSIDE_NO_UNROLL
    for (u32 i = wave & ((1 << shift) - 1); i < step.ends; i += 1 << shift)
      if (order.to[i] != order.from[i]) carry<PLAIN>(order.to[i], order.from[i], order.bytes[i], result, crew);
  }

  // Copies between a piece of each rank's block and the chunks of a step's rails. The waves share the pieces.
  FARSIDE_DEVICE void exchange_pieces(const Step& step, const Order& order, Crew all) const {
    const Reach& reach = call.reach();
    const bool packs = step.source.buffer == Buffer::Input;
    const u32 pieces = step.part.end - step.part.start, count = step.ends * pieces, rails = packs ? step.source.slice : step.dest.slice;
    const u32 wave = all.thread / WAVE, shift = 31 - leading_zeros(least(count, all.threads / WAVE));
    const Crew crew{(wave >> shift) * WAVE + all.thread % WAVE, all.threads >> shift};
    const u64 done = packs ? order.from[0] - task.buffers[0] : order.to[0] - task.buffers[1];
    FARSIDE_NO_UNROLL
    for (u32 job = wave & ((1 << shift) - 1); job < count; job += 1 << shift) {
      const u32 i = job / pieces, piece = job % pieces, rail = rails == EACH ? position(packs ? step.to : step.from, i) : rails;
      const u32 owner = reach.owners[rail * reach.pieces + step.part.start + piece];
      const u64 in_buffer = owner * reach.block, in_chunk = piece * reach.piece;
      const u32 bytes = owner == ~0u ? 0 : u32(least(reach.block - done, reach.piece));
      carry<PLAIN>(order.to[i] + (packs ? in_chunk : in_buffer), order.from[i] + (packs ? in_buffer : in_chunk), bytes, !packs, crew);
    }
  }

  // For a trace: notes that the first block starts on an order, or on the wait for it.
  FARSIDE_DEVICE void mark(const Order& order, bool waits) const {
    if (PLAIN || !launch.log || block_index() || thread_index() != WORKERS || desk.marks == LOG_MARKS) return;
    const Step* step = order.step == NONE ? nullptr : steps + order.step;
    const u32 what = !step ? MARK_END : (waits ? MARK_WAIT : u32(step->action)) | order.step << 8 | step->ends << 16;
    store_pair(launch.log + 2 * desk.marks++, {nanoseconds(), what | u64(order.bytes[0]) << 32});
  }

  // `check` is called before each wait, with the end of the positions that it may be for, and at the end.
  // False if the world has failed.
  template <class Check>
  FARSIDE_DEVICE bool clerk(Check check) {
    Flags present = {};
    u32 checked = 0;
    FARSIDE_NO_UNROLL
    for (u32 turn = 0;; turn ^= 1) {
      Order& order = desk.orders[turn];
      const Flags coming = lay_out(order);
      wave_sync();
      if (!is_ready(order, coming)) order.late = true;
      const bool over = order.step == NONE;
      const u32 end = TIERED && !over && steps[order.step].flags & NEARBY ? call.reach().near : MAX_PEERS;
      // Tiers pass on what they take, so they take nothing from a peer that may be in another call.
      if (TIERED && !over && checked < end && steps[order.step].from.count) order.late = true, checked = end;
      block_sync();
      const bool late = order.late;
      mark(order, late);
      signal(desk.orders[turn ^ 1], present);
      if (late || over) check(end);
      if (over) return true;
      if (late) call.require(wait_until(launch.alarm, [&] { return is_ready(order, coming); }));
      if (late && !call.sync()) return false;
      if (late) mark(order, false);
      wave_sync();
      present = coming;
    }
  }

  FARSIDE_DEVICE bool work() const {
    const Crew crew{thread_index(), WORKERS};
    FARSIDE_NO_UNROLL
    for (u32 turn = 0;; turn ^= 1) {
      const Order& order = desk.orders[turn];
      block_sync();
      if (order.step == NONE) return true;
      if (order.late && !call.sync()) return false;
      const Step& step = steps[order.step];
      if (step.action == Action::Fold) fold(step, order, crew);
      else if (TIERED && step.flags & PIECES) exchange_pieces(step, order, crew);
      else exchange(step, order, crew);
    }
  }
};
}  // namespace farside
