/* SPDX-License-Identifier: MIT */
/* What create makes of any provider's NICs, and its refusals. */
#include "test/providers/choice.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

TestSuite(providers, .timeout = 120, .init = settings_clear);

Test(providers, a_missing_provider_is_refused_with_a_list_of_those_found)
{
	fakes_start(NULL, "nics=0");
	team_refused((struct team){0}, ENODEV, " tcp");
	team_run((struct team){.per_node = 4}, round_trip_default);
}

Test(providers, tcp_is_never_chosen_in_silence)
{
	fakes_start(NULL, "down=1");
	log_capture();
	team_run((struct team){.provider = ""}, round_trip_default);
	cr_assert_eq(log_count("WARN using tcp between nodes, which is slow (cxi: "), 1);
}

Test(providers, a_variable_is_set_only_where_it_is_needed_and_the_user_has_not)
{
	setenv("FI_CXI_ENABLE_WRITEDATA", "yes", 1);
	setenv("FERRY_SIGNAL", "immediate", 1);
	setenv("FERRY_GDR", "off", 1);
	standin_start("cxi-2.5", "");
	team_run((struct team){0}, round_trip_default);
	cr_assert_str_eq(getenv("FI_CXI_ENABLE_WRITEDATA"), "yes");
	cr_assert_null(getenv("FI_CXI_DISABLE_HOST_REGISTER"));
	cr_assert_null(getenv("IPATH_NO_BACKTRACE"));
}

static void list_stays(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);
	char **list = environ, **copy;
	size_t n = 1;

	while (list[n - 1])
		n++;
	copy = memcpy(host_alloc(n * sizeof(*list)), list, n * sizeof(*list));
	OK(r, ferry_group_create(&opts, &r->group));
	CHECK(r, !memcmp(list, copy, n * sizeof(*list)), "it has been changed, or freed");
	free(copy);
}

Test(providers, a_variable_is_set_without_touching_the_list_that_a_getenv_may_be_reading)
{
	standin_start("cxi-2.5", "");
	team_run((struct team){.no_group = true}, list_stays);
	cr_assert_str_eq(getenv("FI_CXI_DISABLE_HOST_REGISTER"), "1");
}

static void stripes_are_even(struct rank *r)
{
	const struct fake_plan *plan = fakes_plan();
	uint64_t all = 0;
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){.tokens = 2048, .hidden = 512});
	round_trip_once(r, &t);
	for (uint32_t nic = 0; nic < FAKE_NICS; nic++)
		all += plan->nic_bytes[nic];
	for (uint32_t nic = 4 * r->id; nic < 4 * r->id + 4; nic++)
		CHECK(r, plan->nic_bytes[nic] > all / 5, "one of four NICs carried little");
}

Test(providers, chunks_are_striped_over_four_nics)
{
	fakes_start(NULL, "nics=16");
	team_run((struct team){0}, stripes_are_even);
}

static void registration_fails(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	fakes_plan()->pin_mb = r->id == 2 ? 0 : UINT32_MAX;
	REFUSED(r, ferry_group_create(&opts, &r->group), EIO, "rank 2: provider ");
	CHECK(r, strstr(ferry_last_error(), "Cannot allocate memory"), ferry_last_error());
	fakes_plan()->pin_mb = UINT32_MAX;
	OK(r, ferry_group_create(&opts, &r->group));
	round_trip_default(r);
}

Test(providers, a_failed_registration_fails_all_ranks_and_a_retry_works)
{
	fakes_start(NULL, "");
	team_run((struct team){.no_group = true}, registration_fails);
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
	standin_start("efa", "");
	team_run((struct team){.no_group = true, .sms = STANDIN_SMS}, created_elsewhere);
}
