/* SPDX-License-Identifier: MIT */
/*
 * One rank's failure reaches all, under its name. test/faults/soak.c has the same at random points.
 */
#include "test/support/inject.h"
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(faults, .timeout = 120);

static int round_trip_try(struct rank *r, struct round_trip *t)
{
	int err = exchange_dispatch(&t->x, t->routing, NULL);

	return rank_outcome(r, err ? err : exchange_combine(&t->x, NULL));
}

static void one_is_killed(struct rank *r)
{
	struct injection *i = (struct injection *)r->team->arg;
	struct round_trip t;
	int err = 0;

	round_trip_plan(r, &t, (enum mode)i->seed, (struct shape){0});
	round_trip_open(r, &t);
	round_trip_run(r, &t);
	/* A segment without a name cannot outlive its processes. */
	CHECK(r, lines_count("/proc/self/maps", "memfd:ferry") >= 2, "a window has a name");
	if (r->id == i->victim)
		inject_start(r, i);
	while (!err)
		err = rank_outcome(r, exchange_dispatch(&t.x, t.routing, NULL));
	inject_check_blame(r, i, err);
	rank_drop(r, i->victim);
	round_trip_close(r, &t);
	ferry_group_destroy(r->group);
	inject_regroup(r, i);
}

Test(faults, a_killed_rank_is_named_within_two_deadlines)
{
	struct injection *i = team_shared(sizeof(*i));

	each_mode (mode) {
		*i = (struct injection){mode, FAILURE_KILL, .victim = 3, .delay_us = 20000};
		team_run((struct team){.nodes = (uint32_t[]){0, 0, 1, 1},
				       .timeout_ms = 2000,
				       .processes = true,
				       .mortal = true,
				       .arg = i},
			 one_is_killed);
		cr_assert_lt(i->slowest_ms, 4000);
	}
}

/* The deadline outlasts the test. */
static void neighbour_ends(struct rank *r)
{
	bool destroys = r->team->arg;
	int err;

	OK(r, rank_outcome(r, ferry_barrier(r->group, r->stream)));
	rank_meet(r);
	if (r->id == 3 && destroys)
		ferry_group_destroy(r->group);
	else if (r->id == 3)
		raise(SIGKILL);
	rank_drop(r, 3);
	err = rank_outcome(r, ferry_barrier(r->group, r->stream));
	if (r->team->masks) {
		CHECK(r, !err && rank_stats(r).lapses == 1, ferry_last_error());
		return;
	}
	REFUSED(r, err, ETIMEDOUT, "has died, or has destroyed its group");
	CHECK(r, rank_stats(r).culprit == 3, ferry_last_error());
}

Test(faults, a_neighbour_that_has_ended_is_known_at_once)
{
	struct team team = {.per_node = 4, .timeout_ms = 600000, .processes = true, .mortal = true};

	log_capture();
	team_run(team, neighbour_ends);
	team.masks = true;
	team_run(team, neighbour_ends);
	team.masks = false;
	team.arg = "destroys";
	team_run(team, neighbour_ends);
	/* No write goes to it, and the other node hears by its local peer. */
	team.nodes = (uint32_t[]){0, 1, 1, 1};
	team.arg = NULL;
	team_run(team, neighbour_ends);
}

static void one_is_stopped(struct rank *r)
{
	pid_t pids[2];

	rank_gather(r, &(pid_t){getpid()}, pids, sizeof(*pids));
	if (r->id) {
		raise(SIGSTOP);
	} else {
		REFUSED(r, rank_outcome(r, ferry_barrier(r->group, r->stream)), ETIMEDOUT,
			"rank 1");
		kill(pids[1], SIGCONT);
	}
}

Test(faults, a_long_silence_gets_a_warning_before_the_deadline)
{
	log_capture();
	team_run((struct team){.ranks = 2, .timeout_ms = 6000, .processes = true}, one_is_stopped);
	cr_assert_eq(log_count("is awaited, and has not answered for 5 s"), 1);
}

static void one_is_absent(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	if (r->id != 3) {
		REFUSED(r, round_trip_try(r, &t), ETIMEDOUT, "rank 3 (host ");
		REFUSED(r, ferry_barrier(r->group, r->stream), ETIMEDOUT,
			"is running, but late: it did not make this call in 1500 ms");
	}
	round_trip_close(r, &t);
}

Test(faults, a_rank_that_never_calls_is_named_by_those_that_only_wait_for_its_neighbour)
{
	team_run((struct team){.timeout_ms = 1500}, one_is_absent);
}

static void rows_overflow(struct rank *r)
{
	enum mode mode = *(const enum mode *)r->team->arg;
	struct round_trip t;

	round_trip_plan(r, &t, mode, (struct shape){0});
	round_trip_choose(&t, 0, -1);
	t.job.stride = 0;
	round_trip_open(r, &t);
	t.x.route.rows = r->id ? t.x.route.rows : 16;
	REFUSED(r, round_trip_try(r, &t), EOVERFLOW, "needs 32 rows, but the route's `rows` is 16");
	CHECK(r, rank_stats(r).culprit == 0, ferry_last_error());
	round_trip_close(r, &t);
}

Test(faults, an_overflow_reaches_every_rank_that_lost_a_token)
{
	each_mode (mode)
		team_run((struct team){.arg = &mode}, rows_overflow);
}

struct bad_id {
	enum mode mode;
	int64_t id;
};

/* A CPU rank refuses the call, and so is missed. A GPU finds the id under way. */
static void id_is_bad(struct rank *r)
{
	const struct bad_id *bad = r->team->arg;
	struct round_trip t;
	int32_t *sources;
	int err;

	round_trip_plan(r, &t, bad->mode, (struct shape){0});
	t.job.ids[job_slots(&t.job, 1, 3)] = t.job.ids[job_slots(&t.job, 1, 3) + 1] = -1;
	round_trip_open(r, &t);
	if (r->id == 1)
		stream_copy(r->stream, t.x.buffers[IN_IDS].at + 6 * sizeof(bad->id), &bad->id,
			    sizeof(bad->id));
	err = round_trip_try(r, &t);
	if (r->id == 1 || r->stream)
		REFUSED(r, err, EINVAL, "token 3 has expert id");
	else
		REFUSED(r, err, ETIMEDOUT, "rank 1 (host ");
	sources = round_trip_read(&t, OUT_SOURCES);
	for (size_t row = 0; row < t.x.route.rows; row++)
		CHECK(r, sources[2 * row] != 1 || sources[2 * row + 1] != 3, "an expert got it");
	free(sources);
	round_trip_close(r, &t);
}

Test(faults, a_bad_id_reaches_no_expert_and_leaves_nobody_waiting)
{
	static const int64_t ids[] = {8, -2, (INT64_C(1) << 32) + 1};

	for (size_t i = 0; i < 2 * LENGTH(ids); i++)
		team_run((struct team){.timeout_ms = 1000,
				       .arg = &(struct bad_id){i % 2, ids[i / 2]}},
			 id_is_bad);
}

static void calls_cross(struct rank *r)
{
	struct round_trip t;
	uint32_t call;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	round_trip_run(r, &t);
	/* Each takes another channel, where the other never comes. */
	if (r->id)
		DISPATCH(r, &t, &call);
	else
		COMBINE(r, &t, &call);
	REFUSED(r, rank_outcome(r, ferry_complete(r->group, call, r->stream)), ETIMEDOUT,
		"waits too, as when ranks make different calls");
	round_trip_close(r, &t);
}

Test(faults, ranks_that_wait_for_each_other_are_told_so)
{
	team_run((struct team){.ranks = 2, .per_node = 1, .timeout_ms = 1000}, calls_cross);
}
