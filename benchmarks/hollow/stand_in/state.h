// A host of 8 hollow H100s: CUDA's runtime and driver, cuBLAS and NCCL, with kernels that compute nothing.
// Device memory, of which a process has one card's worth, is lazily mapped host memory. Only small copies move data.
// Each call that matters is a line of the log: its kind, its stream, and details.
#pragma once

#include <cstddef>
#include <cstdint>

// Exports NAME without a clash with its declaration in CUDA's headers. Trailing arguments may be left out.
#define API(NAME, ...)                                    \
  extern "C" int hollow_##NAME(__VA_ARGS__) __asm__(#NAME); \
  int hollow_##NAME(__VA_ARGS__)
#define ERROR_TEXT(NAME)                                \
  extern "C" const char* hollow_##NAME() __asm__(#NAME); \
  const char* hollow_##NAME() { return "hollow GPU"; }

namespace hollow {
constexpr size_t CAPACITY = 81559ull << 20, MOVED = 1 << 20;
// As in cudaMemoryType.
enum Memory { PAGEABLE, PINNED, DEVICE };

// Those that return an int return CUDA's status, so that a call can end with one of them.
int note(const char* format, ...) __attribute__((format(printf, 1, 2)));
int allocate(void** out, size_t bytes, Memory kind);
int release(void* pointer);
int copy(void* to, const void* from, size_t bytes, void* stream);
int launch(const void* kernel, void* stream);
int attribute(int* out, int which);
void name_kernel(const void* kernel, const char* name);
Memory kind_of(const void* pointer);
size_t used_bytes();
uintptr_t next_handle();

// While the log is kept, the device lags as far as it may: an event is pending until the host waits for it.
void record_event(void* event, void* stream);
bool is_pending(void* event);
void finish_event(void* event);
void finish_stream(void* stream);
void finish_device();

template <class T> int handle(T* out) {
  *out = (T)next_handle();
  return 0;
}
}  // namespace hollow
