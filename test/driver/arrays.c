/* SPDX-License-Identifier: MIT */
/* Registered arrays on several GPUs: where they lie, and what a failing driver leaves behind. */
#include "api/arrays.h"
#include "api/group.h"
#include "test/driver/fake.h"
#include "test/support/team.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

static void prepare(void)
{
	settings_clear();
	unsetenv("TEST_DEVICE");
	setenv("FERRY_SOCKET_IFNAME", "=lo", 1);
}

TestSuite(gpu_arrays, .init = prepare, .timeout = 120);

static void gpus_run(void (*body)(struct rank *r))
{
	team_run((struct team){.per_node = 4, .window_bytes = 4 * MIB, .no_group = true}, body);
}

static const struct comm *group_open(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	opts.device = FERRY_DEVICE_GPU((int)r->id);
	OK(r, ferry_group_create(&opts, &r->group));
	return r->group->comm;
}

static char *array_of(struct rank *r, size_t bytes)
{
	void *array = NULL;

	OK(r, ferry_array_alloc(r->group, bytes, &array));
	return array;
}

static void peers_are_read(struct rank *r)
{
	const struct dev_comm *dev = &group_open(r)->dev;
	const int reserved = fake_process.reservations;
	char *array;
	size_t offset;

	CHECK(r, !dev->arrays, "a group without arrays has their addresses");
	array_of(r, 1);
	array = array_of(r, 3 * MIB);
	CHECK(r, fake_process.reservations == reserved + 1, "the arrays are not in one range");
	offset = (size_t)(array - dev->arrays) - dev->local_rank * dev->arrays_step;
	memset(array, (int)r->id + 1, 3 * MIB);
	rank_meet(r);
	/* A peer's memory outlives its group. */
	if (r->id == 3) {
		ferry_group_destroy(r->group);
		r->group = NULL;
		CHECK(r, !fake_process.reservations && !fake_process.mappings, "destroy left some");
	}
	rank_meet(r);
	for (uint32_t i = 0; r->group && i < dev->local_ranks; i++)
		CHECK(r, dev->arrays[i * dev->arrays_step + offset + 3 * MIB - 1] == (char)(i + 1),
		      "a peer's array is not at the same offset");
}

Test(gpu_arrays, every_rank_sees_each_peers_at_one_offset)
{
	gpus_run(peers_are_read);
}

static void ranges_are_asked(struct rank *r)
{
	const struct comm *c = group_open(r);
	char *a, *b;

	CHECK(r, !arrays_hold(c, NULL, 0) && !arrays_hold(c, c, 1), "there is no array yet");
	a = array_of(r, 4 * MIB);
	b = array_of(r, 100);
	CHECK(r, arrays_hold(c, a, 4 * MIB) && arrays_hold(c, a + 3 * MIB, MIB), "all of one");
	CHECK(r, arrays_hold(c, b + 99, 1) && arrays_hold(c, b, 0), "a part of one");
	CHECK(r, b == a + 4 * MIB && !arrays_hold(c, b - 1, 2), "two arrays");
	CHECK(r, !arrays_hold(c, b, 101) && !arrays_hold(c, b + 100, 1), "past the end");
	CHECK(r, !arrays_hold(c, b + 1, UINT64_MAX), "a size that wraps");
	CHECK(r, !arrays_hold(c, a - 1, 1) && !arrays_hold(c, NULL, 1), "before the start");
	CHECK(r, !arrays_hold(c, a + c->dev.arrays_step, 1), "a peer's");
	OK(r, ferry_array_free(r->group, a));
	CHECK(r, !arrays_hold(c, a + 3 * MIB, 1) && arrays_hold(c, b, 100), "a freed one");
}

Test(gpu_arrays, hold_only_ranges_within_one_live_array_of_the_rank)
{
	gpus_run(ranges_are_asked);
}

/* Ranks share the process, so only one counts, while the others do nothing. */
static int files_count(struct rank *r)
{
	int files;

	rank_meet(r);
	files = r->id ? 0 : folder_entries("/proc/self/fd");
	rank_meet(r);
	return files;
}

/* Fails each driver call of rank 2 in turn, until an allocation gets through. Returns how many. */
static int alloc_fails_in_turn(struct rank *r)
{
	const struct fake_process before = fake_process;
	const int files = files_count(r);
	void *array;

	for (int nth = 1;; nth++) {
		int err;

		fake_process.failing_call = r->id == 2 ? nth : 0;
		err = ferry_array_alloc(r->group, MIB, &array);
		fake_process.failing_call = 0;
		CHECK(r, files_count(r) == files, "a file was left open");
		if (!err)
			return nth - 1;
		REFUSED(r, err, ENOMEM, "rank 2: cannot");
		CHECK(r, fake_process.mappings == before.mappings, "a mapping was left");
		CHECK(r, fake_process.reservations == before.reservations, "addresses were left");
	}
}

static void steps_fail(struct rank *r)
{
	enum {
		OWN_CALLS = 4,	/* create, export, map and set access */
		PEER_CALLS = 3, /* import, map and set access */
	};

	group_open(r);
	CHECK(r, alloc_fails_in_turn(r) == 1 + OWN_CALLS + 3 * PEER_CALLS, "the first reserves");
	CHECK(r, alloc_fails_in_turn(r) == OWN_CALLS + 3 * PEER_CALLS, "the second does not");
}

Test(gpu_arrays, a_failure_at_any_step_fails_all_ranks_and_leaks_nothing)
{
	gpus_run(steps_fail);
}

static void thread_captures(struct rank *r)
{
	int mappings;
	char *array;

	group_open(r);
	mappings = fake_process.mappings;
	fake_process.captures = r->id == 1;
	array = array_of(r, 1);
	CHECK(r, fake_process.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL, "the mode changed");
	REFUSED(r, ferry_array_free(r->group, array), EIO, "rank 1: cannot wait for the GPU");
	CHECK(r, fake_process.mappings == mappings + 4, "it unmapped without having waited");
	fake_process.captures = false;
	OK(r, ferry_array_free(r->group, array));
	CHECK(r, fake_process.mappings == mappings, "a mapping was left");
}

Test(gpu_arrays, a_capture_allows_an_alloc_but_no_free)
{
	gpus_run(thread_captures);
}
