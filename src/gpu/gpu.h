/* SPDX-License-Identifier: MIT */
/* A GPU rank, as the files that make up its operations share it. */
#ifndef FERRY_GPU_GPU_H
#define FERRY_GPU_GPU_H

#include "gpu/driver.h"
#include "proto/device.h"

#define HANDLE_TYPE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

/* One build. */
struct kernels {
	CUmodule module;
	CUfunction functions[KERNELS];
	bool overlap; /* each may start while the launch before it ends */
};

struct gpu {
	struct device device;
	CUdevice handle;
	CUcontext context;	       /* the primary one, which CUDA's runtime uses too */
	struct kernels builds[BUILDS]; /* only those that the group can use are loaded */
	CUmodule common;
	CUfunction echo, put;
	CUmemAllocationProp memory;
	CUdeviceptr windows;
	CUmemGenericAllocationHandle
		own; /* until it is mapped: an import may not be exported again */
	int own_fd;
	uint64_t window_bytes;
	uint32_t window_count;
	CUdeviceptr counters;
	void *counters_copy;
	CUstream fetches;
};

/* Any thread may call, so each operation makes the context current, and restores the caller's. */
static inline struct gpu *context_enter(struct device *d)
{
	driver.cuCtxPushCurrent(((struct gpu *)d)->context);
	return (struct gpu *)d;
}

static inline int context_leave(CUresult result, const char *what)
{
	CUcontext ours;

	driver.cuCtxPopCurrent(&ours);
	return driver_check(result, what);
}

static inline char *pointer_of(CUdeviceptr address)
{
	return (char *)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* 0 for an attribute that the driver does not know. */
static inline int attribute_of(const struct gpu *g, CUdevice_attribute attribute)
{
	int value = 0;

	return driver.cuDeviceGetAttribute(&value, attribute, g->handle) ? 0 : value;
}

/* launch.c */
int kernels_load(struct gpu *g, enum build least);
int gpu_launch(struct device *d, const struct kernel_args *args, void *stream);
int gpu_put(struct device *d, const struct put_args *args, uint32_t blocks, void *stream);
int gpu_echo(struct device *d, uint32_t count, uint32_t own);
int gpu_may_wait(struct device *d, void *stream);
int gpu_wait(struct device *d, void *stream, const uint64_t *word);

/* arrays.c */
extern const struct array_ops gpu_arrays;

/* counters.c */
int gpu_counters_create(struct device *d, struct counters **own, struct counters **copy);
int gpu_counters_fetch(struct device *d);

#endif
