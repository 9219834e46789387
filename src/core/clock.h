/* SPDX-License-Identifier: MIT */
/* Time, and how a host thread waits. */
#ifndef FERRY_CORE_CLOCK_H
#define FERRY_CORE_CLOCK_H

#include <sched.h>
#include <stdint.h>
#include <time.h>

#define NS_PER_MS UINT64_C(1000000)

static inline uint64_t clock_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000 * NS_PER_MS + (uint64_t)now.tv_nsec;
}

/*
 * For the n-th fruitless poll in a row: yields, since ranks may outnumber cores, then sleeps. Naps
 * grow to 1 ms over half a second, so a thread oversleeps by a small share of the time it was idle.
 */
static inline void clock_idle(uint64_t polls)
{
	const uint64_t yields = 2000, us = polls < yields + 980 ? polls - yields + 20 : 1000;

	if (polls < yields)
		sched_yield();
	else
		nanosleep(&(struct timespec){.tv_nsec = (long)us * 1000}, NULL);
}

#endif
