/* SPDX-License-Identifier: MIT */
/* The posters, compiled for GPUs. A block is one warp, or part of one. */
#include "perf/ring_poster.h"

extern "C" __global__ void ring_kernel(const __grid_constant__ struct transport transport,
				       struct ring_load load)
{
	poster_run(&transport, load, blockIdx.x * blockDim.x + threadIdx.x);
}
