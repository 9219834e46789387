/* SPDX-License-Identifier: MIT */
/* The receiver's copy: from the node's buffers, straight into the caller's arrays. */
#ifndef FERRY_KERNEL_DISPATCH_PULL_H
#define FERRY_KERNEL_DISPATCH_PULL_H

#include "kernel/dispatch/deliver.h"
#include "kernel/dispatch/offer.h"
#include "kernel/dispatch/plan.h"
#include "kernel/dispatch/row.h"

/* Where a source's chunk lies on this node. */
DEV_INLINE char *chunk_from_source(const struct kernel_args *args, uint32_t source, uint32_t chunk)
{
	return (char *)chunk_head(args, buffer_from_source(&args->transport, source),
				  chunk_buf_slot(&args->chunk, chunk));
}

/*
 * For the last warp: waits for a chunk, and lists the tokens that its head gives this rank. Each
 * thread has its own result, and a barrier must follow.
 */
DEV_INLINE bool pull_list(const struct coop *coop, uint32_t source, uint32_t chunk,
			  const char *head)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	const uint32_t own_bit = head_rank_bit(t->comm.local_rank);
	struct pull_tables *tables = &coop->shmem->pull;
	uint32_t words[LANE_TURNS] = {0}, token_bits = 0, n = args->chunk.tokens;
	bool ok = true;

	if (!lane())
		ok = source_wait(t, source, chunk_buf_slot(&args->chunk, chunk),
				 chunk_seq(coop, chunk), FAULT_WAIT_ROWS);
	if (!warp_all(lane() || (ok && !is_masked(&t->comm, source))))
		n = 0;
	lane_for (i, n) {
		words[lane_turn(i)] = ((const uint32_t *)head)[i];
		token_bits |= vote(words[lane_turn(i)] & own_bit, i);
	}
	token_bits = warp_bits(token_bits);
	lane_for (i, n) {
		const uint32_t nth = bits_before(token_bits, i), word = words[lane_turn(i)];

		if (!has_bit(token_bits, i))
			continue;
		tables->token[nth] = (uint8_t)i;
		tables->row[nth] = (uint8_t)(word >> HEAD_ROW_SHIFT & (n - 1));
		if (is_in_place(args) && !nth)
			tables->in_place = word & HEAD_IN_PLACE;
	}
	if (!lane())
		tables->token_bits = token_bits;
	return ok;
}

/* A route with a place for every token must say which of so many from `token` have not come. */
DEV_INLINE void pull_record_absent(const struct coop *coop, uint32_t source, uint32_t token,
				   uint32_t tokens)
{
	const struct route *route = &coop->args->route;
	const uint32_t n = count_within(route->dense_tokens, token, tokens);
	const struct recv_entry absent = {-1, 0};
	struct recv_entry *entries =
		route->recv_entries + ((size_t)source * route->dense_tokens + token) * route->topk;

	coop_for (p, n * route->topk)
		if (!has_bit(coop->shmem->pull.token_bits, divide(p, route->by_topk).quotient))
			entries[p] = absent;
}

/*
 * One thread, for a token that has no seat. Its source is at fault only if the plan item finds
 * nothing wrong, which in the short chain it may have yet to do.
 */
DEV_NOINLINE void token_refuse(const struct transport *t, uint64_t seq, uint32_t source)
{
	if (wait_for(t, &own_channel(t)->planned, seq + SEQ_PER_CALL, FAULT_WAIT_SELF,
		     t->comm.rank))
		fail(&t->comm, FAULT_GARBLED, source);
}

/*
 * For a warp. The batch counts from the `first` of the listed tokens, and those from `token` and
 * from `rows`.
 */
DEV_INLINE void arrivals_load(const struct coop *coop, uint32_t token, char *rows, uint32_t first,
			      struct batch b, struct arrival *arrivals)
{
	const struct kernel_args *args = coop->args;
	const struct pull_tables *tables = &coop->shmem->pull;

	slot_for (p, b) {
		const struct slot slot = slot_of(b, p);
		char *row = rows + (size_t)(tables->row[first + slot.i] * args->row.bytes);
		const struct arrival a = {row_dst_indices(args, row)[slot.k],
					  row_weights(args, row)[slot.k],
					  token + tables->token[first + slot.i]};

		arrivals[lane_turn(p)] = a;
	}
}

/* A narrow coop's warps have several batches each, so they load the next while they deliver one. */
DEV_INLINE void batches_deliver(const struct coop *coop, uint32_t source, uint32_t token,
				char *rows, struct slice s)
{
	const struct route *route = &coop->args->route;
	const bool looks_ahead = BUILD == BUILD_LONG; /* the others lack the registers */
	struct arrival arrivals[LANE_TURNS] = {{0, 0, 0}}, next[LANE_TURNS] = {{0, 0, 0}};
	struct batch b = batch_first(route, 0, s.n);

	if (looks_ahead && b.slots)
		arrivals_load(coop, token, rows, s.offset, b, arrivals);
	ROLLED
	while (b.slots) {
		const struct batch after = batch_next(route, b, s.n);

		if (!looks_ahead)
			arrivals_load(coop, token, rows, s.offset, b, arrivals);
		else if (after.slots)
			arrivals_load(coop, token, rows, s.offset, after, next);
		if (RARELY(!deliver(coop, source, b, arrivals)) && !lane())
			token_refuse(transport_of(coop), coop->shmem->seq, source);
		b = after;
		slot_for (p, b)
			arrivals[lane_turn(p)] = next[lane_turn(p)];
	}
}

/* Delivers a part of the listed tokens. */
DEV_INLINE void pull_part(const struct coop *coop, uint32_t source, uint32_t chunk, uint32_t part,
			  char *head)
{
	const struct kernel_args *args = coop->args;
	const struct pull_tables *tables = &coop->shmem->pull;
	const struct slice s = slice_of(&args->chunk, 0, part, args->schedule.pull_parts,
					bit_count(tables->token_bits));
	const struct array from = buffer_rows(args, head + CHUNK_HEAD_BYTES);
	const uint32_t token = chunk * args->chunk.tokens;
	struct flow flow = flow_of(args, s.n, TO_CALLER);

	batches_deliver(coop, source, token, from.rows, s);
	if (part == 0)
		pull_record_absent(coop, source, token, args->chunk.tokens);
	if (is_in_place(args) && s.n && tables->in_place)
		flow.rows = 0;
	rows_move(flow, &from, &tables->row[s.offset], &tables->moves, args->route.topk);
}

/* In place of a plan, where each source has a fixed section. Each thread has its own result. */
DEV_INLINE bool source_tokens_await(const struct coop *coop, uint32_t source)
{
	if (!is_first_thread())
		return true;
	if (!header_wait(coop, source))
		return false;
	coop->shmem->own.plan[source] = header_from(transport_of(coop), source)->tokens;
	return true;
}

/* Each source sends a first chunk. The short chain has not checked what it says of others. */
DEV_INLINE bool source_has_chunk(const struct coop *coop, uint32_t source, uint32_t chunk)
{
	const struct chunk_layout *layout = &coop->args->chunk;

	if (!has_long_chain(coop->args) && chunk >= layout->buf_slots.n)
		return false;
	return !chunk || chunk * layout->tokens < source_tokens(coop, source);
}

/*
 * Pull: takes this rank's rows from a part of one source's chunk, wherever on the node that lies.
 *
 * Waits for  the chunk's signal, and the plan; with fixed sections, only that source's header
 * Reads      the chunk, and the plan
 * Writes     the caller's rows and small outputs, and the route's receive part
 */
DEV_INLINE bool pull(struct coop *coop, uint32_t source, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	char *head = chunk_from_source(args, source, chunk);
	bool is_listed = false, ok = true;

	if (!(coop->state & HAS_PLAN)) {
		const bool plans = !has_fixed_sections(args);

		is_listed = !chunk && args->schedule.pull_first;
		if (is_listed && is_last_warp())
			ok = pull_list(coop, source, chunk, head);
		ok &= plans ? plan_collect(coop, false) : source_tokens_await(coop, source);
		if (!coop_all(ok))
			return false;
		if (plans)
			plan_sum(coop);
	}
	if (!source_has_chunk(coop, source, chunk))
		return true;
	for (;; is_listed = false) {
		if (!is_listed &&
		    !coop_all(!is_last_warp() || pull_list(coop, source, chunk, head)))
			return false;
		pull_part(coop, source, chunk, part, head);
		chunk += args->schedule.pull_chunks;
		if (has_long_chain(args) || !source_has_chunk(coop, source, chunk))
			return true;
		head = chunk_from_source(args, source, chunk);
		coop_sync();
	}
}

#endif
