/* SPDX-License-Identifier: MIT */
/* Groups with masks. test/soak.c loses ranks in the middle of calls. */
#include "test/remains.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

TestSuite(masks, .timeout = 120);

enum {
	LOST = 3
};

static void job_lose_rank(struct job *job)
{
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++)
		if (reference_owner(job, job->ids[at]) == LOST)
			job->ids[at] = -1;
}

static void trip_open_without(struct rank *r, struct trip *t, enum mode mode)
{
	trip_plan(r, t, mode, (struct shape){.each = (uint32_t[]){8, 300, 8, 0}});
	trip_open_losing(r, t, job_lose_rank);
}

static void trip_replay(struct rank *r, struct trip *t, void *graph)
{
	if (graph) {
		stream_replay(r->stream, graph);
		trip_check(r, t);
	} else {
		trip_run(r, t);
	}
}

/* On a GPU the mask is set inside a replay, of a graph from before. */
static void one_falls_silent(struct rank *r)
{
	bool graphs = r->stream && *(const bool *)r->team->arg;
	struct remains m;

	remains_open(r, &m);
	each_mode (mode) {
		void *whole_graph = NULL, *less_graph = NULL;
		struct trip whole, less;

		trip_plan(r, &whole, mode, (struct shape){0});
		trip_open(r, &whole);
		trip_open_without(r, &less, mode);
		if (graphs) {
			whole_graph = trip_capture(r, &whole);
			less_graph = trip_capture(r, &less);
		}
		rank_meet(r);
		trip_replay(r, &whole, whole_graph);
		for (int step = 0; r->id != LOST && step < 5; step++)
			trip_replay(r, &less, less_graph);
		CHECK(r, r->id == LOST || remains_masked(r, &m) == 1 << LOST, "the wrong masks");
		CHECK(r, r->id == LOST || rank_stats(r).lapses == 1 + mode, "the wrong count");
		rank_meet(r);
		OK(r, ferry_mask_clear(r->group, r->stream));
		CHECK(r, !remains_masked(r, &m), "a mask is left");
		trip_renew(&whole);
		trip_replay(r, &whole, whole_graph);
		rank_meet(r);
		if (graphs) {
			stream_graph_free(whole_graph);
			stream_graph_free(less_graph);
		}
		trip_close(r, &whole);
		trip_close(r, &less);
	}
	remains_close(r, &m);
}

Test(masks, a_silent_rank_is_skipped_and_then_readmitted)
{
	log_capture();
	for (int graphs = 0; graphs <= team_on_gpu(); graphs++)
		team_run((struct team){.masks = true, .timeout_ms = 1000, .arg = &(bool){graphs}},
			 one_falls_silent);
	cr_assert_gt(log_count("lapse 2: masked rank 3: rank 3 (host "), 0);
}

static void mask_is_set(struct rank *r)
{
	int32_t *live = stream_alloc(r->stream, 4 * sizeof(*live)), got[4];

	each_mode (mode) {
		struct trip t;

		trip_open_without(r, &t, mode);
		if (r->id != LOST) {
			OK(r, ferry_mask_set(r->group, LOST, r->stream));
			trip_run(r, &t);
			OK(r, ferry_mask_query(r->group, NULL, live, r->stream));
			stream_copy(r->stream, got, live, sizeof(got));
			CHECK(r, !memcmp(got, (int32_t[]){1, 1, 1, 0}, sizeof(got)),
			      "the live ranks");
			OK(r, ferry_mask_peek(r->group, got));
			CHECK(r, !memcmp(got, (int32_t[]){0, 0, 0, 1}, sizeof(got)),
			      "the host's masks");
			CHECK(r, !rank_stats(r).lapses, "it was waited for");
		}
		trip_close(r, &t);
	}
	stream_free(r->stream, live);
}

Test(masks, a_rank_that_is_masked_by_hand_is_not_waited_for)
{
	team_run((struct team){.masks = true, .timeout_ms = 600000}, mask_is_set);
}

static void misuse(struct rank *r)
{
	struct trip t;
	uint32_t call;

	trip_plan(r, &t, DECODE, (struct shape){0});
	trip_open(r, &t);
	REFUSED(r, ferry_mask_set(r->group, 4, r->stream), EINVAL, "rank 4 in a group of 4");
	REFUSED(r, ferry_mask_query(r->group, NULL, NULL, r->stream), EINVAL, "masked is NULL");
	REFUSED(r, ferry_mask_clear(NULL, r->stream), EINVAL, "the group is NULL");
	DISPATCH(r, &t, &call);
	REFUSED(r, ferry_mask_clear(r->group, r->stream), EBUSY, "a call is open");
	OK(r, ferry_complete(r->group, call, r->stream));
	OK(r, ferry_mask_clear(r->group, r->stream));
	rank_meet(r);
	REFUSED(r, rank_outcome(r, exchange_combine(&t.x, NULL)), EINVAL, "holds no route");
	trip_close(r, &t);
}

static void no_masks(struct rank *r)
{
	REFUSED(r, ferry_mask_set(r->group, 0, r->stream), ENOTSUP, "without `masks`");
}

Test(masks, bad_calls_and_routes_from_before_a_clear_are_refused)
{
	team_run((struct team){.masks = true}, misuse);
	team_run((struct team){.ranks = 1}, no_masks);
}
