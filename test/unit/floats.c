/* SPDX-License-Identifier: MIT */
/* The conversions in plain C, against the reference's. */
#include "kernel/floats.h"
#include "check/numbers.h"
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>

TestSuite(floats, .timeout = 300);

enum {
	LOW_BITS = 12
};

/* Of the floats that end in these low bits. */
static uint32_t wrong_codes(uint32_t low)
{
	uint32_t wrong = 0;

	for (uint32_t high = 0; high < 1U << (32 - LOW_BITS); high++) {
		float value = float_of(high << LOW_BITS | low);

		if (e4m3_round(value) != e4m3_nearest(value) ||
		    fp16_round(value) != fp16_nearest(value) ||
		    (!isnan(value) && e2m1_round(value) != e2m1_nearest(value)))
			wrong++;
	}
	return wrong;
}

/* No code rounds below bit 12, so the low bits count only by being all zero or not. */
Test(floats, all_get_the_references_codes)
{
	const uint32_t last = (1U << LOW_BITS) - 1;

	for (uint32_t low = 0; low <= last; low++)
		if (bit_count(low) <= (getenv("TEST_LONG") ? 3 : 1) || low == last)
			cr_assert_eq(wrong_codes(low), 0, "with low bits %#x", low);
}

static bool are_alike(float a, float b)
{
	return isnan(a) ? isnan(b) : bits_of(a) == bits_of(b);
}

Test(floats, codes_have_the_references_values)
{
	for (uint32_t code = 0; code <= UINT16_MAX; code++) {
		cr_assert(are_alike(fp16_load(code), fp16_value((uint16_t)code)), "FP16 %#x", code);
		cr_assert(are_alike(e4m3_load(code % 256), e4m3_value((uint8_t)code)));
	}
}

Test(floats, ties_go_to_even_and_the_ends_saturate)
{
	static const struct {
		float value;
		uint32_t code;
	} cases[] = {
		{-0.0F, 0x80}, {0x1p-10F, 0x00}, {0x3p-10F, 0x02}, {0xfp-10F, 0x08},  {17, 0x58},
		{19, 0x5a},    {31, 0x60},	 {480, 0x7e},	   {-INFINITY, 0xfe}, {-NAN, 0x7f},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++)
		cr_assert_eq(e4m3_round(cases[i].value), cases[i].code, "case %zu", i);
}
