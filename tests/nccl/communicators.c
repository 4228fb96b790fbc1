/* Scenarios that start, change and end communicators. */
#include <pthread.h>

#include "harness.h"

SCENARIO(split_orders_by_key) {
  ncclComm_t comm = everyone(), half, most;
  OK(ncclGroupStart());
  OK(ncclCommSplit(comm, rank % 2, -rank, &half, NULL));
  OK(ncclCommSplit(comm, rank == 0 ? NCCL_SPLIT_NOCOLOR : 7, 0, &most, NULL));
  OK(ncclGroupEnd());
  check_sum(comm, rank, ranks, 1, ranks);
  OK(ncclCommDestroy(comm));
  int size = (ranks + 1 - rank % 2) / 2;
  check_sum(half, size - 1 - rank / 2, size, rank, size * (size - 1 + rank % 2));
  if (rank == 0) CHECK(most == NULL);
  else check_sum(most, rank - 1, ranks - 1, rank, ranks * (ranks - 1) / 2);
  OK(ncclCommDestroy(half));
  OK(ncclCommDestroy(most));
}

SCENARIO(shrink_then_grow) {
  ncclComm_t comm = everyone(), fewer = NULL, more;
  int excluded = 0;
  ncclUniqueId id = {{0}};
  if (rank == 0) {
    REFUSED(ncclCommShrink(comm, &excluded, 1, &fewer, NULL, NCCL_SHRINK_DEFAULT), ncclInvalidArgument, "excluded");
  } else {
    OK(ncclCommShrink(comm, &excluded, 1, &fewer, NULL, NCCL_SHRINK_DEFAULT));
    check_sum(fewer, rank - 1, ranks - 1, 1, ranks - 1);
  }
  if (rank == ranks - 1) OK(ncclCommGetUniqueId(fewer, &id));
  id = share(ranks - 1, id);
  OK(ncclCommGrow(fewer, ranks, rank == 0 || rank == ranks - 1 ? &id : NULL, fewer ? -1 : ranks - 1, &more, NULL));
  check_sum(more, (rank + ranks - 1) % ranks, ranks, 2, 2 * ranks);
  check_sum(comm, rank, ranks, 1, ranks);
  OK(ncclCommDestroy(comm));
  OK(ncclCommDestroy(fewer));
  OK(ncclCommDestroy(more));
}

SCENARIO(scalable_init_and_finalize) {
  ncclComm_t comm;
  ncclUniqueId ids[2] = {shared_id(), shared_id()};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  /* As a program built on NCCL 2.17 passes it: what follows is not its to read. */
  config.size = offsetof(ncclConfig_t, splitShare), config.version = 21700, config.maxCTAs = 2, config.numRmaCtx = -5;
  OK(ncclCommInitRankScalable(&comm, ranks, rank, ranks > 1 ? 2 : 1, ids, &config));
  check_sum(comm, rank, ranks, 1, ranks);
  int device, algo, protocol, blocks, *data = buffer(4);
  uint64_t bytes;
  const char *name;
  CHECK(ncclCommCuDevice(comm, &device) == ncclSuccess && device == (gpus ? rank % gpus : -1));
  CHECK(ncclCommMemStats(comm, ncclStatGpuMemTotal, &bytes) == ncclSuccess && bytes <= (gpus ? 64u << 20 : 0));
  OK(rcclGetAlgoInfo(comm, 4, 1 << 26, ncclFloat, 0, 0, 1, &algo, &protocol, &blocks));
  CHECK(blocks <= 2 && rcclGetAlgoName(algo, &name) == ncclSuccess && *name);
  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  OK(ncclCommQueryProperties(comm, &properties));
  CHECK(properties.rank == rank && properties.nRanks == ranks && !properties.deviceApiSupport && properties.hostRmaSupport);
  CHECK(ncclTeamWorld(comm).nRanks == ranks && ncclTeamRankToWorld(comm, ncclTeamLsa(comm), 0) == rank);
  OK(ncclCommFinalize(comm));
  REFUSED(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream), ncclInvalidUsage, "finalized");
  OK(ncclCommDestroy(comm));
}

SCENARIO(non_blocking_calls_return_early) {
  ncclComm_t comm, child;
  ncclUniqueId id = shared_id();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  /* The last rank starts only once the others' calls have returned. */
  if (rank == ranks - 1) barrier();
  CHECK(ncclCommInitRankConfig(&comm, ranks, id, rank, &config) == ncclInProgress);
  if (rank < ranks - 1) {
    ncclResult_t state;
    CHECK(ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress);
    barrier();
  }
  OK(settled(comm));
  check_sum(comm, rank, ranks, 1, ranks);
  ncclWindow_t window;
  REFUSED(ncclCommWindowRegister(comm, buffer(64), 64, &window, 0), ncclInvalidArgument, "ncclMemAlloc");
  CHECK(ncclCommSplit(comm, 0, -rank, &child, NULL) == ncclInProgress);
  OK(settled(comm));
  OK(settled(child));
  check_sum(child, ranks - 1 - rank, ranks, 1, ranks);
  CHECK(ncclCommFinalize(child) == ncclInProgress);
  OK(settled(child));
  OK(ncclCommDestroy(child));
  OK(ncclCommDestroy(comm));

  OK(ncclGetUniqueId(&id));
  CHECK(ncclCommInitRankConfig(&comm, 2, id, 0, &config) == ncclInProgress);
  OK(ncclCommAbort(comm));
}

SCENARIO(one_thread_drives_many_ranks) {
  enum { N = 3, COUNT = 50000 };
  ncclComm_t all[N], grouped[N], reversed[N];
  cudaStream_t streams[N];
  ncclWindow_t windows[N];
  ncclUniqueId id;
  int devices[N], *data[N];
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (int r = 0; r < N; r++) {
    use_device(r);
    devices[r] = current_device(), streams[r] = stream;
    OK(ncclMemAlloc((void **)&data[r], 1 << 20));
    FILL(data[r], COUNT, r + i);
    OK(ncclCommInitRank(&grouped[r], N, id, r));
  }
  OK(ncclGroupEnd());
  OK(ncclCommInitAll(all, N, devices));
  OK(ncclGroupStart());
  for (int r = 0; r < N; r++) OK(ncclCommSplit(all[r], 0, -r, &reversed[r], NULL));
  for (int r = 0; r < N; r++) OK(ncclCommWindowRegister(grouped[r], data[r], 1 << 20, &windows[r], NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclGroupEnd());
  ncclComm_t *sets[] = {all, grouped, reversed};
  for (int set = 0; set < 3; set++) {
    OK(ncclGroupStart());
    for (int r = 0; r < N; r++) OK(ncclAllReduce(data[r], data[r], COUNT, ncclInt, ncclSum, sets[set][r], streams[r]));
    OK(ncclGroupEnd());
  }
  OK(ncclGroupStart());
  for (int r = 0; r < N; r++) {
    OK(ncclPutSignal(data[r], COUNT, ncclInt, (r + 1) % N, windows[r], COUNT * 4, 0, 0, 0, grouped[r], streams[r]));
    OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, (r + N - 1) % N, 0, 0}, grouped[r], streams[r]));
  }
  OK(ncclGroupEnd());
  CHECK(current_device() == devices[N - 1]);
  for (int r = 0; r < N; r++) {
    use_device(r);
    stream = streams[r];
    EXPECT(data[r], 2 * COUNT, N * N * (N * (N - 1) / 2 + N * (i % COUNT)));
  }
  for (int set = 0; set < 3; set++)
    for (int r = 0; r < N; r++) OK(ncclCommDestroy(sets[set][r]));
  for (int r = 0; r < N; r++) OK(ncclMemFree(data[r]));
}

SCENARIO(bad_arguments_leave_the_communicator_usable) {
  ncclComm_t comm = everyone(), gone, other, made;
  ncclUniqueId id;
  int *data = buffer(64), number = 1, device = current_device();
  OK(ncclCommInitAll(&gone, 1, &device));
  OK(ncclCommDestroy(gone));
  OK(ncclCommInitAll(&other, 1, &device));
#define BAD(call, words) REFUSED(call, ncclInvalidArgument, words)
  BAD(ncclAllReduce(data, data, 1, ncclInt, ncclSum, NULL, stream), "comm is NULL");
  BAD(ncclAllReduce(data, data, 1, ncclInt, ncclSum, (ncclComm_t)0x1000, stream), "not a communicator");
  BAD(ncclAllReduce(data, data, 1, ncclInt, ncclSum, gone, stream), "destroyed");
  BAD(ncclCommDestroy(gone), "destroyed");
  BAD(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, stream), "type is 12");
  BAD(ncclAllReduce(data, data, 1, -1, ncclSum, comm, stream), "type is -1");
  BAD(ncclAllReduce(data, data, 1, ncclInt, -1, comm, stream), "operation -1");
  BAD(ncclAllReduce(NULL, data, 1, ncclInt, ncclSum, comm, stream), "ncclAllReduce");
  BAD(ncclAllGather(data, data, SIZE_MAX / 2, ncclInt, comm, stream), "ncclAllGather");
  BAD(ncclBroadcast(data, data, 1, ncclInt, -1, comm, stream), "root is -1");
  BAD(ncclReduce(data, data, 1, ncclInt, ncclSum, ranks, comm, stream), "root");
  BAD(ncclAlltoAllv(data, NULL, NULL, data, NULL, NULL, ncclInt, comm, stream), "NULL");
  BAD(ncclAllReduceConfig(data, data, 1, ncclInt, ncclSum, comm, stream, &(ncclCollConfig_t){0}), "INITIALIZER");
  if (gpus) BAD(ncclAllReduce(&number, data, 1, ncclInt, ncclSum, comm, stream), "GPU");
  ncclRedOp_t op;
  OK(ncclRedOpCreatePreMulSum(&op, &number, ncclInt, ncclScalarHostImmediate, other));
  BAD(ncclAllReduce(data, data, 1, ncclInt, op, comm, stream), "this communicator");
  BAD(ncclAllReduce(data, data, 1, ncclFloat, op, other, stream), "made for I32");
  BAD(ncclRedOpDestroy(ncclSum, comm), "operation 0");
  BAD(ncclCommCount(comm, NULL), "count is NULL");
  BAD(ncclGetVersion(NULL), "version is NULL");
  BAD(ncclCommSplit(comm, -2, 0, &made, NULL), "color");
  OK(ncclGetUniqueId(&id));
  BAD(ncclCommInitRank(&made, 0, id, 0), "nranks");
  BAD(ncclCommInitRank(&made, 2, id, 2), "rank is 2");
  BAD(ncclCommInitRank(&made, 1, (ncclUniqueId){{0}}, 0), "id");
  BAD(ncclCommInitRankConfig(&made, 1, id, 0, &(ncclConfig_t){0}), "NCCL_CONFIG_INITIALIZER");
  CHECK(made == NULL);
  REFUSED(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "suspend");
  REFUSED(pncclDevCommCreate(comm, NULL, NULL), ncclInvalidUsage, "nccl_device.h");
  OK(ncclCommAbort(NULL));
  OK(settled(comm));
  check_sum(comm, rank, ranks, 1, ranks);
  OK(ncclCommDestroy(other));
  OK(ncclCommDestroy(comm));
}

/* The outcome of a call that cannot succeed: a host rank's call returns it, a GPU rank's shows it later. */
static ncclResult_t outcome(ncclResult_t call, ncclComm_t comm) {
  ncclResult_t state;
  drain();
  OK(ncclCommGetAsyncError(comm, &state));
  CHECK(call == state || (gpus && call == ncclSuccess));
  return state;
}

SCENARIO(mismatched_counts_are_an_error) {
  ncclComm_t comm = everyone();
  int *data = buffer(4096);
  barrier();
  ncclResult_t state = outcome(ncclAllReduce(data, data, rank ? 123 : 125, ncclInt, ncclSum, comm, stream), comm);
  CHECK(state == ncclInvalidUsage || state == ncclRemoteError);
  CHECK(strstr(ncclGetLastError(comm), "123") && strstr(ncclGetLastError(comm), "125"));
  OK(ncclGroupStart());
  CHECK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream) == state);
  CHECK(ncclGroupEnd() == state);
  barrier();
  OK(ncclCommAbort(comm));
}

SCENARIO(a_call_that_a_departed_rank_never_made_is_an_error) {
  int *data = buffer(4);
  for (int round = 0; round < 4; round++) {
    const int late = round % 2, pairwise = round / 2;
    ncclComm_t comm = everyone();
    check_sum(comm, rank, ranks, 1, ranks);
    barrier();
    if (rank == 0) {
      if (late) usleep(200000);
      OK(ncclCommDestroy(comm));
    }
    if (!late) barrier();
    if (rank == 1) {
      OK(ncclGroupStart());
      // The news of the departure may come at any point of the group.
      ncclResult_t taken = pairwise ? ncclRecv(data, 1, ncclInt, 0, comm, stream) : ncclAllGather(data, buffer(256), 1, ncclInt, comm, stream);
      if (taken == ncclSuccess) taken = ncclAllReduce(data, data, !pairwise, ncclInt, ncclSum, comm, stream);
      CHECK(taken == ncclSuccess || taken == ncclRemoteError);
      CHECK(outcome(ncclGroupEnd(), comm) == ncclRemoteError);
    }
    if (rank > 0) CHECK(failure(comm) == ncclRemoteError && strstr(ncclGetLastError(comm), "rank 0"));
    /* The idle ranks hear it from rank 1, to which they may only now be making a link. */
    barrier();
    if (rank > 0) OK(ncclCommDestroy(comm));
  }
}

SCENARIO(the_others_exchange_messages_after_a_rank_has_left) {
  ncclComm_t comm = everyone();
  int *data = buffer(4);
  check_sum(comm, rank, ranks, 1, ranks);
  FILL(data, 1, rank);
  if (rank == 0) OK(ncclSend(data, 1, ncclInt, 1, comm, stream));
  if (rank == 1) {
    usleep(300000);
    OK(ncclRecv(data, 1, ncclInt, 0, comm, stream));
    OK(ncclSend(data, 1, ncclInt, 2, comm, stream));
  }
  if (rank == 2) OK(ncclRecv(data, 1, ncclInt, 1, comm, stream));
  EXPECT(data, 1, rank > 2 ? rank : 0);
  OK(settled(comm));
  OK(ncclCommDestroy(comm));
}

static void *abort_soon(void *comm) {
  usleep(200000);
  OK(ncclCommAbort(comm));
  return NULL;
}

SCENARIO(abort_ends_a_stuck_call) {
  ncclComm_t comm = everyone();
  int *data = buffer(4);
  barrier();
  if (rank == 0) {
    pthread_t thread;
    /* A GPU rank's call returns at once, and must not meet the abort. */
    if (gpus) OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream));
    pthread_create(&thread, NULL, abort_soon, comm);
    if (!gpus) CHECK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream) != ncclSuccess);
    drain();
    pthread_join(thread, NULL);
  } else {
    CHECK(failure(comm) == ncclRemoteError && strstr(ncclGetLastError(comm), "rank 0"));
    OK(ncclCommAbort(comm));
  }
}

/* With a GPU, the second communicator's kernel is queued behind the first's, which is stuck. */
SCENARIO(abort_does_not_wait_for_another_communicator) {
  ncclComm_t first = everyone(), second = everyone();
  int *data = buffer(4);
  barrier();
  if (rank == 0) {
    OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, first, stream));
    OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, second, stream));
    OK(ncclCommAbort(second));
    OK(settled(first));
    OK(ncclCommAbort(first));
    drain();
  }
  barrier();
  if (rank > 0) CHECK(ncclCommAbort(first) == ncclSuccess && ncclCommAbort(second) == ncclSuccess);
}

/* On the stand-in driver, which leaves the last rank's GPU no memory beyond the buffers. */
SCENARIO(a_rank_without_memory_fails_a_grouped_init_on_all) {
  ncclComm_t comm;
  ncclUniqueId id = shared_id();
  if (rank == ranks - 1) setenv("RIG_MEMORY_MIB", "64", 1);
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&comm, ranks, id, rank));
  CHECK(ncclGroupEnd() != ncclSuccess && strstr(ncclGetLastError(comm), " free, "));
  barrier();
  OK(ncclCommAbort(comm));
}

SCENARIO(a_revoked_communicator_still_splits) {
  ncclComm_t comm = everyone(), child;
  int *data = buffer(4);
  if (gpus && rank == 0) OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream));
  barrier();
  OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  OK(settled(comm));
  drain();
  REFUSED(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream), ncclInvalidUsage, "revoked");
  OK(ncclCommSplit(comm, 0, -rank, &child, NULL));
  OK(ncclCommDestroy(comm));
  check_sum(child, ranks - 1 - rank, ranks, 1, ranks);
  OK(ncclCommDestroy(child));
}

/* Rank 0 does not come back from this one, so it has to be the last. */
SCENARIO(survivors_shrink_after_a_death) {
  ncclComm_t comm = everyone(), survivors;
  int *data = buffer(4), dead = 0;
  barrier();
  if (rank == dead) _exit(0);
  CHECK(outcome(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, stream), comm) == ncclRemoteError);
  CHECK(strstr(ncclGetLastError(comm), "rank 0"));
  OK(ncclCommShrink(comm, &dead, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
  OK(ncclCommAbort(comm));
  check_sum(survivors, rank - 1, ranks - 1, 1, ranks - 1);
  OK(ncclCommDestroy(survivors));
}
