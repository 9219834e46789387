/* SPDX-License-Identifier: MIT */
/* The primitives of kernel/arch.h on a CPU. */
#ifndef FERRY_KERNEL_ARCH_CPU_H
#define FERRY_KERNEL_ARCH_CPU_H

#include "kernel/arch/cpu_coop.h"
#include "proto/box.h"
#include "proto/host_window.h"
#include "util/clock.h"
#include "util/interrupt.h"
#include <string.h>

#define UNROLL
#define ROLLED

enum {
	QUICK_SPINS = 1,      /* of a wait, before it keeps any time */
	QUICK_FETCHES = 1,    /* from a box, before they wait */
	SPINS_PER_TIMING = 1, /* of a wait, for the profile */
	CALLS_PER_REPORT = 1, /* of progress, where no proxy needs it */
	SPINS_PER_CHECK = 8,  /* of a wait, for failures and masks */
	LOG_WAIT_NS = 1, /* for the host to log a failure: here the caller does, as it returns */
};

/* A CPU rank's launches do not overlap. */
DEV_INLINE void stream_await(void)
{
}

DEV_INLINE void stream_release(void)
{
}

DEV_INLINE uint64_t load_acquire_sys(const uint64_t *at)
{
	return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}

DEV_INLINE void store_release_sys(uint64_t *at, uint64_t value)
{
	__atomic_store_n(at, value, __ATOMIC_RELEASE);
}

DEV_INLINE void store_release_gpu(uint64_t *at, uint64_t value)
{
	__atomic_store_n(at, value, __ATOMIC_RELEASE);
}

DEV_INLINE uint64_t add_acq_rel_gpu(uint64_t *at, uint64_t n)
{
	return __atomic_fetch_add(at, n, __ATOMIC_ACQ_REL);
}

DEV_INLINE uint64_t load_relaxed_gpu(const uint64_t *at)
{
	return __atomic_load_n(at, __ATOMIC_RELAXED);
}

DEV_INLINE void add_relaxed_gpu(uint64_t *at, uint64_t n)
{
	__atomic_fetch_add(at, n, __ATOMIC_RELAXED);
}

DEV_INLINE bool cas_relaxed_gpu(uint64_t *at, uint64_t was, uint64_t value)
{
	return __atomic_compare_exchange_n(at, &was, value, false, __ATOMIC_RELAXED,
					   __ATOMIC_RELAXED);
}

DEV_INLINE uint64_t max_relaxed_gpu(uint64_t *at, uint64_t value)
{
	uint64_t was = load_relaxed_gpu(at);

	while (was < value && !cas_relaxed_gpu(at, was, value))
		was = load_relaxed_gpu(at);
	return was;
}

DEV_INLINE void store_after_reads_sys(uint64_t *at, uint64_t value)
{
	__atomic_store_n(at, value, AFTER_READS_STORE);
}

DEV_INLINE uint64_t add_after_reads_gpu(uint64_t *at, uint64_t n)
{
	return __atomic_fetch_add(at, n, AFTER_READS_ADD);
}

DEV_INLINE struct cell_pair pair_load(const uint64_t *at)
{
	return (struct cell_pair){load_relaxed_gpu(at), load_relaxed_gpu(at + 1)};
}

DEV_INLINE void pair_store(uint64_t *at, uint32_t stamp, uint32_t first, uint32_t second)
{
	__atomic_store_n(at, cell_of(stamp, first), __ATOMIC_RELAXED);
	__atomic_store_n(at + 1, cell_of(stamp, second), __ATOMIC_RELAXED);
}

/* The stores release by themselves. */
DEV_INLINE void desc_fence(void)
{
}

DEV_INLINE void store_fenced_sys(uint64_t *at, uint64_t value)
{
	store_release_sys(at, value);
}

DEV_INLINE void desc_store(struct desc *to, struct desc d)
{
	store_release_sys(&to->range, d.range);
	store_release_sys(&to->seal, d.seal);
}

DEV_INLINE void spin_idle(uint32_t spins)
{
	interrupt_poll();
	clock_idle(spins);
}

/* A CPU rank's call returns its failure instead. */
DEV_INLINE void device_trap(uint32_t turn)
{
	(void)turn;
}

DEV_INLINE uint32_t vote(bool yes, uint32_t n)
{
	return (uint32_t)yes << n;
}

DEV_INLINE uint32_t bits_below(uint32_t n)
{
	return (uint32_t)((UINT64_C(1) << n) - 1);
}

DEV_INLINE uint32_t bit_count(uint32_t bits)
{
	return (uint32_t)__builtin_popcount(bits);
}

DEV_INLINE uint32_t lowest_bit(uint32_t bits)
{
	return (uint32_t)__builtin_ctz(bits);
}

DEV_INLINE uint32_t highest_bit(uint32_t bits)
{
	return 31 - (uint32_t)__builtin_clz(bits);
}

DEV_INLINE uint32_t bits_of(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

DEV_INLINE float quotient_of(float a, float b)
{
	return a / b;
}

DEV_INLINE float float_of(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

#endif
