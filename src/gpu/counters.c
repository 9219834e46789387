/* SPDX-License-Identifier: MIT */
/* A GPU's counters, and the host's copy of them. */
#include "gpu/gpu.h"
#include "util/clock.h"
#include <errno.h>
#include <string.h>

enum {
	FETCH_MS = 2000
};

int gpu_counters_create(struct device *d, struct counters **own, struct counters **copy)
{
	struct gpu *g = context_enter(d);
	CUresult r = driver.cuMemAlloc(&g->counters, sizeof(**own));

	if (!r)
		r = driver.cuMemAllocHost(&g->counters_copy, sizeof(**own));
	if (!r)
		r = driver.cuStreamCreate(&g->fetches, CU_STREAM_NON_BLOCKING);
	*own = (struct counters *)pointer_of(g->counters);
	*copy = g->counters_copy;
	if (context_leave(r, "allocate a profile"))
		return -ENOMEM;
	return d->ops->upload(d, *own, memset(g->counters_copy, 0, sizeof(**own)), sizeof(**own));
}

/* In CUDA's default mode, these calls would spoil any capture that another thread has begun. */
int gpu_counters_fetch(struct device *d)
{
	struct gpu *g = context_enter(d);
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	uint64_t deadline_ns = clock_ns() + FETCH_MS * NS_PER_MS;
	CUresult r = driver.cuThreadExchangeStreamCaptureMode(&mode);

	if (!r)
		r = driver.cuMemcpyDtoHAsync(g->counters_copy, g->counters, sizeof(struct counters),
					     g->fetches);
	if (!r)
		r = CUDA_ERROR_NOT_READY;
	while (r == CUDA_ERROR_NOT_READY && clock_ns() < deadline_ns) {
		clock_idle(IDLE_YIELDS + 100);
		r = driver.cuStreamQuery(g->fetches);
	}
	driver.cuThreadExchangeStreamCaptureMode(&mode);
	return context_leave(r, "read the profile");
}
