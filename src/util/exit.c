/* SPDX-License-Identifier: MIT */
#include "util/exit.h"
#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct running *all;

static void all_stop(void)
{
	pthread_mutex_lock(&lock);
	for (struct running *r = all; r; r = r->next)
		r->warn(r);
	for (; all; all = all->next)
		all->stop(all);
	pthread_mutex_unlock(&lock);
}

/* A child has none of its parent's threads. */
static void all_forget(void)
{
	all = NULL;
	pthread_mutex_init(&lock, NULL);
}

static void handlers_install(void)
{
	pthread_atfork(NULL, NULL, all_forget);
	atexit(all_stop);
}

void running_add(struct running *r, pthread_once_t *once)
{
	pthread_once(once, handlers_install);
	pthread_mutex_lock(&lock);
	r->next = all;
	all = r;
	pthread_mutex_unlock(&lock);
}

void running_drop(struct running *r)
{
	struct running **at = &all;

	pthread_mutex_lock(&lock);
	while (*at && *at != r)
		at = &(*at)->next;
	if (*at)
		*at = r->next;
	pthread_mutex_unlock(&lock);
}
