/* As much of the CUDA driver's library as Triton's launcher calls. It describes one H100, and reports each launch. */

#include <cuda.h>
#include <stdint.h>

typedef void (*Report)(const unsigned *sizes, CUstream stream, CUfunction function, void **parameters);

static Report report;
static intptr_t modules;

void report_launches_to(Report receiver) { report = receiver; }

/* Without a receiver, a launch does nothing, which leaves the cost of getting here to be timed. */
CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **parameters, void **extra) {
  unsigned sizes[] = {launch->gridDimX,  launch->gridDimY,  launch->gridDimZ,      launch->blockDimX,
                      launch->blockDimY, launch->blockDimZ, launch->sharedMemBytes};
  if (report) report(sizes, launch->hStream, function, parameters);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)__atomic_add_fetch(&modules, 1, __ATOMIC_RELAXED);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 * 1024 : 32;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) { *device = number; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "not in the stand-in"; return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

/* Triton links against these, and has no reason to call them. */
#define REFUSED { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuInit(unsigned flags) REFUSED
CUresult cuDeviceGetCount(int *count) REFUSED
CUresult cuCtxGetDevice(CUdevice *device) REFUSED
CUresult cuCtxSetCurrent(CUcontext context) REFUSED
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) REFUSED
CUresult cuCtxSetLimit(CUlimit limit, size_t value) REFUSED
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) REFUSED
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) REFUSED
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) REFUSED
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) REFUSED
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) REFUSED
