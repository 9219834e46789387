/* SPDX-License-Identifier: MIT */
#include "check/reference.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

float bf16_value(uint16_t bits)
{
	union {
		uint32_t bits;
		float value;
	} as = {(uint32_t)bits << 16};

	return as.value;
}

uint16_t bf16_nearest(float value)
{
	union {
		float value;
		uint32_t bits;
	} as = {value};
	uint32_t kept = as.bits >> 16, rest = as.bits & 0xffff;

	kept += (rest > 0x8000) | ((rest == 0x8000) & kept);
	return isnan(value) ? 0x7fff : (uint16_t)kept;
}

float e4m3_value(uint8_t code)
{
	int exponent = code >> 3 & 15, fraction = code & 7;
	float size = (float)(exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512;

	return (code & 0x7f) == 0x7f ? NAN : (code & 0x80 ? -size : size);
}

uint8_t e4m3_nearest(float value)
{
	/* In units of the smallest code, binade b counts in steps of 2^b from 8 * 2^b. */
	float units = fminf(fabsf(value), 448) * 512;
	int binade = units < 16 ? 0 : ilogbf(units) - 3;

	if (isnan(value))
		return 0x7f;
	return (uint8_t)((signbit(value) ? 0x80 : 0) + 8 * binade +
			 (int)rintf(units / (float)(1 << binade)));
}

uint32_t reference_first_expert(const struct job *job, uint32_t rank)
{
	uint32_t first = 0;

	while (rank--)
		first += job->experts / job->ranks + (rank < job->experts % job->ranks);
	return first;
}

uint32_t reference_owner(const struct job *job, int64_t id)
{
	uint32_t rank = UINT32_MAX;

	while (id >= 0)
		id -= job->experts / job->ranks + (++rank < job->experts % job->ranks);
	return rank;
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

/* Random bytes that depend on the seed, the token and what they are for. */
static void token_random(const struct token *t, uint32_t purpose, void *to, size_t bytes)
{
	uint64_t state = t->job->seed;

	state = random_next(&state) ^ ((uint64_t)t->rank << 40 | (uint64_t)t->index << 8 | purpose);
	state = random_next(&state);
	for (size_t at = 0; at < bytes; at += 8) {
		uint64_t word = random_next(&state);

		if (bytes - at >= 8)
			memcpy((char *)to + at, &word, 8);
		else
			memcpy((char *)to + at, &word, bytes - at);
	}
}

/* Magnitudes span 2^-14 to 4, so that a block has FP8 subnormals and sums lose bits. */
static void token_values(const struct token *t, uint32_t purpose, uint16_t *row)
{
	token_random(t, purpose, row, t->job->hidden * sizeof(*row));
	for (uint32_t i = 0; i < t->job->hidden; i++)
		row[i] = t->job->plain ? bf16_nearest((float)(1 + row[i] % 7))
				       : (uint16_t)((row[i] & 0x87ff) + (113 << 7));
}

static void block_quantise(struct token *t, uint32_t block)
{
	const uint16_t *x = t->x;
	uint32_t first = block * 128,
		 end = first + 128 < t->job->hidden ? first + 128 : t->job->hidden;
	float largest = 1e-4F, scale, factor;
	int power;

	for (uint32_t i = first; i < end; i++)
		if (fabsf(bf16_value(x[i])) > largest)
			largest = fabsf(bf16_value(x[i]));
	largest = fminf(largest, bf16_value(0x7f7f));
	scale = largest * (1.0F / 448);
	factor = 448 / largest;
	power = (int)ceil(log2((double)scale));
	if (t->job->format != FERRY_FP8) {
		scale = ldexpf(1, power);
		factor = ldexpf(1, -power);
	}
	if (t->job->format == FERRY_FP8_UE8M0)
		t->scales[block] = (uint8_t)(power + 127);
	else
		memcpy(t->scales + block * sizeof(scale), &scale, sizeof(scale));
	for (uint32_t i = first; i < end; i++) {
		t->payload[i] = e4m3_nearest(bf16_value(x[i]) * factor);
		t->values[i] = e4m3_value(t->payload[i]) * scale;
	}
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
	for (uint32_t i = 0; i < job->hidden; i++)
		t->values[i] = job->format == FERRY_BYTES ? (float)(t->payload[i] - 128) / 16
							  : bf16_value(((uint16_t *)t->x)[i]);
}

/* Experts scale a row, each by its own gain. They apply the weights too, unless ferry does. */
const uint16_t *token_answer(struct token *t, uint32_t slot)
{
	const struct job *job = t->job;
	uint32_t rank = reference_owner(job, t->ids[slot]);
	bool per_expert = job->layout == FERRY_PER_EXPERT;
	float gain = job->plain ? 1 : 1 + (float)((per_expert ? t->ids[slot] : rank) % 13) / 16;
	float weight = 0;

	for (uint32_t other = 0; other < job->topk; other++)
		if (per_expert ? other == slot : reference_owner(job, t->ids[other]) == rank)
			weight += t->weights[other];
	gain *= job->weighted ? 1 : weight;
	for (uint32_t i = 0; i < job->hidden; i++)
		t->answer[i] = bf16_nearest(t->values[i] * gain);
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

/* Rounds a sum, adds it to the next level's, and empties it. */
static void sum_carry(const struct token *t, float *from, float *to)
{
	for (uint32_t i = 0; i < t->job->hidden; i++) {
		to[i] += bf16_value(bf16_nearest(from[i]));
		from[i] = 0;
	}
}

static void rank_sum(struct token *t, uint32_t last, float *to)
{
	const struct job *job = t->job;
	bool each_slot = job->weighted || job->layout == FERRY_PER_EXPERT;

	for (uint32_t slot = each_slot ? 0 : last; slot <= last; slot++) {
		float weight = job->weighted ? t->weights[slot] : 1;

		if (slot_part(t, slot, 0) != slot_part(t, last, 0))
			continue;
		token_answer(t, slot);
		for (uint32_t i = 0; i < job->hidden; i++)
			t->sums[0][i] += weight * bf16_value(t->answer[i]);
	}
	sum_carry(t, t->sums[0], to);
}

static void slots_add(struct token *t, float *to)
{
	for (uint32_t slot = 0; slot < t->job->topk; slot++) {
		if (t->ids[slot] < 0)
			continue;
		token_answer(t, slot);
		for (uint32_t i = 0; i < t->job->hidden; i++)
			to[i] += (t->job->weighted ? t->weights[slot] : 1) *
				 bf16_value(t->answer[i]);
	}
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
			sum_carry(t, t->sums[1], t->sums[2]);
	}
}

void token_combine(struct token *t, uint16_t *row)
{
	const struct job *job = t->job;
	bool several = false;

	for (uint32_t rank = 0; rank < job->ranks; rank++)
		several |= job->node_of[rank] != job->node_of[0];
	memset(t->sums[2], 0, job->hidden * sizeof(float));
	for (uint32_t nth = 0; nth < job->biases; nth++) {
		token_bias(t, nth, row);
		for (uint32_t i = 0; i < job->hidden; i++)
			t->sums[2][i] += bf16_value(row[i]);
	}
	if (job->sums == FERRY_SUM_AT_HOME && (job->weighted || job->layout == FERRY_PER_EXPERT))
		slots_add(t, t->sums[2]);
	else
		parts_add(t, several && !job->sums);
	for (uint32_t i = 0; i < job->hidden; i++)
		row[i] = bf16_nearest(t->sums[2][i]);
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
