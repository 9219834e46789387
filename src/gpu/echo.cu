/* SPDX-License-Identifier: MIT */
/* The kernel that create runs. It is the same for every BUILD, so it is compiled apart. */
#include "kernel/echo.h"

extern "C" __global__ void ferry_echo_kernel(char *windows, uint64_t window_bytes, uint32_t count,
					     uint32_t own)
{
	echo_run(windows, window_bytes, count, own);
}
