/* SPDX-License-Identifier: MIT */
/* One rank's failure reaches all, under its name. test/soak.c has the same at random points. */
#include "test/injury.h"
#include <errno.h>
#include <stdlib.h>

TestSuite(faults, .timeout = 120);

static int trip_try(struct rank *r, struct trip *t)
{
	int err = exchange_dispatch(&t->x, t->routing, NULL);

	return rank_outcome(r, err ? err : exchange_combine(&t->x, NULL));
}

static void one_is_killed(struct rank *r)
{
	struct injury *i = (struct injury *)r->team->arg;
	struct trip t;
	int err = 0;

	trip_plan(r, &t, (enum mode)i->seed, (struct shape){0});
	trip_open(r, &t);
	trip_run(r, &t);
	/* A segment without a name cannot outlive its processes. */
	CHECK(r, lines_count("/proc/self/maps", "memfd:ferry") >= 2, "a window has a name");
	if (r->id == i->victim)
		injury_start(r, i);
	while (!err)
		err = rank_outcome(r, exchange_dispatch(&t.x, t.routing, NULL));
	injury_named(r, i, err);
	rank_drop(r, i->victim);
	trip_close(r, &t);
	ferry_group_destroy(r->group);
	injury_regroup(r, i);
}

Test(faults, a_killed_rank_is_named_within_two_deadlines)
{
	struct injury *i = team_shared(sizeof(*i));

	each_mode (mode) {
		*i = (struct injury){mode, HARM_KILL, .victim = 3, .delay_us = 20000};
		team_run((struct team){.nodes = (uint32_t[]){0, 0, 1, 1},
				       .timeout_ms = 2000,
				       .processes = true,
				       .mortal = true,
				       .arg = i},
			 one_is_killed);
		cr_assert_lt(i->slowest_ms, 4000);
	}
}

static void one_is_absent(struct rank *r)
{
	struct trip t;

	trip_plan(r, &t, DECODE, (struct shape){0});
	trip_open(r, &t);
	if (r->id != 3) {
		REFUSED(r, trip_try(r, &t), ETIMEDOUT, "rank 3 (host ");
		REFUSED(r, ferry_barrier(r->group, r->stream), ETIMEDOUT,
			"is running, but late: it did not make this call in 1500 ms");
	}
	trip_close(r, &t);
}

Test(faults, a_rank_that_never_calls_is_named_by_those_that_only_wait_for_its_neighbour)
{
	team_run((struct team){.timeout_ms = 1500}, one_is_absent);
}

static void rows_overflow(struct rank *r)
{
	enum mode mode = *(const enum mode *)r->team->arg;
	struct trip t;

	trip_plan(r, &t, mode, (struct shape){0});
	trip_choose(&t, 0, -1);
	t.job.stride = 0;
	trip_open(r, &t);
	t.x.route.rows = r->id ? t.x.route.rows : 16;
	REFUSED(r, trip_try(r, &t), EOVERFLOW, "needs 32 rows, but the route's `rows` is 16");
	CHECK(r, rank_stats(r).culprit == 0, ferry_last_error());
	trip_close(r, &t);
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
	struct trip t;
	int32_t *sources;
	int err;

	trip_plan(r, &t, bad->mode, (struct shape){0});
	t.job.ids[job_slots(&t.job, 1, 3)] = t.job.ids[job_slots(&t.job, 1, 3) + 1] = -1;
	trip_open(r, &t);
	if (r->id == 1)
		stream_copy(r->stream, t.x.buffers[IN_IDS].at + 6 * sizeof(bad->id), &bad->id,
			    sizeof(bad->id));
	err = trip_try(r, &t);
	if (r->id == 1 || r->stream)
		REFUSED(r, err, EINVAL, "token 3 has expert id");
	else
		REFUSED(r, err, ETIMEDOUT, "rank 1 (host ");
	sources = trip_read(&t, OUT_SOURCES);
	for (size_t row = 0; row < t.x.route.rows; row++)
		CHECK(r, sources[2 * row] != 1 || sources[2 * row + 1] != 3, "an expert got it");
	free(sources);
	trip_close(r, &t);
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
	struct trip t;
	uint32_t call;

	trip_plan(r, &t, DECODE, (struct shape){0});
	trip_open(r, &t);
	trip_run(r, &t);
	/* Each takes another channel, where the other never comes. */
	if (r->id)
		DISPATCH(r, &t, &call);
	else
		COMBINE(r, &t, &call);
	REFUSED(r, rank_outcome(r, ferry_complete(r->group, call, r->stream)), ETIMEDOUT,
		"waits too, as when ranks make different calls");
	trip_close(r, &t);
}

Test(faults, ranks_that_wait_for_each_other_are_told_so)
{
	team_run((struct team){.ranks = 2, .per_node = 1, .timeout_ms = 1000}, calls_cross);
}
