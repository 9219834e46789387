/* SPDX-License-Identifier: MIT */
/*
 * Takes the place of src/kernel/arch/cpu_coop.h for ThreadSanitizer. A coop has several threads and
 * real barriers, and with TEST_RELAXED what follows only reads is relaxed, all as on a GPU. See
 * races.sh.
 */
#ifndef FERRY_TEST_BUILDS_COOPS_KERNEL_ARCH_CPU_COOP_H
#define FERRY_TEST_BUILDS_COOPS_KERNEL_ARCH_CPU_COOP_H

#include "proto/base.h"
#include <pthread.h>
#include <stdlib.h>

enum {
	COOP_THREADS = 3, /* a first, a last, and one that is neither */
	MAX_COOP_THREADS = COOP_THREADS,
};

#define AFTER_READS_STORE (getenv("TEST_RELAXED") ? __ATOMIC_RELAXED : __ATOMIC_RELEASE)
#define AFTER_READS_ADD (getenv("TEST_RELAXED") ? __ATOMIC_RELAXED : __ATOMIC_ACQ_REL)

struct test_coop {
	void (*run)(void *);
	void *arg;
	pthread_barrier_t barrier;
	/* Counts alternate between these, so one barrier each keeps them apart. */
	bool votes[2][COOP_THREADS];
};

struct test_thread {
	struct test_coop *coop;
	uint32_t tid, counts;
};

static _Thread_local struct test_thread this_thread;

static inline void *test_thread_run(void *thread)
{
	this_thread = *(struct test_thread *)thread;
	this_thread.coop->run(this_thread.coop->arg);
	return NULL;
}

static inline void coop_start(void (*run)(void *), void *arg)
{
	struct test_coop coop = {run, .arg = arg};
	struct test_thread threads[COOP_THREADS];
	pthread_t handles[COOP_THREADS];

	pthread_barrier_init(&coop.barrier, NULL, COOP_THREADS);
	for (uint32_t i = 0; i < COOP_THREADS; i++) {
		threads[i] = (struct test_thread){&coop, .tid = i};
		if (i && pthread_create(&handles[i], NULL, test_thread_run, &threads[i]))
			abort();
	}
	test_thread_run(&threads[0]);
	for (uint32_t i = 1; i < COOP_THREADS; i++)
		pthread_join(handles[i], NULL);
	pthread_barrier_destroy(&coop.barrier);
}

DEV_INLINE uint32_t tid(void)
{
	return this_thread.tid;
}

DEV_INLINE void coop_sync(void)
{
	pthread_barrier_wait(&this_thread.coop->barrier);
}

DEV_INLINE uint32_t coop_count(bool yes)
{
	bool *votes = this_thread.coop->votes[this_thread.counts++ % 2];
	uint32_t count = 0;

	votes[tid()] = yes;
	coop_sync();
	for (uint32_t i = 0; i < COOP_THREADS; i++)
		if (votes[i])
			count++;
	return count;
}

DEV_INLINE uint32_t coop_atomic_add(uint32_t *at, uint32_t n)
{
	return __atomic_fetch_add(at, n, __ATOMIC_RELAXED);
}

DEV_INLINE uint32_t coop_atomic_or(uint32_t *at, uint32_t bits)
{
	return __atomic_fetch_or(at, bits, __ATOMIC_RELAXED);
}

DEV_INLINE void coop_atomic_and(uint32_t *at, uint32_t bits)
{
	__atomic_fetch_and(at, bits, __ATOMIC_RELAXED);
}

DEV_INLINE void coop_atomic_max(uint32_t *at, uint32_t n)
{
	uint32_t was = __atomic_load_n(at, __ATOMIC_RELAXED);

	while (was < n &&
	       !__atomic_compare_exchange_n(at, &was, n, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		continue;
}

#endif
