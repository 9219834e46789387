/* SPDX-License-Identifier: MIT */
/*
 * What a proxy thread does after a fruitless poll. With a core to itself it spins, since a system
 * call can cost more than a round trip, and it stays awake through the gaps of a running model.
 * While other threads want its core, and after a long silence, it waits as any host thread does.
 * If they go on wanting it, it lets the scheduler move it: leases do not show other programs'
 * threads, or the proxies of a container that has its own network.
 */
#ifndef FERRY_PROXY_REST_H
#define FERRY_PROXY_REST_H

#include "util/clock.h"
#include "util/cpus.h"
#include <stdbool.h>
#include <sys/resource.h>

enum {
	SPIN_NS = 200000, /* between offers of the core */
	AWAKE_MS = 100,
	CROWDED_LOOKS = 16, /* in a row, which a passing thread does not cause */
};

struct rest {
	uint64_t since_ns, looked_ns;
	uint64_t waits; /* since the last work */
	long switches;
	uint32_t crowded_looks;
	hwloc_const_bitmap_t refuge; /* the CPUs to move to, until it has */
	bool idle, crowded;
};

/* A yield that finds a taker counts as a forced switch, as a preemption does. */
static inline void rest_look(struct rest *r, uint64_t now_ns)
{
	struct rusage usage = {0};

	sched_yield();
	getrusage(RUSAGE_THREAD, &usage);
	r->crowded = usage.ru_nivcsw != r->switches;
	r->switches = usage.ru_nivcsw;
	r->looked_ns = now_ns;
	if (!r->crowded) {
		r->crowded_looks = 0;
	} else if (r->refuge && ++r->crowded_looks == CROWDED_LOOKS) {
		thread_move_to(r->refuge);
		r->refuge = NULL;
	}
}

static inline void rest_after(struct rest *r, bool worked)
{
	uint64_t now_ns;
	bool awake;

	if (worked) {
		r->idle = false;
		return;
	}
	now_ns = clock_ns();
	if (!r->idle) {
		r->idle = true;
		r->since_ns = now_ns;
		r->waits = 0;
		/* Work puts the next offer off, but not the end of a crowded spell. */
		r->looked_ns = r->crowded ? r->looked_ns : now_ns;
	}
	awake = r->waits < IDLE_YIELDS && now_ns - r->since_ns < AWAKE_MS * NS_PER_MS;
	if (awake && now_ns - r->looked_ns >= SPIN_NS)
		rest_look(r, now_ns);
	else if (r->crowded || !awake)
		clock_idle(++r->waits);
	else
		clock_pause();
}

#endif
