/* SPDX-License-Identifier: MIT */
/* The steps, compiled for GPUs, once for each BUILD. */
#include "kernel/arch/cuda_move.cuh"
#include "kernel/arch/cuda_sum.cuh"

#include "kernel/combine/combine.h"
#include "kernel/dispatch/dispatch.h"
#include "kernel/dispatch/tally.h"

#define KERNEL extern "C" __global__ void __launch_bounds__(MAX_LANES, 1)

extern __shared__ struct desk desks[];
static_assert(CREWS_PER_SM * sizeof(struct desk) <= DESKS_BYTES, "each crew has a desk");

STEP void launch_begin(const struct call *k)
{
	if (!blockIdx.x && !threadIdx.y)
		ledger_begin(k);
	/* Reading host memory takes a microsecond, in which others draw the first tickets. */
	if (blockIdx.x == gridDim.x - 1 && threadIdx.y == blockDim.y - 1)
		host_heed(k);
}

KERNEL ferry_dispatch_kernel(const __grid_constant__ struct call call)
{
	launch_begin(&call);
	dispatch_run(&call, &desks[threadIdx.y]);
}

KERNEL ferry_combine_kernel(const __grid_constant__ struct call call)
{
	launch_begin(&call);
	combine_run(&call, &desks[threadIdx.y]);
}

KERNEL ferry_local_kernel(const __grid_constant__ struct call call)
{
	if (BUILD != BUILD_FULL)
		return;
	if (call.halves & HALF_SPOIL)
		failure_deliver(&call);
	else if (call.shape[SHAPE_KIND] == CALL_TALLY)
		tally_run(&call, desks, blockIdx.x);
	else
		masks_run(&call);
}
