/* SPDX-License-Identifier: MIT */
/* CUDA's driver, found at run time, so that one binary serves machines with and without it. */
#ifndef FERRY_GPU_DRIVER_H
#define FERRY_GPU_DRIVER_H

#include <cuda.h>

/* clang-format off */
#define DRIVER_CALLS(X) \
	X(cuInit) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceGetUuid) \
	X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) X(cuCtxGetDevice) \
	X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxSynchronize) \
	X(cuModuleLoadData) X(cuModuleGetFunction) X(cuModuleUnload) \
	X(cuFuncSetAttribute) X(cuLaunchKernel) \
	X(cuStreamSynchronize) X(cuStreamQuery) X(cuMemsetD32Async) X(cuStreamIsCapturing) X(cuMemAlloc) X(cuMemFree) X(cuMemcpyHtoD) \
	X(cuMemGetAllocationGranularity) X(cuMemAddressReserve) X(cuMemAddressFree) \
	X(cuMemCreate) X(cuMemRelease) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess) \
	X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle) \
	X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemHostGetDevicePointer) \
	X(cuMemGetHandleForAddressRange) X(cuPointerGetAttribute) \
	X(cuStreamCreate) X(cuStreamDestroy) X(cuMemAllocHost) X(cuMemFreeHost) X(cuMemcpyDtoHAsync) \
	X(cuThreadExchangeStreamCaptureMode)
/* clang-format on */

struct driver {
#define DRIVER_FIELD(name) __typeof__(name) *(name);
	DRIVER_CALLS(DRIVER_FIELD)
};

extern struct driver driver;

/* Loads and starts the driver, once. Returns -ENODEV if there is none, or no GPU. */
int driver_load(void);

/* Returns 0, or reports a failure after "cannot `what`". */
int driver_check(CUresult result, const char *what);

#endif
