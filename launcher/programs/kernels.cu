// rocSHMEM's calls inside kernels, by one block or one of its threads. With BARE set, it times their floors instead.
//
// With -DAGAINST_NVSHMEM the same kernels call NVSHMEM, whose unique id passes through the file PAGE.id.
#include <hip/hip_runtime.h>

#ifdef AGAINST_NVSHMEM
#include <nvshmem.h>
#include <nvshmemx.h>
#include <unistd.h>

#include <string>
#define THREAD(name) nvshmem_##name
#define BLOCK(name) nvshmemx_##name##_block
#define CONSTANT(name) NVSHMEM_##name
#else
#include <rocshmem/rocshmem.hpp>
using namespace rocshmem;
#define THREAD(name) rocshmem_##name
#define BLOCK(name) rocshmem_##name##_wg
#define CONSTANT(name) ROCSHMEM_##name
#endif

#define UPLOAD(...) expect(!hipMemcpy(__VA_ARGS__, hipMemcpyHostToDevice) && !hipDeviceSynchronize(), "writing")
#define DOWNLOAD(...) expect(!hipMemcpy(__VA_ARGS__, hipMemcpyDeviceToHost), "reading")
// Long enough to hide the launch.
#define BATCH_NANOSECONDS 1500000
#include "harness.h"

constexpr int THREADS = 256;
static uint64_t *flags, turns;

// `turn` grows with each repetition of any kernel, alike on all PEs.
#define KERNEL(name, ...)                                                                                             \
  __global__ void __launch_bounds__(THREADS)                                                                          \
      name(float* dest, float* source, int count, uint64_t* flag, uint64_t* far, uint64_t turn, long times, int me, int pes) { \
    [[maybe_unused]] const bool first = threadIdx.x == 0;                                                             \
    [[maybe_unused]] int *word = reinterpret_cast<int*>(dest), bits = *reinterpret_cast<int*>(source);                \
    (void)count, (void)flag, (void)far, (void)pes, (void)me;                                                          \
    for (long i = 0; turn++, i < times; i++) { __VA_ARGS__; }                                                         \
    complete();                                                                                                       \
  }
#define ROUND_TRIP(send, await) \
  for (int sender = 0; sender < 2 && me < 2; sender++) me == sender ? (void)(send) : (void)(await)
#define EVERY_PE CONSTANT(TEAM_WORLD), dest, source, count

// Keeps the compiler from merging repetitions.
static __device__ void keep() { asm volatile("" ::: "memory"); }

static __device__ void complete() {
  __syncthreads();
  if (threadIdx.x == 0) THREAD(quiet)();
  __syncthreads();
}

static __device__ void await(uint64_t* flag, uint64_t turn) {
  if (threadIdx.x == 0) THREAD(uint64_wait_until)(flag, CONSTANT(CMP_EQ), turn);
}

KERNEL(ping_pong, if (first) ROUND_TRIP(THREAD(uint64_p)(flag, turn, !me), await(flag, turn)))
KERNEL(put_signal, ROUND_TRIP(BLOCK(float_put_signal)(dest, source, count, flag, turn, CONSTANT(SIGNAL_SET), !me),
                              (await(flag, turn), __syncthreads())))
KERNEL(p, if (first && me == 0) THREAD(int_p)(word, bits, 1), keep())
KERNEL(g, if (first && me == 0) *dest = THREAD(float_g)(source, 1), keep())
KERNEL(add, if (first && me == 0) THREAD(int_atomic_add)(word, bits, 1))
// What is fetched is stored, so that each call waits for its answer.
KERNEL(fetch_add, if (first && me == 0) flag[32] = THREAD(int_atomic_fetch_add)(word, bits, 1), keep())
KERNEL(swap, if (first && me == 0) flag[32] = THREAD(int_atomic_swap)(word, bits, 1), keep())
KERNEL(compare_swap, if (first && me == 0) flag[32] = THREAD(int_atomic_compare_swap)(word, 0, bits, 1), keep())
KERNEL(put, if (me == 0) BLOCK(float_put)(dest, source, count, 1), complete())
KERNEL(get, if (me == 0) BLOCK(float_get)(dest, source, count, 1))
KERNEL(put_nbi, if (me == 0) BLOCK(float_put_nbi)(dest, source, count, 1), WINDOW_ENDS ? complete() : void())
KERNEL(get_nbi, if (me == 0) BLOCK(float_get_nbi)(dest, source, count, 1), WINDOW_ENDS ? complete() : void())
KERNEL(barrier, BLOCK(barrier_all)())
KERNEL(sync_all, BLOCK(sync_all)())
KERNEL(sum, BLOCK(float_sum_reduce)(EVERY_PE))
KERNEL(broadcast, BLOCK(float_broadcast)(EVERY_PE, ROOT))
KERNEL(all_gather, BLOCK(float_fcollect)(EVERY_PE))
KERNEL(all_to_all, BLOCK(float_alltoall)(EVERY_PE))

#define LAUNCH(names, kernel, floats)                                                                         \
  if (IS(names)) {                                                                                            \
    hipLaunchKernelGGL(kernel, 1, THREADS, 0, 0, to, source, int(floats), flags, far, turns, times, me, pes); \
    expect(!hipGetLastError() && !hipDeviceSynchronize(), call);                                              \
    return turns += times, 1;                                                                                 \
  }

#ifndef AGAINST_NVSHMEM
// What the hardware allows two PEs: bare stores and loads. `dest` and `far` are the other PE's.
static __device__ void post(uint64_t* flag, uint64_t turn, bool fence) {
  if (fence) __syncthreads();
  if (threadIdx.x != 0) return;
  // Pairs with the other PE's `watch`.
  if (fence) farside::fence_release();
  farside::store_relaxed(flag, turn);
}

static __device__ void watch(uint64_t* flag, uint64_t turn) {
  while (threadIdx.x == 0 && farside::load_relaxed(flag) < turn) farside::pause();
}

static __device__ void copy(float* dest, const float* source, int count) {
  struct alignas(16) Line { float floats[4]; } held[8];
  Line *to = reinterpret_cast<Line*>(uintptr_t(dest) & ~uintptr_t(15));
  const Line* from = reinterpret_cast<const Line*>(uintptr_t(source) & ~uintptr_t(15));
  for (int at = threadIdx.x, lines = (count + 3) / 4; at < lines; at += 8 * THREADS) {
    for (int k = 0; k < 8; k++) if (at + k * THREADS < lines) held[k] = from[at + k * THREADS];
    for (int k = 0; k < 8; k++) if (at + k * THREADS < lines) to[at + k * THREADS] = held[k];
  }
  keep();
}

KERNEL(bare_ping_pong, if (first) ROUND_TRIP(post(far, turn, false), watch(flag, turn)))
KERNEL(bare_put_signal, ROUND_TRIP((copy(dest, source, count), post(far, turn, true)), (watch(flag, turn), __syncthreads())))
KERNEL(bare_put, if (me == 0) copy(dest, source, count), post(flag + 32, turn, true))
KERNEL(bare_copy, if (me == 0) copy(dest, source, count))
KERNEL(bare_load, if (first && me == 0) flag[32] = farside::load_relaxed(far), keep())
KERNEL(bare_barrier, post(far, turn, true), watch(flag, turn))
KERNEL(bare_exchange, copy(dest, source, count), post(far, turn, false), watch(flag, turn), __syncthreads())

static int run_bare(long times) {
  float* to = static_cast<float*>(rocshmem_ptr(dest, !me));
  uint64_t* far = static_cast<uint64_t*>(rocshmem_ptr(flags, !me));
  if (!far) return 0;
  LAUNCH("ping-pong", bare_ping_pong, 0)
  LAUNCH("put-signal", bare_put_signal, count)
  LAUNCH("put", bare_put, count)
  LAUNCH("g fetch-add swap compare-swap", bare_load, 0)
  LAUNCH("get put-nbi get-nbi", bare_copy, count)
  LAUNCH("barrier", bare_barrier, 0)
  LAUNCH("sync", bare_exchange, 0)
  LAUNCH("broadcast", bare_exchange, count / 2)
  LAUNCH("all-reduce", bare_exchange, count)
  LAUNCH("all-gather all-to-all", bare_exchange, 2 * count)
  return 0;
}
#endif

static void meet() { THREAD(barrier_all)(); }

static int run(long times) {
#ifndef AGAINST_NVSHMEM
  static const bool bare = getenv("BARE");
  if (bare) return run_bare(times);
#endif
  float* to = dest;
  uint64_t* far = nullptr;
  LAUNCH("ping-pong", ping_pong, count)
  LAUNCH("put-signal", put_signal, count)
  LAUNCH("p", p, count)
  LAUNCH("g", g, count)
  LAUNCH("add", add, count)
  LAUNCH("fetch-add", fetch_add, count)
  LAUNCH("swap", swap, count)
  LAUNCH("compare-swap", compare_swap, count)
  LAUNCH("put", put, count)
  LAUNCH("get", get, count)
  LAUNCH("put-nbi", put_nbi, count)
  LAUNCH("get-nbi", get_nbi, count)
  LAUNCH("barrier", barrier, count)
  LAUNCH("sync", sync_all, count)
  LAUNCH("all-reduce", sum, count)
  LAUNCH("broadcast", broadcast, count)
  LAUNCH("all-gather", all_gather, count)
  LAUNCH("all-to-all", all_to_all, count)
  return 0;
}

static void start(char** words) {
  const char *rank = getenv("FARSIDE_RANK"), *size = getenv("FARSIDE_SIZE");
  int devices = 0;
  expect(rank && size, "finding the job of `farside run`");
  expect(hipGetDeviceCount(&devices) == hipSuccess && hipSetDevice(atoi(rank) % devices) == hipSuccess, "finding a GPU");
#ifdef AGAINST_NVSHMEM
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  const std::string path = words[2] + std::string(".id"), draft = path + ".new";
  if (atoi(rank) == 0) {
    FILE* file = fopen(draft.c_str(), "wb");
    expect(file && nvshmemx_get_uniqueid(&id) == 0 && fwrite(&id, sizeof id, 1, file) == 1, "making the id");
    expect(fclose(file) == 0 && rename(draft.c_str(), path.c_str()) == 0, "writing the id");
  }
  FILE* file;
  while (!(file = fopen(path.c_str(), "rb"))) usleep(1000);
  expect(fread(&id, sizeof id, 1, file) == 1, "reading the id");
  nvshmemx_set_attr_uniqueid_args(atoi(rank), atoi(size), &id, &attributes);
  expect(nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) == 0, "starting NVSHMEM");
#else
  (void)words;
  rocshmem_init();
#endif
}

int main(int, char** words) {
  start(words);
  me = THREAD(my_pe)(), pes = THREAD(n_pes)();
  flags = static_cast<uint64_t*>(THREAD(calloc)(64, 8));
  void* sources = THREAD(malloc)(room(words));
  measure(words, sources, THREAD(malloc)(room(words)));
  THREAD(finalize)();
}
