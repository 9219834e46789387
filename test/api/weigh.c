/* SPDX-License-Identifier: MIT */
/* The local step of a weighted backward. */
#include "check/numbers.h"
#include "test/support/team.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

TestSuite(weigh, .timeout = 120);

enum {
	GUARD = 0x55,
	GUARD_BYTES = 32,
};

struct trial {
	uint32_t format, rows, hidden;
	uint32_t skipped; /* values before the first row */
};

static size_t value_bytes(uint32_t format)
{
	return ferry_format_info(format)->bits / 8;
}

static void value_store(uint32_t format, char *array, size_t i, float value)
{
	const uint16_t narrow = format == FERRY_BF16 ? bf16_nearest(value) : fp16_nearest(value);

	if (format == FERRY_FP32)
		memcpy(array + i * sizeof(value), &value, sizeof(value));
	else
		memcpy(array + i * sizeof(narrow), &narrow, sizeof(narrow));
}

static void *uploaded(struct rank *r, const void *from, size_t bytes)
{
	void *to = stream_alloc(r->stream, bytes);

	stream_copy(r->stream, to, from, bytes);
	return to;
}

static void fetched_check(struct rank *r, void *array, const void *want, size_t bytes,
			  const char *name)
{
	void *got = malloc(bytes);

	stream_copy(r->stream, got, array, bytes);
	CHECK(r, !memcmp(got, want, bytes), name);
	stream_free(r->stream, array);
	free(got);
}

/* The values are small and whole, so that their products add up exactly in any order. */
static void trial_run(struct rank *r, struct trial t)
{
	const size_t skipped = t.skipped * value_bytes(t.format);
	const size_t bytes =
		skipped + (size_t)t.rows * t.hidden * value_bytes(t.format) + GUARD_BYTES;
	const size_t float_bytes = t.rows * sizeof(float) + GUARD_BYTES;
	char *x = memset(malloc(bytes), GUARD, bytes), *grads = memset(malloc(bytes), GUARD, bytes);
	char *want = memset(malloc(bytes), GUARD, bytes), *own_x, *own_grads;
	float *weights = memset(malloc(float_bytes), GUARD, float_bytes);
	float *dots = memset(malloc(float_bytes), GUARD, float_bytes), *own_weights;
	struct ferry_weigh w = {sizeof(w), t.format, t.rows, t.hidden,
				.weight_grads = uploaded(r, dots, float_bytes)};

	for (uint32_t row = 0; row < t.rows; row++) {
		weights[row] = ((float)(row % 13) - 5) / 7;
		dots[row] = 0;
		for (size_t i = (size_t)row * t.hidden; i < (size_t)(row + 1) * t.hidden; i++) {
			const float answer = (float)(i % 11) - 4, grad = (float)(i % 29) - 14;

			value_store(t.format, x + skipped, i, answer);
			value_store(t.format, grads + skipped, i, grad);
			value_store(t.format, want + skipped, i, weights[row] * grad);
			dots[row] += answer * grad;
		}
	}
	own_x = uploaded(r, x, bytes);
	own_grads = uploaded(r, grads, bytes);
	own_weights = uploaded(r, weights, float_bytes);
	w.x = own_x + skipped;
	w.grads = own_grads + skipped;
	w.weights = own_weights;
	snprintf(r->note, sizeof(r->note), "format %u, %u rows of %u, after %u values", t.format,
		 t.rows, t.hidden, t.skipped);
	OK(r, ferry_weigh(r->group, &w, r->stream));
	fetched_check(r, own_grads, want, bytes, "grads");
	fetched_check(r, w.weight_grads, dots, float_bytes, "weight_grads");
	fetched_check(r, own_x, x, bytes, "x");
	fetched_check(r, own_weights, weights, float_bytes, "weights");
	free(x), free(grads), free(want), free(weights), free(dots);
}

static void any_rows(struct rank *r)
{
	static const uint32_t formats[] = {FERRY_BF16, FERRY_FP16, FERRY_FP32};
	static const uint32_t shapes[][3] = {{0, 8},	{1, 1},	    {5000, 8},	   {37, 7168},
					     {9, 1032}, {20, 1027}, {20, 1024, 1}, {3, 4}};

	for (size_t f = 0; f < LENGTH(formats); f++)
		for (size_t s = 0; s < LENGTH(shapes); s++)
			trial_run(r, (struct trial){formats[f], shapes[s][0], shapes[s][1],
						    shapes[s][2]});
}

Test(weigh, rows_of_any_format_length_and_alignment)
{
	team_run((struct team){.ranks = 1}, any_rows);
}

static void bad_arguments(struct rank *r)
{
	char *array = stream_alloc(r->stream, 64);
	const struct ferry_weigh good = {
		sizeof(good), FERRY_BF16,	    1, 1, array, (float *)(array + 16),
		array + 32,   (float *)(array + 48)};
	struct ferry_weigh w;

#define BAD_WEIGH(field, value, words)                                                             \
	w = good, w.field = (value), REFUSED(r, ferry_weigh(r->group, &w, r->stream), EINVAL, words)
	BAD_WEIGH(size, 0, "ferry_weigh.size is 0");
	BAD_WEIGH(format, FERRY_FP8, "expected FERRY_BF16");
	BAD_WEIGH(hidden, 0, "hidden is 0");
	BAD_WEIGH(hidden, UINT32_MAX, "the most is");
	BAD_WEIGH(x, NULL, "x is NULL");
	BAD_WEIGH(weights, NULL, "weights is NULL");
	BAD_WEIGH(grads, array + 1, "grads is not aligned");
	BAD_WEIGH(weight_grads, NULL, "weight_grads is NULL");
	OK(r, ferry_weigh(r->group, &good, r->stream));
	stream_free(r->stream, array);
}

Test(weigh, a_bad_argument_is_named)
{
	team_run((struct team){.ranks = 1}, bad_arguments);
}
