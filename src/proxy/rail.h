/* SPDX-License-Identifier: MIT */
/* A proxy's state: proxy.c starts and ends its threads, and rail.c and words.c are their work. */
#ifndef FERRY_PROXY_RAIL_H
#define FERRY_PROXY_RAIL_H

#include "fabric/endpoint.h"
#include "proxy/proxy.h"
#include "util/error.h"
#include "util/exit.h"
#include <pthread.h>

/* What a rail keeps about a link. Other threads read the first two. */
struct peer {
	struct heartbeat heard;
	int broken;
	uint32_t parked;	     /* writes */
	uint64_t refused_in;	     /* the last pass over the parked writes that it refused */
	uint64_t credited[CHANNELS]; /* by the first rail, which sends all credits */
	bool ask_due, answer_due, error_due, error_heard;
	bool left_out; /* it is masked, and has had the one heartbeat that says so */
};

/* A thread's own, up to `troubled`. */
struct rail {
	alignas(LINE_BYTES) struct proxy *proxy;
	struct endpoint *fabric;
	uint32_t index, parked;
	pthread_t thread;
	uint64_t head;		   /* descriptors taken */
	uint64_t refused_since_ns; /* for the one at the head, or 0 */
	uint64_t passes;
	struct desc *park;  /* as many as the ring holds */
	struct peer *peers; /* [links + 1] */
	uint64_t all_credited[CHANNELS], beat;
	bool words_due, has_error;

	/* Each flag follows what it vouches for, which is then never changed. */
	bool troubled, told;
	int stopped;
	struct fault first_error;
	char trouble[ERROR_BYTES];
};

struct proxy {
	struct running running;
	struct proxy_opts o;
	char *window;
	struct host_ctrl *ctrl;
	uint32_t started, joined;
	uint64_t closing_ns;
	uint32_t closing_ms; /* the most that it waits from then */
	bool exited;
	bool settled; /* by the first rail: no rows are on their way in either direction */
	struct rail rails[MAX_RAILS];
};

static inline bool link_is_masked(const struct proxy *p, uint32_t link)
{
	return p->o.masks && link < p->o.links && mask_load(p->ctrl, p->o.peers[link]);
}

static inline uint64_t progress_of(const struct proxy *p, uint32_t local, uint32_t channel)
{
	const struct host_ctrl *ctrl =
		(struct host_ctrl *)(p->o.windows + local * p->o.layout.bytes);

	/* Pairs with the release in report_progress(): that rank has read those rounds. */
	return __atomic_load_n(&ctrl->progress[channel], __ATOMIC_ACQUIRE);
}

/* Pairs with wait_for(). A flag has one writer at a time, but credits may overtake each other. */
static inline void signal_raise(uint64_t *flag, uint64_t round)
{
	if (round > __atomic_load_n(flag, __ATOMIC_RELAXED))
		__atomic_store_n(flag, round, __ATOMIC_RELEASE);
}

/* rail.c. A poll returns how much it did, or an error. */
int rail_poll(struct rail *r);
bool rail_has_sent(const struct rail *r, uint32_t link);
void rail_note_trouble(struct rail *r);

/* words.c */
void words_listen(struct rail *r);
int words_send(struct rail *r);

#endif
