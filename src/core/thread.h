/* SPDX-License-Identifier: MIT */
#ifndef FERRY_CORE_THREAD_H
#define FERRY_CORE_THREAD_H

#include <pthread.h>

/* Starts a named thread that takes no signals. Without `cpus` it has the caller's. */
int thread_start(pthread_t *thread, const char *name, const cpu_set_t *cpus, void *(*run)(void *),
		 void *arg);

#endif
