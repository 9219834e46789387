/* SPDX-License-Identifier: MIT */
/*
 * Among many nodes few of a source's tokens come to each, so a reduce step has a chunk of several
 * sources. Each has its own slot in a staging ring, but they share the step's items and signals.
 */
#ifndef FERRY_KERNEL_COMBINE_SPARSE_H
#define FERRY_KERNEL_COMBINE_SPARSE_H

#include "kernel/combine/headers.h"
#include "kernel/combine/lots.h"
#include "kernel/combine/reduce.h"

DEV_INLINE bool is_sparse(const struct kernel_args *args)
{
	return args->chunk.step_sources > 1;
}

/*
 * For a warp: waits for all that the step's n-th source needs, and lists its tokens that have a
 * sum here. A rank sum's first part tells the forwarder of the others.
 */
DEV_INLINE bool lot_list(const struct coop *coop, struct reduce_step step, uint32_t nth,
			 bool is_first_part)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const uint32_t token = step.chunk * args->chunk.tokens;
	const uint32_t n = count_within(step.tokens, token, args->chunk.tokens);
	struct lot *lot = &coop->shmem->roster[nth];
	uint32_t own = 0, staged = 0, lenders = 0;

	lot_locate(coop, step.source, token, n, lot);
	lane_for (i, n)
		own |= vote(lot_has_row(&args->route, lot, i), i);
	own = warp_bits(own);
	if (!step_await(coop, step, &lenders))
		return false;
	lane_for (i, n) {
		if (is_node_sum(comm, &step))
			staged |= vote(staged_find(args, step, nth, i, 0).slots, i);
		else if (is_first_part && !has_bit(own, i))
			staged_head(args, step, comm->local_rank, nth)[i] = 0;
	}
	staged = warp_bits(staged);
	if (!lane())
		lot->listed = own | staged;
	return true;
}

/* For a warp: gives a batch's terms the weights of their sources' headers, which the route keeps.
 */
DEV_INLINE void picks_reweigh(const struct coop *coop, struct batch b, const struct pick *picks,
			      struct term *terms)
{
	slot_for (p, b) {
		const struct lot *lot = &coop->shmem->roster[picks[lane_turn(p)].lot];
		struct term *term = &terms[lane_turn(p)];

		term->weight = new_weight(coop->args, lot->source,
					  lot->token + picks[lane_turn(p)].i, slot_of(b, p).k);
		if (term->kept)
			term->kept->weight = term->weight;
	}
}

/* For a warp: lists a batch of the step in shared memory, or lends its rows. */
DEV_INLINE void sparse_batch(const struct coop *coop, struct slice s, struct batch b)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	const struct reduce_step step = coop->shmem->step;
	const bool lends = !is_node_sum(comm, &step) && args->schedule.in_place;
	struct pick picks[LANE_TURNS] = {{0, 0, 0}};
	struct term terms[LANE_TURNS] = {no_term()};
	struct sum places[LANE_TURNS] = {{NULL, 0, 0, 0}};
	uint32_t own = 0;

	terms_pick(coop, s, b, picks, terms);
	if (args->chunk.header_weights)
		picks_reweigh(coop, b, picks, terms);
	terms_add_own(args, b, terms);
	slot_for (p, b)
		own |= vote(terms[lane_turn(p)].kind != TERM_NONE, p);
	own = warp_bits(own);
	slot_for (p, b) {
		const struct pick pick = picks[lane_turn(p)];
		const uint32_t source = coop->shmem->roster[pick.lot].source;
		uint32_t *head = staged_head(args, step, comm->local_rank, pick.lot);
		struct slot slot = slot_of(b, p);

		slot.i = pick.i;
		if (is_node_sum(comm, &step)) {
			node_sum_place(args, source,
				       head_row(args, node_sums_head(args, source, step.chunk), 0),
				       pick.nth, &places[lane_turn(p)]);
			term_add_staged(args, step, pick.lot, slot, coop->shmem->in_place_peers,
					&terms[lane_turn(p)]);
			continue;
		}
		places[lane_turn(p)].to = head_row(args, head, pick.i);
		if (slot.k == 0)
			head[pick.i] = (own & slot.siblings) >> slot.shift;
		if (lends)
			loan_write(comm, places[lane_turn(p)].to, slot.k, terms[lane_turn(p)]);
	}
	if (!lends)
		terms_list_to(coop, s, b, terms, places);
}

DEV_INLINE bool takes_headers(const struct kernel_args *args, struct reduce_step step)
{
	return args->schedule.headers_ride && !step.chunk;
}

/* Those that a node sum takes along: its sources' nodes are in the order of headers. */
DEV_INLINE struct node_span riding_headers(const struct kernel_args *args, struct reduce_step step)
{
	const uint32_t n = takes_headers(args, step) ? args->chunk.step_sources : 0;
	const struct node_span span = {
		step.first_source,
		step.first_source + count_within(comm_of(args)->nodes - 1, step.first_source, n)};

	return span;
}

/* One thread: sends a lot's source its node sums. */
DEV_INLINE void lot_send(const struct coop *coop, uint32_t nth)
{
	const struct kernel_args *args = coop->args;
	const struct reduce_step *step = &coop->shmem->step;
	const struct lot *lot = &coop->shmem->roster[nth];
	const uint32_t rows = bit_count(lot->listed);

	if (step->first_source + nth < riding_headers(args, *step).end)
		put_signal(&args->transport, place_of(comm_of(args), lot->source).link,
			   SIGNAL_HEADER_AND_FIRST, header_seq(coop), 0,
			   row_at(args, 0, 0) + node_sums_bytes(args, rows));
	else
		node_sums_send(coop, lot->source, step->chunk, rows);
}

DEV_INLINE void sparse_end(const struct coop *coop)
{
	const struct shmem *shmem = coop->shmem;
	const bool is_last = step_finishes(coop);

	if (is_node_sum(comm_of(coop->args), &shmem->step) && coop_any(is_last))
		coop_for_from_middle (lot, coop->args->chunk.step_sources)
			lot_send(coop, lot);
	if (is_last)
		ring_slot_pass(coop);
}

/* As reduce(), for a part of the tokens that have a sum. */
DEV_INLINE bool reduce_sparse(struct coop *coop, struct reduce_step step, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const bool node_sum = is_node_sum(comm_of(args), &step);
	struct shmem *shmem = coop->shmem;
	bool ok = true;

	if (node_sum && !await_room(coop, step.chunk))
		return false;
	if (node_sum && !part && takes_headers(args, step))
		headers_begin(coop, riding_headers(args, step));
	if (args->chunk.header_weights)
		headers_gather(coop, false);
	warp_for_from_last (lot, args->chunk.step_sources)
		ok = ok && lot_list(coop, step_of_source(coop, step, lot), lot, !part);
	if (is_first_thread())
		shmem->step = step;
	if (!coop_all(ok))
		return false;
	sum_run_for (
		s, coop,
		roster_part(coop, args->chunk.step_sources, part,
			    node_sum ? args->schedule.node_parts : args->schedule.rank_parts)) {
		batch_for (b, &args->route, 0, s.n)
			sparse_batch(coop, s, b);
		if (IN_FULL(args->call.flags & FERRY_GRADS) || args->schedule.in_place)
			coop_sync();
		if (!args->schedule.in_place || is_node_sum(comm_of(args), &shmem->step))
			sums_run(coop, s, TO_STAGING, NULL, whole_rows());
	}
	sparse_end(coop);
	return true;
}

#endif
