// CUDA's driver, which Triton and Inductor's launcher call.
#include <cuda.h>

#include <cstring>

#include "state.h"

using namespace hollow;

static int context;

API(cuDriverGetVersion, int* out) { *out = 13000; return 0; }
API(cuDeviceGet, int* out) { *out = 0; return 0; }
API(cuDeviceGetAttribute, int* out, int which) { return attribute(out, which); }
API(cuCtxGetDevice, int* out) { *out = 0; return 0; }
API(cuCtxGetCurrent, void** out) { *out = &context; return 0; }
API(cuDevicePrimaryCtxRetain, void** out) { *out = &context; return 0; }
API(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* active) { *flags = 0, *active = 1; return 0; }
API(cuModuleLoad, void** out) { return handle(out); }
API(cuModuleLoadData, void** out) { return handle(out); }
API(cuModuleLoadDataEx, void** out) { return handle(out); }
API(cuModuleGetFunction, void** out, void*, const char* name) {
  handle(out);
  name_kernel(*out, strdup(name));
  return 0;
}
API(cuFuncGetAttribute, int* out, int which) {
  *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return 0;
}
API(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* out) { *out = 2; return 0; }
API(cuPointerGetAttribute, void** out, int, void* pointer) {
  *out = pointer;
  return kind_of(pointer) == PAGEABLE ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
API(cuLaunchKernel, void* kernel, int, int, int, int, int, int, int, void* stream) { return launch(kernel, stream); }
API(cuLaunchKernelEx, CUlaunchConfig* config, void* kernel) { return launch(kernel, config->hStream); }
