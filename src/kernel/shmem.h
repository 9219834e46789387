/* SPDX-License-Identifier: MIT */
/* The memory that a coop's threads share. */
#ifndef FERRY_KERNEL_SHMEM_H
#define FERRY_KERNEL_SHMEM_H

#include "kernel/flow.h"

/* A run of a route's receive part. */
struct places {
	uint32_t first, n;
};

/* The tokens of one part of a chunk. */
struct slice {
	uint32_t token;	 /* the first */
	uint32_t offset; /* its position in the chunk */
	uint32_t n;
	uint32_t chunk_n; /* all parts' */
};

/* Some of the nodes, by their numbers for header_node(). */
struct node_span {
	uint32_t first, end;
};

/* One chunk of one source, or of several from that one, on its way back: see combine/work.h. */
struct reduce_step {
	uint64_t seq; /* counts the channel's steps, from 1 */
	uint32_t chunk, ring_slot;
	uint32_t forwarder;    /* the local rank whose sources it has */
	uint32_t holder;       /* and the one that makes its node sum: see step_holder() */
	uint32_t first_source; /* its number among those of the forwarder */
	uint32_t source;
	uint32_t tokens; /* all of the source's; 0 if it has no such chunk, or if there is none */
	struct places places; /* of that source */
};

/* Up to 32 consecutive tokens of a source: see roster.h. Each set has a bit for each token. */
struct lot {
	uint32_t source, token;
	uint32_t listed; /* those that the work item is for */
	uint32_t held; /* those that have a row in a pull's slot, or a place in a combine's route */
	uint32_t place; /* a combine's: of the first of those */
};

struct slot_target {
	uint16_t local_rank;
	uint16_t first_expert; /* that counts as 0 at its node */
};

struct pack_tables {
	struct moves moves;
	char *tail[GROUP_SLOTS]; /* of each token's first slot on a node: its row there */
	struct slot_target target[GROUP_SLOTS];
};

struct pull_tables {
	struct moves moves;
	uint32_t in_place;
	/* Of the tokens in hand. */
	uint64_t at[GROUP_TOKENS]; /* from this rank's own buffer */
	uint32_t source[GROUP_TOKENS], token[GROUP_TOKENS], in_rank[GROUP_TOKENS];
	uint16_t sort_key[GROUP_SLOTS];
};

/* For a chunk. See combine/sum.h. */
struct sum_tables {
	struct operand operand[GROUP_SLOTS + BIASES * GROUP_TOKENS];
	struct sum sum[GROUP_TOKENS];
	uint32_t rows_packed; /* into a send buffer */
	uint32_t place[GROUP_TOKENS];
	float grad[GROUP_SLOTS];
	union {
		const float *partial;
		int32_t own_row;
	} grads_in[GROUP_SLOTS];
};

/* A stamped combine's. Its rank sums come first, by source and then token, and then the final. */
struct box_sums {
	struct operand operand[(BOX_RANKS + 1) * BOX_SLOTS];
	struct sum sum[(BOX_RANKS + 1) * BOX_TOKENS];
	uint32_t present[2];	   /* a bit for each rank sum that has terms */
	uint8_t sender[BOX_SLOTS]; /* of each operand of a final sum */
};

/* What a coop of the short chain works out for itself, where those of the long chain share it. */
struct own_route {
	uint32_t plan[SHORT_PLAN_WORDS];
	uint32_t bins[SHORT_BINS];
	uint16_t expert[SHORT_SLOTS];
};

/* What a stamped dispatch has found in its boxes. Tokens go by number, and then by source. */
struct box_arrivals {
	uint64_t dst_index[BOX_RANKS * BOX_SLOTS];
	float weight[BOX_RANKS * BOX_SLOTS];
	struct {
		uint32_t own_slots;
		uint32_t in_rank, copies;
	} token[BOX_TOKENS * BOX_RANKS];
	uint32_t most_tokens;
};

struct shmem {
	uint64_t seq, reduce_steps, swept; /* the channel's, as the call began */
	uint64_t position;		   /* with masks: where the launch stands */
	uint64_t ticket[2]; /* in turn, since the next is drawn while this one is read */
	uint64_t exited, rows_needed;
	uint64_t warp_sums[MAX_WARPS];
	bool failed, unsound; /* the group, and the kept route, as the call began */
	bool behind;	      /* with masks: its route or its send half is of an older view */
	uint32_t route_id, most_tokens, overflow;
	bool planned, is_last_item[2];
	uint8_t mend_answer;
	uint32_t inexact;	 /* the coop's own tile is */
	uint32_t in_place_peers; /* a bit for each local rank that has offered or lent its arrays */
	struct reduce_step step; /* a sum needs nearly all registers, and would spill this */
	struct slice part;	 /* and these */
	struct node_span nodes;
	struct lot roster[ROSTER_LOTS];

	/* Nothing in these outlives a work item. */
	union {
		struct {
			uint32_t bins[COUNT_BINS];
			uint16_t expert[RUN_GROUPS * GROUP_SLOTS];
		} count;
		struct pack_tables pack;
		struct pull_tables pull;
		struct sum_tables sum;
		struct row_ref box_copy[BOX_RANKS * BOX_SLOTS];
		struct box_sums box_sums;
	};

	/* On a GPU, only a coop that has its block to itself has room past COOP_PLAN_WORDS. */
	struct own_route own;
	struct box_arrivals arrivals;

	/* What the ranks of a stamped call have said, once they agree. */
	uint32_t intents[BOX_RANKS]; /* beyond INTENT_STAMPED */
	union {
		struct offer offer; /* with no stride if there is none */
		uint64_t words[OFFER_WORDS];
	} offers[BOX_RANKS];
};

#endif
