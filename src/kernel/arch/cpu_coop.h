/* SPDX-License-Identifier: MIT */
/*
 * A coop on a CPU is one thread. For ThreadSanitizer, test/builds/races.sh puts another file in the
 * place of this one, with several threads and a GPU's weaker orders.
 */
#ifndef FERRY_KERNEL_ARCH_CPU_COOP_H
#define FERRY_KERNEL_ARCH_CPU_COOP_H

#include "proto/base.h"

enum {
	LANES = 1,
	COOP_THREADS = 1,
	MAX_COOP_THREADS = 1,
};

/* A CPU may move a load past a relaxed store, so it takes a release to follow reads. */
#define AFTER_READS_STORE __ATOMIC_RELEASE
#define AFTER_READS_ADD __ATOMIC_ACQ_REL

/* Runs a function on each thread of a new coop, and returns once all have. */
static inline void coop_start(void (*run)(void *), void *arg)
{
	run(arg);
}

DEV_INLINE uint32_t tid(void)
{
	return 0;
}

DEV_INLINE void coop_sync(void)
{
}

DEV_INLINE void warp_sync(void)
{
}

DEV_INLINE uint32_t warp_bits(uint32_t bits)
{
	return bits;
}

DEV_INLINE void warp_match(const uint32_t *keys, uint32_t n, uint32_t *same)
{
	for (uint32_t i = 0; i < n; i++) {
		same[i] = 0;
		for (uint32_t other = 0; other < n; other++)
			same[i] |= (uint32_t)(keys[other] == keys[i]) << other;
	}
}

DEV_INLINE uint64_t warp_sum_through(uint64_t n)
{
	return n;
}

DEV_INLINE uint32_t coop_count(bool yes)
{
	return yes;
}

DEV_INLINE uint32_t coop_atomic_add(uint32_t *at, uint32_t n)
{
	uint32_t old = *at;

	*at += n;
	return old;
}

DEV_INLINE uint32_t coop_atomic_or(uint32_t *at, uint32_t bits)
{
	uint32_t old = *at;

	*at |= bits;
	return old;
}

DEV_INLINE void coop_atomic_max(uint32_t *at, uint32_t n)
{
	*at = MAX(*at, n);
}

#endif
