/* SPDX-License-Identifier: MIT */
/* Ranks as processes that are late, fork, or leave when they please. */
#include "test/support/fakes.h"
#include "test/support/round_trip.h"
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(life, .timeout = 120);

static void one_is_late(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, *(const enum mode *)r->team->arg, (struct shape){0});
	round_trip_open(r, &t);
	rank_sleep_ms(r->id == 2 ? 5000 : 0);
	round_trip_run(r, &t);
	round_trip_close(r, &t);
}

Test(life, a_rank_may_be_late_by_half_the_deadline)
{
	setenv("FERRY_TIMEOUT_MS", "10000", 1);
	each_mode (mode)
		team_run((struct team){.arg = &mode}, one_is_late);
}

/* Rank 0 goes as soon as its own results are in. A fake NIC has not sent its sums by then. */
static void leave_in_turn(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, *(const enum mode *)r->team->arg, (struct shape){0});
	round_trip_open(r, &t);
	DISPATCH(r, &t, NULL);
	stream_wait(r->stream);
	rank_meet(r);
	if (!r->id && fakes_have_started())
		pthread_detach(fakes_stall(1, 300));
	COMBINE(r, &t, NULL);
	round_trip_check(r, &t);
	if (r->id) {
		rank_sleep_ms(1000 * (r->id - 1));
		OK(r, ferry_group_error(r->group));
		ferry_group_destroy(r->group);
	}
	exit(0);
}

Test(life, one_rank_exits_without_destroy_and_the_rest_a_second_apart)
{
	each_mode (mode)
		team_run((struct team){.processes = true, .arg = &mode}, leave_in_turn);
}

Test(life, an_exit_waits_for_the_writes_that_have_not_left)
{
	fakes_start(NULL, "");
	team_run((struct team){.processes = true, .arg = &(enum mode){DECODE}}, leave_in_turn);
}

static struct ferry_group *last_group;

static void handler_calls(void)
{
	int err = ferry_barrier(last_group, NULL);

	ferry_group_destroy(last_group);
	_exit(err != -ESHUTDOWN);
}

static void handler_is_late(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	atexit(handler_calls);
	OK(r, ferry_group_create(&opts, &last_group));
	exit(1);
}

Test(life, a_later_exit_handler_is_refused_a_call_and_may_destroy)
{
	team_run((struct team){.processes = true, .no_group = true}, handler_is_late);
}

static void child_reads_heap(struct rank *r, const struct buffer *b)
{
	char *copy = memcpy(host_alloc(b->rows * b->row_bytes), b->want, b->rows * b->row_bytes);
	pid_t child = fork();
	int status = -1;

	if (!child)
		exit(memcmp(copy, b->want, b->rows * b->row_bytes) != 0);
	CHECK(r, child > 0 && waitpid(child, &status, 0) == child && !status, "the child failed");
	free(copy);
}

static void fork_between_steps(struct rank *r)
{
	each_mode (mode) {
		struct round_trip t;

		round_trip_plan(r, &t, mode, (struct shape){0});
		round_trip_open(r, &t);
		for (int step = 0; step < 3; step++) {
			child_reads_heap(r, &t.x.buffers[IN_X]);
			round_trip_renew(&t);
			round_trip_run(r, &t);
		}
		round_trip_close(r, &t);
	}
}

Test(life, ranks_may_fork_between_steps)
{
	team_run((struct team){.processes = true}, fork_between_steps);
}
