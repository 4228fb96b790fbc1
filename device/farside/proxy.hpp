// The kernels' end of the queue to the proxy, a host thread that reaches the ranks they cannot.
// src/device/proxy.rs describes the protocol.
//
// Each call is for one thread, and any number may call at once. Requests reach a target in the order
// of their tickets. A call returns false if the world failed first.
#pragma once
#include "move.hpp"
#include "shared/proxy.hpp"
#include "wait.hpp"

namespace farside {
// A place in some rank's segment, as the proxy is told of it.
struct Address {
  u32 rank, segment;
  u64 offset;
};

// The old value of a word, unless the world failed.
struct Reply {
  u64 value;
  bool ok;
};

// One request, owned by this thread from `claim` until `post` or, if it wants an answer, `release`.
//
// A wave draws its tickets together and is far narrower than the queue, so no lane waits for a
// request that a neighbour in lockstep has yet to post.
struct Ticket {
  ProxyQueue* queue;
  const Alarm* alarm;
  u64 number = 0;

  FARSIDE_DEVICE ProxyRequest* request() const { return queue->requests + number % PROXY_SLOTS; }
  FARSIDE_DEVICE u8* bounce() const { return queue->bounce + number % PROXY_SLOTS * PROXY_BOUNCE_BYTES; }

  FARSIDE_DEVICE bool claim(Errand errand, Address at, u64 bytes) {
    number = atomic_add(&queue->tail, 1);
    if (!await_turn(0)) return false;
    ProxyRequest* to = request();
    to->errand = errand, to->rank = at.rank, to->segment = at.segment, to->offset = at.offset, to->bytes = bytes;
    return true;
  }

  FARSIDE_DEVICE bool post(bool answer) const {
    request()->reply = answer;
    pass_turn(PROXY_POSTED);
    return !answer || await_turn(PROXY_ANSWERED);
  }

  FARSIDE_DEVICE void release() const { pass_turn(PROXY_TURNS); }

  // Pairs with `await_turn`, here and in the proxy.
  FARSIDE_DEVICE void pass_turn(u32 step) const {
    store_release(&request()->turn, number / PROXY_SLOTS * PROXY_TURNS + step);
  }

  // Pairs with `pass_turn`, here and in the proxy.
  FARSIDE_DEVICE bool await_turn(u32 step) const {
    const u64 *turn = &request()->turn, wanted = number / PROXY_SLOTS * PROXY_TURNS + step;
    return wait_until(alarm, [=] { return load_acquire(turn) == wanted; });
  }
};

// Writes `bytes` from `source`, then sets the word at `signal_offset` of the same segment to `value`.
// `source` is pinned host memory at the address that the CPU knows it by, unchanged until delivered.
// `ProxyRequest` explains `words`.
FARSIDE_DEVICE bool proxy_put_signal(ProxyQueue* queue, const Alarm* alarm, u32 rank, u32 segment, u64 offset,
                                     const void* source, u64 bytes, u64 signal_offset, u64 value, u32 words) {
  Ticket ticket{queue, alarm};
  if (!ticket.claim(Errand::PutSignal, {rank, segment, offset}, bytes)) return false;
  ProxyRequest* request = ticket.request();
  request->source = u64(source), request->operand = signal_offset, request->value = value, request->words = words;
  return ticket.post(false);
}

// This thread's share of a put or get that `threads` threads make together. `local` may be anywhere,
// since the kernel itself copies it to or from the bounce slots.
FARSIDE_COLD bool proxy_copy(ProxyQueue* queue, const Alarm* alarm, Errand errand, Address at, u8* local, usize bytes,
                             u32 thread, u32 threads) {
  const bool get = errand == Errand::Get;
  for (usize done = usize(thread) * PROXY_BOUNCE_BYTES; done < bytes; done += usize(threads) * PROXY_BOUNCE_BYTES) {
    const usize piece = least(bytes - done, PROXY_BOUNCE_BYTES);
    Ticket ticket{queue, alarm};
    if (!ticket.claim(errand, {at.rank, at.segment, at.offset + done}, piece)) return false;
    if (get && !ticket.post(true)) return false;
    copy(get ? local + done : ticket.bounce(), get ? ticket.bounce() : local + done, piece, 0, 1);
    ticket.request()->reply = false;
    ticket.pass_turn(get ? PROXY_TURNS : PROXY_POSTED);
  }
  return true;
}

// A store or an atomic on a word of `bytes` bytes. With `answer`, waits until it is done.
FARSIDE_COLD Reply proxy_word(ProxyQueue* queue, const Alarm* alarm, Errand errand, Rmw atomic, Address at, u32 bytes,
                              u64 value, u64 expected, bool answer) {
  Ticket ticket{queue, alarm};
  if (!ticket.claim(errand, at, bytes)) return {0, false};
  ProxyRequest* request = ticket.request();
  request->atomic = atomic, request->value = value, request->operand = expected;
  if (!ticket.post(answer)) return {0, false};
  if (answer) value = request->value, ticket.release();
  return {value, true};
}

// Waits until all that was posted before is complete at its targets.
FARSIDE_COLD bool proxy_quiet(ProxyQueue* queue, const Alarm* alarm) {
  // The acquire pairs with the release below, in whichever thread asked last.
  if (load_acquire(&queue->quiet) >= load_relaxed(&queue->tail)) return true;
  Ticket ticket{queue, alarm};
  if (!ticket.claim(Errand::Quiet, {}, 0) || !ticket.post(true)) return false;
  ticket.release();
  store_release(&queue->quiet, ticket.number + 1);
  return true;
}
}  // namespace farside
