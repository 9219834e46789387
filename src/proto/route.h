/* SPDX-License-Identifier: MIT */
/* A route as the kernels see it: its shape, and where its tables lie in the caller's two parts. */
#ifndef FERRY_PROTO_ROUTE_H
#define FERRY_PROTO_ROUTE_H

#include "proto/builds.h"
#include "proto/divisor.h"

enum {
	GROUP_TOKENS = 32, /* the most in a token group, which a word of token bits covers */
	MAX_TILES = 32,	   /* ranges of tokens that are counted side by side */
	GROUP_SLOTS = 352, /* and the most slots of its tokens */
	RUN_GROUPS = 4,	   /* the most that a coop counts at once */
	BIASES = 2,
	COUNT_BINS = FERRY_MAX_RANKS + 256, /* ranks and experts that a group's count tells apart */
};

/*
 * A dst_index says where a slot goes. From the lowest bits: its expert, its token's position among
 * those that the source sends to that rank, and its own among the source's rows for that expert.
 * In a regular group's rows, experts count from the receiving node's first: see setup/mirror.h.
 */
enum {
	DST_NO_EXPERT = 0x7fff,
	DST_RANK_SHIFT = 15,
	DST_EXPERT_SHIFT = 37,
};

static_assert(FERRY_MAX_EXPERTS <= DST_NO_EXPERT &&
		      FERRY_MAX_TOKENS <= 1 << (DST_EXPERT_SHIFT - DST_RANK_SHIFT) &&
		      (uint64_t)FERRY_MAX_TOKENS * FERRY_MAX_TOPK <= 1 << (64 - DST_EXPERT_SHIFT),
	      "a dst_index holds any slot");

DEV_INLINE uint32_t dst_expert(uint64_t dst_index)
{
	return (uint32_t)(dst_index & DST_NO_EXPERT);
}

DEV_INLINE uint32_t dst_in_rank(uint64_t dst_index)
{
	return (uint32_t)(dst_index >> DST_RANK_SHIFT) % FERRY_MAX_TOKENS;
}

DEV_INLINE uint32_t dst_in_expert(uint64_t dst_index)
{
	return (uint32_t)(dst_index >> DST_EXPERT_SHIFT);
}

DEV_INLINE uint64_t dst_positions(uint64_t in_rank, uint64_t in_expert)
{
	return in_rank << DST_RANK_SHIFT | in_expert << DST_EXPERT_SHIFT;
}

/* One slot of an own token. The positions in `dst_index` count from the start of its tile. */
struct send_entry {
	alignas(16) uint64_t dst_index;
	float weight;
	uint16_t rank, node; /* NOBODY if it has no expert, or if that rank is masked */
};

/* One slot of a received token. */
struct recv_entry {
	alignas(8) int32_t row; /* -1 if it is another rank's */
	float weight;
};

struct route_head {
	uint32_t key;	      /* of the description that it was made with */
	uint32_t id;	      /* the same on all ranks, for one making */
	uint32_t most_tokens; /* of any rank */
	uint32_t filled;      /* 1 + the rows of the last dispatch, or 0 */
	uint64_t rows;	      /* that it needs */
	uint64_t overflow;    /* the largest section, if it exceeds the stride */
};

struct route {
	uint32_t key, tokens, experts, topk, id_bytes, per_expert, align, stride, rows;
	uint32_t share, extra;		      /* experts / ranks, and the remainder */
	uint32_t first_expert, local_experts; /* this rank's */
	uint32_t first_in_node; /* its first, as the rows that come to its node name it */
	uint32_t sections, flags, extent_bytes;
	uint32_t recv_room;    /* tokens that the receive part holds */
	uint32_t dense_tokens; /* max_tokens, if it holds as many for every source; else 0 */
	uint32_t tiles, own_topk;
	uint32_t batch_tokens;	  /* see kernel/batch.h */
	uint32_t bins;		  /* of a token group: one for each rank, and then the experts' */
	uint32_t expert_bin_mask; /* experts that are equal under it share one of COUNT_BINS */
	struct divisor group_tokens, tile_tokens; /* powers of two */
	struct divisor by_topk, by_own_topk, by_share, by_larger_share;
	/* Counts have a column for a source's tokens, and then one for each local expert's rows. */
	struct divisor columns, header_columns; /* the second suits the rank with most experts */

	uint32_t offsets_at, starts_at, plan_words;
	uint32_t run_tokens; /* whole groups, whose bins a coop has room for */

	/* The send part. */
	struct route_head *head;
	uint32_t *plan;	       /* see plan.h */
	uint32_t *tile_counts; /* [tiles][ranks + experts] what this rank sends */
	uint32_t *token_bits;  /* [token groups][nodes] the tokens for each, if there are several */
	struct send_entry *send_entries; /* [tokens][topk] */

	/*
	 * The receive part has a place for each token received, by source and then token. With
	 * `dense_tokens`, every token of every source has one, which needs no search.
	 */
	uint32_t *recv_tokens;		 /* [recv_room] each one's number at its source */
	struct recv_entry *recv_entries; /* [recv_room][topk] */
	uint8_t *sorted_columns; /* [rows][topk] with FERRY_SORT_SLOTS: where each slot went */

	/* The caller's optional outputs. */
	int32_t *out_rank_tokens, *out_expert_rows, *out_source_rows, *out_starts;
	void *out_firsts, *out_sizes, *out_needed;
	int32_t *out_rank_sums, *out_expert_ends, *out_expert_totals;
	void *out_ids_copy;
	uint32_t rank_period, expert_align;
};

/* With masks, a word follows the head: a stamp of the view that the route suits. */
DEV_INLINE uint64_t *route_view(const struct route *route)
{
	return (uint64_t *)(route->head + 1);
}

/* The first expert of a rank; also valid for one past the last rank. */
DEV_INLINE uint32_t route_first_expert(const struct route *route, uint32_t rank)
{
	return rank * route->share + MIN(rank, route->extra);
}

/* Tokens that are counted together: as many as a coop's tables have room for. */
DEV_INLINE uint32_t route_group_tokens(uint32_t topk)
{
	uint32_t tokens = GROUP_TOKENS;

	while (tokens * topk > GROUP_SLOTS)
		tokens /= 2;
	return tokens;
}

/* A recv_entry's row is this rank's if it is below this. From `rows` on, it was dropped. */
DEV_INLINE uint32_t route_row_limit(const struct route *route)
{
	return IN_FULL(route->flags & FERRY_DROP) ? INT32_MAX : route->rows;
}

DEV_INLINE bool route_has_extents(const struct route *route)
{
	return route->out_firsts || route->out_sizes || route->out_needed;
}

/* An element of this rank's own ids. */
DEV_INLINE int64_t route_id_at(const struct route *route, const void *ids, size_t at)
{
	if (route->id_bytes == 4)
		return ((const int32_t *)ids)[at];
	return ((const int64_t *)ids)[at];
}

DEV_INLINE int64_t route_id(const struct route *route, const void *ids, uint32_t token,
			    uint32_t slot)
{
	if (slot >= route->own_topk)
		return -1;
	return route_id_at(route, ids, (size_t)token * route->own_topk + slot);
}

#endif
