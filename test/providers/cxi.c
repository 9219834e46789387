/* SPDX-License-Identifier: MIT */
/* libfabric's cxi provider on the fake libcxi. cxi.sh runs these, and elsewhere they skip. */
#include "test/providers/choice.h"
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
	FIRST_WRITEDATA = 205
};

static void cxi_start(const char *fields)
{
	settings_clear();
	unsetenv("FI_CXI_ENABLE_WRITEDATA");
	unsetenv("FI_CXI_DISABLE_HOST_REGISTER");
	log_capture();
	fakes_start("cxi", fields);
}

TestSuite(cxi, .timeout = 120);

static void libfabric_start(void)
{
	void (*start)(void *, void *) = dlsym(dlopen("libfabric.so.1", RTLD_NOW), "fi_getparams");
	void *params;
	int count;

	start(&params, &count);
}

static void packets_are_cheap(struct rank *r)
{
	choice_check(r);
	CHECK(r, fakes_plan()->writes && fakes_plan()->restricted == fakes_plan()->writes,
	      "not all writes were restricted");
}

static void expect_cheap_messages(void)
{
	team_run((struct team){.provider = "", .arg = &(struct choice){"cxi", "message", {0}}},
		 packets_are_cheap);
}

Test(cxi, is_chosen_unasked_and_gets_only_the_variable_that_gpudirect_needs)
{
	int before;

	cxi_start("");
	setenv("FI_OFI_RXM_BUFFER_SIZE", "1024", 1);
	before = fabric_variables();
	choice_expect("cxi", (struct choice){"cxi", "message", {0}});
	cr_assert_str_eq(getenv("FI_CXI_DISABLE_HOST_REGISTER"), "1");
	cr_assert_eq(fabric_variables(), before + 1);
	expect_cheap_messages();
}

Test(cxi, immediates_that_are_demanded_are_turned_on_or_refused)
{
	cxi_start("");
	setenv("FERRY_SIGNAL", "immediate", 1);
	if (libfabric_release() < FIRST_WRITEDATA)
		team_refused((struct team){0}, ENOSYS, "cxi needs libfabric 2.5");
	else
		choice_expect("cxi", (struct choice){"cxi", "immediate", {0}});
}

Test(cxi, exported_immediates_are_taken_and_cost_messages_nothing)
{
	cxi_start("");
	libfabric_needed(FIRST_WRITEDATA);
	setenv("FI_CXI_ENABLE_WRITEDATA", "1", 1);
	libfabric_start();
	choice_expect("", (struct choice){"cxi", "immediate", {0}});
	setenv("FERRY_SIGNAL", " Message", 1);
	expect_cheap_messages();
}

Test(cxi, if_libfabric_started_first_no_variable_is_set)
{
	cxi_start("");
	libfabric_start();
	choice_expect("cxi", (struct choice){"cxi", "message", {0}});
	cr_assert_null(getenv("FI_CXI_DISABLE_HOST_REGISTER"));
	setenv("FERRY_SIGNAL", "immediate", 1);
	team_refused((struct team){0}, ENOSYS, "FI_CXI_ENABLE_WRITEDATA=1 before it starts");
}

Test(cxi, too_small_a_universe_means_messages)
{
	cxi_start("");
	libfabric_needed(FIRST_WRITEDATA);
	setenv("FI_CXI_ENABLE_WRITEDATA", "1", 1);
	setenv("FI_UNIVERSE_SIZE", "1", 1);
	choice_expect("cxi", (struct choice){"cxi", "message", {0}});
	setenv("FERRY_SIGNAL", "immediate", 1);
	team_refused((struct team){0}, ENOSYS, "raise FI_UNIVERSE_SIZE");
}

Test(cxi, a_job_without_a_vni_is_told_so_unless_it_is_one_node)
{
	cxi_start("no_service=1");
	team_refused((struct team){0}, EIO, "no VNI");
	team_run((struct team){.per_node = 4}, round_trip_default);
}

Test(cxi, a_container_without_the_hosts_network_is_told_so)
{
	cxi_start("no_netdev=1");
	team_refused((struct team){0}, ENODEV, "a container needs the host's network");
	team_run((struct team){.provider = ""}, round_trip_default);
	cr_assert_eq(log_count("a container needs the host's network"), 1);
}

static void registrations_are_counted(struct rank *r)
{
	const bool is_cached = r->team->arg;
	const uint32_t before = fakes_plan()->registrations;

	for (int step = 0; step < 5; step++)
		round_trip_default(r);
	CHECK(r, (fakes_plan()->registrations == before) == is_cached, "the registrations");
}

Test(cxi, traffic_registers_nothing)
{
	cxi_start("");
	team_run((struct team){.arg = "cached"}, registrations_are_counted);
	cr_assert_eq(log_count("MR cache"), 0);
}

Test(cxi, without_its_cache_it_does_and_that_gets_a_warning)
{
	cxi_start("");
	setenv("FI_MR_CACHE_MONITOR", "disabled", 1);
	team_run((struct team){0}, registrations_are_counted);
	cr_assert_eq(log_count("WARN without its MR cache"), 1);
}

/* Rank 0 waits for rank 1, and so keeps asking for its heartbeat. */
static void one_leaves_early(struct rank *r)
{
	if (r->id) {
		rank_sleep_ms(500);
		fakes_plan()->closing_ms = 300;
		ferry_group_destroy(r->group);
		r->group = NULL;
		CHECK(r, !fakes_plan()->refused, "a message came while the endpoint closed");
		return;
	}
	OK(r, rank_outcome(r, ferry_barrier(r->group, r->stream)));
	CHECK(r, rank_stats(r).lapses == 1, "rank 1 was not masked");
}

Test(cxi, no_message_goes_to_a_closing_endpoint_since_its_sender_could_abort)
{
	cxi_start("");
	team_run((struct team){.ranks = 2, .per_node = 1, .masks = true, .timeout_ms = 2000},
		 one_leaves_early);
}

static void nothing_more(struct rank *r)
{
	CHECK(r, rank_stats(r).window_bytes > UINT64_C(3) << 29, "the window is too small");
}

/* The pages are never touched, so they cost nothing. */
Test(cxi, a_huge_window_on_an_old_release_gets_one_warning)
{
	if (team_on_gpu())
		cr_skip_test("the windows would not fit");
	cxi_start("");
	team_run((struct team){.ranks = 26, .per_node = 1, .window_bytes = UINT64_C(2) << 30},
		 nothing_more);
	cr_assert_eq(log_count("over 1.5 GiB"), libfabric_release() < 203);
}
