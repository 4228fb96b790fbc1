// The kernels that run plans. src/collective/host/ is their twin, and docs/architecture.md has the protocol.
#pragma once
#include "executor/packets.hpp"
#include "executor/slots.hpp"

namespace farside {
FARSIDE_DEVICE const Task& first_task(const Launch& launch) {
  return *reinterpret_cast<const Task*>(launch.body + (launch.others ? 2 * launch.tracks[block_index()] : 0));
}

// The last wave of a block, its clerk, looks after signatures, so it takes no packets.
FARSIDE_DEVICE Crew packet_crew(const Task& task, u32 block) {
  const u32 workers = block_threads() - WAVE;
  return {block * workers + thread_index(), task.blocks * workers};
}

// Runs a tiered task's steps, in a lane if it is a message that needs one.
template <class T, class Check>
FARSIDE_DEVICE bool run_tiers(const Call<T, false, true>& call, Desk& desk, bool clerk, Check check) {
  Slots<T, true> slots{call, desk};
  Peer& peer = desk.peers[call.pairwise() ? call.task.peer : 0];
  // The receiver does not wait for a block without a round, which could therefore miss its grant.
  const bool first = thread_index() == WORKERS, borrows = call.needs_lane() && call.role == Role::Send && call.block < call.task.rounds;
  const auto outbox = [&] { return call.launch.peers[call.entry(call.task.peer)].outbox; };
  if (first && call.needs_lane() && call.role == Role::Recv && call.block == 0) call.grant(peer);
  if (borrows) {
    if (clerk) check(MAX_PEERS), slots.mail_at = call.await_grant(peer.inbox);
    // The proxy sends from the copy of this track's own lane.
    if (first && peer.remote) peer.outbox = outbox() + call.reach().way.slots_at - slots.mail_at;
    if (!call.sync()) return false;
  }
  if (!(clerk ? slots.clerk(check) : slots.work())) return false;
  if (!borrows || !peer.remote) return true;
  // That copy is free again only when all has arrived. The track's next message may have no lane.
  if (first) peer.outbox = outbox(), call.require(call.await_receipt(peer.inbox, 2));
  return call.sync();
}

// Runs any launch of a team that is `TIERED`, or of one that is not. `Slots` explains `PLAIN`, which is a tenth faster.
template <class T, bool TIERED, bool PLAIN = false>
FARSIDE_DEVICE void execute(const Launch& launch) {
  FARSIDE_SHARED Desk desk;
  FARSIDE_SHARED Status status;
  FARSIDE_SHARED u64 first_sequence;
  assume_flat();
  const u32 thread = thread_index();
  const Task* task = &first_task(launch);
  const u32 block = block_index() - task->first_block;
  const bool local = task->role == Role::Local, clerk = thread >= WORKERS;
  const auto head = [&] { return Call<T, false, TIERED>{launch, *task, status, task->role, block, 0}; };
  if (thread < launch.size) desk.peers[thread] = launch.peers[TIERED ? head().entry(thread) : thread], desk.owed[thread] = false;
  await_stream();
  if (thread == WORKERS) status.failed = desk.marks = 0, first_sequence = local ? 0 : load_relaxed((TIERED ? head().numbers() : launch.tallies[task->tally].sequence) + block);
  block_sync();
  FARSIDE_NO_UNROLL
  for (u64 sequence = first_sequence;; task = reinterpret_cast<const Task*>(launch.body + task->next), sequence++) {
    Call<T, false, TIERED> call{launch, *task, status, task->role, block, sequence};
    if (task->role == Role::Send) {
      if (thread == 0) call.require(call.await_receipt(desk.peers[task->peer].inbox));
      if (!call.sync()) return;
    }
    const u64 factor = clerk ? call.late_factor() : 0;
    if (clerk) {
      if (thread % WAVE == 0) desk.factors[launch.me] = call.own_factor(factor);
      const bool signs = block == 0 && !local && task->role != Role::Recv;
      // Peers are about to use buffers that an earlier task may have written; what earlier kernels
      // wrote was released when they ended. Pairs with the fence below.
      if (signs && sequence != first_sequence && (task->windows[0] || task->windows[1])) fence_release();
      FARSIDE_NO_UNROLL
      for (u32 p = call.first_partner(); signs && p < call.partners_end(); p += WAVE)
        if (p != launch.me) call.sign(desk.peers[p], factor), desk.owed[p] = desk.peers[p].remote;
      if (!local && !task->next) call.count(sequence + 1, block, task->blocks);
    }
    // Signatures are checked before the first wait for data, which a mismatch would make endless.
    const bool checks = !local && task->role != Role::Send && (block == 0 || task->meets || TIERED);
    u32 checked = clerk && !local ? 0 : MAX_PEERS;
    const auto check = [&](u32 end) {
      if (checked >= end) return;
      const u32 last = least(end, call.partners_end());
      wave_sync();
      FARSIDE_NO_UNROLL
      for (u32 p = call.first_partner(); p < last; p += WAVE)
        if (desk.owed[p]) call.send_signature(desk.peers[p], factor), desk.owed[p] = false;
      wave_sync();
      FARSIDE_NO_UNROLL
      for (u32 p = call.first_partner(); checks && p < last; p += WAVE)
        if (p != launch.me && p >= checked) desk.factors[p] = call.check(desk.peers[p].inbox, p);
      checked = end;
    };
    if (task->meets || task->packets) check(MAX_PEERS);
    if (task->meets && clerk) fence_acquire();
    if (task->meets && !call.sync()) return;
    if constexpr (TIERED) {
      if (!run_tiers(call, desk, clerk, check)) return;
    } else if (!task->packets) {
      Slots<T, false, PLAIN> slots{call, desk};
      if (!(clerk ? slots.clerk(check) : slots.work())) return;
    } else if (!clerk) {
      const Call<T, true> message{launch, *task, status, task->role, block, sequence};
      const Packets<T, 1, PLAIN> packets{message, *reinterpret_cast<const Burst*>(task + 1), packet_crew(*task, block)};
      packets.send([] { return true; }), packets.gather();
    }
    if (local) block_sync();
    if ((!local && !call.finish(task->next)) || !task->next) return;
  }
}

// Runs a track that is one burst. `WAYS` says whether it is a collective or a message. `PLAIN` promises whole words,
// and that a collective is alone in its launch and needs no factors.
template <class T, u32 WAYS, bool PLAIN>
FARSIDE_DEVICE void burst(const Launch& launch, const Task& task, Status& status, u64* factors) {
  constexpr bool BATCH = WAYS > 1 && !PLAIN;
  const Role role = WAYS == 1 ? task.role : Role::Collective;
  const Burst& plan = *reinterpret_cast<const Burst*>(&task + 1);
  Call<T, true> call{launch, task, status, role, block_index() - (PLAIN && WAYS > 1 ? 0 : task.first_block), 0};
  // The collectives of a launch share one tally.
  const u32 own = WAYS == 1 ? call.block : block_index(), earlier = BATCH ? plan.earlier : 0, later = BATCH ? launch.others - earlier : 0;
  const u64* const number = call.tally()->sequence + own;
  // Around a wipe, which needs all earlier calls over and no later one begun, they take turns.
  const auto in_turn = [&] { return (u32(call.sequence) - earlier + CELLS + 1) % WIPE_PERIOD < CELLS + 3; };
  bool ok = true;
  const auto take_number = [&] {
    call.sequence = load_relaxed(number) + earlier;
    if (earlier && in_turn()) return ok = call.await_gate(call.sequence);
    return ok = role != Role::Send || call.await_receipt(launch.inboxes[task.peer]);
  };
  const Packets<T, WAYS, PLAIN> packets{call, plan, packet_crew(task, call.block)};
  const bool clerk = thread_index() >= block_threads() - WAVE;
  const u32 p = call.first_partner();
  const bool partner = call.block == 0 && p < call.partners_end() && p != launch.me;
  Peer peer = {};
  if (!clerk) {
    await_stream();
    packets.send(take_number);
  } else {
    if (partner) peer = launch.peers[p];
    status.failed = 0;
    await_stream();
    const bool scales = BATCH && task.meets;
    const u64 factor = scales ? call.late_factor() : 0;
    if (take_number() && partner && role != Role::Recv) call.sign(peer, factor);
    if (scales && p < launch.size) factors[p] = p == launch.me ? call.own_factor(factor) : call.check(launch.inboxes[p], p);
  }
  block_sync();
  if (!clerk) {
    if (ok && packets.fold(factors)) packets.gather();
  } else {
    call.count(call.sequence + later + 1, own, BATCH ? block_count() : task.blocks);
    if (partner && role != Role::Send) call.check(peer.inbox, p);
  }
  call.finish(false, later && in_turn());
}

// Runs a launch of such tracks. A plain collective lies at a fixed place, which makes every field an immediate operand.
template <class T, bool PLAIN>
FARSIDE_DEVICE void bursts(const Launch& launch) {
  FARSIDE_SHARED Status status;
  FARSIDE_SHARED u64 factors[NEAR];
  assume_flat();
  const Task& first = *reinterpret_cast<const Task*>(launch.body);
  if (first.role == Role::Collective) burst<T, NEAR, PLAIN>(launch, PLAIN ? first : first_task(launch), status, PLAIN ? nullptr : factors);
  // Messages are not reduced, so they need no kernel but one type's.
  else if constexpr (sizeof(T) == 4 && !Element<T>::INTEGER) burst<T, 1, PLAIN>(launch, first_task(launch), status, nullptr);
}
}  // namespace farside

// Each of these defines a kernel for one type of element: for plain launches, for any, likewise for bursts, and for tiered teams.
#define FARSIDE_ENTRY(name, ...)                                                                   \
  FARSIDE_KERNEL(farside::WORKERS + farside::WAVE) name(FARSIDE_ARGUMENT farside::Launch launch) { \
    __VA_ARGS__(FARSIDE_IN_PLACE(launch));                                                         \
  }
#define FARSIDE_EXECUTE(T) FARSIDE_ENTRY(farside_execute, farside::execute<T, false, true>)
#define FARSIDE_EXECUTE_ANY(T) FARSIDE_ENTRY(farside_execute_any, farside::execute<T, false>)
#define FARSIDE_BURST(T) FARSIDE_ENTRY(farside_burst, farside::bursts<T, true>)
#define FARSIDE_BURST_ANY(T) FARSIDE_ENTRY(farside_burst_any, farside::bursts<T, false>)
#define FARSIDE_TIERS(T) FARSIDE_ENTRY(farside_tiers, farside::execute<T, true>)
