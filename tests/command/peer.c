// An old NCCL, without gather, scatter and all-to-all, that forwards to the library named by
// PEER_REAL. PEER_FAULT spoils the float all-reduce of rank 1, or with "idle" of all.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef intptr_t Word;
typedef int Call(Word, Word, Word, Word, Word, Word, Word, Word);
typedef struct { char bytes[128]; } Id;

static int own_rank;

static void *real(const char *name) { return dlsym(dlopen(getenv("PEER_REAL"), RTLD_NOW), name); }

static int faulty(const char *fault) {
  return own_rank == 1 && getenv("PEER_FAULT") && !strcmp(getenv("PEER_FAULT"), fault);
}

#define FORWARD(name)                                                          \
  int name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h) {   \
    return ((Call *)real(#name))(a, b, c, d, e, f, g, h);                      \
  }
FORWARD(ncclGetVersion)
FORWARD(ncclGetUniqueId)
FORWARD(ncclCommGetAsyncError)
FORWARD(ncclCommDestroy)
FORWARD(ncclGroupStart)
FORWARD(ncclGroupEnd)
FORWARD(ncclSend)
FORWARD(ncclRecv)

int ncclCommInitRank(void **comm, int size, Id id, int rank) {
  own_rank = rank;
  return ((int (*)(void **, int, Id, int))real("ncclCommInitRank"))(comm, size, id, rank);
}

int ncclAllReduce(const float *input, float *output, size_t count, int type, int op, Word comm, Word stream) {
  static float first;
  if (getenv("PEER_FAULT") && !strcmp(getenv("PEER_FAULT"), "idle")) return 0;
  float before = output[count - 1];
  while (faulty("hang")) pause();
  if (faulty("exit") && count == 256) _exit(1);
  int result = ((Call *)real("ncclAllReduce"))((Word)input, (Word)output, count, type, op, comm, stream, 0);
  if (first == 0) first = output[0];
  if (faulty("stale")) output[0] = first;
  if (faulty("short")) output[count - 1] = before;
  if (faulty("early")) output[-1] = 0;
  if (faulty("long")) output[count] = 0;
  return result;
}
