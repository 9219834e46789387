/* SPDX-License-Identifier: MIT */
/* Calls over a real provider, whose fake NICs do the worst that their contract allows. */
#include "test/support/fakes.h"
#include "test/support/round_trip.h"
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
		pthread_t timer = fakes_stall(!r->id << nic, 200);

		steps_run(r, (struct shape){.tokens = 200}, 4);
		pthread_join(timer, NULL);
	}
}

Test(hostile, one_of_four_nics_stalls_while_the_rest_flow)
{
	fakes_start(NULL, "nics=16");
	team_run((struct team){0}, one_queue_stalls);
}

static void link_comes_late(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	pthread_t timer = fakes_stall(!r->id, 3 * opts.timeout_ms);
	int err = ferry_group_create(&opts, &r->group);

	pthread_join(timer, NULL);
	OK(r, err);
}

Test(hostile, create_gives_links_longer_than_a_short_deadline)
{
	fakes_start(NULL, "");
	team_run((struct team){.ranks = 2, .per_node = 1, .timeout_ms = 300, .no_group = true},
		 link_comes_late);
}

static void credits_come_late(struct rank *r)
{
	fakes_plan()->message_ms = 200;
	steps_run(r, (struct shape){.tokens = 512}, 10);
}

Test(hostile, credits_come_200_ms_late)
{
	fakes_start(NULL, "");
	team_run((struct team){0}, credits_come_late);
}

static void writes_are_shuffled(struct rank *r)
{
	steps_run(r, (struct shape){0}, 1000);
	steps_run(r, (struct shape){.tokens = 300, .hidden = 1024}, 20);
	CHECK(r, fakes_plan()->overtaken && fakes_plan()->dropped, "the NIC was gentle");
}

Test(hostile, no_immediate_is_trusted_ahead_of_its_data)
{
	setenv("FERRY_SIGNAL", "auto", 1);
	fakes_start(NULL, "");
	team_run((struct team){0}, writes_are_shuffled);
}

Test(hostile, no_message_is_trusted_ahead_of_its_data)
{
	setenv("FERRY_SIGNAL", "message", 1);
	fakes_start(NULL, "");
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
}

Test(hostile, a_send_queue_of_eight_is_enough)
{
	fakes_start(NULL, "depth=8");
	team_run((struct team){0}, queue_is_short);
}

/* Other devices and releases emulate a write, by messages or a read. */
static void writes_needed(void)
{
	if (fakes_are("efa-read"))
		cr_skip_test("it needs a NIC with writes");
	if (!fakes_are("cxi"))
		libfabric_needed(118);
}

/* Nine peers have 129 writes each for rank 0, whose proxy reads nothing for a while. */
static void reader_is_slow(struct rank *r)
{
	struct fake_plan *plan = fakes_plan();
	const uint32_t room = *(const uint32_t *)r->team->arg;
	uint32_t call, unexpected;
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){.tokens = 4096, .hidden = 8, .experts = 10});
	t.job.stride = 0;
	round_trip_open(r, &t);
	rank_meet(r);
	unexpected = plan->unexpected;
	plan->deaf = !r->id;
	rank_meet(r);
	DISPATCH(r, &t, &call);
	rank_sleep_ms(1000);
	CHECK(r, r->id || plan->unexpected == unexpected, "more came than it has receives for");
	CHECK(r, r->id || plan->most_unread <= room, "too many unread immediates");
	plan->deaf = 0;
	OK(r, ferry_complete(r->group, call, r->stream));
	DISPATCHED(r, &t);
	round_trip_close(r, &t);
}

static void expect_bounded(const char *signal, uint32_t immediates)
{
	setenv("FERRY_SIGNAL", signal, 1);
	team_run((struct team){.ranks = 10, .per_node = 1, .arg = &immediates}, reader_is_slow);
}

Test(hostile, unread_signals_stay_within_what_a_slow_reader_holds)
{
	fakes_start(NULL, "");
	writes_needed();
	expect_bounded("auto", fakes_are("cxi") ? 1024 : 4096);
	expect_bounded("message", 0);
}

Test(hostile, a_smaller_universe_lowers_that_bound_on_cxi)
{
	setenv("FI_UNIVERSE_SIZE", "32", 1);
	fakes_start("cxi", "");
	libfabric_needed(205);
	expect_bounded("immediate", 32);
}

static void data_lags(struct rank *r)
{
	struct ferry_stats stats = rank_stats(r);
	struct round_trip t;

	if (stats.flush) {
		steps_run(r, (struct shape){.tokens = 100}, 10);
		CHECK(r, fakes_plan()->reads > 10, "the proxy did not read back");
		return;
	}
	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	CHECK(r, exchange_dispatch(&t.x, t.routing, NULL) || exchange_check_dispatch(&t.x),
	      "exact without a flush, so the NIC proves nothing");
	round_trip_close(r, &t);
}

Test(hostile, a_flush_brings_data_that_lags_its_signal)
{
	fakes_start(NULL, "posted_ms=5000 nics=8");
	writes_needed();
	setenv("FERRY_GDR_FLUSH", "on", 1);
	team_run((struct team){0}, data_lags);
	setenv("FERRY_GDR_FLUSH", "off", 1);
	team_run((struct team){.timeout_ms = 1500}, data_lags);
}

static void write_fails(struct rank *r)
{
	const char *words = r->team->arg;
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	if (r->id == 1)
		*(getenv("STANDIN") ? &standin_own_plan()->bad_post : &fakes_plan()->bad_entry) = 1;
	/* The NIC may start the combine's write first, which only the other node awaits. */
	if (!exchange_dispatch(&t.x, t.routing, NULL) && !exchange_combine(&t.x, NULL))
		ferry_barrier(r->group, r->stream);
	stream_wait(r->stream);
	REFUSED(r, ferry_group_error(r->group), EIO, "rank 1 (host ");
	REFUSED(r, ferry_group_error(r->group), EIO, r->id == 1 ? words : "a write failed");
	round_trip_close(r, &t);
}

Test(hostile, a_failed_write_is_reported_in_the_providers_words)
{
	fakes_start(NULL, "");
	team_run((struct team){.timeout_ms = 1500, .arg = "to rank 3 failed on "}, write_fails);
}

Test(hostile, so_is_one_that_the_provider_refuses)
{
	standin_start("cxi-2.5", "");
	team_run((struct team){.timeout_ms = 1500, .sms = STANDIN_SMS, .arg = "Input/output error"},
		 write_fails);
}
