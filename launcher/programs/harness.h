/* Times the cases of `farside bench all` on the processes of a job. The including file, in C or C++, makes the calls.
 *
 *     PROGRAM RESULTS PAGE PROBE CALL:COUNT:OFFSET:EXTENT...
 *
 * For each case that it knows, it adds lines to the file RESULTS: `begin CASE`, `time CASE NANOSECONDS PROBE PROBE` for
 * each batch, and from each process `sum CASE PROCESS CHECKSUM`, which the command compares with its own reference.
 * PAGE is a file of zeros to share. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#ifndef UPLOAD
#define UPLOAD memcpy
#define DOWNLOAD memcpy
#define BATCH_NANOSECONDS 300000
#endif

/* Makes the present call `times` times, and completes it. 0 if this program has no such call. */
static int run(long times);
/* A barrier, in which the library makes progress. */
static void meet(void);

static int me, pes;
/* The present case. `count` is in floats, and is one process's share where a buffer has one for each. */
static char call[32];
static size_t count, offset, extent;
static float *source, *dest;
static volatile long *page;

/* Whether the present call is among `names`. `call` has a space at each end. */
#define IS(names) strstr(" " names " ", call)
/* One line of `run`, for the calls in `names`. */
#define CALL(names, ...)                          \
  if (IS(names)) {                                \
    for (long i = 0; i < times; i++) __VA_ARGS__; \
    return 1;                                     \
  }
/* Roots take turns, so that this is the time of a call and not the rate at which one process can post them. */
#define ROOT ((int)(i % pes))
/* How many non-blocking calls are completed together. */
#define WINDOW_ENDS (i % 16 == 15)

static void expect(int holds, const char *what) {
  if (!holds) fprintf(stderr, "process %d failed at: %s\n", me, what), exit(1);
}

static long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* The nanoseconds of a batch on the slowest process. */
static long batch(long times) {
  static long batches;
  volatile long *slowest = page + 256 + batches % 3 * 8;
  page[256 + ++batches % 3 * 8] = 0;
  meet();
  long start = nanoseconds();
  run(times);
  const long spent = nanoseconds() - start;
  for (long seen; (seen = *slowest) < spent;) __sync_bool_compare_and_swap(slowest, seen, spent);
  meet();
  return *slowest;
}

/* The nanoseconds in which two processes exchange cache lines. A hypervisor moves its cores, and so changes this
 * severalfold from one moment to the next. */
static long probe(void) {
  static long turn;
  long start = 0;
  for (int i = -8; i < 64; i++) {
    if (i == 0) start = nanoseconds();
    turn++;
    page[(turn % 2 * 2 + !me) * 32] = turn;
    while (page[(turn % 2 * 2 + me) * 32] < turn) {}
  }
  return (nanoseconds() - start) / 64;
}

static void choose(const char *word) {
  char name[29];
  expect(sscanf(word, "%28[^:]:%zu:%zu:%zu", name, &count, &offset, &extent) == 4, word);
  snprintf(call, sizeof call, " %s ", name);
}

/* The bytes that each of the two buffers needs. */
static size_t room(char **words) {
  size_t most = 0;
  for (words += 4; *words; words++) choose(*words), most = 2 * offset + extent > most ? 2 * offset + extent : most;
  return (most / 1024 + 1) * 4096;
}

static void measure(char **words, void *sources, void *dests) {
  const size_t bytes = room(words);
  const int results = open(words[1], O_WRONLY | O_APPEND), probing = atoi(words[3]);
  float *mirror = (float *)malloc(bytes);
  page = (long *)mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open(words[2], O_RDWR), 0);
  expect(results >= 0 && page != MAP_FAILED && mirror && sources && dests, "files and memory");
  for (size_t i = 0; i < bytes / 4; i++) mirror[i] = 1 + (me * 37 + i) % 1021;
  UPLOAD(sources, mirror, bytes);

  for (int index = 0; words[4 + index]; index++) {
    choose(words[4 + index]);
    source = (float *)sources + offset, dest = (float *)dests + 2 * offset;
    if (!run(0)) continue;
    if (me == 0) dprintf(results, "begin %d\n", index);
    enum { BATCHES = 11 };
    long times = 1, total = 0, spent[BATCHES], probes[BATCHES + 1] = {0};
    int done = 0;
    batch(2);
    while (batch(times) < BATCH_NANOSECONDS || batch(times) < BATCH_NANOSECONDS) times *= 2;
    if (probing) probes[0] = probe();
    for (; done < 3 || (done < BATCHES && total < 20000000); done++) {
      total += spent[done] = batch(times);
      if (probing) probes[done + 1] = probe();
    }
    for (int i = 0; i < done && me == 0; i++)
      dprintf(results, "time %d %.3f %ld %ld\n", index, (double)spent[i] / times, probes[i], probes[i + 1]);

    UPLOAD(dest, memset(mirror, 0, extent * 4), extent * 4);
    batch(1);
    DOWNLOAD(mirror, dest, extent * 4);
    uint64_t sum = 0;
    uint32_t bits;
    for (uint64_t i = 0; i < extent; i++) memcpy(&bits, mirror + i, 4), sum += bits * (i * i + 1);
    dprintf(results, "sum %d %d %llu\n", index, me, (unsigned long long)sum);
  }
  free(mirror);
}
