/* SPDX-License-Identifier: MIT */
#include "util/interrupt.h"
#include "api/group.h"
#include "util/clock.h"
#include "util/thread.h"

static _Thread_local struct blocked {
	struct ferry_group *group; /* NULL if it has no `poll` */
	uint64_t since_ns;	   /* the last poll, or the first wait; else 0 */
} blocked;

void interrupt_set(struct ferry_group *g)
{
	blocked = (struct blocked){.group = g && g->opts.poll ? g : NULL};
}

bool interrupt_poll(void)
{
	struct ferry_group *g = blocked.group;
	bool stops;

	if (!g)
		return false;
	if (!blocked.since_ns)
		blocked.since_ns = clock_ns();
	if (clock_ns() - blocked.since_ns < INTERRUPT_MS * NS_PER_MS)
		return false;
	stops = g->opts.poll(g->opts.poll_context);
	/* It may have called another group. */
	blocked = (struct blocked){g, clock_ns()};
	if (stops && g->watch)
		ferry_group_abort(g);
	return stops;
}

struct timespec interrupt_due(void)
{
	const long second = 1000 * NS_PER_MS;
	struct timespec due;

	clock_gettime(CLOCK_REALTIME, &due);
	due.tv_nsec += INTERRUPT_MS * (long)NS_PER_MS;
	due.tv_sec += due.tv_nsec / second;
	due.tv_nsec %= second;
	return due;
}

void interrupt_during(void *(*run)(void *), void *arg)
{
	pthread_t thread;

	if (!blocked.group || thread_start(&thread, "ferry-wait", NULL, run, arg)) {
		run(arg);
		return;
	}
	for (;; interrupt_poll()) {
		struct timespec until = interrupt_due();

		if (!pthread_timedjoin_np(thread, NULL, &until))
			return;
	}
}
