/* SPDX-License-Identifier: MIT */
/*
 * A group's health: its first error, its deadlines and its masks. This is what the layer above
 * sees. Any thread may call these, unless one says otherwise.
 */
#ifndef FERRY_HEALTH_HEALTH_H
#define FERRY_HEALTH_HEALTH_H

#include "plan/rank_map.h"
#include "proto/host_info.h"
#include "proxy/proxy.h"
#include "util/log.h"

/* What the pointers lead to must outlive the health. */
struct health_opts {
	const struct log *log;
	const struct rank_map *map;
	const struct host_info *hosts; /* [ranks] */
	struct proxy *proxy;	       /* NULL if there are no rails */
	uint32_t rails;
	char *host_windows; /* of the p2p domain */
	uint64_t host_window_bytes;
	uint32_t timeout_ms;
	bool traps;
};

struct health {
	struct health_opts o;
	struct host_ctrl *ctrl;	    /* this rank's, which holds the first error */
	pthread_mutex_t error_lock; /* for declaring that */
	struct watchdog *watchdog;

	/* Written by the watchdog. */
	uint32_t lapses;    /* the masks and exclusions that it has set */
	uint32_t excluders; /* the ranks that had masked this one, when it was excluded */
};

/* Starts the watchdog. Close it even if this fails, and before the proxy. Closing accepts zeros. */
int health_open(struct health *h, const struct health_opts *opts);
void health_close(struct health *h);

/*
 * Fails the group, unless it has failed already. What the kernels or the proxy have met comes
 * first.
 */
void health_fail(struct health *h, struct fault fault);
void health_abort(struct health *h);

/* The first error, after declaring what the kernels or the proxy have met; or NULL. */
const struct fault *health_first_error(struct health *h);

/* These return an error and set its text: the group's failure, the rank's exclusion, or either. */
int health_check_failure(struct health *h);
int health_check_exclusion(const struct health *h);
int health_check(struct health *h);

/* The rank at fault in a failure or an exclusion; else -1. */
int32_t health_culprit(struct health *h);

/*
 * Begins a clear of the masks, with no launch under way. A `patient` one gives a masked rank a
 * whole deadline too, if that answers, and ends without waiting for a launch to ask.
 */
void health_clear_masks(struct health *h, bool patient);

/* Whether a rank is masked, given that a clear lifts the masks as it begins. */
bool health_is_masked(struct health *h, uint32_t rank);

#endif
