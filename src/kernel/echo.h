/* SPDX-License-Identifier: MIT */
/* The kernel's part in create's proof that ranks reach each other: see setup/echo.h. */
#ifndef FERRY_KERNEL_ECHO_H
#define FERRY_KERNEL_ECHO_H

#include "kernel/arch.h"

/* One thread: in window i, copies word i to word `own`, by the accesses that signals use. */
DEV_INLINE void echo_run(char *windows, uint64_t window_bytes, uint32_t count, uint32_t own)
{
	thread_for (i, 0, count) {
		uint64_t *words = (uint64_t *)(windows + i * window_bytes);

		if (i != own)
			store_release_sys(&words[own], load_acquire_sys(&words[i]));
	}
}

#endif
