/* SPDX-License-Identifier: MIT */
#include "check/exchange.h"
#include "check/reference.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	POISON = 0xa5, /* fills whatever must not be written, or relied on */
	WHOLE_BYTES = 4 << 20,
	PIECE_BYTES = 16 << 20, /* of a GPU's output, copied and checked at a time */
};

static const char *const output_names[BUFFERS] = {
	[OUT_RANK_TOKENS] = "rank_tokens",
	[OUT_EXPERT_ROWS] = "expert_rows",
	[OUT_SOURCE_ROWS] = "source_rows",
	[OUT_STARTS] = "starts",
	[OUT_ROWS] = "the dispatch's out",
	[OUT_SCALES] = "out_scales",
	[OUT_IDS] = "out_ids",
	[OUT_WEIGHTS] = "out_weights",
	[OUT_SOURCES] = "out_sources",
	[OUT_SUMS] = "the combine's out",
	[OUT_GRADS] = "out_grads",
};

struct range {
	size_t at, bytes;
};

/*
 * The n-th range of a buffer that matters. Large rows at a fixed stride are mostly unused, so there
 * it is a section's rows and the one after them. Other buffers have one range: all of it.
 */
static bool range_of(const struct exchange *x, enum buffer_id id, uint32_t nth, struct range *r)
{
	const struct buffer *b = &x->buffers[id];
	uint32_t stride = x->job->stride;

	*r = (struct range){0, b->rows * b->row_bytes};
	if ((id != OUT_ROWS && id != IN_ANSWERS) || !stride || x->job->zero_pad ||
	    r->bytes <= WHOLE_BYTES)
		return !nth && r->bytes;
	if (nth >= x->sections)
		return false;
	r->at = x->starts[nth] * b->row_bytes;
	r->bytes = (x->section_rows[nth] + (x->section_rows[nth] < stride)) * b->row_bytes;
	return true;
}

static uint64_t ranks_in_place(const struct job *job, enum buffer_id id)
{
	if (id == OUT_ROWS)
		return job->rows_in_place;
	if (id == OUT_SCALES)
		return job->scales_in_place;
	return id == IN_ANSWERS ? job->answers_in_place : 0;
}

static bool is_in_place(const struct exchange *x, enum buffer_id id)
{
	return x->buffers[id].array && ranks_in_place(x->job, id) >> x->rank % 64 & 1;
}

static void *buffer_open(struct exchange *x, enum buffer_id id, size_t rows, size_t row_bytes)
{
	struct buffer *b = &x->buffers[id];

	if (!is_in_place(x, id))
		b->at = stream_alloc(x->stream, rows * row_bytes);
	else if (rows)
		b->at = b->array + (size_t)x->rank * x->job->array_shift_bytes;
	b->want = host_alloc(rows * row_bytes);
	b->rows = rows;
	b->row_bytes = row_bytes;
	return b->at;
}

static void sections_open(struct exchange *x)
{
	const struct job *job = x->job;

	x->first_expert = reference_first_expert(job, x->rank);
	x->local_experts = reference_first_expert(job, x->rank + 1) - x->first_expert;
	x->sections = job->layout == FERRY_PER_EXPERT ? x->local_experts : job->ranks;
	x->section_rows = host_alloc(x->sections * sizeof(*x->section_rows));
	x->starts = host_alloc((x->sections + 1) * sizeof(*x->starts));
	expect_sections(x);
}

static void sections_close(struct exchange *x)
{
	free(x->section_rows);
	free(x->starts);
}

static uint32_t rows_of(const struct exchange *x)
{
	return x->job->rows ? x->job->rows : x->starts[x->sections] + x->job->spare_rows;
}

static size_t most_rows(const struct job *job)
{
	size_t most = 0;

	for (uint32_t rank = 0; rank < job->ranks; rank++) {
		struct exchange other = {.job = job, .rank = rank};

		sections_open(&other);
		most = rows_of(&other) > most ? rows_of(&other) : most;
		sections_close(&other);
	}
	return most;
}

size_t exchange_scale_rows(const struct job *job, size_t rows)
{
	const size_t each = job->stride ? job->stride : rows;

	return job->tiled_scales && rows ? (rows + each - 1) / each * ((each + 127) / 128 * 128)
					 : rows;
}

/* All ranks allocate what the largest needs, whether or not they use it. */
static int arrays_open(struct exchange *x)
{
	const struct job *job = x->job;
	const size_t row_bytes[BUFFERS] = {
		[OUT_ROWS] = reference_payload_bytes(job) + job->gap_bytes,
		[OUT_SCALES] = (size_t)reference_scale_count(job) * reference_scale_bytes(job),
		[IN_ANSWERS] = reference_sum_bytes(job) + job->gap_bytes,
	};
	const size_t shift_bytes = (size_t)(job->ranks - 1) * job->array_shift_bytes;
	const bool any = job->rows_in_place || job->scales_in_place || job->answers_in_place;
	const size_t rows = any ? exchange_scale_rows(job, most_rows(job)) : 0;
	int err = 0;

	for (enum buffer_id id = 0; !err && id < BUFFERS; id++) {
		void *array = NULL;

		if (ranks_in_place(job, id) && rows && row_bytes[id])
			err = ferry_array_alloc(x->group, shift_bytes + rows * row_bytes[id],
						&array);
		x->buffers[id].array = array;
	}
	return err;
}

static int route_open(struct exchange *x)
{
	const struct job *job = x->job;
	int err;

	x->route = (struct ferry_route){
		.size = sizeof(x->route),
		.tokens = job_tokens(job, x->rank),
		.max_tokens = job->max_tokens,
		.experts = job->experts,
		.topk = job->topk,
		.id_bytes = job->id_bytes,
		.layout = job->layout,
		.align = job->align,
		.stride = job->stride,
		.rows = rows_of(x),
		.flags = job->sorted ? FERRY_SORT_SLOTS : 0,
		.rank_tokens = buffer_open(x, OUT_RANK_TOKENS, job->ranks, 4),
		.expert_rows = buffer_open(x, OUT_EXPERT_ROWS, x->local_experts, 4),
		.source_rows =
			buffer_open(x, OUT_SOURCE_ROWS, x->local_experts, 4 * (size_t)job->ranks),
		.starts = buffer_open(x, OUT_STARTS, x->sections + 1, 4),
	};
	err = ferry_route_bytes(x->group, &x->route, &x->send_bytes, &x->recv_bytes);
	x->route.send_part = stream_alloc(x->stream, x->send_bytes);
	x->route.recv_part = stream_alloc(x->stream, x->recv_bytes);
	stream_fill(x->stream, x->route.send_part, POISON, x->send_bytes);
	stream_fill(x->stream, x->route.recv_part, POISON, x->recv_bytes);
	return err;
}

static size_t row_slots(const struct job *job)
{
	return job->layout == FERRY_PER_EXPERT ? 1 : job->topk;
}

static void dispatch_open(struct exchange *x)
{
	const struct job *job = x->job;
	size_t tokens = x->route.tokens, rows = x->route.rows,
	       id_bytes = job->id_bytes == 4 ? 4 : 8;
	size_t scales = reference_scale_count(job), scale_bytes = reference_scale_bytes(job);
	size_t x_bytes = reference_x_bytes(job) + job->gap_bytes, listed = job->bare ? 0 : rows;
	size_t out_bytes = reference_payload_bytes(job) + job->gap_bytes;

	x->dispatch = (struct ferry_dispatch){
		.size = sizeof(x->dispatch),
		.flags = (job->zero_pad ? FERRY_ZERO_PAD : 0) |
			 (job->global_ids ? FERRY_GLOBAL_IDS : 0) |
			 (job->all_weights ? FERRY_ALL_WEIGHTS : 0) |
			 (job->tiled_scales ? FERRY_TILED_SCALES : 0),
		.out_id_bytes = job->out_id_bytes,
		.format = job->format,
		.hidden = job->hidden,
		.scale_count = job->scale_count,
		.scale_bytes = job->scale_bytes,
		.ids = buffer_open(x, IN_IDS, tokens, id_bytes * job->topk),
		.weights = buffer_open(x, IN_WEIGHTS, tokens, sizeof(float) * job->topk),
		.x = buffer_open(x, IN_X, tokens, x_bytes),
		.scales = buffer_open(x, IN_SCALES, tokens, job->scale_count * scale_bytes),
		.x_stride_bytes = job->gap_bytes ? x_bytes : 0,
		.out = buffer_open(x, OUT_ROWS, rows, out_bytes),
		.out_scales = buffer_open(x, OUT_SCALES, exchange_scale_rows(job, rows),
					  scales * scale_bytes),
		.out_stride_bytes = job->gap_bytes ? out_bytes : 0,
		.out_ids = buffer_open(x, OUT_IDS, listed,
				       (job->out_id_bytes ? job->out_id_bytes : id_bytes) *
					       row_slots(job)),
		.out_weights = buffer_open(x, OUT_WEIGHTS, listed, sizeof(float) * row_slots(job)),
		.out_sources = buffer_open(x, OUT_SOURCES, rows, 2 * sizeof(int32_t)),
		.global_scale =
			buffer_open(x, IN_GLOBAL_SCALE, job->global_scale != 0, sizeof(float)),
	};
	if (job->column_scales) {
		x->dispatch.scale_strides = (struct ferry_strides){1, tokens, 0};
		x->dispatch.out_scale_strides = (struct ferry_strides){
			1, job->stride ? job->stride : rows, scales * job->stride};
	}
}

static void combine_open(struct exchange *x)
{
	const struct job *job = x->job;
	size_t tokens = x->route.tokens, rows = x->route.rows,
	       slot_bytes = sizeof(float) * job->topk;
	size_t dense = reference_sum_bytes(job), bytes = dense + job->gap_bytes;

	x->combine = (struct ferry_combine){
		.size = sizeof(x->combine),
		.flags = (job->weighted ? FERRY_WEIGHTED : 0) | (job->grads ? FERRY_GRADS : 0) |
			 (job->late_weights ? FERRY_NEW_WEIGHTS : 0) | job->sums,
		.format = job->sum_format,
		.hidden = job->hidden,
		.x = buffer_open(x, IN_ANSWERS, rows, bytes),
		.x_stride_bytes = job->gap_bytes ? bytes : 0,
		.bias = {buffer_open(x, IN_BIAS_0, job->biases > 0 ? tokens : 0, dense),
			 buffer_open(x, IN_BIAS_1, job->biases > 1 ? tokens : 0, dense)},
		.grads = buffer_open(x, IN_GRADS, job->grads ? rows : 0,
				     sizeof(float) * row_slots(job)),
		.weights =
			buffer_open(x, IN_LATE_WEIGHTS, job->late_weights ? tokens : 0, slot_bytes),
		.out = buffer_open(x, OUT_SUMS, tokens, bytes),
		.out_stride_bytes = job->gap_bytes ? bytes : 0,
		.out_grads = buffer_open(x, OUT_GRADS, job->grads ? tokens : 0, slot_bytes),
	};
}

int exchange_open(struct exchange *x, const struct job *job, uint32_t rank,
		  struct ferry_group *group, struct stream *stream)
{
	int err;

	*x = (struct exchange){.job = job, .rank = rank, .group = group, .stream = stream};
	sections_open(x);
	err = arrays_open(x);
	if (!err)
		err = route_open(x);
	if (err)
		return err;
	dispatch_open(x);
	combine_open(x);
	for (enum buffer_id id = OUT_RANK_TOKENS; id < OUT_ROWS; id++)
		stream_fill(stream, x->buffers[id].at, POISON,
			    x->buffers[id].rows * x->buffers[id].row_bytes);
	exchange_load(x);
	return 0;
}

int exchange_close(struct exchange *x)
{
	int err = 0;

	for (enum buffer_id id = 0; !err && id < BUFFERS; id++)
		if (x->buffers[id].array)
			err = ferry_array_free(x->group, x->buffers[id].array);
	for (enum buffer_id id = 0; id < BUFFERS; id++) {
		if (!is_in_place(x, id))
			stream_free(x->stream, x->buffers[id].at);
		free(x->buffers[id].want);
	}
	stream_free(x->stream, x->route.send_part);
	stream_free(x->stream, x->route.recv_part);
	sections_close(x);
	return err;
}

void exchange_drop(struct exchange *x)
{
	x->route.flags |= FERRY_DROP;
	ferry_route_bytes(x->group, &x->route, NULL, &x->recv_bytes);
	stream_free(x->stream, x->route.recv_part);
	x->route.recv_part = stream_alloc(x->stream, x->recv_bytes);
	for (enum buffer_id id = OUT_RANK_TOKENS; id < OUT_ROWS; id++)
		exchange_ignore(x, id);
}

void exchange_load(struct exchange *x)
{
	struct range r;

	expect_sections(x);
	for (enum buffer_id id = 0; id < BUFFERS; id++)
		for (uint32_t nth = 0; range_of(x, id, nth, &r); nth++)
			memset(x->buffers[id].want + r.at, POISON, r.bytes);
	expect_buffers(x);
	for (enum buffer_id id = 0; id < BUFFERS; id++) {
		const struct buffer *b = &x->buffers[id];

		/* A kept route does not write its counts again, so those are left as they are. */
		for (uint32_t nth = 0; range_of(x, id, nth, &r); nth++) {
			if (id < OUT_RANK_TOKENS)
				stream_copy(x->stream, b->at + r.at, b->want + r.at, r.bytes);
			else if (id >= OUT_ROWS)
				stream_fill(x->stream, b->at + r.at, POISON, r.bytes);
		}
	}
	stream_wait(x->stream);
}

/* As a caller who sizes its outputs by the counts: the route is made before it has any rows. */
static int route_count(struct exchange *x, const struct ferry_dispatch *announced)
{
	int32_t rank_tokens[FERRY_MAX_RANKS], expert_rows[FERRY_MAX_EXPERTS];
	struct ferry_counts counts = {sizeof(counts), 0, rank_tokens, expert_rows, announced};
	struct ferry_route route = x->route;
	int err;

	route.rows = 0;
	route.recv_part = NULL;
	err = ferry_route(x->group, &route, x->dispatch.ids, &counts, x->stream);
	if (!err && (counts.rows != x->starts[x->sections] ||
		     memcmp(rank_tokens, x->buffers[OUT_RANK_TOKENS].want,
			    4 * (size_t)x->job->ranks) != 0 ||
		     memcmp(expert_rows, x->buffers[OUT_EXPERT_ROWS].want,
			    4 * (size_t)x->local_experts) != 0)) {
		snprintf(x->problem, sizeof(x->problem), "the counts on the host are wrong");
		err = -EBADMSG;
	}
	return err;
}

int exchange_route(struct exchange *x)
{
	return route_count(x, NULL);
}

int exchange_dispatch(struct exchange *x, enum routing routing, uint32_t *call)
{
	struct ferry_dispatch args = x->dispatch;
	int err = routing == ROUTE_FIRST ? exchange_route(x) : 0;

	if (routing == ROUTE_ANNOUNCED)
		err = route_count(x, &args);
	if (routing == ROUTE_FUSED)
		args.flags |= FERRY_NEW_ROUTE;
	else
		args.ids = NULL;
	return err ? err : ferry_dispatch(x->group, &x->route, &args, x->stream, call);
}

int exchange_combine(struct exchange *x, uint32_t *call)
{
	return ferry_combine(x->group, &x->route, &x->combine, x->stream, call);
}

static size_t piece_check(struct exchange *x, enum buffer_id id, struct range r, uint8_t *copy)
{
	const struct buffer *b = &x->buffers[id];
	const uint8_t *want = (uint8_t *)b->want + r.at;
	uint8_t *got = x->stream ? copy : (uint8_t *)b->at + r.at;
	size_t wrong = 0;

	if (x->stream)
		stream_copy(x->stream, got, b->at + r.at, r.bytes);
	for (size_t i = memcmp(got, want, r.bytes) ? 0 : r.bytes; i < r.bytes; i++) {
		if (got[i] != want[i] && !x->problem[0])
			snprintf(x->problem, sizeof(x->problem),
				 "%s has %#04x, not %#04x, in byte %zu of row %zu",
				 output_names[id], got[i], want[i], (r.at + i) % b->row_bytes,
				 (r.at + i) / b->row_bytes);
		wrong += got[i] != want[i];
	}
	return wrong;
}

static size_t range_check(struct exchange *x, enum buffer_id id, struct range r, uint8_t *copy)
{
	size_t wrong = 0;

	for (size_t at = 0; at < r.bytes; at += PIECE_BYTES) {
		size_t bytes = r.bytes - at < PIECE_BYTES ? r.bytes - at : PIECE_BYTES;

		wrong += piece_check(x, id, (struct range){r.at + at, bytes}, copy);
	}
	if (id >= OUT_ROWS)
		stream_fill(x->stream, x->buffers[id].at + r.at, POISON, r.bytes);
	return wrong;
}

static size_t outputs_check(struct exchange *x, enum buffer_id first, enum buffer_id end)
{
	size_t wrong = 0, most = 0;
	struct range r;
	uint8_t *copy;

	for (const struct buffer *b = x->buffers + first; x->stream && b < x->buffers + end; b++)
		most = b->rows * b->row_bytes > most ? b->rows * b->row_bytes : most;
	copy = host_alloc(most < PIECE_BYTES ? most : PIECE_BYTES);
	for (enum buffer_id id = first; id < end; id++)
		for (uint32_t nth = 0; range_of(x, id, nth, &r); nth++)
			wrong += range_check(x, id, r, copy);
	stream_wait(x->stream);
	free(copy);
	return wrong;
}

size_t exchange_check_dispatch(struct exchange *x)
{
	return outputs_check(x, OUT_RANK_TOKENS, OUT_SUMS);
}

size_t exchange_check_combine(struct exchange *x)
{
	return outputs_check(x, OUT_SUMS, BUFFERS);
}
