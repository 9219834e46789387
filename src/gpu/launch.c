/* SPDX-License-Identifier: MIT */
/* Loads a GPU's kernels, launches them, and waits for them. */
#include "gpu/gpu.h"
#include "proto/block.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/interrupt.h"

enum {
	POLLS_PER_QUERY = 16384
};

/* kernels.cu, as nvcc compiled it. */
#define IMAGE(build)                                                                               \
	__asm__(".pushsection .rodata\n.balign 16\nkernels_" #build ": .incbin \"kernels-" #build  \
		".fatbin\"\n.popsection");                                                         \
	extern const char kernels_##build[] __attribute__((visibility("hidden")))
IMAGE(plain);
IMAGE(profiled);
IMAGE(full);

static CUresult kernel_find(CUfunction *kernel, CUmodule module, const char *name)
{
	CUresult r = driver.cuModuleGetFunction(kernel, module, name);

	return r ? r
		 : driver.cuFuncSetAttribute(
			   *kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, SHMEM_BYTES);
}

static CUresult build_load(struct kernels *k, enum build build)
{
	const char *const images[BUILDS] = {kernels_plain, kernels_profiled, kernels_full};
	CUresult r = driver.cuModuleLoadData(&k->module, images[build]);

	if (!r)
		r = kernel_find(&k->dispatch, k->module, "ferry_dispatch_kernel");
	if (!r)
		r = kernel_find(&k->combine, k->module, "ferry_combine_kernel");
	if (!r && build == BUILD_FULL)
		r = kernel_find(&k->local, k->module, "ferry_local_kernel");
	return r;
}

/* Loading a kernel at its first launch could wait for kernels that wait for that launch. */
int kernels_load(struct gpu *g, enum build least)
{
	CUresult r;

	enter(&g->device);
	r = build_load(&g->full, BUILD_FULL);
	if (!r && least != BUILD_FULL)
		r = build_load(&g->least, least);
	return leave(r, "load the kernels (configure's --with-cuda-arch lists the GPUs they suit)");
}

static CUfunction kernel_of(const struct gpu *g, const struct kernel_args *k)
{
	bool full = !g->least.module || call_needs_full(k);
	const struct kernels *build = full ? &g->full : &g->least;

	if (k->shape[SHAPE_KIND] >= CALL_TALLY || k->halves & HALF_SPOIL)
		return g->full.local;
	return k->shape[SHAPE_KIND] == CALL_COMBINE ? build->combine : build->dispatch;
}

int gpu_launch(struct device *d, const struct kernel_args *call, void *stream)
{
	struct gpu *g = enter(d);
	CUfunction kernel = kernel_of(g, call);
	uint32_t coops = call->coops / call->sms;
	void *args[] = {(void *)call};
	CUresult r = CUDA_SUCCESS;

	if (call->shape[SHAPE_KIND] == CALL_TALLY)
		r = driver.cuMemsetD32Async((CUdeviceptr)call->tallies, 0, tally_bins(call),
					    stream);
	if (!r)
		r = driver.cuLaunchKernel(kernel, call->sms, 1, 1, BLOCK_THREADS / coops, coops, 1,
					  SHMEM_BYTES, stream, args, NULL);
	return leave(r, "launch a kernel");
}

/* The flag comes several microseconds before the driver says that the stream is done. */
static CUresult flag_await(void *stream, const uint64_t *flag)
{
	CUresult r = CUDA_ERROR_NOT_READY;

	/* Pairs with the release in plan(): the counts are complete. */
	for (uint32_t polls = 1; !__atomic_load_n(flag, __ATOMIC_ACQUIRE); polls++) {
		clock_pause();
		if (polls % POLLS_PER_QUERY)
			continue;
		r = driver.cuStreamQuery(stream);
		if (r != CUDA_ERROR_NOT_READY)
			return r;
		interrupt_poll();
	}
	return CUDA_SUCCESS;
}

int gpu_wait(struct device *d, void *stream, const uint64_t *flag)
{
	CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
	int err;

	enter(d);
	err = leave(flag ? flag_await(stream, flag) : driver.cuStreamIsCapturing(stream, &capture),
		    "wait for the stream");
	if (!err && capture != CU_STREAM_CAPTURE_STATUS_NONE)
		err = error_set(EINVAL,
				"the host cannot wait inside a stream capture: ask for no counts, "
				"size the outputs for the worst case, and clear masks outside it");
	return err;
}
