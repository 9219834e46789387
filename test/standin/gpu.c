/* SPDX-License-Identifier: MIT */
/* Stands in for a NIC's reach into GPU memory by the copy engines, which run beside any kernel. */
#include "test/standin/standin.h"

#if HAVE_CUDA
#include <cuda.h>
#include <dlfcn.h>

#define QUOTE(symbol) #symbol
#define DRIVER(name, ...) ((__typeof__(name) *)dlsym(g->driver, QUOTE(name)))(__VA_ARGS__)
#define MUST(name, ...) RULE(!DRIVER(name, __VA_ARGS__), "%s failed", #name)

struct gpu {
	void *driver, *staging;
	CUcontext context;
	CUstream stream;
};

struct gpu *gpu_open(const void *at)
{
	struct gpu *g = zeroed(sizeof(*g));
	unsigned type = 0;

	g->driver = dlopen("libcuda.so.1", RTLD_NOW);
	RULE(g->driver && !DRIVER(cuCtxGetCurrent, &g->context) && g->context,
	     "GPU memory was registered with no current context");
	DRIVER(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)at);
	RULE(type == CU_MEMORYTYPE_DEVICE, "host memory was registered as a GPU's");
	MUST(cuStreamCreate, &g->stream, CU_STREAM_NON_BLOCKING);
	MUST(cuMemHostAlloc, &g->staging, FRAGMENT_BYTES, 0);
	return g;
}

void gpu_close(struct gpu *g)
{
	if (!g)
		return;
	MUST(cuStreamDestroy, g->stream);
	MUST(cuMemFreeHost, g->staging);
	free(g);
}

void gpu_copy(struct gpu *g, void *to, const void *from, size_t bytes, bool inwards)
{
	CUcontext ours;

	MUST(cuCtxPushCurrent, g->context);
	if (inwards)
		MUST(cuMemcpyHtoDAsync, (CUdeviceptr)to, memcpy(g->staging, from, bytes), bytes,
		     g->stream);
	else
		MUST(cuMemcpyDtoHAsync, g->staging, (CUdeviceptr)from, bytes, g->stream);
	MUST(cuStreamSynchronize, g->stream);
	if (!inwards)
		memcpy(to, g->staging, bytes);
	MUST(cuCtxPopCurrent, &ours);
}
#else
#pragma GCC diagnostic ignored "-Wunused-parameter"

struct gpu *gpu_open(const void *at)
{
	breach("GPU memory in a build without CUDA");
}

void gpu_close(struct gpu *g)
{
}

void gpu_copy(struct gpu *g, void *to, const void *from, size_t bytes, bool inwards)
{
	breach("GPU memory in a build without CUDA");
}
#endif
