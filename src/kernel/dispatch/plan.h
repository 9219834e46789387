/* SPDX-License-Identifier: MIT */
/* The receiver's side of a route: where each source's rows go. */
#ifndef FERRY_KERNEL_DISPATCH_PLAN_H
#define FERRY_KERNEL_DISPATCH_PLAN_H

#include "kernel/counters.h"
#include "kernel/dispatch/sums.h"
#include "kernel/header.h"

DEV_INLINE void section_check(const struct coop *coop, uint32_t rows)
{
	uint32_t stride = coop->args->route.stride;

	if (stride && rows > stride)
		coop_atomic_max(&coop->shmem->overflow, rows);
}

/* Copies what the headers say of this rank into the route. */
DEV_INLINE void plan_collect(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;

	coop_for (p, comm->ranks * route->columns.n) {
		struct division at = divide(p, route->columns);
		uint32_t source = at.quotient, column = at.remainder;
		const struct header *header = header_from(&args->transport, source);
		const uint32_t *counts = (const uint32_t *)(header + 1);
		uint32_t n = 0, tokens = 0;

		if (is_absent(coop, source)) {
			/*
			 * This rank's own tokens still need their rounds, to come back as nothing.
			 */
			coop_atomic_max(&coop->shmem->most_tokens, route->tokens);
		} else {
			n = counts[comm->local_rank * route->header_columns.n + column];
			tokens = header->tokens;
		}
		route->counts[p] = n;
		if (column) {
			if (route->out_source_rows)
				route->out_source_rows[(column - 1) * comm->ranks + source] =
					(int32_t)n;
			continue;
		}
		route->source_tokens[source] = tokens;
		coop_atomic_max(&coop->shmem->most_tokens, tokens);
		if (!route->per_expert)
			section_check(coop, n);
		if (route->out_rank_tokens)
			route->out_rank_tokens[source] = (int32_t)n;
		if (args->dispatch.host_counts)
			args->dispatch.host_counts[source] = (int32_t)n;
	}
}

/*
 * One thread: sums a column over the sources. A sum saturates, so it cannot pass for one that fits.
 */
DEV_INLINE uint32_t column_sum(const struct route *route, uint32_t ranks, uint32_t column)
{
	const uint32_t *__restrict__ counts = route->counts;
	uint32_t *__restrict__ offsets = route->offsets;
	uint32_t columns = route->columns.n;
	uint64_t sum = 0;

	offsets[column] = 0;
	ROLLED
	for (uint32_t first = 0; first < ranks; first += COUNTS_IN_FLIGHT) {
		uint32_t n[COUNTS_IN_FLIGHT], at = first * columns + column;

		UNROLL
		for (uint32_t u = 0; u < COUNTS_IN_FLIGHT; u++)
			n[u] = first + u < ranks ? counts[at + u * columns] : 0;
		UNROLL
		for (uint32_t u = 0; u < COUNTS_IN_FLIGHT && first + u < ranks; u++) {
			sum = MIN(sum + n[u], UINT32_MAX);
			offsets[at + (u + 1) * columns] = (uint32_t)sum;
		}
	}
	return (uint32_t)sum;
}

DEV_INLINE void plan_sum(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	uint32_t ranks = comm_of(args)->ranks;

	coop_for (column, route->columns.n) {
		uint32_t rows = column_sum(route, ranks, column), expert = column - 1;

		if (!column)
			continue;
		if (route->per_expert)
			section_check(coop, rows);
		if (route->out_expert_rows)
			route->out_expert_rows[expert] = (int32_t)rows;
		if (args->dispatch.host_counts)
			args->dispatch.host_counts[ranks + expert] = (int32_t)rows;
	}
}

/* With its padding. */
DEV_INLINE uint64_t section_room(const struct kernel_args *args, uint32_t section)
{
	uint32_t rows = route_section_rows(&args->route, comm_of(args)->ranks, section);
	uint32_t align = args->route.align;

	if (align > 1 && rows % align)
		return (uint64_t)rows + (align - rows % align);
	return rows;
}

DEV_INLINE void section_start(const struct route *route, uint32_t section, uint64_t row)
{
	route->starts[section] = (uint32_t)row;
	if (route->out_starts)
		route->out_starts[section] = (int32_t)row;
}

/* Lays sections end to end, a run of them to a thread. Returns their rows, after a barrier. */
DEV_INLINE uint64_t sections_pack(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	struct shmem *shmem = coop->shmem;
	uint32_t run = DIV_UP(route->sections, COOP_THREADS);
	uint32_t first = MIN(tid() * run, route->sections), end = MIN(first + run, route->sections);
	uint64_t row = 0;

	coop_sync();
	thread_for (i, first, end)
		row += section_room(coop->args, i);
	shmem->thread_rows[tid()] = row;
	coop_sync();
	row = 0;
	for (uint32_t i = 0; i < MIN(tid(), route->sections); i++)
		row += shmem->thread_rows[i];
	thread_for (i, first, end) {
		section_start(route, i, row);
		row += section_room(coop->args, i);
	}
	if (is_last_thread()) {
		shmem->rows_needed = row;
		section_start(route, route->sections, row);
	}
	coop_sync();
	return shmem->rows_needed;
}

/* The same for sections at a stride. */
DEV_INLINE uint64_t sections_stride(const struct route *route)
{
	coop_for_from_last (i, route->sections + 1)
		section_start(route, i, (uint64_t)i * route->stride);
	coop_sync();
	return (uint64_t)route->sections * route->stride;
}

DEV_NOINLINE void extents_write(const struct route *route)
{
	uint32_t end = route->flags & FERRY_DROP ? route->rows : INT32_MAX;
	uint32_t bytes = route->extent_bytes;

	coop_for (i, route->sections) {
		uint32_t first = MIN(route->starts[i], end);

		if (route->out_firsts)
			number_store(route->out_firsts, bytes, i, (int32_t)first);
		if (route->out_sizes)
			number_store(route->out_sizes, bytes, i,
				     (int32_t)(MIN(route->starts[i + 1], end) - first));
	}
	if (route->out_needed && is_first_thread())
		number_store(route->out_needed, bytes, 0, (int32_t)route->starts[route->sections]);
}

/* Makes the route from what was collected, and returns its head. */
DEV_INLINE struct route_head plan_make(const struct coop *coop)
{
	const struct route *route = &coop->args->route;
	struct route_head head = {route_key(coop->args), own_shape(coop, SHAPE_ROUTE), 0, 0, 0, 0};

	plan_sum(coop);
	if (route->stride)
		head.rows = sections_stride(route);
	else
		head.rows = sections_pack(coop);
	if (IN_FULL(route_has_extents(route)))
		extents_write(route);
	head.most_tokens = coop->shmem->most_tokens;
	head.overflow = coop->shmem->overflow;
	if (is_first_thread())
		*route->head = head;
	return head;
}

/* Lets the late items begin, and the host go on if it waits for the counts. */
DEV_INLINE void plan_publish(const struct coop *coop, struct route_head head)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	/* It rises from call to call, so only a pause has to clear it. */
	uint64_t planned = coop->shmem->seq + SEQ_PER_CALL;

	if (args->dispatch.host_counts && is_last_thread())
		store_release_sys(&own_host_ctrl(comm_of(args))->routed, head.rows + 1);
	if (!is_first_thread())
		return;
	if (args->call.moves) {
		planned += head.most_tokens;
		if (head.filled != route->rows + 1)
			route->head->filled = route->rows + 1;
	}
	store_release_gpu(&own_channel(&args->transport)->planned, planned);
}

/*
 * Plan: checks that all ranks are in the same call, and that what they will send fits. For a new
 * route it sums their counts, which fixes every row's place: by source, and then by token.
 *
 * Waits for  every rank's header
 * Writes     the route's counts, offsets, starts and head, and the caller's counts; then `planned`
 */
DEV_INLINE bool plan(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	struct route_head head = {0, 0, 0, 0, 0, 0};
	uint32_t room = args->call.moves ? route_row_limit(route) : INT32_MAX;
	bool ok;

	if (is_first_thread())
		coop->shmem->most_tokens = coop->shmem->overflow = 0;
	if (!headers_await(coop, HEADERS_OF_ALL))
		return false;
	ok = headers_check(coop, HEADERS_OF_ALL);
	if (args->call.new_route)
		plan_collect(coop);
	else if (args->call.moves)
		head = *route->head;
	if (!coop_all(ok))
		return false;
	if (args->call.new_route)
		head = plan_make(coop);
	if (head.rows > room)
		return fail_rows(comm_of(args), FAULT_ROWS, head.rows, room);
	if (head.overflow)
		return fail_rows(comm_of(args), FAULT_STRIDE, head.overflow, route->stride);
	plan_publish(coop, head);
	credits_copy(&args->transport);
	sums_write(args);
	if (PROFILED(comm_of(args)) && args->row.payload_bytes)
		counters_add_rows(args);
	return true;
}

/* Also tells the coop how many chunks the call has. */
DEV_INLINE bool await_plan(struct coop *coop)
{
	const struct transport *t = transport_of(coop);
	struct shmem *shmem = coop->shmem;

	if (coop->planned)
		return true;
	if (is_first_thread()) {
		struct wait_result seen =
			wait_value(t, &own_channel(t)->planned, shmem->seq + SEQ_PER_CALL,
				   FAULT_WAIT_SELF, t->comm.rank);

		shmem->planned = seen.outcome == WAIT_DONE ? seen.value : 0;
	}
	coop_sync();
	coop->planned = shmem->planned != 0;
	coop->chunks = chunks_of(&coop->args->chunk, (uint32_t)(shmem->planned % SEQ_PER_CALL));
	return coop->planned;
}

#endif
