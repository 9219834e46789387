/* SPDX-License-Identifier: MIT */
/* Allocating and freeing registered arrays: refusals, reuse, leaks, and ranks that do not come. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)

enum {
	SHORT_MS = 1500,
	PATIENT_MS = 600000, /* a wait that only this deadline ends outlasts the test */
};

TestSuite(allocation, .timeout = 120);

static char *array_of(struct rank *r, size_t bytes)
{
	void *array = NULL;

	OK(r, ferry_array_alloc(r->group, bytes, &array));
	return array;
}

static void ends_are(struct rank *r, const char *array, size_t bytes, uint8_t byte)
{
	uint8_t first, last;

	stream_copy(r->stream, &first, array, 1);
	stream_copy(r->stream, &last, array + bytes - 1, 1);
	CHECK(r, first == byte && last == byte, "an array has lost its contents");
}

static void group_is_usable(struct rank *r)
{
	char *array = array_of(r, 100);

	stream_fill(r->stream, array, 7, 100);
	ends_are(r, array, 100, 7);
	OK(r, ferry_array_free(r->group, array));
	round_trip_default(r);
}

static void arrays_come_and_go(struct rank *r)
{
	const size_t sizes[] = {1, 5 * MIB, 2 * MIB};
	char *arrays[3], *small, *large;

	for (uint32_t i = 0; i < 3; i++) {
		arrays[i] = array_of(r, sizes[i]);
		stream_fill(r->stream, arrays[i], (int)(3 * r->id + i), sizes[i]);
	}
	stream_wait(r->stream);
	rank_meet(r);
	ends_are(r, arrays[1], sizes[1], 3 * r->id + 1);
	OK(r, ferry_array_free(r->group, arrays[1]));
	large = array_of(r, 6 * MIB + 1);
	small = array_of(r, 6 * MIB);
	CHECK(r, small == arrays[1] && large == arrays[2] + 2 * MIB, "the gap was misused");
	stream_fill(r->stream, small, 0xff, 6 * MIB);
	stream_fill(r->stream, large, 0xff, 6 * MIB + 1);
	ends_are(r, arrays[0], sizes[0], 3 * r->id);
	ends_are(r, arrays[2], sizes[2], 3 * r->id + 2);
}

Test(allocation, arrays_keep_their_contents_and_freed_addresses_are_reused)
{
	team_run((struct team){.ranks = 1}, arrays_come_and_go);
	team_run((struct team){.ranks = 5, .per_node = 3}, arrays_come_and_go);
	team_run((struct team){.per_node = 4, .processes = !team_on_gpu()}, arrays_come_and_go);
}

static void allocs_are_refused(struct rank *r)
{
	const size_t limit = (r->stream ? 64 : 8) * 1024 * MIB;
	void *array = NULL, **place = r->id == 1 ? NULL : &array;

	REFUSED(r, ferry_array_alloc(NULL, 1, &array), EINVAL, "the group is NULL");
	REFUSED(r, ferry_array_alloc(r->group, 1, place), EINVAL, "rank 1: the array's address");
	REFUSED(r, ferry_array_alloc(r->group, r->id != 3, &array), EINVAL, "rank 3: bytes is 0");
	REFUSED(r, ferry_array_alloc(r->group, r->id == 2 ? 11 : 10, &array), EINVAL,
		"of 10 bytes, and rank 2 allocates one of 11");
	REFUSED(r, ferry_array_alloc(r->group, SIZE_MAX, &array), ENOMEM, "no room");
	REFUSED(r, ferry_array_alloc(r->group, limit + 1, &array), ENOMEM, "no room");
	group_is_usable(r);
	array_of(r, 1);
	REFUSED(r, ferry_array_alloc(r->group, limit - MIB, &array), ENOMEM, "2097152 are in use");
	CHECK(r, !array, "a refusal set the array");
	/* A CPU rank's pages cost nothing until they are touched. */
	if (!r->stream)
		array_of(r, limit - 2 * MIB);
}

Test(allocation, one_ranks_bad_argument_is_refused_on_all)
{
	team_run((struct team){.per_node = 4}, allocs_are_refused);
}

static void frees_are_refused(struct rank *r)
{
	char *a, *b;
	void *array;

	REFUSED(r, ferry_array_free(r->group, &array), EINVAL, "not the start of a live array");
	a = array_of(r, 4 * MIB);
	b = array_of(r, 4 * MIB);
	stream_fill(r->stream, a, 1, 4 * MIB);
	REFUSED(r, ferry_array_free(r->group, NULL), EINVAL, "not the start");
	REFUSED(r, ferry_array_free(r->group, a + 1), EINVAL, "not the start");
	REFUSED(r, ferry_array_free(r->group, r->id ? a + 2 * MIB : a), EINVAL, "rank 1: 0x");
	REFUSED(r, ferry_array_free(r->group, r->id ? b : a), EINVAL, "free different arrays");
	REFUSED(r,
		r->id ? ferry_array_alloc(r->group, 4 * MIB, &array)
		      : ferry_array_free(r->group, a),
		EINVAL, "rank 0 frees an array of 4194304 bytes, and rank 1 allocates");
	ends_are(r, a, 4 * MIB, 1);
	OK(r, ferry_array_free(r->group, b));
	REFUSED(r, ferry_array_free(r->group, b), EINVAL, "not the start");
	group_is_usable(r);
}

Test(allocation, ranks_must_free_one_live_array)
{
	team_run((struct team){.ranks = 2}, frees_are_refused);
}

static void call_is_open(struct rank *r)
{
	struct round_trip t;
	uint32_t call;
	char *array;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	DISPATCH(r, &t, &call);
	stream_wait(r->stream);
	rank_meet(r);
	array = array_of(r, 1);
	REFUSED(r, ferry_array_free(r->group, array), EBUSY, "a call is open");
	rank_meet(r);
	OK(r, ferry_complete(r->group, call, r->stream));
	COMBINE(r, &t, NULL);
	rank_meet(r);
	OK(r, ferry_array_free(r->group, array));
	round_trip_check(r, &t);
	round_trip_close(r, &t);
}

Test(allocation, an_open_call_allows_an_alloc_but_no_free)
{
	team_run((struct team){0}, call_is_open);
}

static void one_is_late(struct rank *r)
{
	char *kept = array_of(r, 1);
	void *array;

	if (r->id == 2)
		rank_meet(r);
	REFUSED(r, ferry_array_alloc(r->group, 1, &array), ETIMEDOUT, "rank 2 did not come within");
	REFUSED(r, ferry_array_free(r->group, kept), ETIMEDOUT, "rank 2 did not come within");
	if (r->id != 2)
		rank_meet(r);
	rank_meet(r);
	OK(r, ferry_array_free(r->group, kept));
	group_is_usable(r);
}

Test(allocation, a_late_rank_is_named_and_fails_the_same_calls)
{
	team_run((struct team){.per_node = 4, .timeout_ms = SHORT_MS}, one_is_late);
}

static void one_node_allocates(struct rank *r)
{
	if (r->id < 2)
		OK(r, ferry_array_free(r->group, array_of(r, 1)));
	round_trip_default(r);
}

Test(allocation, a_node_waits_for_no_other)
{
	team_run((struct team){.timeout_ms = PATIENT_MS}, one_node_allocates);
}

static void *killer_run(void *delay_us)
{
	usleep(*(const uint32_t *)delay_us);
	raise(SIGKILL);
	return NULL;
}

/* Rank 0's window holds the verdicts, and it dies at any step of its calls. */
static void one_is_killed(struct rank *r)
{
	char *kept = array_of(r, MIB);
	uint32_t calls = 0, all[4];
	pthread_t killer;
	void *array = NULL;
	int err = 0;

	stream_fill(r->stream, kept, 9, MIB);
	rank_meet(r);
	if (!r->id)
		pthread_create(&killer, NULL, killer_run, (void *)r->team->arg);
	for (; !err; calls++)
		err = calls % 2 ? ferry_array_free(r->group, array)
				: ferry_array_alloc(r->group, MIB, &array);
	/* A dying rank's socket may close before its death shows. */
	CHECK(r, err != -ETIMEDOUT || strstr(ferry_last_error(), "rank 0"), ferry_last_error());
	REFUSED(r, ferry_array_alloc(r->group, 1, &array), ETIMEDOUT, "rank 0");
	ends_are(r, kept, MIB, 9);
	rank_drop(r, 0);
	rank_gather(r, &calls, all, sizeof(calls));
	CHECK(r, all[0] == all[1] && all[1] == all[2], "a call failed on only some ranks");
}

Test(allocation, a_killed_rank_fails_the_same_call_on_all_without_a_deadline)
{
	for (uint32_t delay_us = 0; delay_us < (team_on_gpu() ? 2000 : 12000); delay_us += 1700)
		team_run((struct team){.per_node = 4,
				       .timeout_ms = PATIENT_MS,
				       .processes = true,
				       .mortal = true,
				       .arg = &delay_us},
			 one_is_killed);
}

static void peer_is_dead(struct rank *r)
{
	rank_meet(r);
	if (!r->id)
		raise(SIGKILL);
	rank_drop(r, 0);
	arrays_come_and_go(r);
}

Test(allocation, with_masks_it_is_local_and_outlives_a_peer)
{
	team_run((struct team){.ranks = 3,
			       .per_node = 3,
			       .timeout_ms = PATIENT_MS,
			       .masks = true,
			       .processes = true,
			       .mortal = true},
		 peer_is_dead);
}

static int third_poll_stops(void *polls)
{
	return *(int *)polls && ++*(int *)polls > 3;
}

static void alloc_is_interrupted(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	static _Thread_local int polls;
	void *array;

	opts.poll = third_poll_stops;
	opts.poll_context = &polls;
	OK(r, ferry_group_create(&opts, &r->group));
	polls = !r->id;
	if (r->id < 2)
		REFUSED(r, ferry_array_alloc(r->group, 1, &array), ECANCELED, "rank 0");
	polls = 0;
}

Test(allocation, a_poll_ends_the_wait_on_all_that_came)
{
	team_run(
		(struct team){
			.ranks = 3, .per_node = 3, .timeout_ms = PATIENT_MS, .no_group = true},
		alloc_is_interrupted);
}

static void child_calls(struct rank *r)
{
	void *array = array_of(r, 1);
	pid_t child = fork();
	int status = -1;

	if (!child)
		_exit(ferry_array_free(r->group, array) != -EPERM ||
		      ferry_array_alloc(r->group, 1, &array) != -EPERM);
	CHECK(r, child > 0 && waitpid(child, &status, 0) == child && !status, "a child was served");
	OK(r, ferry_array_free(r->group, array));
}

Test(allocation, a_forked_child_is_refused)
{
	team_run((struct team){.ranks = 2, .processes = true}, child_calls);
}

static int array_mappings(void)
{
	return lines_count("/proc/self/maps", "memfd:ferry-array");
}

/* Whichever step finds no file free, all ranks fail at once, and the process is as it was. */
static void files_run_out(struct rank *r)
{
	const int open_files = folder_entries("/proc/self/fd"), first_free = dup(0);
	struct rlimit files, few;
	void *array;
	int spare = 0;

	close(first_free);
	getrlimit(RLIMIT_NOFILE, &files);
	for (;; spare++) {
		int err;

		few = (struct rlimit){(rlim_t)first_free + spare, files.rlim_max};
		CHECK(r, spare < 99 && !setrlimit(RLIMIT_NOFILE, r->id == 3 ? &few : &files),
		      "it never worked");
		err = ferry_array_alloc(r->group, 1, &array);
		setrlimit(RLIMIT_NOFILE, &files);
		CHECK(r, folder_entries("/proc/self/fd") == open_files, "a file was left open");
		if (!err)
			break;
		REFUSED(r, err, EMFILE, "rank 3: cannot");
		CHECK(r, !array_mappings(), "a refusal left a mapping");
	}
	CHECK(r, spare >= 3 && array_mappings() == 4, "the limit did not bite");
	OK(r, ferry_array_free(r->group, array));
	CHECK(r, !array_mappings(), "a free left a mapping");
}

Test(allocation, a_rank_that_lacks_files_is_named_and_nothing_leaks)
{
	if (team_on_gpu())
		cr_skip_test("CUDA needs files of its own");
	team_run((struct team){.per_node = 4, .timeout_ms = PATIENT_MS, .processes = true},
		 files_run_out);
}

static void arrays_are_left(struct rank *r)
{
	for (int i = 0; i < 8; i++) {
		char *array = array_of(r, 32 * MIB);

		if (i % 2)
			OK(r, ferry_array_free(r->group, array));
	}
}

Test(allocation, destroy_frees_what_is_left)
{
	struct stream *s = team_on_gpu() ? stream_open(0) : NULL;
	const struct team team = {.per_node = 4, .window_bytes = MIB};
	size_t used_bytes;
	int files;

	team_run(team, arrays_are_left); /* CUDA keeps what it opens first */
	files = folder_entries("/proc/self/fd");
	used_bytes = stream_used_bytes(s);
	team_run(team, arrays_are_left);
	cr_assert_leq(folder_entries("/proc/self/fd"), files);
	cr_assert_lt(stream_used_bytes(s), used_bytes + 128 * MIB);
	cr_assert_eq(array_mappings(), 0);
	stream_close(s);
}

static void nodes_are_large(struct rank *r)
{
	void *array;

	REFUSED(r, ferry_array_alloc(r->group, 1024 * MIB + 1, &array), ENOMEM,
		"have 1073741824 bytes");
	OK(r, ferry_array_free(r->group, array_of(r, 1024 * MIB)));
}

Test(allocation, the_ranks_of_a_large_node_have_fewer_addresses_each)
{
	if (team_on_gpu())
		cr_skip_test("is for CPU ranks");
	team_run((struct team){.ranks = 33, .per_node = 33, .window_bytes = 4 * MIB},
		 nodes_are_large);
}

static void alloc_is_captured(struct rank *r)
{
	void *graph;
	char *array;

	stream_capture(r->stream);
	array = array_of(r, MIB);
	stream_fill(r->stream, array, 5, MIB);
	graph = stream_capture_end(r->stream);
	CHECK(r, graph, "the capture was spoilt");
	stream_replay(r->stream, graph);
	ends_are(r, array, MIB, 5);
	stream_graph_free(graph);
	rank_meet(r);
	OK(r, ferry_array_free(r->group, array));
}

Test(allocation, the_first_may_come_inside_a_capture)
{
	if (!team_on_gpu())
		cr_skip_test("needs TEST_DEVICE=gpu");
	team_run((struct team){0}, alloc_is_captured);
}
