/* SPDX-License-Identifier: MIT */
/* The receiver's side of a route: where each source's rows go. */
#ifndef FERRY_KERNEL_DISPATCH_PLAN_H
#define FERRY_KERNEL_DISPATCH_PLAN_H

#include "kernel/header.h"

DEV_INLINE void section_check(const struct coop *c, uint32_t rows)
{
	if (c->call->route.stride && rows > c->call->route.stride)
		coop_atomic_max(&c->shmem->overflow, rows);
}

/* Copies what the headers say of this rank into the route. */
DEV_INLINE void plan_collect(const struct coop *c)
{
	const struct kernel_args *k = c->call;
	const struct route *r = &k->route;
	uint32_t ranks = k->view.ranks;

	coop_for (p, ranks * r->columns.n) {
		uint32_t source = split(p, r->columns).whole, column = p - source * r->columns.n;
		const struct header *h = (const struct header *)source_buffer(k, source);
		uint32_t n =
			((const uint32_t *)(h + 1))[k->view.local * r->header_columns.n + column];
		uint32_t tokens = h->tokens;

		if (is_absent(c, source)) {
			/* Its own tokens still need their rounds, to come home as nothing. */
			coop_atomic_max(&c->shmem->most_tokens, r->tokens);
			n = tokens = 0;
		}
		r->counts[p] = n;
		if (column) {
			if (r->out_source_rows)
				r->out_source_rows[(column - 1) * ranks + source] = (int32_t)n;
			continue;
		}
		r->source_tokens[source] = tokens;
		coop_atomic_max(&c->shmem->most_tokens, tokens);
		section_check(c, r->per_expert ? 0 : n);
		if (r->out_rank_tokens)
			r->out_rank_tokens[source] = (int32_t)n;
		if (k->host_counts)
			k->host_counts[source] = (int32_t)n;
	}
}

/* Sums each column over the sources. A sum saturates, and so cannot pass for one that fits. */
DEV_INLINE void plan_sum(const struct coop *c)
{
	const struct kernel_args *k = c->call;
	const struct route *r = &k->route;
	const uint32_t *__restrict__ counts = r->counts;
	uint32_t *__restrict__ before = r->before;
	uint32_t ranks = k->view.ranks, columns = r->columns.n;

	coop_for (column, columns) {
		uint64_t sum = 0;

		before[column] = 0;
		ROLLED
		for (uint32_t first = 0; first < ranks; first += TALLIES_IN_FLIGHT) {
			uint32_t n[TALLIES_IN_FLIGHT], at = first * columns + column;

			UNROLL
			for (uint32_t u = 0; u < TALLIES_IN_FLIGHT; u++)
				n[u] = first + u < ranks ? counts[at + u * columns] : 0;
			UNROLL
			for (uint32_t u = 0; u < TALLIES_IN_FLIGHT && first + u < ranks; u++) {
				sum = MIN(sum + n[u], UINT32_MAX);
				before[at + (u + 1) * columns] = (uint32_t)sum;
			}
		}
		section_check(c, column && r->per_expert ? (uint32_t)sum : 0);
		if (column && r->out_expert_rows)
			r->out_expert_rows[column - 1] = (int32_t)sum;
		if (column && k->host_counts)
			k->host_counts[ranks + column - 1] = (int32_t)sum;
	}
}

DEV_INLINE uint64_t section_room(const struct kernel_args *k, uint32_t section)
{
	uint32_t rows = section_rows(k, section), align = k->route.align;
	uint32_t over = align > 1 ? rows % align : 0;

	return (uint64_t)rows + (over ? align - over : 0);
}

DEV_INLINE void section_start(const struct route *r, uint32_t section, uint64_t row)
{
	r->starts[section] = (uint32_t)row;
	if (r->out_starts)
		r->out_starts[section] = (int32_t)row;
}

/* Lays packed sections end to end, a run of them to a thread. Returns the rows, after a barrier. */
DEV_INLINE uint64_t plan_pack(const struct coop *c)
{
	const struct kernel_args *k = c->call;
	const struct route *r = &k->route;
	uint32_t run = DIV_UP(r->sections, COOP_THREADS);
	uint32_t first = MIN(tid() * run, r->sections), end = MIN(first + run, r->sections);
	uint64_t row = 0;

	coop_sync();
	thread_for (i, first, end)
		row += section_room(k, i);
	c->shmem->partial[tid()] = row;
	coop_sync();
	row = 0;
	for (uint32_t i = 0; i < MIN(tid(), r->sections); i++)
		row += c->shmem->partial[i];
	thread_for (i, first, end) {
		section_start(r, i, row);
		row += section_room(k, i);
	}
	if (tid() == COOP_THREADS - 1)
		section_start(r, r->sections, c->shmem->value = row);
	coop_sync();
	return c->shmem->value;
}

/* After a barrier that follows the starts. */
DEV_NOINLINE void extents_write(const struct route *r)
{
	uint32_t end = r->flags & FERRY_DROP ? r->rows : INT32_MAX;

	coop_for (i, r->sections) {
		uint32_t first = MIN(r->starts[i], end);

		if (r->out_firsts)
			number_store(r->out_firsts, r->extent_bytes, i, (int32_t)first);
		if (r->out_sizes)
			number_store(r->out_sizes, r->extent_bytes, i,
				     (int32_t)(MIN(r->starts[i + 1], end) - first));
	}
	if (r->out_needed && !tid())
		number_store(r->out_needed, r->extent_bytes, 0, (int32_t)r->starts[r->sections]);
}

/* Makes the route from what was collected, and returns its head. */
DEV_INLINE struct route_head plan_make(const struct coop *c)
{
	const struct route *r = &c->call->route;
	struct route_head head = {route_key(c->call), shape_field(c, SHAPE_ROUTE), 0, 0, 0, 0};

	plan_sum(c);
	if (r->stride) {
		coop_for_from_last (i, r->sections + 1)
			section_start(r, i, (uint64_t)i * r->stride);
		coop_sync();
	}
	head.rows = r->stride ? (uint64_t)r->sections * r->stride : plan_pack(c);
	if (IN_FULL(r->out_firsts || r->out_sizes || r->out_needed))
		extents_write(r);
	head.most_tokens = c->shmem->most_tokens;
	head.overflow = c->shmem->overflow;
	return head;
}

/* Reads all headers, and lets the pulls begin if what they will bring fits. */
DEV_INLINE bool plan(const struct coop *c)
{
	const struct kernel_args *k = c->call;
	const struct route *r = &k->route;
	struct route_head head = {0, 0, 0, 0, 0, 0};
	uint64_t fit = k->moves ? route_limit(r) : INT32_MAX;
	bool ok;

	if (!tid())
		c->shmem->most_tokens = c->shmem->overflow = 0;
	if (!headers_await(c, true))
		return false;
	ok = headers_check(c, true);
	if (k->fresh)
		plan_collect(c);
	else if (k->moves)
		head = *r->head;
	if (!coop_all(ok))
		return false;
	if (k->fresh)
		head = plan_make(c);
	if (k->fresh && !tid())
		*r->head = head;
	if (head.rows > fit)
		return fail(&k->view, FAULT_ROWS, 0, 0, (int64_t)head.rows, (int64_t)fit);
	if (head.overflow)
		return fail(&k->view, FAULT_STRIDE, 0, 0, (int64_t)head.overflow, r->stride);
	if (k->host_counts && tid() == COOP_THREADS - 1)
		store_release_sys(&own_ctrl(&k->view)->routed, head.rows + 1);
	if (!tid()) {
		if (k->moves && head.filled != r->rows + 1)
			r->head->filled = r->rows + 1;
		/* It rises from call to call, so only a pause has to clear it. */
		store_release_gpu(&channel_of(k)->planned,
				  c->shmem->round + CALL_STEP + (k->moves ? head.most_tokens : 0));
	}
	credits_mirror(k);
	if (PROFILED(&k->view) && k->payload_bytes)
		counters_rows(k);
	return true;
}

DEV_INLINE bool await_plan(struct coop *c)
{
	if (c->planned)
		return true;
	if (!tid())
		c->shmem->planned = wait_for(c, &channel_of(c->call)->planned,
					     c->shmem->round + CALL_STEP, FAULT_WAIT_SELF, 0);
	coop_sync();
	c->planned = c->shmem->planned != 0;
	c->chunks = chunks_of(c->call, (uint32_t)(c->shmem->planned % CALL_STEP));
	return c->planned;
}

#endif
