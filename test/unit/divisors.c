/* SPDX-License-Identifier: MIT */
/* The kernels divide by multiplying. Only calls too large for a test would reach its edges. */
#include "proto/route.h"
#include <criterion/criterion.h>

static bool exact(uint64_t p, uint32_t n)
{
	struct division s = divide_long(p, divisor_of(n));

	return p / n > UINT32_MAX || (s.quotient == p / n && s.remainder == p % n);
}

Test(divisors, are_exact_on_both_sides_of_their_limit, .timeout = 60)
{
	for (uint32_t n = 1; n <= FERRY_MAX_RANKS * GROUP_TOKENS * 2; n++) {
		uint64_t limit = divisor_of(n).inverse, multiple = limit / n * n;
		const uint64_t edges[] = {1, n, MAX(multiple, 1), limit, (UINT64_C(1) << 33) + n};
		bool ok = true;

		for (size_t i = 0; i < sizeof(edges) / sizeof(*edges); i++)
			ok = ok && exact(edges[i] - 1, n) && exact(edges[i], n);
		if (!ok)
			cr_assert_fail("a division by %u is wrong", n);
	}
	for (uint32_t n = 1; n <= FERRY_MAX_TOKENS; n *= 2)
		cr_assert_eq(divide(FERRY_MAX_TOKENS - 1, divisor_of(n)).quotient,
			     (FERRY_MAX_TOKENS - 1) / n);
}
