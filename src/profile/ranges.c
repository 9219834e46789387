/* SPDX-License-Identifier: MIT */
/* NVTX is only a header, and does nothing unless a tool has asked for it. */
#include "profile/profile.h"

#if HAVE_CUDA
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) (void)(name)
#define nvtxRangePop()
#endif

#define NAMES(call)                                                                                \
	{                                                                                          \
		"ferry_" call " (send)", "ferry_complete (" call ")", "ferry_" call                \
	}

void range_begin(const struct kernel_args *args)
{
	static const char *const names[FERRY_OPERATIONS][3] = {NAMES("barrier"), NAMES("route"),
							       NAMES("dispatch"), NAMES("combine")};

	nvtxRangePushA(names[operation_of(args)][(args->call.halves & HALF_BOTH) - 1]);
}

void range_end(void)
{
	nvtxRangePop();
}
