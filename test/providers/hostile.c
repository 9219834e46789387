/* SPDX-License-Identifier: MIT */
/* Calls over a fabric that does the worst that its contract allows. */
#include "test/support/personality.h"
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

TestSuite(hostile, .timeout = 240);

static void steps_run(struct rank *r, struct shape shape, int steps)
{
	each_mode (mode) {
		struct round_trip t;

		round_trip_plan(r, &t, mode, shape);
		round_trip_open(r, &t);
		for (int step = 0; step < steps; step++) {
			round_trip_renew(&t);
			round_trip_run(r, &t);
		}
		round_trip_close(r, &t);
	}
}

static void one_queue_stalls(struct rank *r)
{
	/* Rank 0's first NIC carries its credits too, and its second does not. */
	for (uint32_t nic = 0; nic < 2; nic++) {
		pthread_t timer = personality_stall(r, !r->id << nic, 200);

		steps_run(r, (struct shape){.tokens = 200}, 4);
		pthread_join(timer, NULL);
	}
}

Test(hostile, one_of_four_nics_stalls_while_the_rest_flow)
{
	personality_start(NULL, "nics=16");
	team_run((struct team){0}, one_queue_stalls);
}

static void credits_come_late(struct rank *r)
{
	personality_plan()->message_ms = 200;
	steps_run(r, (struct shape){.tokens = 512}, 10);
}

Test(hostile, credits_come_200_ms_late)
{
	personality_start(NULL, "");
	team_run((struct team){0}, credits_come_late);
}

static void writes_are_shuffled(struct rank *r)
{
	steps_run(r, (struct shape){0}, 1000);
	steps_run(r, (struct shape){.tokens = 300, .hidden = 1024}, 20);
	CHECK(r, personality_plan()->overtaken > 0, "the stand-in kept order");
}

Test(hostile, no_immediate_is_trusted_ahead_of_its_data)
{
	setenv("FERRY_SIGNAL", "auto", 1);
	personality_start(NULL, "");
	team_run((struct team){0}, writes_are_shuffled);
}

Test(hostile, no_message_is_trusted_ahead_of_its_data)
{
	setenv("FERRY_SIGNAL", "message", 1);
	personality_start(NULL, "");
	team_run((struct team){0}, writes_are_shuffled);
}

static void queue_is_short(struct rank *r)
{
	each_mode (mode) {
		struct round_trip t;
		int32_t *rows;

		round_trip_plan(r, &t, mode, (struct shape){.tokens = 2304});
		round_trip_choose(&t, 0, 1);
		round_trip_open(r, &t);
		DISPATCH(r, &t, NULL);
		COMBINE(r, &t, NULL);
		rows = round_trip_read(&t, OUT_EXPERT_ROWS);
		CHECK(r, r->id || (rows[0] == 9216 && rows[1] == 9216), "the experts' rows");
		free(rows);
		round_trip_check_gain(r, &t, 2);
		round_trip_check(r, &t);
		round_trip_close(r, &t);
	}
	CHECK(r, personality_plan()->refusals > 10, "the stand-in refused little");
}

Test(hostile, a_queue_of_eight_refuses_every_second_post)
{
	personality_start(NULL, "depth=8 again=2");
	team_run((struct team){0}, queue_is_short);
}

/* Nine peers have 129 writes each for rank 0, whose proxy reads nothing for a while. */
static void reader_is_slow(struct rank *r)
{
	struct standin_plan *plan = personality_plan();
	uint32_t room = *(const uint32_t *)r->team->arg;
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){.tokens = 4096, .hidden = 8, .experts = 10});
	t.job.stride = 0;
	round_trip_open(r, &t);
	plan->deaf = !r->id;
	rank_meet(r);
	for (int waits = 0; !r->id && plan->most_unread < room / 2; waits++) {
		CHECK(r, waits < 1000, "the peers sent too little");
		rank_sleep_ms(10);
	}
	rank_sleep_ms(r->id ? 0 : 500);
	plan->deaf = 0;
	round_trip_run(r, &t);
	CHECK(r, plan->most_unread <= room, "too many unread immediates");
	round_trip_close(r, &t);
}

Test(hostile, unread_immediates_stay_within_what_cxi_holds)
{
	setenv("FERRY_SIGNAL", "auto", 1);
	personality_start("cxi-2.5", "");
	team_run((struct team){.ranks = 10, .per_node = 1, .arg = &(uint32_t){1024}},
		 reader_is_slow);
}

Test(hostile, a_smaller_universe_lowers_the_bound)
{
	setenv("FERRY_SIGNAL", "auto", 1);
	setenv("FI_UNIVERSE_SIZE", "32", 1);
	personality_start("cxi-2.5", "");
	team_run((struct team){.ranks = 10, .per_node = 1, .arg = &(uint32_t){32}}, reader_is_slow);
}

static void data_lags(struct rank *r)
{
	struct ferry_stats stats = rank_stats(r);
	struct round_trip t;

	if (stats.flush) {
		steps_run(r, (struct shape){.tokens = 100}, 10);
		CHECK(r, personality_plan()->reads > 10, "the proxy did not read back");
		return;
	}
	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	CHECK(r, exchange_dispatch(&t.x, t.routing, NULL) || exchange_check_dispatch(&t.x),
	      "exact without a flush, so the stand-in proves nothing");
	round_trip_close(r, &t);
}

Test(hostile, a_flush_brings_data_that_lags_its_signal)
{
	personality_start(NULL, "posted_ms=5000 nics=8");
	setenv("FERRY_GDR_FLUSH", "on", 1);
	team_run((struct team){0}, data_lags);
	setenv("FERRY_GDR_FLUSH", "off", 1);
	team_run((struct team){.timeout_ms = 1500}, data_lags);
}

static void write_fails(struct rank *r)
{
	struct standin_plan *plan = personality_plan();
	const char *words = r->team->arg;
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	if (r->id == 1)
		*(strstr(words, "own words") ? &plan->bad_entry : &plan->bad_post) = 1;
	if (!exchange_dispatch(&t.x, t.routing, NULL))
		exchange_combine(&t.x, NULL);
	stream_wait(r->stream);
	REFUSED(r, ferry_group_error(r->group), EIO, "rank 1 (host ");
	REFUSED(r, ferry_group_error(r->group), EIO, r->id == 1 ? words : "a write failed");
	round_trip_close(r, &t);
}

Test(hostile, a_failed_write_is_reported_in_the_providers_words)
{
	personality_start(NULL, "");
	team_run((struct team){.timeout_ms = 1500, .arg = "Input/output error"}, write_fails);
	team_run((struct team){.timeout_ms = 1500, .arg = "the stand-in's own words"}, write_fails);
}
