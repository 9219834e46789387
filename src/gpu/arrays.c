/* SPDX-License-Identifier: MIT */
/* The memory of a GPU's registered arrays. Nothing here touches a stream. */
#include "gpu/gpu.h"
#include "util/error.h"
#include <unistd.h>

/* In CUDA's default mode, a call that allocates may spoil a capture, of this thread or another. */
static CUstreamCaptureMode relaxed_enter(struct device *d)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

	context_enter(d);
	driver.cuThreadExchangeStreamCaptureMode(&mode);
	return mode;
}

static int relaxed_leave(CUstreamCaptureMode callers, CUresult result, const char *what)
{
	driver.cuThreadExchangeStreamCaptureMode(&callers);
	return context_leave(result, what);
}

static int gpu_reserve(struct device *d, uint64_t bytes, char **base)
{
	const CUstreamCaptureMode mode = relaxed_enter(d);
	CUdeviceptr address = 0;
	CUresult r = driver.cuMemAddressReserve(&address, bytes, 0, 0, 0);

	if (!r)
		*base = pointer_of(address);
	return relaxed_leave(mode, r, "reserve addresses for the node's arrays");
}

static void gpu_unreserve(struct device *d, char *base, uint64_t bytes)
{
	const CUstreamCaptureMode mode = relaxed_enter(d);

	driver.cuMemAddressFree((CUdeviceptr)base, bytes);
	relaxed_leave(mode, CUDA_SUCCESS, NULL);
}

/* A mapping holds a reference of its own, so the handle can be released afterwards. */
static CUresult memory_map(const struct gpu *g, char *at, uint64_t bytes,
			   CUmemGenericAllocationHandle memory)
{
	const CUmemAccessDesc access = {g->memory.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
	CUresult r = driver.cuMemMap((CUdeviceptr)at, bytes, 0, memory, 0);

	if (r)
		return r;
	r = driver.cuMemSetAccess((CUdeviceptr)at, bytes, &access, 1);
	if (r)
		driver.cuMemUnmap((CUdeviceptr)at, bytes);
	return r;
}

static CUresult memory_share(const struct gpu *g, char *at, uint64_t bytes,
			     CUmemGenericAllocationHandle memory, int *fd)
{
	int file = -1;
	CUresult r = driver.cuMemExportToShareableHandle(&file, memory, HANDLE_TYPE, 0);

	if (r)
		return r;
	r = memory_map(g, at, bytes, memory);
	if (r)
		close(file);
	else
		*fd = file;
	return r;
}

static int gpu_array_make(struct device *d, char *at, uint64_t bytes, int *fd)
{
	const struct gpu *g = (struct gpu *)d;
	const CUstreamCaptureMode mode = relaxed_enter(d);
	CUmemGenericAllocationHandle memory;
	CUresult r = driver.cuMemCreate(&memory, bytes, &g->memory, 0);

	if (!r) {
		r = memory_share(g, at, bytes, memory, fd);
		driver.cuMemRelease(memory);
	}
	return relaxed_leave(mode, r, "allocate an array in GPU memory");
}

static int gpu_array_map(struct device *d, char *at, uint64_t bytes, int fd)
{
	const CUstreamCaptureMode mode = relaxed_enter(d);
	CUmemGenericAllocationHandle memory;
	CUresult r = driver.cuMemImportFromShareableHandle(&memory, pointer_of((CUdeviceptr)fd),
							   HANDLE_TYPE);

	if (!r) {
		r = memory_map((struct gpu *)d, at, bytes, memory);
		driver.cuMemRelease(memory);
	}
	return relaxed_leave(mode, r, "map the array of another rank of this node");
}

static void gpu_array_unmap(struct device *d, char *at, uint64_t bytes)
{
	const CUstreamCaptureMode mode = relaxed_enter(d);

	driver.cuMemUnmap((CUdeviceptr)at, bytes);
	relaxed_leave(mode, CUDA_SUCCESS, NULL);
}

/* These work inside a stream capture. */
const struct array_ops gpu_arrays = {
	.reserve = gpu_reserve,
	.unreserve = gpu_unreserve,
	.make = gpu_array_make,
	.map = gpu_array_map,
	.unmap = gpu_array_unmap,
};
