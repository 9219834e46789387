/* SPDX-License-Identifier: MIT */
/* Lays the reference's tokens out as one rank must see them. */
#include "check/exchange.h"
#include "check/reference.h"
#include <stdlib.h>
#include <string.h>

static bool per_expert(const struct exchange *x)
{
	return x->job->layout == FERRY_PER_EXPERT;
}

/* The local number of an expert, or -1. */
static int64_t local_id(const struct exchange *x, int64_t id)
{
	id -= x->first_expert;
	return id >= 0 && id < x->local_experts ? id : -1;
}

static char *want_at(const struct exchange *x, enum buffer_id id, size_t row)
{
	return x->buffers[id].want + row * x->buffers[id].row_bytes;
}

static void want_put(const struct exchange *x, enum buffer_id id, size_t row, size_t column,
		     const void *from, size_t bytes)
{
	if (x->buffers[id].rows && x->buffers[id].row_bytes)
		memcpy(want_at(x, id, row) + column * bytes, from, bytes);
}

static void want_id(const struct exchange *x, enum buffer_id id, size_t row, size_t column,
		    int64_t value)
{
	int32_t narrow = (int32_t)value;

	if ((id == OUT_IDS && x->job->out_id_bytes ? x->job->out_id_bytes : x->job->id_bytes) == 4)
		want_put(x, id, row, column, &narrow, sizeof(narrow));
	else
		want_put(x, id, row, column, &value, sizeof(value));
}

static void want_tiled_scales(const struct exchange *x, size_t row, const uint8_t *scales)
{
	const size_t stride = x->job->stride, words = reference_scale_count(x->job);
	const size_t r =
		stride ? row / stride * exchange_scale_rows(x->job, stride) + row % stride : row;

	for (size_t w = 0; w < words; w++)
		want_put(x, OUT_SCALES, 0, ((r / 128 * words + w) * 32 + r % 32) * 4 + r % 128 / 32,
			 scales + 4 * w, 4);
}

static void want_scales(const struct exchange *x, enum buffer_id id, struct ferry_strides s,
			size_t row, const uint8_t *scales)
{
	size_t bytes = reference_scale_bytes(x->job), count = reference_scale_count(x->job);
	size_t at = s.section ? row / x->job->stride * s.section + row % x->job->stride : row;

	if (id == OUT_SCALES && x->job->tiled_scales) {
		want_tiled_scales(x, row, scales);
		return;
	}
	for (size_t i = 0; i < count; i++)
		want_put(x, id, 0, s.column ? at + i * s.column : row * count + i,
			 scales + i * bytes, bytes);
}

void expect_sections(struct exchange *x)
{
	const struct job *job = x->job;
	uint32_t align = job->align ? job->align : 1;

	memset(x->section_rows, 0, x->sections * sizeof(*x->section_rows));
	for (uint32_t source = 0; source < job->ranks; source++) {
		for (uint32_t token = 0; token < job_tokens(job, source); token++) {
			bool any = false;

			for (uint32_t slot = 0; slot < job->topk; slot++) {
				int64_t id =
					local_id(x, job->ids[job_slots(job, source, token) + slot]);

				if (id >= 0 && (per_expert(x) || !any))
					x->section_rows[per_expert(x) ? id : source]++;
				any |= id >= 0;
			}
		}
	}
	for (uint32_t i = 0; i < x->sections; i++)
		x->starts[i + 1] = x->starts[i] +
				   (job->stride ? job->stride
						: (x->section_rows[i] + align - 1) / align * align);
}

/* With late weights the dispatch carries others, which the combine must not use. */
static float early_weight(const struct token *t, uint32_t slot)
{
	return t->weights[slot] + (t->job->late_weights ? 1.0F : 0.0F);
}

static void expect_own(const struct exchange *x, struct token *t)
{
	const struct job *job = x->job;

	for (uint32_t slot = 0; slot < job->topk; slot++) {
		float weight = early_weight(t, slot), grad = token_grad(t, slot);

		want_id(x, IN_IDS, t->index, slot, t->ids[slot]);
		want_put(x, IN_WEIGHTS, t->index, slot, &weight, sizeof(weight));
		want_put(x, IN_LATE_WEIGHTS, t->index, slot, &t->weights[slot], sizeof(weight));
		want_put(x, OUT_GRADS, t->index, slot, &grad, sizeof(grad));
	}
	want_put(x, IN_X, t->index, 0, t->x, reference_x_bytes(job));
	want_scales(x, IN_SCALES, x->dispatch.scale_strides, t->index, t->scales);
	for (uint32_t nth = 0; nth < job->biases; nth++)
		want_put(x, IN_BIAS_0 + nth, t->index, 0, token_bias(t, nth),
			 reference_sum_bytes(job));
	token_combine(t, want_at(x, OUT_SUMS, t->index));
}

/* The slot that a sorted row shows in a column. */
static uint32_t slot_sorted(const struct exchange *x, const struct token *t, uint32_t column)
{
	uint32_t slots[FERRY_MAX_TOPK] = {0};

	/* An insertion sort, in which -1 is the largest. */
	for (uint32_t slot = 0, at; slot < x->job->topk; slot++) {
		for (at = slot; at && (uint64_t)local_id(x, t->ids[slots[at - 1]]) >
					      (uint64_t)local_id(x, t->ids[slot]);
		     at--)
			slots[at] = slots[at - 1];
		slots[at] = slot;
	}
	return slots[column];
}

/* The row that a token gets for a slot, or for its first slot here if rows are per rank. */
static void expect_row(const struct exchange *x, struct token *t, uint32_t slot, size_t row)
{
	const int32_t source[] = {(int32_t)t->rank, (int32_t)t->index};

	want_put(x, OUT_ROWS, row, 0, t->payload, reference_payload_bytes(x->job));
	want_scales(x, OUT_SCALES, x->dispatch.out_scale_strides, row, t->scales);
	want_put(x, OUT_SOURCES, row, 0, source, sizeof(source));
	want_put(x, IN_ANSWERS, row, 0, token_answer(t, slot), reference_sum_bytes(x->job));
	for (uint32_t column = 0; column < (per_expert(x) ? 1 : x->job->topk); column++) {
		uint32_t shown = per_expert(x)
					 ? slot
					 : (x->job->sorted ? slot_sorted(x, t, column) : column);
		int64_t id = local_id(x, t->ids[shown]);
		float weight = id < 0 && !x->job->all_weights ? 0 : early_weight(t, shown),
		      grad = token_grad(t, shown);

		want_id(x, OUT_IDS, row, column,
			id >= 0 && x->job->global_ids ? t->ids[shown] : id);
		want_put(x, OUT_WEIGHTS, row, column, &weight, sizeof(weight));
		if (id >= 0)
			want_put(x, IN_GRADS, row, column, &grad, sizeof(grad));
	}
}

static void expect_token(const struct exchange *x, struct token *t, uint32_t source, uint32_t index,
			 uint32_t *filled)
{
	const int64_t *ids = x->job->ids + job_slots(x->job, source, index);
	bool any = false;

	for (uint32_t slot = 0; slot < x->job->topk; slot++) {
		int64_t id = local_id(x, ids[slot]), section = per_expert(x) ? id : source;

		if (id < 0)
			continue;
		if (!any) {
			token_load(t, source, index);
			((int32_t *)want_at(x, OUT_RANK_TOKENS, source))[0]++;
		}
		((int32_t *)want_at(x, OUT_EXPERT_ROWS, (size_t)id))[0]++;
		((int32_t *)want_at(x, OUT_SOURCE_ROWS, (size_t)id))[source]++;
		if (per_expert(x) || !any)
			expect_row(x, t, slot, x->starts[section] + filled[section]++);
		any = true;
	}
}

static void expect_padding(const struct exchange *x)
{
	uint8_t *zeros = host_alloc(reference_payload_bytes(x->job) +
				    4 * (size_t)(reference_scale_count(x->job) + x->job->topk));

	for (uint32_t i = 0; i < x->sections; i++) {
		for (size_t row = x->starts[i] + x->section_rows[i]; row < x->starts[i + 1];
		     row++) {
			want_put(x, OUT_ROWS, row, 0, zeros, reference_payload_bytes(x->job));
			want_scales(x, OUT_SCALES, x->dispatch.out_scale_strides, row, zeros);
			want_put(x, OUT_WEIGHTS, row, 0, zeros, x->buffers[OUT_WEIGHTS].row_bytes);
		}
	}
	free(zeros);
}

void expect_buffers(struct exchange *x)
{
	uint32_t *filled = host_alloc(x->sections * sizeof(*filled));
	struct token t;

	for (enum buffer_id id = OUT_RANK_TOKENS; id <= OUT_SOURCE_ROWS; id++)
		memset(want_at(x, id, 0), 0, x->buffers[id].rows * x->buffers[id].row_bytes);
	memset(want_at(x, OUT_IDS, 0), 0xff,
	       x->buffers[OUT_IDS].rows * x->buffers[OUT_IDS].row_bytes);
	memcpy(want_at(x, OUT_STARTS, 0), x->starts, (x->sections + 1) * sizeof(*x->starts));
	want_put(x, IN_GLOBAL_SCALE, 0, 0, &x->job->global_scale, sizeof(float));
	if (x->job->zero_pad)
		expect_padding(x);
	token_open(&t, x->job);
	for (uint32_t index = 0; index < job_tokens(x->job, x->rank); index++) {
		token_load(&t, x->rank, index);
		expect_own(x, &t);
	}
	for (uint32_t source = 0; source < x->job->ranks; source++)
		for (uint32_t index = 0; index < job_tokens(x->job, source); index++)
			expect_token(x, &t, source, index, filled);
	token_close(&t);
	free(filled);
}
