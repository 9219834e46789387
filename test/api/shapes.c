/* SPDX-License-Identifier: MIT */
/* Empty, uneven and skewed batches; odd ids, sizes and node layouts. */
#include "test/support/round_trip.h"
#include <math.h>
#include <stdlib.h>

TestSuite(shapes, .timeout = 240);

static void shape_run(struct rank *r, struct shape shape)
{
	each_mode (m) {
		struct round_trip t;

		round_trip_plan(r, &t, m, shape);
		round_trip_once(r, &t);
	}
}

static void empty_ranks(struct rank *r)
{
	static const uint32_t some[] = {8, 0, 3, 0}, none[] = {0, 0, 0, 0};

	shape_run(r, (struct shape){.each = some});
	shape_run(r, (struct shape){.each = none});
	shape_run(r, (struct shape){.tokens = 8});
}

Test(shapes, ranks_without_tokens_pass_null_and_still_serve_their_experts)
{
	team_run((struct team){0}, empty_ranks);
}

static void uneven_batches(struct rank *r)
{
	static const uint32_t tokens[] = {1, 300, 64, 129, 1, 300, 64};

	for (int step = 0; step < 8; step++) {
		struct round_trip t;

		round_trip_plan(r, &t, step / 4, (struct shape){.each = tokens + step % 4});
		t.job.max_tokens = 300;
		round_trip_once(r, &t);
	}
}

Test(shapes, batches_differ_by_rank_and_step_without_padding)
{
	team_run((struct team){0}, uneven_batches);
}

/* Every token has the same two ids and weights. Checks the result, and the counts, directly. */
static void pair_run(struct rank *r, struct shape shape, const int64_t ids[2],
		     const float weights[2], float gain)
{
	each_mode (m) {
		struct round_trip t;
		int32_t *rows;

		round_trip_plan(r, &t, m, shape);
		round_trip_choose(&t, ids[0], ids[1]);
		for (size_t at = 0; at < job_slots(&t.job, r->ranks, 0); at++)
			t.job.weights[at] = weights[at % 2];
		t.job.stride *= ids[0] == ids[1] ? 2 : 1;
		round_trip_open(r, &t);
		DISPATCH(r, &t, NULL);
		COMBINE(r, &t, NULL);
		round_trip_check_gain(r, &t, gain);
		rows = round_trip_read(&t, OUT_EXPERT_ROWS);
		for (uint32_t i = 0; i < t.x.local_experts; i++) {
			int32_t slots =
				(ids[0] == t.x.first_expert + i) + (ids[1] == t.x.first_expert + i);

			CHECK(r, rows[i] == slots * (int32_t)t.job.first[r->ranks],
			      "an expert's rows");
		}
		free(rows);
		round_trip_check(r, &t);
		round_trip_close(r, &t);
	}
}

static void expert_twice(struct rank *r)
{
	pair_run(r, (struct shape){0}, (int64_t[]){3, 3}, (float[]){0.5F, 0.25F}, 0.75F);
}

Test(shapes, a_token_may_name_an_expert_twice)
{
	team_run((struct team){0}, expert_twice);
}

static void unused_weight(struct rank *r)
{
	pair_run(r, (struct shape){0}, (int64_t[]){3, -1}, (float[]){1, NAN}, 1);
}

Test(shapes, the_weight_of_an_empty_slot_is_ignored)
{
	team_run((struct team){0}, unused_weight);
}

static void one_expert(struct rank *r)
{
	static const uint32_t tokens[] = {255, 256, 257, 8192};

	for (size_t i = 0; i < LENGTH(tokens); i++)
		pair_run(r, (struct shape){.tokens = tokens[i]}, (int64_t[]){7, -1},
			 (float[]){1, 1}, 1);
}

Test(shapes, all_tokens_go_to_one_expert)
{
	team_run((struct team){0}, one_expert);
}

static void many_experts(struct rank *r)
{
	static const uint32_t experts[] = {768, 1028, FERRY_MAX_EXPERTS};

	for (size_t i = 0; i < LENGTH(experts); i++)
		pair_run(r, (struct shape){.experts = experts[i]},
			 (int64_t[]){experts[i] - 1, experts[i] - 2}, (float[]){1, 1}, 2);
}

Test(shapes, the_last_of_many_experts_are_reached)
{
	team_run((struct team){0}, many_experts);
}

/* So many experts share marks, and so many tokens share tiles. */
static void alike_experts(struct rank *r)
{
	each_mode (mode) {
		struct round_trip t;

		round_trip_plan(r, &t, mode, (struct shape){1100, 8, FERRY_MAX_EXPERTS, 3, NULL});
		t.job.stride = 0;
		job_route_evenly(&t.job, 1);
		for (size_t at = 0; at < job_slots(&t.job, r->ranks, 0); at++)
			t.job.ids[at] &= 0x3101;
		round_trip_once(r, &t);
	}
}

Test(shapes, experts_whose_low_bits_agree_are_told_apart)
{
	team_run((struct team){0}, alike_experts);
}

static void tally(struct rank *r)
{
	enum {
		TOKENS = 100,
		EXPERTS = 8,
		TOPK = 2,
		BINS = 4 + 2 + EXPERTS
	};
	struct {
		int32_t counts[BINS];
		uint8_t in_rank[TOKENS][4];
	} want = {0}, got, *out = stream_alloc(r->stream, sizeof(got));
	struct round_trip t;

	round_trip_plan(r, &t, PREFILL, (struct shape){.tokens = TOKENS});
	job_route_evenly(&t.job, 1);
	t.job.ids[job_slots(&t.job, r->id, 1)] = t.job.ids[job_slots(&t.job, r->id, 1) + 1];
	t.job.ids[job_slots(&t.job, r->id, 70)] = -1;
	for (uint32_t token = 0; token < TOKENS; token++) {
		const int64_t *ids = t.job.ids + job_slots(&t.job, r->id, token);
		uint8_t *in = want.in_rank[token];

		for (int slot = ids[0] < 0; slot < TOPK; slot++) {
			want.counts[6 + ids[slot]]++;
			want.counts[ids[slot] / 2] += !in[ids[slot] / 2];
			in[ids[slot] / 2] = 1;
		}
		want.counts[4] += in[0] | in[1];
		want.counts[5] += in[2] | in[3];
	}
	round_trip_open(r, &t);
	stream_fill(r->stream, out, 0x55, sizeof(got));
	OK(r, ferry_tally(r->group, &t.x.route, t.x.dispatch.ids, out->counts, *out->in_rank,
			  r->stream));
	stream_copy(r->stream, &got, out, sizeof(got));
	CHECK(r, !memcmp(got.counts, want.counts, sizeof(got.counts)), "the counts");
	CHECK(r, !memcmp(got.in_rank, want.in_rank, sizeof(got.in_rank)), "in_rank");
	round_trip_close(r, &t);
	stream_free(r->stream, out);
}

Test(shapes, a_tally_fills_its_counts_whatever_they_held)
{
	team_run((struct team){0}, tally);
}

static void any_size(struct rank *r)
{
	static const struct shape shapes[] = {
		{.hidden = 1},
		{.hidden = 8},
		{.hidden = 2880},
		{.hidden = 16384},
		{.experts = 32, .topk = 1},
		{.experts = 32, .topk = 32},
		{.experts = 896, .topk = 16, .hidden = 3584},
		{.experts = 3}, /* rank 3 has none */
		{.experts = 11},
	};

	for (size_t i = 0; i < LENGTH(shapes); i++)
		shape_run(r, shapes[i]);
}

Test(shapes, one_build_serves_any_hidden_topk_and_experts)
{
	team_run((struct team){0}, any_size);
}

static void experts_by_rank(struct rank *r)
{
	shape_run(r, (struct shape){.experts = r->ranks * *(const uint32_t *)r->team->arg});
}

static void layout_run(struct team team, uint32_t experts_a_rank)
{
	team.arg = &experts_a_rank;
	team.window_bytes = 8 << 20;
	team_run(team, experts_by_rank);
}

Test(shapes, sixty_five_ranks_hold_an_expert_each)
{
	layout_run((struct team){.ranks = 65}, 1);
}

Test(shapes, nodes_may_differ_in_size_and_interleave)
{
	layout_run((struct team){.nodes = (uint32_t[]){0, 0, 0, 1}}, 2);
	layout_run((struct team){.nodes = (uint32_t[]){0, 1, 0, 1}}, 2);
	layout_run((struct team){.ranks = 12, .per_node = 4}, 2);
}

Test(shapes, ranks_need_not_be_a_power_of_two)
{
	static const uint32_t ranks[] = {1, 5, 9, 17, 33};

	for (size_t i = 0; i < LENGTH(ranks); i++)
		layout_run((struct team){.ranks = ranks[i]}, 2);
}

Test(shapes, ranks_may_be_processes)
{
	layout_run((struct team){.processes = true}, 2);
	layout_run((struct team){.processes = true, .provider = "shm"}, 2);
}

static void overflow_drops(struct rank *r)
{
	for (uint32_t i = 0; i < 4; i++) {
		struct round_trip t;

		round_trip_plan(r, &t, PREFILL, (struct shape){.tokens = 500, .topk = 3});
		for (size_t at = 0; at < job_slots(&t.job, r->ranks, 0); at++)
			t.job.ids[at] = (int64_t)(at * at / 7 % 7);
		t.job.layout = i % 2;
		t.job.align = i % 2 ? 16 : 0;
		t.job.zero_pad = t.job.grads = true;
		t.job.max_tokens = 500;
		t.job.rows = i < 2 ? 48 : 1008;
		round_trip_open_losing(r, &t, job_lose_overflow);
		exchange_drop(&t.x);
		rank_meet(r);
		t.routing = ROUTE_FUSED;
		round_trip_run(r, &t);
		round_trip_close(r, &t);
	}
}

Test(shapes, rows_that_overflow_may_be_dropped)
{
	team_run((struct team){.window_bytes = 1 << 20}, overflow_drops);
	team_run((struct team){.per_node = 4}, overflow_drops);
}

enum {
	SPARSE_TOKENS = 3000,
	BUNCH_TOKENS = 700, /* many more than a search has in sight at once */
};

/* Rank 0 gets a source's first tokens, rank 1 its last and rank 2 those in the middle. */
static void tokens_are_bunched(struct rank *r)
{
	static const uint32_t each[] = {SPARSE_TOKENS, 0, SPARSE_TOKENS - 77, BUNCH_TOKENS + 1};

	for (uint32_t bunch = 1; bunch <= BUNCH_TOKENS; bunch += BUNCH_TOKENS / 3) {
		struct round_trip t;

		round_trip_plan(r, &t, PREFILL, (struct shape){0, 8, 4, 4, each});
		t.job.plain = false;
		for (uint32_t source = 0; source < r->ranks; source++) {
			const uint32_t spare = each[source] - bunch;
			const uint32_t firsts[] = {0, spare, spare / 2};

			for (uint32_t token = 0; token < each[source]; token++) {
				int64_t *ids = t.job.ids + job_slots(&t.job, source, token);

				for (uint32_t rank = 0; rank < LENGTH(firsts); rank++)
					ids[rank] =
						token - firsts[rank] < bunch ? (int64_t)rank : -1;
				/* Rank 3 gets both ends, with nothing between them. */
				ids[3] = ids[0] >= 0 || ids[1] >= 0 ? 3 : -1;
			}
		}
		round_trip_once(r, &t);
	}
}

Test(shapes, a_combine_finds_tokens_that_are_bunched_at_the_start_the_end_or_the_middle)
{
	team_run((struct team){.per_node = 4}, tokens_are_bunched);
	team_run((struct team){.sms = 2}, tokens_are_bunched);
}
