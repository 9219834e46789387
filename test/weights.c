/* SPDX-License-Identifier: MIT */
/* Weights that come only with the combine: in its header if they fit, and else in a call before it.
 */
#include "test/trip.h"
#include <errno.h>

TestSuite(weights, .timeout = 120);

static void late_plan(struct rank *r, struct trip *t, uint32_t max_tokens)
{
	static const uint32_t tokens[] = {150, 0, 7, 64};

	trip_plan(r, t, DECODE, (struct shape){.topk = 3, .hidden = 128, .each = tokens});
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
		struct trip t;

		late_plan(r, &t, i % 2 * 150);
		t.job.sums = sums[i / 2];
		trip_open(r, &t);
		trip_run(r, &t);
		/* The route keeps them, for another combine and through another dispatch. */
		t.x.combine.flags &= ~FERRY_NEW_WEIGHTS;
		t.x.combine.weights = t.x.dispatch.weights = NULL;
		COMBINE(r, &t, NULL);
		COMBINED(r, &t);
		OK(r, exchange_dispatch(&t.x, ROUTE_KEPT, NULL));
		COMBINE(r, &t, NULL);
		COMBINED(r, &t);
		trip_close(r, &t);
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
	struct trip t;
	int err;

	late_plan(r, &t, *(const uint32_t *)r->team->arg);
	t.job.late_weights = r->id != 2;
	trip_open(r, &t);
	DISPATCH(r, &t, NULL);
	err = exchange_combine(&t.x, NULL);
	stream_wait(r->stream);
	REFUSED(r, err ? err : ferry_group_error(r->group), EINVAL, "FERRY_NEW_WEIGHTS");
	trip_close(r, &t);
}

Test(weights, ranks_that_disagree_on_new_ones_all_fail)
{
	team_run((struct team){.per_node = 1, .arg = &(uint32_t){150}}, flags_differ);
	team_run((struct team){.per_node = 1, .arg = &(uint32_t){0}}, flags_differ);
}
