/* SPDX-License-Identifier: MIT */
/* The kernels, compiled for GPUs, once for each BUILD. */
#include "kernel/arch/cuda_move.cuh"
#include "kernel/arch/cuda_sum.cuh"

#include "kernel/combine/combine.h"
#include "kernel/dispatch/dispatch.h"
#include "kernel/dispatch/tally.h"

#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)

extern __shared__ struct shmem shmems[];
static_assert(COOPS_PER_SM * sizeof(struct shmem) <= SHMEM_BYTES, "each crew has a desk");

DEV_INLINE void launch_begin(const struct kernel_args *k)
{
	if (!blockIdx.x && !threadIdx.y)
		counters_begin(k);
	/* Reading host memory takes a microsecond, in which others draw the first tickets. */
	if (blockIdx.x == gridDim.x - 1 && threadIdx.y == blockDim.y - 1)
		host_heed(k);
}

KERNEL ferry_dispatch_kernel(const __grid_constant__ struct kernel_args call)
{
	launch_begin(&call);
	dispatch_run(&call, &shmems[threadIdx.y]);
}

KERNEL ferry_combine_kernel(const __grid_constant__ struct kernel_args call)
{
	launch_begin(&call);
	combine_run(&call, &shmems[threadIdx.y]);
}

KERNEL ferry_local_kernel(const __grid_constant__ struct kernel_args call)
{
	if (BUILD != BUILD_FULL)
		return;
	if (call.halves & HALF_SPOIL)
		failure_deliver(&call);
	else if (call.shape[SHAPE_KIND] == CALL_TALLY)
		tally_run(&call, shmems, blockIdx.x);
	else
		masks_run(&call);
}
