/* SPDX-License-Identifier: MIT */
/* What create makes of a provider: NICs, signals, GPU memory, and its refusals. */
#include "test/support/personality.h"
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(providers, .timeout = 120, .init = settings_clear);

struct choice {
	const char *provider, *signal, *nics[4];
};

static void chosen(struct rank *r)
{
	const struct choice *want = r->team->arg;
	struct ferry_stats stats = rank_stats(r);

	CHECK(r, !strcmp(stats.provider, want->provider), stats.provider);
	CHECK(r, !strcmp(stats.signal, want->signal), stats.signal);
	CHECK(r, !want->nics[0] || !strcmp(stats.nics, want->nics[r->id]), stats.nics);
	round_trip_default(r);
	/* cxi's probe is one. */
	CHECK(r, (personality_plan()->immediates > 1) == (*want->signal == 'i'),
	      "the immediates sent");
}

static void expect_choice(const char *provider, struct choice want)
{
	team_run((struct team){.provider = provider, .arg = &want}, chosen);
}

Test(providers, cxi_with_immediates_is_chosen_unasked)
{
	personality_start("cxi-2.5", "");
	expect_choice("", (struct choice){"cxi", "immediate", {0}});
	setenv("FERRY_SIGNAL", " Message", 1);
	expect_choice("", (struct choice){"cxi", "message", {0}});
}

Test(providers, cxi_without_immediates_signals_by_message)
{
	personality_start("cxi-1.22", "");
	expect_choice("cxi", (struct choice){"cxi", "message", {0}});
	setenv("FERRY_SIGNAL", "immediate", 1);
	team_refused((struct team){0}, ENOSYS, "cxi needs libfabric 2.5");
}

static void libfabric_start(void)
{
	void (*start)(void *, void *) = NULL;
	void *params;
	int count;

	*(void **)&start = dlsym(dlopen("libfabric.so.1", RTLD_NOW), "fi_getparams");
	start(&params, &count);
}

/* Rank 0 reads nothing for a while, and its three peers have 128 writes of 2 KiB each for it. */
static void notes_pile_up(struct rank *r)
{
	struct round_trip t;
	uint32_t call;

	round_trip_plan(r, &t, DECODE, (struct shape){.tokens = 4096, .hidden = 8});
	t.job.stride = 0;
	round_trip_choose(&t, 0, 1);
	round_trip_open(r, &t);
	personality_plan()->deaf = !r->id;
	rank_meet(r);
	DISPATCH(r, &t, &call);
	rank_sleep_ms(500);
	CHECK(r, rank_stats(r).wire_bytes < UINT64_C(128) * 2048,
	      "more signals than it has receives for");
	rank_meet(r);
	personality_plan()->deaf = 0;
	OK(r, ferry_complete(r->group, call, r->stream));
	DISPATCHED(r, &t);
	round_trip_close(r, &t);
}

Test(providers, if_libfabric_started_first_cxi_gets_only_what_is_safe_without_its_variables)
{
	personality_start("cxi-2.5", "");
	libfabric_start();
	log_capture();
	setenv("FERRY_DEBUG", "info", 1);
	expect_choice("cxi", (struct choice){"cxi", "message", {0}});
	cr_assert_null(getenv("FI_CXI_DISABLE_HOST_REGISTER"));
	cr_assert(log_count("libfabric has started without FI_CXI_RX_MATCH_MODE=hybrid"));
	cr_assert_eq(log_count("WARN no GPUDirect"), team_on_gpu());
	team_run((struct team){.per_node = 1}, notes_pile_up);
}

static void is_direct(struct rank *r)
{
	CHECK(r, rank_stats(r).gpudirect == !!r->stream, "GPUDirect");
	chosen(r);
}

Test(providers, variables_that_were_exported_count_whoever_started_libfabric)
{
	setenv("FI_CXI_ENABLE_WRITEDATA", "1", 1);
	setenv("FI_CXI_DISABLE_HOST_REGISTER", "1", 1);
	personality_start("cxi-2.5", "");
	libfabric_start();
	team_run((struct team){.arg = &(struct choice){"cxi", "immediate", {0}}}, is_direct);
}

Test(providers, too_small_a_universe_means_messages)
{
	setenv("FI_UNIVERSE_SIZE", "1", 1);
	personality_start("cxi-2.5", "");
	expect_choice("cxi", (struct choice){"cxi", "message", {0}});
	setenv("FERRY_SIGNAL", "immediate", 1);
	team_refused((struct team){0}, ENOSYS, "raise FI_UNIVERSE_SIZE");
}

Test(providers, efa_takes_its_direct_fabric_unless_told_otherwise)
{
	personality_start("efa-direct", "");
	expect_choice("", (struct choice){"efa-direct", "immediate", {0}});
	expect_choice("efa", (struct choice){"efa-direct", "immediate", {0}});
	expect_choice("efa-rdm", (struct choice){"efa-rdm", "immediate", {0}});
}

Test(providers, a_provider_that_was_asked_for_is_never_replaced)
{
	personality_start("efa", "");
	expect_choice("efa", (struct choice){"efa-rdm", "immediate", {0}});
	team_refused((struct team){.provider = "efa-direct"}, ENODEV, "provider 'efa-direct'");
	team_refused((struct team){.provider = "cxi"}, ENODEV, "cxi: not found); it has: efa");
}

Test(providers, a_missing_provider_is_refused_with_a_list_of_those_found)
{
	personality_start("cxi-2.5", "nics=0");
	team_refused((struct team){.provider = "cxi"}, ENODEV, " tcp");
}

Test(providers, tcp_is_never_chosen_in_silence)
{
	personality_start("cxi-2.5", "down=1");
	log_capture();
	team_run((struct team){.provider = ""}, round_trip_default);
	cr_assert_eq(
		log_count("WARN using tcp between nodes, which is slow (cxi: cxi0 (its link is"),
		1);
}

Test(providers, variables_are_set_only_where_the_user_has_not)
{
	setenv("FI_CXI_RX_MATCH_MODE", "software", 1);
	unsetenv("FI_MR_CACHE_MAX_SIZE");
	unsetenv("FI_EFA_FORK_SAFE");
	personality_start("cxi-2.5", "");
	team_run((struct team){0}, round_trip_default);
	cr_assert_str_eq(getenv("FI_CXI_RX_MATCH_MODE"), "software");
	cr_assert_str_eq(getenv("FI_MR_CACHE_MAX_SIZE"), "-1");
	cr_assert_null(getenv("FI_EFA_FORK_SAFE"));
}

Test(providers, two_ranks_take_the_two_nics_that_are_up)
{
	const struct choice want = {"cxi", "immediate", {"cxi1", "cxi2"}};

	personality_start("cxi-2.5", "nics=3 down=1");
	team_run((struct team){.ranks = 2, .per_node = 1, .arg = &want}, chosen);
}

Test(providers, ranks_share_nics_where_there_are_too_few)
{
	personality_start("cxi-1.22", "nics=2");
	expect_choice("cxi", (struct choice){"cxi", "message", {"cxi0", "cxi0", "cxi1", "cxi1"}});
}

Test(providers, nics_are_named_by_lists_and_prefixes)
{
	static const struct {
		const char *filter, *nics[4];
	} cases[] = {
		{" CXI1 ", {"cxi1", "cxi1", "cxi10", "cxi11"}},
		{"=cxi1", {"cxi1", "cxi1", "cxi1", "cxi1"}},
		{"= cxi3 , cxi7:1", {"cxi3", "cxi3", "cxi7", "cxi7"}},
		{"^cxi1,cxi0", {"cxi2,cxi3", "cxi4,cxi5", "cxi6,cxi7", "cxi8,cxi9"}},
		{"^=cxi1", {"cxi0,cxi2", "cxi3,cxi4", "cxi6,cxi7", "cxi9,cxi10"}},
	};

	personality_start("cxi-1.22", "nics=12");
	for (size_t i = 0; i < LENGTH(cases); i++) {
		struct choice want = {"cxi", "message", {0}};

		memcpy(want.nics, cases[i].nics, sizeof(want.nics));
		setenv("FERRY_NIC", cases[i].filter, 1);
		expect_choice("cxi", want);
	}
	setenv("FERRY_NIC", "mlx5", 1);
	team_refused((struct team){0}, ENODEV, "FERRY_NIC leaves it out");
}

static void stripes_are_even(struct rank *r)
{
	const struct standin_plan *plan = personality_plan();
	uint64_t all = 0;
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){.tokens = 2048, .hidden = 512});
	round_trip_once(r, &t);
	for (uint32_t nic = 0; nic < STANDIN_NICS; nic++)
		all += plan->nic_bytes[nic];
	for (uint32_t nic = 4 * r->id; nic < 4 * r->id + 4; nic++)
		CHECK(r, plan->nic_bytes[nic] > all / 5, "one of four NICs carried little");
}

Test(providers, chunks_are_striped_over_four_nics)
{
	personality_start("efa-direct", "nics=16");
	team_run((struct team){0}, stripes_are_even);
}

static void registration_fails(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	personality_plan()->no_register = r->id == 2 ? REFUSE_ALL : REFUSE_NOTHING;
	REFUSED(r, ferry_group_create(&opts, &r->group), EIO,
		"rank 2: provider cxi cannot register");
	CHECK(r, strstr(ferry_last_error(), "Cannot allocate memory; is ulimit -l"),
	      ferry_last_error());
	personality_plan()->no_register = REFUSE_NOTHING;
	OK(r, ferry_group_create(&opts, &r->group));
	round_trip_default(r);
}

Test(providers, a_failed_registration_fails_all_ranks_and_a_retry_works)
{
	personality_start("cxi-2.5", "");
	team_run((struct team){.no_group = true}, registration_fails);
}

Test(providers, a_job_without_a_vni_is_told_so_unless_it_is_one_node)
{
	personality_start("cxi-2.5", "no_domain=38");
	team_refused((struct team){0}, EIO, "no VNI");
	team_run((struct team){.per_node = 4}, round_trip_default);
	personality_start("cxi-2.5", "nics=0");
	team_run((struct team){.per_node = 4}, round_trip_default);
}

static void nothing_more(struct rank *r)
{
	CHECK(r, rank_stats(r).window_bytes > UINT64_C(3) << 29, "the window is too small");
}

/* The pages are never touched, so they cost nothing. */
Test(providers, a_huge_window_on_an_old_cxi_gets_one_warning)
{
	if (team_on_gpu())
		cr_skip_test("the windows would not fit");
	personality_start("cxi-1.22", "shm=1");
	log_capture();
	team_run((struct team){.ranks = 26, .per_node = 1, .window_bytes = UINT64_C(2) << 30},
		 nothing_more);
	cr_assert_eq(log_count("over 1.5 GiB"), personality_libfabric() < 203);
}

static void child_is_forked(struct rank *r)
{
	int status = -1;
	pid_t child;

	round_trip_default(r);
	child = fork();
	if (!child)
		_exit(r->ranks != 4);
	CHECK(r, waitpid(child, &status, 0) == child && !status, "the child");
	round_trip_default(r);
}

Test(providers, a_rank_may_fork)
{
	unsetenv("FI_EFA_FORK_SAFE");
	personality_start("efa", "");
	team_run((struct team){0}, child_is_forked);
}

static void *create_run(void *arg)
{
	struct rank *r = arg;
	struct ferry_opts opts = rank_opts(r);

	OK(r, ferry_group_create(&opts, &r->group));
	return NULL;
}

static void created_elsewhere(struct rank *r)
{
	pthread_t thread;

	CHECK(r, !pthread_create(&thread, NULL, create_run, r) && !pthread_join(thread, NULL),
	      "no thread");
	CHECK(r, r->group && rank_stats(r).gpudirect == !!r->stream, "GPUDirect");
	round_trip_default(r);
}

Test(providers, create_may_run_on_a_thread_that_knows_no_cuda)
{
	personality_start("efa-direct", "");
	team_run((struct team){.no_group = true}, created_elsewhere);
}
