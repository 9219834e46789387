/* SPDX-License-Identifier: MIT */
/* Gives the caller's `poll` its turns, wherever a call blocks. All of this is each thread's own. */
#ifndef FERRY_UTIL_INTERRUPT_H
#define FERRY_UTIL_INTERRUPT_H

#include <ferry.h>
#include <stdbool.h>
#include <time.h>

enum {
	INTERRUPT_MS = 100 /* between polls */
};

struct interrupt {
	ferry_poll_fn *poll; /* or NULL */
	void *context;
	/* Optional: ends the waits of whatever is blocked, once the caller wants to stop. */
	void (*stop)(void *owner);
	void *owner;
};

/* These two surround a call that may block. */
void interrupt_begin(struct interrupt interrupt);
void interrupt_end(void);

/* For any loop that waits. True if the caller wants to stop. */
bool interrupt_poll(void);

/* When a wait that sleeps should end, in order to poll; by CLOCK_REALTIME. */
struct timespec interrupt_due(void);

/* Runs a function that may block and cannot poll. Another thread runs it, if this one must. */
void interrupt_during(void *(*run)(void *), void *arg);

#endif
