/* SPDX-License-Identifier: MIT */
/* Groups with masks. test/faults/soak.c loses ranks in the middle of calls. */
#include "test/support/fakes.h"
#include "test/support/survivors.h"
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

static void round_trip_open_without(struct rank *r, struct round_trip *t, enum mode mode)
{
	round_trip_plan(r, t, mode, (struct shape){.each = (uint32_t[]){8, 300, 8, 0}});
	round_trip_open_losing(r, t, job_lose_rank);
}

static void round_trip_replay(struct rank *r, struct round_trip *t, void *graph)
{
	if (graph) {
		stream_replay(r->stream, graph);
		round_trip_check(r, t);
	} else {
		round_trip_run(r, t);
	}
}

static void exclusion_await(struct rank *r)
{
	for (int waits = 0; !ferry_group_error(r->group); waits++) {
		CHECK(r, waits < 500, "it never heard of its masks");
		rank_sleep_ms(10);
	}
}

/* A call may still be the one that learns of the masks, and a GPU's then shows it later. */
static void round_trip_is_excluded(struct rank *r, struct round_trip *t, void *graph)
{
	int err = 0;

	if (graph)
		stream_replay(r->stream, graph);
	else
		err = exchange_dispatch(&t->x, ROUTE_FUSED, NULL);
	REFUSED(r, rank_outcome(r, err), ENOTCONN, "until a clear of the masks readmits it");
	CHECK(r, rank_stats(r).culprit == (int32_t)r->id, "the culprit");
	round_trip_check_no_rows(r, t);
	if (!graph)
		REFUSED(r, exchange_combine(&t->x, NULL), ENOTCONN, "has been masked by");
	round_trip_check_no_sums(r, t);
}

/* On a GPU the mask is set inside a replay, of a graph from before. */
static void one_falls_silent(struct rank *r)
{
	bool graphs = r->stream && *(const bool *)r->team->arg;
	struct survivors m;

	survivors_open(r, &m);
	each_mode (mode) {
		void *whole_graph = NULL, *less_graph = NULL;
		struct round_trip whole, less;

		round_trip_plan(r, &whole, mode, (struct shape){0});
		round_trip_open(r, &whole);
		round_trip_open_without(r, &less, mode);
		if (graphs) {
			whole_graph = round_trip_capture(r, &whole);
			less_graph = round_trip_capture(r, &less);
		}
		rank_meet(r);
		round_trip_replay(r, &whole, whole_graph);
		for (int step = 0; r->id != LOST && step < 5; step++)
			round_trip_replay(r, &less, less_graph);
		CHECK(r, r->id == LOST || survivors_masked(r, &m) == 1 << LOST, "the wrong masks");
		CHECK(r, r->id == LOST || rank_stats(r).lapses == 1 + mode, "the wrong count");
		rank_meet(r);
		if (r->id == LOST) {
			exclusion_await(r);
			round_trip_is_excluded(r, &whole, whole_graph);
		}
		rank_meet(r);
		OK(r, ferry_mask_clear(r->group, r->stream));
		CHECK(r, !survivors_masked(r, &m), "a mask is left");
		round_trip_renew(&whole);
		OK(r, ferry_group_error(r->group));
		round_trip_replay(r, &whole, whole_graph);
		rank_meet(r);
		if (graphs) {
			stream_graph_free(whole_graph);
			stream_graph_free(less_graph);
		}
		round_trip_close(r, &whole);
		round_trip_close(r, &less);
	}
	survivors_close(r, &m);
}

Test(masks, a_silent_rank_is_skipped_has_no_results_and_is_then_readmitted)
{
	log_capture();
	for (int graphs = 0; graphs <= team_on_gpu(); graphs++)
		team_run((struct team){.masks = true, .timeout_ms = 1000, .arg = &(bool){graphs}},
			 one_falls_silent);
	cr_assert_gt(log_count("lapse 2: masked rank 3: rank 3 (host "), 0);
	cr_assert_geq(log_count("[3] FERRY ERROR rank 3 (host "), 2);
}

static void mask_is_set(struct rank *r)
{
	int32_t *live = stream_alloc(r->stream, 4 * sizeof(*live)), got[4];

	each_mode (mode) {
		struct round_trip t;

		round_trip_open_without(r, &t, mode);
		if (r->id != LOST) {
			OK(r, ferry_mask_set(r->group, LOST, r->stream));
			round_trip_run(r, &t);
			OK(r, ferry_mask_query(r->group, NULL, live, r->stream));
			stream_copy(r->stream, got, live, sizeof(got));
			CHECK(r, !memcmp(got, (int32_t[]){1, 1, 1, 0}, sizeof(got)),
			      "the live ranks");
			OK(r, ferry_mask_peek(r->group, got));
			CHECK(r, !memcmp(got, (int32_t[]){0, 0, 0, 1}, sizeof(got)),
			      "the host's masks");
			CHECK(r, !rank_stats(r).lapses, "it was waited for");
		}
		round_trip_close(r, &t);
	}
	stream_free(r->stream, live);
}

Test(masks, a_rank_that_is_masked_by_hand_is_not_waited_for)
{
	team_run((struct team){.masks = true, .timeout_ms = 600000}, mask_is_set);
}

/* Its watchdog may see a mask before the other's has said where the view ends. */
static void mask_follows_a_call(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	for (int round = 0; round < 8; round++) {
		uint32_t call;
		int err;

		DISPATCH(r, &t, NULL);
		COMBINE(r, &t, &call);
		rank_sleep_ms(r->id == LOST ? 60 : round);
		OK(r, ferry_group_error(r->group));
		/* It may be excluded once its launch has ended, before this returns. */
		err = ferry_complete(r->group, call, r->stream);
		if (r->id == LOST && err)
			REFUSED(r, err, ENOTCONN, "has been masked");
		else
			OK(r, err);
		if (r->id != LOST)
			OK(r, ferry_mask_set(r->group, LOST, r->stream));
		rank_outcome(r, 0);
		if (!err)
			COMBINED(r, &t);
		rank_meet(r);
		OK(r, ferry_mask_clear(r->group, r->stream));
		round_trip_renew(&t);
	}
	round_trip_close(r, &t);
}

Test(masks, a_mask_by_hand_spares_the_call_before_it)
{
	log_capture();
	team_run((struct team){.masks = true, .per_node = 4}, mask_follows_a_call);
}

/* Rank 0 has all that it needs, and so ends the call. No other rank can. */
static void write_fails_late(struct rank *r)
{
	struct survivors m;
	struct round_trip t;
	int err;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	survivors_open(r, &m);
	round_trip_open(r, &t);
	rank_meet(r);
	if (r->id == 0) {
		rank_sleep_ms(100);
		fakes_plan()->bad_entry = 1;
	}
	survivors_begin(r, &m, &t);
	err = rank_outcome(r, exchange_dispatch(&t.x, ROUTE_FUSED, NULL));
	if (!err)
		survivors_dispatched(r, &m, &t);
	for (int i = 0; !err && i < 2; i++)
		err = rank_outcome(r, ferry_barrier(r->group, r->stream));
	CHECK(r, !err || (err == -ENOTCONN && r->id == 0), ferry_last_error());
	CHECK(r, err || survivors_masked(r, &m) == 1, "the wrong masks");
	round_trip_close(r, &t);
	survivors_close(r, &m);
}

Test(masks, a_write_that_fails_after_its_call_has_ended_costs_only_its_rank)
{
	log_capture();
	fakes_start(NULL, "");
	team_run((struct team){.masks = true, .processes = !team_on_gpu()}, write_fails_late);
}

static void job_lose_others(struct job *job)
{
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++)
		if (reference_owner(job, job->ids[at]) != 0)
			job->ids[at] = -1;
}

static void all_others_leave(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){.each = (uint32_t[]){8, 0, 0, 0}});
	round_trip_open_losing(r, &t, job_lose_others);
	if (r->id) {
		ferry_group_destroy(r->group);
		r->group = NULL;
	}
	rank_meet(r);
	for (int step = 0; !r->id && step < 3; step++) {
		round_trip_run(r, &t);
		if (step)
			OK(r, ferry_mask_clear(r->group, r->stream));
	}
	round_trip_close(r, &t);
}

Test(masks, a_sole_survivor_goes_on)
{
	log_capture();
	team_run((struct team){.masks = true, .timeout_ms = 1000}, all_others_leave);
	cr_assert_eq(log_count("ERROR"), 0);
}

/* The others have masked it, and gone, by the time that it makes its call. */
static void one_comes_after_all(struct rank *r)
{
	struct round_trip t;

	round_trip_open_without(r, &t, DECODE);
	if (r->id != LOST) {
		round_trip_run(r, &t);
		rank_sleep_ms(100);
	}
	rank_meet(r);
	if (r->id != LOST) {
		ferry_group_destroy(r->group);
		r->group = NULL;
	}
	rank_meet(r);
	if (r->id == LOST) {
		exclusion_await(r);
		round_trip_is_excluded(r, &t, NULL);
	}
	round_trip_close(r, &t);
}

Test(masks, a_late_rank_does_not_take_itself_for_the_sole_survivor)
{
	log_capture();
	team_run((struct team){.masks = true, .timeout_ms = 1000, .per_node = 1},
		 one_comes_after_all);
}

/* No deadline is near, so it is the others who settle it. */
static void one_pair_is_parted(struct rank *r)
{
	const uint32_t parted = *(const uint32_t *)r->team->arg, asker = LOST - parted;
	int32_t masked[4];
	int err;

	if (r->id == asker)
		OK(r, ferry_mask_set(r->group, parted, r->stream));
	err = rank_outcome(r, ferry_barrier(r->group, r->stream));
	CHECK(r, err == (r->id == parted ? -ENOTCONN : 0), ferry_last_error());
	for (int i = 0; !err && i < 2; i++)
		OK(r, rank_outcome(r, ferry_barrier(r->group, r->stream)));
	OK(r, ferry_mask_peek(r->group, masked));
	for (uint32_t rank = 0; !err && rank < r->ranks; rank++)
		CHECK(r, masked[rank] == (rank == parted), "the wrong masks");
	CHECK(r, err || rank_stats(r).lapses == (r->id != asker), "the wrong count");
}

Test(masks, a_rank_that_one_peer_has_masked_is_dropped_by_all)
{
	log_capture();
	for (uint32_t parted = 0; parted <= LOST; parted += LOST)
		team_run((struct team){.masks = true, .timeout_ms = 600000, .arg = &parted},
			 one_pair_is_parted);
}

enum return_of {
	RETURNS,
	STAYS_AWAY,
	IS_MASKED_AGAIN,
	RETURNS_TOO_LATE,
};

/* As vLLM recovers: each rank resets when it can, they meet, and the next step may be a replay. */
static void ranks_recover(struct rank *r)
{
	const enum return_of way = *(const enum return_of *)r->team->arg;
	bool comes = r->id != LOST || way == RETURNS;
	struct round_trip whole, less, *next = way == RETURNS ? &whole : &less;
	struct survivors m;
	void *graph;

	survivors_open(r, &m);
	round_trip_plan(r, &whole, DECODE, (struct shape){0});
	round_trip_open(r, &whole);
	round_trip_open_without(r, &less, DECODE);
	graph = r->stream ? round_trip_capture(r, next) : NULL;
	rank_meet(r);
	if (r->id != LOST) {
		OK(r, ferry_mask_set(r->group, LOST, r->stream));
		round_trip_run(r, &less);
	}
	rank_meet(r);
	/* One healthy rank comes more than a deadline after the others, and another comes twice. */
	rank_sleep_ms(r->id == 1 && way == RETURNS ? 1500 : 0);
	for (uint32_t resets = 0; comes && resets <= (r->id == 2); resets++)
		OK(r, ferry_mask_reset(r->group, r->stream));
	CHECK(r, !comes || !survivors_masked(r, &m), "a mask is left");
	if (comes && way == IS_MASKED_AGAIN)
		OK(r, ferry_mask_set(r->group, LOST, r->stream));
	rank_meet(r);
	for (int step = 0; comes && step < 3; step++)
		round_trip_replay(r, next, graph);
	CHECK(r, !comes || survivors_masked(r, &m) == (way == RETURNS ? 0 : 1U << LOST),
	      "the masks");
	rank_meet(r);
	if (!comes && way == RETURNS_TOO_LATE) {
		OK(r, ferry_mask_reset(r->group, r->stream));
		round_trip_is_excluded(r, &less, graph);
	}
	rank_meet(r);
	if (graph)
		stream_graph_free(graph);
	round_trip_close(r, &whole);
	round_trip_close(r, &less);
	survivors_close(r, &m);
}

Test(masks, ranks_may_reset_more_than_a_deadline_apart)
{
	log_capture();
	team_run(
		(struct team){.masks = true, .timeout_ms = 1000, .arg = &(enum return_of){RETURNS}},
		ranks_recover);
}

Test(masks, after_a_reset_a_rank_that_was_masked_is_not_awaited_for_a_deadline)
{
	log_capture();
	for (enum return_of way = STAYS_AWAY; way <= RETURNS_TOO_LATE; way++)
		team_run((struct team){.masks = true, .timeout_ms = 600000, .arg = &way},
			 ranks_recover);
}

static void misuse(struct rank *r)
{
	struct round_trip t;
	uint32_t call;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	REFUSED(r, ferry_mask_set(r->group, 4, r->stream), EINVAL, "rank 4 in a group of 4");
	REFUSED(r, ferry_mask_query(r->group, NULL, NULL, r->stream), EINVAL, "masked is NULL");
	REFUSED(r, ferry_mask_clear(NULL, r->stream), EINVAL, "the group is NULL");
	DISPATCH(r, &t, &call);
	REFUSED(r, ferry_mask_clear(r->group, r->stream), EBUSY, "a call is open");
	OK(r, ferry_complete(r->group, call, r->stream));
	OK(r, ferry_mask_clear(r->group, r->stream));
	rank_meet(r);
	REFUSED(r, rank_outcome(r, exchange_combine(&t.x, NULL)), EINVAL, "holds no route");
	round_trip_close(r, &t);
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
