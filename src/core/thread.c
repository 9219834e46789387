/* SPDX-License-Identifier: MIT */
#include "core/thread.h"
#include "core/error.h"
#include <signal.h>
#include <string.h>

int thread_start(pthread_t *thread, const char *name, const cpu_set_t *cpus, void *(*run)(void *),
		 void *arg)
{
	pthread_attr_t attr;
	sigset_t all, callers;
	int err;

	pthread_attr_init(&attr);
	if (cpus)
		pthread_attr_setaffinity_np(&attr, sizeof(*cpus), cpus);
	/* The program's signals are for the program's threads. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &callers);
	err = pthread_create(thread, &attr, run, arg);
	pthread_sigmask(SIG_SETMASK, &callers, NULL);
	pthread_attr_destroy(&attr);
	if (err)
		return error_set(err, "cannot start the thread %s: %s", name, strerror(err));
	pthread_setname_np(*thread, name);
	return 0;
}
