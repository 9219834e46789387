/* SPDX-License-Identifier: MIT */
/* Gives the caller's `poll` its turns, wherever a call blocks. All of this is each thread's own. */
#ifndef FERRY_UTIL_INTERRUPT_H
#define FERRY_UTIL_INTERRUPT_H

#include <stdbool.h>
#include <time.h>

enum {
	INTERRUPT_MS = 100 /* between polls */
};

struct ferry_group;

/* Names the group whose call this thread is making, or NULL once that has ended. */
void interrupt_set(struct ferry_group *g);

/* For any loop that waits. True if the caller wants to stop, which aborts a whole group. */
bool interrupt_poll(void);

/* When a wait that sleeps should end, in order to poll; by CLOCK_REALTIME. */
struct timespec interrupt_due(void);

/* Runs a function that may block and cannot poll. Another thread runs it, if this one must. */
void interrupt_during(void *(*run)(void *), void *arg);

#endif
