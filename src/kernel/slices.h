/* SPDX-License-Identifier: MIT */
/* Cuts a rank's tokens into slices without regard to its chunks. */
#ifndef FERRY_KERNEL_SLICES_H
#define FERRY_KERNEL_SLICES_H

#include "kernel/chunk.h"

/* So many tokens from `token`, as a slice that is its own chunk. */
DEV_INLINE struct slice slice_at(uint32_t token, uint32_t n)
{
	const struct slice s = {token, 0, n, n};

	return s;
}

/* Of this rank's tokens, the slice that the n-th item has a share of. */
DEV_INLINE struct slice own_slice(const struct kernel_args *args, uint32_t nth)
{
	const uint32_t each = args->schedule.slice_tokens;
	const uint32_t token = divide(nth, args->schedule.slice_shares).quotient * each;

	return slice_at(token, MIN(args->route.tokens - token, each));
}

/* A coop's items, with a barrier after each. */
#define slice_for(nth, args, place)                                                                \
	ROLLED                                                                                     \
	for (uint32_t nth = (place).index < (args)->schedule.slice_workers ? (place).index         \
									   : UINT32_MAX;           \
	     (nth) < (args)->schedule.slice_items;                                                 \
	     (nth) += (args)->schedule.slice_workers, coop_sync())

/* A part of any rank's tokens. It may be more than a coop's tables hold. */
DEV_INLINE struct slice part_of(uint32_t tokens, uint32_t part, struct divisor parts)
{
	const uint32_t first = divide(part * tokens, parts).quotient;

	return slice_at(first, divide((part + 1) * tokens, parts).quotient - first);
}

DEV_INLINE struct slice run_from(const struct route *route, struct slice part, uint32_t token)
{
	return slice_at(token, count_within(part.token + part.n, token, route->group_tokens.n));
}

/* The runs of a part that they do hold. */
#define run_for(s, route, part)                                                                    \
	ROLLED                                                                                     \
	for (struct slice s = run_from(route, part, (part).token); (s).n;                          \
	     (s) = run_from(route, part, (s).token + (s).n))

#endif
