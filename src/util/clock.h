/* SPDX-License-Identifier: MIT */
/* Time, and how a host thread waits. */
#ifndef FERRY_UTIL_CLOCK_H
#define FERRY_UTIL_CLOCK_H

#include <sched.h>
#include <stdint.h>
#include <time.h>

#define NS_PER_MS UINT64_C(1000000)

enum {
	IDLE_YIELDS = 2000
};

static inline uint64_t clock_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000 * NS_PER_MS + (uint64_t)now.tv_nsec;
}

/* Within a spin: leaves the core's units to its other hardware thread. */
static inline void clock_pause(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

/*
 * For the n-th fruitless poll in a row: yields, since ranks may outnumber cores, then sleeps. Naps
 * grow to 1 ms over half a second, so a thread oversleeps by a small share of the time it was idle.
 */
static inline void clock_idle(uint64_t polls)
{
	const uint64_t yields = IDLE_YIELDS, us = polls < yields + 980 ? polls - yields + 20 : 1000;

	if (polls < yields)
		sched_yield();
	else
		nanosleep(&(struct timespec){.tv_nsec = (long)us * 1000}, NULL);
}

#endif
