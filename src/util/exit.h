/* SPDX-License-Identifier: MIT */
/*
 * Threads that an exit must stop. A process may exit without destroying its groups, while peers
 * still await its last writes, its profile is unwritten, and libfabric is about to unload.
 */
#ifndef FERRY_UTIL_EXIT_H
#define FERRY_UTIL_EXIT_H

#include <pthread.h>

struct running {
	struct running *next;
	/* An exit calls the first for all, and only then the second, which may wait. */
	void (*warn)(struct running *r);
	void (*stop)(struct running *r);
};

/*
 * Exit handlers run in reverse, so add a thread only after the libraries that it calls are loaded.
 * Each kind of thread has its own `once`, and with that a handler that is late enough.
 */
void running_add(struct running *r, pthread_once_t *once);

/* Returns once no exit is at work on `r`, which need not have been added. */
void running_drop(struct running *r);

#endif
