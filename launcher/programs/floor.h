/* What the floors share. They define _GNU_SOURCE first. */
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

/* In floats. Longer copies leave glibc's string instructions, and longer messages the cache. */
enum { CHUNK = 1 << 16 };
#define EACH_CHUNK(floats) for (size_t at = 0, n; n = (floats) - at < CHUNK ? (floats) - at : CHUNK, n; at += n)

/* Forks, and gives each of the two processes a core of its own. */
static void become_two(void) {
  cpu_set_t allowed, own;
  expect(!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) > 1, "finding two cores");
  me = !fork(), pes = 2;
  CPU_ZERO(&own);
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
    if (CPU_ISSET(cpu, &allowed) && seen++ == me) CPU_SET(cpu, &own);
  sched_setaffinity(0, sizeof own, &own);
}

static void add(float *restrict to, const float *restrict a, const float *restrict b, size_t floats) {
  for (size_t i = 0; i < floats; i++) to[i] = a[i] + b[i];
  __asm__ volatile("" ::: "memory");
}

static void copy(float *to, const float *from, size_t floats) {
  EACH_CHUNK(floats) memcpy(to + at, from + at, n * 4);
  __asm__ volatile("" ::: "memory");
}
