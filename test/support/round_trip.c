/* SPDX-License-Identifier: MIT */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

void round_trip_plan(struct rank *r, struct round_trip *t, enum mode mode, struct shape shape)
{
	uint32_t tokens[FERRY_MAX_RANKS];
	struct job *job = &t->job;

	*t = (struct round_trip){.routing = mode == DECODE ? ROUTE_FUSED : ROUTE_FIRST};
	job->ranks = r->ranks;
	job->hidden = shape.hidden ? shape.hidden : 256;
	job->experts = shape.experts ? shape.experts : 8;
	job->topk = shape.topk ? shape.topk : 2;
	job->plain = true;
	for (uint32_t i = 0; i < r->ranks; i++)
		tokens[i] = shape.each ? shape.each[i] : (shape.tokens ? shape.tokens : 8);
	job_alloc(job, tokens);
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++)
		job->ids[at] = (int64_t)((at / job->topk + at % job->topk) % job->experts);
	for (uint32_t i = 0; i < r->ranks; i++)
		job->node_of[i] =
			r->team->nodes ? r->team->nodes[i] : i / rank_opts(r).ranks_per_node;
	if (r->is_alone)
		OK(r, ferry_group_nodes(r->group, job->node_of));
	if (mode == DECODE) {
		job->layout = FERRY_PER_EXPERT;
		job->stride = job->first[job->ranks] ? job->first[job->ranks] : 1;
		job->weighted = true;
	}
}

void round_trip_plan_real(struct rank *r, struct round_trip *t, enum mode mode, struct shape shape)
{
	round_trip_plan(r, t, mode, shape);
	job_route_evenly(&t->job, 7);
	t->job.plain = false;
}

void round_trip_choose(struct round_trip *t, int64_t id0, int64_t id1)
{
	for (size_t at = 0; at < job_slots(&t->job, t->job.ranks, 0); at++)
		t->job.ids[at] = at % 2 ? id1 : id0;
}

void round_trip_open(struct rank *r, struct round_trip *t)
{
	rank_meet(r);
	OK(r, exchange_open(&t->x, &t->job, r->id, r->group, r->stream));
	rank_meet(r);
}

void round_trip_open_losing(struct rank *r, struct round_trip *t, void (*lose)(struct job *job))
{
	size_t bytes = sizeof(*t->job.ids) * job_tokens(&t->job, r->id) * t->job.topk;
	void *ids = memcpy(host_alloc(bytes), t->job.ids + job_slots(&t->job, r->id, 0), bytes);

	lose(&t->job);
	round_trip_open(r, t);
	stream_copy(r->stream, t->x.buffers[IN_IDS].at, ids, bytes);
	free(ids);
}

void job_lose_overflow(struct job *job)
{
	bool per_expert = job->layout == FERRY_PER_EXPERT;
	uint32_t align = job->align ? job->align : 1, rows = 0;

	for (uint32_t section = 0; section < (per_expert ? job->experts : job->ranks); section++) {
		size_t last = SIZE_MAX;

		if (!per_expert ||
		    reference_first_expert(job, reference_owner(job, section)) == section)
			rows = 0;
		for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++) {
			if (per_expert ? job->ids[at] != section
				       : reference_owner(job, job->ids[at]) != section)
				continue;
			rows += per_expert || at / job->topk != last;
			last = at / job->topk;
			job->ids[at] = rows > job->rows ? -1 : job->ids[at];
		}
		rows = (rows + align - 1) / align * align;
	}
}

void round_trip_open_with_late_drops(struct rank *r, struct round_trip *whole,
				     struct round_trip *fewer)
{
	/* Rank 0's first token loses all of its slots. */
	for (size_t at = 0; at < job_slots(&fewer->job, r->ranks, 0); at++)
		if (at < fewer->job.topk || at % 5 < 2)
			fewer->job.ids[at] = -1;
	round_trip_open(r, whole);
	round_trip_open(r, fewer);
	whole->x.combine.ids = fewer->x.dispatch.ids;
	whole->x.combine.weights = fewer->x.combine.weights;
	whole->x.combine.out = fewer->x.combine.out;
}

void round_trip_close(struct rank *r, struct round_trip *t)
{
	int err;

	rank_meet(r);
	/* A failed group keeps its arrays. A rank may first hear of it as it frees them. */
	err = exchange_close(&t->x);
	CHECK(r, !err || err == -ECANCELED || ferry_group_error(t->x.group), ferry_last_error());
	job_free(&t->job);
	rank_meet(r);
}

void round_trip_renew(struct round_trip *t)
{
	t->job.seed++;
	exchange_load(&t->x);
}

void round_trip_narrow(struct round_trip *t, uint32_t own_topk)
{
	t->x.route.own_topk = own_topk;
	for (enum buffer_id id = IN_IDS; id <= IN_LATE_WEIGHTS; id++) {
		const struct buffer *b = &t->x.buffers[id];
		size_t bytes = b->row_bytes / t->job.topk * own_topk;
		char *narrow = host_alloc(b->rows * b->row_bytes);

		for (size_t token = 0; token < b->rows; token++)
			memcpy(narrow + token * bytes, b->want + token * b->row_bytes, bytes);
		stream_copy(t->x.stream, b->at, narrow, b->rows * b->row_bytes);
		free(narrow);
	}
}

void round_trip_reverse_slots(struct round_trip *t, enum buffer_id id)
{
	const struct buffer *b = &t->x.buffers[id];
	size_t bytes = b->row_bytes / t->job.topk;
	char *reversed = host_alloc(b->rows * b->row_bytes);

	for (size_t at = 0; at < b->rows * t->job.topk; at++) {
		size_t slot = at % t->job.topk, to = at - slot + (t->job.topk - 1 - slot);

		memcpy(reversed + to * bytes, b->want + at * bytes, bytes);
	}
	stream_copy(t->x.stream, b->at, reversed, b->rows * b->row_bytes);
	free(reversed);
}

void *round_trip_read(struct round_trip *t, enum buffer_id id)
{
	const struct buffer *b = &t->x.buffers[id];
	void *copy = host_alloc(b->rows * b->row_bytes);

	stream_copy(t->x.stream, copy, b->at, b->rows * b->row_bytes);
	return copy;
}

const char *round_trip_problem(struct round_trip *t)
{
	return ferry_group_error(t->x.group) || !t->x.problem[0] ? ferry_last_error()
								 : t->x.problem;
}

void round_trip_check(struct rank *r, struct round_trip *t)
{
	DISPATCHED(r, t);
	COMBINED(r, t);
	OK(r, ferry_group_error(t->x.group));
}

void round_trip_run(struct rank *r, struct round_trip *t)
{
	DISPATCH(r, t, NULL);
	/* Threads can outnumber a GPU's queues, and a second kernel block another's first. */
	if (r->ranks > 8)
		stream_wait(r->stream);
	COMBINE(r, t, NULL);
	round_trip_check(r, t);
}

void round_trip_once(struct rank *r, struct round_trip *t)
{
	round_trip_open(r, t);
	round_trip_run(r, t);
	round_trip_close(r, t);
}

void *round_trip_capture(struct rank *r, struct round_trip *t)
{
	void *graph;

	stream_capture(r->stream);
	OK(r, exchange_dispatch(&t->x, ROUTE_FUSED, NULL));
	COMBINE(r, t, NULL);
	graph = stream_capture_end(r->stream);
	CHECK(r, graph, "the capture was spoilt");
	stream_wait(r->stream);
	return graph;
}

void round_trip_default(struct rank *r)
{
	each_mode (mode) {
		struct round_trip t;

		round_trip_plan(r, &t, mode, (struct shape){0});
		round_trip_once(r, &t);
	}
}

/* Every byte of the outputs from `first` up to `end` is `byte`. Then every one is `next`. */
static void outputs_are(struct rank *r, struct round_trip *t, enum buffer_id first,
			enum buffer_id end, uint8_t byte, uint8_t next)
{
	for (enum buffer_id id = first; id < end; id++) {
		const struct buffer *b = &t->x.buffers[id];
		uint8_t *got = round_trip_read(t, id);

		for (size_t i = 0; i < b->rows * b->row_bytes; i++)
			CHECK(r, got[i] == byte, "a failed call left what could pass for a result");
		stream_fill(r->stream, b->at, next, b->rows * b->row_bytes);
		free(got);
	}
}

void round_trip_check_no_rows(struct rank *r, struct round_trip *t)
{
	if (t->routing != ROUTE_KEPT)
		outputs_are(r, t, OUT_RANK_TOKENS, OUT_ROWS, 0, 1);
	outputs_are(r, t, OUT_ROWS, OUT_SUMS, 0xff, 0);
}

void round_trip_check_no_sums(struct rank *r, struct round_trip *t)
{
	outputs_are(r, t, OUT_SUMS, BUFFERS, 0xff, 0);
}

void round_trip_check_gain(struct rank *r, struct round_trip *t, float gain)
{
	uint16_t *x = round_trip_read(t, IN_X), *sums = round_trip_read(t, OUT_SUMS);

	for (size_t i = 0; i < (size_t)t->x.route.tokens * t->job.hidden; i++)
		CHECK(r, bf16_value(sums[i]) == gain * bf16_value(x[i]), round_trip_problem(t));
	free(x);
	free(sums);
}
