/* SPDX-License-Identifier: MIT */
/* Create and destroy: options, variables, and failing on all ranks alike. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

TestSuite(groups, .timeout = 120);

static void create_and_run(struct rank *r, const struct ferry_opts *opts)
{
	OK(r, ferry_group_create(opts, &r->group));
	round_trip_default(r);
}

static void options_differ(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	opts.max_tokens = 8, opts.hidden = 256, opts.experts = 8, opts.topk = 2;
	BAD_CREATE(false, max_tokens, 16, EINVAL, "max_tokens is 16 on rank 2, but 8 on rank 0");
	BAD_CREATE(false, hidden, 512, EINVAL, "hidden is 512 on rank 2");
	BAD_CREATE(false, experts, 16, EINVAL, "experts is 16 on rank 2");
	BAD_CREATE(false, topk, 4, EINVAL, "topk is 4 on rank 2");
	BAD_CREATE(false, masks, 1, EINVAL, "masks is 1 on rank 2");
	BAD_CREATE(false, window_bytes, 1 << 24, EINVAL,
		   "FERRY_WINDOW_BYTES is 16777216 on rank 2");
	BAD_CREATE(false, provider, "shm", EINVAL, "FERRY_PROVIDER is shm on rank 2");
	create_and_run(r, &opts);
}

Test(groups, create_fails_on_all_ranks_if_one_differs_and_names_the_field)
{
	team_run((struct team){.no_group = true}, options_differ);
}

static int broken_allgather(const void *mine, void *all, size_t bytes, void *context)
{
	(void)mine, (void)all, (void)bytes, (void)context;
	return 17;
}

static void options_bad(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	BAD_CREATE(false, device, -2, EINVAL, "rank 2: device is -2");
	BAD_CREATE(true, size, 4, EINVAL, "ferry_opts.size is 4");
	BAD_CREATE(true, rank, 4, EINVAL, "rank 4 of 4");
	BAD_CREATE(true, allgather, NULL, EINVAL, "allgather is NULL");
	BAD_CREATE(true, allgather, broken_allgather, ECOMM, "all-gather failed with 17");
	BAD_CREATE(true, window_bytes, 1000, ENOBUFS, "set FERRY_WINDOW_BYTES to");
	BAD_CREATE(true, hidden, 1 << 24, EMSGSIZE, "rows of 33554432 bytes");
	BAD_CREATE(true, topk, 33, EINVAL, "topk is 33");
	BAD_CREATE(true, provider, "carrier-pigeon", ENODEV, " tcp");
	create_and_run(r, &opts);
}

Test(groups, a_bad_option_fails_create_and_a_retry_works)
{
	team_run((struct team){.no_group = true}, options_bad);
}

static void variables_decide(struct rank *r)
{
	struct ferry_stats stats = {.size = sizeof(stats)};
	struct ferry_opts opts = rank_opts(r);

	opts.provider = NULL;
	opts.ranks_per_node = opts.timeout_ms = 0;
	opts.device = r->stream || !stream_gpus() ? FERRY_DEVICE_AUTO : opts.device;
	if (r->team->arg) {
		REFUSED(r, ferry_group_create(&opts, &r->group), EINVAL, r->team->arg);
		return;
	}
	create_and_run(r, &opts);
	OK(r, ferry_group_stats(r->group, &stats));
	CHECK(r, !strcmp(stats.provider, "shm"), stats.provider);
	CHECK(r, stats.nodes == 2 && stats.node == r->id / 3, "nodes of three");
	CHECK(r, stats.window_bytes > 15 << 20 && stats.window_bytes <= 18 << 20, "the window");
	CHECK(r, (stats.device == FERRY_DEVICE_CPU) == !r->stream, "the default device");
}

Test(groups, variables_fill_the_options_that_are_zero)
{
	setenv("FERRY_PROVIDER", " SHM ", 1);
	setenv("FERRY_RANKS_PER_NODE", "3", 1);
	setenv("FERRY_WINDOW_BYTES", "18m", 1);
	team_run((struct team){.per_node = 3, .no_group = true}, variables_decide);
}

Test(groups, a_bad_variable_is_named)
{
	static const char *const values[] = {"soon", "0",  "-5",
					     "1.5",  "5K", "99999999999999999999"};

	for (size_t i = 0; i < LENGTH(values); i++) {
		setenv("FERRY_TIMEOUT_MS", values[i], 1);
		team_run((struct team){.no_group = true, .arg = "FERRY_TIMEOUT_MS="},
			 variables_decide);
	}
}

static void one_life(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	create_and_run(r, &opts);
}

Test(groups, destroy_leaves_no_thread_no_file_and_no_segment)
{
	const struct team team = {.no_group = true, .sms = 2, .window_bytes = 1 << 20};
	int files, threads;

	team_run(team, one_life); /* libfabric and CUDA keep what they open first */
	rank_sleep_ms(100);
	files = folder_entries("/proc/self/fd");
	threads = folder_entries("/proc/self/task");
	for (int i = 0; i < (getenv("TEST_LONG") ? 200 : 10); i++)
		team_run(team, one_life);
	rank_sleep_ms(100); /* a joined thread is listed a moment longer */
	cr_assert_leq(folder_entries("/proc/self/fd"), files);
	cr_assert_leq(folder_entries("/proc/self/task"), threads);
	cr_assert_eq(lines_count("/proc/self/maps", "memfd:ferry"), 0);
}

static void users_differ(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	CHECK(r, !seteuid(65533 + r->id), "cannot become another user");
	REFUSED(r, ferry_group_create(&opts, &r->group), EPERM, "give memory to a rank");
}

Test(groups, windows_are_not_shared_with_another_user)
{
	if (geteuid())
		cr_skip_test("needs root, to become another user");
	team_run((struct team){.ranks = 2, .timeout_ms = 1000, .processes = true, .no_group = true},
		 users_differ);
}

/* Whichever step of create finds no file free, the others then wait for that rank in vain. */
static void files_run_out(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	int first_free = dup(0), err = -EMFILE;
	struct rlimit files;

	close(first_free);
	getrlimit(RLIMIT_NOFILE, &files);
	for (int spare = 0; err; spare++) {
		files.rlim_cur = r->id == 3 ? (rlim_t)first_free + spare : files.rlim_max;
		CHECK(r, spare < 99 && !setrlimit(RLIMIT_NOFILE, &files), "create never worked");
		err = ferry_group_create(&opts, &r->group);
		CHECK(r, !err || strstr(ferry_last_error(), "rank 3"), ferry_last_error());
	}
}

Test(groups, a_rank_that_lacks_files_is_named_and_not_one_that_waited_for_it)
{
	if (team_on_gpu())
		cr_skip_test("CUDA needs files of its own");
	team_run(
		(struct team){
			.timeout_ms = 1000, .per_node = 4, .processes = true, .no_group = true},
		files_run_out);
}
