/* What the machine needs for each call without any library: two processes on two cores, with shared memory.
 * A collective's floor is one exchange and each process's share of the copies and additions, on data that is shared
 * already, is aligned and does not change. */
#define _GNU_SOURCE
#include <stdatomic.h>

#include "floor.h"

static struct { _Alignas(128) atomic_long word; } *flags;
static float *sources[2], *dests[2];
static long turn;
static volatile long sink;

static void post(int line) { atomic_store_explicit(&flags[line].word, turn, memory_order_release); }
/* Pairs with the other process's `post`. */
static void await(int line) { while (atomic_load_explicit(&flags[line].word, memory_order_acquire) < turn) {} }

/* Each writes the line that it has just read, which is the quickest way. */
static void meet(void) { turn++, post(2 + (turn + me) % 2), await(2 + (turn + me + 1) % 2); }

static void strided(float *restrict to, const float *restrict from, size_t floats) {
  for (size_t i = 0; i < floats; i++) to[2 * i] = from[2 * i];
  __asm__ volatile("" ::: "memory");
}

/* Each adds a half, and hands it over while it is in the cache. A small sum is quicker done twice. */
static void sum(size_t half, size_t start) {
  if (count <= CHUNK) return add(dests[me], sources[0], sources[1], count);
  EACH_CHUNK(half) {
    add(dests[me] + start + at, sources[0] + start + at, sources[1] + start + at, n);
    copy(dests[!me] + start + at, dests[me] + start + at, n);
  }
}

static int run(long times) {
  float *own = dests[me], *far = dests[!me];
  const size_t half = count / 2, start = me * half;
  CALL("ping-pong", turn++, me ? (await(1), post(0)) : (post(1), await(0)))
  CALL("put-signal", turn++, me ? await(1) : (void)0, copy(far, sources[me], count), post(me ? 0 : 1), me ? (void)0 : await(0))
  CALL("p", if (me == 0) post(4))
  CALL("g", if (me == 0) sink = flags[4].word)
  CALL("add fetch-add swap compare-swap", if (me == 0) sink = flags[4].word++)
  CALL("put put-nbi get get-nbi", if (me == 0) copy(far, sources[0], count))
  CALL("strided-put strided-get", if (me == 0) strided(far, sources[0], count))
  CALL("barrier sync", meet())
  CALL("allocation", meet(), meet())
  CALL("all-reduce", meet(), sum(half, start))
  CALL("reduce scan", meet(), add(dests[1] + start, sources[0] + start, sources[1] + start, half))
  CALL("reduce-scatter", meet(), add(own, sources[0], sources[1], count))
  CALL("broadcast", meet(), copy(dests[1] + start, sources[0] + start, half))
  CALL("gather scatter send-recv", meet(), copy(own, sources[!me], count))
  CALL("all-gather collect all-to-all", meet(), copy(own, sources[0], count), copy(own + count, sources[1], count))
  CALL("strided-all-to-all", meet(), strided(own, sources[0], count), strided(own + 2 * count, sources[1], count))
  return 0;
}

static void *shared(size_t bytes) {
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  expect(memory != MAP_FAILED, "mapping");
  return memory;
}

int main(int argc, char **words) {
  flags = shared(4096);
  for (int i = 0; i < 2; i++) sources[i] = shared(room(words)), dests[i] = shared(room(words));
  become_two();
  if (argc > 4) measure(words, sources[me], dests[me]);
  wait(NULL);
  return 0;
}
