/* SPDX-License-Identifier: MIT */
/* A GPU divides slowly, so the host finds the inverse of whatever the kernels divide by. */
#ifndef FERRY_PROTO_DIVISOR_H
#define FERRY_PROTO_DIVISOR_H

#include "proto/base.h"
#include "proto/builds.h"

struct divisor {
	uint32_t n, inverse;
};

struct division {
	uint32_t quotient, remainder;
};

static inline struct divisor divisor_of(uint32_t n)
{
	struct divisor by = {n, 0};

	if (n)
		by.inverse = DIV_UP(1U << 31, n);
	return by;
}

DEV_INLINE uint32_t high_product(uint32_t a, uint32_t b)
{
#ifdef __CUDACC__
	return __umulhi(a, b);
#else
	return (uint32_t)((uint64_t)a * b >> 32);
#endif
}

/* Exact if p * n is under 2^31, or p is and n is a power of two. */
DEV_INLINE struct division divide(uint32_t p, struct divisor by)
{
	struct division d;

	d.quotient = high_product(2 * p, by.inverse);
	d.remainder = p - d.quotient * by.n;
	return d;
}

DEV_NOINLINE uint32_t divide_slowly(uint64_t p, uint32_t n)
{
	return (uint32_t)(p / n);
}

/* A short call's numbers are all small, which spares the other builds half of their arithmetic. */
DEV_INLINE uint64_t narrowed(uint64_t n)
{
	return HAS_LONG_CHAIN ? n : (uint32_t)n;
}

/* Exact for any p whose quotient has 32 bits. */
DEV_INLINE struct division divide_long(uint64_t p, struct divisor by)
{
	struct division d = divide((uint32_t)p, by);

	if (IN_LONG(p >= by.inverse)) {
		d.quotient = divide_slowly(p, by.n);
		d.remainder = (uint32_t)p - d.quotient * by.n;
	}
	return d;
}

#endif
