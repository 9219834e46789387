/* SPDX-License-Identifier: MIT */
/*
 * In a large group few of a source's tokens concern a rank, so a work item takes several sources
 * together. A warp fills in a lot for each. After a barrier, the listed tokens of all the lots are
 * one sequence, and the item has work only for those.
 */
#ifndef FERRY_KERNEL_ROSTER_H
#define FERRY_KERNEL_ROSTER_H

#include "kernel/slices.h"

/* A listed token. */
struct pick {
	uint32_t lot;
	uint32_t i;   /* its number there */
	uint32_t nth; /* among those listed there */
};

/* Any one thread, as is the next. The tokens of the lots from `first` up to `end`. */
DEV_INLINE uint32_t roster_count(const struct coop *coop, uint32_t first, uint32_t end)
{
	uint32_t n = 0;

	thread_for (lot, first, end)
		n += bit_count(coop->shmem->roster[lot].listed);
	return n;
}

DEV_INLINE struct pick roster_pick(const struct coop *coop, uint32_t nth)
{
	const struct lot *lots = coop->shmem->roster;
	struct pick pick = {0, 0, nth};

	ROLLED
	while (pick.nth >= bit_count(lots[pick.lot].listed))
		pick.nth -= bit_count(lots[pick.lot++].listed);
	pick.i = nth_bit(lots[pick.lot].listed, pick.nth);
	return pick;
}

/* A part of the listed tokens of so many lots. */
DEV_INLINE struct slice roster_part(const struct coop *coop, uint32_t lots, uint32_t part,
				    struct divisor parts)
{
	return part_of(roster_count(coop, 0, lots), part, parts);
}

#endif
