/* What the specification promises beyond the typed calls. */
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

long initialized = 42;
static char vast[1 << 30];
static const long constants[2] = {3, 4};

SCENARIO(variables_are_symmetric_and_untouched_ones_cost_nothing) {
  long local;
  CHECK(shmem_long_g(&initialized, next) == 42 && shmem_long_g(constants + 1, next) == 4);
  CHECK(shmem_addr_accessible(vast, next) && !shmem_addr_accessible(&local, next) && !shmem_addr_accessible(vast, pes));
  shmem_char_p(vast + sizeof vast - 1, me + 1, next);
  shmem_barrier_all();
  CHECK(vast[sizeof vast - 1] == previous + 1);
  char *theirs = shmem_ptr(vast + sizeof vast - 1, next);
  CHECK(!theirs == (shmem_team_translate_pe(SHMEM_TEAM_WORLD, next, SHMEM_TEAM_SHARED) < 0));
  CHECK((!theirs || *theirs == me + 1) && shmem_ptr(vast, me) == vast && !shmem_ptr(&local, me));
  struct rusage usage;
  CHECK(!getrusage(RUSAGE_SELF, &usage) && usage.ru_maxrss < 256 << 10);
}

SCENARIO(a_forked_child_has_its_own_variables) {
  int pipes[2], status, running;
  char go;
  vast[12345678] = 1;
  CHECK(!pipe(pipes));
  pid_t child = fork();
  if (!child) {
    shmem_query_initialized(&running);
    CHECK(read(pipes[0], &go, 1) == 1 && initialized == 42 && vast[12345678] == 1 && !running);
    vast[12345678] = 2;
    exit(0);
  }
  shmem_barrier_all();
  shmem_long_p(&initialized, 43, next);
  shmem_barrier_all();
  CHECK(write(pipes[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
  CHECK(initialized == 43 && vast[12345678] == 1);
}

SCENARIO(init_is_counted_and_may_follow_finalize) {
  int level, running;
  CHECK(!shmem_init_thread(SHMEM_THREAD_MULTIPLE, &level) && level == SHMEM_THREAD_MULTIPLE);
  for (int round = 0; round < 3; round++) {
    shmem_long_atomic_inc(&initialized, next);
    shmem_finalize();
    shmem_query_initialized(&running);
    CHECK(running == (round == 0) && initialized == 43 + round);
    round ? shmem_init() : shmem_barrier_all();
    CHECK(shmem_my_pe() == me && shmem_malloc(700 << 20 >> !round * 10));
  }
}

SCENARIO(the_heap_is_reused_resized_and_refuses_what_does_not_fit) {
  CHECK(me || (!shmem_malloc(0) && !shmem_calloc(0, 4) && !shmem_align(64, 0)));
  CHECK(!shmem_malloc(2L << 30) && !shmem_calloc(SIZE_MAX / 2, 4));
  char *block = shmem_malloc(600 << 20);
  block[99] = 7;
  CHECK(shmem_realloc(block, 900 << 20) == block && shmem_realloc(block, 100) == block);
  char *after = shmem_malloc_with_hints(8, SHMEM_MALLOC_ATOMICS_REMOTE), *moved = shmem_realloc(block, 1000);
  CHECK(moved > after && shmem_char_g(moved + 99, next) == 7 && !shmem_realloc(moved, 2L << 30) && moved[99] == 7);
  CHECK(shmem_calloc(10, 10) == block && block[99] == 0 && !shmem_realloc(moved, 0));
  char *aligned = shmem_align(64 << 20, 1);
  CHECK(aligned && (uintptr_t)aligned % (64 << 20) == 0);
  shmem_free(NULL);
}

SCENARIO(teams_split_translate_and_end) {
  static int number, sum;
  shmem_team_t team, row, column;
  shmem_team_config_t config = {3};
  shmem_ctx_t ctx;
  CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 1, 1, pes, NULL, 0, &team) && team == SHMEM_TEAM_INVALID);
  CHECK(shmem_team_split_strided(team, 0, 1, 1, NULL, 0, &row) && shmem_team_n_pes(team) == -1);
  CHECK(shmem_team_create_ctx(team, 0, &ctx) && ctx == SHMEM_CTX_INVALID && shmem_ctx_get_team(ctx, &row));
  shmem_ctx_quiet(ctx), shmem_ctx_fence(ctx), shmem_ctx_destroy(ctx), shmem_team_destroy(team);

  CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, 0, 1, &config, SHMEM_TEAM_NUM_CONTEXTS, &team));
  config.num_contexts = 0;
  CHECK(!shmem_team_get_config(team, SHMEM_TEAM_NUM_CONTEXTS, &config) == (me == pes - 1));
  CHECK(config.num_contexts == (me == pes - 1 ? 3 : 0));

  for (int width = 1; width <= pes + 1; width++) {
    CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, width, NULL, 0, &row, NULL, 0, &column));
    CHECK(shmem_team_my_pe(row) == me % width && shmem_team_my_pe(column) == me / width);
    int expected = 0;
    for (int pe = 0; pe < pes; pe++) {
      expected += pe % width == me % width ? pe : 0;
      CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, pe, row) == (pe / width == me / width ? pe % width : -1));
    }
    number = me;
    CHECK(!shmem_sum_reduce(column, &sum, &number, 1) && sum == expected && !shmem_sync(row));
    CHECK(!shmem_team_create_ctx(row, SHMEM_CTX_NOSTORE, &ctx) && !shmem_ctx_get_team(ctx, &team) && team == row);
    CHECK(shmem_g(ctx, &number, 0) == me - me % width && shmem_team_ptr(row, &sum, me % width) == &sum);
    shmem_team_destroy(row), shmem_team_destroy(column);
  }
}

SCENARIO(an_active_set_involves_its_members_alone) {
  static long sync[SHMEM_SYNC_SIZE], source, dest[8];
  int start = me % 2, size = (pes + 1 - start) / 2;
  source = me + 10;
  shmem_broadcast64(dest, &source, 1, 0, start, 1, size, sync);
  CHECK(dest[0] == (me == start ? 0 : start + 10));
  for (int i = 0; i <= start; i++) shmem_barrier(start, 1, size, sync), shmem_sync(start, 1, size, sync);
  shmem_fcollect64(dest, &source, 1, start, 1, size, sync);
  for (int i = 0; i < size; i++) CHECK(dest[i] == start + 2 * i + 10);
}

/* Sizes on both sides of each change of plan, back to back, in the heap and among the variables. */
SCENARIO(collectives_are_right_at_every_size) {
  static long sync[SHMEM_SYNC_SIZE];
  int *heap = shmem_malloc(32 << 20);
  for (int count = 1, round = 0; count < 300000; count += count / 2 + 1 + (count > 99) * (3 - (count + count / 2) % 4), round++) {
    int *source = round % 3 ? heap : (int *)vast, *dest = heap + (4 << 20), root = round % pes;
    for (int i = 0; i < count * pes; i++) source[i] = i * 8 + me + round;
    shmem_int_sum_reduce(SHMEM_TEAM_WORLD, dest, source, count);
    for (int i = 0; i < count; i++) CHECK(dest[i] == pes * (i * 8 + round) + pes * (pes - 1) / 2);
    shmem_int_alltoall(SHMEM_TEAM_WORLD, dest, source, count);
    for (int i = 0; i < count * pes; i++) CHECK(dest[i] == (me * count + i % count) * 8 + i / count + round);
    dest[count - 1] = -1;
    shmem_broadcast32(dest, source, count, root, 0, 0, pes, sync);
    CHECK(dest[count - 1] == (me == root ? -1 : (count - 1) * 8 + root + round));
    static const int table[20000] = {[0] = 5, [6000] = 6};
    if (count <= 20000) {
      shmem_barrier_all();
      shmem_broadcast32(dest, table, count, root, 0, 0, pes, sync);
      CHECK(me == root || (dest[0] == 5 && (count <= 6000 || dest[6000] == 6)));
    }
    shmem_int_broadcast(SHMEM_TEAM_WORLD, dest, source, count, root);
    for (int i = 0; i < count; i++) CHECK(dest[i] == i * 8 + root + round);
    for (int uneven = 0; uneven < 2; uneven++) {
      int end = 0;
      shmem_int_collect(SHMEM_TEAM_WORLD, dest, source, uneven ? count / (1 + me % 3) * (me != 3) : count);
      for (int pe = 0; pe < pes; pe++)
        for (int i = 0; i < (uneven ? count / (1 + pe % 3) * (pe != 3) : count); i++) CHECK(dest[end++] == i * 8 + pe + round);
      shmem_barrier_all();
    }
    dest[count] = -1;
    shmem_int_sum_inscan(SHMEM_TEAM_WORLD, dest, source, count);
    for (int i = 0; i < count; i++) CHECK(dest[i] == (me + 1) * (i * 8 + round) + me * (me + 1) / 2);
    shmem_int_sum_exscan(SHMEM_TEAM_WORLD, memcpy(dest, source, count * sizeof *dest), dest, count);
    for (int i = 0; i < count; i++) CHECK(dest[i] == me * (i * 8 + round) + me * (me - 1) / 2);
    CHECK(dest[count] == -1);
    shmem_int_max_reduce(SHMEM_TEAM_WORLD, source, source, count);
    for (int i = 0; i < count; i++) CHECK(source[i] == i * 8 + pes - 1 + round);
  }
}

SCENARIO(a_lock_excludes_and_completes) {
  static long lock, count;
  for (int i = 0; i < 100; i++) {
    if (i % 3) shmem_set_lock(&lock);
    else while (shmem_test_lock(&lock)) {}
    shmem_long_p(&count, shmem_long_g(&count, pes - 1) + 1, pes - 1);
    shmem_clear_lock(&lock);
  }
  shmem_barrier_all();
  CHECK(shmem_long_g(&count, pes - 1) == 100 * pes && lock == 0);
}

SCENARIO(strides_may_run_backwards) {
  static short source[7], dest[7], got[4];
  for (int i = 0; i < 7; i++) source[i] = 10 * me + i;
  shmem_barrier_all();
  shmem_short_iput(dest + 6, source, -2, 1, 4, (me + 1) % pes);
  shmem_short_iget(got, source + 6, 1, -2, 4, (me + 1) % pes);
  shmem_barrier_all();
  for (int i = 0; i < 7; i++) CHECK(dest[i] == (i % 2 ? 0 : 10 * ((me + pes - 1) % pes) + 3 - i / 2));
  for (int i = 0; i < 4; i++) CHECK(got[i] == 10 * ((me + 1) % pes) + 6 - 2 * i);
}

static uint64_t total;
static int counts[4], sums[4];
static shmem_team_t teams[4];

static void *count_up(void *argument) {
  long thread = (long)argument;
  shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
  CHECK(thread % 2 || !shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx));
  shmem_ctx_session_start(ctx, SHMEM_CTX_SESSION_BATCH, NULL, 0);
  for (int i = 0; i < 500; i++) shmem_signal_add(ctx, &total, 1, i % pes);
  shmem_ctx_session_stop(ctx);
  for (int pe = 0; pe < pes; pe++) shmem_ctx_pe_quiet(ctx, &pe, 1);
  counts[thread] = thread;
  shmem_int_sum_reduce(teams[thread], sums + thread, counts + thread, 1);
  CHECK(sums[thread] == thread * pes);
  if (thread % 2 == 0) shmem_ctx_destroy(ctx);
  return NULL;
}

SCENARIO(threads_share_contexts_and_run_collectives_of_different_teams) {
  pthread_t threads[4];
  for (long i = 0; i < 4; i++) CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, teams + i));
  for (long i = 0; i < 4; i++) CHECK(!pthread_create(threads + i, NULL, count_up, (void *)i));
  for (long i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  CHECK(shmem_signal_fetch(&total) == 4u * pes * ((500 + pes - 1 - me) / pes));
}

static int is_stopped(int pid) {
  char path[32], state = 0;
  sprintf(path, "/proc/%d/stat", pid);
  FILE *file = fopen(path, "r");
  CHECK(file && fscanf(file, "%*[^)]) %c", &state) == 1 && !fclose(file));
  return state == 'T';
}

SCENARIO(nonblocking_reads_return_while_their_target_is_stopped) {
  enum { COUNT = 1 << 20, SINGLES = 500 };
  static int pid, counter = 7;
  int *numbers = shmem_malloc(COUNT * sizeof(int)), *copy = calloc(COUNT, sizeof(int)), olds[2], last = pes - 1;
  for (int i = 0; i < COUNT; i++) numbers[i] = i + me;
  pid = getpid();
  shmem_barrier_all();
  if (me == 0 && last) {
    int target = shmem_int_g(&pid, last);
    for (kill(target, SIGSTOP); !is_stopped(target);) usleep(100);
    for (int i = 0; i < SINGLES; i++) shmem_int_get_nbi(copy + i, numbers + i, 1, last);
    shmem_int_get_nbi(copy + SINGLES, numbers + SINGLES, COUNT - SINGLES, last);
    for (int i = 0; i < 2; i++) shmem_int_atomic_fetch_add_nbi(olds + i, &counter, 5, last);
    kill(target, SIGCONT);
    shmem_quiet();
    for (int i = 0; i < COUNT; i++) CHECK(copy[i] == i + last);
    CHECK(olds[0] == 7 && olds[1] == 12);
  }
  shmem_free(numbers), free(copy);
}

SCENARIO(the_target_need_not_call) {
  static volatile int done;
  if (me == 0) {
    for (int pe = 1; pe < pes; pe++) {
      CHECK(shmem_long_atomic_swap(&initialized, 1, pe) == 42);
      shmem_int_p((int *)&done, 1, pe);
    }
    shmem_quiet();
  }
  while (me && !done) usleep(100);
  shmem_putmem(NULL, NULL, 0, next), shmem_getmem(NULL, NULL, 0, next), shmem_int_sum_reduce(SHMEM_TEAM_WORLD, NULL, NULL, 0);
}
