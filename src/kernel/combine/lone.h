/* SPDX-License-Identifier: MIT */
/* A short combine in a group of one rank: its rows are added up straight into the output. */
#ifndef FERRY_KERNEL_COMBINE_LONE_H
#define FERRY_KERNEL_COMBINE_LONE_H

#include "kernel/combine/sum.h"
#include "kernel/lone.h"

/* A route that is not as described names no row beyond the caller's, and fails the group. */
DEV_INLINE void lone_sum(const struct coop *coop, struct slice s, struct share share)
{
	batch_for (b, &coop->args->route, 0, s.n) {
		struct term terms[LANE_TURNS] = {no_term()};

		terms_load(coop, 0, s, b, terms);
		terms_reweigh(coop->args, 0, s, b, terms, share.nth == 0);
		terms_add_own(coop->args, b, terms);
		terms_list(coop, s, b, terms, TO_OUTPUT, NULL);
	}
	rows_sum(flow_of(coop->args, s.n, FROM_CALLER | TO_CALLER), coop->shmem->sum.operand,
		 coop->shmem->sum.sum, share);
}

DEV_INLINE void lone_combine(const struct coop *coop, struct coop_place place)
{
	const struct kernel_args *args = coop->args;

	lone_load(coop, place.last);
	slice_for (nth, args, place)
		lone_sum(coop, own_slice(args, nth), share_of(nth, args->schedule.slice_shares));
	if (place.last)
		own_weights_keep(args);
}

#endif
