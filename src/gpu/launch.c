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

/* kernels.cu and common.cu, as nvcc compiled them. */
#define IMAGE(build)                                                                               \
	__asm__(".pushsection .rodata\n.balign 16\nkernels_" #build ": .incbin \"kernels-" #build  \
		".fatbin\"\n.popsection");                                                         \
	extern const char kernels_##build[] __attribute__((visibility("hidden")))
IMAGE(plain);
IMAGE(profiled);
IMAGE(masked);
IMAGE(long);
IMAGE(full);
IMAGE(converting);
IMAGE(common);

static CUresult kernel_find(CUfunction *kernel, CUmodule module, const char *name)
{
	CUresult r = driver.cuModuleGetFunction(kernel, module, name);

	if (r)
		return r;
	return driver.cuFuncSetAttribute(*kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
					 SHMEM_BYTES + TABLE_COPY_BYTES);
}

/* Only code for sm_90 and later waits for the launch before it. Graphs take that from CUDA 12.3. */
static bool launches_overlap(CUfunction kernel)
{
	int version = 0, arch = 0;

	driver.cuDriverGetVersion(&version);
	driver.cuFuncGetAttribute(&arch, CU_FUNC_ATTRIBUTE_PTX_VERSION, kernel);
	return driver.cuLaunchKernelEx && version >= 12030 && arch >= 90;
}

static CUresult build_load(struct kernels *k, enum build build)
{
	static const char *const names[KERNELS] = {
		[KERNEL_DISPATCH] = "ferry_dispatch_kernel",
		[KERNEL_COMBINE] = "ferry_combine_kernel",
		[KERNEL_STAMPED_DISPATCH] = "ferry_stamped_dispatch_kernel",
		[KERNEL_STAMPED_COMBINE] = "ferry_stamped_combine_kernel",
		[KERNEL_LONE_DISPATCH] = "ferry_lone_dispatch_kernel",
		[KERNEL_LONE_COMBINE] = "ferry_lone_combine_kernel",
		[KERNEL_LOCAL] = "ferry_local_kernel",
	};
	const char *const images[BUILDS] = {kernels_plain, kernels_profiled, kernels_masked,
					    kernels_long,  kernels_full,     kernels_converting};
	CUresult r = driver.cuModuleLoadData(&k->module, images[build]);

	for (enum kernel kernel = 0; !r && kernel < KERNELS; kernel++)
		r = kernel_find(&k->functions[kernel], k->module, names[kernel]);
	if (!r)
		k->overlap = launches_overlap(k->functions[KERNEL_DISPATCH]);
	return r;
}

/* Machine code needs a driver of the toolkit's major release, and PTX one as new as the toolkit. */
static int load_explain(const struct gpu *g, CUresult result, int err)
{
	const int arch = 10 * attribute_of(g, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
			 attribute_of(g, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
	const int built_major = CUDA_VERSION / 1000, built_minor = CUDA_VERSION % 1000 / 10;
	int version = CUDA_VERSION, major, minor;

	if (result == CUDA_ERROR_OUT_OF_MEMORY)
		return err;
	driver.cuDriverGetVersion(&version);
	major = version / 1000;
	minor = version % 1000 / 10;
	if (major < built_major)
		return error_set(
			ENOSYS,
			"the CUDA driver is too old: it is for CUDA %d.%d, and ferry was built "
			"with %d.%d. Update it, or build with a CUDA %d toolkit (--with-cuda=DIR); %s",
			major, minor, built_major, built_minor, major, ferry_last_error());
	if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
		return error_set(
			ENOSYS,
			"the CUDA driver is too old: it is for CUDA %d.%d, and cannot compile "
			"ferry's PTX from %d.%d. Update it, or build with --with-cuda-arch=%d; %s",
			major, minor, built_major, built_minor, arch, ferry_last_error());
	return error_set(-err,
			 "%s. This GPU is sm_%d: configure's --with-cuda-arch must list it, "
			 "and ferry needs sm_80 or later",
			 ferry_last_error(), arch);
}

/* Loading a kernel at its first launch could wait for kernels that wait for that launch. */
int kernels_load(struct gpu *g, enum build least)
{
	CUresult r;
	int err;

	context_enter(&g->device);
	r = build_load(&g->builds[BUILD_FULL], BUILD_FULL);
	if (!r)
		r = build_load(&g->builds[BUILD_CONVERTING], BUILD_CONVERTING);
	if (!r && least < BUILD_MASKED)
		r = build_load(&g->builds[BUILD_LONG], BUILD_LONG);
	if (!r && least != BUILD_FULL)
		r = build_load(&g->builds[least], least);
	if (!r)
		r = driver.cuModuleLoadData(&g->common, kernels_common);
	if (!r)
		r = driver.cuModuleGetFunction(&g->echo, g->common, "ferry_echo_kernel");
	if (!r)
		r = driver.cuModuleGetFunction(&g->put, g->common, "ferry_put_kernel");
	err = context_leave(r, "load the kernels");
	if (err)
		return load_explain(g, r, err);
	return 0;
}

static CUresult kernel_launch(const struct gpu *g, const struct kernel_args *args, void *stream)
{
	const enum kernel kernel = kernel_of(args);
	const enum build chosen = build_of(args);
	const struct kernels *build = &g->builds[chosen];
	const uint32_t shmem_bytes = SHMEM_BYTES + (chosen == BUILD_MASKED ? TABLE_COPY_BYTES : 0);
	const uint32_t blocks = args->schedule.sms, block_coops = args->schedule.coops / blocks;
	CUlaunchAttribute overlap = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
				     .value.programmaticStreamSerializationAllowed = 1};
	const CUlaunchConfig config = {blocks,	    1, 1,	    BLOCK_THREADS / block_coops,
				       block_coops, 1, shmem_bytes, stream,
				       &overlap,    1};
	void *parameters[] = {(void *)args};

	if (build->overlap && kernel != KERNEL_LOCAL)
		return driver.cuLaunchKernelEx(&config, build->functions[kernel], parameters, NULL);
	return driver.cuLaunchKernel(build->functions[kernel], blocks, 1, 1, config.blockDimX,
				     block_coops, 1, shmem_bytes, stream, parameters, NULL);
}

int gpu_launch(struct device *d, const struct kernel_args *args, void *stream)
{
	struct gpu *g = context_enter(d);
	CUresult r = CUDA_SUCCESS;

	if (kind_of(args) == CALL_TALLY)
		r = driver.cuMemsetD32Async((CUdeviceptr)args->tally.counts, 0, tally_bins(args),
					    stream);
	if (!r)
		r = kernel_launch(g, args, stream);
	return context_leave(r, "launch a kernel");
}

int gpu_put(struct device *d, const struct put_args *args, uint32_t blocks, void *stream)
{
	const struct gpu *g = context_enter(d);
	const uint32_t threads = args->is_local && args->bytes ? BLOCK_THREADS : 1;
	void *parameters[] = {(void *)args};

	return context_leave(driver.cuLaunchKernel(g->put, blocks, 1, 1, threads, 1, 1, 0, stream,
						   parameters, NULL),
			     "launch a kernel");
}

int gpu_echo(struct device *d, uint32_t count, uint32_t own)
{
	struct gpu *g = context_enter(d);
	void *parameters[] = {&g->windows, &g->window_bytes, &count, &own};
	CUresult r = driver.cuLaunchKernel(g->echo, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL);

	if (!r)
		r = driver.cuStreamSynchronize(NULL);
	return context_leave(r, "pass a word to the GPUs of this node (FERRY_P2P_DISABLE=1 does "
				"without their peer access)");
}

/* The word is set several microseconds before the driver says that the stream is done. */
static CUresult word_await(void *stream, const uint64_t *word)
{
	CUresult r = CUDA_ERROR_NOT_READY;

	/* Pairs with the release in plan_publish(): the counts are complete. */
	for (uint32_t polls = 1; !__atomic_load_n(word, __ATOMIC_ACQUIRE); polls++) {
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

int gpu_wait(struct device *d, void *stream, const uint64_t *word)
{
	context_enter(d);
	return context_leave(word_await(stream, word), "wait for the stream");
}

int gpu_may_wait(struct device *d, void *stream)
{
	CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
	int err;

	context_enter(d);
	err = context_leave(driver.cuStreamIsCapturing(stream, &capture), "wait for the stream");
	if (!err && capture != CU_STREAM_CAPTURE_STATUS_NONE)
		err = error_set(EINVAL,
				"the host cannot wait inside a stream capture: ask for no counts, "
				"size the outputs for the worst case, and clear masks outside it");
	return err;
}
