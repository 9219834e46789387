/* SPDX-License-Identifier: MIT */
/* The kernels that are the same for every BUILD, and so are compiled apart. */
#include "kernel/echo.h"
#include "kernel/puts.h"

extern "C" __global__ void ferry_echo_kernel(char *windows, uint64_t window_bytes, uint32_t count,
					     uint32_t own)
{
	echo_run(windows, window_bytes, count, own);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
	ferry_put_kernel(const __grid_constant__ struct put_args args)
{
	put_run(&args, blockIdx.x, gridDim.x);
}
