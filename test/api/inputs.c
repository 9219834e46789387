/* SPDX-License-Identifier: MIT */
/* How much of its inputs a call reads, and until when. */
#include "test/support/round_trip.h"
#include <errno.h>

TestSuite(inputs, .timeout = 120, .init = log_capture);

static void input_clear(struct round_trip *t, enum buffer_id id)
{
	const struct buffer *b = &t->x.buffers[id];

	stream_fill(t->x.stream, b->at, 0, b->rows * b->row_bytes);
}

/* The window holds the smaller bound's tokens, and not the larger's. Only rank 1 has many. */
static void inputs_are_reused(struct rank *r)
{
	for (uint32_t most = 8; most <= 808; most += 800) {
		uint32_t call;
		struct round_trip t;

		round_trip_plan(r, &t, DECODE, (struct shape){.each = (uint32_t[]){8, most, 0, 3}});
		t.job.max_tokens = most;
		t.job.late_weights = true;
		round_trip_open(r, &t);
		t.x.dispatch.send_all = t.x.combine.send_all = 1;
		DISPATCH(r, &t, &call);
		input_clear(&t, IN_X);
		input_clear(&t, IN_IDS);
		OK(r, ferry_complete(r->group, call, r->stream));
		COMBINE(r, &t, &call);
		input_clear(&t, IN_ANSWERS);
		OK(r, ferry_complete(r->group, call, r->stream));
		round_trip_check(r, &t);
		round_trip_close(r, &t);
	}
}

Test(inputs, with_send_all_a_send_half_finishes_with_its_rows_at_any_size)
{
	team_run((struct team){.window_bytes = 1 << 20}, inputs_are_reused);
	team_run((struct team){.window_bytes = 1 << 20, .per_node = 4}, inputs_are_reused);
	team_run((struct team){.window_bytes = 1 << 20, .masks = true}, inputs_are_reused);
}

static void send_half_comes_alone(struct rank *r)
{
	uint32_t call = 0;
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	t.job.max_tokens = 8;
	round_trip_open(r, &t);
	t.x.dispatch.send_all = 1;
	for (uint32_t turn = 0; turn < r->ranks; turn++) {
		if (turn == r->id)
			DISPATCH(r, &t, &call);
		stream_wait(r->stream);
		rank_meet(r);
	}
	OK(r, ferry_complete(r->group, call, r->stream));
	DISPATCHED(r, &t);
	round_trip_close(r, &t);
}

Test(inputs, a_dispatch_that_fits_still_sends_without_waiting)
{
	team_run((struct team){0}, send_half_comes_alone);
}

static void rows_are_missing(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){0});
	t.job.spare_rows = 5;
	round_trip_open(r, &t);
	t.x.combine.missing_rows = 5;
	round_trip_run(r, &t);
	t.x.combine.missing_rows = 6;
	REFUSED(r, rank_outcome(r, exchange_combine(&t.x, NULL)), EINVAL,
		"x ends before the last row");
	round_trip_close(r, &t);
}

Test(inputs, a_combine_may_lack_spare_rows_but_no_tokens)
{
	team_run((struct team){.ranks = 1}, rows_are_missing);
}
