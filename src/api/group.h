/* SPDX-License-Identifier: MIT */
/* A group. Only this layer sees the whole of it, and it hands each layer below its own part. */
#ifndef FERRY_API_GROUP_H
#define FERRY_API_GROUP_H

#include "api/budget.h"
#include "api/meeting.h"
#include "health/health.h"
#include "setup/comm.h"
#include "util/interrupt.h"

/* Calls that have had a launch, and still need another. */
struct open_calls {
	uint32_t last_id, last_channel;
	uint32_t ids[CHANNELS]; /* or 0 */
	struct kernel_args args[CHANNELS];
	bool paused; /* a route has announced a dispatch, which has yet to come */
	struct kernel_args announced;
};

static inline bool has_open_call(const struct open_calls *open)
{
	return open->ids[0] || open->ids[1] || open->paused;
}

struct ferry_group {
	struct comm *comm;
	struct proxy *proxy; /* NULL without rails */
	struct health health;
	struct profile *profile; /* or NULL */
	struct sm_budget budget;
	uint32_t forks; /* that had led to the process that made it */

	pthread_mutex_t admitting; /* one at a time, beside the calls */
	pthread_mutex_t lock;	   /* one call at a time; guards the rest */
	struct open_calls open;
	struct meetings meetings;
};

/* Creates one for a caller that has read the settings itself, and got `err`. */
int group_create(const struct ferry_opts *opts, const struct settings *settings, int err,
		 struct ferry_group **out);

/* The same, alone, in a place of the charter's group. */
int group_join(const struct ferry_opts *opts, const struct settings *settings,
	       const struct charter *charter, struct ferry_group **out);

/* masks.c. Neither takes the lock. */
int mask_launch(struct ferry_group *g, uint32_t rank, void *stream);
int masks_reset(struct ferry_group *g, bool patient, void *stream);

/* Waits for all work on the rank's GPU, and polls meanwhile. */
int group_drain(struct ferry_group *g);

static inline int group_launch(const struct ferry_group *g, struct kernel_args *args, void *stream)
{
	transport_aim(&args->transport);
	return g->comm->device->ops->launch(g->comm->device, args, stream);
}

/*
 * guard.c: who may use a group. Every public call starts with the check, which refuses NULL, and a
 * group that a parent process made. A thread that has entered has the lock, and polls as it blocks.
 */
void group_guard(struct ferry_group *g);
int group_check(const struct ferry_group *g);
int group_enter(struct ferry_group *g);
void group_leave(struct ferry_group *g);
struct interrupt group_interrupt(struct ferry_group *g);

#endif
