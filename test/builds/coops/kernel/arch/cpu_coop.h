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
#include <stdio.h>
#include <stdlib.h>

enum {
	LANES = 2,
	COOP_THREADS = 2 * LANES, /* a first, a spare, a middle and a last */
	MAX_COOP_THREADS = COOP_THREADS,
};

#define AFTER_READS_STORE (getenv("TEST_RELAXED") ? __ATOMIC_RELAXED : __ATOMIC_RELEASE)
#define AFTER_READS_ADD (getenv("TEST_RELAXED") ? __ATOMIC_RELAXED : __ATOMIC_ACQ_REL)

struct test_coop {
	void (*run)(void *);
	void *arg;
	pthread_barrier_t barrier, warp_barriers[COOP_THREADS / LANES];
	/* Counts alternate between these, so one barrier each keeps them apart. */
	bool votes[2][COOP_THREADS];
	uint64_t lane_values[2][COOP_THREADS];
};

struct test_thread {
	struct test_coop *coop;
	uint32_t tid, counts, swaps;
};

static _Thread_local struct test_thread this_thread;

static inline void *test_thread_run(void *thread)
{
	this_thread = *(struct test_thread *)thread;
	this_thread.coop->run(this_thread.coop->arg);
	return NULL;
}

static inline void test_coop_run(void (*run)(void *), void *arg)
{
	struct test_coop coop = {run, .arg = arg};
	struct test_thread threads[COOP_THREADS];
	pthread_t handles[COOP_THREADS];

	pthread_barrier_init(&coop.barrier, NULL, COOP_THREADS);
	for (uint32_t i = 0; i < COOP_THREADS / LANES; i++)
		pthread_barrier_init(&coop.warp_barriers[i], NULL, LANES);
	for (uint32_t i = 0; i < COOP_THREADS; i++) {
		threads[i] = (struct test_thread){&coop, .tid = i};
		if (i && pthread_create(&handles[i], NULL, test_thread_run, &threads[i]))
			abort();
	}
	test_thread_run(&threads[0]);
	for (uint32_t i = 1; i < COOP_THREADS; i++)
		pthread_join(handles[i], NULL);
	pthread_barrier_destroy(&coop.barrier);
	for (uint32_t i = 0; i < COOP_THREADS / LANES; i++)
		pthread_barrier_destroy(&coop.warp_barriers[i]);
}

/* Says once that a path has been taken. Only that print orders any threads. */
#define PATH_NOTE(name, is_taken)                                                                  \
	do {                                                                                       \
		static bool is_noted;                                                              \
                                                                                                   \
		if ((is_taken) && !__atomic_exchange_n(&is_noted, true, __ATOMIC_RELAXED))         \
			fputs("path: " name "\n", stderr);                                         \
	} while (0)

/* A macro, since only src/cpu/cpu.c knows its `coop`. races.sh asks for each of these paths. */
#define coop_start(run, coop)                                                                      \
	do {                                                                                       \
		const struct kernel_args *a = (coop)->args;                                        \
		const bool dispatches = kernel_of(a) == KERNEL_DISPATCH && a->call.moves;          \
		const bool combines = kernel_of(a) == KERNEL_COMBINE;                              \
		const bool stamps = a->schedule.stamped_sends;                                     \
		const bool has_peers = comm_of(a)->local_ranks > 1;                                \
		const struct shmem *s = &(coop)->shmem;                                            \
                                                                                                   \
		test_coop_run(run, coop);                                                          \
		PATH_NOTE("lone", kernel_of(a) == KERNEL_LONE_DISPATCH);                           \
		PATH_NOTE("short", dispatches && a->schedule.chain == CHAIN_SHORT);                \
		PATH_NOTE("long", dispatches && a->schedule.chain == CHAIN_LONG);                  \
		PATH_NOTE("boxed", stamps && s->most_tokens <= a->chunk.box_tokens);               \
		PATH_NOTE("tagged", stamps && s->most_tokens > a->chunk.box_tokens);               \
		PATH_NOTE("tagged-offer", a->schedule.stamped_offer);                              \
		PATH_NOTE("direct", combines && s->most_tokens - 1 < a->chunk.direct_tokens);      \
		PATH_NOTE("staged",                                                                \
			  combines &&has_peers && s->most_tokens > a->chunk.direct_tokens);        \
		PATH_NOTE("sparse", combines && a->schedule.headers_ride &&                        \
					    s->most_tokens > a->chunk.direct_tokens);              \
		PATH_NOTE("offer",                                                                 \
			  dispatches && s->in_place_peers & ~(1U << comm_of(a)->local_rank));      \
		PATH_NOTE("loan", combines && s->in_place_peers);                                  \
	} while (0)

DEV_INLINE uint32_t tid(void)
{
	return this_thread.tid;
}

DEV_INLINE void coop_sync(void)
{
	pthread_barrier_wait(&this_thread.coop->barrier);
}

DEV_INLINE void warp_sync(void)
{
	pthread_barrier_wait(&this_thread.coop->warp_barriers[tid() / LANES]);
}

/* Returns the other lane's value. */
static inline uint64_t test_lanes_swap(uint64_t value)
{
	uint64_t *values = this_thread.coop->lane_values[this_thread.swaps++ % 2];

	values[tid()] = value;
	warp_sync();
	return values[tid() ^ 1];
}

DEV_INLINE uint32_t warp_bits(uint32_t bits)
{
	return bits | (uint32_t)test_lanes_swap(bits);
}

DEV_INLINE void warp_match(const uint32_t *keys, uint32_t n, uint32_t *same)
{
	const uint32_t lane = tid() % LANES;
	uint32_t all[32];

	for (uint32_t i = 0; i < n; i += LANES) {
		all[i + lane] = keys[i / LANES];
		all[i + !lane] = (uint32_t)test_lanes_swap(keys[i / LANES]);
	}
	for (uint32_t i = lane; i < n; i += LANES) {
		same[i / LANES] = 0;
		for (uint32_t other = 0; other < n; other++)
			same[i / LANES] |= (uint32_t)(all[other] == all[i]) << other;
	}
}

DEV_INLINE uint64_t warp_sum_through(uint64_t n)
{
	uint64_t other = test_lanes_swap(n);

	return tid() % LANES ? n + other : n;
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

DEV_INLINE void coop_atomic_max(uint32_t *at, uint32_t n)
{
	uint32_t was = __atomic_load_n(at, __ATOMIC_RELAXED);

	while (was < n &&
	       !__atomic_compare_exchange_n(at, &was, n, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		continue;
}

#endif
