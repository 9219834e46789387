/* SPDX-License-Identifier: MIT */
/* A group serves the process that made it, one call at a time. */
#include "api/group.h"
#include "util/error.h"

/* Tells a child from its parent without a system call. Only a child's one thread changes it. */
static uint32_t forks;

static void fork_count(void)
{
	forks++;
}

static void forks_watch(void)
{
	pthread_atfork(NULL, NULL, fork_count);
}

void group_guard(struct ferry_group *g)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_mutexattr_t attr;

	pthread_once(&once, forks_watch);
	g->forks = forks;
	pthread_mutexattr_init(&attr);
	pthread_mutexattr_settype(&attr, PTHREAD_MUTEX_ERRORCHECK);
	pthread_mutex_init(&g->lock, &attr);
	pthread_mutex_init(&g->admitting, &attr);
	pthread_mutexattr_destroy(&attr);
}

int group_check(const struct ferry_group *g)
{
	if (!g)
		return error_set(EINVAL, "the group is NULL");
	if (g->forks != forks)
		return error_set(EPERM,
				 "this process is a forked child, and the group is its "
				 "parent's: a child has neither its windows nor its threads");
	return 0;
}

static void group_stop(void *health)
{
	health_abort(health);
}

struct interrupt group_interrupt(struct ferry_group *g)
{
	const struct ferry_opts *opts = &g->comm->config.opts;

	return (struct interrupt){opts->poll, opts->poll_context, group_stop, &g->health};
}

int group_enter(struct ferry_group *g)
{
	if (pthread_mutex_lock(&g->lock))
		return error_set(EDEADLK, "this thread is inside a call of the group already, as "
					  "when a signal's handler has interrupted one");
	interrupt_begin(group_interrupt(g));
	return 0;
}

void group_leave(struct ferry_group *g)
{
	interrupt_end();
	pthread_mutex_unlock(&g->lock);
}
