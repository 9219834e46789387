/* SPDX-License-Identifier: MIT */
/*
 * How a call's rows lie in a buffer, and how a rank shares out the work on them.
 *
 *   buffer   header | slot 0 | slot 1 | ...
 *   slot     CHUNK_HEAD_BYTES | row 0 | row 1 | ...        (one chunk at a time)
 *   row      payload | dst_index[topk] | weight[topk] | scales       in a dispatch
 *            payload | gradient[topk], if any | scales, if FP8       in a combine
 */
#ifndef FERRY_PROTO_CHUNKS_H
#define FERRY_PROTO_CHUNKS_H

#include "proto/route.h"

/*
 * A head has a word for each token of its chunk. In a staging ring, that has the slots it covers.
 */
enum {
	CHUNK_HEAD_BYTES = GROUP_TOKENS * sizeof(uint32_t)
};

/* In a dispatch it is 0 if the node does not want the token, and otherwise has these. */
enum {
	HEAD_RANK_BITS = 24, /* a bit for each local rank that does; those of a large node share */
	HEAD_IN_PLACE =
		1 << 30, /* its payload has gone straight to the ranks that offered arrays */
};

/* This and the next follow from the call's shape, so all ranks agree on them. */
struct row_layout {
	uint32_t payload_bytes, scale_count, scale_bytes;
	uint32_t tail_at; /* what follows the payload */
	uint32_t scales_at, bytes;
};

struct chunk_layout {
	uint32_t header_weights; /* a combine's new weights ride in its headers */
	uint32_t forwards;	 /* a combine has no node sums: see combine/sum.h */
	uint32_t slots_apart;	 /* and no rank sums either */
	uint32_t token_rows;	 /* the rows that one token can have in a slot */
	uint32_t offer_at;	 /* in the header of a dispatch on one node */
	uint32_t header_bytes, slot_bytes;
	uint32_t tokens; /* of a chunk: a power of two */
	struct divisor buf_slots, round_chunks;
	uint32_t riding_tokens; /* the most whose first chunk a dispatch's headers wait for */
	/* A combine's step has a chunk of so many sources, and a staging ring so many steps. */
	uint32_t step_sources;
	struct divisor chunk_steps, ring_steps;
	/* A combine is direct if no rank has more tokens than this: see combine/direct.h. */
	uint32_t direct_tokens, direct_rows, direct_rows_at;
	struct divisor direct_ranks; /* of the largest node */
	/* For a stamped call, in which all ranks have the same `own_topk`: see box.h. */
	uint32_t box_tokens, box_batch_tokens;
	struct divisor box_pieces;
	uint32_t tagged_tokens, tagged_at; /* the most of a rank, and their place in a buffer */
};

/* In a staging ring, a row may have one of these for each slot, in place of their sum. */
struct loan {
	alignas(16) uint64_t at; /* where the slot's row lies among the node's registered arrays */
	float weight;
	uint32_t adds; /* 0 if it is left out */
};

/* A direct combine's rows follow one of these for each batch of each rank of their node. */
struct direct_lot {
	alignas(8) uint32_t first_row;
	uint32_t dropped; /* a bit for each slot whose row is only zeros */
};

/*
 * Which end of a copy is the caller's array. No call touches that twice, so no cache need keep it.
 */
enum {
	FROM_CALLER = 1,
	TO_CALLER = 2,
};

/*
 * How a rank's coops get from a call's arguments to its rows. Peers cannot tell, since the buffers
 * and signals are the same.
 */
enum chain {
	CHAIN_LONG,  /* counts and plans are work items, which others wait for */
	CHAIN_SHORT, /* each coop makes its own: the call is small, and has no rounds */
	CHAIN_LONE,  /* the same in a group of one rank, where no coop waits for another */
};

enum {
	IN_PLACE_RANKS = 32, /* the most on a node whose rows are used in place */
	ROSTER_LOTS = 16,    /* see kernel/roster.h */
	DIRECT_BATCHES = 2,  /* the most that a rank has in a direct combine */
};

/* With less in a rank's own tokens, a copy is quicker than the waits that spare it. */
struct in_place_bytes {
	uint32_t offer, loan;
};

/* The most that a call of the short chain may have. */
enum {
	SHORT_RANKS = 256,
	SHORT_TOKENS = 256,
	SHORT_SLOTS = 2816, /* of those */
	SHORT_BINS = 4096,  /* for all of their groups */
	SHORT_PLAN_WORDS = 2560,
};

enum {
	COOP_PLAN_WORDS = 576 /* that even a narrow coop has room for */
};

/* Each rank's own choice, which changes only the speed. A chunk is cut into parts, by token. */
struct schedule {
	uint32_t chain; /* enum chain */
	uint32_t sms, coops;
	uint32_t one_item_each; /* there are about as many coops as items, or more */
	uint32_t plan_words; /* that each coop has a copy of: none, the sources' tokens, or all */
	uint32_t in_place;   /* local peers write the caller's `out`, or read its `x` */
	uint32_t uncached;   /* both ends, if the call's rows are too many for a GPU's cache */

	/* The lone chain's and a tagged combine's: see kernel/slices.h. */
	uint32_t slice_workers, slice_items, slice_tokens;
	struct divisor slice_shares;

	/* A stamped call's sends, without a fence and then in all. None, unless the rank is to try.
	 */
	uint32_t boxed_sends, stamped_sends;
	uint32_t stamped_offer;			 /* what `in_place` is to a dispatch's work list */
	uint32_t stamped_workers;		 /* that copy the rows of a dispatch's boxes */
	struct divisor send_parts, source_parts; /* of a rank's tokens, if they are tagged */

	/* A dispatch's. */
	uint32_t fixed_sections; /* a received token's row follows from its source's count alone */
	uint32_t early_packs;
	uint32_t fills;	       /* work items that mark the rows which receive nothing */
	uint32_t pack_lead;    /* chunks that packs lead pulls by */
	uint32_t plan_first;   /* there are coops to spare for the waits on headers */
	uint32_t pull_chunks;  /* in the short chain's list; a pull goes on to every so many */
	uint32_t pull_first;   /* the first chunk may come as soon as the headers do */
	uint32_t headers_ride; /* to other nodes, in the writes of the first chunk */
	uint32_t pull_sources; /* that a pull takes together */
	uint32_t chunk_pulls;
	struct divisor pack_parts, pull_parts;

	/* A combine's. */
	uint32_t node_lag; /* reduce steps that node sums trail rank sums by */
	struct divisor rank_parts, node_parts, final_parts;
	/* A part of those two is a share of the columns of a slice. */
	struct divisor node_slices, node_shares, final_slices, final_shares, direct_shares;
	struct divisor header_parts, direct_parts;
	uint32_t direct_node_bits[DIRECT_BATCHES]; /* by batches: a send has 2^this nodes */
	struct divisor step_rank_items;		   /* a step's rank sums */
	struct divisor step_items;		   /* those, and its node sum */

	/*
	 * The complete half's work items for each chunk, if the call fits its buffers and if not.
	 */
	struct divisor chunk_items, chunk_items_in_rounds;
};

/* Only the long chain has more chunks than slots. */
DEV_INLINE uint32_t chunk_buf_slot(const struct chunk_layout *layout, uint32_t chunk)
{
	return HAS_LONG_CHAIN ? divide(chunk, layout->buf_slots).remainder : chunk;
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
