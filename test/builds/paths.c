/* SPDX-License-Identifier: MIT */
/*
 * For races.sh: a few small round trips on each of the kernels' paths, most of which a seeded walk
 * seldom takes. A rank with local peers has one coop, for the reason that team_draw() gives.
 */
#include "test/support/round_trip.h"
#include <stdio.h>

TestSuite(paths, .timeout = 600);

struct trip {
	uint32_t tokens; /* the most of a rank; 8 can be direct or boxed, and 16 in place */
	enum mode mode;
	bool late_weights, registered, in_halves, by_rank;
};

static void trip_run(struct rank *r, struct trip trip)
{
	const uint32_t each[8] = {trip.tokens, trip.tokens / 2, 0, 1};
	struct round_trip t;
	uint32_t call;

	round_trip_plan(r, &t, trip.mode, (struct shape){0, 128, 12, 8, each});
	job_route_evenly(&t.job, trip.tokens);
	t.job.plain = false;
	t.job.late_weights = trip.late_weights;
	t.job.max_tokens = trip.mode == DECODE ? trip.tokens : 0;
	if (trip.by_rank) {
		t.job.layout = FERRY_PER_RANK;
		t.job.stride = trip.tokens;
	}
	if (trip.registered)
		t.job.rows_in_place = t.job.answers_in_place = JOB_ALL_RANKS;
	round_trip_open(r, &t);
	if (trip.in_halves) {
		DISPATCH(r, &t, &call);
		OK(r, ferry_complete(r->group, call, r->stream));
		COMBINE(r, &t, &call);
		OK(r, ferry_complete(r->group, call, r->stream));
		round_trip_check(r, &t);
	} else {
		round_trip_run(r, &t);
	}
	round_trip_close(r, &t);
}

static void trips_run(struct rank *r)
{
	static const struct trip trips[] = {
		{7, .mode = DECODE},
		{7, DECODE, .late_weights = true},
		{3, DECODE, .late_weights = true, .in_halves = true},
		{40, DECODE, .late_weights = true},
		{40, DECODE, .registered = true},
		{40, DECODE, .registered = true, .by_rank = true},
		{40, DECODE, .late_weights = true, .registered = true},
		{40, PREFILL, .registered = true},
	};

	for (size_t i = 0; i < LENGTH(trips); i++) {
		snprintf(r->note, sizeof(r->note), ", trip %zu", i);
		trip_run(r, trips[i]);
	}
}

static void sparse_trip_run(struct rank *r)
{
	trip_run(r, (struct trip){40, .mode = DECODE});
}

Test(paths, are_exact)
{
	static const struct team teams[] = {
		{.ranks = 1, .sms = 3, .window_bytes = 2 << 20},
		{.ranks = 2, .per_node = 2, .sms = 1, .window_bytes = 2 << 20},
		{.ranks = 2, .per_node = 2, .sms = 1}, /* with boxes */
		{.ranks = 2, .per_node = 1, .sms = 3, .window_bytes = 2 << 20},
		{.ranks = 4, .per_node = 2, .sms = 1, .window_bytes = 2 << 20},
	};

	for (size_t i = 0; i < LENGTH(teams); i++)
		team_run(teams[i], trips_run);
	team_run((struct team){.ranks = 8, .per_node = 1, .sms = 2, .window_bytes = 2 << 20},
		 sparse_trip_run);
}
