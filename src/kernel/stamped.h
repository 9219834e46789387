/* SPDX-License-Identifier: MIT */
/*
 * A stamped call: a few tokens on one node, which travel in the boxes of proto/box.h.
 *
 * No rank knows what the others have, so one that could make such a call tries. It sends its intent
 * and its slots to every rank, and waits for theirs. If all have tried the same call, they all
 * finish it so. Otherwise they all go on with their work lists, as if none had tried.
 *
 * Coops draw the sends by ticket, and the first has the slots. Nobody waits for what a coop does
 * with the rows that come, so that follows from its place.
 */
#ifndef FERRY_KERNEL_STAMPED_H
#define FERRY_KERNEL_STAMPED_H

#include "kernel/batch.h"
#include "kernel/header.h"
#include "kernel/rows.h"

static_assert((int)SHAPE_FIELDS < 32, "the first batch's slots carry the whole shape");

/* What a box has for a slot of a token. */
struct boxed_slot {
	uint64_t dst_index;
	float weight;
	uint32_t tokens; /* all of its source's */
};

DEV_INLINE uint64_t *box_of(const struct transport *t, uint32_t holder, uint32_t sender)
{
	return (uint64_t *)at_holder(&t->comm, holder,
				     t->boxes + (size_t)(sender * CHANNELS * BOX_CELLS));
}

DEV_INLINE uint64_t *box_row(const struct kernel_args *args, uint32_t holder, uint32_t sender,
			     uint32_t token)
{
	return box_of(&args->transport, holder, sender) +
	       (BOX_SLOTS * SLOT_CELLS + token * args->chunk.box_pieces.n * PIECE_CELLS);
}

/* In a combine. A route that has been overwritten must not lead out of a box. */
DEV_INLINE uint32_t boxed_tokens(const struct coop *coop, uint32_t source)
{
	return MIN(source_tokens(coop, source), coop->shmem->most_tokens);
}

/* ---- Beginning ---- */

/* Stamps come round again, so an epoch's first try only empties the boxes that its rank writes. */
DEV_NOINLINE void boxes_sweep(const struct transport *t, uint64_t seq)
{
	thread_for (holder, 0, t->comm.ranks)
		coop_for (i, BOX_CELLS / 2)
			pair_store(box_of(t, holder, t->comm.rank) + 2 * (size_t)i, 0, 0, 0);
	coop_sync();
	if (is_first_thread())
		store_release_sys(&own_channel(t)->swept, seq + 1);
}

/* The first implies the others. Told of them, the compiler drops the code for other cases. */
DEV_INLINE bool may_be_stamped(const struct kernel_args *args)
{
	return stamped_sends(args) && comm_of(args)->nodes == 1 &&
	       comm_of(args)->ranks <= BOX_RANKS && !comm_of(args)->links &&
	       args->call.halves == HALF_BOTH;
}

/*
 * Whether the rank tries, if it has `room` for so many tokens of each. All its coops find the same,
 * unless the group fails.
 */
DEV_INLINE bool stamped_begin(struct coop *coop, uint32_t room)
{
	const struct shmem *shmem = coop->shmem;

	if (!await_room(coop, 0))
		return false;
	if (RARELY(shmem->swept > shmem->seq || (shmem->swept ^ shmem->seq) >= EPOCH_SEQS)) {
		if (ticket_drawn(coop) == 0)
			boxes_sweep(transport_of(coop), shmem->seq);
		return false;
	}
	if (shmem->most_tokens > room)
		return false;
	coop->state |= HAS_INTENT;
	return true;
}

/* True if the coop's ticket is for a send. It then draws the next, and a barrier must follow. */
DEV_INLINE bool send_take(struct coop *coop, uint32_t *nth)
{
	*nth = (uint32_t)ticket_drawn(coop);
	if (*nth >= stamped_sends(coop->args))
		return false;
	ticket_draw(coop, is_spare_thread());
	return true;
}

/* Shares out 0 to n - 1 among the warps of so many coops, of which this is the n-th. */
#define warp_of_coops_for(i, n, nth, coops)                                                        \
	ROLLED                                                                                     \
	for (uint32_t i = warp() * (coops) + (nth); (i) < (n); (i) += WARPS * (coops))

/* ---- Slots. Any one thread may call these. ---- */

DEV_INLINE uint32_t slot_shape(const struct coop *coop, uint32_t p)
{
	return p < SHAPE_FIELDS ? own_shape(coop, p) : coop->args->route.own_topk;
}

/* Every slot of a box must be sent, whatever the tokens. */
DEV_INLINE void slot_post(const struct coop *coop, uint32_t p, uint64_t dst_index, float weight)
{
	const struct transport *t = transport_of(coop);
	const uint32_t stamp = stamp_of(coop->shmem->seq), shape = slot_shape(coop, p);
	uint64_t *cells = box_of(t, 0, t->comm.rank) + (size_t)(p * SLOT_CELLS);

	thread_for (holder, 0, t->comm.ranks) {
		pair_store(cells, stamp, (uint32_t)dst_index, (uint32_t)(dst_index >> 32));
		pair_store(cells + 2, stamp, shape, bits_of(weight));
		cells += t->comm.device.bytes / sizeof(*cells);
	}
}

/* False if the source does not try the same call, or if the group has failed. */
DEV_INLINE bool slot_fetch(const struct coop *coop, uint32_t source, uint32_t p,
			   struct boxed_slot *slot)
{
	const struct transport *t = transport_of(coop);
	const uint64_t *cells = box_of(t, t->comm.rank, source) + (size_t)(p * SLOT_CELLS);
	const uint64_t least = coop->shmem->seq + INTENT_STAMPED;
	const uint32_t stamp = stamp_of(coop->shmem->seq), shape = slot_shape(coop, p);

	ROLLED
	for (uint32_t tries = 0;; tries++) {
		const struct cell_pair index = pair_load(cells), rest = pair_load(cells + 2);
		const struct wait_result intent =
			wait_value(t, &local_peer_of(t, t->comm.rank, source)->intent, least,
				   FAULT_WAIT_HEADER, source);

		slot->dst_index = pair_data(index);
		slot->weight = float_of((uint32_t)rest.second);
		slot->tokens = (uint32_t)(intent.value - least);
		if (intent.outcome != WAIT_DONE || slot->tokens > coop->args->chunk.box_tokens)
			return false;
		if (!(pair_staleness(index, stamp) | pair_staleness(rest, stamp)))
			return (uint32_t)rest.first == shape;
		if (RARELY(tries >= QUICK_SPINS) &&
		    !wait_for(t, cells + tries % SLOT_CELLS, cell_of(stamp, 0), FAULT_WAIT_HEADER,
			      source))
			return false;
	}
}

/* ---- Rows ---- */

DEV_INLINE struct flow flow_of_cells(const struct coop *coop, struct flow flow)
{
	flow.stamp = stamp_of(coop->shmem->seq);
	return flow;
}

/*
 * For a warp whose fetch has failed so many times. It soon waits for each of the n cells in turn,
 * which spares the memory, and has a deadline.
 */
DEV_INLINE bool cells_await(const struct coop *coop, const uint64_t *cells, uint32_t n,
			    uint32_t tries, enum fault_code code, uint32_t sender)
{
	if (tries < QUICK_FETCHES)
		return true;
	return warp_all(lane() || wait_for(transport_of(coop), cells + (n - 1 - tries % n),
					   cell_of(stamp_of(coop->shmem->seq), 0), code, sender));
}

#endif
