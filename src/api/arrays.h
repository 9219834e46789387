/* SPDX-License-Identifier: MIT */
/* What the other calls need to know of registered arrays. */
#ifndef FERRY_API_ARRAYS_H
#define FERRY_API_ARRAYS_H

#include "setup/comm.h"

/* Local rank 0's, or NULL. Pairs with the release in array_keep(): the heap is reserved. */
static inline char *arrays_base(const struct comm *comm)
{
	return __atomic_load_n(&comm->dev.arrays, __ATOMIC_ACQUIRE);
}

/* Whether the whole range lies within one live array of this rank. It needs no lock. */
static inline bool arrays_hold(const struct comm *comm, const void *at, uint64_t bytes)
{
	return arrays_base(comm) && heap_holds(&comm->heap, at, bytes);
}

/* The same for n rows of `bytes`, `step` apart. */
static inline bool arrays_hold_rows(const struct comm *comm, const void *at, uint64_t step,
				    uint32_t n, uint64_t bytes)
{
	return n && step <= comm->dev.arrays_step / n &&
	       arrays_hold(comm, at, (n - 1) * step + bytes);
}

#endif
