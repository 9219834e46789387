/* SPDX-License-Identifier: MIT */
/* Each format of rows and of sums, against the reference. python/tests compares them with torch. */
#include "test/support/round_trip.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

TestSuite(formats, .timeout = 240);

static const uint32_t sum_formats[] = {FERRY_BF16, FERRY_FP16, FERRY_FP32};

/* Rank 0 has all BF16 values in order. Rank 1 mixes them, 16 binades to a block. */
static void every_value(uint32_t rank, uint32_t token, uint16_t *row)
{
	for (uint32_t i = 0; i < 1024; i++) {
		uint32_t n = token * 1024 + i;

		row[i] = (uint16_t)(rank ? (n & 0xf800) | (n * 1237 & 0x7ff) : n);
	}
}

/* A token of zeros, and then an outlier, a NaN or an infinity among ordinary values. */
static void odd_values(uint32_t rank, uint32_t token, uint16_t *row)
{
	static const uint16_t odd[] = {0x7000, 0xffc1, 0x7f80, 0xff80, 0x7f7f, 0x0001, 0x8000};

	if (token)
		row[37 * (token + rank) % 1024] = odd[token % LENGTH(odd)];
	else
		memset(row, 0, 1024 * sizeof(*row));
}

static void edited_run(struct rank *r, uint32_t format, uint32_t sum_format, uint32_t sums)
{
	void (*const edits[])(uint32_t, uint32_t, uint16_t *) = {every_value, odd_values};

	for (size_t i = 0; i < LENGTH(edits); i++) {
		struct round_trip t;

		round_trip_plan_real(r, &t, DECODE,
				     (struct shape){.tokens = i ? 8 : 64, .hidden = 1024});
		t.job.format = format;
		t.job.sum_format = sum_format;
		t.job.sums = sums;
		t.job.global_scale = format == FERRY_NVFP4 && i ? 671.3F : 0;
		t.job.edit = edits[i];
		round_trip_once(r, &t);
	}
}

static void all_values(struct rank *r)
{
	for (uint32_t format = 0; ferry_format_info(format); format++)
		if (format != FERRY_BYTES)
			edited_run(r, format, FERRY_BF16, 0);
	for (size_t i = 0; i < LENGTH(sum_formats); i++) {
		edited_run(r, FERRY_BF16, sum_formats[i], 0);
		edited_run(r, FERRY_BF16, sum_formats[i], FERRY_FP8_SUMS);
		edited_run(r, FERRY_BF16, sum_formats[i], FERRY_SUM_AT_HOME);
	}
}

Test(formats, every_bf16_value_is_quantised_and_summed_as_in_the_reference)
{
	team_run((struct team){.ranks = 2, .per_node = 1}, all_values);
}

/* Direct, in one chunk, and in rounds; then ragged, with gradients, and in place. */
static void sums_run(struct rank *r)
{
	static const struct shape shapes[] = {
		{1, 1536, 32, 8, NULL},	 {3, 640, 32, 8, NULL},	  {70, 1040, 32, 4, NULL},
		{300, 512, 32, 8, NULL}, {20, 131, 32, 12, NULL}, {40, 3, 32, 4, NULL},
		{40, 272, 32, 6, NULL},
	};

	for (size_t n = 0; n < LENGTH(shapes) * LENGTH(sum_formats); n++) {
		const size_t i = n % LENGTH(shapes);
		struct round_trip t;

		round_trip_plan_real(r, &t, i % 4 == 3 ? PREFILL : DECODE, shapes[i]);
		t.job.sum_format = sum_formats[n / LENGTH(shapes)];
		t.job.sums = t.job.sum_format == FERRY_BF16 || n % 2 ? FERRY_FP8_SUMS : 0;
		t.job.late_weights = i == 1 || i == 2;
		t.job.biases = i % 3;
		t.job.grads = i == 4 || i == 5;
		t.job.answers_in_place = i == 6 ? JOB_ALL_RANKS : 0;
		round_trip_once(r, &t);
	}
}

Test(formats, sums_of_each_format_take_every_path_with_and_without_fp8)
{
	team_run((struct team){.ranks = 4, .per_node = 4, .window_bytes = 4 << 20}, sums_run);
	team_run((struct team){.ranks = 5, .per_node = 2, .window_bytes = 4 << 20}, sums_run);
}

Test(formats, so_they_do_among_many_nodes_and_with_masks)
{
	team_run((struct team){.ranks = 9, .per_node = 1, .sms = 2, .window_bytes = 16 << 20},
		 sums_run);
	team_run((struct team){.ranks = 3, .masks = true, .window_bytes = 8 << 20}, sums_run);
}

static void tiles_run(struct rank *r)
{
	static const uint32_t formats[] = {FERRY_NVFP4, FERRY_MXFP8, FERRY_FP8, FERRY_BYTES};

	for (size_t n = 0; n < 2 * LENGTH(formats); n++) {
		struct round_trip t;

		round_trip_plan_real(r, &t, n % 2 ? PREFILL : DECODE,
				     (struct shape){.tokens = 150, .hidden = 352});
		t.job.format = formats[n / 2];
		t.job.scale_count = t.job.format == FERRY_BYTES ? 3 : 0;
		t.job.tiled_scales = true;
		t.job.align = n % 2 ? 128 : 0;
		t.job.zero_pad = n % 2;
		t.job.rows_in_place = t.job.scales_in_place = n < 2 ? JOB_ALL_RANKS : 0;
		round_trip_once(r, &t);
	}
}

Test(formats, scales_lie_in_tiles_in_each_section_or_across_all)
{
	team_run((struct team){0}, tiles_run);
	team_run((struct team){.ranks = 2, .per_node = 2}, tiles_run);
	team_run((struct team){.ranks = 1}, tiles_run);
}

static uint64_t trip_bytes(struct rank *r, uint32_t sums)
{
	struct round_trip t;
	uint64_t bytes, all[8], total = 0;

	round_trip_plan_real(r, &t, DECODE, (struct shape){32, 7168, 256, 8, NULL});
	t.job.format = FERRY_FP8;
	t.job.sums = sums;
	t.job.stride = 0;
	rank_meet(r);
	bytes = rank_stats(r).wire_bytes;
	round_trip_once(r, &t);
	bytes = rank_stats(r).wire_bytes - bytes;
	rank_gather(r, &bytes, all, sizeof(bytes));
	for (uint32_t i = 0; i < r->ranks; i++)
		total += all[i];
	return total;
}

static void bytes_compare(struct rank *r)
{
	const uint64_t whole = trip_bytes(r, 0), fewer = trip_bytes(r, FERRY_FP8_SUMS);

	CHECK(r, 100 * fewer <= 69 * whole && 100 * fewer >= 67 * whole, "the share of the bytes");
}

Test(formats, fp8_both_ways_sends_at_most_69_in_100_of_the_bytes)
{
	team_run((struct team){.ranks = 8, .per_node = 2, .window_bytes = 64 << 20}, bytes_compare);
}

/* A call that has chosen its way keeps it. */
static void unasked_run(struct rank *r)
{
	static const uint32_t ways[] = {FERRY_FP8_SUMS, FERRY_SUM_AT_HOME};

	for (size_t i = 0; i < LENGTH(ways); i++) {
		struct round_trip t;

		round_trip_plan_real(r, &t, DECODE, (struct shape){0});
		t.job.sums = ways[i];
		round_trip_open(r, &t);
		t.x.combine.flags &= ~FERRY_FP8_SUMS;
		round_trip_run(r, &t);
		round_trip_close(r, &t);
	}
}

Test(formats, a_variable_turns_fp8_sums_on_and_the_log_says_so)
{
	log_capture();
	setenv("FERRY_COMBINE", "FP8", 1);
	team_run((struct team){0}, unasked_run);
	cr_assert_eq(log_count("FERRY_COMBINE is fp8"), 1);
}

static void nccl_run(struct rank *r)
{
	for (size_t n = 0; n < 2 * LENGTH(sum_formats); n++) {
		struct round_trip t;

		round_trip_plan_real(r, &t, DECODE,
				     (struct shape){.tokens = 20, .experts = 16, .topk = 7});
		t.job.sum_format = sum_formats[n / 2];
		t.job.layout = n % 2 ? FERRY_PER_EXPERT : FERRY_PER_RANK;
		t.job.weighted = t.job.late_weights = n % 2;
		t.job.as_nccl = true;
		round_trip_once(r, &t);
	}
	round_trip_default(r);
}

Test(formats, a_variable_gives_low_latency_sums_the_bits_of_nccl_ep)
{
	setenv("FERRY_COMBINE", "nccl", 1);
	team_run((struct team){0}, nccl_run);
	team_run((struct team){.per_node = 4}, nccl_run);
}

#define BAD_DISPATCH(field, value, words)                                                          \
	SPOIL(dispatch, field, value, exchange_dispatch(&bad, ROUTE_FUSED, NULL), EINVAL, words)
#define BAD_COMBINE(field, value, words)                                                           \
	SPOIL(combine, field, value, exchange_combine(&bad, NULL), EINVAL, words)

static void bad_formats(struct rank *r)
{
	struct round_trip trip, *t = &trip;

	round_trip_plan_real(r, t, DECODE, (struct shape){0});
	t->job.format = FERRY_NVFP4;
	t->job.sum_format = FERRY_FP32;
	t->job.global_scale = -1; /* which makes every scale a NaN */
	t->job.tiled_scales = true;
	round_trip_open(r, t);
	BAD_DISPATCH(hidden, 48, "hidden is 48, but nvfp4 needs a multiple of 32");
	BAD_DISPATCH(x_stride_bytes, 520, "nvfp4 needs the rows of x and out on 16-byte");
	BAD_DISPATCH(format, FERRY_MXFP8, "only nvfp4 has one");
	BAD_DISPATCH(scale_count, 2, "nvfp4 makes its own");
	BAD_DISPATCH(out_scale_strides.row, 4, "FERRY_TILED_SCALES needs");
	BAD_COMBINE(format, FERRY_FP8, "format is 2: expected FERRY_BF16");
	BAD_COMBINE(format, 99, "format is 99");
	BAD_COMBINE(out, (char *)t->x.combine.out + 2, "out is not aligned to 4");
	BAD_COMBINE(flags, FERRY_FP8_SUMS | FERRY_NO_NODE_SUM, "FERRY_FP8_SUMS needs node sums");
	round_trip_run(r, t);
	rank_meet(r);
	t->x.combine.format = r->id ? FERRY_FP16 : FERRY_BF16;
	DISPATCH(r, t, NULL);
	OK(r, rank_outcome(r, 0));
	rank_meet(r);
	REFUSED(r, rank_outcome(r, exchange_combine(&t->x, NULL)), EINVAL, "fp16 on rank 1");
	round_trip_close(r, t);
}

Test(formats, bad_ones_are_refused_and_ranks_must_agree)
{
	team_run((struct team){.ranks = 2, .per_node = 1}, bad_formats);
}
