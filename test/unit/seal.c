/* SPDX-License-Identifier: MIT */
#include "util/seal.h"
#include <criterion/criterion.h>
#include <string.h>

TestSuite(seal, .timeout = 60);

/* The vector is that of the paper's appendix: Aumasson and Bernstein, 2012. */
Test(seal, siphash_gives_its_authors_value)
{
	const uint64_t key[2] = {0x0706050403020100, 0x0f0e0d0c0b0a0908};
	const uint8_t message[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14};

	cr_assert_eq(siphash(key, message, sizeof(message)), 0xa129ca6149be45e5);
}

Test(seal, a_record_is_hidden_and_opens_only_whole_and_with_its_secret)
{
	const struct seal own = seal_from("the secret of this group"),
			  other = seal_from("another's");
	const char plain[] = "an address, and a key to write to it";
	uint8_t closed[sizeof(plain)], copy[sizeof(plain)];
	const uint64_t tag = seal_close(&own, memcpy(closed, plain, sizeof(plain)), sizeof(plain));

	cr_assert_null(memmem(closed, sizeof(closed), "key", 3));
	cr_assert_not(seal_open(&other, tag, memcpy(copy, closed, sizeof(copy)), sizeof(copy)));
	for (size_t bit = 0; bit < 8 * sizeof(copy); bit++) {
		memcpy(copy, closed, sizeof(copy));
		copy[bit / 8] ^= 1U << bit % 8;
		cr_assert_not(seal_open(&own, tag, copy, sizeof(copy)));
	}
	cr_assert(seal_open(&own, tag, closed, sizeof(closed)));
	cr_assert_arr_eq(closed, plain, sizeof(plain));
}
