/* SPDX-License-Identifier: MIT */
/* Puts and waits that are refused, and ranks that fail their peers' waits. */
#include "test/device/script.h"
#include "test/support/inject.h"
#include <errno.h>
#include <stdio.h>

TestSuite(put_faults, .timeout = 240);

enum {
	BYTES = 1000
};

static void creates_refused(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	BAD_CREATE(false, signals, 2, EINVAL, "signals is 2 on rank 2, but 1 on rank 0");
	BAD_CREATE(true, signals, FERRY_MAX_SIGNALS + 1, EINVAL, "the limit is 256");
	BAD_CREATE(true, masks, 1, EINVAL, "a group with masks cannot put");
	opts.signals = 0;
	OK(r, ferry_group_create(&opts, &r->group));
	REFUSED(r, ferry_put(r->group, 0, NULL, 0, NULL, 0, 0, FERRY_NO_SIGNAL, r->stream), EINVAL,
		"the group has no signals");
	REFUSED(r, ferry_device_fill(r->group, &(struct ferry_device){0}, 0), EINVAL,
		"compile it again");
}

Test(put_faults, a_group_needs_equal_signals_and_no_masks)
{
	team_run((struct team){.signals = 1, .no_group = true}, creates_refused);
}

static void host_calls_refused(struct rank *r)
{
	struct ferry_group *g = r->group;
	char *a = array_of_zeros(r, BYTES), plain[8];
	void *other;

	REFUSED(r, ferry_put(g, 4, a, 0, a, 0, 1, 0, r->stream), EINVAL,
		"rank is 4, but the group has 4");
	REFUSED(r, ferry_put(g, 3, a, 0, a, 0, 1, 2, r->stream), EINVAL,
		"signal is 2, but the group has 2");
	REFUSED(r, ferry_wait(g, 3, FERRY_NO_SIGNAL, 1, r->stream), EINVAL, "signal is 4294967295");
	REFUSED(r, ferry_put(g, 3, a, BYTES, a, 0, 1, 0, r->stream), ERANGE,
		"target of 1 bytes at offset 1000");
	REFUSED(r, ferry_put(g, 3, a, 0, a, UINT64_MAX, 2, 0, r->stream), ERANGE,
		"source of 2 bytes");
	REFUSED(r, ferry_put(g, 3, a, 0, plain, 0, 1, 0, r->stream), ERANGE,
		"not within one registered array");

	/* Whole nodes differ, which only the round between them can show. */
	REFUSED(r, ferry_array_alloc(g, 10 + r->id / 2, &other), EINVAL, "ranks differ");
	REFUSED(r, ferry_array_alloc(g, r->id != 3, &other), EINVAL,
		r->id < 2 ? "on the node of rank" : "bytes is 0");
	other = array_of_zeros(r, BYTES);
	REFUSED(r, ferry_array_free(g, r->id < 2 ? a : other), EINVAL, "free different arrays");
	OK(r, ferry_put(g, r->id ^ 3, other, 0, a, 0, BYTES, 1, r->stream));
	OK(r, rank_outcome(r, ferry_wait(g, r->id ^ 3, 1, 1, r->stream)));
	OK(r, ferry_array_free(g, other));
	REFUSED(r, ferry_put(g, 3, other, 0, a, 0, 1, 0, r->stream), ERANGE, "target");
}

Test(put_faults, the_hosts_are_refused_and_the_group_goes_on)
{
	team_run((struct team){.signals = 2}, host_calls_refused);
}

static void nic_refuses(struct rank *r)
{
	void *array;

	fakes_plan()->pin_mb = r->id == 3 ? 8 : 1 << 20;
	REFUSED(r, ferry_array_alloc(r->group, 16 << 20, &array), EIO,
		r->id < 2 ? "on the node of rank" : "ulimit -l");
	array = array_of_zeros(r, BYTES);
	OK(r, ferry_put(r->group, r->id ^ 3, array, 500, array, 0, 500, 0, r->stream));
	OK(r, rank_outcome(r, ferry_wait(r->group, r->id ^ 3, 0, 1, r->stream)));
}

Test(put_faults, an_array_that_one_nic_refuses_is_refused_on_all)
{
	fakes_start(NULL, "");
	team_run((struct team){.signals = 1}, nic_refuses);
}

struct mistake {
	struct step step;
	int code;
	const char *words;
};

/* Rank 1 makes it, with `to` at the start of one array. The next begins a page on. */
static void mistake_run(struct rank *r)
{
	const struct mistake *m = r->team->arg;
	char *a = array_of_zeros(r, BYTES), *next = array_of_zeros(r, BYTES);
	struct step step = m->step;
	struct round_trip t;
	struct script s;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	script_open(r, &s, FERRY_WARP, 1, 2);
	step.to = a;
	step.from = next;
	if (r->id == 1) {
		STEP(&s, 0, DO_FILL, .to = next, .bytes = BYTES, .value = 1);
		script_add(&s, 0, step);
	} else {
		STEP(&s, 0, DO_NOTHING);
		STEP(&s, 0, DO_WAIT, .rank = 1, .value = 1);
	}
	script_load(&s);
	script_start(&s);
	CHECK(r, script_end(&s).failed_step == 2, "the call did not fail");
	REFUSED(r, ferry_group_error(r->group), m->code, m->words);
	CHECK(r, rank_stats(r).culprit == 1, ferry_last_error());
	CHECK(r, rank_outcome(r, exchange_dispatch(&t.x, t.routing, NULL)) == -m->code,
	      "a later call");
	round_trip_check_no_rows(r, &t);

	for (uint32_t rank = 0; rank < r->ranks; rank++) {
		STEP(&s, 0, DO_PUT, .rank = rank);
		script_load(&s);
		script_start(&s);
		CHECK(r, script_end(&s).failed_step == 1, "a signal followed the failure");
	}
	rank_meet(r);
	STEP(&s, 0, DO_WAIT, .rank = r->id ^ 1, .value = 1);
	script_load(&s);
	script_start(&s);
	CHECK(r, script_end(&s).failed_step == 1, "it has risen");

	STEP(&s, 0, DO_CHECK, .to = a, .bytes = BYTES + 64);
	STEP(&s, 0, DO_CHECK, .to = next, .bytes = BYTES, .value = r->id == 1);
	script_load(&s);
	script_start(&s);
	CHECK(r, !script_end(&s).wrong_step, "something was written");
	script_close(&s);
	round_trip_close(r, &t);
}

Test(put_faults, a_kernels_fail_the_group_and_write_nothing)
{
	static const struct mistake mistakes[] = {
		{{DO_PUT, .rank = 2, .to_offset = BYTES - 7, .bytes = 8},
		 ERANGE,
		 "target of 8 bytes at offset 993"},
		{{DO_PUT, .rank = 0, .to_offset = 2 << 20, .bytes = 8},
		 ERANGE,
		 "target of 8 bytes at offset 2097152"},
		{{DO_PUT, .rank = 3, .from_offset = -8, .bytes = 16}, ERANGE, "source of 16 bytes"},
		{{DO_PUT, .rank = 4, .bytes = 8}, EINVAL, "rank is 4, but the group has 4"},
		{{DO_WAIT, .signal = 1}, EINVAL, "signal is 1, but the group has 1"},
	};

	for (size_t i = 0; i < LENGTH(mistakes); i++)
		team_run((struct team){.signals = 1, .arg = &mistakes[i]}, mistake_run);
}

/* Ranks pass puts round a ring until one fails, and only the victim's neighbours await it. */
static void fault_run(struct rank *r)
{
	struct injection *i = (struct injection *)r->team->arg;
	const uint32_t next = (r->id + 1) % r->ranks, peer = (r->id + r->ranks - 1) % r->ranks;
	char *in = array_of_zeros(r, 2 * (size_t)BYTES), *out = array_of_zeros(r, BYTES);
	struct outcome outcome = {0, 0};
	struct script s;

	snprintf(r->note, sizeof(r->note), ", rank %u %s, TEST_SEED=%llu", i->victim,
		 failure_names[i->failure], (unsigned long long)i->seed);
	script_open(r, &s, FERRY_BLOCK, 1, 7);
	for (uint64_t turn = 1; !outcome.failed_step && !ferry_group_error(r->group); turn++) {
		if (turn == 3 && r->id == i->victim)
			inject_start(r, i);
		STEP(&s, 0, DO_FILL, .to = out, .bytes = BYTES, .value = turn);
		STEP(&s, 0, DO_PUT, .rank = next, .to = in, .from = out, .bytes = BYTES);
		STEP(&s, 0, DO_WAIT_NEXT, .rank = peer, .value = 1);
		STEP(&s, 0, DO_CHECK, .to = in, .bytes = BYTES, .value = turn);
		STEP(&s, 0, DO_PUT, .rank = peer, .signal = 1);
		STEP(&s, 0, DO_FLUSH);
		STEP(&s, 0, DO_WAIT_NEXT, .rank = next, .signal = 1, .value = 1);
		script_load(&s);
		script_start(&s);
		outcome = script_end(&s);
		CHECK(r, !outcome.wrong_step, "a wait ended well on wrong bytes");
	}
	inject_check_blame(r, i, ferry_group_error(r->group));
	inject_end(r, i);
	if (i->failure == FAILURE_KILL)
		rank_drop(r, i->victim);
	script_close(&s);
}

Test(put_faults, every_rank_names_the_one_that_failed)
{
	const uint32_t nodes[] = {0, 0, 1, 1, 2};
	const uint64_t first = team_number("TEST_SEED", 0);
	const enum failure kinds = team_on_gpu() ? FAILURE_STOP : FAILURES;
	struct injection *i = team_shared(sizeof(*i));

	fakes_start(NULL, "");
	for (uint64_t seed = first; seed < first + team_number("TEST_SEEDS", kinds); seed++) {
		uint64_t state = seed;

		*i = (struct injection){seed, seed % kinds, random_below(&state, LENGTH(nodes)),
					.delay_us = random_below(&state, 3000)};
		team_run((struct team){.ranks = LENGTH(nodes),
				       .nodes = nodes,
				       .timeout_ms = 1000,
				       .signals = 2,
				       .processes = !team_on_gpu(),
				       .mortal = i->failure == FAILURE_KILL,
				       .arg = i},
			 fault_run);
	}
}

/* Rank 0 fills its ring for a rank that takes nothing, and rank 2 awaits what is behind that. */
static void ring_stuck(struct rank *r)
{
	char *array = array_of_zeros(r, BYTES);
	struct script s;

	script_open(r, &s, FERRY_THREAD, 1, 2);
	if (r->id == 1)
		fakes_plan()->deaf = 1;
	rank_meet(r);
	if (r->id == 0) {
		STEP(&s, 0, DO_PUT, .rank = 1, .again = 4 * FERRY_PUTS_UNDER_WAY, .to = array,
		     .from = array, .bytes = 1);
		STEP(&s, 0, DO_PUT, .rank = 2);
	} else if (r->id == 2) {
		STEP(&s, 0, DO_WAIT, .value = 1);
	}
	script_load(&s);
	script_start(&s);
	CHECK(r, script_end(&s).failed_step == (r->id != 1), "the ring took all");
	if (r->id != 1)
		CHECK(r, rank_stats(r).culprit == 1, ferry_last_error());
	rank_meet(r);
	fakes_plan()->deaf = 0;
	script_close(&s);
}

Test(put_faults, a_ring_that_stays_full_names_the_rank_that_takes_nothing)
{
	fakes_start(NULL, "");
	team_run((struct team){.ranks = 3, .per_node = 1, .timeout_ms = 1000, .signals = 1},
		 ring_stuck);
}

static void one_stays_away(struct rank *r)
{
	void *array;

	if (r->id)
		REFUSED(r, ferry_array_alloc(r->group, BYTES, &array), ETIMEDOUT,
			"is running, but late: it did not allocate or free its array");
	CHECK(r, !r->id || rank_stats(r).culprit == 0, ferry_last_error());
}

Test(put_faults, a_rank_that_does_not_allocate_is_named)
{
	team_run((struct team){.ranks = 3, .per_node = 1, .timeout_ms = 1000, .signals = 1},
		 one_stays_away);
}
