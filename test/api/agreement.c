/* SPDX-License-Identifier: MIT */
/* What ranks must agree on is checked, and the rest is each rank's own. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

TestSuite(agreement, .timeout = 120, .init = log_capture);

enum {
	ODD_RANK = 2
};

struct difference {
	uint32_t flags; /* that the odd rank has besides */
	const char *words;
};

static void flag_differs(struct rank *r)
{
	const struct difference *d = r->team->arg;
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){0});
	t.job.grads = d->flags == FERRY_SUM_GRADS || (d->flags == FERRY_GRADS && r->id == ODD_RANK);
	t.job.weighted = d->flags == FERRY_ROW_WEIGHTS;
	round_trip_open(r, &t);
	DISPATCH(r, &t, NULL);
	OK(r, rank_outcome(r, 0));
	rank_meet(r);
	if (r->id == ODD_RANK)
		t.x.combine.flags |= d->flags;
	if (t.x.combine.flags & FERRY_ROW_WEIGHTS)
		t.x.combine.weights = t.x.dispatch.out_weights;
	REFUSED(r, rank_outcome(r, exchange_combine(&t.x, NULL)), EINVAL, d->words);
	round_trip_check_no_sums(r, &t);
	round_trip_close(r, &t);
}

Test(agreement, a_combine_fails_on_all_ranks_if_any_flag_differs)
{
#define DIFFERENCE(flag)                                                                           \
	{                                                                                          \
		flag, #flag " on rank 2, but not on rank "                                         \
	}
	static const struct difference differences[] = {
		DIFFERENCE(FERRY_WEIGHTED),    DIFFERENCE(FERRY_GRADS),
		DIFFERENCE(FERRY_SUM_GRADS),   DIFFERENCE(FERRY_NO_NODE_SUM),
		DIFFERENCE(FERRY_SUM_AT_HOME), DIFFERENCE(FERRY_ROW_WEIGHTS),
		DIFFERENCE(FERRY_FP8_SUMS),
	};

	for (size_t i = 0; i < LENGTH(differences); i++)
		for (uint32_t per_node = 2; per_node <= 4; per_node += 2)
			team_run((struct team){.per_node = per_node, .arg = &differences[i]},
				 flag_differs);
}

static void layout_differs(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){0});
	t.job.layout = r->id == ODD_RANK ? FERRY_PER_EXPERT : FERRY_PER_RANK;
	t.job.sums = FERRY_SUM_AT_HOME;
	round_trip_open(r, &t);
	DISPATCH(r, &t, NULL);
	DISPATCHED(r, &t);
	rank_meet(r);
	REFUSED(r, rank_outcome(r, exchange_combine(&t.x, NULL)), EINVAL, "different layouts");
	round_trip_close(r, &t);
}

Test(agreement, sums_at_home_need_one_layout)
{
	team_run((struct team){0}, layout_differs);
}

static void rows_differ(struct rank *r)
{
	const char *words = r->team->arg;
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	t.job.format = FERRY_BYTES;
	round_trip_open(r, &t);
	if (r->id && strstr(words, "bytes"))
		t.x.dispatch.hidden /= 2;
	else if (r->id)
		memcpy(strstr(words, "rows") ? t.x.dispatch.dtype : t.x.dispatch.scale_dtype,
		       (char[]){'f', '\n', '1', '6'}, 4);
	REFUSED(r, rank_outcome(r, exchange_dispatch(&t.x, ROUTE_FUSED, NULL)), EINVAL, words);
	CHECK(r, strstr(words, "bytes") || strstr(ferry_last_error(), "f?16 on rank 1"),
	      ferry_last_error());
	round_trip_close(r, &t);
}

Test(agreement, opaque_rows_have_one_dtype_and_are_measured_in_bytes)
{
	team_run((struct team){.ranks = 2, .arg = "the rows' dtype is "}, rows_differ);
	team_run((struct team){.ranks = 2, .arg = "the scales' dtype is "}, rows_differ);
	team_run((struct team){.ranks = 2, .arg = "hidden, in bytes, is "}, rows_differ);
}

/* Each route is its group's first. */
static void groups_differ(struct rank *r)
{
	struct round_trip t[2];

	for (int i = 0; i < 2; i++) {
		rank_regroup(r);
		round_trip_plan(r, &t[i], DECODE, (struct shape){0});
		round_trip_open(r, &t[i]);
		round_trip_run(r, &t[i]);
		rank_meet(r);
	}
	t[0].x.group = r->group;
	COMBINE(r, &t[0], NULL);
	COMBINED(r, &t[0]);
	rank_meet(r);
	REFUSED(r, rank_outcome(r, exchange_combine(&t[r->id % 2].x, NULL)), EINVAL,
		"passed routes from different calls or groups");
	for (int i = 0; i < 2; i++)
		round_trip_close(r, &t[i]);
}

Test(agreement, all_ranks_may_carry_a_route_to_another_group_but_not_only_some)
{
	team_run((struct team){0}, groups_differ);
}

static void some_wait(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){.each = (uint32_t[]){700, 0, 8, 90}});
	round_trip_open(r, &t);
	for (uint32_t waiters = 0; waiters < 16; waiters++) {
		t.routing = waiters >> r->id & 1 ? ROUTE_ANNOUNCED : ROUTE_FUSED;
		round_trip_renew(&t);
		round_trip_run(r, &t);
	}
	round_trip_close(r, &t);
}

Test(agreement, each_rank_chooses_whether_it_waits_for_the_counts)
{
	team_run((struct team){.window_bytes = 1 << 20}, some_wait);
	team_run((struct team){.per_node = 4}, some_wait);
	team_run((struct team){.masks = true}, some_wait);
}

static void announcement_is_broken(struct rank *r)
{
	struct ferry_counts counts = {.size = sizeof(counts)};
	struct round_trip round_trip, *t = &round_trip;
	uint32_t call;

	round_trip_plan(r, t, PREFILL, (struct shape){0});
	round_trip_open(r, t);
	counts.dispatch = &t->x.dispatch;
	OK(r, ferry_route(r->group, &t->x.route, t->x.dispatch.ids, &counts, r->stream));
	REFUSED(r, ferry_barrier(r->group, r->stream), EBUSY, "must be the group's next call");
	REFUSED(r, exchange_dispatch(&t->x, ROUTE_KEPT, &call), EINVAL, "runs whole");
	SPOIL(dispatch, hidden, 128, exchange_dispatch(&bad, ROUTE_KEPT, NULL), EINVAL,
	      "another shape");
	t->routing = ROUTE_KEPT;
	round_trip_run(r, t);
	round_trip_close(r, t);
}

Test(agreement, only_the_dispatch_that_a_route_announced_may_follow_it)
{
	team_run((struct team){0}, announcement_is_broken);
}

/* Rank n has n + 1 slots. The weights go in the header, and then in a call of their own. */
static void widths_differ(struct rank *r)
{
	for (uint32_t max_tokens = 0; max_tokens <= 200; max_tokens += 200) {
		struct round_trip t;

		round_trip_plan(r, &t, DECODE,
				(struct shape){.topk = 5, .each = (uint32_t[]){200, 0, 7, 64}});
		job_route_evenly(&t.job, 1);
		for (uint32_t rank = 0; rank < r->ranks; rank++)
			for (size_t at = job_slots(&t.job, rank, 0);
			     at < job_slots(&t.job, rank + 1, 0); at++)
				t.job.ids[at] = at % t.job.topk > rank ? -1 : t.job.ids[at];
		t.job.plain = false;
		t.job.late_weights = true;
		t.job.max_tokens = max_tokens;
		round_trip_open(r, &t);
		round_trip_narrow(&t, r->id + 1);
		t.x.combine.ids = t.x.dispatch.ids;
		round_trip_run(r, &t);
		round_trip_close(r, &t);
	}
}

Test(agreement, each_rank_may_have_fewer_slots_than_topk)
{
	team_run((struct team){0}, widths_differ);
	team_run((struct team){.per_node = 4}, widths_differ);
}

static void votes_are_cast(struct rank *r)
{
	int32_t *votes = stream_alloc(r->stream, 2 * sizeof(*votes)), got[2];
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){0});
	round_trip_open(r, &t);
	t.routing = r->id % 2 ? ROUTE_ANNOUNCED : ROUTE_FUSED;
	t.x.dispatch.out_vote = &votes[0];
	t.x.combine.out_vote = &votes[1];
	for (uint32_t voter = 0; voter <= r->ranks; voter++) {
		t.x.dispatch.vote = r->id == voter;
		t.x.combine.vote = r->id + 1 == voter;
		round_trip_run(r, &t);
		stream_copy(r->stream, got, votes, sizeof(got));
		CHECK(r, got[0] == (voter < r->ranks) && got[1] == (voter > 0), "the votes");
	}
	round_trip_close(r, &t);
	stream_free(r->stream, votes);
}

Test(agreement, one_vote_reaches_all_ranks)
{
	team_run((struct team){0}, votes_are_cast);
	team_run((struct team){.per_node = 4}, votes_are_cast);
	team_run((struct team){.ranks = 1}, votes_are_cast);
}
