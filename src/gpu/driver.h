/* SPDX-License-Identifier: MIT */
/* CUDA's driver, found at run time, so that one binary serves machines with and without it. */
#ifndef FERRY_GPU_DRIVER_H
#define FERRY_GPU_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>

/* Each call, the release of CUDA whose form of it ferry uses, and whether it may be NULL. */
#define DRIVER_CALLS(X)                                                                            \
	X(cuInit, 2000, NEEDED)                                                                    \
	X(cuDriverGetVersion, 2020, NEEDED)                                                        \
	X(cuGetErrorString, 6000, NEEDED)                                                          \
	X(cuDeviceGet, 2000, NEEDED)                                                               \
	X(cuDeviceGetAttribute, 2000, NEEDED)                                                      \
	X(cuDeviceGetUuid, 11040, NEEDED)                                                          \
	X(cuDeviceCanAccessPeer, 4000, NEEDED)                                                     \
	X(cuDevicePrimaryCtxRetain, 7000, NEEDED)                                                  \
	X(cuDevicePrimaryCtxRelease, 11000, NEEDED)                                                \
	X(cuCtxGetDevice, 2000, NEEDED)                                                            \
	X(cuCtxPushCurrent, 4000, NEEDED)                                                          \
	X(cuCtxPopCurrent, 4000, NEEDED)                                                           \
	X(cuCtxSynchronize, 2000, NEEDED)                                                          \
	X(cuModuleLoadData, 2000, NEEDED)                                                          \
	X(cuModuleGetFunction, 2000, NEEDED)                                                       \
	X(cuModuleUnload, 2000, NEEDED)                                                            \
	X(cuFuncSetAttribute, 9000, NEEDED)                                                        \
	X(cuFuncGetAttribute, 2020, NEEDED)                                                        \
	X(cuLaunchKernelEx, 11060, OPTIONAL)                                                       \
	X(cuLaunchKernel, 4000, NEEDED)                                                            \
	X(cuStreamCreate, 2000, NEEDED)                                                            \
	X(cuStreamDestroy, 4000, NEEDED)                                                           \
	X(cuStreamSynchronize, 2000, NEEDED)                                                       \
	X(cuStreamQuery, 2000, NEEDED)                                                             \
	X(cuStreamIsCapturing, 10000, NEEDED)                                                      \
	X(cuThreadExchangeStreamCaptureMode, 10010, NEEDED)                                        \
	X(cuMemAlloc, 3020, NEEDED)                                                                \
	X(cuMemFree, 3020, NEEDED)                                                                 \
	X(cuMemAllocHost, 3020, NEEDED)                                                            \
	X(cuMemFreeHost, 2000, NEEDED)                                                             \
	X(cuMemsetD32Async, 3020, NEEDED)                                                          \
	X(cuMemcpyHtoD, 3020, NEEDED)                                                              \
	X(cuMemcpyDtoH, 3020, NEEDED)                                                              \
	X(cuMemcpyDtoHAsync, 3020, NEEDED)                                                         \
	X(cuMemGetAllocationGranularity, 10020, NEEDED)                                            \
	X(cuMemAddressReserve, 10020, NEEDED)                                                      \
	X(cuMemAddressFree, 10020, NEEDED)                                                         \
	X(cuMemCreate, 10020, NEEDED)                                                              \
	X(cuMemRelease, 10020, NEEDED)                                                             \
	X(cuMemMap, 10020, NEEDED)                                                                 \
	X(cuMemUnmap, 10020, NEEDED)                                                               \
	X(cuMemSetAccess, 10020, NEEDED)                                                           \
	X(cuMemExportToShareableHandle, 10020, NEEDED)                                             \
	X(cuMemImportFromShareableHandle, 10020, NEEDED)                                           \
	X(cuMemHostRegister, 6050, NEEDED)                                                         \
	X(cuMemHostUnregister, 4000, NEEDED)                                                       \
	X(cuPointerGetAttribute, 4000, NEEDED)                                                     \
	X(cuMemGetHandleForAddressRange, 11070, OPTIONAL)

/* Values that cuda.h has only from 12.2 and 12.8. A driver that is older refuses them. */
#define ATTRIBUTE_HOST_NUMA_ID ((CUdevice_attribute)134)
#define DMABUF_MAPPED_BY_PCIE 1ULL

struct driver {
#define DRIVER_FIELD(name, version, need) PFN_##name##_v##version name;
	DRIVER_CALLS(DRIVER_FIELD)
};

extern struct driver driver;

/* Loads and starts the driver, once. Returns -ENODEV if there is none, or no GPU. */
int driver_load(void);

/* Returns 0, or reports a failure after "cannot `what`". */
int driver_check(CUresult result, const char *what);

#endif
