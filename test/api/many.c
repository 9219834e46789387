/* SPDX-License-Identifier: MIT */
/* Groups of many nodes, where a work item has several sources, and headers ride with rows. */
#include "test/support/walk.h"
#include <stdlib.h>

TestSuite(many, .timeout = 600);

static void walk_run(struct rank *r)
{
	struct walk w;

	walk_open(r, &w, *(const uint64_t *)r->team->arg, false);
	while (w.trips < 2 * (uint64_t)TRIPS)
		OK(r, walk_move(r, &w));
	OK(r, walk_finish(r, &w));
	walk_close(r, &w);
}

Test(many, calls_of_any_shape_are_exact_among_eight_nodes_and_more)
{
	static const uint32_t uneven[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 1};
	static const struct team teams[] = {
		{.ranks = 9, .per_node = 1, .sms = 2, .window_bytes = 1 << 20},
		{.ranks = 16, .per_node = 2, .sms = 1, .window_bytes = 2 << 20},
		{.ranks = LENGTH(uneven), .nodes = uneven, .sms = 1, .window_bytes = 8 << 20},
	};

	for (uint64_t seed = 0; seed < (getenv("TEST_LONG") ? 30 : LENGTH(teams)); seed++) {
		struct team team = teams[seed % LENGTH(teams)];

		team.arg = &seed;
		team_run(team, walk_run);
	}
}

static void trip_plan(struct rank *r, struct round_trip *t, enum mode mode, uint32_t tokens)
{
	round_trip_plan(r, t, mode, (struct shape){tokens, 32, 256, 8, NULL});
	job_route_evenly(&t->job, tokens);
	t->job.plain = false;
	t->job.max_tokens = mode == DECODE ? tokens : 0;
}

/* The ranks meet between calls, so that none is late with the credit that a header could carry. */
static void posts_count(struct rank *r)
{
	const uint32_t calls = 20, links = rank_stats(r).nodes - 1;
	struct round_trip t;
	uint64_t before = 0;

	trip_plan(r, &t, DECODE, *(const uint32_t *)r->team->arg);
	round_trip_open(r, &t);
	for (uint32_t call = 0; call < 4 + calls; call++) {
		OK(r, rank_outcome(r, call % 2 ? exchange_combine(&t.x, NULL)
					       : exchange_dispatch(&t.x, ROUTE_FUSED, NULL)));
		rank_meet(r);
		if (call == 3)
			before = rank_stats(r).writes;
		rank_meet(r);
	}
	CHECK(r, rank_stats(r).writes - before == (uint64_t)calls * links, "other posts");
	round_trip_check(r, &t);
	round_trip_close(r, &t);
}

Test(many, a_call_of_one_chunk_makes_one_post_for_each_other_node)
{
	const uint32_t one = 1, past_direct = 20;

	setenv("FERRY_SIGNAL", "immediate", 1);
	team_run((struct team){.ranks = 6, .sms = 1, .arg = &one}, posts_count);
	team_run((struct team){.ranks = 16, .sms = 1, .arg = &one}, posts_count);
	team_run((struct team){.ranks = 8, .per_node = 1, .sms = 1, .arg = &past_direct},
		 posts_count);
}

/* No call on the other channel follows, so each credit must be asked for. */
static void dispatches_follow(struct rank *r)
{
	struct round_trip t;

	trip_plan(r, &t, DECODE, 3);
	round_trip_open(r, &t);
	for (uint32_t repeats = 0; repeats < 4; repeats++) {
		round_trip_run(r, &t);
		for (uint32_t i = 0; i < repeats; i++) {
			round_trip_renew(&t);
			DISPATCH(r, &t, NULL);
			DISPATCHED(r, &t);
		}
	}
	round_trip_close(r, &t);
}

Test(many, a_credit_that_has_found_no_ride_comes_when_it_is_needed)
{
	team_run((struct team){.ranks = 6, .sms = 2}, dispatches_follow);
}

static void sizes_run(struct rank *r)
{
	static const uint32_t tokens[] = {1, 8, 40};

	each_mode (mode) {
		for (size_t i = 0; i < LENGTH(tokens); i++) {
			struct round_trip t;

			trip_plan(r, &t, mode, tokens[i]);
			t.job.late_weights = mode == DECODE && i;
			round_trip_once(r, &t);
		}
	}
}

Test(many, calls_of_128_ranks_are_exact)
{
	if (!getenv("TEST_LONG") || team_on_gpu())
		cr_skip_test("takes minutes, on CPU ranks: set TEST_LONG");
	for (uint32_t per_node = 4; per_node <= 8; per_node *= 2)
		team_run((struct team){128, per_node, .window_bytes = 8 << 20, .timeout_ms = 300000,
				       .sms = 1, .processes = true},
			 sizes_run);
}
