// One-sided calls on a place in any rank's memory: by loads and stores where it is mapped, else through
// the proxy. A call that returns false met a failed world.
//
// Nothing here orders memory unless it says so.
#pragma once
#include "group.hpp"
#include "proxy.hpp"
#include "shared/remote.hpp"

namespace farside {
FARSIDE_DEVICE Address address_of(const Remote& place) { return {place.rank, place.segment, place.offset}; }

// Stores an unsigned integer, undivided.
template <class Word>
FARSIDE_DEVICE bool store(const Remote& to, Word value) {
  if (!to.mapped) {
    return proxy_word(to.proxy, to.alarm, Errand::Store, Rmw::Swap, address_of(to), sizeof value, value, 0, false).ok;
  }
  store_relaxed(reinterpret_cast<Word*>(to.mapped), value);
  return true;
}

// These lanes' share of a put. Each lane is done with `from` when it returns.
FARSIDE_DEVICE bool put(Lanes lanes, const Remote& to, const void* from, usize bytes) {
  if (!to.mapped) {
    u8* local = static_cast<u8*>(const_cast<void*>(from));
    return proxy_copy(to.proxy, to.alarm, Errand::Put, address_of(to), local, bytes, lanes.index, lanes.count);
  }
  copy(to.mapped, from, bytes, lanes.index, lanes.count);
  return true;
}

// These lanes' share of a get. Each lane's part has arrived when it returns.
FARSIDE_DEVICE bool get(Lanes lanes, void* to, const Remote& from, usize bytes) {
  if (!from.mapped) {
    u8* local = static_cast<u8*>(to);
    return proxy_copy(from.proxy, from.alarm, Errand::Get, address_of(from), local, bytes, lanes.index, lanes.count);
  }
  // Drops what an earlier get left in the caches. Pairs with the owner's `fence` or `quiet`.
  fence_acquire();
  copy(to, from.mapped, bytes, lanes.index, lanes.count);
  return true;
}

// Loads an unsigned integer, undivided.
template <class Word>
FARSIDE_DEVICE Reply load(const Remote& from) {
  if (from.mapped) return {load_relaxed(reinterpret_cast<Word*>(from.mapped)), true};
  return proxy_word(from.proxy, from.alarm, Errand::Load, Rmw::Load, address_of(from), sizeof(Word), 0, 0, true);
}

// An atomic on a `u32` or `u64`. The reply has the old value only with `fetch`.
//
// The atomics of GPUs, CPUs and NICs are not atomic against one another. So unless the word is
// `native`, every atomic on it goes to its owner's one agent, even from the owner's own kernels.
template <class Word>
FARSIDE_DEVICE Reply atomic(const Remote& at, Rmw op, Word value, Word expected, bool fetch) {
  if (!at.native) {
    // A later store to a mapped word would overtake the queue, so such an atomic is awaited.
    const bool answer = fetch || at.mapped;
    return proxy_word(at.proxy, at.alarm, Errand::Atomic, op, address_of(at), sizeof value, value, expected, answer);
  }
  Word* word = reinterpret_cast<Word*>(at.mapped);
  if (op == Rmw::Swap && !fetch) return {0, store(at, value)};
  if (op == Rmw::Add && !fetch) return post_add(word, value), Reply{0, true};
  switch (op) {
    case Rmw::Swap: return {atomic_exchange(word, value), true};
    case Rmw::CompareSwap: return {atomic_compare(word, expected, value), true};
    case Rmw::Add: return {atomic_add(word, value), true};
    case Rmw::And: return {atomic_and(word, value), true};
    case Rmw::Or: return {atomic_or(word, value), true};
    case Rmw::Xor: return {atomic_xor(word, value), true};
    // Pairs with the writer's `fence` or `quiet`.
    default: return {load_acquire(word), true};
  }
}

// Orders this thread's earlier writes, and those it has synchronised with, before its later ones at
// each target. The proxy keeps the order of its queue by itself. Pairs with `await`.
FARSIDE_DEVICE void fence() { fence_release(); }

// As `fence`, and returns when those writes are complete at every target.
FARSIDE_DEVICE bool quiet(ProxyQueue* proxy, const Alarm* alarm) {
  fence();
  return !proxy || proxy_quiet(proxy, alarm);
}

// Sets (`Rmw::Swap`) or adds to (`Rmw::Add`) a signal, after all that a `fence` would order.
FARSIDE_DEVICE bool signal(const Remote& at, Rmw op, u64 value) {
  fence();
  return op == Rmw::Swap ? store(at, value) : atomic<u64>(at, Rmw::Add, value, 0, false).ok;
}

template <class T>
FARSIDE_EITHER bool compare(T left, Compare how, T right) {
  switch (how) {
    case Compare::Equal: return left == right;
    case Compare::NotEqual: return left != right;
    case Compare::Greater: return left > right;
    case Compare::AtLeast: return left >= right;
    case Compare::Less: return left < right;
    default: return left <= right;
  }
}

// Waits until `ready()`, which polls this rank's own memory with relaxed loads. Whatever the writer
// ordered before its store is then visible. Pairs with `fence`.
template <bool IN_VIEW = false, class Ready>
FARSIDE_DEVICE bool await(const Alarm* alarm, Ready ready) {
  const bool ok = IN_VIEW ? wait_in_view(alarm, ready) : wait_until(alarm, ready);
  fence_acquire();
  return ok;
}
}  // namespace farside
