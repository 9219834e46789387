/* SPDX-License-Identifier: MIT */
/* Runs ferry_ring's posters, as a kernel or as threads. */
#include "kernel/arch/cpu_rows.h"

#include "perf/ring_poster.h"
#include "util/error.h"
#include <pthread.h>

static struct control control;

#if HAVE_CUDA
#include "gpu/driver.h"

__asm__(".pushsection .rodata\n.balign 16\nring_image: .incbin \"ring.fatbin\"\n.popsection");
extern const char ring_image[] __attribute__((visibility("hidden")));

static CUfunction kernel;
static CUdeviceptr near, far;

int posters_open_gpu(struct ring_window *window)
{
	int err = driver_load();
	CUcontext context;
	CUmodule module;
	CUdevice device;
	CUresult r;

	if (err)
		return err;
	r = driver.cuDeviceGet(&device, 0);
	r = r ? r : driver.cuDevicePrimaryCtxRetain(&context, device);
	r = r ? r : driver.cuCtxPushCurrent(context);
	r = r ? r : driver.cuModuleLoadData(&module, ring_image);
	r = r ? r : driver.cuModuleGetFunction(&kernel, module, "ring_kernel");
	r = r ? r : driver.cuMemAlloc(&near, sizeof(control));
	r = r ? r : driver.cuMemHostRegister(window, sizeof(*window), CU_MEMHOSTREGISTER_DEVICEMAP);
	r = r ? r : driver.cuMemHostGetDevicePointer(&far, window, 0);
	return driver_check(r, "prepare the GPU");
}

static int kernel_run(struct kernel_args call, struct ring_load load)
{
	CUresult r = driver.cuMemcpyHtoD(near, &control, sizeof(control));

	memcpy(&call.view.near, &near, sizeof(near));
	memcpy(&call.view.far, &far, sizeof(far));
	r = r ? r
	      : driver.cuLaunchKernel(kernel, load.warps, 1, 1, load.lanes, 1, 1, 0, NULL,
				      (void *[]){&call, &load}, NULL);
	return driver_check(r ? r : driver.cuCtxSynchronize(), "run the posters");
}
#else
int posters_open_gpu(struct ring_window *window)
{
	(void)window;
	return error_set(ENODEV, "no GPU: this build has no CUDA");
}

static int kernel_run(struct kernel_args call, struct ring_load load)
{
	(void)call, (void)load;
	return posters_open_gpu(NULL);
}
#endif

struct poster {
	const struct kernel_args *call;
	struct ring_load load;
	uint32_t id;
	pthread_t thread;
};

static void *thread_run(void *arg)
{
	const struct poster *p = arg;

	poster_run(p->call, p->load, p->id);
	return NULL;
}

int posters_run(struct kernel_args *call, struct ring_load load, bool gpu)
{
	struct poster posters[load.warps];
	uint32_t n = 0;
	int err = 0;

	memset(&control, 0, sizeof(control));
	if (gpu)
		return kernel_run(*call, load);
	call->view.near = (char *)&control;
	for (; !err && n < load.warps; n += !err) {
		posters[n] = (struct poster){call, load, .id = n};
		if ((errno = pthread_create(&posters[n].thread, NULL, thread_run, &posters[n])))
			err = error_system("start a poster");
	}
	while (n--)
		pthread_join(posters[n].thread, NULL);
	return err;
}
