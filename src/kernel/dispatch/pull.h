/* SPDX-License-Identifier: MIT */
/* The receiver's copy: from the node's buffers, straight into the caller's arrays. */
#ifndef FERRY_KERNEL_DISPATCH_PULL_H
#define FERRY_KERNEL_DISPATCH_PULL_H

#include "kernel/dispatch/arrivals.h"
#include "kernel/dispatch/offer.h"
#include "kernel/dispatch/plan.h"
#include "kernel/dispatch/ready.h"
#include "kernel/dispatch/work.h"

/* Sources, by their numbers for pull_source(). */
struct sources {
	uint32_t first, n;
};

/* Where a source's chunk lies on this node. */
DEV_INLINE char *chunk_from_source(const struct kernel_args *args, uint32_t source, uint32_t chunk)
{
	return (char *)chunk_head(args, buffer_from_source(&args->transport, source),
				  chunk_buf_slot(&args->chunk, chunk));
}

/* Each source sends a first chunk. The short chain has not checked what it says of others. */
DEV_INLINE bool source_has_chunk(const struct coop *coop, uint32_t source, uint32_t chunk)
{
	const struct chunk_layout *layout = &coop->args->chunk;

	if (!has_long_chain(coop->args) && chunk >= layout->buf_slots.n)
		return false;
	return !chunk || chunk * layout->tokens < source_tokens(coop, source);
}

/* The last of them to send such a chunk, or NOBODY. */
DEV_INLINE uint32_t last_with_chunk(const struct coop *coop, struct sources from, uint32_t chunk)
{
	ROLLED
	for (uint32_t nth = from.first + from.n; nth-- > from.first;)
		if (source_has_chunk(coop, pull_source(comm_of(coop->args), nth), chunk))
			return pull_source(comm_of(coop->args), nth);
	return NOBODY;
}

/* Any one thread. */
DEV_INLINE bool chunk_wait(const struct coop *coop, uint32_t source, uint32_t chunk)
{
	if (!chunk && coop->state & HAS_FIRSTS)
		return true;
	return source_wait(transport_of(coop), source, chunk_buf_slot(&coop->args->chunk, chunk),
			   chunk_seq(coop, chunk), FAULT_WAIT_ROWS);
}

/* For a warp: waits for a source's chunk, and lists the tokens that its head gives this rank. */
DEV_INLINE bool lot_pull(const struct coop *coop, uint32_t source, uint32_t chunk, struct lot *to)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	const uint32_t *head = (const uint32_t *)chunk_from_source(args, source, chunk);
	struct lot lot = {source, chunk * args->chunk.tokens, 0, 0, 0};
	uint32_t n = source_has_chunk(coop, source, chunk) ? args->chunk.tokens : 0, in_place = 0;
	bool ok = true;

	if (!lane() && n)
		ok = chunk_wait(coop, source, chunk);
	if (!warp_all(lane() || (ok && !is_masked(&t->comm, source))))
		n = 0;
	lane_for (i, n) {
		lot.listed |= vote(head[i] & head_rank_bit(t->comm.local_rank), i);
		/* What crosses a wire is packed. */
		lot.held |= vote(head[i] || place_of(&t->comm, source).node == t->comm.node, i);
		in_place |= vote(is_in_place(args) && head[i] & HEAD_IN_PLACE, i);
	}
	lot.listed = warp_bits(lot.listed);
	lot.held = warp_bits(lot.held);
	in_place = is_in_place(args) ? warp_bits(in_place) : 0;
	if (!lane())
		*to = lot;
	if (!lane() && is_in_place(args))
		coop->shmem->pull.in_place = in_place;
	return ok;
}

/* Each thread has its own result, and a barrier must follow. */
DEV_INLINE bool lots_pull(const struct coop *coop, struct sources from, uint32_t chunk)
{
	bool ok = true;

	/* With a thread polling for each source, the bus would clog. */
	if (from.n > 1 && (chunk || !(coop->state & HAS_FIRSTS)) &&
	    !coop_all(!is_last_thread() ||
		      chunk_wait(coop, last_with_chunk(coop, from, chunk), chunk)))
		return false;
	warp_for_from_last (lot, from.n)
		ok &= lot_pull(coop, pull_source(comm_of(coop->args), from.first + lot), chunk,
			       &coop->shmem->roster[lot]);
	return ok;
}

/* Delivers a part of the listed tokens. */
DEV_INLINE void pull_part(const struct coop *coop, uint32_t lots, uint32_t chunk, uint32_t nth)
{
	const struct kernel_args *args = coop->args;
	const struct lot *roster = coop->shmem->roster;
	const struct slice part = roster_part(coop, lots, nth, args->schedule.pull_parts);

	run_for (s, &args->route, part) {
		if (s.token > part.token)
			coop_sync();
		coop_for_from_last (i, s.n) {
			const struct pick pick = roster_pick(coop, s.token + i);

			token_take(coop, i, roster[pick.lot], pick.i,
				   chunk_from_source(args, roster[pick.lot].source, chunk) +
					   CHUNK_HEAD_BYTES);
		}
		coop_sync();
		batches_deliver(coop, s.n, true);
		if (!is_in_place(args) || !coop->shmem->pull.in_place)
			arrivals_move(coop, s.n);
		ready_add_arrivals(coop, s.n);
	}
	warp_for (lot, nth ? 0 : lots)
		absent_record(&args->route, roster[lot], args->chunk.tokens);
}

/* In place of a plan, where each source has a fixed section. Each thread has its own result. */
DEV_INLINE bool source_tokens_await(const struct coop *coop, struct sources from)
{
	coop_for (nth, from.n) {
		const uint32_t source = pull_source(comm_of(coop->args), from.first + nth);

		if (!header_wait(coop, source))
			return false;
		if (is_masked(comm_of(coop->args), source))
			coop->shmem->own.plan[source] = 0;
		else
			coop->shmem->own.plan[source] =
				header_from(transport_of(coop), source)->tokens;
	}
	return true;
}

/*
 * Pull: takes this rank's rows from a part of some sources' chunks, wherever on the node those lie.
 *
 * Waits for  the chunks' signals, and the plan; with fixed sections, only the headers
 * Reads      the chunks, and the plan
 * Writes     the caller's rows and small outputs, and the route's receive part
 */
DEV_INLINE bool pull(struct coop *coop, uint32_t first, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct sources from = {
		first, MIN(args->schedule.pull_sources, comm_of(args)->ranks - first)};
	bool is_listed = false, ok = true;

	if (!(coop->state & HAS_PLAN)) {
		const bool plans = !has_fixed_sections(args);

		is_listed = !chunk && args->schedule.pull_first;
		if (plans || from.n > 1)
			headers_gather(coop, is_listed);
		if (is_listed)
			ok = lots_pull(coop, from, chunk);
		ok &= plans ? plan_collect(coop, false) : source_tokens_await(coop, from);
		if (!coop_all(ok))
			return false;
		/* A warp takes tokens in hand meanwhile, and a barrier follows that. */
		if (plans)
			plan_sum(coop);
	}
	if (last_with_chunk(coop, from, chunk) == NOBODY)
		return true;
	for (;; is_listed = false) {
		if (!is_listed && !coop_all(lots_pull(coop, from, chunk)))
			return false;
		pull_part(coop, from.n, chunk, part);
		chunk += args->schedule.pull_chunks;
		if (has_long_chain(args) || last_with_chunk(coop, from, chunk) == NOBODY)
			return true;
		coop_sync();
	}
}

#endif
