/* SPDX-License-Identifier: MIT */
/* Sizes at which 32 bits, or memory, run out. */
#include "test/support/round_trip.h"
#include <stdlib.h>
#include <string.h>

TestSuite(huge, .timeout = 600);

enum {
	HIDDEN = 16384,
	TOKENS = 66000,
	BATCH = 1000, /* rows that the host holds at a time */
	ROW_BYTES = 2 * HIDDEN,
};

static uint16_t value_of(uint64_t token, uint32_t column)
{
	return bf16_nearest((float)(1 + (token >> column % 17) % 7));
}

/* Writes, or checks, the rows of the tokens from `first` on. */
static void rows_visit(struct rank *r, char *rows, uint64_t first, uint64_t n, bool write)
{
	uint16_t(*want)[HIDDEN] = host_alloc(sizeof(*want) * BATCH);
	void *got = host_alloc(sizeof(*want) * BATCH);

	for (uint64_t at = 0; at < n; at += BATCH) {
		for (uint32_t i = 0; i < BATCH; i++)
			for (uint32_t column = 0; column < HIDDEN; column++)
				want[i][column] = column < 17 ? value_of(first + at + i, column)
							      : want[i][column - 17];
		if (write)
			stream_copy(r->stream, rows + at * ROW_BYTES, want, sizeof(*want) * BATCH);
		stream_copy(r->stream, got, rows + at * ROW_BYTES, sizeof(*want) * BATCH);
		CHECK(r, !memcmp(got, want, sizeof(*want) * BATCH), "a row is wrong");
	}
	free(want);
	free(got);
}

/* The usual check would keep several copies of each array. */
static void expert_takes_4_gib(struct rank *r)
{
	struct ferry_route route = {sizeof(route), TOKENS, .experts = 2, .topk = 1,
				    .rows = r->id ? 0 : 2 * TOKENS};
	char *x = stream_alloc(r->stream, (size_t)TOKENS * ROW_BYTES);
	char *rows = stream_alloc(r->stream, (size_t)route.rows * ROW_BYTES);
	void *ids = stream_alloc(r->stream, TOKENS * sizeof(int64_t));
	const struct ferry_dispatch dispatch = {sizeof(dispatch), FERRY_NEW_ROUTE, .hidden = HIDDEN,
						.ids = ids,	  .x = x,	   .out = rows};
	const struct ferry_combine combine = {sizeof(combine), .hidden = HIDDEN, .x = rows,
					      .out = x};
	size_t send_bytes, recv_bytes;

	route.layout =
		*(const enum mode *)r->team->arg == DECODE ? FERRY_PER_EXPERT : FERRY_PER_RANK;
	OK(r, ferry_route_bytes(r->group, &route, &send_bytes, &recv_bytes));
	route.send_part = stream_alloc(r->stream, send_bytes);
	route.recv_part = stream_alloc(r->stream, recv_bytes);
	stream_fill(r->stream, ids, 0, TOKENS * sizeof(int64_t));
	rows_visit(r, x, (uint64_t)r->id * TOKENS, TOKENS, true);
	rank_meet(r);
	OK(r, rank_outcome(r, ferry_dispatch(r->group, &route, &dispatch, r->stream, NULL)));
	rows_visit(r, rows, 0, route.rows, false);
	stream_fill(r->stream, x, 0, (size_t)TOKENS * ROW_BYTES);
	rank_meet(r);
	OK(r, rank_outcome(r, ferry_combine(r->group, &route, &combine, r->stream, NULL)));
	rows_visit(r, x, (uint64_t)r->id * TOKENS, TOKENS, false);
	rank_meet(r);
	stream_free(r->stream, x);
	stream_free(r->stream, rows);
	stream_free(r->stream, ids);
	stream_free(r->stream, route.send_part);
	stream_free(r->stream, route.recv_part);
}

Test(huge, one_expert_takes_over_4_gib)
{
	if (!getenv("TEST_LONG") && !team_on_gpu())
		cr_skip_test("takes 9 GiB: set TEST_LONG");
	each_mode (mode)
		team_run((struct team){.ranks = 2, .per_node = 1, .arg = &mode},
			 expert_takes_4_gib);
}

static void nine_nodes(struct rank *r)
{
	each_mode (mode) {
		struct round_trip t;

		round_trip_plan(r, &t, mode, (struct shape){.tokens = 8192, .experts = 18});
		t.job.stride = mode == DECODE ? 8192 : 0;
		round_trip_once(r, &t);
	}
}

Test(huge, nine_nodes_send_8192_tokens_each)
{
	team_run((struct team){.ranks = 9, .per_node = 1, .window_bytes = 32 << 20}, nine_nodes);
}

static void experts_double(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	uint64_t bytes[2], most;

	opts.max_tokens = 2048, opts.hidden = 5120, opts.topk = 8;
	for (int i = 0; i < 2; i++) {
		opts.experts = 448 << i;
		ferry_group_destroy(r->group);
		OK(r, ferry_group_create(&opts, &r->group));
		bytes[i] = rank_stats(r).window_bytes;
	}
	OK(r, ferry_window_bytes(r->ranks, &most));
	CHECK(r, bytes[1] == bytes[0] && bytes[0] <= most && most <= 256 << 20,
	      "the window's size");
}

Test(huge, twice_the_experts_take_no_more_memory)
{
	team_run((struct team){.ranks = 16, .per_node = 4, .no_group = true}, experts_double);
}
