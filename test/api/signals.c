/* SPDX-License-Identifier: MIT */
/* A group among a process's signals and children. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <sys/wait.h>
#include <unistd.h>

/* A wait that only its deadline ends outlasts the test. */
enum {
	PATIENT_MS = 600000
};

TestSuite(signals, .timeout = 60);

struct polls {
	struct rank *rank;
	int count, inner_err;
	bool armed;
};

/* The third poll asks to stop. */
static int poll_count(void *context)
{
	struct polls *p = context;

	if (!p->armed)
		return 0;
	if (p->rank->group)
		p->inner_err = ferry_barrier(p->rank->group, p->rank->stream);
	return ++p->count == 3;
}

static void polled_create(struct rank *r, struct polls *p)
{
	struct ferry_opts opts = rank_opts(r);

	opts.poll = poll_count;
	opts.poll_context = p;
	OK(r, ferry_group_create(&opts, &r->group));
	p->armed = true;
}

static void route_is_interrupted(struct rank *r)
{
	struct polls p = {.rank = r};
	struct round_trip t;

	polled_create(r, &p);
	round_trip_plan(r, &t, PREFILL, (struct shape){0});
	round_trip_open(r, &t);
	if (!r->id) {
		REFUSED(r, exchange_route(&t.x), ECANCELED, "aborted the group");
		CHECK(r, p.count >= 3 && p.inner_err == -EDEADLK, "a poll made a call");
	}
	p.armed = false;
	round_trip_close(r, &t);
	ferry_group_destroy(r->group);
	r->group = NULL;
}

Test(signals, a_blocked_call_polls_until_it_is_told_to_stop)
{
	for (uint32_t sms = 1; sms <= 4; sms += 3)
		team_run(
			(struct team){
				.ranks = 2, .sms = sms, .timeout_ms = PATIENT_MS, .no_group = true},
			route_is_interrupted);
}

static void destroy_is_interrupted(struct rank *r)
{
	struct polls p = {.rank = r};
	struct ferry_group *group;

	polled_create(r, &p);
	group = r->group;
	r->group = NULL;
	if (!r->id) {
		OK(r, ferry_barrier(group, r->stream));
		ferry_group_destroy(group);
		CHECK(r, p.count >= 3, "destroy did not wait");
	}
	rank_meet(r);
	p.armed = false;
	if (r->id)
		ferry_group_destroy(group);
}

Test(signals, a_destroy_that_waits_for_a_stuck_kernel_polls_too)
{
	if (!team_on_gpu())
		cr_skip_test("needs TEST_DEVICE=gpu");
	team_run((struct team){.ranks = 2, .timeout_ms = PATIENT_MS, .no_group = true},
		 destroy_is_interrupted);
}

static bool all_calls_are_refused(struct rank *r, struct round_trip *t)
{
	struct ferry_stats stats = {.size = sizeof(stats)};
	struct ferry_profile profile = {.size = sizeof(profile)};
	int32_t masked[4];
	const int results[] = {
		ferry_group_stats(r->group, &stats),
		ferry_group_profile(r->group, &profile),
		ferry_group_error(r->group),
		ferry_group_abort(r->group),
		ferry_barrier(r->group, r->stream),
		ferry_complete(r->group, 1, r->stream),
		ferry_mask_peek(r->group, masked),
		ferry_mask_clear(r->group, r->stream),
		exchange_route(&t->x),
		exchange_dispatch(&t->x, ROUTE_FUSED, NULL),
		exchange_combine(&t->x, NULL),
	};

	ferry_group_destroy(r->group);
	for (size_t i = 0; i < LENGTH(results); i++)
		if (results[i] != -EPERM)
			return false;
	return true;
}

static void child_uses_the_group(struct rank *r)
{
	int status = -1;
	struct round_trip t;
	pid_t child;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	child = fork();
	if (!child)
		_exit(!all_calls_are_refused(r, &t));
	CHECK(r, waitpid(child, &status, 0) == child && !status, "the child");
	round_trip_run(r, &t);
	round_trip_close(r, &t);
}

Test(signals, a_forked_child_gets_errors_and_leaves_its_parents_group_alone)
{
	team_run((struct team){.masks = true}, child_uses_the_group);
}
