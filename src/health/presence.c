/* SPDX-License-Identifier: MIT */
#include "health/presence.h"
#include <errno.h>
#include <pthread.h>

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

bool presence_has_ended(const struct host_ctrl *peer)
{
	int err = pthread_mutex_trylock(mutex_of(peer));

	/* It stays free, so that the next local peer finds the same. */
	if (err == EOWNERDEAD)
		pthread_mutex_consistent(mutex_of(peer));
	if (err && err != EOWNERDEAD)
		return false;
	pthread_mutex_unlock(mutex_of(peer));
	return true;
}
