/* SPDX-License-Identifier: MIT */
/* The stand-in as a steady link. Times are checked from below only, so a busy machine passes. */
#include "test/standin/engine.h"
#include "test/support/fakes.h"
#include "test/support/round_trip.h"
#include "util/clock.h"
#include <stdlib.h>

TestSuite(paced, .timeout = 120, .init = settings_clear);

static void rows_cross(struct rank *r)
{
	each_mode (mode) {
		struct round_trip t;

		round_trip_plan(r, &t, mode,
				(struct shape){.tokens = mode ? 640 : 128, .hidden = 1032});
		round_trip_open(r, &t);
		for (int step = 0; step < 2; step++) {
			round_trip_renew(&t);
			round_trip_run(r, &t);
		}
		round_trip_close(r, &t);
	}
	CHECK(r, !standin_own_plan()->gpu_bytes == !r->stream, "bytes of GPU memory moved");
}

/* A small window, so that prefill runs in rounds. */
static void expect_exact(const char *personality, const char *fields, bool processes)
{
	standin_start(personality, fields);
	team_run((struct team){.window_bytes = 6 << 20, .sms = STANDIN_SMS, .processes = processes},
		 rows_cross);
}

Test(paced, results_are_exact_between_processes)
{
	expect_exact("cxi-2.5", "mb_per_s=25000 latency_ns=5000", true);
}

Test(paced, results_are_exact_by_message_and_with_a_flush)
{
	setenv("FERRY_GDR_FLUSH", "on", 1);
	expect_exact("cxi-1.22", "mb_per_s=25000 latency_ns=5000", false);
}

Test(paced, results_are_exact_on_two_nics_whose_kernels_keep_leaving)
{
	expect_exact("efa", "mb_per_s=12500 latency_ns=15000 nics=8 idle_us=3", false);
}

struct bound {
	struct shape shape;
	bool to_one;  /* all tokens go to rank 0, not to all ranks in turn */
	uint32_t who; /* a bit for each rank that the bound holds for */
	uint32_t dispatch_ms, round_trip_ms;
};

/* The clock starts before the ranks meet, and so before any of them sends. */
static void no_sooner(struct rank *r)
{
	const struct bound *b = r->team->arg;
	bool bound = b->who >> r->id & 1;
	uint64_t began_ns;
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, b->shape);
	if (b->to_one)
		round_trip_choose(&t, 0, 1);
	round_trip_open(r, &t);
	began_ns = clock_ns();
	rank_meet(r);
	DISPATCH(r, &t, NULL);
	free(round_trip_read(&t, OUT_EXPERT_ROWS));
	CHECK(r, !bound || clock_ns() - began_ns >= b->dispatch_ms * NS_PER_MS, "early rows");
	COMBINE(r, &t, NULL);
	free(round_trip_read(&t, OUT_EXPERT_ROWS));
	CHECK(r, !bound || clock_ns() - began_ns >= b->round_trip_ms * NS_PER_MS, "early sums");
	round_trip_check(r, &t);
	round_trip_close(r, &t);
}

static void expect_bound(const char *personality, const char *fields, struct bound bound)
{
	standin_start(personality, fields);
	team_run((struct team){.per_node = 1, .sms = STANDIN_SMS, .arg = &bound}, no_sooner);
}

Test(paced, an_immediate_takes_the_latency)
{
	expect_bound("cxi-2.5", "mb_per_s=25000 latency_ns=50000000",
		     (struct bound){.who = 15, .dispatch_ms = 50, .round_trip_ms = 100});
}

Test(paced, a_message_after_its_write_takes_it_three_times)
{
	expect_bound("cxi-1.22", "mb_per_s=25000 latency_ns=30000000",
		     (struct bound){.who = 15, .dispatch_ms = 90, .round_trip_ms = 180});
}

/* Each of three ranks has 100 ms of rows for rank 0. */
Test(paced, senders_share_their_target_s_link)
{
	expect_bound("cxi-2.5", "mb_per_s=2",
		     (struct bound){{.tokens = 100, .hidden = 1000}, true, 1, 300, 300});
}

/* Rank 0 has 50 ms of rows for each of three ranks, in chunks that take them in turn. */
Test(paced, targets_share_their_sender_s_link)
{
	const struct shape shape = {.hidden = 1000, .topk = 8, .each = (uint32_t[]){250, 0, 0, 0}};

	expect_bound("cxi-2.5", "mb_per_s=10", (struct bound){shape, false, 14, 130, 130});
}

Test(paced, no_lap_of_the_engines_queue_looks_like_zeros_or_the_last)
{
	for (uint64_t copy = 0; copy < 1 << 20; copy += ENGINE_COPIES)
		cr_assert(lap_of(copy) && lap_of(copy) != lap_of(copy + ENGINE_COPIES));
}
