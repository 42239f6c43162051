// The log, the memory, and what the host knows of the device's progress.
#include "state.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>

namespace hollow {
namespace {
constexpr int OUT_OF_MEMORY = 2;
struct Block { size_t bytes; Memory kind; };
struct Mark { void* stream; size_t position; };
struct State {
  std::recursive_mutex lock;
  std::map<char*, Block> blocks;
  std::unordered_map<const void*, const char*> kernels;
  std::unordered_map<void*, Mark> pending;
  std::unordered_map<void*, size_t> finished;
  std::string log;
  size_t used = 0, position = 0;
  bool logging = false;
};
// Never destroyed, since libraries call CUDA while they load and unload.
State& state() {
  static auto* one = new State;
  return *one;
}
#define LOCKED std::lock_guard<std::recursive_mutex> guard(state().lock)
}  // namespace

uintptr_t next_handle() {
  static std::atomic<uintptr_t> next{4096};
  return next += 16;
}

int note(const char* format, ...) {
  if (!state().logging) return 0;
  char line[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  LOCKED;
  (state().log += line) += '\n';
  return 0;
}

int allocate(void** out, size_t bytes, Memory kind) {
  LOCKED;
  if (kind == DEVICE && state().used + bytes > CAPACITY) return OUT_OF_MEMORY;
  *out = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*out == MAP_FAILED) return OUT_OF_MEMORY;
  state().blocks[(char*)*out] = {bytes, kind};
  state().used += kind == DEVICE ? bytes : 0;
  return note("%s 0 %zu", kind == DEVICE ? "malloc" : "pin", bytes);
}

int release(void* pointer) {
  LOCKED;
  auto found = state().blocks.find((char*)pointer);
  if (found == state().blocks.end()) return 0;
  state().used -= found->second.kind == DEVICE ? found->second.bytes : 0;
  munmap(pointer, found->second.bytes + 1);
  state().blocks.erase(found);
  finish_device();
  return note("sync 0 free");
}

size_t used_bytes() { return state().used; }

Memory kind_of(const void* pointer) {
  LOCKED;
  auto found = state().blocks.upper_bound((char*)pointer);
  if (found == state().blocks.begin()) return PAGEABLE;
  --found;
  return pointer < found->first + found->second.bytes ? found->second.kind : PAGEABLE;
}

int copy(void* to, const void* from, size_t bytes, void* stream) {
  if (bytes <= MOVED) memmove(to, from, bytes);
  if (!state().logging) return 0;
  const char* names[] = {"pageable", "pinned", "device"};
  return note("copy %zu %s %s %zu %zu %zu", (size_t)stream, names[kind_of(from)], names[kind_of(to)], bytes,
              (size_t)from, (size_t)to);
}

void name_kernel(const void* kernel, const char* name) {
  LOCKED;
  state().kernels[kernel] = name;
}

int launch(const void* kernel, void* stream) {
  if (!state().logging) return 0;
  LOCKED;
  auto found = state().kernels.find(kernel);
  return note("kernel %zu %.400s", (size_t)stream, found == state().kernels.end() ? "?" : found->second);
}

// An H100's, by the numbers of CUdevice_attribute. 132 is multicast, as behind an NVSwitch.
int attribute(int* out, int which) {
  static const std::map<int, int> known = {
      {1, 1024},     {2, 1024},  {3, 1024},      {4, 64},       {5, 2147483647}, {6, 65535},
      {7, 65535},    {8, 49152}, {10, 32},       {12, 65536},   {13, 1980000},   {16, 132},
      {36, 2619000}, {37, 5120}, {38, 50 << 20}, {39, 2048},    {75, 9},         {76, 0},
      {81, 233472},  {82, 65536}, {95, 1},       {97, 232448},  {106, 32},       {132, 1}};
  *out = known.count(which) ? known.at(which) : 0;
  return 0;
}

void record_event(void* event, void* stream) {
  if (!state().logging) return;
  LOCKED;
  state().pending[event] = {stream, ++state().position};
}

bool is_pending(void* event) {
  LOCKED;
  auto found = state().pending.find(event);
  return found != state().pending.end() && found->second.position > state().finished[found->second.stream];
}

void finish_event(void* event) {
  LOCKED;
  if (is_pending(event)) state().finished[state().pending[event].stream] = state().pending[event].position;
}

void finish_stream(void* stream) {
  LOCKED;
  state().finished[stream] = state().position;
}

void finish_device() {
  LOCKED;
  state().pending.clear();
}

// For Python.
extern "C" void hollow_start() {
  LOCKED;
  state().log.clear();
  state().logging = true;
}

extern "C" const char* hollow_stop() {
  LOCKED;
  state().logging = false;
  finish_device();
  return state().log.c_str();
}

extern "C" void hollow_note(const char* line) {
  LOCKED;
  if (state().logging) (state().log += line) += '\n';
}
}  // namespace hollow
