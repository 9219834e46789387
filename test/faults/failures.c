/* SPDX-License-Identifier: MIT */
/* What a failure leaves: outputs that cannot pass for a result, a line in the log, a trap. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(failures, .timeout = 120, .init = log_capture);

enum {
	ABSENT = 3,
	DEADLINE_MS = 700,
};

/* With every kind of output. The first round trip leaves a good result in each. */
static void round_trip_begin(struct rank *r, struct round_trip *t, enum mode mode)
{
	round_trip_plan(r, t, mode, (struct shape){.tokens = 40});
	t->routing = ROUTE_FUSED;
	t->job.plain = false;
	t->job.format = FERRY_FP8;
	t->job.grads = true;
	round_trip_open(r, t);
	DISPATCH(r, t, NULL);
	COMBINE(r, t, NULL);
	OK(r, rank_outcome(r, 0));
	rank_meet(r);
}

static void later_calls_fail(struct rank *r, struct round_trip *t, int code)
{
	REFUSED(r, exchange_dispatch(&t->x, t->routing, NULL), code, "rank ");
	round_trip_check_no_rows(r, t);
	REFUSED(r, exchange_combine(&t->x, NULL), code, "rank ");
	round_trip_check_no_sums(r, t);
}

static void one_misses_a_call(struct rank *r)
{
	for (int combines = 0; combines < 2; combines++) {
		struct round_trip t;

		round_trip_begin(r, &t, combines ? PREFILL : DECODE);
		if (r->id != ABSENT && combines) {
			REFUSED(r, rank_outcome(r, exchange_combine(&t.x, NULL)), ETIMEDOUT,
				"rank 3");
			round_trip_check_no_sums(r, &t);
		} else if (r->id != ABSENT) {
			REFUSED(r, rank_outcome(r, exchange_dispatch(&t.x, t.routing, NULL)),
				ETIMEDOUT, "rank 3");
			round_trip_check_no_rows(r, &t);
		}
		if (r->id != ABSENT)
			later_calls_fail(r, &t, ETIMEDOUT);
		round_trip_close(r, &t);
		rank_regroup(r);
	}
}

Test(failures, a_call_that_times_out_and_all_later_ones_give_nan_and_no_rows)
{
	team_run((struct team){.timeout_ms = DEADLINE_MS, .sms = 3}, one_misses_a_call);
	team_run((struct team){.timeout_ms = DEADLINE_MS, .per_node = 4}, one_misses_a_call);
}

static void abort_comes_between(struct rank *r)
{
	uint32_t dispatch, combine;
	struct round_trip t;

	round_trip_begin(r, &t, DECODE);
	t.routing = ROUTE_KEPT;
	DISPATCH(r, &t, &dispatch);
	COMBINE(r, &t, &combine);
	stream_wait(r->stream);
	rank_meet(r);
	OK(r, ferry_group_abort(r->group));
	REFUSED(r, ferry_complete(r->group, dispatch, r->stream), ECANCELED, "aborted");
	round_trip_check_no_rows(r, &t);
	REFUSED(r, ferry_complete(r->group, combine, r->stream), ECANCELED, "aborted");
	round_trip_check_no_sums(r, &t);
	later_calls_fail(r, &t, ECANCELED);
	round_trip_close(r, &t);
}

Test(failures, an_abort_spoils_open_calls_and_those_on_a_kept_route)
{
	team_run((struct team){0}, abort_comes_between);
	team_run((struct team){.ranks = 1}, abort_comes_between);
}

static void replays_go_on(struct rank *r)
{
	bool aborts = r->team->arg;
	struct round_trip t;
	void *graph;

	round_trip_begin(r, &t, DECODE);
	graph = round_trip_capture(r, &t);
	rank_meet(r);
	if (aborts)
		OK(r, ferry_group_abort(r->group));
	for (int replay = 0; replay < 3 && (aborts || r->id != ABSENT); replay++) {
		stream_replay(r->stream, graph);
		round_trip_check_no_rows(r, &t);
		round_trip_check_no_sums(r, &t);
		CHECK(r, log_find("FERRY ERROR")[0], "the result came before the log's line");
	}
	rank_meet(r);
	stream_graph_free(graph);
	round_trip_close(r, &t);
}

Test(failures, replays_after_a_timeout_or_an_abort_give_nan_and_no_rows)
{
	if (!team_on_gpu())
		cr_skip_test("needs TEST_DEVICE=gpu");
	team_run((struct team){.timeout_ms = DEADLINE_MS}, replays_go_on);
	team_run((struct team){.arg = "abort"}, replays_go_on);
	team_run((struct team){.ranks = 1, .arg = "abort"}, replays_go_on);
}

static void route_is_carried_over(struct rank *r)
{
	struct round_trip t;

	round_trip_begin(r, &t, PREFILL);
	t.x.route.rows--;
	REFUSED(r, rank_outcome(r, exchange_dispatch(&t.x, ROUTE_FUSED, NULL)), EOVERFLOW, "needs");
	t.x.route.rows++;
	rank_regroup(r);
	t.x.group = r->group;
	REFUSED(r, rank_outcome(r, exchange_dispatch(&t.x, ROUTE_KEPT, NULL)), EINVAL,
		"holds no route");
	round_trip_close(r, &t);
}

Test(failures, a_route_whose_making_failed_is_refused_by_the_next_group)
{
	team_run((struct team){.ranks = 1}, route_is_carried_over);
}

/* Nobody makes a call, or asks for the error. */
static void one_aborts(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	char line[64];

	opts.job_rank = r->team->arg ? FERRY_JOB_RANK(10 + r->id) : 0;
	OK(r, ferry_group_create(&opts, &r->group));
	if (r->id == ABSENT)
		OK(r, ferry_group_abort(r->group));
	snprintf(line, sizeof(line), "[%u] FERRY ERROR rank 3 (host ", r->id);
	for (int waits = 0; !*log_find(line); waits++) {
		CHECK(r, waits < 500, "nothing was logged");
		rank_sleep_ms(10);
	}
	REFUSED(r, ferry_barrier(r->group, r->stream), ECANCELED, "aborted");
}

Test(failures, each_rank_logs_the_first_once_with_the_culprits_job_rank_process_and_gpu)
{
	char words[64];

	setenv("SLURM_PROCID", "1", 1);
	setenv("RANK", "7", 1);
	team_run((struct team){.no_group = true, .arg = "given"}, one_aborts);
	snprintf(words, sizeof(words), ", job rank 13, process %d, %s", getpid(),
		 team_on_gpu() ? "GPU 0 at " : "no GPU");
	cr_assert_eq(log_count(words), 4);
	cr_assert_eq(log_count("ERROR"), 4);
	log_capture();
	team_run((struct team){.no_group = true}, one_aborts);
	cr_assert_eq(log_count(", job rank 7, "), 4);
}

static void replay_traps(struct rank *r)
{
	struct round_trip t;
	void *graph;

	round_trip_begin(r, &t, DECODE);
	graph = round_trip_capture(r, &t);
	rank_meet(r);
	if (!r->id) {
		stream_replay(r->stream, graph);
		CHECK(r, stream_has_trapped(r->stream), "the context survived");
		CHECK(r, *log_find("[0] FERRY ERROR rank 1 (host "), "the trap came first");
		REFUSED(r, exchange_combine(&t.x, NULL), ETIMEDOUT, "rank 1 (host ");
	}
	rank_meet(r);
	ferry_group_destroy(r->group);
	_exit(0);
}

Test(failures, with_traps_a_replay_traps_after_the_logs_line)
{
	if (!team_on_gpu())
		cr_skip_test("needs TEST_DEVICE=gpu");
	setenv("FERRY_DEBUG", "none", 1);
	team_run((struct team){.ranks = 2, .timeout_ms = 3000, .traps = true, .processes = true},
		 replay_traps);
}
