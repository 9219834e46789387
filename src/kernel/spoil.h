/* SPDX-License-Identifier: MIT */
/* What a failed call leaves in its outputs. One coop writes it, once no other can. */
#ifndef FERRY_KERNEL_SPOIL_H
#define FERRY_KERNEL_SPOIL_H

#include "kernel/dispatch/pull.h"

enum {
	SPOILT = 0xff /* NaN in a float of any width, and -1 in an integer */
};

DEV_INLINE void numbers_clear(void *numbers, uint32_t bytes, uint32_t n)
{
	coop_for (i, numbers ? n : 0)
		number_store(numbers, bytes, i, 0);
}

/* The counts of a new route. */
DEV_INLINE void counts_clear(const struct kernel_args *k)
{
	const struct route *r = &k->route;

	numbers_clear(r->out_rank_tokens, 4, k->view.ranks);
	numbers_clear(r->out_expert_rows, 4, r->local_experts);
	numbers_clear(r->out_source_rows, 4, r->local_experts * k->view.ranks);
	numbers_clear(r->out_starts, 4, r->sections + 1);
	numbers_clear(r->out_firsts, r->extent_bytes, r->sections);
	numbers_clear(r->out_sizes, r->extent_bytes, r->sections);
	numbers_clear(r->out_needed, r->extent_bytes, 1);
}

/* The caller may have its counts already, from the host or from a kept route: so every row. */
DEV_INLINE void rows_spoil(const struct kernel_args *k)
{
	const struct route *r = &k->route;

	thread_for (row, 0, r->rows) {
		uint32_t section = r->stride ? row / r->stride : 0;

		if (section < r->sections)
			row_fill(k, row, section, SPOILT);
		row_disown(k, row);
	}
}

DEV_INLINE void sums_spoil(const struct kernel_args *k)
{
	const struct route *r = &k->route;

	thread_for (token, 0, r->tokens) {
		rows_fill(k->out.rows + token * k->out.row_step, k->payload_bytes, SPOILT);
		if (k->out_weights)
			rows_fill((char *)&k->out_weights[(size_t)token * r->topk],
				  sizeof(float) * r->topk, SPOILT);
	}
}

DEV_NOINLINE void outputs_spoil(const struct kernel_args *k)
{
	if (k->fresh)
		counts_clear(k);
	numbers_clear(k->out_vote, 4, 1);
	if (k->shape[SHAPE_KIND] == CALL_COMBINE)
		sums_spoil(k);
	else if (k->payload_bytes)
		rows_spoil(k);
}

/* A route outlives its group, so what a failed call was writing of one must not look whole. */
DEV_INLINE void route_spoil(const struct kernel_args *k)
{
	bool fills = k->moves && k->shape[SHAPE_KIND] != CALL_COMBINE && k->halves & HALF_COMPLETE;

	if (k->fresh)
		k->route.head->key = ~route_key(k);
	else if (fills)
		k->route.head->filled = 0;
}

/*
 * Any one thread. The host raises `abort` once it has logged the failure. That trip to the host
 * also outlasts the stores of the coops that left without a fence.
 */
DEV_INLINE void log_await(const struct dev_comm *v)
{
	uint64_t began_ns = clock_ns();

	for (uint32_t spins = 1; !load_acquire_sys(&own_ctrl(v)->abort); spins++) {
		if (clock_ns() - began_ns >= LOG_WAIT_NS)
			return;
		spin_idle(spins);
	}
}

/* For a failed launch's last coop, or the only coop of a call that the host has refused. */
DEV_NOINLINE void failure_deliver(const struct kernel_args *k)
{
	if (!tid() && !(k->halves & HALF_SPOIL))
		log_await(&k->view);
	/* With masks, a route never leaves its group. */
	if (!tid() && !k->view.masks)
		route_spoil(k);
	coop_sync();
	outputs_spoil(k);
	coop_sync();
	if (k->view.traps)
		device_trap(k->view.traps - 1);
}

#endif
