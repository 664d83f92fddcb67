// A libcuda that answers as an H100 would and runs nothing, so that Triton's launcher can be timed without a GPU.
#include <stdint.h>

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type* out) { *out = (type)(value); return 0; }

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuTensorMapEncodeTiled)
GIVES(cuCtxGetCurrent, void*, 1)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDevicePrimaryCtxRetain, void*, 1)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuModuleGetFunction, void*, 1)
GIVES(cuModuleLoadData, void*, 1)

int cuDeviceGetAttribute(int* value) { return *value = 232448, 0; }  // of these, only the shared memory matters
int cuFuncGetAttribute(int* value, int attribute) { return *value = attribute == 0 ? 1024 : 0, 0; }  // 0: most threads
int cuGetErrorString(int error, const char** text) { return *text = "idle driver", 0; }
int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t pointer) { return *value = pointer, 0; }
