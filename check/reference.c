/* SPDX-License-Identifier: MIT */
#include "check/reference.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

/*
 * A large job's time goes to the functions with this mark. The thread sanitizer cannot start them.
 */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define ROW_LOOP __attribute__((target_clones("avx2", "default"))) static
#else
#define ROW_LOOP static
#endif

ROW_LOOP void row_round(uint16_t *to, const float *from, float gain, size_t n)
{
	for (size_t i = 0; i < n; i++)
		to[i] = bf16_nearest(from[i] * gain);
}

ROW_LOOP void row_add(float *to, const uint16_t *from, float weight, size_t n)
{
	for (size_t i = 0; i < n; i++)
		to[i] += weight * bf16_value(from[i]);
}

/* Rounds a sum, adds it to the next level's, and empties it. */
ROW_LOOP void row_carry(float *restrict to, float *restrict from, size_t n)
{
	for (size_t i = 0; i < n; i++) {
		to[i] += bf16_value(bf16_nearest(from[i]));
		from[i] = 0;
	}
}

/* The largest magnitude that is a number. */
ROW_LOOP float row_largest(const uint16_t *row, size_t n)
{
	int16_t largest = 0;

	for (size_t i = 0; i < n; i++) {
		int16_t size = (int16_t)((row[i] & 0x7fff) > 0x7f80 ? 0 : row[i] & 0x7fff);

		largest = (int16_t)(size > largest ? size : largest);
	}
	return bf16_value((uint16_t)largest);
}

ROW_LOOP void row_quantise(uint8_t *restrict codes, float *restrict values, const uint16_t *row,
			   float factor, float scale, size_t n)
{
	for (size_t i = 0; i < n; i++)
		codes[i] = e4m3_nearest(bf16_value(row[i]) * factor);
	for (size_t i = 0; i < n; i++)
		values[i] = e4m3_value(codes[i]) * scale;
}

/* What a row stands for, if it is BF16 or opaque bytes. */
ROW_LOOP void row_widen(float *restrict to, const void *from, bool bytes, size_t n)
{
	for (size_t i = 0; bytes && i < n; i++)
		to[i] = (float)(((const uint8_t *)from)[i] - 128) / 16;
	for (size_t i = 0; !bytes && i < n; i++)
		to[i] = bf16_value(((const uint16_t *)from)[i]);
}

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
	return (size_t)job->hidden * (job->format == FERRY_BYTES ? 1 : 2);
}

size_t reference_payload_bytes(const struct job *job)
{
	return (size_t)job->hidden * (job->format == FERRY_BF16 ? 2 : 1);
}

uint32_t reference_scale_count(const struct job *job)
{
	if (job->format == FERRY_FP8_UE8M0)
		return (job->hidden + 511) / 512;
	return job->format >= FERRY_FP8 ? (job->hidden + 127) / 128 : job->scale_count;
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
	t->answer = host_alloc(job->hidden * sizeof(uint16_t));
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

static void block_quantise(struct token *t, uint32_t block)
{
	uint32_t first = block * 128, left = t->job->hidden - first, n = left < 128 ? left : 128;
	const uint16_t *x = (uint16_t *)t->x + first;
	float largest = fminf(fmaxf(row_largest(x, n), 1e-4F), bf16_value(0x7f7f));
	float scale = largest * (1.0F / 448), factor = 448 / largest;
	int power = (int)ceil(log2((double)scale));

	if (t->job->format != FERRY_FP8) {
		scale = ldexpf(1, power);
		factor = ldexpf(1, -power);
	}
	if (t->job->format == FERRY_FP8_UE8M0)
		t->scales[block] = (uint8_t)(power + 127);
	else
		memcpy(t->scales + block * sizeof(scale), &scale, sizeof(scale));
	row_quantise(t->payload + first, t->values + first, x, factor, scale, n);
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
	if (job->format >= FERRY_FP8) {
		for (uint32_t block = 0; block * 128 < job->hidden; block++)
			block_quantise(t, block);
		return;
	}
	memcpy(t->payload, t->x, reference_payload_bytes(job));
	token_random(t, 1, t->scales, (size_t)job->scale_count * reference_scale_bytes(job));
	row_widen(t->values, t->x, job->format == FERRY_BYTES, job->hidden);
}

/* Experts scale a row, each by its own gain. They apply the weights too, unless ferry does. */
const uint16_t *token_answer(struct token *t, uint32_t slot)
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
	row_round(t->answer, t->values, gain, job->hidden);
	return t->answer;
}

float token_grad(const struct token *t, uint32_t slot)
{
	uint16_t bits;

	token_random(t, 8 + slot, &bits, sizeof(bits));
	return t->ids[slot] < 0 ? 0 : (float)(bits + 1) / 256;
}

void token_bias(const struct token *t, uint32_t nth, uint16_t *row)
{
	token_values(t, 2 + nth, row);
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
			row_add(t->sums[0], token_answer(t, slot), weight, job->hidden);
	}
	row_carry(to, t->sums[0], job->hidden);
}

static void slots_add(struct token *t, float *to)
{
	for (uint32_t slot = 0; slot < t->job->topk; slot++)
		if (t->ids[slot] >= 0)
			row_add(to, token_answer(t, slot), t->job->weighted ? t->weights[slot] : 1,
				t->job->hidden);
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
			row_carry(t->sums[2], t->sums[1], t->job->hidden);
	}
}

void token_combine(struct token *t, uint16_t *row)
{
	const struct job *job = t->job;
	bool several = false;

	for (uint32_t rank = 1; rank < job->ranks; rank++)
		several |= job->node_of[rank] != job->node_of[0];
	memset(t->sums[2], 0, job->hidden * sizeof(float));
	for (uint32_t nth = 0; nth < job->biases; nth++) {
		token_bias(t, nth, row);
		row_add(t->sums[2], row, 1, job->hidden);
	}
	if (job->sums == FERRY_SUM_AT_HOME && (job->weighted || job->layout == FERRY_PER_EXPERT))
		slots_add(t, t->sums[2]);
	else
		parts_add(t, several && !job->sums);
	row_round(row, t->sums[2], 1, job->hidden);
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
