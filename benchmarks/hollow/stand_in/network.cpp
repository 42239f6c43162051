#include "network.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <mutex>
#include <sstream>
#include <vector>

#include "state.h"
#include "streams.h"

namespace hollow {
namespace {
using Bytes = std::string;
// Every launch starts late, so that code which does not wait for it reads old values.
constexpr int LAG_MICROSECONDS = 3000, POLL_MICROSECONDS = 500;
// As in ncclRedOp_t.
enum Reduction { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };

std::string next_file(Comm* comm, const std::string& channel, int from, int to, const char* side) {
  static std::mutex lock;
  std::lock_guard held(lock);
  auto name = comm->name + channel + std::to_string(from) + "to" + std::to_string(to);
  return getenv("HOLLOW_MAIL") + ("/" + name) + "." + std::to_string(comm->counts[name + side]++);
}

void post(Comm* comm, const std::string& channel, int to, const std::string& label, const void* data, size_t bytes) {
  auto file = next_file(comm, channel, comm->rank, to, "out");
  (std::ofstream(file + "~", std::ios::binary) << label << '\n').write((const char*)data, bytes);
  rename((file + "~").c_str(), file.c_str());
}

// The label says which call a message is for, so ranks that make different calls are found out.
Bytes fetch(Comm* comm, const std::string& channel, int from, const std::string& label) {
  auto file = next_file(comm, channel, from, comm->rank, "in");
  while (access(file.c_str(), F_OK)) usleep(POLL_MICROSECONDS);
  std::ifstream in(file, std::ios::binary);
  std::string theirs;
  std::ostringstream data;
  getline(in, theirs);
  data << in.rdbuf();
  unlink(file.c_str());
  if (theirs != label) fail("one rank calls " + label + ", and another " + theirs);
  return data.str();
}

struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, 4);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t wide = bits << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
  }
};

// Like a ring, it rounds after each term.
template <class T, class Wide = T> void reduce(const std::vector<Bytes>& terms, void* out, int how) {
  for (size_t i = 0; i < terms[0].size() / sizeof(T); i++) {
    auto term = [&](size_t rank) {
      Wide value = ((const T*)terms[rank].data())[i];
      return T(how == AVERAGE ? value / Wide(terms.size()) : value);
    };
    T total = term(0);
    for (size_t rank = 1; rank < terms.size(); rank++) {
      Wide a = total, b = term(rank);
      total = T(how == PRODUCT ? a * b : how == MAXIMUM ? std::max(a, b) : how == MINIMUM ? std::min(a, b) : a + b);
    }
    ((T*)out)[i] = total;
  }
}

// These two are in the order of ncclDataType_t.
constexpr size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
constexpr void (*REDUCERS[])(const std::vector<Bytes>&, void*, int) = {
    reduce<int8_t>,   reduce<uint8_t>,         reduce<int32_t>, reduce<uint32_t>, reduce<int64_t>,
    reduce<uint64_t>, reduce<_Float16, float>, reduce<float>,   reduce<double>,   reduce<BFloat16, float>};

bool is_message(const Call& call) { return call.name == "send" || call.name == "receive"; }

const char* registration(const Call& call, const void* pointer) {
  auto next = call.comm->registered.upper_bound((size_t)pointer);
  return next != call.comm->registered.begin() && (size_t)pointer < std::prev(next)->second ? "registered" : "plain";
}

// NCCL leaves it undefined what happens if only some ranks of a collective pass registered memory.
std::string label_of(const Call& call) {
  if (is_message(call)) return "a message of " + std::to_string(call.bytes()) + " bytes";
  auto label = call.name + " of " + std::to_string(call.count) + " elements of type " + std::to_string(call.type);
  if (call.root >= 0) return label + " at rank " + std::to_string(call.root);
  return label + " from " + registration(call, call.in) + " to " + registration(call, call.out) + " memory";
}

void send(const Call& call, const std::string& label) {
  if (call.name == "send") post(call.comm, "p", call.root, label, call.in, call.bytes());
  if (is_message(call)) return;
  size_t bytes = call.name == "broadcast" && call.comm->rank != call.root ? 0 : call.bytes();
  size_t step = call.name == "scatter" || call.name == "alltoall" ? bytes : 0;
  for (int to = 0; to < call.comm->ranks; to++) post(call.comm, "c", to, label, (char*)call.in + to * step, bytes);
}

void receive(const Call& call, const std::string& label) {
  std::vector<Bytes> parts;
  if (call.name == "receive") parts.push_back(fetch(call.comm, "p", call.root, label));
  for (int from = 0; !is_message(call) && from < call.comm->ranks; from++) {
    parts.push_back(fetch(call.comm, "c", from, label));
  }
  if (call.reduction < 0) {
    auto at = (char*)call.out;
    for (auto& part : parts) at += part.copy(at, part.size());
  } else if (call.root < 0 || call.root == call.comm->rank) {
    REDUCERS[call.type](parts, call.out, call.reduction);
  }
}

thread_local std::map<void*, std::vector<std::pair<Call, std::string>>> group;
thread_local int depth;
}  // namespace

size_t Call::bytes() const { return count * SIZES[type]; }

void begin_group() { depth++; }

void issue(const Call& call) {
  begin_group();
  group[call.stream].emplace_back(call, label_of(call));
  end_group();
}

void end_group() {
  if (--depth) return;
  for (auto& [stream, calls] : group) {
    // NCCL runs a communicator's collectives in the order of their calls, whatever their streams.
    for (auto& [call, label] : calls) if (!is_message(call)) wait_for_event(stream, call.comm);
    enqueue(stream, [calls = calls] {
      usleep(LAG_MICROSECONDS);
      for (auto& [call, label] : calls) send(call, label);
      for (auto& [call, label] : calls) receive(call, label);
    });
    for (auto& [call, label] : calls) if (!is_message(call)) record_event(call.comm, stream);
  }
  group.clear();
}

Comm* split(Comm* parent, int color, int key) {
  int own[] = {color, key}, ranks = 0, rank = 0;
  for (int to = 0; to < parent->ranks; to++) post(parent, "s", to, "split", own, sizeof own);
  for (int from = 0; from < parent->ranks; from++) {
    int other[2];
    fetch(parent, "s", from, "split").copy((char*)other, sizeof other);
    if (other[0] == color) ranks++, rank += std::pair(other[1], from) < std::pair(key, parent->rank);
  }
  auto name = parent->name + "_" + std::to_string(parent->splits++) + "_" + std::to_string(color);
  return color < 0 ? nullptr : new Comm{name, ranks, rank};
}
}  // namespace hollow
