/* SPDX-License-Identifier: MIT */
/*
 * Combines of so few tokens that nothing is staged. Their results are those of any other combine,
 * so these tests look at a rank's count of reduce steps to see which path it took.
 */
#include "test/support/inside.h"
#include "test/support/round_trip.h"
#include <math.h>
#include <stdio.h>
#include <string.h>

TestSuite(direct, .timeout = 120);

enum {
	MOST_RANKS = 5,
	BATCH_SLOTS = 32, /* a call is direct if each rank's tokens fit two batches */
	TOPK = 8,
	LIMIT = 2 * BATCH_SLOTS / TOPK,
	LOOSE_BOUND = 128, /* no rank has rows for so many tokens of every source */
};

/* Bits of a trip's kind. */
enum {
	PER_EXPERT = 1 << 0,
	DENSE = 1 << 1, /* its route has a place for every token */
	LATE_WEIGHTS = 1 << 2,
	KINDS = 1 << 3,
};

/* ---- The path that a combine took ---- */

static _Thread_local uint64_t steps_seen;

/* After the end of each combine. */
static void path_check(struct rank *r, const struct round_trip *t)
{
	bool is_direct = true;
	uint64_t steps = 0;

	for (uint32_t source = 0; source < r->ranks; source++)
		is_direct &= job_tokens(&t->job, source) <= 2 * (BATCH_SLOTS / t->job.topk);
	for (uint32_t channel = 0; channel < CHANNELS; channel++)
		steps += inside_word(r, &inside_transport(r, channel).own_channel->reduce_steps);
	CHECK(r, (steps == steps_seen) == is_direct, "the combine took the other path");
	steps_seen = steps;
}

static void combine_run(struct rank *r, struct round_trip *t)
{
	COMBINE(r, t, NULL);
	path_check(r, t);
}

static void combine_complete(struct rank *r, struct round_trip *t, uint32_t call)
{
	OK(r, ferry_complete(r->group, call, r->stream));
	path_check(r, t);
}

static void trip_run(struct rank *r, struct round_trip *t)
{
	DISPATCH(r, t, NULL);
	combine_run(r, t);
	round_trip_check(r, t);
}

/* ---- Teams and trips ---- */

/* With this window, no call is stamped. */
static void boxless_run(struct team team, void (*body)(struct rank *r))
{
	team.window_bytes = 16 << 20;
	team_run(team, body);
}

static void teams_run(void (*body)(struct rank *r))
{
	boxless_run((struct team){.per_node = 4, .sms = 2}, body);
	boxless_run((struct team){.per_node = 2}, body);
	boxless_run((struct team){.ranks = 5, .nodes = (uint32_t[]){0, 1, 0, 2, 0}}, body);
	boxless_run((struct team){.ranks = 3, .per_node = 1, .sms = 3}, body);
}

/* Uneven batches of real values, with some slots empty. Rank 1 has no tokens. */
static void trip_plan(struct rank *r, struct round_trip *t, uint32_t kind, uint32_t topk,
		      uint32_t most)
{
	const uint32_t each[MOST_RANKS] = {most - 1, 0, most, 1, most / 2};
	struct job *job = &t->job;

	snprintf(r->note, sizeof(r->note), ", kind %u, %u tokens of top-%u", kind, most, topk);
	round_trip_plan(r, t, PREFILL, (struct shape){0, 136, 37, topk, each});
	job_route_evenly(job, kind * LOOSE_BOUND + most);
	for (size_t at = 5; at < job_slots(job, r->ranks, 0); at += 7)
		job->ids[at] = -1;
	t->routing = ROUTE_FUSED;
	job->plain = false;
	job->layout = kind & PER_EXPERT ? FERRY_PER_EXPERT : FERRY_PER_RANK;
	job->late_weights = kind & LATE_WEIGHTS;
	job->weighted = job->late_weights || most % 2;
	job->max_tokens = kind & DENSE ? most : LOOSE_BOUND;
	if (kind & DENSE)
		job->stride = kind & PER_EXPERT ? r->ranks * most : most;
}

static void trip_once(struct rank *r, uint32_t kind, uint32_t topk, uint32_t most)
{
	struct round_trip t;

	trip_plan(r, &t, kind, topk, most);
	t.job.biases = (kind + most) % 3;
	round_trip_open(r, &t);
	CHECK(r, (t.x.route.rows >= r->ranks * t.job.max_tokens) == !!(kind & DENSE), "its route");
	trip_run(r, &t);
	round_trip_close(r, &t);
}

static void sizes_run(struct rank *r)
{
	for (uint32_t kind = 0; kind < KINDS; kind++)
		for (uint32_t most = 1; most <= LIMIT + 1; most++)
			trip_once(r, kind, TOPK, most);
}

Test(direct, every_kind_is_exact_from_one_token_to_past_the_limit)
{
	teams_run(sizes_run);
}

static void topks_run(struct rank *r)
{
	static const uint32_t topks[] = {3, FERRY_MAX_TOPK};

	for (size_t i = 0; i < LENGTH(topks); i++)
		for (uint32_t kind = 0; kind < KINDS; kind++)
			trip_once(r, kind, topks[i], 2 * (BATCH_SLOTS / topks[i]));
}

Test(direct, a_batch_may_have_spare_slots_or_a_single_token)
{
	teams_run(topks_run);
}

/* ---- Weights and ids that come with the combine ---- */

static void ids_change(struct rank *r)
{
	for (uint32_t kind = LATE_WEIGHTS; kind < KINDS; kind++) {
		struct round_trip whole, fewer;

		trip_plan(r, &whole, kind, TOPK, LIMIT);
		trip_plan(r, &fewer, kind, TOPK, LIMIT);
		round_trip_open_with_late_drops(r, &whole, &fewer);
		DISPATCH(r, &whole, NULL);
		for (int turn = 0; turn < 2; turn++) {
			combine_run(r, &whole);
			COMBINED(r, &fewer);
			round_trip_reverse_slots(&fewer, IN_IDS);
			round_trip_reverse_slots(&fewer, IN_LATE_WEIGHTS);
		}
		round_trip_close(r, &whole);
		round_trip_close(r, &fewer);
	}
}

Test(direct, late_ids_may_drop_slots_and_move_them)
{
	teams_run(ids_change);
}

static void combine_with_kept_weights(struct rank *r, struct round_trip *t)
{
	struct round_trip later = *t;

	later.x.combine.flags &= ~FERRY_NEW_WEIGHTS;
	later.x.combine.weights = NULL;
	combine_run(r, &later);
	COMBINED(r, t);
}

static void weights_are_kept(struct rank *r)
{
	for (uint32_t kind = LATE_WEIGHTS; kind < KINDS; kind++) {
		const struct buffer *weights;
		struct round_trip t;
		uint32_t call;

		trip_plan(r, &t, kind, TOPK, LIMIT);
		round_trip_open(r, &t);
		trip_run(r, &t);
		combine_with_kept_weights(r, &t);

		/* A new route has the dispatch's weights again. */
		DISPATCH(r, &t, NULL);
		COMBINE(r, &t, &call);
		weights = &t.x.buffers[IN_LATE_WEIGHTS];
		stream_fill(r->stream, weights->at, 0xff, weights->rows * weights->row_bytes);
		combine_with_kept_weights(r, &t);
		combine_complete(r, &t, call);
		COMBINED(r, &t);
		round_trip_close(r, &t);
	}
}

Test(direct, a_later_call_has_the_kept_weights_even_while_the_first_is_open)
{
	teams_run(weights_are_kept);
}

/* The reference reads no weight of a slot that is lost. */
static void job_lose_with_odd_weights(struct job *job)
{
	static const float odd[] = {INFINITY, -1, NAN, -INFINITY, -0.0F};

	job_lose_overflow(job);
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++)
		if (job->ids[at] < 0)
			job->weights[at] = odd[at % LENGTH(odd)];
}

static void rows_are_dropped(struct rank *r)
{
	static const uint32_t kinds[] = {0, PER_EXPERT, LATE_WEIGHTS, PER_EXPERT | LATE_WEIGHTS};

	for (size_t i = 0; i < LENGTH(kinds); i++) {
		for (uint32_t most = LIMIT; most <= LIMIT + 1; most++) {
			struct round_trip t;

			trip_plan(r, &t, kinds[i], TOPK, most);
			t.job.rows = kinds[i] & PER_EXPERT ? 12 : 9;
			t.job.weighted = t.job.bare = true;
			round_trip_open_losing(r, &t, job_lose_with_odd_weights);
			exchange_drop(&t.x);
			rank_meet(r);
			DISPATCH(r, &t, NULL);
			combine_run(r, &t);
			round_trip_check(r, &t);
			round_trip_close(r, &t);
		}
	}
}

Test(direct, a_dropped_row_adds_nothing_whatever_its_weight_as_in_a_staged_call)
{
	teams_run(rows_are_dropped);
}

/* ---- Halves ---- */

/* The second call is of the opposite kind, and every other time is staged. It ends first. */
static void halves_run(struct rank *r)
{
	for (uint32_t kind = 0; kind < KINDS; kind++) {
		struct round_trip t[2];
		uint32_t calls[2];

		trip_plan(r, &t[0], kind, TOPK, LIMIT - 1);
		trip_plan(r, &t[1], KINDS - 1 - kind, TOPK, LIMIT + kind % 2);
		for (int i = 0; i < 2; i++)
			round_trip_open(r, &t[i]);
		for (int i = 0; i < 2; i++)
			DISPATCH(r, &t[i], &calls[i]);
		for (int i = 0; i < 2; i++) {
			OK(r, ferry_complete(r->group, calls[i], r->stream));
			COMBINE(r, &t[i], &calls[i]);
		}
		for (int i = 2; i--;) {
			combine_complete(r, &t[i], calls[i]);
			round_trip_check(r, &t[i]);
		}
		round_trip_close(r, &t[0]);
		round_trip_close(r, &t[1]);
	}
}

Test(direct, two_calls_may_be_open)
{
	teams_run(halves_run);
}
