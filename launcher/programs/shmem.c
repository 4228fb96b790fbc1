/* OpenSHMEM's calls. Where it can, this keeps to version 1.4, so that Open MPI builds it too. */
#include <shmem.h>

#include "harness.h"

enum { SYNCS = 256 };
static long *syncs, *lock, turn, calls;
static uint64_t *flag;
static float *works[2];
static volatile long sink;

static void meet(void) { shmem_barrier_all(); }

/* Consecutive collectives must not share a pSync. A broadcast's root may run ahead, so there are many. */
static long *next_sync(void) {
  if (++calls % SYNCS == 0) shmem_barrier_all();
  return syncs + calls % SYNCS * SHMEM_SYNC_SIZE;
}
#define EVERY_PE 0, 0, pes, next_sync()

static void put_signal(void) {
#if SHMEM_MAJOR_VERSION > 1 || SHMEM_MINOR_VERSION >= 5
  shmem_float_put_signal(dest, source, count, flag, turn, SHMEM_SIGNAL_SET, !me);
#else
  shmem_float_put(dest, source, count, !me), shmem_fence(), shmem_long_p((long *)flag, turn, !me);
#endif
}

static void await(void) { shmem_long_wait_until((long *)flag, SHMEM_CMP_EQ, turn); }
#define ROUND_TRIP(send) if (me < 2) turn++, me ? (await(), send) : (send, await())

static int issue(long times) {
  /* The upper half stays zero. Open MPI 4.1 crashes in a compare-and-swap of an int. */
  long *word = (long *)dest, bits = 0;
  memcpy(&bits, source, 4);
  CALL("ping-pong", ROUND_TRIP(shmem_long_p((long *)flag, turn, !me)))
  CALL("put-signal", ROUND_TRIP(put_signal()))
  CALL("p", if (me == 0) shmem_long_p(word, bits, 1))
  CALL("g", if (me == 0) *dest = shmem_float_g(source, 1))
  CALL("add", if (me == 0) shmem_long_atomic_add(word, bits, 1))
  CALL("fetch-add", if (me == 0) sink = shmem_long_atomic_fetch_add(word, bits, 1))
  CALL("swap", if (me == 0) sink = shmem_long_atomic_swap(word, bits, 1))
  CALL("compare-swap", if (me == 0) sink = shmem_long_atomic_compare_swap(word, 0, bits, 1))
  CALL("put", if (me == 0) shmem_float_put(dest, source, count, 1), shmem_quiet())
  CALL("get", if (me == 0) shmem_float_get(dest, source, count, 1))
  CALL("put-nbi", if (me == 0) shmem_float_put_nbi(dest, source, count, 1), WINDOW_ENDS ? shmem_quiet() : (void)0)
  CALL("get-nbi", if (me == 0) shmem_float_get_nbi(dest, source, count, 1), WINDOW_ENDS ? shmem_quiet() : (void)0)
  CALL("strided-put", if (me == 0) shmem_float_iput(dest, source, 2, 2, count, 1), shmem_quiet())
  CALL("strided-get", if (me == 0) shmem_float_iget(dest, source, 2, 2, count, 1))
  CALL("lock", shmem_set_lock(lock), shmem_clear_lock(lock))
  CALL("barrier", shmem_barrier_all())
  CALL("sync", shmem_sync_all())
  CALL("allocation", shmem_free(shmem_malloc(count * 4)))
  CALL("all-reduce", shmem_float_sum_to_all(dest, source, count, 0, 0, pes, works[i % 2], next_sync()))
  CALL("broadcast", shmem_broadcast32(dest, source, count, ROOT, EVERY_PE))
  CALL("all-gather", shmem_fcollect32(dest, source, count, EVERY_PE))
  CALL("collect", shmem_collect32(dest, source, count, EVERY_PE))
  CALL("all-to-all", shmem_alltoall32(dest, source, count, EVERY_PE))
  CALL("strided-all-to-all", shmem_alltoalls32(dest, source, 2, 2, count, EVERY_PE))
#if SHMEM_MAJOR_VERSION > 1 || SHMEM_MINOR_VERSION >= 6
  CALL("scan", shmem_float_sum_inscan(SHMEM_TEAM_WORLD, dest, source, count))
#endif
  return 0;
}

static int run(long times) { return issue(times) && (shmem_quiet(), 1); }

int main(int argc, char **words) {
  shmem_init();
  me = shmem_my_pe(), pes = shmem_n_pes();
  if (argc > 4) {
    const size_t bytes = room(words);
    flag = shmem_align(128, 256), lock = (long *)flag + 16, *flag = *lock = 0;
    syncs = shmem_malloc(SYNCS * SHMEM_SYNC_SIZE * sizeof *syncs);
    for (size_t i = 0; i < SYNCS * SHMEM_SYNC_SIZE; i++) syncs[i] = SHMEM_SYNC_VALUE;
    for (int i = 0; i < 2; i++) works[i] = shmem_align(4096, bytes / 2 + 4096);
    void *sources = shmem_align(4096, bytes);
    measure(words, sources, shmem_align(4096, bytes));
  }
  shmem_finalize();
  return 0;
}
