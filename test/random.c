/* SPDX-License-Identifier: MIT */
/* Seeded node layouts, shapes and call orders, in windows so small that most calls take rounds. */
#include "test/trip.h"
#include <stdio.h>
#include <stdlib.h>

TestSuite(random, .timeout = 3000);

enum {
	MOST_RANKS = 8,
	TRIPS = 3,
	MOVES = 24,
};

static bool one_in(uint64_t *state, uint32_t n)
{
	return !random_below(state, n);
}

static void ids_draw(uint64_t *state, struct job *job)
{
	uint32_t empty = one_in(state, 2) ? 1000 : 1 + random_below(state, 4);
	uint32_t favoured = one_in(state, 3) ? 1 + random_below(state, job->experts) : job->experts;

	job_route_evenly(job, random_next(state));
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++)
		job->ids[at] = one_in(state, empty) ? -1 : job->ids[at] % favoured;
}

static void layout_draw(uint64_t *state, struct job *job)
{
	job->layout = random_below(state, 2);
	job->stride = 0;
	if (one_in(state, 3) && job->first[job->ranks] * job->topk < 2000)
		job->stride = job->first[job->ranks] * (job->layout ? job->topk : 1) + 1;
	else if (one_in(state, 2))
		job->align = 1 + random_below(state, 20);
	job->zero_pad = !job->stride && one_in(state, 2);
	job->spare_rows = one_in(state, 2) ? random_below(state, 9) : 0;
	job->id_bytes = 4 * random_below(state, 3);
	job->column_scales = one_in(state, 2);
	job->gap_bytes = one_in(state, 3) ? 2 << random_below(state, 5) : 0;
	job->bare = one_in(state, 5);
}

/* Every rank draws the same job. */
static void trip_draw(struct rank *r, uint64_t *state, struct trip *t)
{
	uint32_t each[MOST_RANKS], most = one_in(state, 3) ? 10 : 700;
	struct shape shape = {.each = each, .experts = 1 + random_below(state, 300)};
	uint32_t sums = one_in(state, 3) ? FERRY_NO_NODE_SUM << random_below(state, 2) : 0;
	struct job *job = &t->job;

	shape.topk = 1 + random_below(state, one_in(state, 4) ? FERRY_MAX_TOPK : 8);
	shape.hidden = 1 + random_below(state, 600);
	if (!one_in(state, 3))
		shape.hidden = (shape.hidden + 15) / 16 * 16;
	/* Without node sums a token has a row for each slot, and those must fit these windows. */
	if (sums) {
		shape.topk = 1 + (shape.topk - 1) % 8;
		shape.hidden = 1 + (shape.hidden - 1) % 96;
	}
	for (uint32_t i = 0; i < r->ranks; i++)
		each[i] = one_in(state, 5) ? 0 : random_below(state, most + 1);
	trip_plan(r, t, random_below(state, 2), shape);
	ids_draw(state, job);
	layout_draw(state, job);
	job->seed = random_next(state);
	job->plain = false;
	job->sums = sums;
	job->max_tokens = one_in(state, 2) ? most : 0;
	job->format = random_below(state, FERRY_FP8_UE8M0 + 1);
	if (job->format < FERRY_FP8 && one_in(state, 2)) {
		job->scale_count = 1 + random_below(state, 40);
		job->scale_bytes = 1 << random_below(state, 3);
	}
	job->weighted = one_in(state, 2);
	job->late_weights = job->weighted && one_in(state, 2);
	job->grads = one_in(state, 2);
	job->biases = random_below(state, 3);
}

struct progress {
	bool combines; /* next, or now */
	uint32_t call; /* or 0 */
};

/* Completes the trip's open call, or starts its next one: whole, or only the send half. */
static void trip_move(struct rank *r, struct trip *t, struct progress *p, bool half)
{
	if (p->call) {
		OK(r, ferry_complete(r->group, p->call, r->stream));
		p->call = 0;
	} else if (p->combines) {
		COMBINE(r, t, half ? &p->call : NULL);
	} else {
		DISPATCH(r, t, half ? &p->call : NULL);
	}
	if (p->call)
		return;
	if (p->combines) {
		trip_check(r, t);
		t->routing = (t->routing + 1) % 3;
		trip_renew(t);
	}
	p->combines = !p->combines;
}

static void random_calls(struct rank *r)
{
	uint64_t seed = *(const uint64_t *)r->team->arg, state = seed, own = seed + r->id;
	struct progress progress[TRIPS] = {{0}};
	struct trip t[TRIPS];

	snprintf(r->note, sizeof(r->note), ", TEST_SEED=%u", (unsigned)seed);
	for (int i = 0; i < TRIPS; i++) {
		trip_draw(r, &state, &t[i]);
		trip_open(r, &t[i]);
		/* Ranks need not spread their work alike. */
		t[i].x.dispatch.sms = random_below(&own, 4);
		t[i].x.combine.sms = random_below(&own, 4);
	}
	for (int move = 0; move < MOVES; move++) {
		uint32_t i = random_below(&state, TRIPS), open = 0;

		for (int j = 0; j < TRIPS; j++)
			open += progress[j].call != 0;
		rank_sleep_ms(one_in(&own, 8));
		if (progress[i].call || open < 2)
			trip_move(r, &t[i], &progress[i], one_in(&state, 2));
	}
	for (int i = 0; i < TRIPS; i++)
		if (progress[i].call)
			trip_move(r, &t[i], &progress[i], false);
	for (int i = 0; i < TRIPS; i++)
		while (progress[i].combines)
			trip_move(r, &t[i], &progress[i], false);
	for (int i = 0; i < TRIPS; i++)
		trip_close(r, &t[i]);
}

/* TEST_SEED is the first seed, and TEST_SEEDS how many to run. */
static void seeds_run(const char *provider, uint64_t parity)
{
	const char *first = getenv("TEST_SEED"), *count = getenv("TEST_SEEDS");
	uint64_t seed = first ? strtoull(first, NULL, 10) : 0;

	for (uint64_t end = seed + (count && *count ? strtoull(count, NULL, 10) : 24); seed < end;
	     seed++) {
		uint64_t state = ~seed;
		uint32_t nodes[MOST_RANKS], ranks = 1 + random_below(&state, MOST_RANKS);
		uint32_t labels = 1 + random_below(&state, ranks);
		struct team team = {
			.ranks = ranks, .nodes = nodes, .provider = provider, .arg = &seed};

		for (uint32_t i = 0; i < ranks; i++)
			nodes[i] = random_below(&state, labels);
		/* At worst a rank has 4 boxes for each other rank; each gets at least 12 KiB. */
		team.window_bytes = (280 + 48 * ranks * (1 + random_below(&state, 3))) << 10;
		team.sms = team_on_gpu() && one_in(&state, 2) ? 0 : 1 + random_below(&state, 4);
		if (seed % 2 == parity)
			team_run(team, random_calls);
	}
}

Test(random, calls_are_exact_over_the_tested_provider)
{
	seeds_run(NULL, 0);
}

Test(random, calls_are_exact_over_shm)
{
	seeds_run("shm", 1);
}
