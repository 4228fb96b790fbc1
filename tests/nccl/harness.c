/* usage: PROGRAM RANKS SCENARIO...   Runs the scenarios in turn, in RANKS processes.
 * With RANKS_PER_NODE set, the ranks pose as several nodes. */
#include "harness.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

enum { MOST = 64, SECONDS = 600, ARENA = 64 << 20 };

int rank, ranks, gpus;
cudaStream_t stream;

static struct {
  const char *name;
  void (*run)(void);
} scenarios[MOST];
static int scenario_count;
static struct {
  pthread_barrier_t barrier;
  ncclUniqueId id;
} *shared;
static void *driver;
/* One allocation a device, because a GPU's malloc and free can wait for kernels. */
static char *arenas[MOST];
static size_t used;

/* The driver is opened at run time, so that these tests build without CUDA. Every argument fits a register. */
#define CUDA(name, ...) CHECK(((int (*)())dlsym(driver, #name))(__VA_ARGS__) == 0)

void add_scenario(const char *name, void (*run)(void)) {
  scenarios[scenario_count].name = name;
  scenarios[scenario_count++].run = run;
}

void fail(const char *file, int line, const char *what) {
  fprintf(stderr, "rank %d: %s:%d: not true: %s\n  last error: %s\n", rank, file, line, what, ncclGetLastError(NULL));
  _exit(1);
}

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

void barrier(void) { pthread_barrier_wait(&shared->barrier); }

ncclUniqueId share(int from, ncclUniqueId id) {
  if (rank == from) shared->id = id;
  barrier();
  id = shared->id;
  barrier();
  return id;
}

ncclUniqueId shared_id(void) {
  ncclUniqueId id = {{0}};
  if (rank == 0) OK(ncclGetUniqueId(&id));
  return share(0, id);
}

ncclComm_t everyone(void) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, ranks, shared_id(), rank));
  return comm;
}

static ncclResult_t other_than(ncclComm_t comm, ncclResult_t old) {
  for (ncclResult_t state;; usleep(1000)) {
    OK(ncclCommGetAsyncError(comm, &state));
    if (state != old) return state;
  }
}
ncclResult_t settled(ncclComm_t comm) { return other_than(comm, ncclInProgress); }
ncclResult_t failure(ncclComm_t comm) { return other_than(comm, ncclSuccess); }

int current_device(void) {
  int device = 0;
  if (gpus) CUDA(cuCtxGetDevice, &device);
  return device;
}

void use_device(int ordinal) {
  int device = 0;
  if (gpus) {
    void *context;
    CUDA(cuDeviceGet, &device, ordinal % gpus);
    CUDA(cuDevicePrimaryCtxRetain, &context, device);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &stream, 1);
    if (!arenas[device]) CUDA(cuMemAlloc_v2, &arenas[device], (size_t)ARENA);
  } else if (!arenas[0]) {
    arenas[0] = malloc(ARENA);
  }
}

void *buffer(size_t bytes) {
  char *start = arenas[current_device()] + used;
  used += (bytes + 511) / 256 * 256;
  CHECK(used <= ARENA);
  ASAN_POISON_MEMORY_REGION(start, (bytes + 511) / 256 * 256);
  ASAN_UNPOISON_MEMORY_REGION(start, bytes);
  return start;
}

void drain(void) {
  if (gpus) CUDA(cuStreamSynchronize, stream);
}

void upload(void *to, const void *from, size_t bytes) {
  if (gpus) CUDA(cuMemcpyHtoDAsync_v2, to, from, bytes, stream);
  else memcpy(to, from, bytes);
  drain();
}

void *download(const void *from, size_t bytes) {
  void *copy = malloc(bytes + 1);
  drain();
  if (gpus) CUDA(cuMemcpyDtoHAsync_v2, copy, from, bytes, stream);
  else memcpy(copy, from, bytes);
  drain();
  return copy;
}

void check_sum(ncclComm_t comm, int own, int size, int value, int total) {
  int number, *data = buffer(100 * sizeof(int));
  CHECK(ncclCommUserRank(comm, &number) == ncclSuccess && number == own);
  CHECK(ncclCommCount(comm, &number) == ncclSuccess && number == size);
  FILL(data, 100, value * i);
  OK(ncclAllReduce(data, data, 100, ncclInt, ncclSum, comm, stream));
  EXPECT(data, 100, total * i);
}

void begin_capture(void) { CUDA(cuStreamBeginCapture_v2, stream, 0); }

void *end_capture(void) {
  void *graph, *executable;
  CUDA(cuStreamEndCapture, stream, &graph);
  CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0ull);
  CUDA(cuGraphDestroy, graph);
  return executable;
}

void replay(void *graph) { CUDA(cuGraphLaunch, graph, stream); }

cudaEvent_t new_event(void) {
  cudaEvent_t event;
  CUDA(cuEventCreate, &event, 2);
  return event;
}

void wait_event(cudaEvent_t event) { CUDA(cuEventSynchronize, event); }

static void run_rank(char **names) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(SECONDS);
  const char *kind = getenv("FARSIDE_GPU"), *per_node = getenv("RANKS_PER_NODE");
  if (per_node) setenv("NCCL_HOSTID", (char[]){'a' + rank / atoi(per_node), 0}, 1);
  if (!kind || strcmp(kind, "none")) {
    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL);
    CUDA(cuInit, 0);
    CUDA(cuDeviceGetCount, &gpus);
  }
  for (; *names; names++) {
    int at = 0;
    while (at < scenario_count && strcmp(scenarios[at].name, *names)) at++;
    CHECK(at < scenario_count);
    use_device(rank);
    used = 0;
    double start = now();
    scenarios[at].run();
    if (rank == ranks - 1) printf("passed: %s (%.2f s)\n", *names, now() - start);
    fflush(stdout);
  }
  exit(0);
}

int main(int argc, char **argv) {
  ranks = argc > 2 ? atoi(argv[1]) : 0;
  CHECK(ranks > 0 && ranks <= MOST);
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &attributes, ranks);
  for (rank = 0; rank < ranks; rank++)
    if (fork() == 0) run_rank(argv + 2);
  for (int status; wait(&status) > 0;) {
    if (status == 0) continue;
    if (WIFSIGNALED(status)) fprintf(stderr, "a rank ended with: %s\n", strsignal(WTERMSIG(status)));
    return 1; /* which ends the other ranks */
  }
  return 0;
}
