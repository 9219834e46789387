/* SPDX-License-Identifier: MIT */
/* The kernels' vocabulary on a CPU: a coop is one thread, with one thread. */
#ifndef FERRY_KERNEL_ARCH_CPU_H
#define FERRY_KERNEL_ARCH_CPU_H

#include "proto/host_window.h"
#include "util/clock.h"
#include "util/interrupt.h"
#include <string.h>

#define DEV_NOINLINE static __attribute__((noinline))
#define UNROLL
#define ROLLED

enum {
	COOP_THREADS = 1,
	BLOCK_THREADS = 1,
	SPINS_PER_TIMING = 1, /* of a wait, for the profile */
	CALLS_PER_REPORT = 1, /* of progress, where no proxy needs it */
	SPINS_PER_CHECK = 8,
	LOG_WAIT_NS = 1, /* for the host to log a failure: here the caller does, as it returns */
};

DEV_INLINE uint32_t tid(void)
{
	return 0;
}

DEV_INLINE void coop_sync(void)
{
}

/* A barrier that counts the threads for which `yes` holds. */
DEV_INLINE void warp_converge(void)
{
}

DEV_INLINE uint32_t coop_count(bool yes)
{
	return yes;
}

/* Between the threads of one coop. The first two return the old value. */
DEV_INLINE uint32_t coop_atomic_add(uint32_t *at, uint32_t n)
{
	return (*at += n) - n;
}

DEV_INLINE uint32_t coop_atomic_or(uint32_t *at, uint32_t bits)
{
	uint32_t old = *at;

	*at |= bits;
	return old;
}

DEV_INLINE void coop_atomic_and(uint32_t *at, uint32_t bits)
{
	*at &= bits;
}

/* All threads. A barrier must follow. */
DEV_INLINE void coop_clear(uint32_t *at, uint32_t n)
{
	memset(at, 0, n * sizeof(*at));
}

DEV_INLINE void coop_atomic_max(uint32_t *at, uint32_t n)
{
	*at = MAX(*at, n);
}

/* Between the coops of one rank: acquires and releases, and returns the old value. */
DEV_INLINE uint64_t add_acq_rel_gpu(uint64_t *counter, uint64_t n)
{
	return __atomic_fetch_add(counter, n, __ATOMIC_ACQ_REL);
}

DEV_INLINE void store_release_gpu(uint64_t *counter, uint64_t value)
{
	__atomic_store_n(counter, value, __ATOMIC_RELEASE);
}

/* For a number that vouches at most for what was read before, as store_relaxed_sys() does. */
DEV_INLINE uint64_t increment_relaxed_gpu(uint64_t *counter)
{
	return add_acq_rel_gpu(counter, 1);
}

DEV_INLINE bool cas_relaxed_gpu(uint64_t *counter, uint64_t was, uint64_t value)
{
	return __atomic_compare_exchange_n(counter, &was, value, false, __ATOMIC_RELAXED,
					   __ATOMIC_RELAXED);
}

/* For statistics: these three order nothing. The last returns the old value. */
DEV_INLINE uint64_t load_relaxed_gpu(const uint64_t *counter)
{
	return __atomic_load_n(counter, __ATOMIC_RELAXED);
}

DEV_INLINE void add_relaxed_gpu(uint64_t *counter, uint64_t n)
{
	__atomic_fetch_add(counter, n, __ATOMIC_RELAXED);
}

DEV_INLINE uint64_t max_relaxed_gpu(uint64_t *counter, uint64_t value)
{
	uint64_t was = load_relaxed_gpu(counter);

	while (was < value && !cas_relaxed_gpu(counter, was, value))
		was = load_relaxed_gpu(counter);
	return was;
}

/* Between ranks, and with the proxy. */
DEV_INLINE uint64_t load_acquire_sys(const uint64_t *flag)
{
	return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

DEV_INLINE void store_release_sys(uint64_t *flag, uint64_t value)
{
	__atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

/* For a flag that vouches for no write, and need not follow any. */
DEV_INLINE void store_relaxed_sys(uint64_t *flag, uint64_t value)
{
	store_release_sys(flag, value);
}

/* These two release, and store the words in any order. A GPU fences while it awaits the address. */
DEV_INLINE void fence_sys(void)
{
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

/* Ends the device's context. A CPU rank's call returns its failure instead. */
DEV_INLINE void device_trap(uint32_t turn)
{
	(void)turn;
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

DEV_INLINE float float_of(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

#endif
