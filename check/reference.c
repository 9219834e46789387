/* SPDX-License-Identifier: MIT */
#include "check/reference.h"
#include "check/rows.h"
#include <stdlib.h>
#include <string.h>

uint32_t reference_first_expert(const struct job *job, uint32_t rank)
{
	uint32_t longer = job->experts % job->ranks;

	return rank * (job->experts / job->ranks) + (rank < longer ? rank : longer);
}

uint32_t reference_owner(const struct job *job, int64_t id)
{
	uint32_t share = job->experts / job->ranks, longer = job->experts % job->ranks;

	if (id < 0)
		return UINT32_MAX;
	return id < reference_first_expert(job, longer) ? (uint32_t)id / (share + 1)
							: ((uint32_t)id - longer) / share;
}

size_t reference_x_bytes(const struct job *job)
{
	return (size_t)job->hidden * ferry_format_info(job->format)->given_bits / 8;
}

size_t reference_payload_bytes(const struct job *job)
{
	return (size_t)job->hidden * ferry_format_info(job->format)->bits / 8;
}

size_t reference_sum_bytes(const struct job *job)
{
	return (size_t)job->hidden * ferry_format_info(job->sum_format)->bits / 8;
}

uint32_t reference_scale_count(const struct job *job)
{
	const struct ferry_format_info *f = ferry_format_info(job->format);

	if (!f->block)
		return job->scale_count;
	return ((job->hidden + f->block - 1) / f->block * f->scale_bits + 31) / 32;
}

uint32_t reference_scale_bytes(const struct job *job)
{
	return job->scale_bytes ? job->scale_bytes : 4;
}

void token_open(struct token *t, const struct job *job)
{
	*t = (struct token){.job = job};
	t->x = host_alloc(reference_x_bytes(job));
	t->payload = host_alloc(reference_payload_bytes(job));
	t->scales = host_alloc((size_t)reference_scale_count(job) * 4);
	t->values = host_alloc(job->hidden * sizeof(float));
	t->answer = host_alloc(job->hidden * sizeof(float));
	t->term = host_alloc(job->hidden * sizeof(float));
	for (int i = 0; i < 3; i++)
		t->sums[i] = host_alloc(job->hidden * sizeof(float));
}

void token_close(struct token *t)
{
	free(t->x);
	free(t->payload);
	free(t->scales);
	free(t->values);
	free(t->answer);
	free(t->term);
	for (int i = 0; i < 3; i++)
		free(t->sums[i]);
}

/* The token of the first node that this one mirrors, or else itself. */
static struct token token_original(const struct token *t)
{
	struct token original = *t;

	if (t->job->mirrored_ranks) {
		original.rank %= t->job->mirrored_ranks;
		original.ids = t->job->ids + job_slots(t->job, original.rank, t->index);
	}
	return original;
}

/* Random bytes that depend on the seed, the token and what they are for. */
static void token_random(const struct token *t, uint32_t purpose, void *to, size_t bytes)
{
	uint64_t state = t->job->seed;

	random_fill(to, bytes,
		    random_next(&state) ^ ((uint64_t)token_original(t).rank << 40 |
					   (uint64_t)t->index << 8 | purpose));
}

/* Magnitudes span 2^-14 to 4, so that a block has FP8 subnormals and sums lose bits. */
static void token_values(const struct token *t, uint32_t purpose, uint16_t *row)
{
	size_t n = t->job->hidden;
	bool plain = t->job->plain;

	token_random(t, purpose, row, n * sizeof(*row));
	for (size_t i = 0; plain && i < n; i++)
		row[i] = bf16_nearest((float)(1 + row[i] % 7));
	for (size_t i = 0; !plain && i < n; i++)
		row[i] = (uint16_t)((row[i] & 0x87ff) + (113 << 7));
}

void token_load(struct token *t, uint32_t rank, uint32_t index)
{
	const struct job *job = t->job;

	t->rank = rank;
	t->index = index;
	t->ids = job->ids + job_slots(job, rank, index);
	t->weights = job->weights + job_slots(job, rank, index);
	if (job->format == FERRY_BYTES)
		token_random(t, 0, t->x, job->hidden);
	else
		token_values(t, 0, t->x);
	if (job->edit)
		job->edit(rank, index, t->x);
	row_widen(t->values, t->x, job->format == FERRY_BYTES ? FERRY_BYTES : FERRY_BF16,
		  job->hidden);
	if (ferry_format_info(job->format)->block) {
		row_quantise(t->values, job->format, job->global_scale ? job->global_scale : 1,
			     t->payload, t->scales, job->hidden);
		return;
	}
	if (job->format == FERRY_FP16 || job->format == FERRY_FP32)
		row_round(t->x, job->format, t->values, 1, job->hidden);
	memcpy(t->payload, t->x, reference_payload_bytes(job));
	token_random(t, 1, t->scales, (size_t)job->scale_count * reference_scale_bytes(job));
}

/* Experts scale a row, each by its own gain. They apply the weights too, unless ferry does. */
const void *token_answer(struct token *t, uint32_t slot)
{
	const struct job *job = t->job;
	uint32_t rank = reference_owner(job, t->ids[slot]);
	bool per_expert = job->layout == FERRY_PER_EXPERT;
	int64_t id = token_original(t).ids[slot];
	float gain = job->plain
			     ? 1
			     : 1 + (float)((per_expert ? id : reference_owner(job, id)) % 13) / 16;
	float weight = 0;

	for (uint32_t other = 0; other < job->topk; other++)
		if (per_expert ? other == slot : reference_owner(job, t->ids[other]) == rank)
			weight += t->weights[other];
	gain *= job->weighted ? 1 : weight;
	row_round(t->answer, job->sum_format, t->values, gain, job->hidden);
	return t->answer;
}

float token_grad(const struct token *t, uint32_t slot)
{
	uint16_t bits;

	token_random(t, 8 + slot, &bits, sizeof(bits));
	return t->ids[slot] < 0 ? 0 : (float)(bits + 1) / 256;
}

const void *token_bias(struct token *t, uint32_t nth)
{
	token_values(t, 2 + nth, t->answer);
	row_widen(t->term, t->answer, FERRY_BF16, t->job->hidden);
	row_round(t->answer, t->job->sum_format, t->term, 1, t->job->hidden);
	return t->answer;
}

static void term_add(struct token *t, float *to, const void *row, float weight)
{
	row_widen(t->term, row, t->job->sum_format, t->job->hidden);
	row_add(to, t->term, weight, t->job->hidden);
}

/* Rounds or quantises a sum, adds it to the next level's, and empties it. */
static void sum_carry(struct token *t, float *to, float *from, bool as_fp8)
{
	const size_t n = t->job->hidden;

	if (as_fp8) {
		row_quantise_sum(from, n);
		row_add(to, from, 1, n);
	} else {
		row_round(t->answer, t->job->sum_format, from, 1, n);
		term_add(t, to, t->answer, 1);
	}
	memset(from, 0, n * sizeof(*from));
}

/* Level 0 is a slot's rank, and level 1 its node. */
static uint32_t slot_part(const struct token *t, uint32_t slot, int level)
{
	uint32_t rank = reference_owner(t->job, t->ids[slot]);

	return level && rank != UINT32_MAX ? t->job->node_of[rank] : rank;
}

static bool slot_is_last(const struct token *t, uint32_t slot, int level)
{
	for (uint32_t later = slot + 1; later < t->job->topk; later++)
		if (slot_part(t, later, level) == slot_part(t, slot, level))
			return false;
	return t->ids[slot] >= 0;
}

static void rank_sum(struct token *t, uint32_t last, float *to)
{
	const struct job *job = t->job;
	bool each_slot = job->weighted || job->layout == FERRY_PER_EXPERT;

	for (uint32_t slot = each_slot ? 0 : last; slot <= last; slot++) {
		float weight = job->weighted ? t->weights[slot] : 1;

		if (slot_part(t, slot, 0) == slot_part(t, last, 0))
			term_add(t, t->sums[0], token_answer(t, slot), weight);
	}
	sum_carry(t, to, t->sums[0], false);
}

static void slots_add(struct token *t, float *to)
{
	for (uint32_t slot = 0; slot < t->job->topk; slot++)
		if (t->ids[slot] >= 0)
			term_add(t, to, token_answer(t, slot),
				 t->job->weighted ? t->weights[slot] : 1);
}

/* Level 1 takes the nodes' sums, and level 0 the ranks'. */
static void parts_add(struct token *t, int level)
{
	for (uint32_t last = 0; last < t->job->topk; last++) {
		if (!slot_is_last(t, last, level))
			continue;
		for (uint32_t slot = 0; slot <= last; slot++)
			if (slot_part(t, slot, level) == slot_part(t, last, level) &&
			    slot_is_last(t, slot, 0))
				rank_sum(t, slot, t->sums[level ? 1 : 2]);
		if (level)
			sum_carry(t, t->sums[2], t->sums[1],
				  t->job->sums == FERRY_FP8_SUMS &&
					  slot_part(t, last, 1) != t->job->node_of[t->rank]);
	}
}

/* As NCCL EP's low latency: experts' rows by slot and fused, or ranks' rows by their first slots.
 */
static void nccl_add(struct token *t, float *to)
{
	const struct job *job = t->job;

	for (uint32_t slot = 0; slot < job->topk; slot++) {
		bool counts = t->ids[slot] >= 0;

		for (uint32_t earlier = 0; job->layout == FERRY_PER_RANK && earlier < slot;
		     earlier++)
			counts &= slot_part(t, earlier, 0) != slot_part(t, slot, 0);
		if (!counts)
			continue;
		row_widen(t->term, token_answer(t, slot), job->sum_format, job->hidden);
		for (uint32_t i = 0; i < job->hidden; i++)
			to[i] = fmaf(t->term[i], job->weighted ? t->weights[slot] : 1, to[i]);
	}
}

void token_combine(struct token *t, void *row)
{
	const struct job *job = t->job;
	const bool by_slot = job->sums == FERRY_SUM_AT_HOME &&
			     (job->weighted || job->layout == FERRY_PER_EXPERT);
	float *first = t->sums[job->as_nccl || by_slot ? 1 : 2];
	bool several = false;

	for (uint32_t rank = 1; rank < job->ranks; rank++)
		several |= job->node_of[rank] != job->node_of[0];
	memset(t->sums[2], 0, job->hidden * sizeof(float));
	for (uint32_t nth = 0; nth < job->biases; nth++)
		term_add(t, first, token_bias(t, nth), 1);
	if (job->as_nccl)
		nccl_add(t, first);
	else if (by_slot)
		slots_add(t, first);
	else
		parts_add(t, several && !(job->sums & ~FERRY_FP8_SUMS));
	/* Such a sum is a part of its own, and so is never -0. */
	if (first != t->sums[2])
		sum_carry(t, t->sums[2], first, false);
	row_round(row, job->sum_format, t->sums[2], 1, job->hidden);
}

size_t reference_remote_copies(const struct job *job, uint32_t rank)
{
	struct token t = {.job = job};
	size_t copies = 0;

	for (uint32_t index = 0; index < job_tokens(job, rank); index++) {
		t.ids = job->ids + job_slots(job, rank, index);
		for (uint32_t slot = 0; slot < job->topk; slot++)
			copies += slot_is_last(&t, slot, 1) &&
				  slot_part(&t, slot, 1) != job->node_of[rank];
	}
	return copies;
}
