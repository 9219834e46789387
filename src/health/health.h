/* SPDX-License-Identifier: MIT */
/*
 * A group's health: its first error, its deadlines and its masks. This is what the layer above
 * sees. Any thread may call these, unless one says otherwise.
 */
#ifndef FERRY_HEALTH_HEALTH_H
#define FERRY_HEALTH_HEALTH_H

#include "plan/tables.h"
#include "proto/host_info.h"
#include "proxy/proxy.h"
#include "util/log.h"

/* What the pointers lead to must outlive the health. */
struct health_opts {
	const struct log *log;
	const struct rank_map *map;
	const struct window_plan *plan;
	uint64_t group_id;
	struct host_info *hosts; /* [ranks] */
	struct rank_set present; /* the ranks that it starts with */
	struct proxy *proxy;	 /* NULL if there are no rails */
	uint32_t rails;
	char *host_windows; /* of the node */
	uint32_t timeout_ms;
	bool traps, joins;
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

/* ---- With masks ---- */

/*
 * Lifts them, with no launch under way. A `patient` reset gives a masked rank a whole deadline too,
 * if that answers.
 */
void health_reset(struct health *h, bool patient);

/* What this rank knows of another's process. */
struct tenant {
	bool is_linked, has_ended;
	bool is_given_up; /* it is masked, and not just yet to have its first call */
	bool is_in_view, is_clearing;
};

struct tenant health_tenant(struct health *h, uint32_t rank);

/* Between these two, nothing here looks at a rank's windows or links. It stays masked after them.
 */
void health_unlink(struct health *h, uint32_t rank, const struct host_info *next);
void health_link(struct health *h, uint32_t rank);

#endif
