/* SPDX-License-Identifier: MIT */
/* libfabric's efa provider, on each generation of the fake device. */
#include "test/providers/choice.h"
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(efa, .timeout = 120, .init = settings_clear);

enum {
	FIRST_DIRECT = 201,
	FIRST_DIRECT_WITH_RECEIVES = 204,
};

static void expect_best_fabric(const char *model, int first_direct)
{
	const char *best;

	fakes_start(model, "");
	best = libfabric_release() < first_direct ? "efa-rdm" : "efa-direct";
	choice_expect("", (struct choice){best, "immediate", {0}});
	choice_expect("efa", (struct choice){best, "immediate", {0}});
	choice_expect("efa-rdm", (struct choice){"efa-rdm", "immediate", {0}});
}

Test(efa, the_newest_device_gets_the_direct_fabric_unless_told_otherwise)
{
	expect_best_fabric("efa-unsolicited", FIRST_DIRECT);
}

Test(efa, so_does_one_whose_immediates_take_receives)
{
	expect_best_fabric("efa-write", FIRST_DIRECT_WITH_RECEIVES);
}

Test(efa, a_provider_that_was_asked_for_is_never_replaced)
{
	fakes_start("efa-read", "");
	choice_expect("efa", (struct choice){"efa-rdm", "immediate", {0}});
	team_refused((struct team){.provider = "efa-direct"}, ENODEV, "provider 'efa-direct'");
	team_refused((struct team){.provider = "cxi"}, ENODEV, "cxi: not found");
}

static void many_writes_come(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	for (int step = 0; step < 300; step++)
		round_trip_run(r, &t);
	CHECK(r, fakes_plan()->immediates > 600, "too few immediates to use up the receives");
	round_trip_close(r, &t);
}

Test(efa, a_receive_that_an_immediate_took_is_posted_again)
{
	setenv("FI_EFA_USE_UNSOLICITED_WRITE_RECV", "0", 1);
	fakes_start("efa-unsolicited", "");
	libfabric_needed(FIRST_DIRECT);
	team_run((struct team){.ranks = 2, .per_node = 1, .timeout_ms = 5000}, many_writes_come);
}

/* Writes so large that their targets read them. */
static void large_trip_open(struct rank *r, struct round_trip *t)
{
	round_trip_plan(r, t, DECODE, (struct shape){.tokens = 128, .hidden = 4096});
	round_trip_open(r, t);
}

static void reads_start(void)
{
	/* From libfabric 1.18 that is the default. */
	setenv("FI_EFA_USE_DEVICE_RDMA", "1", 1);
	fakes_start("efa-read", "");
}

static void writes_are_read(struct rank *r)
{
	struct round_trip t;

	large_trip_open(r, &t);
	for (int step = 0; step < 3; step++)
		round_trip_run(r, &t);
	CHECK(r, fakes_plan()->reads, "no write was read");
	round_trip_close(r, &t);
}

Test(efa, a_device_without_writes_reads_them_in)
{
	reads_start();
	team_run((struct team){.ranks = 2, .per_node = 1}, writes_are_read);
}

/* Rank 0's NIC holds its reads back until rank 1, whose rows they are for, is dead. */
static void sender_dies(struct rank *r)
{
	struct fake_plan *plan = fakes_plan();
	uint32_t *is_reading = (uint32_t *)r->team->arg, reads, call;
	struct round_trip t;

	large_trip_open(r, &t);
	round_trip_run(r, &t);
	rank_sleep_ms(100);
	reads = plan->reads;
	plan->stall = !r->id;
	rank_meet(r);
	if (r->id) {
		DISPATCH(r, &t, &call);
		rank_await(r, is_reading, 1);
		raise(SIGKILL);
	}
	while (plan->reads == reads)
		rank_sleep_ms(1);
	__atomic_store_n(is_reading, 1, __ATOMIC_RELEASE);
	rank_sleep_ms(300);
	plan->stall = 0;
	CHECK(r, rank_outcome(r, exchange_dispatch(&t.x, t.routing, NULL)),
	      "the dispatch ended well");
	CHECK(r, rank_stats(r).culprit == 1, ferry_last_error());
	rank_drop(r, 1);
	round_trip_close(r, &t);
}

Test(efa, a_sender_that_dies_while_it_is_read_aborts_nobody)
{
	if (team_on_gpu())
		cr_skip_test("it kills a process");
	reads_start();
	team_run((struct team){.ranks = 2,
			       .per_node = 1,
			       .timeout_ms = 2000,
			       .processes = true,
			       .mortal = true,
			       .arg = team_shared(sizeof(uint32_t))},
		 sender_dies);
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

Test(efa, a_rank_may_fork_and_no_variable_is_set_for_it)
{
	int before;

	setenv("FI_OFI_RXM_BUFFER_SIZE", "1024", 1);
	fakes_start("efa-write", "");
	before = fabric_variables();
	team_run((struct team){0}, child_is_forked);
	cr_assert_eq(fabric_variables(), before);
}

Test(efa, on_an_old_kernel_too_even_if_huge_pages_are_named_and_off)
{
	setenv("FI_EFA_USE_HUGE_PAGE", "0", 1);
	fakes_start("efa-write", "old_kernel=1");
	team_run((struct team){0}, child_is_forked);
	cr_assert_str_eq(getenv("FI_EFA_FORK_SAFE"), "1");
}

Test(efa, huge_pages_that_were_asked_for_get_no_variable_at_which_efa_aborts)
{
	setenv("FI_EFA_USE_HUGE_PAGE", "True", 1);
	fakes_start("efa-write", "old_kernel=1");
	team_run((struct team){.provider = ""}, round_trip_default);
	cr_assert(!getenv("FI_EFA_FORK_SAFE") && !getenv("RDMAV_FORK_SAFE"));
}

Test(efa, two_ranks_take_the_two_nics_that_are_up)
{
	const struct choice want = {"efa", "immediate", {"rdmap1s0", "rdmap2s0"}};

	fakes_start("efa-write", "nics=3 down=1");
	team_run((struct team){.ranks = 2, .per_node = 1, .arg = &want}, choice_check);
}

Test(efa, ranks_share_nics_where_there_are_too_few)
{
	fakes_start("efa-read", "nics=2");
	choice_expect("efa", (struct choice){"efa",
					     "immediate",
					     {"rdmap0s0", "rdmap0s0", "rdmap1s0", "rdmap1s0"}});
}

#define NIC(n) "rdmap" #n "s0"
#define NICS(a, b) NIC(a) "," NIC(b)

Test(efa, nics_are_named_by_lists_and_prefixes)
{
	static const struct {
		const char *filter, *nics[4];
	} cases[] = {
		{" RDMAP1 ", {NIC(1), NIC(1), NIC(10), NIC(11)}},
		{"=rdmap1s0", {NIC(1), NIC(1), NIC(1), NIC(1)}},
		{"= rdmap3s0 , rdmap7s0:1", {NIC(3), NIC(3), NIC(7), NIC(7)}},
		{"^rdmap1,rdmap0", {NICS(2, 3), NICS(4, 5), NICS(6, 7), NICS(8, 9)}},
		{"^=rdmap1s0", {NICS(0, 2), NICS(3, 4), NICS(6, 7), NICS(9, 10)}},
	};

	fakes_start("efa-write", "nics=12");
	for (size_t i = 0; i < LENGTH(cases); i++) {
		struct choice want = {"efa", "immediate", {0}};

		memcpy(want.nics, cases[i].nics, sizeof(want.nics));
		setenv("FERRY_NIC", cases[i].filter, 1);
		choice_expect("efa", want);
	}
	setenv("FERRY_NIC", "=rdmap1", 1);
	team_refused((struct team){0}, ENODEV, "FERRY_NIC leaves it out");
}
