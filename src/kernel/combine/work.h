/* SPDX-License-Identifier: MIT */
/*
 * The work list of a combine, as a pure function of a ticket.
 *
 * A token's answers are added up at three levels: each rank's own rows; those sums, at the node's
 * forwarder for the token's source; and the nodes' sums, at the source. With one node the last two
 * are the same.
 *
 * A reduce step is one chunk of the n-th run of sources of each local rank. Steps are numbered by
 * chunk, and then by n. The items that go with step s are:
 *
 *   reduce(s)  this rank's sums of step s, for each local peer; its node sum of step s - node_lag
 *
 * With masks, a rank that has inherited seats makes their node sums with its own.
 *
 *   send       the headers; agree with the node;
 *              reduce(s) for the steps whose chunks fit the buffers
 *   complete   agree with all; then for each chunk i:
 *              final sum i; credit; reduce(s) for the steps of chunk i + buf_slots / 2
 *
 * A direct combine has no steps. It agrees in its send half if it has new weights to keep.
 *
 *   send       a send for each run of nodes, with their headers
 *   complete   agree with all; a sum for each own token
 *
 * As in a dispatch, an item waits only for items that come earlier in this order.
 */
#ifndef FERRY_KERNEL_COMBINE_WORK_H
#define FERRY_KERNEL_COMBINE_WORK_H

#include "kernel/chunk.h"

/* Bits, as a dispatch's are. */
enum combine_action {
	COMBINE_END,
	COMBINE_SKIP = 1 << 0,
	COMBINE_SEND_HEADERS = 1 << 1, /* `index` is a part */
	COMBINE_AGREE_NODE = 1 << 2,
	COMBINE_AGREE_ALL = 1 << 3,
	COMBINE_REDUCE = 1 << 4,       /* the step's forwarder: a node sum if that is this rank */
	COMBINE_REDUCE_FINAL = 1 << 5, /* a chunk */
	COMBINE_CREDIT = 1 << 6,       /* a chunk */
	COMBINE_DIRECT_SEND = 1 << 7,  /* a run of nodes */
	COMBINE_DIRECT_SUM = 1 << 8,   /* a token */
};

struct combine_item {
	enum combine_action action;
	uint32_t index, part;
	uint64_t step;
};

DEV_INLINE struct combine_item combine_item(enum combine_action action, uint32_t index,
					    uint32_t part)
{
	struct combine_item item = {action, index, part, 0};

	return item;
}

/*
 * Of a call's chunks, those that pass through buffers. On one node, sums go straight to the output.
 */
DEV_INLINE uint32_t combine_buffered_chunks(const struct kernel_args *args, uint32_t chunks)
{
	return comm_of(args)->nodes > 1 ? chunks : 0;
}

DEV_INLINE bool combine_has_rounds(const struct kernel_args *args, uint32_t chunks)
{
	return has_long_chain(args) &&
	       combine_buffered_chunks(args, chunks) > args->chunk.buf_slots.n;
}

DEV_INLINE uint64_t combine_steps(const struct kernel_args *args, uint32_t chunks)
{
	return narrowed((uint64_t)chunks * args->chunk.chunk_steps.n);
}

/* The steps of the send half. */
DEV_INLINE uint64_t combine_early_steps(const struct kernel_args *args, uint32_t chunks)
{
	return combine_steps(args,
			     combine_has_rounds(args, chunks) ? args->chunk.buf_slots.n : chunks);
}

/* The n-th item of reduce(step), in a half that has the steps from `first` up to `end`. */
DEV_INLINE struct combine_item combine_reduce_item(const struct kernel_args *args, uint64_t step,
						   uint32_t nth, uint64_t first, uint64_t end)
{
	const struct dev_comm *comm = comm_of(args);
	const struct schedule *schedule = &args->schedule;
	struct combine_item item = {COMBINE_REDUCE, comm->local_rank, 0, step};

	if (nth < schedule->step_rank_items.n) {
		struct division at = divide(nth, schedule->rank_parts);

		item.index = rotate(comm->local_rank, at.quotient + 1, comm->local_ranks);
		item.part = at.remainder;
	} else {
		item.step -= schedule->node_lag;
		item.part = nth - schedule->step_rank_items.n;
	}
	if (has_long_chain(args) && (item.step < first || item.step >= end))
		item.action = COMBINE_SKIP;
	return item;
}

/*
 * The send half's reduce items have no gaps: first come `lag` steps with only their rank sums, then
 * whole steps, and last as many with only a node sum.
 */
DEV_INLINE struct combine_item combine_early_reduce_item(const struct kernel_args *args,
							 uint64_t steps, uint64_t nth)
{
	const struct schedule *schedule = &args->schedule;
	const uint64_t lag = MIN(schedule->node_lag, steps);
	const uint64_t leading = narrowed(lag * schedule->step_rank_items.n);
	const uint64_t whole = narrowed((steps - lag) * schedule->step_items.n);
	struct divisor each = schedule->step_rank_items;
	uint64_t first_step = 0;
	uint32_t first_item = 0;
	struct division at;

	if (nth >= narrowed(leading + whole)) {
		nth -= leading + whole;
		each = schedule->node_parts;
		first_step = steps - lag + schedule->node_lag;
		first_item = schedule->step_rank_items.n;
	} else if (nth >= leading) {
		nth -= leading;
		each = schedule->step_items;
		first_step = lag;
	}
	at = divide_long(nth, each);
	return combine_reduce_item(args, first_step + at.quotient, first_item + at.remainder, 0,
				   steps);
}

DEV_INLINE struct combine_item combine_complete_item(const struct kernel_args *args,
						     uint32_t chunks, uint64_t nth)
{
	const struct schedule *schedule = &args->schedule;
	struct divisor each = schedule->chunk_items;
	struct division at;
	uint32_t chunk, in_chunk;
	uint64_t step;

	if (nth == 0)
		return combine_item(COMBINE_AGREE_ALL, 0, 0);
	nth--;
	if (combine_has_rounds(args, chunks))
		each = schedule->chunk_items_in_rounds;
	if (nth >= (uint64_t)chunks * each.n)
		return combine_item(COMBINE_END, 0, 0);
	at = divide_long(nth, each);
	chunk = at.quotient;
	in_chunk = at.remainder;

	if (!has_long_chain(args) || in_chunk < schedule->final_parts.n)
		return combine_item(COMBINE_REDUCE_FINAL, chunk, in_chunk);
	if (in_chunk == schedule->final_parts.n)
		return combine_item(COMBINE_CREDIT, chunk, 0);
	at = divide_long(in_chunk - schedule->final_parts.n - 1, schedule->step_items);
	step = combine_steps(args, chunk + args->chunk.buf_slots.n / 2) + at.quotient;
	return combine_reduce_item(args, step, at.remainder, combine_early_steps(args, chunks),
				   combine_steps(args, chunks));
}

/* `chunks` is the most that any rank has, which the route knows. */
DEV_INLINE struct combine_item combine_item_at(const struct kernel_args *args, uint32_t halves,
					       uint32_t chunks, uint64_t ticket)
{
	const struct dev_comm *comm = comm_of(args);
	uint64_t nth = ticket;

	if (halves & HALF_SEND) {
		const uint32_t headers = args->schedule.header_parts.n;
		const uint64_t steps = combine_early_steps(args, chunks);
		const uint64_t reduces = narrowed(steps * args->schedule.step_items.n);

		if (nth < headers)
			return combine_item(COMBINE_SEND_HEADERS, (uint32_t)nth, 0);
		nth -= headers;
		if (comm->local_ranks > 1) {
			if (nth == 0)
				return combine_item(COMBINE_AGREE_NODE, 0, 0);
			nth--;
		}
		if (narrowed(nth) < reduces)
			return combine_early_reduce_item(args, steps, narrowed(nth));
		nth -= reduces;
	}
	if (halves & HALF_COMPLETE && comm->nodes > 1)
		return combine_complete_item(args, chunks, nth);
	return combine_item(COMBINE_END, 0, 0);
}

/* A direct send has 2^this nodes. */
DEV_INLINE uint32_t direct_node_bits(const struct kernel_args *args, uint32_t most_tokens)
{
	return args->schedule.direct_node_bits[most_tokens > args->route.batch_tokens];
}

DEV_INLINE struct combine_item direct_item_at(const struct kernel_args *args, uint32_t halves,
					      uint32_t most_tokens, uint32_t nth)
{
	const uint32_t agreeing_half = args->chunk.header_weights ? HALF_SEND : HALF_COMPLETE;
	const uint32_t agreements = halves & agreeing_half ? 1 : 0;

	if (halves & HALF_SEND) {
		const uint32_t runs =
			((comm_of(args)->nodes - 1) >> direct_node_bits(args, most_tokens)) + 1;
		const struct division at = divide(nth, args->schedule.direct_parts);

		if (at.quotient < runs)
			return combine_item(COMBINE_DIRECT_SEND, at.quotient, at.remainder);
		nth -= runs * args->schedule.direct_parts.n;
	}
	if (nth < agreements)
		return combine_item(COMBINE_AGREE_ALL, 0, 0);
	nth -= agreements;
	if (halves & HALF_COMPLETE && nth < args->route.tokens * args->schedule.direct_shares.n)
		return combine_item(COMBINE_DIRECT_SUM,
				    divide(nth, args->schedule.direct_shares).quotient, nth);
	return combine_item(COMBINE_END, 0, 0);
}

#endif
