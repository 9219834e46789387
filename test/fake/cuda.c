/* SPDX-License-Identifier: MIT */
/* The driver, the runtime and NVML in one. Nothing here has a header, so that none need exist. */
#include "test/fake/cuda.h"
#include "test/fake/common.h"
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum {
	INVALID_VALUE = 1,
	NOT_SUPPORTED = 801,
	MEMORY_TYPE = 2, /* a pointer's attribute */
	BUFFER_ID = 7,
	DEVICE_MEMORY = 2,
	MOST_RANGES = 256,
};

static struct range {
	char *_Atomic at;
	_Atomic size_t bytes;
} ranges[MOST_RANGES];
static _Atomic unsigned ranges_made;
static const char *_Atomic proxy_call;

void fake_cuda_pretend(void *at, size_t bytes)
{
	const unsigned i = ranges_made++;

	RULE(i < MOST_RANGES, "too many allocations on the GPU");
	ranges[i].at = at;
	ranges[i].bytes = bytes;
}

const char *fake_cuda_proxy_call(void)
{
	return proxy_call;
}

static struct range *range_of(const char *at)
{
	for (unsigned i = 0; i < ranges_made; i++)
		if ((uintptr_t)at - (uintptr_t)ranges[i].at < ranges[i].bytes)
			return &ranges[i];
	return NULL;
}

/* Every call passes its result through this. */
static int noted(const char *call, int result)
{
	char thread[16] = "";

	prctl(PR_GET_NAME, thread);
	if (strstr(thread, "ferry-proxy"))
		proxy_call = call;
	return result;
}

#define RESULT(result) noted(__func__, result)

int cuPointerGetAttribute(void *value, int attribute, const char *at)
{
	const struct range *range = range_of(at);

	if (attribute == BUFFER_ID)
		*(uint64_t *)value = (uintptr_t)range;
	else
		*(int *)value = range && attribute == MEMORY_TYPE ? DEVICE_MEMORY : 0;
	return RESULT(range ? 0 : INVALID_VALUE);
}

int cuPointerGetAttributes(unsigned n, const int *attributes, void **values, const char *at)
{
	for (unsigned i = 0; i < n; i++)
		cuPointerGetAttribute(values[i], attributes[i], at);
	return RESULT(0);
}

/* As for memory from cuMemCreate(), which a window is. */
int cuPointerSetAttribute(void)
{
	return RESULT(NOT_SUPPORTED);
}

int cuMemGetAddressRange_v2(char **base, size_t *bytes, const char *at)
{
	const struct range *range = range_of(at);

	if (!range)
		return RESULT(INVALID_VALUE);
	*base = range->at;
	*bytes = range->bytes;
	return RESULT(0);
}

__typeof__(cuMemGetAddressRange_v2) cuMemGetAddressRange
	__attribute__((alias("cuMemGetAddressRange_v2")));

int cuMemGetHandleForAddressRange(int *dmabuf)
{
	*dmabuf = open("/dev/null", O_RDONLY | O_CLOEXEC);
	return RESULT(0);
}

int cudaMalloc(void **out, size_t bytes)
{
	*out = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	fake_cuda_pretend(*out, bytes);
	return RESULT(0);
}

int cudaMemcpy(void *to, const void *from, size_t bytes)
{
	memcpy(to, from, bytes);
	return RESULT(0);
}

#define GIVES(name, type, given)                                                                   \
	int name(type(*value))                                                                     \
	{                                                                                          \
		*value = (given);                                                                  \
		return RESULT(0);                                                                  \
	}

GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 1)
GIVES(cudaGetDevice, int, 0)
GIVES(cudaGetDeviceCount, int, 1)
GIVES(nvmlDeviceGetCount_v2, unsigned, 1)

int cuGetErrorName(int error, const char **text)
{
	*text = error == NOT_SUPPORTED ? "not supported" : "invalid value";
	return RESULT(0);
}

const char *cudaGetErrorName(int error)
{
	const char *text;

	cuGetErrorName(error, &text);
	return text;
}

__typeof__(cuGetErrorName) cuGetErrorString __attribute__((alias("cuGetErrorName")));
__typeof__(cudaGetErrorName) cudaGetErrorString __attribute__((alias("cudaGetErrorName")));

#define SUCCEEDS(name)                                                                             \
	int name(void)                                                                             \
	{                                                                                          \
		return RESULT(0);                                                                  \
	}

SUCCEEDS(cuDeviceCanAccessPeer)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventDestroy)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuMemcpyDtoDAsync)
SUCCEEDS(cuMemcpyDtoDAsync_v2)
SUCCEEDS(cuStreamCreate)
SUCCEEDS(cuStreamDestroy)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaFree)
SUCCEEDS(cudaFreeHost)
SUCCEEDS(cudaHostAlloc)
SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)
SUCCEEDS(cudaIpcCloseMemHandle)
SUCCEEDS(cudaIpcGetMemHandle)
SUCCEEDS(cudaIpcOpenMemHandle)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)
