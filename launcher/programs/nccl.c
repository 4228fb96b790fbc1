/* NCCL's collectives on memory from malloc, or with -DMPI the same ones of MPI. */
#include "harness.h"

#define NEXT ((me + 1) % pes)
#define PREVIOUS ((me + pes - 1) % pes)

#ifdef MPI
#include <mpi.h>
#define ALL MPI_COMM_WORLD
#define BLOCKS source, count, MPI_FLOAT, dest, count, MPI_FLOAT
#define SUM source, dest, count, MPI_FLOAT, MPI_SUM

static void start(void) { MPI_Init(NULL, NULL), MPI_Comm_rank(ALL, &me), MPI_Comm_size(ALL, &pes); }
static void stop(void) { MPI_Finalize(); }
static void meet(void) { MPI_Barrier(ALL); }

static int run(long times) {
  CALL("all-reduce", MPI_Allreduce(SUM, ALL))
  CALL("reduce-scatter", MPI_Reduce_scatter_block(SUM, ALL))
  CALL("reduce", MPI_Reduce(SUM, ROOT, ALL))
  CALL("scan", MPI_Scan(SUM, ALL))
  CALL("broadcast", MPI_Bcast(me == ROOT ? source : dest, count, MPI_FLOAT, ROOT, ALL))
  CALL("all-gather", MPI_Allgather(BLOCKS, ALL))
  CALL("all-to-all", MPI_Alltoall(BLOCKS, ALL))
  CALL("gather", MPI_Gather(BLOCKS, ROOT, ALL))
  CALL("scatter", MPI_Scatter(BLOCKS, ROOT, ALL))
  CALL("send-recv", MPI_Sendrecv(source, count, MPI_FLOAT, NEXT, 0, dest, count, MPI_FLOAT, PREVIOUS, 0, ALL, MPI_STATUS_IGNORE))
  return 0;
}
#else
#include <nccl.h>
#include <shmem.h>
#define ALL comm, NULL
#define BLOCKS source, dest, count, ncclFloat
static ncclComm_t comm;

static void ok(ncclResult_t result) {
  if (result) expect(0, ncclGetLastError(comm));
}

static void start(void) {
  static ncclUniqueId id;
  shmem_init();
  me = shmem_my_pe(), pes = shmem_n_pes();
  if (me == 0) ok(ncclGetUniqueId(&id));
  shmem_broadcastmem(SHMEM_TEAM_WORLD, &id, &id, sizeof id, 0);
  shmem_finalize();
  ok(ncclCommInitRank(&comm, pes, id, me));
}
static void stop(void) { ok(ncclCommDestroy(comm)); }

static void meet(void) {
  char nothing = 0;
  ok(ncclAllReduce(&nothing, &nothing, 1, ncclChar, ncclSum, ALL));
}

static int run(long times) {
  CALL("all-reduce", ok(ncclAllReduce(BLOCKS, ncclSum, ALL)))
  CALL("reduce-scatter", ok(ncclReduceScatter(BLOCKS, ncclSum, ALL)))
  CALL("reduce", ok(ncclReduce(BLOCKS, ncclSum, ROOT, ALL)))
  /* In place at the root, as MPI's is. */
  CALL("broadcast", ok(ncclBroadcast(source, me == ROOT ? source : dest, count, ncclFloat, ROOT, ALL)))
  CALL("all-gather", ok(ncclAllGather(BLOCKS, ALL)))
  CALL("all-to-all", ok(ncclAlltoAll(BLOCKS, ALL)))
  CALL("gather", ok(ncclGather(BLOCKS, ROOT, ALL)))
  CALL("scatter", ok(ncclScatter(BLOCKS, ROOT, ALL)))
  CALL("send-recv", ok(ncclGroupStart()), ok(ncclSend(source, count, ncclFloat, NEXT, ALL)),
       ok(ncclRecv(dest, count, ncclFloat, PREVIOUS, ALL)), ok(ncclGroupEnd()))
  return 0;
}
#endif

int main(int argc, char **words) {
  start();
  if (argc > 4) measure(words, aligned_alloc(4096, room(words)), aligned_alloc(4096, room(words)));
  stop();
  return 0;
}
