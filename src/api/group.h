/* SPDX-License-Identifier: MIT */
/* A group, as the files of core/ share it. */
#ifndef FERRY_API_GROUP_H
#define FERRY_API_GROUP_H

#include "plan/rank_map.h"
#include "proto/device.h"
#include "setup/host_info.h"
#include "setup/net.h"
#include "util/hash.h"
#include "util/log.h"
#include "util/share.h"
#include <pthread.h>

struct ferry_group {
	struct ferry_opts opts; /* variables have filled in only the timeout and the SMs */
	struct settings settings;
	struct log log;
	struct device *device;
	struct net wire;
	struct proxy *proxy; /* NULL without wires */
	struct watchdog *watch;
	struct profile *profile; /* or NULL */
	struct host_info *homes; /* [ranks] */

	struct dev_comm view;
	struct rank_map nodes;
	uint32_t machine, machines;	/* this rank's is named by its first rank */
	uint32_t most_sms, cache_bytes; /* its share of the device's */
	uint32_t sms;			/* of those, for a call; see group_sms() */
	struct ferry_group *next;	/* in budget.c's list */
	uint32_t key;	    /* of the node layout: a route is good in any group with the same */
	uint64_t tables_at; /* in the device window */
	uint64_t buffers_at, buffers_bytes; /* of the links, in the device window or the far one */
	uint64_t masks_at;
	uint32_t buffers; /* of both windows */
	char *near, *far; /* the sharers' windows; the far ones at the host's addresses */
	pthread_mutex_t error_lock;
	uint32_t forks; /* that had led to the process that made it */

	pthread_mutex_t lock; /* one call at a time; guards the rest */
	uint32_t calls_opened;
	uint32_t open_id[CHANNELS]; /* or 0 */
	struct kernel_args open[CHANNELS];
	bool paused; /* a route has announced a dispatch, which has yet to come */
	struct kernel_args announced;
};

static inline char *group_far(const struct ferry_group *g)
{
	return g->far + g->view.p2p_rank * g->view.host_layout.bytes;
}

static inline struct host_ctrl *group_ctrl(const struct ferry_group *g)
{
	return (struct host_ctrl *)group_far(g);
}

/* It changes as other groups come and go. Relaxed: any of its values will do for a call. */
static inline uint32_t group_sms(const struct ferry_group *g)
{
	return __atomic_load_n(&g->sms, __ATOMIC_RELAXED);
}

/* This rank's send buffers and receive buffers, at the addresses that the fabric is given. */
static inline char *group_buffers(const struct ferry_group *g)
{
	return g->buffers_at +
	       (g->wire.direct ? g->near + g->view.p2p_rank * g->view.near_bytes : group_far(g));
}

/* Hands out consecutive, aligned pieces of a region: returns the offset of the next `bytes`. */
static inline uint64_t carve(uint64_t *end, uint64_t bytes)
{
	uint64_t at = *end;

	*end += ROUND_UP(bytes, LINE_BYTES);
	return at;
}

/*
 * group.c: create, for a caller that has read the settings and got `err`. Without `proxied`, the
 * rails are connected and left to the caller. A gather allocates *all, even if it fails.
 */
int group_open(const struct ferry_opts *opts, struct settings *s, int err, bool proxied,
	       struct ferry_group **out);
int group_gather(const struct ferry_group *g, const void *mine, size_t bytes, void **all);

/*
 * guard.c: who may use a group. Every public call starts with the check, which refuses NULL, and a
 * group that a parent process made. A thread that has entered has the lock, and polls as it blocks.
 */
void group_guard(struct ferry_group *g);
int group_check(const struct ferry_group *g);
int group_enter(struct ferry_group *g);
void group_leave(struct ferry_group *g);

/* budget.c: shares a GPU among the process's groups. Leaving accepts one that has not joined. */
void budget_join(struct ferry_group *g);
void budget_leave(struct ferry_group *g);

/* window.c: lays out the rank's windows, then makes them, then shares them with its node. */
int window_plan(struct ferry_group *g);
int window_create(struct ferry_group *g, int fds[SHARE_FILES]);
int window_attach(struct ferry_group *g, uint32_t p2p_rank, const int fds[SHARE_FILES]);
int window_finish(struct ferry_group *g);

/* A budget that would give larger buffers this size, or 0 if none would. */
uint64_t window_budget_for(const struct ferry_group *g, uint64_t buffer_bytes);

/* route.c: checks a route's shape, and a description that it turns into the kernels' form. */
int route_check_shape(uint32_t tokens, uint32_t experts, uint32_t topk);
int route_check_width(const char *name, uint32_t bytes);
int route_describe(const struct ferry_group *g, const struct ferry_route *from,
		   struct kernel_args *call);
int route_check_contents(const struct ferry_group *g, const struct kernel_args *call);

/*
 * geometry.c: cuts a call's rows into chunks. Before that, a combine may find room for its new
 * weights in the header. The share is that of tokens that name one of `places`, with even routing.
 */
bool chunking_fit_weights(const struct ferry_group *g, struct kernel_args *call,
			  uint64_t token_bytes);
int chunking_cut(const struct ferry_group *g, struct kernel_args *call, uint64_t payload_bytes);
double chunking_share(uint32_t places, uint32_t topk);

/* Whether a send half is sure to send all rows. It follows from the shape, so all ranks agree. */
bool chunking_fits_send_half(const struct kernel_args *call);

/* spread.c: cuts the chunks into items for this rank's coops, before a call's first launch. */
void spread_work(const struct ferry_group *g, struct kernel_args *call);

/*
 * fault.c: the group's first failure. A declaration makes one that, unless there is one; finding
 * declares what the kernels or the proxy have met; a check also puts it in words. Any thread may
 * call.
 */
void fault_declare(struct ferry_group *g, struct fault f);
const struct fault *fault_find(struct ferry_group *g);
int fault_check(struct ferry_group *g);
bool fault_is_valid(const struct ferry_group *g, const struct fault *f);

/* lapse.c: -ENOTCONN while the rank is excluded. */
int exclusion_check(const struct ferry_group *g);

/* Whatever keeps the rank's calls from having results. */
static inline int health_check(struct ferry_group *g)
{
	int err = fault_check(g);

	return err ? err : exclusion_check(g);
}

/* describe.c */
extern const char *const call_kind_names[], *const wait_names[];
uint32_t fault_culprit(const struct fault *f);
int fault_describe(const struct ferry_group *g, const struct fault *f);
int fault_bad_id(uint32_t token, int64_t id, uint32_t experts);
int fault_bad_route(enum fault_code code);

#endif
