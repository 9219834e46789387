/* SPDX-License-Identifier: MIT */
/*
 * Combines of so few tokens that nothing is staged. Their results are those of any other combine,
 * so only the number of a group's writes shows which path a call took.
 */
#include "test/support/fakes.h"
#include "test/support/round_trip.h"
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

TestSuite(direct, .timeout = 120);

enum {
	MOST_RANKS = 5,
	BATCH_SLOTS = 32, /* a call is direct if each rank's tokens fit two batches */
	TOPK = 8,
	LIMIT = 2 * BATCH_SLOTS / TOPK,
	LOOSE_BOUND = 128, /* no rank has rows for so many tokens of every source */
	COUNT_TRIES = 10000,
};

/* Bits of a trip's kind. */
enum {
	PER_EXPERT = 1 << 0,
	DENSE = 1 << 1, /* its route has a place for every token */
	LATE_WEIGHTS = 1 << 2,
	KINDS = 1 << 3,
};

/* ---- The group's writes ---- */

static _Thread_local uint64_t writes_due;

static uint64_t writes_made(struct rank *r)
{
	uint64_t own = rank_stats(r).writes, all[MOST_RANKS], sum = 0;

	rank_gather(r, &own, all, sizeof(own));
	for (uint32_t rank = 0; rank < r->ranks; rank++)
		sum += all[rank];
	return sum;
}

/* A rank has a link to its forwarder on each other node, and to those that it forwards for. */
static uint32_t links_of(const struct job *job)
{
	uint32_t local_rank[MOST_RANKS], size[MOST_RANKS] = {0}, links = 0;

	for (uint32_t rank = 0; rank < job->ranks; rank++)
		local_rank[rank] = size[job->node_of[rank]]++;
	for (uint32_t a = 0; a < job->ranks; a++)
		for (uint32_t b = 0; b < job->ranks; b++)
			if (job->node_of[a] != job->node_of[b] &&
			    (local_rank[a] % size[job->node_of[b]] == local_rank[b] ||
			     local_rank[b] % size[job->node_of[a]] == local_rank[a]))
				links++;
	return links;
}

/*
 * After each call's end: the group has made the writes that are due. A credit on each link counts
 * among them. It leaves a little later, and would merge with the next call's.
 */
static void writes_check(struct rank *r, const struct job *job)
{
	uint64_t made;
	char text[64];

	/* Signals that go by message count too, in batches of any size. */
	if (!strcmp(rank_stats(r).signal, "message"))
		return;
	stream_wait(r->stream);
	writes_due += links_of(job);
	made = writes_made(r);
	for (uint32_t tries = 0; made < writes_due && tries < COUNT_TRIES; tries++) {
		rank_sleep_ms(1);
		made = writes_made(r);
	}
	snprintf(text, sizeof(text), "%llu writes, not %llu", (unsigned long long)made,
		 (unsigned long long)writes_due);
	/*
	 * Only the first rail has credits, so a link's others now and then say what they have read.
	 */
	if (strchr(rank_stats(r).nics, ',') && made > writes_due &&
	    made - writes_due <= links_of(job))
		writes_due = made;
	CHECK(r, made == writes_due, text);
}

static uint64_t headers_of(struct rank *r)
{
	return (uint64_t)r->ranks * (rank_stats(r).nodes - 1);
}

/* A header and one chunk for each other node. */
static void dispatch_expect(struct rank *r)
{
	writes_due += 2 * headers_of(r);
}

/* The ranks of other nodes that have rows of these tokens, or else those nodes. */
static uint32_t senders_of(const struct job *job, uint32_t source, uint32_t first, uint32_t end,
			   bool are_ranks)
{
	uint32_t senders = 0;

	for (size_t at = job_slots(job, source, first); at < job_slots(job, source, end); at++) {
		const uint32_t rank = reference_owner(job, job->ids[at]);

		if (job->ids[at] >= 0 && job->node_of[rank] != job->node_of[source])
			senders |= 1U << (are_ranks ? rank : job->node_of[rank]);
	}
	return (uint32_t)__builtin_popcount(senders);
}

/* A direct combine has a write from each rank for each batch, and a staged one from each node. */
static void combine_expect(struct rank *r, const struct job *job, bool has_new_weights)
{
	const uint32_t batch = BATCH_SLOTS / job->topk;
	bool is_direct = has_new_weights || rank_stats(r).nodes < r->ranks;

	for (uint32_t source = 0; source < r->ranks; source++)
		is_direct &= job_tokens(job, source) <= 2 * batch;
	writes_due += headers_of(r);
	for (uint32_t source = 0; source < r->ranks; source++) {
		const uint32_t tokens = job_tokens(job, source);
		const uint32_t split = is_direct && tokens > batch ? batch : tokens;

		writes_due += senders_of(job, source, 0, split, is_direct) +
			      senders_of(job, source, split, tokens, is_direct);
	}
}

static void dispatch_run(struct rank *r, struct round_trip *t)
{
	DISPATCH(r, t, NULL);
	dispatch_expect(r);
	writes_check(r, &t->job);
}

static void combine_run(struct rank *r, struct round_trip *t)
{
	COMBINE(r, t, NULL);
	combine_expect(r, &t->job, t->x.combine.flags & FERRY_NEW_WEIGHTS);
	writes_check(r, &t->job);
}

static void call_complete(struct rank *r, struct round_trip *t, uint32_t call)
{
	OK(r, ferry_complete(r->group, call, r->stream));
	writes_check(r, &t->job);
}

static void trip_run(struct rank *r, struct round_trip *t)
{
	dispatch_run(r, t);
	combine_run(r, t);
	round_trip_check(r, t);
}

/* ---- Teams and trips ---- */

static void body_run(struct rank *r)
{
	void (*const *body)(struct rank * r) = r->team->arg;

	writes_due = writes_made(r);
	(*body)(r);
}

static void counted_run(struct team team, void (*body)(struct rank *r))
{
	team.arg = &body;
	team.window_bytes = 16 << 20;
	team_run(team, body_run);
}

static void teams_run(void (*body)(struct rank *r))
{
	counted_run((struct team){.per_node = 4, .sms = 2}, body);
	counted_run((struct team){.per_node = 2}, body);
	counted_run((struct team){.ranks = 5, .nodes = (uint32_t[]){0, 1, 0, 2, 0}}, body);
	counted_run((struct team){.ranks = 3, .per_node = 1, .sms = 3}, body);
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

/* The second trip has the same tokens, and gives the ids, the weights and the sums to expect. */
static void ids_change(struct rank *r)
{
	for (uint32_t kind = LATE_WEIGHTS; kind < KINDS; kind++) {
		struct round_trip whole, fewer;

		trip_plan(r, &whole, kind, TOPK, LIMIT);
		trip_plan(r, &fewer, kind, TOPK, LIMIT);
		/* Rank 0's first token loses all of its slots. */
		for (size_t at = 0; at < job_slots(&fewer.job, r->ranks, 0); at++)
			if (at < TOPK || at % 5 < 2)
				fewer.job.ids[at] = -1;
		round_trip_open(r, &whole);
		round_trip_open(r, &fewer);
		whole.x.combine.ids = fewer.x.dispatch.ids;
		whole.x.combine.weights = fewer.x.combine.weights;
		whole.x.combine.out = fewer.x.combine.out;
		dispatch_run(r, &whole);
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
		dispatch_run(r, &t);
		COMBINE(r, &t, &call);
		combine_expect(r, &t.job, true);
		weights = &t.x.buffers[IN_LATE_WEIGHTS];
		stream_fill(r->stream, weights->at, 0xff, weights->rows * weights->row_bytes);
		combine_with_kept_weights(r, &t);
		call_complete(r, &t, call);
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
			struct round_trip t, sent; /* a dropped row is still sent back */

			trip_plan(r, &sent, kinds[i], TOPK, most);
			trip_plan(r, &t, kinds[i], TOPK, most);
			t.job.rows = kinds[i] & PER_EXPERT ? 12 : 9;
			t.job.weighted = t.job.bare = true;
			round_trip_open_losing(r, &t, job_lose_with_odd_weights);
			exchange_drop(&t.x);
			rank_meet(r);
			dispatch_run(r, &t);
			COMBINE(r, &t, NULL);
			combine_expect(r, &sent.job, t.job.late_weights);
			writes_check(r, &t.job);
			round_trip_check(r, &t);
			job_free(&sent.job);
			round_trip_close(r, &t);
		}
	}
}

Test(direct, a_dropped_row_adds_nothing_whatever_its_weight_as_in_a_staged_call)
{
	teams_run(rows_are_dropped);
}

/* ---- Halves, and a late write ---- */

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
		for (int i = 0; i < 2; i++) {
			DISPATCH(r, &t[i], &calls[i]);
			dispatch_expect(r);
		}
		for (int i = 0; i < 2; i++) {
			call_complete(r, &t[i], calls[i]);
			COMBINE(r, &t[i], &calls[i]);
			combine_expect(r, &t[i].job, t[i].job.late_weights);
		}
		for (int i = 2; i--;) {
			call_complete(r, &t[i], calls[i]);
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

/* In halves, since a stalled NIC may also hold up what comes to it. */
static void combine_stalled(struct rank *r, struct round_trip *t, const uint32_t *ended,
			    uint32_t nth)
{
	const char *second_nic = strchr(rank_stats(r).nics, ',');
	uint32_t call;

	CHECK(r, second_nic, "it has only one NIC");
	second_nic += strcspn(second_nic, "0123456789");
	fakes_plan()->stall = 1U << strtoul(second_nic, NULL, 10);
	COMBINE(r, t, &call);
	rank_await(r, &ended[1], nth);
	rank_sleep_ms(50);
	CHECK(r, __atomic_load_n(&ended[0], __ATOMIC_ACQUIRE) < nth, "rank 0 did not wait");
	fakes_plan()->stall = 0;
	OK(r, ferry_complete(r->group, call, r->stream));
}

/*
 * Rank 3's writes for rank 0 land at rank 1. Its header takes its first NIC and the second batch
 * its other one, which stalls until rank 1 has ended the call. If rank 1's proxy took that write
 * for one of the next call, rank 0 would not wait there.
 */
static void write_is_late(struct rank *r)
{
	uint32_t *ended = (uint32_t *)r->team->arg; /* [ranks] calls */
	struct round_trip t;

	round_trip_plan(r, &t, DECODE,
			(struct shape){0, 256, 32, TOPK, (uint32_t[]){LIMIT, 0, 0, 0}});
	for (size_t at = 0; at < job_slots(&t.job, r->ranks, 0); at++)
		t.job.ids[at] = reference_first_expert(&t.job, 3) + (uint32_t)at % TOPK;
	round_trip_open(r, &t);
	for (uint32_t call = 1; call <= 3; call++) {
		round_trip_renew(&t);
		DISPATCH(r, &t, NULL);
		DISPATCHED(r, &t);
		rank_meet(r);
		if (r->id == 3) {
			combine_stalled(r, &t, ended, call);
		} else {
			OK(r, rank_outcome(r, exchange_combine(&t.x, NULL)));
			__atomic_store_n(&ended[r->id], call, __ATOMIC_RELEASE);
		}
		COMBINED(r, &t);
	}
	round_trip_close(r, &t);
}

Test(direct, a_forwarder_may_end_its_call_long_before_a_write_for_its_peer_arrives)
{
	uint32_t ended[4] = {0};

	fakes_start(NULL, "nics=8");
	team_run((struct team){.arg = ended}, write_is_late);
}
