/* SPDX-License-Identifier: MIT */
/* Streams and CUDA graphs. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdlib.h>

static void needs_a_gpu(void)
{
	if (!team_on_gpu())
		cr_skip_test("needs a GPU");
}

TestSuite(graphs, .init = needs_a_gpu, .timeout = 240);

static void *graph_of(struct rank *r, struct round_trip *t, bool dispatch, bool combine)
{
	void *graph;
	uint32_t call;

	stream_capture(r->stream);
	if (dispatch && t->routing == ROUTE_FIRST) {
		REFUSED(r, exchange_dispatch(&t->x, ROUTE_FIRST, NULL), EINVAL,
			"inside a stream capture");
		OK(r, ferry_route(r->group, &t->x.route, t->x.dispatch.ids, NULL, r->stream));
		OK(r, exchange_dispatch(&t->x, ROUTE_KEPT, NULL));
	} else if (dispatch) {
		DISPATCH(r, t, &call);
		OK(r, ferry_complete(r->group, call, r->stream));
	}
	if (combine)
		COMBINE(r, t, NULL);
	graph = stream_capture_end(r->stream);
	CHECK(r, graph, "the capture was spoilt");
	stream_wait(r->stream);
	rank_meet(r);
	return graph;
}

static void graphs_replay(struct rank *r, enum mode mode, bool apart)
{
	static const int order[] = {2, 0, 3, 0, 1}; /* trip 3 is the eager one */
	struct round_trip t[4];
	void *graphs[3][2];

	for (uint32_t i = 0; i < 4; i++) {
		round_trip_plan(r, &t[i], mode, (struct shape){.tokens = 1 << i});
		t[i].job.spare_rows = 32;
		round_trip_open(r, &t[i]);
	}
	for (int i = 0; i < 3; i++) {
		graphs[i][0] = graph_of(r, &t[i], true, !apart);
		graphs[i][1] = apart ? graph_of(r, &t[i], false, true) : NULL;
	}
	for (size_t step = 0; step < 3 * LENGTH(order); step++) {
		int i = order[step % LENGTH(order)];

		job_route_evenly(&t[i].job, step);
		round_trip_renew(&t[i]);
		if (i == 3) {
			round_trip_run(r, &t[i]);
			continue;
		}
		stream_replay(r->stream, graphs[i][0]);
		if (apart)
			stream_replay(r->stream, graphs[i][1]);
		round_trip_check(r, &t[i]);
	}
	rank_meet(r);
	for (int i = 0; i < 3; i++)
		for (int j = 0; j <= apart; j++)
			stream_graph_free(graphs[i][j]);
	for (int i = 0; i < 4; i++)
		round_trip_close(r, &t[i]);
}

static void graphs_share(struct rank *r)
{
	each_mode (m) {
		graphs_replay(r, m, false);
		graphs_replay(r, m, true);
	}
}

Test(graphs, of_three_sizes_share_a_group_with_eager_steps)
{
	team_run((struct team){0}, graphs_share);
}

static void first_call_captured(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	stream_capture(r->stream);
	REFUSED(r, ferry_group_create(&opts, &r->group), EIO, "inside a stream capture");
	stream_capture_end(r->stream);
	rank_meet(r);
	each_mode (m) {
		ferry_group_destroy(r->group);
		OK(r, ferry_group_create(&opts, &r->group));
		graphs_replay(r, m, false);
	}
}

Test(graphs, capture_the_first_call_but_not_create)
{
	team_run((struct team){.no_group = true}, first_call_captured);
}

static void output_filled_just_before(struct rank *r)
{
	each_mode (m) {
		struct round_trip t;
		uint32_t call;

		round_trip_plan(r, &t, m, (struct shape){0});
		round_trip_open(r, &t);
		for (int step = 0; step < 1000; step++) {
			DISPATCH(r, &t, NULL);
			stream_fill(r->stream, t.x.combine.out, 0xff,
				    sizeof(uint16_t) * 8 * 256); /* NaN */
			COMBINE(r, &t, &call);
			OK(r, ferry_complete(r->group, call, r->stream));
			COMBINED(r, &t);
		}
		round_trip_close(r, &t);
	}
}

Test(graphs, a_combine_follows_what_its_stream_wrote_to_the_output)
{
	team_run((struct team){0}, output_filled_just_before);
}

/*
 * The other collective is a second group's, which holds its SMs until all ranks have launched it.
 */
static void sms_are_taken(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	struct rank rival = *r;

	rival.stream = stream_open(0);
	opts.sms = rank_stats(r).sms / 2;
	OK(r, ferry_group_create(&opts, &rival.group));
	each_mode (m) {
		struct round_trip t[2];

		round_trip_plan(r, &t[0], m, (struct shape){.tokens = 512});
		round_trip_plan(&rival, &t[1], DECODE, (struct shape){.tokens = 2048});
		t[0].routing = ROUTE_FUSED;
		round_trip_open(r, &t[0]);
		round_trip_open(&rival, &t[1]);
		DISPATCH(r, &t[1 - r->id % 2], NULL);
		rank_sleep_ms(50);
		DISPATCH(r, &t[r->id % 2], NULL);
		for (int i = 0; i < 2; i++) {
			COMBINE(r, &t[i], NULL);
			round_trip_check(r, &t[i]);
		}
		for (int i = 0; i < 2; i++)
			round_trip_close(r, &t[i]);
	}
	ferry_group_destroy(rival.group);
	stream_close(rival.stream);
}

Test(graphs, another_collective_may_hold_half_the_sms_in_either_order)
{
	/* With more ranks on one card, the others could leave a rank no SM at all. */
	team_run((struct team){.ranks = 2, .per_node = 1}, sms_are_taken);
}

enum {
	GROUPS = 3
};

/* Each rank starts with another group, whose kernel then waits while the next is launched. */
static void groups_cross(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	uint32_t alone = rank_stats(r).sms;
	struct rank in[GROUPS];
	struct round_trip t[GROUPS];

	for (int i = 0; i < GROUPS; i++) {
		in[i] = *r;
		if (i) {
			in[i].stream = stream_open(0);
			OK(r, ferry_group_create(&opts, &in[i].group));
		}
		round_trip_plan(&in[i], &t[i], DECODE, (struct shape){.tokens = 2048});
		round_trip_open(&in[i], &t[i]);
	}
	for (uint32_t i = 0; i < GROUPS; i++) {
		DISPATCH(r, &t[(r->id + i) % GROUPS], NULL);
		rank_sleep_ms(50);
	}
	for (int i = 0; i < GROUPS; i++) {
		COMBINE(r, &t[i], NULL);
		round_trip_check(r, &t[i]);
	}
	for (int i = 0; i < GROUPS; i++)
		round_trip_close(r, &t[i]);
	for (int i = 1; i < GROUPS; i++) {
		ferry_group_destroy(in[i].group);
		stream_close(in[i].stream);
	}
	rank_meet(r);
	CHECK(r, rank_stats(r).sms == alone, "the others' SMs did not come back");
}

Test(graphs, groups_on_their_own_streams_start_in_any_order_with_the_default_sms)
{
	team_run((struct team){.ranks = GROUPS, .per_node = GROUPS, .timeout_ms = 5000},
		 groups_cross);
}

Test(graphs, launches_may_block)
{
	setenv("CUDA_LAUNCH_BLOCKING", "1", 1);
	team_run((struct team){.processes = true}, round_trip_default);
}
