// NCCL. On the hollow GPU, every rank is taken to hold what this one holds.
#include <cstdio>
#include <cstring>
#include <random>

#include "network.h"
#include "state.h"

using namespace hollow;

namespace {
struct Id { char bytes[128]; };
// In place of a reduction or a root.
constexpr int NONE = -1;
int split_ranks = 1;

int make(Comm** out, int ranks, int rank, const char* name) {
  *out = new Comm{computes() ? name : "", ranks, rank};
  return 0;
}

int collective(const Call& call) {
  int ranks = call.comm->ranks, copies = call.name == "gather" ? ranks : 1;
  size_t bytes = call.bytes() * (call.name == "alltoall" ? ranks : 1);
  if (computes()) issue(call);
  for (int i = 0; !computes() && call.in && call.out && bytes * copies <= MOVED && i < copies; i++) {
    memmove((char*)call.out + i * bytes, call.in, bytes);
  }
  return note("nccl %zu %s %zu %d %zu %zu %zu %d %d", (size_t)call.stream, call.name.c_str(), (size_t)call.comm, ranks,
              bytes, (size_t)call.in, (size_t)call.out, call.type, call.reduction);
}

// The handle is the memory's start.
int enrol(const char* kind, Comm* comm, size_t start, size_t bytes, size_t* out) {
  comm->registered[*out = start] = start + bytes;
  return note("%s 0 %zu %zu %zu", kind, (size_t)comm, start, bytes);
}

int withdraw(Comm* comm, size_t start) {
  comm->registered.erase(start);
  return 0;
}
}  // namespace

// A split's size follows from the other ranks' colours, so on the hollow GPU Python says it beforehand.
extern "C" void hollow_next_split(int ranks) { split_ranks = ranks; }

ERROR_TEXT(ncclGetErrorString)
ERROR_TEXT(ncclGetLastError)
API(ncclGetVersion, int* out) { *out = 23007; return 0; }
API(ncclGetUniqueId, Id* id) {
  std::random_device any;
  snprintf(id->bytes, sizeof id->bytes, "%08x%08x", any(), any());
  return 0;
}
API(ncclCommInitRank, Comm** out, int ranks, Id id, int rank) { return make(out, ranks, rank, id.bytes); }
API(ncclCommInitRankConfig, Comm** out, int ranks, Id id, int rank) { return make(out, ranks, rank, id.bytes); }
API(ncclCommInitRankScalable, Comm** out, int ranks, int rank, int, Id* ids) {
  return make(out, ranks, rank, ids->bytes);
}
API(ncclCommSplit, Comm* parent, int color, int key, Comm** out) {
  *out = computes() ? split(parent, color, key) : color < 0 ? nullptr : new Comm{"", split_ranks, key};
  return 0;
}
API(ncclCommCount, Comm* comm, int* out) { *out = comm->ranks; return 0; }
API(ncclCommUserRank, Comm* comm, int* out) { *out = comm->rank; return 0; }
API(ncclCommGetAsyncError, Comm*, int* out) { *out = 0; return 0; }

API(ncclMemAlloc, void** out, size_t bytes) { return allocate(out, bytes, DEVICE); }
API(ncclMemFree, void* pointer) { return release(pointer); }
API(ncclCommRegister, Comm* c, size_t start, size_t n, size_t* out) { return enrol("register", c, start, n, out); }
API(ncclCommWindowRegister, Comm* c, size_t start, size_t n, size_t* out) { return enrol("window", c, start, n, out); }
API(ncclCommDeregister, Comm* c, size_t start) { return withdraw(c, start); }
API(ncclCommWindowDeregister, Comm* c, size_t start) { return withdraw(c, start); }

API(ncclGroupStart) {
  begin_group();
  return note("group 0 start");
}
API(ncclGroupEnd) {
  end_group();
  return note("group 0 end");
}
API(ncclAllGather, void* in, void* out, size_t n, int type, Comm* c, void* stream) {
  return collective({"gather", in, out, n, type, NONE, NONE, c, stream});
}
API(ncclReduceScatter, void* in, void* out, size_t n, int type, int reduction, Comm* c, void* stream) {
  return collective({"scatter", in, out, n, type, reduction, NONE, c, stream});
}
API(ncclAllReduce, void* in, void* out, size_t n, int type, int reduction, Comm* c, void* stream) {
  return collective({"allreduce", in, out, n, type, reduction, NONE, c, stream});
}
API(ncclReduce, void* in, void* out, size_t n, int type, int reduction, int root, Comm* c, void* stream) {
  return collective({"reduce", in, out, n, type, reduction, root, c, stream});
}
API(ncclAlltoAll, void* in, void* out, size_t n, int type, Comm* c, void* stream) {
  return collective({"alltoall", in, out, n, type, NONE, NONE, c, stream});
}
API(ncclBroadcast, void* in, void* out, size_t n, int type, int root, Comm* c, void* stream) {
  return collective({"broadcast", in, out, n, type, NONE, root, c, stream});
}
API(ncclBcast, void* in, size_t n, int type, int root, Comm* c, void* stream) {
  return collective({"broadcast", in, in, n, type, NONE, root, c, stream});
}
API(ncclSend, void* in, size_t n, int type, int to, Comm* c, void* stream) {
  // What a rank sends to itself crosses no link.
  return collective({to == c->rank && !computes() ? "keep" : "send", in, nullptr, n, type, NONE, to, c, stream});
}
API(ncclRecv, void* out, size_t n, int type, int from, Comm* c, void* stream) {
  return collective({"receive", nullptr, out, n, type, NONE, from, c, stream});
}
