/* SPDX-License-Identifier: MIT */
/*
 * The proxies that run. A process may exit without destroying its groups, while peers still await
 * its last writes and libfabric is about to unload, so an exit handler stops them first.
 */
#ifndef FERRY_PROXY_EXIT_H
#define FERRY_PROXY_EXIT_H

struct running {
	struct running *next;
	/* An exit calls the first for all, and only then the second, which may wait. */
	void (*warn)(struct running *r);
	void (*stop)(struct running *r);
};

/* Only after libfabric is loaded: exit handlers run in reverse. */
void running_add(struct running *r);

/* Returns once no exit is at work on `r`, which need not have been added. */
void running_drop(struct running *r);

#endif
