/* SPDX-License-Identifier: MIT */
/* Round trips whose rows lie in registered arrays. test/api/allocation.c has the arrays' life. */
#include "test/support/inside.h"
#include "test/support/round_trip.h"
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

TestSuite(arrays, .timeout = 300);

#define ALL JOB_ALL_RANKS

enum placing {
	PER_RANK_PACKED,
	PER_RANK_STRIDED,
	PER_EXPERT_PACKED,
	PER_EXPERT_STRIDED,
	PLACINGS,
};

#define each_placing(p) for (enum placing p = 0; (p) < PLACINGS; (p)++)

enum {
	SHIFT_BYTES = 4096 + 16,
	MOST_WINDOWS = 64,
};

/* Here a rank's rows are in place from so many bytes of its own tokens. */
#define IN_PLACE_BYTES (team_on_gpu() ? 256U << 10 : 4U << 10)
#define HIDDEN (team_on_gpu() ? 2048U : 256U)
#define WINDOW_BYTES (team_on_gpu() ? 24U << 20 : 1U << 20)
#define FEW (team_on_gpu() ? 256U : 32U)    /* tokens, as in a decode */
#define MANY (team_on_gpu() ? 1600U : 600U) /* enough for rounds in these windows */

/*
 * Uneven batches of real values, in registered arrays on all ranks. Ranks 1 and 2 have too few
 * tokens to use theirs in place, and the others enough.
 */
static void trip_plan(struct rank *r, struct round_trip *t, enum placing placing, uint32_t most)
{
	const uint32_t each[] = {most, 1, 0, most / 2, most - 1};
	const bool per_expert = placing >= PER_EXPERT_PACKED;
	struct job *job = &t->job;

	snprintf(r->note, sizeof(r->note), ", placing %d, %u tokens", placing, most);
	round_trip_plan(r, t, PREFILL, (struct shape){0, HIDDEN, 14, 3, each});
	job_route_evenly(job, placing);
	for (size_t at = 0; at < job_slots(job, r->ranks, 0); at += 7)
		job->ids[at] = -1;
	t->routing = ROUTE_FUSED;
	job->plain = false;
	job->max_tokens = most;
	job->layout = per_expert ? FERRY_PER_EXPERT : FERRY_PER_RANK;
	job->weighted = per_expert;
	if (placing == PER_RANK_STRIDED)
		job->stride = most;
	if (placing == PER_EXPERT_STRIDED)
		job->stride = r->ranks * most;
	job->format = per_expert ? FERRY_FP8 : FERRY_BYTES;
	job->scale_count = per_expert ? 0 : 2;
	job->rows_in_place = job->scales_in_place = job->answers_in_place = ALL;
	job->array_shift_bytes = SHIFT_BYTES;
	inside_set_in_place(r, IN_PLACE_BYTES);
	CHECK(r, each[3] * reference_payload_bytes(job) >= IN_PLACE_BYTES, "too few tokens");
}

static void teams_run(void (*body)(struct rank *r))
{
	const uint64_t window_bytes = WINDOW_BYTES;

	team_run((struct team){.ranks = 1, .window_bytes = window_bytes}, body);
	team_run((struct team){.per_node = 4, .window_bytes = window_bytes, .sms = 2}, body);
	team_run((struct team){.ranks = 5, .per_node = 3, .window_bytes = window_bytes}, body);
}

static void layouts_run(struct rank *r)
{
	each_placing(placing)
	{
		for (uint32_t i = 0; i < 4; i++) {
			struct round_trip t;

			trip_plan(r, &t, placing, i % 2 ? MANY : FEW);
			if (i >= 2) {
				t.routing = ROUTE_FIRST;
				t.job.max_tokens = t.job.scale_count = 0;
				t.job.format = FERRY_BF16;
			}
			round_trip_once(r, &t);
		}
	}
}

Test(arrays, every_layout_and_size_is_exact)
{
	teams_run(layouts_run);
}

Test(arrays, ranks_that_are_processes_are_exact)
{
	team_run((struct team){.per_node = 4, .processes = true}, layouts_run);
}

/* Without this, the other tests could pass on ordinary memory. */
static void buffers_are_placed(struct rank *r)
{
	const size_t shift_bytes = (size_t)r->id * SHIFT_BYTES;
	const struct buffer *b;
	struct round_trip t;

	trip_plan(r, &t, PER_RANK_STRIDED, FEW);
	t.job.answers_in_place = 2;
	round_trip_open(r, &t);
	b = t.x.buffers;
	CHECK(r, t.x.dispatch.out == b[OUT_ROWS].array + shift_bytes, "the rows");
	CHECK(r, t.x.dispatch.out_scales == b[OUT_SCALES].array + shift_bytes, "scales");
	CHECK(r, (t.x.combine.x == b[IN_ANSWERS].array + shift_bytes) == (r->id == 1), "answers");
	round_trip_close(r, &t);
	REFUSED(r, ferry_array_free(r->group, b[OUT_ROWS].array), EINVAL, "not the start");
}

Test(arrays, a_job_puts_its_buffers_where_it_says)
{
	team_run((struct team){0}, buffers_are_placed);
}

struct windows {
	uint32_t n;
	struct {
		char *start, *end;
	} maps[MOST_WINDOWS];
};

/* Until a group of CPU ranks has an array, its windows are all the files that they share. */
static void windows_find(struct rank *r, struct windows *w)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char line[512];

	CHECK(r, maps, "no maps");
	for (w->n = 0; w->n < MOST_WINDOWS && fgets(line, sizeof(line), maps);)
		if (strstr(line, " rw-s ") && strstr(line, "memfd:ferry") &&
		    sscanf(line, "%p-%p", (void **)&w->maps[w->n].start,
			   (void **)&w->maps[w->n].end) == 2)
			w->n++;
	fclose(maps);
}

/* Whether a window has a copy of a buffer's first row. */
static bool windows_hold(const struct windows *w, const struct buffer *b)
{
	for (uint32_t i = 0; i < w->n; i++)
		if (memmem(w->maps[i].start, (size_t)(w->maps[i].end - w->maps[i].start), b->want,
			   b->row_bytes))
			return true;
	return false;
}

/* Rank 0's first token goes to rank 3 alone, where it is the first row. */
static void windows_are_searched(struct rank *r)
{
	struct windows windows;

	windows_find(r, &windows);
	for (uint32_t i = 0; i < 2 * PLACINGS; i++) {
		const bool registered = i % 2;
		struct round_trip t;

		trip_plan(r, &t, i / 2, FEW);
		t.job.seed = i;
		t.job.ids[0] = reference_first_expert(&t.job, 3);
		t.job.ids[1] = t.job.ids[2] = -1;
		t.job.weights[0] = 1;
		if (!registered)
			t.job.rows_in_place = t.job.scales_in_place = t.job.answers_in_place = 0;
		round_trip_open(r, &t);
		DISPATCH(r, &t, NULL);
		DISPATCHED(r, &t);
		rank_meet(r);
		if (r->id == 3)
			CHECK(r, windows_hold(&windows, &t.x.buffers[OUT_ROWS]) != registered,
			      "the token's way");
		rank_meet(r);
		COMBINE(r, &t, NULL);
		COMBINED(r, &t);
		rank_meet(r);
		if (r->id == 3)
			CHECK(r, windows_hold(&windows, &t.x.buffers[IN_ANSWERS]) != registered,
			      "the answer's way");
		round_trip_close(r, &t);
	}
}

Test(arrays, rows_in_place_leave_no_copy_in_any_window)
{
	if (team_on_gpu())
		cr_skip_test("it reads the windows of CPU ranks");
	team_run((struct team){.per_node = 4, .window_bytes = WINDOW_BYTES}, windows_are_searched);
	/* With room for boxes, these calls are stamped. */
	team_run((struct team){.per_node = 4, .window_bytes = 70 << 20}, windows_are_searched);
}

static void some_are_in_place(struct rank *r)
{
	/* A bit for each rank: rows, scales and answers. Ranks 0 to 2 are a node, or part of it. */
	static const uint64_t choices[][3] = {
		{ALL, ALL, 0}, {0, 0, ALL},	{ALL, 0, ALL},	 {0, ALL, 0x01},
		{~1U, ALL, 5}, {ALL, ~2U, ~1U}, {0x07, 0x07, 8}, {0x18, 0x18, 0x0a},
	};

	each_placing(placing)
	{
		for (size_t i = 0; i < LENGTH(choices); i++) {
			struct round_trip t;

			trip_plan(r, &t, placing, (i + placing) % 3 ? FEW : MANY);
			t.job.rows_in_place = choices[i][0];
			t.job.scales_in_place = choices[i][1];
			t.job.answers_in_place = choices[i][2];
			round_trip_once(r, &t);
		}
	}
}

Test(arrays, each_rank_chooses_for_itself)
{
	teams_run(some_are_in_place);
}

static void option_set(struct job *job, uint32_t nth)
{
	switch (nth) {
	case 0: /* only some ranks' rows are aligned */
		job->array_shift_bytes = 4;
		break;
	case 1:
		job->hidden = 77;
		job->gap_bytes = 6;
		break;
	case 2:
		job->column_scales = true;
		job->gap_bytes = 32;
		break;
	case 3:
		job->align = job->stride ? 0 : 8;
		job->zero_pad = true;
		break;
	case 4:
		job->weighted = job->late_weights = job->grads = true;
		job->biases = 2;
		break;
	case 5:
		job->sums = FERRY_NO_NODE_SUM;
		break;
	default:
		job->sums = FERRY_SUM_AT_HOME;
	}
}

static void options_run(struct rank *r)
{
	each_placing(placing)
	{
		for (uint32_t nth = 0; nth < 7; nth++) {
			struct round_trip t;

			trip_plan(r, &t, placing, FEW + 8);
			option_set(&t.job, nth);
			round_trip_once(r, &t);
		}
	}
}

Test(arrays, odd_addresses_strides_padding_and_all_sums_are_exact)
{
	teams_run(options_run);
}

static void rows_are_dropped(struct rank *r)
{
	for (enum placing placing = PER_RANK_PACKED; placing < PLACINGS; placing += 2) {
		struct round_trip t;

		trip_plan(r, &t, placing, FEW + 8);
		t.job.rows = FEW * 3 / 4;
		t.job.plain = t.job.bare = true;
		round_trip_open_losing(r, &t, job_lose_overflow);
		exchange_drop(&t.x);
		rank_meet(r);
		round_trip_run(r, &t);
		round_trip_close(r, &t);
	}
}

Test(arrays, rows_that_do_not_fit_are_dropped)
{
	teams_run(rows_are_dropped);
}

static void halves_run(struct rank *r)
{
	each_placing(placing)
	{
		struct round_trip t[2];
		uint32_t calls[2];

		for (int i = 0; i < 2; i++) {
			trip_plan(r, &t[i], placing, i ? MANY : FEW);
			round_trip_open(r, &t[i]);
		}
		DISPATCH(r, &t[0], &calls[0]);
		DISPATCH(r, &t[1], &calls[1]);
		OK(r, ferry_complete(r->group, calls[0], r->stream));
		COMBINE(r, &t[0], &calls[0]);
		OK(r, ferry_complete(r->group, calls[1], r->stream));
		COMBINE(r, &t[1], &calls[1]);
		for (int i = 0; i < 2; i++)
			OK(r, ferry_complete(r->group, calls[i], r->stream));
		for (int i = 0; i < 2; i++) {
			round_trip_check(r, &t[i]);
			round_trip_close(r, &t[i]);
		}
	}
}

Test(arrays, two_calls_may_be_open)
{
	teams_run(halves_run);
}

/*
 * One rank is late, and overwrites its arrays just before each call and just after its combine.
 * That shows a peer that writes too early, or reads too early or too late.
 */
static void late_trip_run(struct rank *r, struct round_trip *t, bool is_late)
{
	const struct buffer *answers = &t->x.buffers[IN_ANSWERS];
	const size_t bytes = answers->rows * answers->row_bytes;

	rank_sleep_ms(is_late ? 20 : 0);
	round_trip_renew(t);
	stream_fill(r->stream, answers->at, 0xff, bytes);
	DISPATCH(r, t, NULL);
	DISPATCHED(r, t);
	rank_sleep_ms(is_late ? 20 : 0);
	stream_copy(r->stream, answers->at, answers->want, bytes);
	COMBINE(r, t, NULL);
	stream_fill(r->stream, answers->at, 0xff, bytes);
	COMBINED(r, t);
}

static void ranks_are_late(struct rank *r)
{
	each_placing(placing)
	{
		struct round_trip t;

		trip_plan(r, &t, placing, FEW);
		round_trip_open(r, &t);
		for (uint32_t step = 0; step < 2 * r->ranks; step++) {
			late_trip_run(r, &t, r->id == step / 2);
			t.routing = step % 2 ? ROUTE_FUSED : ROUTE_KEPT;
		}
		round_trip_close(r, &t);
	}
}

Test(arrays, are_touched_only_during_their_ranks_call_on_new_and_kept_routes)
{
	teams_run(ranks_are_late);
}

static void job_lose_rank_2(struct job *job)
{
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++)
		if (job->ids[at] >= 0 && reference_owner(job, job->ids[at]) == 2)
			job->ids[at] = -1;
}

static void one_is_masked(struct rank *r)
{
	layouts_run(r);
	if (r->id != 2)
		OK(r, ferry_mask_set(r->group, 2, r->stream));
	each_placing(placing)
	{
		struct round_trip t;

		trip_plan(r, &t, placing, FEW);
		round_trip_open_losing(r, &t, job_lose_rank_2);
		if (r->id != 2)
			round_trip_run(r, &t);
		round_trip_close(r, &t);
	}
}

Test(arrays, a_group_with_masks_is_exact_also_without_a_rank)
{
	team_run((struct team){.masks = true}, one_is_masked);
}

struct churn {
	struct ferry_group *group;
	bool stops;
	int err;
};

static void *arrays_churn(void *arg)
{
	struct churn *c = arg;
	void *array;

	do {
		c->err = ferry_array_alloc(c->group, 1, &array);
		if (!c->err)
			c->err = ferry_array_free(c->group, array);
		rank_sleep_ms(1);
	} while (!c->err && !__atomic_load_n(&c->stops, __ATOMIC_RELAXED));
	return NULL;
}

/* The other thread's first array comes during the calls on ordinary memory. */
static void threads_share_a_rank(struct rank *r)
{
	struct churn churn = {.group = r->group};
	pthread_t thread;

	CHECK(r, !pthread_create(&thread, NULL, arrays_churn, &churn), "no thread");
	round_trip_default(r);
	layouts_run(r);
	__atomic_store_n(&churn.stops, true, __ATOMIC_RELAXED);
	pthread_join(thread, NULL);
	CHECK(r, !churn.err, "the other thread's call failed");
}

Test(arrays, another_thread_may_allocate_and_free_beside_the_calls)
{
	team_run((struct team){.ranks = 1}, threads_share_a_rank);
}

static void graphs_replay(struct rank *r)
{
	each_placing(placing)
	{
		struct round_trip t;
		void *graph;

		trip_plan(r, &t, placing, FEW);
		round_trip_open(r, &t);
		graph = round_trip_capture(r, &t);
		rank_meet(r);
		for (int step = 0; step < 3; step++) {
			round_trip_renew(&t);
			stream_replay(r->stream, graph);
			round_trip_check(r, &t);
		}
		rank_meet(r);
		stream_graph_free(graph);
		round_trip_close(r, &t);
	}
}

Test(arrays, graphs_replay_exactly)
{
	if (!team_on_gpu())
		cr_skip_test("needs TEST_DEVICE=gpu");
	teams_run(graphs_replay);
}

/* Rank 0 sums what its peers lend. A CPU rank has no graph, and makes the calls instead. */
static void borrower_is_early(struct rank *r)
{
	struct round_trip early, late, *own = r->id ? &late : &early;
	void *graph = NULL;

	trip_plan(r, &early, PER_RANK_STRIDED, FEW);
	early.job.rows_in_place = early.job.scales_in_place = early.job.answers_in_place = 0;
	round_trip_open(r, &early);
	if (r->stream && !r->id)
		graph = round_trip_capture(r, &early);
	trip_plan(r, &late, PER_RANK_STRIDED, FEW);
	round_trip_open(r, &late);
	if (r->stream && r->id)
		graph = round_trip_capture(r, &late);
	rank_meet(r);
	for (int step = 0; step < 3; step++) {
		round_trip_renew(own);
		if (graph) {
			stream_replay(r->stream, graph);
			round_trip_check(r, own);
		} else {
			round_trip_run(r, own);
		}
	}
	rank_meet(r);
	if (graph)
		stream_graph_free(graph);
	round_trip_close(r, &late);
	round_trip_close(r, &early);
}

Test(arrays, a_graph_that_is_older_than_the_first_array_may_borrow_rows)
{
	team_run((struct team){.per_node = 4, .window_bytes = WINDOW_BYTES}, borrower_is_early);
}
