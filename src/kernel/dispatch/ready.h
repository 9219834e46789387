/* SPDX-License-Identifier: MIT */
/*
 * Tells the caller's kernels which experts have all their rows. Each pull adds its slots to their
 * experts' words, and the plan adds what each lacks of FERRY_READY then.
 */
#ifndef FERRY_KERNEL_DISPATCH_READY_H
#define FERRY_KERNEL_DISPATCH_READY_H

#include "kernel/dispatch/arrivals.h"

DEV_INLINE bool tells_readiness(const struct kernel_args *args)
{
	return IN_FULL(RARELY(kind_of(args) != CALL_COMBINE && args->dispatch.out_ready));
}

/* Otherwise the fills or the last coop may still change a section. */
DEV_INLINE bool tells_readiness_early(const struct kernel_args *args)
{
	return tells_readiness(args) && !comm_of(args)->view &&
	       !(args->call.flags & FERRY_ZERO_PAD);
}

/* Once the rows of so many tokens in hand have been moved. */
DEV_INLINE void ready_add_arrivals(const struct coop *coop, uint32_t n)
{
	const struct kernel_args *args = coop->args;
	const struct array rows = rows_in_hand(args);

	if (!tells_readiness_early(args))
		return;
	coop_sync();
	coop_for (p, n * args->route.topk) {
		const struct division at = divide(p, args->route.by_topk);
		char *row = array_row_at(&rows, coop->shmem->pull.at[at.quotient]).row;
		const uint32_t expert =
			local_expert(&args->route, row_dst_indices(args, row)[at.remainder]);

		if (expert < args->route.local_experts)
			ferry_add32_release_gpu(&args->dispatch.out_ready[expert], 1);
	}
}

/* Once the caller has the counts. */
DEV_INLINE void ready_add_plan(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const uint32_t *slots = plan_expert_rows(&args->route, plan_of(coop));

	if (!tells_readiness_early(args))
		return;
	coop_sync();
	coop_for (expert, args->route.local_experts)
		ferry_add32_release_gpu(&args->dispatch.out_ready[expert],
					FERRY_READY - slots[expert]);
}

/* For the last coop, which alone changes the words now. */
DEV_NOINLINE void ready_set_all(const struct kernel_args *args, uint32_t value)
{
	uint32_t *words = args->dispatch.out_ready;

	coop_sync();
	coop_for (expert, args->route.local_experts)
		ferry_add32_release_gpu(&words[expert],
					value - ferry_load32_acquire_gpu(&words[expert]));
}

DEV_INLINE void ready_end(const struct kernel_args *args)
{
	if (tells_readiness(args) && !tells_readiness_early(args))
		ready_set_all(args, FERRY_READY);
}

#endif
