/* SPDX-License-Identifier: MIT */
/* An abort ends a rank's waits, and leaves it able to start again. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <pthread.h>

/* A wait that only its deadline ends outlasts the test. */
enum {
	PATIENT_MS = 600000
};

TestSuite(aborts, .timeout = 120);

static void *watchdog(void *group)
{
	rank_sleep_ms(100);
	ferry_group_abort(group);
	return NULL;
}

static int phase_run(struct rank *r, struct round_trip *t, int phase)
{
	if (phase == 0)
		return exchange_dispatch(&t->x, t->routing, NULL);
	return phase == 1 ? exchange_combine(&t->x, NULL) : ferry_barrier(r->group, r->stream);
}

/* Rank 3 misses the dispatch, the combine or the barrier. */
static void wait_is_aborted(struct rank *r)
{
	each_mode (mode) {
		for (int missed = 0; missed < 3; missed++) {
			pthread_t thread;
			struct round_trip t;

			round_trip_plan(r, &t, mode, (struct shape){0});
			round_trip_open(r, &t);
			for (int phase = 0; phase < missed; phase++)
				OK(r, phase_run(r, &t, phase));
			stream_wait(r->stream);
			rank_meet(r);
			CHECK(r, !pthread_create(&thread, NULL, watchdog, r->group), "no thread");
			if (r->id != 3)
				phase_run(r, &t, missed);
			stream_wait(r->stream);
			pthread_join(thread, NULL);
			REFUSED(r, ferry_group_error(r->group), ECANCELED, "aborted the group");
			REFUSED(r, ferry_barrier(r->group, r->stream), ECANCELED, "aborted");
			round_trip_close(r, &t);
			rank_regroup(r);
		}
	}
	round_trip_default(r);
}

Test(aborts, another_thread_ends_any_wait_and_a_new_group_is_exact)
{
	team_run((struct team){.timeout_ms = PATIENT_MS, .window_bytes = 4 << 20}, wait_is_aborted);
	team_run((struct team){.timeout_ms = PATIENT_MS, .per_node = 4}, wait_is_aborted);
}

static void failure_comes_first(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){0});
	round_trip_open(r, &t);
	t.x.route.rows--;
	exchange_dispatch(&t.x, ROUTE_FUSED, NULL);
	stream_wait(r->stream);
	OK(r, ferry_group_abort(r->group));
	REFUSED(r, ferry_group_error(r->group), EOVERFLOW, "needs 8 rows");
	REFUSED(r, ferry_group_abort(NULL), EINVAL, "the group is NULL");
	round_trip_close(r, &t);
}

Test(aborts, an_earlier_failure_is_kept)
{
	team_run((struct team){.ranks = 1}, failure_comes_first);
}
