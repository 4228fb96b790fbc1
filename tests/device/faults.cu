// Ways for a rocSHMEM program to go wrong, mostly on two PEs. usage: faults SCENE
#include <unistd.h>

#include <string>

#include "../../examples/kernels/common.hpp"
#include "farside/bridge.hpp"
#include "nccl.h"

__global__ void put_to(int* word, int pe) { rocshmem_int_p(word, 1, pe); }
__global__ void barrier_of(rocshmem_team_t team) { rocshmem_barrier(team); }
__global__ void wait_for(int* word) { rocshmem_int_wait_until(word, ROCSHMEM_CMP_EQ, 1); }
__global__ void test_for(int* word) {
  while (!rocshmem_int_test(word, ROCSHMEM_CMP_EQ, 1)) {
  }
}
__global__ void poll_for(volatile int* word) {
  while (threadIdx.x == 0 && !*word) farside::pause();
  __syncthreads();
}
__global__ void end_job(int status) { rocshmem_global_exit(status); }

__global__ void sum_first(long* words) {
  if (threadIdx.x == 0) words[0] = 1000 + rocshmem_my_pe();
  __syncthreads();
  rocshmem_ctx_long_sum_reduce_wg(ROCSHMEM_CTX_DEFAULT, ROCSHMEM_TEAM_WORLD, words + 1, words, 1);
}

// Counts the contexts that it gets out of three, and gives them back.
__global__ void take_contexts(int* taken) {
  rocshmem_ctx_t held[3];
  int count = 0;
  for (rocshmem_ctx_t& ctx : held) count += rocshmem_wg_ctx_create(0, &ctx) == 0 && ctx != ROCSHMEM_CTX_INVALID;
  for (rocshmem_ctx_t& ctx : held) rocshmem_wg_ctx_destroy(&ctx);
  if (threadIdx.x == 0) *taken = 10 * *taken + count + (held[2] != ROCSHMEM_CTX_INVALID);
}

// With a heap of 16 MiB, two teams and two contexts.
static void run_out(int* word) {
  void* most = rocshmem_malloc(12 << 20);
  REQUIRE(most && !rocshmem_malloc(8 << 20) && !rocshmem_calloc(size_t(1) << 62, 8) && !rocshmem_align(24, 8));
  rocshmem_free(most);
  REQUIRE(rocshmem_malloc(8 << 20));

  rocshmem_team_t teams[3];
  const auto split = [&](int i, int size) { return rocshmem_team_split_strided(ROCSHMEM_TEAM_WORLD, 0, 1, size, nullptr, 0, teams + i); };
  REQUIRE(split(0, 3) != 0 && split(0, 2) == 0 && split(1, 1) == 0 && split(2, 2) != 0 && teams[2] == ROCSHMEM_TEAM_INVALID);
  hipLaunchKernelGGL(barrier_of, 1, 1, 0, 0, teams[0]);
  HIP(hipDeviceSynchronize());
  rocshmem_team_destroy(teams[0]);
  REQUIRE(split(2, 2) == 0);
  hipLaunchKernelGGL(barrier_of, 1, 1, 0, 0, teams[2]);

  for (int pass = 0; pass < 2; pass++) hipLaunchKernelGGL(take_contexts, 1, 40, 0, 0, word);
  REQUIRE(download(word, 1)[0] == 22);
  rocshmem_barrier_all();
}

// While PE 1's kernel waits, its host makes calls that hold up the driver's copies. PE 0 then reads and writes there.
static void hold_up(int me) {
  const std::vector<int> data(100'001, 7);
  int *words = symmetric<int>(8), *large = symmetric<int>(data.size()), *spare, word = 0;
  HIP(hipMalloc(reinterpret_cast<void**>(&spare), 4 << 20));
  for (int call = 0; call < 5; call++) {
    rocshmem_barrier_all();
    if (me == 0) {
      usleep(50'000);
      rocshmem_putmem(large, data.data(), data.size() * sizeof(int), 1);
      REQUIRE(rocshmem_int_g(large + 100'000, 1) == 7 && rocshmem_int_atomic_fetch_add(words + call, 1, 1) == 0);
      continue;
    }
    if (call < 4) hipLaunchKernelGGL(wait_for, 2, 40, 0, 0, words + call);
    if (call == 4) hipLaunchKernelGGL(test_for, 1, 1, 0, 0, words + call);
    if (call == 0) HIP(hipMemcpy(spare, &word, sizeof word, hipMemcpyHostToDevice));
    if (call == 1) HIP(hipMemcpy(&word, spare, sizeof word, hipMemcpyDeviceToHost));
    // A kernel is loaded with its first launch.
    if (call == 2) hipLaunchKernelGGL(put_to, 1, 1, 0, 0, words + 7, 1);
    if (call >= 3) HIP(hipFree(spare));
    if (call == 3) HIP(hipMalloc(reinterpret_cast<void**>(&spare), 4 << 20));
    REQUIRE(download(large, data.size()) == data);
  }
  std::printf("done\n");
}

// The file at `path` carries the id, and the PEs are numbered against the launcher's order.
static void start_by_id(const std::string& path) {
  rocshmem_uniqueid_t id;
  rocshmem_init_attr_t attributes;
  const int rank = 1 - rocshmem_my_pe();
  if (rank == 0) {
    FILE* file = std::fopen((path + ".new").c_str(), "wb");
    REQUIRE(rocshmem_get_uniqueid(&id) == 0 && std::fwrite(&id, sizeof id, 1, file) == 1 && std::fclose(file) == 0);
    REQUIRE(std::rename((path + ".new").c_str(), path.c_str()) == 0);
  }
  FILE* file;
  while (!(file = std::fopen(path.c_str(), "rb"))) usleep(1000);
  REQUIRE(std::fread(&id, sizeof id, 1, file) == 1);
  REQUIRE(rocshmem_set_attr_uniqueid_args(2, 2, &id, &attributes) == 0 && rocshmem_init_attr(ROCSHMEM_INIT_WITH_UNIQUEID, &attributes));
  attributes.rank = rank;
  REQUIRE(rocshmem_init_attr(ROCSHMEM_INIT_WITH_UNIQUEID, &attributes) == 0 && rocshmem_my_pe() == rank);
}

int main(int, char** arguments) {
  const std::string scene = arguments[1];
  if (scene == "no-init") rocshmem_malloc(8);
  if (scene == "old-layout") farside_rocshmem_attach(0, [](const void*) { return 0; });
  scene == "by-id" ? start_by_id(arguments[2]) : start();
  int *word = static_cast<int*>(rocshmem_calloc(1, sizeof(int))), local = 0;
  const int me = rocshmem_my_pe();
  if (scene == "run-out" || scene == "by-id") {
    if (scene == "run-out") run_out(word);
    rocshmem_int_atomic_set(word, 77, 1 - me);
    rocshmem_int_wait_until(word, ROCSHMEM_CMP_EQ, 77);
    rocshmem_finalize();
    return 0;
  }
  if (scene == "full") {
    // PE 1 fills its GPU with so many blocks, which call nothing of the library.
    if (me == 1) hipLaunchKernelGGL(poll_for, std::atoi(arguments[2]), 1024, 0, 0, word);
    if (me == 0) usleep(50'000);
    for (int i = 0; me == 0 && i < 100; i++) REQUIRE(rocshmem_int_atomic_fetch_add(word, i == 99, 1) == 0);
    HIP(hipDeviceSynchronize());
    return std::printf("done\n"), rocshmem_finalize(), 0;
  }
  if (scene == "hold-up") return hold_up(me), rocshmem_finalize(), 0;
  if (scene == "sum-first") {
    long* words = symmetric<long>(2);
    hipLaunchKernelGGL(sum_first, 1, 64, 0, 0, words);
    std::printf("%ld\n", download(words + 1, 1)[0]);
    rocshmem_finalize();
    return 0;
  }
  if (scene == "late-kernel") {
    // PE 0 launches its second only once its input is closed.
    for (int round = 0; round < 2; round++) {
      if (round == 1 && me == 0) REQUIRE(std::getchar() == EOF);
      hipLaunchKernelGGL(barrier_of, 1, 1, 0, 0, ROCSHMEM_TEAM_WORLD);
    }
    HIP(hipDeviceSynchronize());
    rocshmem_finalize();
    return 0;
  }
  if (scene == "late-write") {
    // PE 0 writes only once its input is closed. PE 1 waits in a kernel, or with another argument in a stream.
    uint64_t* signal = static_cast<uint64_t*>(rocshmem_calloc(1, sizeof(uint64_t)));
    if (me == 0) REQUIRE(std::getchar() == EOF);
    if (me == 0) rocshmem_int_p(word, 1, 1), rocshmem_uint64_atomic_set(signal, 1, 1);
    if (me == 1 && arguments[2]) rocshmem_signal_wait_until_on_stream(signal, ROCSHMEM_CMP_EQ, 1, nullptr);
    if (me == 1 && !arguments[2]) hipLaunchKernelGGL(wait_for, 2, 40, 0, 0, word);
    HIP(hipDeviceSynchronize());
    rocshmem_finalize();
    return 0;
  }
  if (scene == "early-destroy") {
    ncclComm_t comm;
    REQUIRE(farside_comm_from_team(ROCSHMEM_TEAM_WORLD, &comm) == 0);
    me == 1 ? ncclCommDestroy(comm) : ncclAllReduce(word, word, 1, ncclInt, ncclSum, comm, nullptr);
    for (;;) pause();
  }
  if (scene == "sizes-differ") rocshmem_malloc(1000 + me);
  if (scene == "double-free") rocshmem_free(word), rocshmem_free(word);
  if (me == 1) {
    if (scene == "kernel-pe") hipLaunchKernelGGL(put_to, 1, 4, 0, 0, word, 2);
    if (scene == "kernel-address") hipLaunchKernelGGL(put_to, 1, 4, 0, 0, &local, 0);
    if (scene == "kernel-team") hipLaunchKernelGGL(barrier_of, 1, 1, 0, 0, ROCSHMEM_TEAM_INVALID);
    if (scene == "kernel-exit") hipLaunchKernelGGL(end_job, 1, 1, 0, 0, 7);
    if (scene == "host-pe") rocshmem_int_p(word, 1, -1);
    if (scene == "host-address") rocshmem_int_atomic_inc(&local, 0);
    if (scene == "stream-source") rocshmem_putmem_on_stream(word, &local, sizeof local, 0, nullptr);
    if (scene == "host-exit") std::printf("last words"), rocshmem_global_exit(0);
    // With status 0, so that the launcher leaves the other PE to find out.
    if (scene == "vanish") _exit(0);
  }
  hipLaunchKernelGGL(wait_for, 1, 1, 0, 0, word);
  HIP(hipDeviceSynchronize());
  std::printf("a wait that nobody answered has returned\n");
}
