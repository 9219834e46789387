/* SPDX-License-Identifier: MIT */
/* The kernels, compiled for GPUs, once for each BUILD. */
#include "kernel/kernel.h"

#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)

extern __shared__ struct shmem shmems[];
static_assert(COOPS_PER_SM * sizeof(struct shmem) <= SHMEM_BYTES, "each coop has its own");

DEV_INLINE struct coop_place own_place(void)
{
	return {blockIdx.x == 0 && threadIdx.y == 0,
		blockIdx.x == gridDim.x - 1 && threadIdx.y == blockDim.y - 1};
}

KERNEL ferry_dispatch_kernel(const __grid_constant__ struct kernel_args args)
{
	dispatch_run(&args, &shmems[threadIdx.y], own_place());
}

KERNEL ferry_combine_kernel(const __grid_constant__ struct kernel_args args)
{
	combine_run(&args, &shmems[threadIdx.y], own_place());
}

KERNEL ferry_local_kernel(const __grid_constant__ struct kernel_args args)
{
	if (BUILD == BUILD_FULL)
		local_run(&args, shmems, blockIdx.x);
}
