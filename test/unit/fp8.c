/* SPDX-License-Identifier: MIT */
/* The conversion that CPU ranks and GPUs below sm_89 share, against the reference's. */
#include "kernel/fp8.h"
#include "check/numbers.h"
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>

TestSuite(e4m3, .timeout = 300);

enum {
	LOW_BITS = 12
};

/* Of the floats that end in these low bits. */
static uint32_t wrong_codes(uint32_t low)
{
	uint32_t wrong = 0;

	for (uint32_t high = 0; high < 1U << (32 - LOW_BITS); high++) {
		float value = float_of(high << LOW_BITS | low);

		if (e4m3_round(value) != e4m3_nearest(value))
			wrong++;
	}
	return wrong;
}

/* No code rounds below bit 19, so the low bits count only by being all zero or not. */
Test(e4m3, floats_get_the_references_codes)
{
	const uint32_t last = (1U << LOW_BITS) - 1;

	for (uint32_t low = 0; low <= last; low++)
		if (bit_count(low) <= 1 || low == last || getenv("TEST_LONG"))
			cr_assert_eq(wrong_codes(low), 0, "with low bits %#x", low);
}

Test(e4m3, ties_go_to_even_and_the_ends_saturate)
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
