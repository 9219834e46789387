/* SPDX-License-Identifier: MIT */
/*
 * Weights that come only with the combine. Those of the tokens go in its header if they fit, and
 * else in a call before it. Those of the rows are where they are needed already.
 */
#include "test/support/round_trip.h"
#include <errno.h>

TestSuite(weights, .timeout = 120);

static void late_plan(struct rank *r, struct round_trip *t, uint32_t max_tokens)
{
	static const uint32_t tokens[] = {150, 0, 7, 64};

	round_trip_plan(r, t, DECODE, (struct shape){.topk = 3, .hidden = 128, .each = tokens});
	job_route_evenly(&t->job, max_tokens);
	t->job.plain = false;
	t->job.late_weights = true;
	t->job.max_tokens = max_tokens;
}

/* Without a bound on the tokens, no header can be sized for them. */
static void weights_replaced(struct rank *r)
{
	static const uint32_t sums[] = {0, FERRY_NO_NODE_SUM, FERRY_SUM_AT_HOME};

	for (uint32_t i = 0; i < 2 * LENGTH(sums); i++) {
		struct round_trip t;

		late_plan(r, &t, i % 2 * 150);
		t.job.sums = sums[i / 2];
		round_trip_open(r, &t);
		round_trip_run(r, &t);
		/* The route keeps them, for another combine and through another dispatch. */
		t.x.combine.flags &= ~FERRY_NEW_WEIGHTS;
		t.x.combine.weights = t.x.dispatch.weights = NULL;
		COMBINE(r, &t, NULL);
		COMBINED(r, &t);
		OK(r, exchange_dispatch(&t.x, ROUTE_KEPT, NULL));
		COMBINE(r, &t, NULL);
		COMBINED(r, &t);
		round_trip_close(r, &t);
	}
}

Test(weights, new_ones_replace_those_of_the_route)
{
	team_run((struct team){.ranks = 1}, weights_replaced);
	team_run((struct team){.per_node = 4}, weights_replaced);
	team_run((struct team){.nodes = (uint32_t[]){0, 1, 1, 1}}, weights_replaced);
	/* Here the rows take rounds. */
	team_run((struct team){.window_bytes = 560 << 10}, weights_replaced);
}

static void flags_differ(struct rank *r)
{
	struct round_trip t;
	int err;

	late_plan(r, &t, *(const uint32_t *)r->team->arg);
	t.job.late_weights = r->id != 2;
	round_trip_open(r, &t);
	DISPATCH(r, &t, NULL);
	err = exchange_combine(&t.x, NULL);
	stream_wait(r->stream);
	REFUSED(r, err ? err : ferry_group_error(r->group), EINVAL, "FERRY_NEW_WEIGHTS");
	round_trip_close(r, &t);
}

Test(weights, ranks_that_disagree_on_new_ones_all_fail)
{
	team_run((struct team){.per_node = 1, .arg = &(uint32_t){150}}, flags_differ);
	team_run((struct team){.per_node = 1, .arg = &(uint32_t){0}}, flags_differ);
}

static void weights_are_the_rows(struct rank *r)
{
	static const uint32_t sums[] = {0, FERRY_NO_NODE_SUM, FERRY_SUM_AT_HOME};

	for (uint32_t i = 0; i < 2 * LENGTH(sums); i++) {
		const struct buffer *given;
		struct round_trip t;

		late_plan(r, &t, 150);
		t.job.late_weights = false;
		t.job.layout = i % 2 ? FERRY_PER_EXPERT : FERRY_PER_RANK;
		t.job.sums = sums[i / 2];
		round_trip_open(r, &t);
		/* The route's are all 1, and the rows' are those that the reference expects. */
		t.x.dispatch.weights = NULL;
		DISPATCH(r, &t, NULL);
		given = &t.x.buffers[OUT_WEIGHTS];
		stream_copy(r->stream, given->at, given->want, given->rows * given->row_bytes);
		t.x.combine.flags |= FERRY_ROW_WEIGHTS;
		t.x.combine.weights = t.x.dispatch.out_weights;
		COMBINE(r, &t, NULL);
		COMBINED(r, &t);
		round_trip_close(r, &t);
	}
}

Test(weights, those_of_the_rows_take_the_place_of_the_routes)
{
	team_run((struct team){.ranks = 1}, weights_are_the_rows);
	team_run((struct team){.per_node = 4}, weights_are_the_rows);
	team_run((struct team){.window_bytes = 560 << 10}, weights_are_the_rows);
}

/* Both trips have the same tokens. The second gives the ids, the weights and the sums to expect. */
static void trips_open_fewer(struct rank *r, struct round_trip *whole, struct round_trip *fewer,
			     uint32_t most)
{
	late_plan(r, whole, most);
	late_plan(r, fewer, most);
	for (size_t at = 0; at < job_slots(&fewer->job, r->ranks, 0); at++)
		if (at % 5 < 3)
			fewer->job.ids[at] = -1;
	/* With experts that return their rows, answers do not depend on the other slots. */
	whole->job.plain = fewer->job.plain = true;
	round_trip_open(r, whole);
	round_trip_open(r, fewer);
	whole->x.combine.ids = fewer->x.dispatch.ids;
	whole->x.combine.weights = fewer->x.combine.weights;
	whole->x.combine.out = fewer->x.combine.out;
}

static void ids_have_changed(struct rank *r)
{
	for (uint32_t most = 0; most <= 150; most += 150) {
		struct round_trip whole, fewer;

		trips_open_fewer(r, &whole, &fewer, most);
		DISPATCH(r, &whole, NULL);
		COMBINE(r, &whole, NULL);
		COMBINED(r, &fewer);
		round_trip_reverse_slots(&fewer, IN_IDS);
		round_trip_reverse_slots(&fewer, IN_LATE_WEIGHTS);
		COMBINE(r, &whole, NULL);
		COMBINED(r, &fewer);
		round_trip_close(r, &whole);
		round_trip_close(r, &fewer);
	}
}

Test(weights, a_combines_ids_may_drop_slots_and_reorder_them)
{
	team_run((struct team){.ranks = 1}, ids_have_changed);
	team_run((struct team){.per_node = 4}, ids_have_changed);
	team_run((struct team){0}, ids_have_changed);
}

static void id_is_new(struct rank *r)
{
	struct round_trip whole, fewer;

	trips_open_fewer(r, &whole, &fewer, 150);
	DISPATCH(r, &fewer, NULL);
	fewer.x.combine.ids = whole.x.dispatch.ids;
	REFUSED(r, rank_outcome(r, exchange_combine(&fewer.x, NULL)), EINVAL,
		"more often than its dispatch did");
	round_trip_check_no_sums(r, &fewer);
	round_trip_close(r, &whole);
	round_trip_close(r, &fewer);
}

Test(weights, a_combine_that_names_an_expert_which_got_no_row_fails)
{
	team_run((struct team){.ranks = 1}, id_is_new);
}
