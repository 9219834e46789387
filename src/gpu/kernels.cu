/* SPDX-License-Identifier: MIT */
/* The kernels, compiled for GPUs, once for each BUILD. */
#include "kernel/kernel.h"

#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)

#define COOP_SHMEM_BYTES offsetof(struct shmem, own.plan[COOP_PLAN_WORDS])

static_assert(COOPS_PER_SM * COOP_SHMEM_BYTES <= SHMEM_BYTES && sizeof(struct shmem) <= SHMEM_BYTES,
	      "each coop has its own");

/* The shuffle shows the compiler that a warp agrees on all that it reads there. */
DEV_INLINE struct shmem *own_shmem(void)
{
	const uint32_t nth = HAS_LONG_CHAIN ? __shfl_sync(~0U, COOP_IN_BLOCK, 0) : 0;

	return (struct shmem *)(block_shmem + nth * COOP_SHMEM_BYTES);
}

DEV_INLINE struct coop_place own_place(const struct kernel_args &args)
{
	const uint32_t index = HAS_LONG_CHAIN ? blockIdx.x * blockDim.y + threadIdx.y : blockIdx.x;

	return {index, index == 0, index == args.schedule.coops - 1};
}

KERNEL ferry_dispatch_kernel(const __grid_constant__ struct kernel_args args)
{
	if (BUILD != BUILD_CONVERTING)
		dispatch_run(&args, own_shmem(), own_place(args), false);
}

KERNEL ferry_combine_kernel(const __grid_constant__ struct kernel_args args)
{
	combine_run(&args, own_shmem(), own_place(args), false);
}

/* A call that needs a larger build is neither stamped nor lone. */
KERNEL ferry_stamped_dispatch_kernel(const __grid_constant__ struct kernel_args args)
{
	if (BUILD < BUILD_MASKED && may_be_stamped(&args) && args.call.new_route)
		dispatch_run(&args, own_shmem(), own_place(args), true);
}

KERNEL ferry_stamped_combine_kernel(const __grid_constant__ struct kernel_args args)
{
	if (BUILD < BUILD_MASKED && may_be_stamped(&args))
		combine_run(&args, own_shmem(), own_place(args), true);
}

KERNEL ferry_lone_dispatch_kernel(const __grid_constant__ struct kernel_args args)
{
	if (BUILD < BUILD_MASKED)
		lone_run(&args, own_shmem(), own_place(args), false);
}

KERNEL ferry_lone_combine_kernel(const __grid_constant__ struct kernel_args args)
{
	if (BUILD < BUILD_MASKED)
		lone_run(&args, own_shmem(), own_place(args), true);
}

KERNEL ferry_local_kernel(const __grid_constant__ struct kernel_args args)
{
	if (BUILD == BUILD_FULL)
		local_run(&args, own_shmem(), blockIdx.x);
}
