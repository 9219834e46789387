/* SPDX-License-Identifier: MIT */
#include "util/thread.h"
#include "util/clock.h"
#include "util/error.h"
#include <signal.h>
#include <string.h>

int thread_start(pthread_t *thread, const char *name, const pthread_attr_t *attr,
		 void *(*run)(void *), void *arg)
{
	sigset_t all, callers;
	int err;

	/* The program's signals are for the program's threads. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &callers);
	err = pthread_create(thread, attr, run, arg);
	pthread_sigmask(SIG_SETMASK, &callers, NULL);
	if (err)
		return error_set(err, "cannot start the thread %s: %s", name, strerror(err));
	pthread_setname_np(*thread, name);
	return 0;
}

void thread_condition_init(pthread_cond_t *condition)
{
	pthread_condattr_t attr;

	pthread_condattr_init(&attr);
	pthread_condattr_setclock(&attr, CLOCK_MONOTONIC);
	pthread_cond_init(condition, &attr);
	pthread_condattr_destroy(&attr);
}

void thread_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t ns)
{
	const uint64_t second = 1000 * NS_PER_MS, until_ns = clock_ns() + ns;

	pthread_cond_timedwait(
		condition, lock,
		&(struct timespec){(time_t)(until_ns / second), (long)(until_ns % second)});
}
