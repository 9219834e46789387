/* SPDX-License-Identifier: MIT */
/* A thread for each of a rank's fabrics: descriptors become writes, and tags become flags. */
#ifndef FERRY_PROXY_PROXY_H
#define FERRY_PROXY_PROXY_H

#include "proto/host_window.h"
#include <sched.h>

struct proxy;

/* What the pointers lead to must outlive the proxy. */
struct proxy_opts {
	struct {
		struct endpoint *fabric;
		cpu_set_t cpus;
	} rails[MAX_RAILS];
	struct host_layout layout;
	char *windows; /* the node's host windows */
	uint32_t local, locals, links;
	bool masks;
	const uint16_t *peers;	    /* [links] ranks */
	const uint16_t *back_links; /* [links] this rank's link at each peer */
	uint32_t timeout_ms;
};

int proxy_open(const struct proxy_opts *opts, struct proxy **out);

/* Lets the last writes arrive, and ends the threads. Accepts NULL. */
void proxy_close(struct proxy *p);

/* Any thread may call the rest, and none blocks. */

/* The errno that stopped a rail, or 0. */
int proxy_stopped(const struct proxy *p, uint32_t rail);

/* Whether the process's exit has stopped all. */
bool proxy_exited(const struct proxy *p);

/* The provider's words for a rail's first trouble, or "". */
const char *proxy_trouble(const struct proxy *p, uint32_t rail);

/* Takes the errno with which a write on a link has failed, or 0. */
int proxy_broken(struct proxy *p, uint32_t rail, uint32_t link);

/* The latest from a link. The link after the last has this rank's own, if the NIC returns them. */
struct heartbeat proxy_heartbeat(const struct proxy *p, uint32_t rail, uint32_t link);

/* The first that any peer has told of, unchecked; or NULL. */
const struct fault *proxy_error(const struct proxy *p);

/* The writers store in the opposite order, so the bits are no older than the call numbers. */
static inline struct heartbeat heartbeat_load(const struct heartbeat *from)
{
	struct heartbeat p;

	p.joined = __atomic_load_n(&from->joined, __ATOMIC_ACQUIRE);
	p.joining = __atomic_load_n(&from->joining, __ATOMIC_ACQUIRE);
	p.beat = __atomic_load_n(&from->beat, __ATOMIC_ACQUIRE);
	return p;
}

static inline enum mask mask_load(const struct host_ctrl *ctrl, uint32_t rank)
{
	return __atomic_load_n(&peer_state_of((struct host_ctrl *)ctrl, rank)->masked,
			       __ATOMIC_ACQUIRE);
}

/*
 * A rank's heartbeat, with whether it has masked the hearer. The two are of one moment, since a
 * clear changes the masks before the heartbeat, and an exclusion after it.
 */
static inline struct heartbeat heartbeat_for(const struct host_ctrl *ctrl, uint32_t hearer)
{
	for (;;) {
		enum mask mask = mask_load(ctrl, hearer);
		struct heartbeat p = heartbeat_load(&ctrl->heartbeat);

		if (mask)
			p.beat |= HEARTBEAT_MASKED;
		if (mask == mask_load(ctrl, hearer))
			return p;
	}
}

static inline void heartbeat_store(struct heartbeat *to, struct heartbeat p)
{
	__atomic_store_n(&to->beat, p.beat, __ATOMIC_RELEASE);
	__atomic_store_n(&to->joining, p.joining, __ATOMIC_RELEASE);
	__atomic_store_n(&to->joined, p.joined, __ATOMIC_RELEASE);
}

#endif
