/* SPDX-License-Identifier: MIT */
/*
 * A robust mutex in each host window, which the kernel marks when its holder dies. Unlike a pidfd
 * or a socket, it needs no file, no common process namespace, and is not kept alive by a child.
 */
#include "health/watchdog.h"
#include <errno.h>

static_assert(sizeof(pthread_mutex_t) <= sizeof(((struct host_ctrl *)0)->presence), "a mutex fits");

static pthread_mutex_t *mutex_of(const struct host_ctrl *ctrl)
{
	return (pthread_mutex_t *)ctrl->presence;
}

void presence_init(struct host_ctrl *own)
{
	pthread_mutexattr_t attr;

	pthread_mutexattr_init(&attr);
	pthread_mutexattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attr, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(mutex_of(own), &attr);
	pthread_mutexattr_destroy(&attr);
}

void presence_hold(struct host_ctrl *own)
{
	pthread_mutex_lock(mutex_of(own));
}

void presence_release(struct host_ctrl *own)
{
	pthread_mutex_unlock(mutex_of(own));
}

/* For a local peer that has had a heartbeat, and so has taken its mutex. */
bool presence_has_ended(const struct host_ctrl *neighbour)
{
	int err = pthread_mutex_trylock(mutex_of(neighbour));

	/* It stays free, so that the next local peer finds the same. */
	if (err == EOWNERDEAD)
		pthread_mutex_consistent(mutex_of(neighbour));
	if (err && err != EOWNERDEAD)
		return false;
	pthread_mutex_unlock(mutex_of(neighbour));
	return true;
}
