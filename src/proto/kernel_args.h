/* SPDX-License-Identifier: MIT */
/* What the host gives the kernels: the group's memory, the route's parts and one call's arguments.
 */
#ifndef FERRY_PROTO_KERNEL_ARGS_H
#define FERRY_PROTO_KERNEL_ARGS_H

#include "proto/builds.h"
#include "proto/host_window.h"
#include <ferry.h>

enum {
	ROUNDS = 4,	   /* rounds that a buffer holds */
	GROUP_TOKENS = 32, /* tokens that one mask covers; no chunk has more */
	MAX_TILES = 32,	   /* token ranges that are counted side by side */
	BIASES = 2,
	BATCH_OPERANDS = 416,	       /* rows that one batch can name: span * (topk + BIASES) */
	MARKS = FERRY_MAX_RANKS + 256, /* ranks and experts that a span can tell apart */
	CHUNK_HEAD_BYTES = 128,	       /* masks, ahead of a chunk's rows */
	FP8_BLOCK = 128,	       /* columns that share a scale */
	NOBODY = UINT16_MAX,
};

/* A GPU divides slowly, so the host finds the inverse of whatever the kernels divide by. */
struct divisor {
	uint32_t n, inverse;
};

struct split {
	uint32_t whole, rest;
};

static inline struct divisor divisor_of(uint32_t n)
{
	struct divisor by = {n, n ? DIV_UP(1U << 31, n) : 0};

	return by;
}

/* p / n and p % n, if p * n is under 2^31 or n is a power of two. */
DEV_INLINE struct split split(uint32_t p, struct divisor by)
{
	struct split s;

	s.whole = (uint32_t)((uint64_t)p * by.inverse >> 31);
	s.rest = p - s.whole * by.n;
	return s;
}

/* ---- The device window: the rank's own memory, mapped by its node ---- */

/* Stays in a channel's `left` once the group has failed, so the last coop learns that for free. */
#define LEFT_FAILED (UINT64_C(1) << 32)

/* A channel's state. It advances on the device, so that graphs can replay a call. */
struct channel {
	alignas(LINE_BYTES) uint64_t round; /* CALL_STEP for each earlier call */
	uint64_t turn;			    /* turns of the staging rings in all earlier calls */
	alignas(LINE_BYTES) uint64_t ticket;
	alignas(LINE_BYTES) uint64_t left;    /* coops that have ended, plus LEFT_FAILED */
	alignas(LINE_BYTES) uint64_t counted; /* tiles */
	alignas(LINE_BYTES) uint64_t planned; /* round + CALL_STEP + the most tokens of a rank */
	alignas(LINE_BYTES) uint64_t consumed[ROUNDS];
	uint64_t parts[MAX_BUF_SLOTS]; /* finished parts of the chunk in each slot */
	uint64_t freed[MAX_BUF_SLOTS]; /* the last turn summed out of each staging slot */
	uint64_t rejoining;	       /* the latest clear that a coop has begun to apply */
	uint64_t rejoined;
};

struct control {
	struct channel channel[CHANNELS];
	alignas(LINE_BYTES) uint64_t posted[MAX_RAILS]; /* descriptors */
	alignas(LINE_BYTES) uint64_t failed;
	uint64_t excluded; /* as the kernels know it */
};

/* What a rank keeps about one rank of its node, itself included. */
struct neighbour {
	alignas(LINE_BYTES) uint64_t progress; /* by the local peer: rounds it has consumed */
	uint64_t staged[MAX_BUF_SLOTS];	       /* by the local peer: the turn in each slot here */
	alignas(LINE_BYTES) uint64_t parts[MAX_BUF_SLOTS]; /* of what this rank stages there */
};

/* Added to the counters's clock, so that a time which lacks a launch's start or end stands out. */
#define COUNTERS_EPOCH (UINT64_C(1) << 61)

/* A rank's profile, in its own memory. */
struct counters {
	uint64_t began, longest_wait_ns; /* of the latest launch */
	alignas(LINE_BYTES) struct ferry_calls operations[FERRY_OPERATIONS][FERRY_SIZE_RANGES];
	uint64_t peer_rows[FERRY_MAX_RANKS], peer_bytes[FERRY_MAX_RANKS];
	uint64_t expert_rows[FERRY_MAX_EXPERTS];
};

/* A rank, seen from this node. */
struct place {
	uint16_t node;
	uint16_t forwarder; /* the local rank that its tokens reach first */
	uint16_t link;	    /* its link at that rank, if it is on another node */
	uint16_t unused;
};

struct node {
	uint16_t first, size; /* its ranks are members[first] and on */
	uint16_t link;	      /* to this rank's forwarder there */
	uint16_t forwarder;   /* that rank */
};

/*
 * The group, seen from one rank. `local` numbers the ranks of its node. With masks every rank is a
 * node, and ranks that map each other's windows have near links, which need no NIC.
 */
struct dev_comm {
	uint32_t rank, ranks, node, nodes, local, locals, links;
	uint32_t num_sources; /* remote ranks that land here */
	uint32_t turns;	      /* 1 + the most that land on any rank of the node */
	uint32_t wires;	      /* the links that have a NIC; they come first */
	uint32_t p2p_rank;    /* this rank's place among the windows that it maps */
	uint32_t traps;	      /* 0, or its turn to trap from 1 */
	uint64_t timeout_ns;
	uint64_t *masks;   /* [ranks] as the kernels know them, then the clears so far; or NULL */
	uint64_t *wait_ns; /* [ranks] the call's own, or NULL */
	struct counters *counters; /* or NULL */

	char *near, *far; /* the node's windows, side by side */
	uint64_t near_bytes;
	uint64_t neighbours_at; /* struct local peer [local][channel] */
	uint64_t ready_at;	/* struct signals [rank][channel]: what this node can pull */
	uint64_t mirrors_at;	/* struct signals [link][channel]: see wait_far() */
	uint64_t buffers_at; /* [local][channel]: its staging ring here, or the rank's own buffer */
	struct host_layout host_layout;
	char *link_buffers; /* the first rank's: in its device window with GPUDirect, else the far
			     */
	uint64_t link_buffers_step;

	const struct place *places; /* [ranks] */
	const struct node *node_at; /* [nodes] */
	const uint16_t *members;    /* [ranks] by node */
	const uint16_t *neighbours; /* [locals] the members of this node */
	const uint16_t *sources; /* [locals][turns] who lands on each: remote ranks, then itself */
	const uint16_t *peers;	 /* [links] ranks */
};

/* ---- Routes ---- */

/* A slot's expert, and its token's position among the source's rows for that rank and expert. */
enum {
	SEAT_NONE = 0x7fff,
	SEAT_RANK_SHIFT = 15,
	SEAT_EXPERT_SHIFT = 37,
};

/* One slot of an own token. The positions in `seat` count from the start of its tile. */
struct pick {
	alignas(16) uint64_t seat;
	float weight;
	uint16_t rank, node;
};

/* One slot of a received token. */
struct cell {
	alignas(8) int32_t row; /* -1 if it is another rank's */
	float weight;
};

struct route_head {
	uint32_t key;		 /* of the description that it was made with */
	uint32_t id;		 /* the same on all ranks, for one making */
	uint32_t most_tokens;	 /* of any rank */
	uint32_t filled;	 /* 1 + the rows of the last dispatch, or 0 */
	uint64_t rows, overflow; /* the largest section, if it exceeds the stride */
};

struct route {
	uint32_t key, tokens, experts, topk, id_bytes, per_expert, align, stride, rows;
	uint32_t share, extra;		      /* experts / ranks, and the remainder */
	uint32_t first_expert, local_experts; /* this rank's */
	uint32_t sections, flags, extent_bytes;
	uint32_t entries; /* tokens that the receive part holds */
	uint32_t direct;  /* max_tokens, if it holds as many for every source; else 0 */
	uint32_t tiles, own_topk;
	uint32_t expert_mask;		  /* experts that are equal under it share a mark */
	struct divisor span, tile_tokens; /* powers of two */
	struct divisor by_topk, by_share[2] /* and one more */, columns, header_columns;

	/* The send part. A column is a source's tokens for this rank, or rows for one expert. */
	struct route_head *head;
	uint32_t *source_tokens; /* [ranks] */
	uint32_t *counts;	 /* [ranks][columns] */
	uint32_t *before;	 /* [ranks + 1][columns] the sum over earlier sources */
	uint32_t *starts;	 /* [sections + 1] */
	uint32_t *tally;	 /* [tiles][ranks + experts] */
	uint32_t *masks;	 /* [spans][nodes] the tokens that go to each node */
	struct pick *picks;	 /* [tokens][topk] */

	/*
	 * The receive part: an entry for each token received, by source and then token. If
	 * `direct`, every token of every source has one, which needs no search.
	 */
	uint32_t *entry_tokens;
	struct cell *cells;  /* [entries][topk] */
	uint8_t *columns_of; /* [rows][topk] with FERRY_SORT_SLOTS: where each slot went */

	int32_t *out_rank_tokens, *out_expert_rows, *out_source_rows, *out_starts;
	void *out_firsts, *out_sizes, *out_needed;
};

/* ---- Calls ---- */

enum call_kind {
	CALL_BARRIER,
	CALL_ROUTE,
	CALL_DISPATCH,
	CALL_ROUTE_AND_DISPATCH,
	CALL_WEIGHTS,
	CALL_COMBINE,
	/* The rest are local. */
	CALL_TALLY,
	CALL_MASK_SET,
	CALL_MASK_QUERY,
	CALL_MASK_RESET,
	CALL_REJOIN, /* does no more than any launch does first after a reset */
};

/* What a launch runs of its call. */
enum call_half {
	HALF_SEND = 1,
	HALF_COMPLETE = 2,
	HALF_BOTH = HALF_SEND | HALF_COMPLETE,
	HALF_SPOIL = 4, /* neither: the host has refused the call, since the group has failed */
	/* Beside the halves. A dispatch whose host waits for the counts takes two launches. */
	HALF_PAUSE = 8,	  /* the first makes the route, and leaves the call unfinished */
	HALF_RESUME = 16, /* the second moves the rows, and sends no header */
};

/* Which end is the caller's array. No call touches that twice, so a cache need not keep it. */
enum {
	FROM_CALLER = 1,
	TO_CALLER = 2,
};

/* What all ranks must agree on. */
enum shape_field {
	SHAPE_KIND,
	SHAPE_MAX_TOKENS,
	SHAPE_EXPERTS,
	SHAPE_TOPK,
	SHAPE_FORMAT,
	SHAPE_DTYPE,
	SHAPE_HIDDEN,
	SHAPE_SCALE_DTYPE,
	SHAPE_SCALE_COUNT,
	SHAPE_SCALE_BYTES,
	SHAPE_FLAGS, /* a combine's, with FLAG_APART */
	SHAPE_ROUTE, /* its id, which the device works out. The host gives the group's part. */
	SHAPE_FIELDS,
	SHAPE_ROW_BYTES = SHAPE_FIELDS, /* only in a fault: `hidden`, where that counts bytes */
};

enum {
	/* `apart` follows from the layout, in which ranks may otherwise differ. */
	FLAG_APART = 1 << 30
};

/* The bits of the weight of a slot that a combine's ids leave out: a NaN that no sum makes. */
#define WEIGHT_DROPPED 0xffa5a5a5U

/*
 * Opens a buffer. A new route's counts follow: [the node's ranks][1 + the most local experts]. So
 * do a combine's new weights, if they are few: [tokens][topk].
 */
struct header {
	alignas(64) uint32_t shape[SHAPE_FIELDS];
	uint32_t tokens, vote;
};

/* Rows and their scales in the caller's memory. Steps are in bytes. */
struct array {
	char *rows, *scales;
	uint64_t row_step, scale_row_step, scale_column_step, scale_section_step;
};

struct kernel_args {
	struct dev_comm view;
	struct route route;
	uint32_t shape[SHAPE_FIELDS];
	uint32_t flags, channel, halves;
	uint32_t fresh;		 /* the call makes the route */
	uint32_t moves;		 /* it has rows to send, or weights */
	uint32_t header_weights; /* a combine's new weights ride in its headers */
	uint32_t vote;

	/* A row in a buffer is its payload, then seats, weights and scales, or gradients. */
	uint32_t payload_bytes, scale_count, scale_bytes;
	uint32_t tail_at, scales_at, row_bytes;
	uint32_t forwards, apart; /* see forward.h */
	uint32_t positions;	  /* rows that a token can have in a slot */
	uint32_t aligned;	  /* the caller's rows start and end on 16-byte boundaries */

	/* A buffer is a header, then slots. These follow from the shape, so all ranks agree. */
	uint32_t header_bytes, slot_bytes, chunk_tokens;
	struct divisor slots, round_chunks;

	/* How this rank spreads the work. Each chunk is cut into parts, by token. */
	struct ferry_calls
		*entry; /* in the counters; beside `coops`, which its users have loaded */
	uint32_t sms, coops, fills;
	uint32_t ahead;	      /* chunks that packs lead pulls by */
	uint32_t lag;	      /* turns that node sums trail stages by */
	uint32_t plans_first; /* there are coops to spare for the waits on headers */
	uint32_t large;	      /* both ends, if its rows are too many for a GPU's cache */
	struct divisor send_parts, sum_parts, recv_parts;
	struct divisor turns, turn_stages, turn_items;
	struct divisor chunk_items[2]; /* in the complete half, without and with rounds */

	const void *ids, *late_ids;   /* the second are a combine's */
	const float *weights, *grads; /* FERRY_ROW_WEIGHTS has its weights in `grads` */
	const char *bias[BIASES];
	uint32_t biases;
	struct array in, out;
	void *out_ids;
	uint32_t out_id_bytes, first_out_id;
	float *out_weights; /* a combine's are gradients */
	int32_t *out_sources, *out_places;
	uint32_t *tallies;
	uint8_t *in_rank;
	int32_t *host_counts; /* tokens by rank, rows by expert */
	uint32_t rank_to_mask;
	int32_t *out_masked, *out_live;
	uint32_t token_bytes; /* for the counters */
	uint32_t missing_rows, send_all;
	int32_t *out_vote;
};

static_assert(FERRY_MAX_EXPERTS <= SEAT_NONE &&
		      FERRY_MAX_TOKENS <= 1 << (SEAT_EXPERT_SHIFT - SEAT_RANK_SHIFT) &&
		      (uint64_t)FERRY_MAX_TOKENS * FERRY_MAX_TOPK <= 1 << (64 - SEAT_EXPERT_SHIFT),
	      "a seat holds any slot");
static_assert(FERRY_MAX_TOKENS < CALL_STEP, "a call has room for a round a token");
static_assert(FERRY_MAX_RANKS <= 1 << IMM_LINK_BITS, "a tag can name any link");
static_assert(GROUP_TOKENS * sizeof(uint32_t) <= CHUNK_HEAD_BYTES, "a head holds a mask a token");

/* The first expert of a rank; also valid for one past the last rank. */
DEV_INLINE uint32_t route_first_expert(const struct route *r, uint32_t rank)
{
	return rank * r->share + MIN(rank, r->extra);
}

/* Tokens that are counted together: as many as a batch has room for. */
DEV_INLINE uint32_t route_span(uint32_t topk)
{
	uint32_t span = GROUP_TOKENS;

	while (span * (topk + BIASES) > BATCH_OPERANDS)
		span /= 2;
	return span;
}

/* The counts of a tally, which the device clears before its steps add to them. */
static inline size_t tally_bins(const struct kernel_args *k)
{
	return (size_t)k->view.ranks + k->view.nodes + k->route.experts;
}

/* A cell below this is the rank's own, and from `rows` on it was dropped. */
DEV_INLINE uint32_t route_limit(const struct route *r)
{
	return IN_FULL(r->flags & FERRY_DROP) ? INT32_MAX : r->rows;
}

/* A route may lack the ranks that were masked, so none outlives a clear. */
DEV_INLINE uint32_t route_key(const struct kernel_args *k)
{
	return k->route.key + (IN_FULL(k->view.masks) ? (uint32_t)k->view.masks[k->view.ranks] : 0);
}

DEV_INLINE uint32_t section_rows(const struct kernel_args *k, uint32_t section)
{
	const struct route *r = &k->route;

	return r->per_expert ? r->before[k->view.ranks * r->columns.n + 1 + section]
			     : r->counts[(size_t)section * r->columns.n];
}

/* Where the last section's tokens end. */
DEV_INLINE uint32_t route_rows_used(const struct kernel_args *k)
{
	const struct route *r = &k->route;

	if (!r->sections)
		return 0;
	return r->starts[r->sections - 1] + section_rows(k, r->sections - 1);
}

/* What is wrong with the kept route that a call names, if anything. */
DEV_INLINE enum fault_code route_fault(const struct kernel_args *k)
{
	const struct route *r = &k->route;
	uint32_t key, filled;

	if (!k->moves || k->fresh)
		return FAULT_NONE;
	/* In a dispatch, another coop may be writing the second. */
	key = r->head->key;
	filled = k->shape[SHAPE_KIND] < CALL_WEIGHTS ? r->rows + 1 : r->head->filled;
	if (key != route_key(k))
		return FAULT_ROUTE;
	if (filled != r->rows + 1)
		return FAULT_UNFILLED;
	if (IN_FULL(k->missing_rows) && route_rows_used(k) > r->rows - k->missing_rows)
		return FAULT_SHORT;
	return FAULT_NONE;
}

/* Whether a call has code that only the full build holds. Masks are the group's to say. */
static inline bool call_needs_full(const struct kernel_args *k)
{
	const struct route *r = &k->route;
	bool extents = r->out_firsts || r->out_sizes || r->out_needed;

	return r->flags || (k->fresh && extents) || k->flags & FERRY_ROW_WEIGHTS ||
	       k->missing_rows || k->out_vote ||
	       (k->late_ids && k->shape[SHAPE_KIND] == CALL_WEIGHTS);
}

DEV_INLINE void number_store(void *numbers, uint32_t bytes, size_t at, int32_t value)
{
	if (bytes == 4)
		((int32_t *)numbers)[at] = value;
	else
		((int64_t *)numbers)[at] = value;
}

/* A slot of this rank's own ids. */
DEV_INLINE int64_t route_id(const struct route *r, const void *ids, uint32_t token, uint32_t slot)
{
	size_t at = (size_t)token * r->own_topk + slot;

	if (slot >= r->own_topk)
		return -1;
	return r->id_bytes == 4 ? ((const int32_t *)ids)[at] : ((const int64_t *)ids)[at];
}

#endif
