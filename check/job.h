/* SPDX-License-Identifier: MIT */
/*
 * A job is one dispatch and combine on all ranks. Its tokens follow from a seed, so any process can
 * work out what any rank must get. The code in check/ serves the tests and ferry_perf, shares
 * nothing with the library but ferry.h, and exits when memory runs out.
 */
#ifndef FERRY_CHECK_JOB_H
#define FERRY_CHECK_JOB_H

#include <ferry.h>
#include <stdbool.h>

#define JOB_ALL_RANKS UINT64_MAX

struct job {
	uint32_t ranks, experts, topk, hidden, max_tokens;
	uint32_t *node_of; /* [ranks] */
	uint32_t *first;   /* [ranks + 1] where each rank's tokens start in the next two */
	int64_t *ids;	   /* [tokens][topk] */
	float *weights;

	uint32_t mirrored_ranks; /* of each node, if job_mirror() has made all like the first */
	uint64_t seed;
	bool plain; /* values are integers from 1 to 7, and experts return them as they are */
	void (*edit)(uint32_t rank, uint32_t token, uint16_t *row); /* optional; changes a token */

	/* As in ferry.h. */
	uint32_t format, scale_count, scale_bytes, layout, align, stride, id_bytes, out_id_bytes;
	uint32_t sum_format, biases;
	uint32_t sums;	    /* 0, FERRY_NO_NODE_SUM, FERRY_SUM_AT_HOME or FERRY_FP8_SUMS */
	float global_scale; /* or 0 for none */
	bool zero_pad, weighted, late_weights, grads, global_ids, all_weights, sorted;

	uint32_t spare_rows; /* beyond those needed */
	uint32_t rows;	     /* if set, every rank has this many instead */
	uint32_t gap_bytes;  /* between rows; a multiple of any value's size */
	bool column_scales;  /* column-major, within each section if there is a stride */
	bool as_nccl;	     /* what FERRY_COMBINE=nccl gives */
	bool tiled_scales;
	bool bare; /* ask for no ids or weights */

	/*
	 * The ranks whose received rows, their scales, and whose answers lie in registered arrays.
	 * Rank r is bit r % 64. With any of them, opening and closing an exchange are collective.
	 */
	uint64_t rows_in_place, scales_in_place, answers_in_place;
	uint32_t array_shift_bytes; /* rank r's start r times this far in; a multiple of 4 */
};

/* Gives a job with ranks, experts and topk its arrays: one node, ids -1 and weights 1. */
void job_alloc(struct job *job, const uint32_t *tokens);
void job_free(struct job *job);

/* Distinct experts for each token, all equally likely, with weights in (0, 1). */
void job_route_evenly(struct job *job, uint64_t seed);

/*
 * Puts the ranks in nodes of so many, and gives each node the first one's tokens and weights. Their
 * experts lie as far after its own. All nodes must have as many experts and tokens.
 */
void job_mirror(struct job *job, uint32_t node_ranks);

static inline uint32_t job_tokens(const struct job *job, uint32_t rank)
{
	return job->first[rank + 1] - job->first[rank];
}

/* Where a token's slots start in `ids` and `weights`. */
static inline size_t job_slots(const struct job *job, uint32_t rank, uint32_t token)
{
	return ((size_t)job->first[rank] + token) * job->topk;
}

/* SplitMix64. */
static inline uint64_t random_next(uint64_t *state)
{
	uint64_t z = *state += 0x9e3779b97f4a7c15;

	z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
	z = (z ^ z >> 27) * 0x94d049bb133111eb;
	return z ^ z >> 31;
}

static inline uint32_t random_below(uint64_t *state, uint32_t n)
{
	return (uint32_t)((random_next(state) >> 32) * n >> 32);
}

/* Bytes that follow from a seed. Returns `to`. */
void *random_fill(void *to, size_t bytes, uint64_t seed);

/* Zeroed host memory, or exit. */
void *host_alloc(size_t bytes);

#endif
