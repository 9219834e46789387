/* SPDX-License-Identifier: MIT */
/* The bits of results: quantising, the order of sums, and that timing changes neither. */
#include "test/support/round_trip.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

TestSuite(numbers, .timeout = 240);

Test(numbers, the_reference_rounds_as_the_formats_are_defined)
{
	cr_assert_eq(bf16_nearest(1 + 0x1p-8F), 0x3f80);
	cr_assert_eq(bf16_nearest(1 + 0x3p-8F), 0x3f82);
	cr_assert_eq(bf16_nearest(-1 - 0x1.02p-8F), 0xbf81);
	cr_assert(e4m3_value(0x7e) == 448 && e4m3_value(0x38) == 1 && e4m3_value(0x81) == -0x1p-9F);
	cr_assert(e4m3_nearest(1e9F) == 0x7e && e4m3_nearest(-INFINITY) == 0xfe);
	cr_assert(fp16_nearest(65519) == 0x7bff && fp16_nearest(-65520) == 0xfc00);
	cr_assert(fp16_nearest(0x3p-25F) == 2 && fp16_value(0x3555) == 0x1.554p-2F);
	cr_assert(e2m1_nearest(0.25F) == 0 && e2m1_nearest(-1.75F) == 12 && e2m1_nearest(5) == 6);
	for (uint8_t code = 0; code < 0x7e; code++) {
		float between = (e4m3_value(code) + e4m3_value(code + 1)) / 2;

		cr_assert_eq(e4m3_nearest(e4m3_value(code)), code);
		cr_assert_eq(e4m3_nearest(between), code + code % 2);
		cr_assert_eq(e4m3_nearest(nextafterf(between, 0)), code);
		cr_assert_eq(e4m3_nearest(-nextafterf(between, 500)), 0x81 + code);
	}
}

static void one_wrong_byte(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	DISPATCH(r, &t, NULL);
	COMBINE(r, &t, NULL);
	stream_fill(r->stream, (char *)t.x.dispatch.out + 513, 0, 1);
	stream_fill(r->stream, (char *)t.x.combine.out + 1, 0, 1);
	CHECK(r, exchange_check_dispatch(&t.x) == 1 && exchange_check_combine(&t.x) == 1,
	      t.x.problem);
	CHECK(r, strstr(t.x.problem, "byte 1 of row 1"), t.x.problem);
	CHECK(r, exchange_check_combine(&t.x) > 0, "a check must not pass on an old result");
	round_trip_close(r, &t);
}

Test(numbers, the_check_finds_one_wrong_byte)
{
	team_run((struct team){.ranks = 1}, one_wrong_byte);
}

static void random_delays(struct rank *r)
{
	uint64_t state = r->id;

	each_mode (m) {
		struct round_trip t;

		round_trip_plan_real(r, &t, m, (struct shape){.tokens = 40, .topk = 6});
		round_trip_open(r, &t);
		for (int run = 0; run < 20; run++) {
			rank_sleep_ms(random_below(&state, 6));
			DISPATCH(r, &t, NULL);
			rank_sleep_ms(random_below(&state, 6));
			COMBINE(r, &t, NULL);
			round_trip_check(r, &t);
		}
		round_trip_close(r, &t);
	}
}

Test(numbers, delays_change_no_order_and_no_bit)
{
	team_run((struct team){.sms = 3}, random_delays);
}

static void same_token(uint32_t rank, uint32_t token, uint16_t *row)
{
	uint64_t state = 49;

	for (int i = 0; ((!rank && !token) || (rank == 3 && token == 6)) && i < 256; i++)
		row[i] = bf16_nearest((float)random_below(&state, 60000) / 7919 - 4);
}

/* Puts that token's sum, from the rank that has it, into `sum` on all ranks. */
static void token_sum(struct rank *r, enum mode mode, struct shape shape, uint32_t rank,
		      uint32_t token, uint16_t sum[256])
{
	uint16_t all[4][256], *sums;
	struct round_trip t;
	size_t at;

	round_trip_plan_real(r, &t, mode, shape);
	t.job.edit = same_token;
	at = job_slots(&t.job, rank, token);
	t.job.ids[at] = 2, t.job.ids[at + 1] = 7;
	t.job.weights[at] = 0.3137F, t.job.weights[at + 1] = 0.6021F;
	round_trip_open(r, &t);
	DISPATCH(r, &t, NULL);
	COMBINE(r, &t, NULL);
	sums = round_trip_read(&t, OUT_SUMS);
	rank_gather(r, r->id == rank ? sums + (size_t)token * 256 : sum, all, sizeof(*all));
	memcpy(sum, all[rank], sizeof(*all));
	free(sums);
	round_trip_check(r, &t);
	round_trip_close(r, &t);
}

static void token_moves(struct rank *r)
{
	each_mode (m) {
		uint16_t alone[256] = {0}, among[256] = {1};

		token_sum(r, m, (struct shape){.each = (uint32_t[]){1, 0, 0, 0}}, 0, 0, alone);
		token_sum(r, m, (struct shape){0}, 3, 6, among);
		CHECK(r, !memcmp(alone, among, sizeof(alone)), "the token's bits changed");
	}
}

Test(numbers, a_token_has_the_same_bits_on_any_rank_and_in_any_batch)
{
	team_run((struct team){0}, token_moves);
}

static void zeros_first(uint32_t rank, uint32_t token, uint16_t *row)
{
	(void)rank;
	if (!token)
		memset(row, 0, 256 * sizeof(*row));
}

static void zeros_then_nan(uint32_t rank, uint32_t token, uint16_t *row)
{
	zeros_first(rank, token, row);
	if (token == 1)
		row[5] = 0xffc1;
}

/* Returns the sums. Token 0 must arrive as zeros, with scales that are finite and not 0. */
static uint16_t *edited_run(struct rank *r, enum mode mode, uint32_t format,
			    void (*edit)(uint32_t, uint32_t, uint16_t *))
{
	struct round_trip t;
	uint8_t *rows, *scales;
	int32_t *sources;
	uint16_t *sums;

	round_trip_plan_real(r, &t, mode, (struct shape){0});
	t.job.format = format;
	t.job.edit = edit;
	round_trip_open(r, &t);
	DISPATCH(r, &t, NULL);
	COMBINE(r, &t, NULL);
	rows = round_trip_read(&t, OUT_ROWS), scales = round_trip_read(&t, OUT_SCALES);
	sources = round_trip_read(&t, OUT_SOURCES), sums = round_trip_read(&t, OUT_SUMS);
	for (size_t at = 0; at < (size_t)t.x.route.rows * 256; at++) {
		size_t row = at / 256, block = at % 256 / 128;
		float scale = format == FERRY_FP8_UE8M0 ? ldexpf(1, scales[4 * row + block] - 127)
							: ((float *)scales)[2 * row + block];

		CHECK(r, sources[2 * row + 1] || (!rows[at] && isnormal(scale)),
		      "a token of zeros");
	}
	free(rows), free(scales), free(sources);
	round_trip_check(r, &t);
	round_trip_close(r, &t);
	return sums;
}

static void zeros_and_nan(struct rank *r)
{
	each_mode (m) {
		for (uint32_t format = FERRY_FP8; format <= FERRY_FP8_UE8M0; format++) {
			uint16_t *clean = edited_run(r, m, format, zeros_first);
			uint16_t *spoilt = edited_run(r, m, format, zeros_then_nan);

			CHECK(r, isnan(bf16_value(spoilt[256 + 5])), "the NaN was lost");
			CHECK(r, !memcmp(clean + 512, spoilt + 512, sizeof(*clean) * 6 * 256),
			      "the NaN reached another token");
			free(clean);
			free(spoilt);
		}
	}
}

Test(numbers, fp8_survives_a_token_of_zeros_and_confines_a_nan)
{
	team_run((struct team){0}, zeros_and_nan);
}

enum {
	HOME_TOKENS = 600,
	HOME_HIDDEN = 1000,
};

static void summed_at_home(struct rank *r)
{
	static const uint32_t topks[] = {1, 6, 32};
	uint16_t(*first)[HOME_TOKENS * HOME_HIDDEN] = (void *)r->team->arg;

	for (size_t i = 0; i < 2 * LENGTH(topks); i++) {
		const struct shape shape = {HOME_TOKENS, HOME_HIDDEN, 64, topks[i / 2], NULL};
		uint16_t *sums;
		struct round_trip t;

		round_trip_plan(r, &t, DECODE, shape);
		job_route_evenly(&t.job, 5);
		t.job.sums = i % 2 ? FERRY_SUM_AT_HOME : FERRY_NO_NODE_SUM;
		t.job.plain = false, t.job.grads = true, t.job.biases = 2, t.job.stride = 0;
		round_trip_open(r, &t);
		DISPATCH(r, &t, NULL);
		COMBINE(r, &t, NULL);
		sums = round_trip_read(&t, OUT_SUMS);
		if (!r->id && r->team->per_node == 4)
			memcpy(first[i], sums, sizeof(first[i]));
		CHECK(r, r->id || !memcmp(first[i], sums, sizeof(first[i])), "the layout shows");
		free(sums);
		round_trip_check(r, &t);
		round_trip_close(r, &t);
	}
}

Test(numbers, without_node_sums_the_bits_are_the_same_on_any_nodes)
{
	static uint16_t first[6][HOME_TOKENS * HOME_HIDDEN];

	for (uint32_t each = 4; each; each--)
		team_run((struct team){.per_node = each, .window_bytes = 16 << 20, .arg = first},
			 summed_at_home);
}
