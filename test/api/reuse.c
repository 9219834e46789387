/* SPDX-License-Identifier: MIT */
/* Calls that follow and overlap each other: windows, routes and channels are all used again. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

TestSuite(reuse, .timeout = 240);

static void modes_alternate(struct rank *r)
{
	struct round_trip t[2];

	each_mode (m) {
		round_trip_plan(r, &t[m], m, (struct shape){0});
		round_trip_open(r, &t[m]);
	}
	for (int step = 0; step < 100; step++) {
		round_trip_renew(&t[step % 2]);
		rank_sleep_ms(r->id == 3 ? 50 : 0);
		round_trip_run(r, &t[step % 2]);
	}
	each_mode (m)
		round_trip_close(r, &t[m]);
}

Test(reuse, one_group_alternates_decode_and_prefill_with_a_late_rank)
{
	team_run((struct team){0}, modes_alternate);
}

static void slow_completer(struct rank *r)
{
	each_mode (m) {
		struct round_trip t;
		uint32_t call;

		round_trip_plan(r, &t, m, (struct shape){0});
		round_trip_open(r, &t);
		for (int step = 0; step < 5; step++) {
			round_trip_renew(&t);
			DISPATCH(r, &t, NULL);
			COMBINE(r, &t, &call);
			rank_sleep_ms(r->id == 1 ? 100 : 0);
			OK(r, ferry_complete(r->group, call, r->stream));
			round_trip_check(r, &t);
		}
		round_trip_close(r, &t);
	}
}

Test(reuse, others_start_the_next_dispatch_while_one_rank_finishes_a_combine)
{
	team_run((struct team){0}, slow_completer);
}

static void batch_shrinks(struct rank *r)
{
	each_mode (m) {
		uint32_t mine = 0, all[4];
		struct round_trip t;
		int64_t *ids;

		round_trip_plan(r, &t, m, (struct shape){.tokens = 8});
		round_trip_once(r, &t);
		round_trip_plan(r, &t, m, (struct shape){.tokens = 1});
		t.job.spare_rows = 32;
		round_trip_open(r, &t);
		DISPATCH(r, &t, NULL);
		ids = round_trip_read(&t, OUT_IDS);
		for (size_t i = 0; i < (size_t)t.x.route.rows * (m == DECODE ? 1 : 2); i++)
			mine += ids[i] != -1;
		free(ids);
		COMBINE(r, &t, NULL);
		round_trip_check(r, &t);
		rank_gather(r, &mine, all, sizeof(mine));
		CHECK(r, all[0] + all[1] + all[2] + all[3] == 8, "pairs of a token and an expert");
		round_trip_close(r, &t);
	}
}

Test(reuse, a_smaller_batch_shows_nothing_of_the_larger_one_before)
{
	team_run((struct team){0}, batch_shrinks);
}

static void one_busy_rank(struct rank *r)
{
	each_mode (m) {
		struct round_trip t;

		round_trip_plan(r, &t, m,
				(struct shape){.tokens = 1024, .hidden = 7168, .experts = 256});
		round_trip_choose(&t, -1, -1);
		for (size_t at = 0; at < job_slots(&t.job, 1, 0); at++)
			t.job.ids[at] = (int64_t)(at % 2);
		t.job.stride = m == DECODE ? 1024 : 0;
		t.job.bare = true;
		round_trip_open(r, &t);
		DISPATCH(r, &t, NULL);
		COMBINE(r, &t, NULL);
		round_trip_check_gain(r, &t, r->id ? 0 : 2);
		for (int step = 0; step < (r->stream ? 1000 : 3); step++) {
			COMBINED(r, &t);
			DISPATCH(r, &t, NULL);
			COMBINE(r, &t, NULL);
		}
		round_trip_check(r, &t);
		round_trip_close(r, &t);
	}
}

Test(reuse, only_rank_0_has_experts_in_its_ids_on_one_node)
{
	team_run((struct team){.per_node = 4}, one_busy_rank);
}

Test(reuse, only_rank_0_has_experts_in_its_ids_on_two_nodes)
{
	team_run((struct team){0}, one_busy_rank);
}

static void routes_alternate(struct rank *r)
{
	static const int order[] = {0, 1, 0, 0, 1};

	each_mode (m) {
		struct round_trip t[2];

		for (uint32_t i = 0; i < 2; i++) {
			round_trip_plan(r, &t[i], m, (struct shape){.tokens = 1 + i});
			round_trip_open(r, &t[i]);
		}
		for (size_t step = 0; step < 100 * LENGTH(order); step++) {
			struct round_trip *next = &t[order[step % LENGTH(order)]];

			round_trip_renew(next);
			round_trip_run(r, next);
			next->routing = ROUTE_KEPT;
		}
		for (int i = 0; i < 2; i++)
			round_trip_close(r, &t[i]);
	}
}

Test(reuse, two_kept_routes_run_in_any_order)
{
	team_run((struct team){0}, routes_alternate);
}

static void two_open(struct rank *r)
{
	each_mode (m) {
		struct round_trip t[3];
		uint32_t a, b, c;

		for (uint32_t i = 0; i < 3; i++) {
			round_trip_plan(r, &t[i], m, (struct shape){.tokens = 8 + i});
			round_trip_open(r, &t[i]);
		}
		DISPATCH(r, &t[0], &a);
		DISPATCH(r, &t[1], &b);
		REFUSED(r, exchange_dispatch(&t[2].x, t[2].routing, &c), EBUSY,
			"two calls are open");
		REFUSED(r, ferry_barrier(r->group, r->stream), EBUSY, "two calls are open");
		OK(r, ferry_complete(r->group, a, r->stream));
		REFUSED(r, ferry_complete(r->group, a, r->stream), EINVAL, "is not open");
		if (m == DECODE)
			REFUSED(r, exchange_combine(&t[1].x, NULL), EBUSY,
				"an open call has this route");
		OK(r, ferry_complete(r->group, b, r->stream));
		COMBINE(r, &t[0], &a);
		DISPATCH(r, &t[2], &c);
		OK(r, ferry_complete(r->group, c, r->stream));
		OK(r, ferry_complete(r->group, a, r->stream));
		COMBINE(r, &t[1], NULL);
		COMBINE(r, &t[2], NULL);
		for (int i = 0; i < 3; i++)
			round_trip_check(r, &t[i]);
		for (int i = 0; i < 3; i++)
			round_trip_close(r, &t[i]);
	}
}

Test(reuse, two_calls_may_be_open_and_a_third_is_refused)
{
	team_run((struct team){0}, two_open);
}

static void two_groups(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	struct ferry_group *groups[2];
	struct round_trip t[2];

	each_mode (m) {
		OK(r, ferry_group_create(&opts, &groups[m]));
		r->group = groups[m];
		round_trip_plan(r, &t[m], m, (struct shape){.hidden = m == DECODE ? 256 : 512});
		round_trip_open(r, &t[m]);
	}
	for (int step = 0; step < 20; step++) {
		each_mode (m)
			round_trip_renew(&t[m]);
		each_mode (m)
			DISPATCH(r, &t[m], NULL);
		each_mode (m)
			COMBINE(r, &t[m], NULL);
		each_mode (m)
			round_trip_check(r, &t[m]);
	}
	/* A framework may replace its group and keep its routes. */
	t[DECODE].x.group = groups[PREFILL];
	t[DECODE].routing = ROUTE_KEPT;
	round_trip_run(r, &t[DECODE]);
	ferry_group_destroy(groups[DECODE]);
	each_mode (m)
		round_trip_close(r, &t[m]);
}

Test(reuse, the_same_ranks_hold_two_groups)
{
	team_run((struct team){.no_group = true}, two_groups);
}

static void part_move(struct rank *r, void **part, size_t bytes)
{
	void *copy = stream_alloc(r->stream, bytes);

	stream_copy(r->stream, copy, *part, bytes);
	stream_fill(r->stream, *part, 0, bytes);
	stream_free(r->stream, *part);
	*part = copy;
}

static void backward_pass(struct rank *r)
{
	each_mode (m) {
		struct round_trip t[3];

		for (uint32_t i = 0; i < 3; i++) {
			round_trip_plan(r, &t[i], m, (struct shape){0});
			job_route_evenly(&t[i].job, i);
			t[i].job.grads = true;
			round_trip_open(r, &t[i]);
			round_trip_run(r, &t[i]);
		}
		for (int i = 2; i >= 0; i--) {
			struct exchange *x = &t[i].x;

			round_trip_renew(&t[i]);
			stream_fill(r->stream, x->buffers[IN_IDS].at, 0x7f, 16 * sizeof(int64_t));
			rank_meet(r);
			part_move(r, &x->route.send_part, x->send_bytes);
			part_move(r, &x->route.recv_part, x->recv_bytes);
			rank_meet(r);
			x->dispatch.weights = NULL; /* the route has kept them */
			t[i].routing = ROUTE_KEPT;
			COMBINE(r, &t[i], NULL);
			COMBINED(r, &t[i]);
			round_trip_run(r, &t[i]);
			round_trip_close(r, &t[i]);
		}
	}
}

Test(reuse, copied_routes_serve_a_backward_pass_without_their_ids)
{
	team_run((struct team){0}, backward_pass);
}

static void barrier_holds(struct rank *r)
{
	uint32_t *arrived = (uint32_t *)r->team->arg;

	rank_sleep_ms(r->id * 30);
	__atomic_fetch_add(arrived, 1, __ATOMIC_RELAXED);
	OK(r, ferry_barrier(r->group, r->stream));
	stream_wait(r->stream);
	OK(r, ferry_group_error(r->group));
	CHECK(r, __atomic_load_n(arrived, __ATOMIC_RELAXED) == r->ranks, "left the barrier early");
}

Test(reuse, a_barrier_waits_for_every_rank)
{
	uint32_t arrived = 0;

	team_run((struct team){.arg = &arrived}, barrier_holds);
}

static void halves_apart(struct rank *r)
{
	struct round_trip t;
	uint32_t call = 0;

	round_trip_plan(r, &t, DECODE, (struct shape){.tokens = 128, .topk = 4});
	round_trip_open(r, &t);
	for (int combines = 0; combines < 2; combines++) {
		/* Each rank's stream drains before the next rank has even called. */
		for (uint32_t turn = 0; turn < r->ranks; turn++) {
			if (turn == r->id && combines)
				COMBINE(r, &t, &call);
			else if (turn == r->id)
				DISPATCH(r, &t, &call);
			stream_wait(r->stream);
			OK(r, ferry_group_error(r->group));
			rank_meet(r);
		}
		OK(r, ferry_complete(r->group, call, r->stream));
	}
	round_trip_check(r, &t);
	round_trip_close(r, &t);
}

Test(reuse, no_kernel_stays_between_the_halves_of_a_decode_call)
{
	team_run((struct team){.per_node = 1}, halves_apart);
}

/* Ranks complete one at a time, and neighbours take their two calls in opposite orders. */
static void completions_apart(struct rank *r)
{
	struct round_trip t[2];
	uint32_t calls[2] = {0};

	for (int i = 0; i < 2; i++) {
		round_trip_plan(r, &t[i], DECODE, (struct shape){.tokens = 70, .topk = 4});
		t[i].job.late_weights = i;
		round_trip_open(r, &t[i]);
	}
	for (int combines = 0; combines < 2; combines++) {
		for (int i = 0; i < 2; i++)
			if (combines)
				COMBINE(r, &t[i], &calls[i]);
			else
				DISPATCH(r, &t[i], &calls[i]);
		for (uint32_t turn = 0; turn < r->ranks; turn++) {
			for (uint32_t i = 0; i < 2 && turn == r->id; i++)
				OK(r, ferry_complete(r->group, calls[(i + r->id) % 2], r->stream));
			stream_wait(r->stream);
			OK(r, ferry_group_error(r->group));
			rank_meet(r);
		}
	}
	for (int i = 0; i < 2; i++) {
		round_trip_check(r, &t[i]);
		round_trip_close(r, &t[i]);
	}
}

Test(reuse, a_receive_half_needs_only_the_send_halves_of_the_others)
{
	team_run((struct team){0}, completions_apart);
}
