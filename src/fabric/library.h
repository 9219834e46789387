/* SPDX-License-Identifier: MIT */
/* libfabric, found at run time: one binary takes the site's, and a single node needs none. */
#ifndef FERRY_FABRIC_LIBRARY_H
#define FERRY_FABRIC_LIBRARY_H

#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <stdbool.h>

/* All else is reached through the objects that these return. */
#define LIBRARY_CALLS(X)                                                                           \
	X(fi_version)                                                                              \
	X(fi_getinfo) X(fi_dupinfo) X(fi_freeinfo) X(fi_fabric) X(fi_strerror) X(fi_tostr)

struct library {
#define LIBRARY_FIELD(name) __typeof__(name) *(name);
	LIBRARY_CALLS(LIBRARY_FIELD)
	uint32_t api; /* the version to ask for */
	const char *path;
};

extern struct library library;

/* Ranks may be threads, and providers keep state for the whole process: set up one at a time. */
extern pthread_mutex_t library_lock;

int library_load(void);

/* Whether libfabric has read its variables, for ferry or for anything else in this process. */
bool library_has_started(void);

#endif
