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

/* For the n-th fruitless poll in a row: yields, since ranks may outnumber cores, then sleeps. */
static inline void clock_idle(uint64_t polls)
{
	const struct timespec nap = {.tv_nsec = 100000};

	if (polls < 2000)
		sched_yield();
	else
		nanosleep(&nap, NULL);
}

#endif
