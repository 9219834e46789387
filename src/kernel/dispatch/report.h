/* SPDX-License-Identifier: MIT */
/* The one coop that answers for a dispatch's plan: it checks it, keeps it, and tells the caller. */
#ifndef FERRY_KERNEL_DISPATCH_REPORT_H
#define FERRY_KERNEL_DISPATCH_REPORT_H

#include "kernel/counters.h"
#include "kernel/dispatch/offer.h"
#include "kernel/dispatch/plan.h"
#include "kernel/dispatch/ready.h"

DEV_NOINLINE void extents_write(const struct route *route, const uint32_t *starts)
{
	const uint32_t end = route->flags & FERRY_DROP ? route->rows : INT32_MAX;
	const uint32_t bytes = route->extent_bytes;

	coop_for (i, route->sections) {
		const uint32_t first = MIN(starts[i], end);

		if (route->out_firsts)
			number_store(route->out_firsts, bytes, i, (int32_t)first);
		if (route->out_sizes)
			number_store(route->out_sizes, bytes, i,
				     (int32_t)(MIN(starts[i + 1], end) - first));
	}
	if (route->out_needed && is_first_thread())
		number_store(route->out_needed, bytes, 0, (int32_t)starts[route->sections]);
}

/* Either may be NULL. */
DEV_INLINE void counts_write(const struct coop *coop, int32_t *rank_tokens, int32_t *expert_rows)
{
	const struct route *route = &coop->args->route;
	const uint32_t *plan = plan_of(coop);

	if (rank_tokens)
		coop_for_from_last (source, comm_of(coop->args)->ranks)
			rank_tokens[source] = (int32_t)plan_count(route, plan, source, 0);
	if (expert_rows)
		coop_for (expert, route->local_experts)
			expert_rows[expert] = (int32_t)plan_expert_rows(route, plan)[expert];
}

/* Gives the caller all that it has asked of a new route. */
DEV_INLINE void plan_report(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	const uint32_t *plan = plan_of(coop), ranks = comm_of(coop->args)->ranks;

	counts_write(coop, route->out_rank_tokens, route->out_expert_rows);
	if (route->out_source_rows)
		coop_for (p, ranks * route->columns.n) {
			const struct division at = divide(p, route->columns);

			if (at.remainder)
				route->out_source_rows[(at.remainder - 1) * ranks + at.quotient] =
					(int32_t)plan_count(route, plan, at.quotient, at.remainder);
		}
	if (route->out_starts)
		coop_for_from_middle (i, route->sections + 1)
			route->out_starts[i] = (int32_t)plan_starts(route, plan)[i];
	if (IN_FULL(route_has_extents(route)))
		extents_write(route, plan_starts(route, plan));
	sums_write(coop);
}

/* Puts a new plan into the route, if it is not there, and returns its head. */
DEV_INLINE struct route_head plan_keep(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	const uint32_t *plan = plan_of(coop);
	struct shmem *shmem = coop->shmem;
	struct route_head head = {route_key(coop->args),
				  own_shape(coop, SHAPE_ROUTE),
				  0,
				  0,
				  (uint64_t)route->sections * route->stride,
				  0};

	if (has_plan_copy(coop->args))
		coop_for (i, route->plan_words)
			route->plan[i] = plan[i];
	coop_for_from_middle (source, comm_of(coop->args)->ranks)
		coop_atomic_max(&shmem->most_tokens, plan[source]);
	coop_for_from_last (i, route->stride ? route->sections : 0)
		if (plan_section_rows(route, plan, i) > route->stride)
			coop_atomic_max(&shmem->overflow, plan_section_rows(route, plan, i));
	coop_sync();
	head.most_tokens = shmem->most_tokens;
	head.overflow = shmem->overflow;
	if (!route->stride)
		head.rows = shmem->rows_needed;
	if (is_first_thread())
		*route->head = head;
	return head;
}

/* Fails the group unless the rows fit. Otherwise the route counts as filled from now on. */
DEV_INLINE bool plan_check(const struct kernel_args *args, struct route_head head)
{
	const struct route *route = &args->route;
	const uint32_t room = args->call.moves ? route_row_limit(route) : INT32_MAX;

	if (head.rows > room)
		return fail_rows(comm_of(args), FAULT_ROWS, head.rows, room);
	if (head.overflow)
		return fail_rows(comm_of(args), FAULT_STRIDE, head.overflow, route->stride);
	if (is_first_thread() && args->call.moves && head.filled != route->rows + 1)
		route->head->filled = route->rows + 1;
	return true;
}

/*
 * Lets the host go on if it waits for the counts, and the late items of the long chain begin. In
 * the short chain `planned` vouches for no data, and only says that nothing was wrong.
 */
DEV_INLINE void plan_publish(const struct coop *coop, struct route_head head)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	int32_t *host_counts = args->dispatch.host_counts;
	uint64_t *word = &own_channel(&args->transport)->planned;
	/* It rises from call to call, so only a pause has to clear it. */
	uint64_t planned = coop->shmem->seq + SEQ_PER_CALL;

	if (IN_LONG(host_counts)) {
		counts_write(coop, host_counts, host_counts + comm->ranks);
		coop_sync();
		if (is_last_thread())
			store_release_sys(&own_host_ctrl(comm)->routed, head.rows + 1);
	}
	if (args->call.moves)
		planned += head.most_tokens;
	if (is_first_thread() && has_long_chain(args))
		store_release_gpu(word, planned);
	else if (is_first_thread())
		store_after_reads_sys(word, planned);
}

/* What the plan item does with a new plan, for a call that has no work list. */
DEV_INLINE void own_plan_report(const struct coop *coop)
{
	if (!plan_check(coop->args, plan_keep(coop)))
		return;
	plan_report(coop);
	if (PROFILED(comm_of(coop->args)))
		counters_add_rows(coop->args, plan_of(coop));
}

/*
 * Plan: checks that all ranks are in the same call, and that what they will send fits.
 *
 * Waits for  every rank's header
 * Writes     a new route's plan and head; then `planned`, any grant, and the caller's counts
 */
DEV_INLINE bool plan(struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	struct route_head head = {0, 0, 0, 0, 0, 0};
	bool ok;

	if (!headers_await(coop, HEADERS_OF_ALL))
		return false;
	ok = headers_check(coop, HEADERS_OF_ALL);
	if (args->call.new_route)
		plan_collect(coop, true);
	else if (args->call.moves)
		head = *args->route.head;
	if (!coop_all(ok))
		return false;
	if (args->call.new_route) {
		plan_sum(coop);
		coop_sync();
		head = plan_keep(coop);
	}
	if (!plan_check(args, head))
		return false;
	plan_publish(coop, head);
	if (is_in_place(args))
		offer_grant(args, plan_of(coop), header_seq(coop));
	if (args->call.new_route)
		plan_report(coop);
	ready_add_plan(coop);
	credits_take(&args->transport);
	if (PROFILED(comm_of(args)) && args->row.payload_bytes)
		counters_add_rows(args, plan_of(coop));
	return true;
}

#endif
