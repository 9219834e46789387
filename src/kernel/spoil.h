/* SPDX-License-Identifier: MIT */
/* What a failed call leaves in its outputs. One coop writes it, once no other can. */
#ifndef FERRY_KERNEL_SPOIL_H
#define FERRY_KERNEL_SPOIL_H

#include "kernel/dispatch/outputs.h"
#include "kernel/dispatch/ready.h"
#include "kernel/dispatch/sums.h"

enum {
	SPOILT = 0xff /* NaN in a float of any width, and -1 in an integer */
};

/* `numbers` may be NULL. */
DEV_INLINE void numbers_clear(void *numbers, uint32_t bytes, uint32_t n)
{
	if (numbers)
		coop_for (i, n)
			number_store(numbers, bytes, i, 0);
}

/* The counts of a new route. */
DEV_INLINE void counts_clear(const struct route *route, uint32_t ranks)
{
	numbers_clear(route->out_rank_tokens, 4, ranks);
	numbers_clear(route->out_expert_rows, 4, route->local_experts);
	numbers_clear(route->out_source_rows, 4, route->local_experts * ranks);
	numbers_clear(route->out_starts, 4, route->sections + 1);
	numbers_clear(route->out_firsts, route->extent_bytes, route->sections);
	numbers_clear(route->out_sizes, route->extent_bytes, route->sections);
	numbers_clear(route->out_needed, route->extent_bytes, 1);
	sums_clear(route);
}

/* The caller may have its counts already, from the host or from a kept route: so every row. */
DEV_INLINE void rows_spoil(const struct kernel_args *args)
{
	all_rows_fill(args, SPOILT);
	rows_disown(args, 0, args->route.rows);
}

DEV_INLINE void sums_spoil(const struct kernel_args *args)
{
	const uint32_t topk = args->route.topk;
	float *grads = args->combine.out_grads;

	if (IN_MASKED(args->combine.out_lost))
		coop_for (token, args->route.tokens)
			args->combine.out_lost[token] = UINT32_MAX;
	thread_for (token, 0, args->route.tokens) {
		rows_fill(args->out.rows + token * args->out.row_step, args->row.payload_bytes,
			  SPOILT);
		if (grads)
			rows_fill((char *)&grads[(size_t)token * topk], sizeof(float) * topk,
				  SPOILT);
	}
}

DEV_NOINLINE void outputs_spoil(const struct kernel_args *args)
{
	if (args->call.new_route)
		counts_clear(&args->route, comm_of(args)->ranks);
	numbers_clear(args->call.out_vote, 4, 1);
	if (kind_of(args) == CALL_COMBINE)
		sums_spoil(args);
	else if (args->row.payload_bytes)
		rows_spoil(args);
	if (tells_readiness(args))
		ready_set_all(args, UINT32_MAX);
}

/* A route outlives its group, so what a failed call was writing of one must not look whole. */
DEV_INLINE void route_spoil(const struct kernel_args *args)
{
	const struct call *call = &args->call;
	bool fills = call->moves && kind_of(args) != CALL_COMBINE && call->halves & HALF_COMPLETE;

	if (call->new_route)
		args->route.head->key = ~route_key(args);
	else if (fills)
		args->route.head->filled = 0;
}

/* For a failed launch's last coop, or the only coop of a call that the host has refused. */
DEV_NOINLINE void failure_deliver(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);

	/* That trip to the host also outlasts the stores of coops that left with no fence. */
	if (HOST_LOGS_MEANWHILE && is_first_thread() && !(args->call.halves & HALF_SPOIL))
		ferry_abort_await(own_watch(comm));
	/* With masks, a route never leaves its group. */
	if (is_first_thread() && !comm->view)
		route_spoil(args);
	coop_sync();
	outputs_spoil(args);
	coop_sync();
	if (comm->traps)
		ferry_trap(comm->trap_turn);
}

#endif
