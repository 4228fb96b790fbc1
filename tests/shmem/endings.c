/* Ways in which a job ends early. PE 1 does the deed. */
#include <signal.h>
#include <unistd.h>

#include "harness.h"

static long word, words[4];

SCENARIO(pe_out_of_range) { if (me == 1) shmem_long_p(&word, 1, pes); }
SCENARIO(negative_pe) { if (me == 1) shmem_long_atomic_inc(&word, -1); }
SCENARIO(stack_address) {
  long local = 0;
  if (me == 1) shmem_putmem(&local, &word, 8, 0);
}
SCENARIO(past_the_end) {
  char *block = shmem_malloc(8);
  if (me == 1) shmem_getmem(words, block, 2L << 30, 0);
}
SCENARIO(misaligned_atomic) { if (me == 1) shmem_int_atomic_inc((int *)((char *)words + 2), 0); }
SCENARIO(bad_comparison) { if (me == 1) shmem_long_wait_until(&word, 17, 0); }
SCENARIO(lock_taken_twice) { if (me == 1) shmem_set_lock(&word), shmem_set_lock(&word); }
SCENARIO(lock_not_held) { if (me == 1) shmem_clear_lock(&word); }
SCENARIO(lock_not_zero) {
  static long lock = 77;
  if (me == 1) shmem_set_lock(&lock);
}
SCENARIO(double_free) {
  void *block = shmem_malloc(8);
  shmem_free(block);
  if (me == 1) shmem_free(block);
}
SCENARIO(different_sizes) { shmem_malloc(me == 1 ? 200 : 100); }
SCENARIO(different_counts) { shmem_long_sum_reduce(SHMEM_TEAM_WORLD, words, words, me == 1 ? 2 : 3); }
SCENARIO(one_empty) { shmem_long_sum_reduce(SHMEM_TEAM_WORLD, words, words, me == 1 ? 0 : 3); }
SCENARIO(different_bitwise_operations) {
  static unsigned bits[99];
  (me == 1 ? shmem_uint_or_reduce : shmem_uint_and_reduce)(SHMEM_TEAM_WORLD, bits, bits, 99);
}
SCENARIO(different_types_of_one_size) {
  if (me == 1) shmem_double_sum_inscan(SHMEM_TEAM_WORLD, (double *)words, (double *)words, 1);
  else shmem_long_sum_inscan(SHMEM_TEAM_WORLD, words, words, 1);
}
SCENARIO(different_calls) {
  long *block = shmem_malloc(8);
  if (me == 1) shmem_long_fcollect(SHMEM_TEAM_WORLD, words, &word, 1);
  else shmem_free(block);
}
SCENARIO(destroyed_context) {
  shmem_ctx_t ctx;
  shmem_ctx_create(0, &ctx), shmem_ctx_destroy(ctx);
  if (me == 1) shmem_ctx_long_p(ctx, &word, 1, 0);
}
SCENARIO(after_finalize) {
  shmem_finalize();
  if (me == 1) shmem_barrier_all();
}
SCENARIO(early_exit) {
  if (me == 1) exit(0);
  shmem_long_wait_until(&word, SHMEM_CMP_NE, 0);
}
/* PE 1 waits for a write, and PE 2 for the lock that it holds, until PE 0's input is closed. */
SCENARIO(stalled) {
  static long lock;
  if (me == 1) shmem_set_lock(&lock);
  shmem_barrier_all();
  if (me == 0 && getchar() == EOF) shmem_long_p(&word, 1, 1);
  if (me == 1) shmem_long_wait_until(&word, SHMEM_CMP_EQ, 1);
  if (me == 2) shmem_set_lock(&lock);
  if (me > 0) shmem_clear_lock(&lock);
}
SCENARIO(no_finalize) {
  shmem_barrier_all();
  if (me == 1) sleep(1);
  printf("done %d\n", me);
  exit(0);
}

static void farewell(void) { shmem_finalize(), puts("handler"); }

/* The others are in no call, and their lines are still in their buffers. */
static void exit_globally(int status) {
  printf("line %d\n", me);
  shmem_barrier_all();
  if (me == 1) atexit(farewell), shmem_global_exit(status);
  for (;;) pause();
}
/* PE 2 is stopped for longer than any grace when the job ends. */
SCENARIO(global_exit_with_a_slow_pe) {
  static int pid;
  pid = getpid();
  printf("line %d\n", me);
  shmem_barrier_all();
  if (me == 1) {
    char command[64];
    pid = shmem_int_g(&pid, 2);
    snprintf(command, sizeof command, "(sleep 0.5; kill -CONT %d) >/dev/null 2>&1 &", pid);
    CHECK(kill(pid, SIGSTOP) == 0 && system(command) == 0);
    atexit(farewell), shmem_global_exit(7);
  }
  for (;;) pause();
}
SCENARIO(global_exit_0) { exit_globally(0); }
SCENARIO(global_exit_7) { exit_globally(7); }
