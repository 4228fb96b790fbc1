// The collectives that only move data, inside a kernel: all-to-all, all-gather and broadcast.
//
// `dest` is symmetric, and is written only once its owner has called. It is complete on return.
#pragma once
#include "round.hpp"
#include "sync.hpp"

namespace farside {
// Each member that sends gives every member `bytes`, from `source + receiver * source_step` to
// `dest + sender * dest_step`.
struct Exchange {
  u8* dest;
  const u8* source;
  usize bytes, dest_step, source_step;
  // The one member that sends, or -1 if all do.
  i32 root;

  FARSIDE_DEVICE bool sends(u32 member) const { return root < 0 || u32(root) == member; }
};

template <class Group>
FARSIDE_DEVICE bool exchange_in_a_round(const Round<Group>& round, const Exchange& job) {
  const Lanes lanes = Group::lanes();
  const u32 packets = round.packets, items = packets * round.shape.size, bytes = u32(job.bytes);
  const bool sending = job.sends(round.shape.rank);
  bool ok = true;
  FARSIDE_NO_UNROLL
  for (u32 first = lanes.index; first < items; first += ROUND_BATCH * lanes.count) {
    u64 bits[ROUND_BATCH] = {};
    FARSIDE_UNROLL
    for (u32 i = 0; i < ROUND_BATCH; i++) {
      const u32 item = first + i * lanes.count, at = item % packets * 8;
      if (item < items && sending) bits[i] = read_packet(job.source + item / packets * job.source_step + at, bytes - at);
    }
    FARSIDE_UNROLL
    for (u32 i = 0; i < ROUND_BATCH; i++) {
      // A member with nothing to say still sends one packet, to keep the round in step.
      const u32 item = first + i * lanes.count;
      if (item < items && (sending || item % packets == 0)) round.send(item / packets, item % packets, bits[i]);
    }
  }
  // `source` may be part of `dest`.
  Group::sync();
  FARSIDE_NO_UNROLL
  for (u32 first = lanes.index; first < items; first += ROUND_BATCH * lanes.count) {
    u64 bits[ROUND_BATCH];
    const auto item = [&](u32 i) { return first + i * lanes.count; };
    const auto wanted = [&](u32 i) { return item(i) < items && (job.sends(item(i) / packets) || item(i) % packets == 0); };
    ok = ok && round.receive(bits, wanted, item);
    FARSIDE_UNROLL
    for (u32 i = 0; i < ROUND_BATCH; i++) {
      const u32 member = item(i) / packets, at = item(i) % packets * 8;
      if (!ok || item(i) >= items || !job.sends(member)) continue;
      write_packet(job.dest + member * job.dest_step + at, bytes - at, bits[i]);
    }
  }
  round.end();
  return ok;
}

// Out of line where calls need no stack: a kernel may have many collectives, and a large one does not notice a call.
FARSIDE_APART bool put_bulk(Lanes lanes, Remote to, const void* from, usize bytes) { return put(lanes, to, from, bytes); }

// Puts `bytes(member)` from `source(member)` at the symmetric `dest(member)` of each member, and then waits
// until every member's puts are complete. The members start at different targets.
template <class Group, class Dest, class Source, class Bytes>
FARSIDE_DEVICE bool put_to_all(const State* state, TeamState* team, Dest dest, Source source, Bytes bytes) {
  const TeamShape shape = team->shape;
  bool ok = true;
  share_out(Group::lanes(), shape.size, [&](u32 job, Lanes crew) {
    const u32 member = member_after(shape, job + 1);
    ok = ok && put_bulk(crew, remote(state, dest(member), rank_of(shape, member)), source(member), bytes(member));
  });
  return barrier<Group>(state, team) && ok;
}

template <class Group>
FARSIDE_DEVICE bool exchange(const State* state, TeamState* team, const Exchange& job) {
  if (job.bytes == 0) return true;
  const TeamState seen = *team;
  if (Round<Group>::fits(seen, job.bytes)) {
    return exchange_in_a_round(Round<Group>::begin(state, team, seen, u32(job.bytes)), job);
  }
  bool ok = sync<Group>(state, team);
  // A large broadcast takes two hops, in which no member moves more than its size: the root deals it out in slices.
  const u32 me = seen.shape.rank, members = seen.shape.size;
  const bool deals = job.root >= 0 && job.bytes * (members - 1) > 128 << 10;
  const usize slice = deals ? (job.bytes / members + 128) & ~usize(127) : 0;
  FARSIDE_NO_UNROLL
  for (u32 relays = 0; relays <= deals; relays++) {
    const auto start = [&](u32 member) { return least((relays ? me : member) * slice, job.bytes); };
    const auto dest = [&](u32 member) { return job.dest + me * job.dest_step + start(member); };
    const auto source = [&](u32 member) { return (relays ? job.dest : job.source + member * job.source_step) + start(member); };
    const auto bytes = [&](u32 member) {
      const bool sends = ok && (relays ? member != me : job.sends(me));
      return !sends ? 0 : deals ? least(job.bytes - start(member), slice) : job.bytes;
    };
    ok = put_to_all<Group>(state, team, dest, source, bytes) && ok;
  }
  return ok;
}

// Block `j` of member `i`'s source becomes block `i` of member `j`'s dest. Not in place.
template <class Group>
FARSIDE_DEVICE bool all_to_all(const State* state, TeamState* team, void* dest, const void* source, usize bytes) {
  return exchange<Group>(state, team, {static_cast<u8*>(dest), static_cast<const u8*>(source), bytes, bytes, bytes, -1});
}

// Member `i`'s source becomes block `i` of every dest.
template <class Group>
FARSIDE_DEVICE bool all_gather(const State* state, TeamState* team, void* dest, const void* source, usize bytes) {
  return exchange<Group>(state, team, {static_cast<u8*>(dest), static_cast<const u8*>(source), bytes, bytes, 0, -1});
}

// The root's source becomes every dest, its own too.
template <class Group>
FARSIDE_DEVICE bool broadcast(const State* state, TeamState* team, void* dest, const void* source, usize bytes, i32 root) {
  return exchange<Group>(state, team, {static_cast<u8*>(dest), static_cast<const u8*>(source), bytes, 0, 0, root});
}
}  // namespace farside
