/* SPDX-License-Identifier: MIT */
/* The steps' vocabulary on a CPU: a crew is one thread, with one lane. */
#ifndef FERRY_KERNEL_ARCH_CPU_H
#define FERRY_KERNEL_ARCH_CPU_H

#include "proto/host_window.h"
#include "util/clock.h"
#include "util/interrupt.h"
#include <string.h>

#define RARE static __attribute__((noinline))
#define UNROLL
#define ROLLED

enum {
	LANES = 1,
	MAX_LANES = 1,
	SPINS_PER_TIMING = 1, /* of a wait, for the profile */
	CALLS_PER_REPORT = 1, /* of progress, where no proxy needs it */
	SPINS_PER_CHECK = 8,
	LOG_WAIT_NS = 1, /* for the host to log a failure: here the caller does, as it returns */
};

STEP uint32_t lane(void)
{
	return 0;
}

STEP void crew_sync(void)
{
}

/* A barrier that counts the lanes for which `yes` holds. */
STEP void lanes_meet(void)
{
}

STEP uint32_t crew_count(bool yes)
{
	return yes;
}

/* Between the lanes of one crew. The first two return the old value. */
STEP uint32_t lanes_add(uint32_t *at, uint32_t n)
{
	return (*at += n) - n;
}

STEP uint32_t lanes_or(uint32_t *at, uint32_t bits)
{
	uint32_t old = *at;

	*at |= bits;
	return old;
}

STEP void lanes_and(uint32_t *at, uint32_t bits)
{
	*at &= bits;
}

/* All lanes. A barrier must follow. */
STEP void lanes_clear(uint32_t *at, uint32_t n)
{
	memset(at, 0, n * sizeof(*at));
}

STEP void lanes_max(uint32_t *at, uint32_t n)
{
	*at = MAX(*at, n);
}

/* Between the crews of one rank: acquires and releases, and returns the old value. */
STEP uint64_t counter_add(uint64_t *counter, uint64_t n)
{
	return __atomic_fetch_add(counter, n, __ATOMIC_ACQ_REL);
}

STEP void counter_set(uint64_t *counter, uint64_t value)
{
	__atomic_store_n(counter, value, __ATOMIC_RELEASE);
}

/* For a number that vouches at most for what was read before, as flag_free() does. */
STEP uint64_t counter_next(uint64_t *counter)
{
	return counter_add(counter, 1);
}

STEP bool counter_claim(uint64_t *counter, uint64_t was, uint64_t value)
{
	return __atomic_compare_exchange_n(counter, &was, value, false, __ATOMIC_RELAXED,
					   __ATOMIC_RELAXED);
}

/* For statistics: these three order nothing. The last returns the old value. */
STEP uint64_t counter_peek(const uint64_t *counter)
{
	return __atomic_load_n(counter, __ATOMIC_RELAXED);
}

STEP void counter_post(uint64_t *counter, uint64_t n)
{
	__atomic_fetch_add(counter, n, __ATOMIC_RELAXED);
}

STEP uint64_t counter_raise(uint64_t *counter, uint64_t value)
{
	uint64_t was = counter_peek(counter);

	while (was < value && !counter_claim(counter, was, value))
		was = counter_peek(counter);
	return was;
}

/* Between ranks, and with the proxy. */
STEP uint64_t flag_get(const uint64_t *flag)
{
	return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

STEP void flag_set(uint64_t *flag, uint64_t value)
{
	__atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

/* For a flag that vouches for no write, and need not follow any. */
STEP void flag_free(uint64_t *flag, uint64_t value)
{
	flag_set(flag, value);
}

/* These two release, and store the words in any order. A GPU fences while it awaits the address. */
STEP void desc_fence(void)
{
}

STEP void desc_set(struct desc *to, struct desc d)
{
	flag_set(&to->range, d.range);
	flag_set(&to->seal, d.seal);
}

STEP void lane_idle(uint32_t spins)
{
	interrupt_poll();
	clock_idle(spins);
}

/* Ends the device's context. A CPU rank's call returns its failure instead. */
STEP void lanes_trap(uint32_t turn)
{
	(void)turn;
}

STEP uint32_t bits_below(uint32_t n)
{
	return (uint32_t)((UINT64_C(1) << n) - 1);
}

STEP uint32_t bit_count(uint32_t bits)
{
	return (uint32_t)__builtin_popcount(bits);
}

STEP uint32_t lowest_bit(uint32_t bits)
{
	return (uint32_t)__builtin_ctz(bits);
}

STEP uint32_t highest_bit(uint32_t bits)
{
	return 31 - (uint32_t)__builtin_clz(bits);
}

STEP uint32_t bits_of(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

STEP float float_of(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

#endif
