/* SPDX-License-Identifier: MIT */
#ifndef FERRY_UTIL_THREAD_H
#define FERRY_UTIL_THREAD_H

#include <pthread.h>
#include <stdint.h>

/* Starts a named thread that takes no signals. `attr` may be NULL. */
int thread_start(pthread_t *thread, const char *name, const pthread_attr_t *attr,
		 void *(*run)(void *), void *arg);

/* A condition on clock_ns()'s clock, and a wait on it that lasts no longer than `ns`. */
void thread_condition_init(pthread_cond_t *condition);
void thread_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t ns);

#endif
