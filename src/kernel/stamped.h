/* SPDX-License-Identifier: MIT */
/*
 * A stamped call: a decode on one node, by the boxes of proto/box.h. If no rank has more than a
 * few tokens, they travel in the boxes. Otherwise they go by the buffers, and the boxes have tags.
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
	uint32_t intent; /* its source's, beyond INTENT_STAMPED */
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
	       (BOX_ROWS_AT + token * args->chunk.box_pieces.n * PIECE_CELLS);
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

/* It holds for any stamped call. Told of it, the compiler drops the code for other cases. */
DEV_INLINE bool may_be_stamped(const struct kernel_args *args)
{
	return comm_of(args)->nodes == 1 && comm_of(args)->ranks <= BOX_RANKS &&
	       !comm_of(args)->links && args->call.halves == HALF_BOTH;
}

/* Finds out whether the rank tries. All its coops find the same, unless the group fails. */
DEV_INLINE void stamped_begin(struct coop *coop)
{
	const struct shmem *shmem = coop->shmem;

	if (!await_room(coop, 0))
		return;
	if (RARELY(shmem->swept > shmem->seq || (shmem->swept ^ shmem->seq) >= EPOCH_SEQS)) {
		if (ticket_drawn(coop) == 0)
			boxes_sweep(transport_of(coop), shmem->seq);
	} else if (shmem->most_tokens <= coop->args->chunk.tagged_tokens) {
		coop->state |= HAS_INTENT | TRIES;
	}
}

DEV_INLINE bool is_trying(const struct coop *coop)
{
	return coop->state & TRIES;
}

/*
 * True if the coop's ticket is for one of the sends before `end`. It then draws the next, and a
 * barrier must follow.
 */
DEV_INLINE bool send_take(struct coop *coop, uint32_t end, uint32_t *nth)
{
	*nth = (uint32_t)ticket_drawn(coop);
	if (*nth >= end)
		return false;
	ticket_draw(coop, is_spare_thread());
	return true;
}

/* The sends whose cells need no fence come first. */
#define boxed_send_for(nth, coop)                                                                  \
	ROLLED                                                                                     \
	for (uint32_t nth; send_take(coop, (coop)->args->schedule.boxed_sends, &(nth)); coop_sync())

/* The same as send_take() for the others, which count from 0. */
DEV_INLINE bool tagged_send_take(struct coop *coop, uint32_t *nth)
{
	const bool is_send = send_take(coop, coop->args->schedule.stamped_sends, nth);

	*nth -= coop->args->schedule.boxed_sends;
	return is_send;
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
		slot->intent = (uint32_t)(intent.value - least);
		if (intent.outcome != WAIT_DONE || slot->intent > TAGGED_TOKENS)
			return false;
		if (!(pair_staleness(index, stamp) | pair_staleness(rest, stamp)))
			return (uint32_t)rest.first == shape;
		if (RARELY(tries >= QUICK_SPINS) &&
		    !wait_for(t, cells + tries % SLOT_CELLS, cell_of(stamp, 0), FAULT_WAIT_HEADER,
			      source))
			return false;
	}
}

/* A barrier, which says whether all ranks try the same call. If not, the coop gives up. */
DEV_INLINE bool ranks_agree(struct coop *coop)
{
	const struct dev_comm *comm = comm_of(coop->args);
	bool agrees = is_trying(coop);

	coop_for_from_last (nth, coop->state & HAS_AGREED ? 0 : comm->ranks * 32) {
		const uint32_t source = nth / 32, p = nth % 32;
		struct boxed_slot slot;

		agrees = agrees && slot_fetch(coop, source, p, &slot);
		if (agrees && !p)
			coop->shmem->intents[source] = slot.intent;
		if (agrees && !coop->stages && p < OFFER_WORDS && source != comm->rank)
			coop->shmem->offers[source].words[p] = slot.dst_index;
	}
	agrees = coop_all(agrees);
	coop->state = agrees ? coop->state | HAS_AGREED : coop->state & ~TRIES;
	return agrees;
}

/* The same, with no barrier if the coop knows it. Its first warp may be at a fence. */
DEV_INLINE bool ranks_have_agreed(struct coop *coop)
{
	return coop->state & HAS_AGREED || ranks_agree(coop);
}

/* ---- Single cells. Any one thread may call these. ---- */

/* A word needs no fence, since it vouches for nothing else. */
DEV_INLINE void word_post(const struct coop *coop, uint32_t holder, uint32_t nth, uint32_t word)
{
	const struct transport *t = transport_of(coop);

	store_after_reads_sys(box_of(t, holder, t->comm.rank) + (BOX_WORDS_AT + nth),
			      cell_of(stamp_of(coop->shmem->seq), word));
}

/* After a barrier. A tag vouches for the whole coop's writes. */
DEV_INLINE void tag_post(const struct coop *coop, uint32_t holder, uint32_t token, uint32_t tag)
{
	const struct transport *t = transport_of(coop);

	store_release_sys(box_of(t, holder, t->comm.rank) + (BOX_TAGS_AT + token),
			  cell_of(stamp_of(coop->shmem->seq), tag));
}

/* Once the ranks agree: waits for the cell `at` of a sender's box. False if the group has failed.
 */
DEV_INLINE bool cell_fetch(const struct coop *coop, uint32_t sender, uint32_t at,
			   enum fault_code code, uint32_t *data)
{
	const struct transport *t = transport_of(coop);
	const struct wait_result seen =
		wait_value(t, box_of(t, t->comm.rank, sender) + at,
			   cell_of(stamp_of(coop->shmem->seq), 0), code, sender);

	*data = (uint32_t)seen.value;
	return seen.outcome == WAIT_DONE;
}

/* ---- Rows ---- */

/* In the buffer that `writer` fills at `holder`. */
DEV_INLINE char *tagged_row(const struct kernel_args *args, uint32_t holder, uint32_t writer,
			    uint32_t token)
{
	return buffer_local(&args->transport, holder, writer) +
	       (args->chunk.tagged_at + token * args->row.bytes);
}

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
