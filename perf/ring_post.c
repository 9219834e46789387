/* SPDX-License-Identifier: MIT */
/* Runs ferry_ring's posters, as a kernel or as threads. */
#include "perf/ring_poster.h"
#include "util/error.h"
#include <pthread.h>

static struct ring_memory memory;

#if HAVE_CUDA
#include "gpu/driver.h"

__asm__(".pushsection .rodata\n.balign 16\nring_image: .incbin \"ring.fatbin\"\n.popsection");
extern const char ring_image[] __attribute__((visibility("hidden")));

static CUfunction kernel;
static CUdeviceptr device_address;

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
	if (!r)
		r = driver.cuDevicePrimaryCtxRetain(&context, device);
	if (!r)
		r = driver.cuCtxPushCurrent(context);
	if (!r)
		r = driver.cuModuleLoadData(&module, ring_image);
	if (!r)
		r = driver.cuModuleGetFunction(&kernel, module, "ring_kernel");
	if (!r)
		r = driver.cuMemAlloc(&device_address, sizeof(memory));
	if (!r)
		r = driver.cuMemHostRegister(window, sizeof(*window), CU_MEMHOSTREGISTER_DEVICEMAP);
	return driver_check(r, "prepare the GPU");
}

static int kernel_run(struct transport transport, struct ring_load load)
{
	CUresult r = driver.cuMemcpyHtoD(device_address, &memory, sizeof(memory));

	memcpy(&transport.comm.device_windows, &device_address, sizeof(device_address));
	if (!r)
		r = driver.cuLaunchKernel(kernel, load.warps, 1, 1, load.lanes, 1, 1, 0, NULL,
					  (void *[]){&transport, &load}, NULL);
	return driver_check(r ? r : driver.cuCtxSynchronize(), "run the posters");
}
#else
int posters_open_gpu(struct ring_window *window)
{
	(void)window;
	return error_set(ENODEV, "no GPU: this build has no CUDA");
}

static int kernel_run(struct transport transport, struct ring_load load)
{
	(void)transport, (void)load;
	return posters_open_gpu(NULL);
}
#endif

struct poster {
	const struct transport *transport;
	struct ring_load load;
	uint32_t id;
	pthread_t thread;
};

static void *thread_run(void *arg)
{
	const struct poster *p = arg;

	poster_run(p->transport, p->load, p->id);
	return NULL;
}

int posters_run(struct transport *transport, struct ring_load load, bool gpu)
{
	struct poster posters[load.warps];
	uint32_t n = 0;
	int err = 0;

	memory = (struct ring_memory){.end = sizeof(memory.array)};
	if (gpu)
		return kernel_run(*transport, load);
	transport->comm.device_windows = (char *)&memory;
	for (; !err && n < load.warps; n += !err) {
		posters[n] = (struct poster){transport, load, .id = n};
		if ((errno = pthread_create(&posters[n].thread, NULL, thread_run, &posters[n])))
			err = error_system("start a poster");
	}
	while (n--)
		pthread_join(posters[n].thread, NULL);
	return err;
}
