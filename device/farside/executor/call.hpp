// What every call does whatever its plan: its number, its signature and its end.
#pragma once
#include "../proxy.hpp"
#include "../shared/plan.hpp"
#include "words.hpp"

namespace farside {
// What the threads of a block tell each other.
struct Status {
  u32 failed, last;
};

// Has the proxy send `bytes` at `data` of a peer's mailbox from their local copy, and then set a word.
// Unless `signature` is 0, the one at that offset goes first.
FARSIDE_COLD void send_remote(const Launch& launch, const Peer& peer, u32 word, u64 value, u32 data, u32 bytes, u32 signature) {
  proxy_put_signal(launch.proxy, launch.alarm, peer.remote - 1, u32(launch.segment), peer.offset + data,
                   peer.outbox + data + launch.host_skew, bytes, peer.offset + word, value, signature ? u32(peer.offset) + signature : 0);
}

// Tells the host who passed what, and stops every wait of this rank.
FARSIDE_COLD void report(const Launch& launch, const Task& task, u32 position, u64 sequence, Pair theirs) {
  if (atomic_exchange(&launch.tallies->faulted, 1)) return;
  u64* fault = launch.alarm->fault;
  fault[0] = sequence, fault[1] = launch.peers[position].rank, fault[2] = task.signature[0], fault[3] = task.signature[1];
  fault[4] = theirs.low, fault[5] = theirs.high, fault[6] = launch.peers[launch.me].rank;
  // Pairs with the host's acquire of `faulted`.
  store_release(&launch.alarm->faulted, 1);
  store_release(&launch.alarm->abort, 1);
}

// Clears the packets of one parity, before their old tags could be valid again.
FARSIDE_COLD void wipe(const Launch& launch, const Task& task, u32 parity) {
  const bool pairwise = task.role != Role::Collective;
  FARSIDE_NO_UNROLL
  for (u32 i = 0; i < (pairwise ? 1 : 2u * launch.size); i++) {
    const u32 p = pairwise ? task.peer : i / 2;
    u8* area = launch.peers[p].inbox + (2 * (pairwise ? PAIR_RING : i % 2) + parity) * launch.area;
    FARSIDE_NO_UNROLL
    for (u32 at = sizeof(Area) + thread_index() * 16; at < launch.slots_at && p != launch.me; at += block_threads() * 16)
      store_pair(area + at, {});
  }
  // Pairs with the peers' wait for the next signature or receipt.
  fence_release();
}

// One block's view of a task. `MAPPED` promises that no peer is across a network.
// With `TIERED`, a `Reach` follows the task.
template <class T, bool MAPPED, bool TIERED = false>
struct Call {
  // Offsets in an area.
  static constexpr u32 FREED = 8 * (TIERED ? TIER_SLOTS : MAX_SLOTS), FINISHED = 2 * FREED, SIGNATURE = FINISHED + sizeof(Area::finished);

  const Launch& launch;
  const Task& task;
  Status& status;
  const Role role;
  // Counted within the track.
  const u32 block;
  u64 sequence;

  FARSIDE_DEVICE u32 area(u32 ring) const { return (2 * ring + (u32(sequence) & 1)) * launch.area; }
  FARSIDE_DEVICE u32 cell() const { return u32(sequence) / 2 % CELLS; }
  FARSIDE_DEVICE bool pairwise() const { return role != Role::Collective; }
  FARSIDE_DEVICE const Reach& reach() const { return *reinterpret_cast<const Reach*>(&task + 1); }
  FARSIDE_DEVICE bool is_mail() const { return TIERED && pairwise(); }
  // Where `Launch::peers` has the peer at a position.
  FARSIDE_DEVICE u32 entry(u32 position) const { return is_mail() && position == task.peer ? launch.size + reach().entry : position; }
  FARSIDE_DEVICE Tally* tally() const {
    if (is_mail()) return reinterpret_cast<Tally*>(usize(launch.tallies) + (2 * reach().entry + u32(role)) * TALLY_TAIL);
    return launch.tallies + (pairwise() ? task.tally : 0);
  }
  // The track's copies of its next number.
  FARSIDE_DEVICE u64* numbers() const { return tally()->sequence + (is_mail() ? MAX_BLOCKS - LANE_SLOTS : 0); }
  FARSIDE_DEVICE void require(bool ok) const {
    if (!ok) status.failed = 1;
  }
  // Meets the block. False if any of its threads has failed.
  FARSIDE_DEVICE bool sync() const {
    block_sync();
    return !status.failed;
  }

  // `factors` has each source's factor for PreMulSum.
  FARSIDE_DEVICE Rule rule(u32 flags, const u64* factors) const {
    const u32 divisor = flags & DIVIDE ? (TIERED ? reach().ranks : launch.size ? launch.size : 1) : 0;
    return {task.op, bool(flags & SCALE), launch.is_signed, divisor, task.factor, task.op == Op::PreMulSum ? factors : nullptr};
  }

  // Sets a word of a peer's mailbox. A fence by the caller orders it after mapped data.
  FARSIDE_DEVICE void post(const Peer& peer, u32 word, u64 value, u32 data = 0, u32 bytes = 0, bool signs = false) const {
    if (!MAPPED && peer.remote) send_remote(launch, peer, word, value, data, bytes, signs ? signature_at() : 0);
    else store_relaxed(reinterpret_cast<u64*>(peer.outbox + word), value);
  }

  // The messages that the peer of a send has finished. It needs the area of the one before last.
  FARSIDE_DEVICE bool await_receipt(const u8* inbox, u32 ahead = 0) const {
    const u64* finished = reinterpret_cast<const u64*>(inbox + 2 * PAIR_RING * launch.area + FINISHED);
    return wait_until(launch.alarm, [&] { return load_relaxed(finished) + 1 >= sequence + ahead; });
  }

  // Whether it is a message whose slots are a lane of the receiver's.
  FARSIDE_DEVICE bool needs_lane() const { return is_mail() && role != Role::Local && !reach().way.room; }
  FARSIDE_DEVICE void grant(const Peer& peer) const {
    post(peer, 2 * PAIR_RING * launch.area + FINISHED + 8, (sequence + 1) << 24 | reach().way.slots_at >> 8);
  }
  // Gives the offset of the lane.
  FARSIDE_DEVICE u32 await_grant(const u8* inbox) const {
    const u64* grant = reinterpret_cast<const u64*>(inbox + 2 * PAIR_RING * launch.area + FINISHED + 8);
    require(wait_until(launch.alarm, [&] { return (load_relaxed(grant) ^ (sequence + 1) << 24) >> 24 == 0; }));
    return u32(load_relaxed(grant)) << 8;
  }

  // The rest is for the last wave of a block, the clerk, whose lanes share the partners.
  FARSIDE_DEVICE u32 first_partner() const { return (pairwise() ? task.peer : 0) + thread_index() % WAVE; }
  FARSIDE_DEVICE u32 partners_end() const { return pairwise() ? task.peer + 1 : launch.size; }
  FARSIDE_DEVICE u32 signature_at() const { return area(pairwise() ? PAIR_RING : 0) + (TIERED ? SIGNATURE : launch.slots_at - 32 * (1 + cell())); }
  FARSIDE_DEVICE u64 stamp() const { return (sequence | 0x80) << 56; }

  // The bits of this rank's factor, if the signature does not hold them yet.
  FARSIDE_DEVICE u64 late_factor() const {
    return task.op == Op::PreMulSum && task.factor ? load_bytes(reinterpret_cast<const u8*>(task.factor), sizeof(T)) : 0;
  }

  static FARSIDE_DEVICE u64 widen_factor(u64 low, u64 high) {
    u64 factor = 0;
    copy_bits(&factor, Accumulator<T, u64>::of(u32(low) | high << 32).value, sizeof(typename Element<T>::Wide));
    return factor;
  }

  FARSIDE_DEVICE u64 own_factor(u64 late) const { return widen_factor(task.signature[2] | late, task.signature[3] | late >> 32); }

  // Over a network this only fills the local copy, which leaves with the first data or by `send_signature`.
  FARSIDE_DEVICE void sign(const Peer& peer, u64 factor) const {
    const u64 *own = task.signature, mark = stamp();
    const Pair what{own[0] | mark, own[1] | mark}, where{own[2] | mark | u32(factor), own[3] | mark | factor >> 32};
    store_pair(peer.outbox + signature_at(), what), store_pair(peer.outbox + signature_at() + 16, where);
  }

  FARSIDE_DEVICE void send_signature(const Peer& peer, u64 factor) const {
    post(peer, signature_at() + 24, task.signature[3] | stamp() | factor >> 32, signature_at(), 24);
  }

  // Waits for the signature of the peer at `position`, compares it, and gives that peer's factor.
  FARSIDE_DEVICE u64 check(const u8* inbox, u32 position) const {
    const u64 *own = task.signature, mark = stamp();
    Pair what, where;
    const bool arrived = wait_until(launch.alarm, [&] {
      what = load_pair(inbox + signature_at()), where = load_pair(inbox + signature_at() + 16);
      return ((what.low ^ mark) | (what.high ^ mark) | (where.low ^ mark) | (where.high ^ mark)) >> 56 == 0;
    });
    const u64 place = ((where.low ^ own[2]) | (where.high ^ own[3])) << 8 >> 40;
    const bool agrees = what.low == (own[0] | mark) && what.high == (own[1] | mark) && !place;
    if (arrived && !agrees) report(launch, task, entry(position), sequence, what);
    require(arrived && agrees);
    return widen_factor(where.low, where.high);
  }

  // Makes `next` the number of the track's next call. Each of the `blocks` has read its `own` copy by now, and
  // the copies of absent blocks were last read in an earlier launch.
  FARSIDE_DEVICE void count(u64 next, u32 own, u32 blocks) const {
    FARSIDE_NO_UNROLL
    for (u32 i = own + thread_index() % WAVE * blocks; i < (is_mail() ? LANE_SLOTS : launch.copies); i += WAVE * blocks) numbers()[i] = next;
  }

  // For the whole block: what the last one to finish does, and the wait for that if the track goes on.
  // Another track may wait for it too, if it is `awaited`.
  FARSIDE_DEVICE bool finish(bool goes_on, bool awaited = false) const {
    const bool wipes = !TIERED && (u32(sequence) + 2) % WIPE_PERIOD < 2 && role != Role::Send, first = thread_index() == 0;
    if (!goes_on && !awaited && !wipes && role != Role::Recv) return true;
    if (!sync()) return false;
    const bool shared = task.blocks > 1, gated = awaited || (goes_on && shared);
    // The next task may read what this one wrote. Pairs with the wait for the gate.
    if (first && gated) fence_release();
    const bool last = first && (!shared || atomic_add(&tally()->arrivals, 1) == task.blocks - 1u);
    if (wipes) {
      if (first) status.last = last;
      block_sync();
      if (status.last) wipe(launch, task, sequence & 1);
      block_sync();
    }
    if (last && shared) store_relaxed(&tally()->arrivals, 0);
    if (last && role == Role::Recv) post(launch.peers[entry(task.peer)], 2 * PAIR_RING * launch.area + FINISHED, sequence + 1);
    if (last && gated) store_release(&tally()->gate, sequence + 1);
    if (first && gated && goes_on) require(await_gate(sequence + 1));
    return !goes_on || sync();
  }

  FARSIDE_DEVICE bool await_gate(u64 number) const {
    return wait_until(launch.alarm, [&] { return load_acquire(&tally()->gate) == number; });
  }
};
}  // namespace farside
