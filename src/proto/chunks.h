/* SPDX-License-Identifier: MIT */
/*
 * How a call's rows lie in a buffer, and how a rank shares out the work on them.
 *
 *   buffer   header | slot 0 | slot 1 | ...
 *   slot     CHUNK_HEAD_BYTES | row 0 | row 1 | ...        (one chunk at a time)
 *   row      payload | dst_index[topk] | weight[topk] | scales       in a dispatch
 *            payload | gradient[topk], if any                        in a combine
 */
#ifndef FERRY_PROTO_CHUNKS_H
#define FERRY_PROTO_CHUNKS_H

#include "proto/route.h"

enum {
	CHUNK_HEAD_BYTES = 128 /* token bits in a dispatch; slot bits in a staging ring */
};

static_assert(GROUP_TOKENS * sizeof(uint32_t) <= CHUNK_HEAD_BYTES, "a head holds a word a row");

/* This and the next follow from the call's shape, so all ranks agree on them. */
struct row_layout {
	uint32_t payload_bytes, scale_count, scale_bytes;
	uint32_t tail_at; /* what follows the payload */
	uint32_t scales_at, bytes;
};

struct chunk_layout {
	uint32_t header_weights; /* a combine's new weights ride in its headers */
	uint32_t forwards;	 /* a combine has no node sums: see combine/forward.h */
	uint32_t slots_apart;	 /* and no rank sums either */
	uint32_t token_rows;	 /* the rows that one token can have in a slot */
	uint32_t header_bytes, slot_bytes;
	uint32_t tokens; /* of a chunk: a power of two */
	struct divisor buf_slots, round_chunks;
};

/*
 * Which end of a copy is the caller's array. No call touches that twice, so no cache need keep it.
 */
enum {
	FROM_CALLER = 1,
	TO_CALLER = 2,
};

/* Each rank's own choice, which changes only the speed. A chunk is cut into parts, by token. */
struct schedule {
	uint32_t sms, coops;
	uint32_t uncached; /* both ends, if the call's rows are too many for a GPU's cache */

	/* A dispatch's. */
	uint32_t fills;	     /* work items that mark the rows which receive nothing */
	uint32_t pack_lead;  /* chunks that packs lead pulls by */
	uint32_t plan_first; /* there are coops to spare for the waits on headers */
	struct divisor pack_parts, pull_parts;

	/* A combine's. */
	uint32_t node_lag; /* reduce steps that node sums trail rank sums by */
	struct divisor rank_parts, node_parts, final_parts;
	struct divisor chunk_steps;
	struct divisor step_rank_items; /* a step's rank sums */
	struct divisor step_items;	/* those, and its node sum */

	/*
	 * The complete half's work items for each chunk, if the call fits its buffers and if not.
	 */
	struct divisor chunk_items, chunk_items_in_rounds;
};

DEV_INLINE uint32_t chunk_buf_slot(const struct chunk_layout *layout, uint32_t chunk)
{
	return divide(chunk, layout->buf_slots).remainder;
}

DEV_INLINE uint32_t chunk_round(const struct chunk_layout *layout, uint32_t chunk)
{
	return divide(chunk, layout->round_chunks).quotient;
}

/* A slot's offset in its buffer. */
DEV_INLINE uint32_t buf_slot_at(const struct chunk_layout *layout, uint32_t buf_slot)
{
	return layout->header_bytes + buf_slot * layout->slot_bytes;
}

#endif
