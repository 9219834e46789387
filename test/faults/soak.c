/* SPDX-License-Identifier: MIT */
/* Seeded walks: whole, long, or with a fault at a random point. scripts/soak sets their number. */
#include "test/support/inject.h"
#include "test/support/walk.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

TestSuite(soak, .timeout = 86400);

enum {
	MOVES = 24,
	DEADLINE_MS = 1000, /* twice that with masks, where a rank that starves for it is masked */
	HANG_S = 120,
	GROWTH_BYTES = 2 << 20,
};

static void walk_whole(struct rank *r)
{
	struct walk w;

	walk_open(r, &w, *(const uint64_t *)r->team->arg, false);
	for (int move = 0; move < MOVES; move++)
		OK(r, walk_move(r, &w));
	OK(r, walk_finish(r, &w));
	walk_close(r, &w);
}

Test(soak, calls_are_exact)
{
	each_seed (seed, 0, 10) {
		uint64_t state = ~seed;
		uint32_t nodes[MOST_RANKS];
		struct team team = team_draw(&state, 1, seed / 2 % 4 == 1, nodes);

		team.provider = seed % 2 && !getenv("TEST_PROVIDER") ? "shm" : NULL;
		team.arg = &seed;
		team_run(team, walk_whole);
	}
}

Test(soak, small_calls_on_one_node_are_exact)
{
	each_seed (seed, 0, 8) {
		const uint32_t ranks = 2 + seed % 7;

		team_run((struct team){.ranks = ranks,
				       .per_node = ranks,
				       .sms = 1 + seed % 4,
				       .arg = &seed},
			 walk_whole);
	}
}

static void walk_long(struct rank *r)
{
	uint64_t steps = team_number("TEST_STEPS", 1000);
	size_t used[2];
	struct walk w;

	walk_open(r, &w, team_number("TEST_SEED", 0), true);
	for (int i = 0; i < 2; i++) {
		while (w.trips < (i ? steps : steps / 4))
			OK(r, walk_move(r, &w));
		used[i] = rank_memory_used(r);
	}
	OK(r, walk_finish(r, &w));
	CHECK(r, fakes_plan()->overtaken, "the NIC kept order");
#ifndef __SANITIZE_ADDRESS__ /* which holds on to what is freed */
	CHECK(r, used[1] < used[0] + GROWTH_BYTES, "memory grew");
#endif
	if (!r->id)
		printf("%llu steps: %lld KiB more allocated at the end than after a quarter\n",
		       (unsigned long long)w.trips,
		       ((long long)used[1] - (long long)used[0]) / 1024);
	walk_close(r, &w);
}

Test(soak, a_long_run_under_reordering_is_exact_in_flat_memory)
{
	fakes_start(NULL, "delay_us=30");
	team_run((struct team){.ranks = team_number("TEST_RANKS", 3), .window_bytes = 512 << 10},
		 walk_long);
}

static void walk_injured(struct rank *r, struct walk *w, struct injection *i)
{
	uint64_t state = i->seed;

	walk_open(r, w, i->seed, false);
	snprintf(r->note + strlen(r->note), sizeof(r->note) - strlen(r->note), " (%s on rank %u)",
		 failure_names[i->failure], i->victim);
	/* A hang ends the process, and so fails the test. */
	alarm(HANG_S);
	for (uint32_t moves = random_below(&state, MOVES); r->id == i->victim && moves; moves--)
		OK(r, walk_move(r, w));
	if (r->id == i->victim)
		inject_start(r, i);
}

static void walk_fails(struct rank *r)
{
	struct injection *i = (struct injection *)r->team->arg;
	struct walk w;
	int err = 0;

	walk_injured(r, &w, i);
	while (!err)
		err = walk_move(r, &w);
	inject_check_blame(r, i, err);
	inject_end(r, i);
	if (i->failure == FAILURE_KILL)
		rank_drop(r, i->victim);
	walk_close(r, &w);
	ferry_group_destroy(r->group);
	if (i->failure != FAILURE_KILL) {
		rank_meet(r);
		rank_drop(r, i->victim);
	}
	inject_regroup(r, i);
}

static void walk_survive(struct rank *r, struct walk *w, struct injection *i)
{
	int err = 0;

	while (!err && w->moves < UINT64_C(2) * MOVES) {
		if (w->moves == MOVES)
			rank_await(r, &i->struck, 1);
		err = walk_move(r, w);
	}
	if (!err)
		err = walk_finish(r, w);
	if (!err)
		err = rank_outcome(r, ferry_barrier(r->group, r->stream));
	CHECK(r, !err || err == -ENOTCONN, ferry_last_error());
	walk_give_up(r, w);
}

/* Returns whether this rank has masked any, or is excluded. */
static bool survival_check(struct rank *r, struct walk *w, struct injection *i)
{
	const bool is_victim = r->id == i->victim;
	uint32_t masked;
	bool excluded;

	walk_survive(r, w, i);
	masked = survivors_masked(r, &w->legs->survivors);
	excluded = ferry_group_error(r->group) == -ENOTCONN;
	/* On a starved machine, checking a result can make a rank late indeed. */
	CHECK(r, is_victim || excluded || !(masked & ~(1U << i->victim)),
	      log_find("is running, but late"));
	/* A failed write parts only its two ends, and of two ranks that excludes the target. */
	CHECK(r, is_victim || !excluded || (r->ranks == 2 && failure_is_a_nics(i->failure)),
	      "a healthy rank was excluded");
	CHECK(r, !is_victim || excluded || failure_is_a_nics(i->failure),
	      "the victim went on alone");
	return masked || excluded;
}

static void readmission_check(struct rank *r, struct walk *w, const struct injection *i)
{
	const uint32_t dead = i->failure == FAILURE_KILL ? 1U << i->victim : 0;

	while (w->moves < MOVES)
		OK(r, walk_move(r, w));
	OK(r, walk_finish(r, w));
	CHECK(r, survivors_masked(r, &w->legs->survivors) == dead,
	      "the clear left the wrong masks");
}

/* All make the same moves, and the victim's last few come after its fault. */
static void walk_goes_on(struct rank *r)
{
	struct injection *i = (struct injection *)r->team->arg;
	bool has_parted, stays_cut;
	struct walk w;
	int err;

	walk_injured(r, &w, i);
	has_parted = survival_check(r, &w, i);
	CHECK(r, has_parted || (r->id != i->victim && failure_is_a_nics(i->failure)),
	      "the fault parted nobody");
	inject_end(r, i);
	if (i->failure != FAILURE_KILL)
		rank_meet(r);
	/* efa-rdm delivers messages in order, so it delivers none after one that a NIC has lost. */
	stays_cut = i->failure == FAILURE_DEAD && !strcmp(rank_stats(r).provider, "efa-rdm");
	err = ferry_mask_clear(r->group, r->stream);
	CHECK(r, !err || (err == -ENOTCONN && stays_cut), ferry_last_error());
	walk_restart(&w, i->seed);
	if (stays_cut)
		survival_check(r, &w, i);
	else
		readmission_check(r, &w, i);
	if (i->failure == FAILURE_KILL)
		rank_drop(r, i->victim);
	walk_close(r, &w);
}

static bool has_two_nodes(const struct team *team)
{
	bool two = false;

	for (uint32_t rank = 1; rank < team->ranks; rank++)
		two |= team->nodes[rank] != team->nodes[0];
	return two;
}

/* Unless a provider was asked for, half of the faults that are not a NIC's happen over tcp. */
static bool mixes_tcp;

/* CPU ranks are processes. On a shared GPU those would take turns, so there they are threads. */
static uint64_t fault_run(struct injection *i, uint64_t seed, bool masks)
{
	uint64_t state = ~seed;
	uint32_t nodes[MOST_RANKS];
	struct team team = team_draw(&state, 2, masks, nodes);

	team.processes = team.mortal = !team_on_gpu();
	*i = (struct injection){.seed = seed,
				.failure = seed % (team.processes ? FAILURES : FAILURE_STOP)};
	i->failure = masks && i->failure == FAILURE_ABORT ? FAILURE_LATE : i->failure;
	i->victim = random_below(&state, team.ranks);
	i->delay_us = random_below(&state, 3000);
	nodes[0] += failure_is_a_nics(i->failure) && !has_two_nodes(&team);
	if (!failure_is_a_nics(i->failure) && mixes_tcp && one_in(&state, 2))
		team.provider = "tcp";
	team.timeout_ms = (uint32_t)team_number("TEST_DEADLINE_MS", DEADLINE_MS << masks);
	team.arg = i;
	team_run(team, masks ? walk_goes_on : walk_fails);
	return i->slowest_ms;
}

/* A first team starts libfabric, which is slow, so that the ranks forked later need not. */
static struct injection *faults_prepare(void)
{
	mixes_tcp = !getenv("TEST_PROVIDER");
	log_capture();
	fakes_start(NULL, "");
	team_run((struct team){0}, round_trip_default);
	return team_shared(sizeof(struct injection));
}

Test(soak, a_fault_is_blamed_on_its_rank_and_the_rest_make_a_new_group)
{
	struct injection *i = faults_prepare();
	uint64_t slowest_ms = 0, faults = 0;

	each_seed (seed, 0, FAILURES) {
		uint64_t ms = fault_run(i, seed, false);

		slowest_ms = ms > slowest_ms ? ms : slowest_ms;
		faults++;
	}
	printf("%llu faults: the last rank knew after %llu ms at most\n",
	       (unsigned long long)faults, (unsigned long long)slowest_ms);
}

Test(soak, with_masks_the_rest_stay_exact_and_readmit_it)
{
	struct injection *i = faults_prepare();

	/* The last harms are the worst. */
	each_seed (seed, FAILURES - 3, 3)
		fault_run(i, seed, true);
}
