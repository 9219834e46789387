/* SPDX-License-Identifier: MIT */
/* What ferry.h promises, worked out for one token at a time in one process. */
#ifndef FERRY_CHECK_REFERENCE_H
#define FERRY_CHECK_REFERENCE_H

#include "check/job.h"
#include "check/numbers.h"

/* One token, at each stage of its trip. */
struct token {
	const struct job *job;
	uint32_t rank, index;
	const int64_t *ids;
	const float *weights;
	void *x;		   /* as it is sent */
	uint8_t *payload, *scales; /* as it arrives */
	float *values;		   /* what those stand for */
	float *sums[3];		   /* for a rank, a node and the token */
	void *answer;
	float *term;
};

uint32_t reference_first_expert(const struct job *job, uint32_t rank);
uint32_t reference_owner(const struct job *job, int64_t id); /* UINT32_MAX for -1 */

/* The sizes of a token as it is sent and as it arrives, and its scales as it arrives. */
size_t reference_x_bytes(const struct job *job);
size_t reference_payload_bytes(const struct job *job);
uint32_t reference_scale_count(const struct job *job);
uint32_t reference_scale_bytes(const struct job *job);

/* Of an answer, a bias or a sum. */
size_t reference_sum_bytes(const struct job *job);

/* The pairs of a token of this rank and another node that wants it. */
size_t reference_remote_copies(const struct job *job, uint32_t rank);

void token_open(struct token *t, const struct job *job);
void token_close(struct token *t);

/* Becomes the given token of a rank. */
void token_load(struct token *t, uint32_t rank, uint32_t index);

/* The row that comes back for a slot: from its expert, or from its rank if rows are per rank. */
const void *token_answer(struct token *t, uint32_t slot);

float token_grad(const struct token *t, uint32_t slot);
const void *token_bias(struct token *t, uint32_t nth);
void token_combine(struct token *t, void *row);

#endif
