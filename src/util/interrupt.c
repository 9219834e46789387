/* SPDX-License-Identifier: MIT */
#include "util/interrupt.h"
#include "util/clock.h"
#include "util/thread.h"

static _Thread_local struct interrupt current;
static _Thread_local uint64_t polled_ns; /* or when the first wait began; else 0 */

void interrupt_begin(struct interrupt interrupt)
{
	current = interrupt;
	polled_ns = 0;
}

void interrupt_end(void)
{
	current.poll = NULL;
}

bool interrupt_poll(void)
{
	const struct interrupt own = current;
	bool stops;

	if (!own.poll)
		return false;
	if (!polled_ns)
		polled_ns = clock_ns();
	if (clock_ns() - polled_ns < INTERRUPT_MS * NS_PER_MS)
		return false;
	stops = own.poll(own.context);
	/* It may have made a call on another group. */
	current = own;
	polled_ns = clock_ns();
	if (stops && own.stop)
		own.stop(own.owner);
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

	if (!current.poll || thread_start(&thread, "ferry-wait", NULL, run, arg)) {
		run(arg);
		return;
	}
	for (;; interrupt_poll()) {
		struct timespec until = interrupt_due();

		if (!pthread_timedjoin_np(thread, NULL, &until))
			return;
	}
}
