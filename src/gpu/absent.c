/* SPDX-License-Identifier: MIT */
/* Takes the place of gpu.c in a build without CUDA. */
#include "proto/device.h"
#include "util/error.h"

int gpu_open(int32_t id, enum build least, struct device **out)
{
	(void)id, (void)least, (void)out;
	return error_set(ENODEV, "no GPU: this ferry was built without CUDA");
}
