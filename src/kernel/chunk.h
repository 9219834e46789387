/* SPDX-License-Identifier: MIT */
/* Chunks: their tokens, their signals, and when their slots may be written again. */
#ifndef FERRY_KERNEL_CHUNK_H
#define FERRY_KERNEL_CHUNK_H

#include "kernel/coop.h"
#include "kernel/transport/credit.h"

/* Of a rank that has `tokens` in all. */
DEV_INLINE struct slice slice_of(const struct chunk_layout *layout, uint32_t chunk, uint32_t part,
				 struct divisor parts, uint32_t tokens)
{
	const uint32_t first = chunk * layout->tokens;
	struct slice s;

	s.chunk_n = count_within(tokens, first, layout->tokens);
	s.offset = divide(part * s.chunk_n, parts).quotient;
	s.token = first + s.offset;
	s.n = divide((part + 1) * s.chunk_n, parts).quotient - s.offset;
	return s;
}

DEV_INLINE uint32_t chunks_of(const struct chunk_layout *layout, uint32_t tokens)
{
	return (tokens + layout->tokens - 1) >> highest_bit(layout->tokens);
}

/* The most that any rank has, once the coop has the plan. */
DEV_INLINE uint32_t call_chunks(const struct coop *coop)
{
	return chunks_of(&coop->args->chunk, coop->shmem->most_tokens);
}

DEV_INLINE uint32_t *chunk_head(const struct kernel_args *args, char *buffer, uint32_t buf_slot)
{
	return (uint32_t *)(buffer + buf_slot_at(&args->chunk, buf_slot));
}

/* A row's offset in its buffer. */
DEV_INLINE uint32_t row_at(const struct kernel_args *args, uint32_t buf_slot, uint32_t row)
{
	return buf_slot_at(&args->chunk, buf_slot) + CHUNK_HEAD_BYTES + row * args->row.bytes;
}

/*
 * The node that gets a rank's n-th header. Its own comes last, since the others' have a wire to
 * cross.
 */
DEV_INLINE uint32_t header_node(const struct dev_comm *comm, uint32_t nth)
{
	return rotate(comm->node, nth + 1, comm->nodes);
}

/* What a header's signal rises to, and what a chunk's does. */
DEV_INLINE uint64_t header_seq(const struct coop *coop)
{
	return coop->shmem->seq + 1;
}

DEV_INLINE uint64_t chunk_seq(const struct coop *coop, uint32_t chunk)
{
	return coop->shmem->seq + 1 + chunk_round(&coop->args->chunk, chunk);
}

/*
 * Waits until whatever last used a chunk's slot has been consumed, in this call or the one before.
 */
DEV_INLINE bool await_room(struct coop *coop, uint32_t chunk)
{
	const struct kernel_args *args = coop->args;
	uint32_t round = has_long_chain(args) ? chunk_round(&args->chunk, chunk) : 0;
	uint32_t rounds = MAX(round + 1, (uint32_t)ROUNDS) - ROUNDS;
	uint64_t seq = coop->shmem->seq + rounds;
	/* This rank's earlier calls ended before this one began. */
	bool own = rounds > 0;

	if (!RARELY(coop->state / CREDITED <= rounds))
		return true;
	coop->state = coop->state % CREDITED + (rounds + 1) * CREDITED;
	return credit_wait(&args->transport, seq, own);
}

/* Whether a later chunk of this call needs a slot of this one's round. */
DEV_INLINE bool round_is_reused(const struct coop *coop, uint32_t chunk)
{
	const struct chunk_layout *layout = &coop->args->chunk;
	uint32_t first = chunk - divide(chunk, layout->round_chunks).remainder;

	return has_long_chain(coop->args) && first + layout->buf_slots.n < call_chunks(coop);
}

/* Counts a work item that has read all it needs of a chunk. */
DEV_INLINE bool chunk_consume(struct coop *coop, uint32_t chunk)
{
	uint32_t round = chunk_round(&coop->args->chunk, chunk);

	if (!round_is_reused(coop, chunk))
		return true;
	/* An item with nothing to read could otherwise count towards the round ROUNDS back. */
	if (!await_room(coop, chunk))
		return false;
	coop_sync();
	if (is_first_thread())
		add_acq_rel_gpu(&own_channel(transport_of(coop))->consumed[round % ROUNDS], 1);
	return true;
}

/*
 * Credit: reports a round as consumed, in a call that outgrows its buffers. Each chunk has this
 * item, but only one of each round does anything: half a round late, so that it seldom has to wait.
 *
 * Waits for  the report of the round before, and the `readers` items of each chunk of this round
 * Writes     this rank's progress, at its local peers and for its proxies
 */
DEV_INLINE bool round_credit(const struct coop *coop, uint32_t at_chunk, uint32_t readers)
{
	const struct transport *t = transport_of(coop);
	const struct chunk_layout *layout = &coop->args->chunk;
	uint32_t each = layout->round_chunks.n, chunk = at_chunk - each / 2;
	uint32_t round = chunk_round(layout, chunk);
	uint64_t *progress = &local_peer_of(t, t->comm.local_rank, t->comm.local_rank)->progress;
	uint64_t *consumed = &own_channel(t)->consumed[round % ROUNDS];
	bool ends_round = at_chunk >= each / 2 && chunk + 1 == (round + 1) * each;

	if (!ends_round || !round_is_reused(coop, chunk))
		return true;
	if (round && !coop_wait_own(t, progress, coop->shmem->seq + round))
		return false;
	if (!coop_wait_own(t, consumed, (uint64_t)each * readers))
		return false;
	if (is_first_thread())
		*consumed = 0;
	coop_sync();
	credit_report(t, coop->shmem->seq + round + 1, false);
	/* This rank's own copy comes last: the next report waits for it, and so cannot overtake. */
	coop_sync();
	if (is_first_thread())
		store_release_gpu(progress, coop->shmem->seq + round + 1);
	return true;
}

#endif
