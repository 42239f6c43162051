// NCCL. Every rank is taken to hold what this one holds.
#include <cstring>

#include "state.h"

using namespace hollow;

namespace {
struct Comm { int ranks, rank; };
struct Id { char bytes[128]; };
constexpr int NO_OPERATOR = -1;
int split_ranks = 1;

int make(Comm** out, int ranks, int rank) {
  *out = new Comm{ranks, rank};
  return 0;
}

int collective(const char* name, const void* in, void* out, size_t count, int type, int reduction, Comm* comm,
               size_t stream, int copies = 1) {
  static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  size_t bytes = count * sizes[type];
  for (int i = 0; in && out && bytes * copies <= MOVED && i < copies; i++) memmove((char*)out + i * bytes, in, bytes);
  return note("nccl %zu %s %zu %d %zu %zu %zu %d %d", stream, name, (size_t)comm, comm->ranks, bytes, (size_t)in,
              (size_t)out, type, reduction);
}

int enrol(const char* kind, Comm* comm, size_t start, size_t bytes, void** out) {
  note("%s 0 %zu %zu %zu", kind, (size_t)comm, start, bytes);
  return handle(out);
}
}  // namespace

// A split's size follows from the other ranks' colours, so Python says it beforehand.
extern "C" void hollow_next_split(int ranks) { split_ranks = ranks; }

ERROR_TEXT(ncclGetErrorString)
ERROR_TEXT(ncclGetLastError)
API(ncclGetVersion, int* out) { *out = 23007; return 0; }
API(ncclCommInitRank, Comm** out, int ranks, Id, int rank) { return make(out, ranks, rank); }
API(ncclCommInitRankConfig, Comm** out, int ranks, Id, int rank) { return make(out, ranks, rank); }
API(ncclCommInitRankScalable, Comm** out, int ranks, int rank) { return make(out, ranks, rank); }
API(ncclCommSplit, Comm*, int color, int key, Comm** out) {
  *out = nullptr;
  return color < 0 ? 0 : make(out, split_ranks, key);
}
API(ncclCommCount, Comm* comm, int* out) { *out = comm->ranks; return 0; }
API(ncclCommUserRank, Comm* comm, int* out) { *out = comm->rank; return 0; }
API(ncclCommGetAsyncError, Comm*, int* out) { *out = 0; return 0; }

API(ncclMemAlloc, void** out, size_t bytes) { return allocate(out, bytes, DEVICE); }
API(ncclMemFree, void* pointer) { return release(pointer); }
API(ncclCommRegister, Comm* c, size_t start, size_t n, void** out) { return enrol("register", c, start, n, out); }
API(ncclCommWindowRegister, Comm* c, size_t start, size_t n, void** out) { return enrol("window", c, start, n, out); }

API(ncclGroupStart) { return note("group 0 start"); }
API(ncclGroupEnd) { return note("group 0 end"); }
API(ncclAllGather, void* in, void* out, size_t n, int type, Comm* c, size_t stream) {
  return collective("gather", in, out, n, type, NO_OPERATOR, c, stream, c->ranks);
}
API(ncclReduceScatter, void* in, void* out, size_t n, int type, int reduction, Comm* c, size_t stream) {
  return collective("scatter", in, out, n, type, reduction, c, stream);
}
API(ncclAllReduce, void* in, void* out, size_t n, int type, int reduction, Comm* c, size_t stream) {
  return collective("allreduce", in, out, n, type, reduction, c, stream);
}
API(ncclAlltoAll, void* in, void* out, size_t n, int type, Comm* c, size_t stream) {
  return collective("alltoall", in, out, n * c->ranks, type, NO_OPERATOR, c, stream);
}
API(ncclBroadcast, void* in, void* out, size_t n, int type, int, Comm* c, size_t stream) {
  return collective("broadcast", in, out, n, type, NO_OPERATOR, c, stream);
}
API(ncclBcast, void* in, size_t n, int type, int, Comm* c, size_t stream) {
  return collective("broadcast", in, in, n, type, NO_OPERATOR, c, stream);
}
API(ncclSend, void* in, size_t n, int type, int, Comm* c, size_t stream) {
  return collective("send", in, nullptr, n, type, NO_OPERATOR, c, stream);
}
API(ncclRecv, void* out, size_t n, int type, int, Comm* c, size_t stream) {
  return collective("receive", nullptr, out, n, type, NO_OPERATOR, c, stream);
}
