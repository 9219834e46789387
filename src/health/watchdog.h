/* SPDX-License-Identifier: MIT */
/*
 * The watchdog: a thread of each rank that keeps its deadlines. It sees whom the kernels await, and
 * exchanges heartbeats with those ranks, so that it can blame one that is not itself waiting.
 */
#ifndef FERRY_HEALTH_WATCHDOG_H
#define FERRY_HEALTH_WATCHDOG_H

#include "api/group.h"
#include "proxy/proxy.h"

/* A rank whose heartbeat this one can hear: by a wire, or in a window that both map. */
struct peer_health {
	uint32_t rank, link;
	const struct host_ctrl *ctrl; /* NULL if it is wired */

	struct heartbeat heartbeat; /* the latest by any rail */
	struct {
		struct heartbeat heartbeat;
		uint64_t heard_ns;
		uint64_t silent_ns; /* for which it has been asked in vain */
	} rails[MAX_RAILS];
	uint32_t worst;	     /* the rail that was heard longest ago */
	uint64_t excused_ns; /* when it was last known to wait for another */

	/* This rank's longest wait for it, as of this tick. */
	uint64_t waited_ns;
	enum fault_code code;

	bool excludes; /* it masked this rank before this one masked it */

	/* Of a local peer. */
	uint64_t progress[CHANNELS], lags_since_ns;
	bool ended;
	uint32_t vain_ticks; /* since then, in which a wait for it went on */
	uint64_t vain_ns;    /* that wait, at the last of them */
};

/* All is the thread's own, or its holder's who has the lock. */
struct watchdog {
	struct ferry_group *group;
	pthread_t thread;
	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool started, leaving;
	int status;	 /* a file, or -1 */
	uint32_t lapses; /* any thread may read it */

	uint64_t now_ns, timeout_ns;
	uint64_t troubled_ns;	    /* when this rank, or a contact, last asked */
	struct heartbeat heartbeat; /* its own */

	struct fault broken; /* a failed write, while it is unknown whose fault that was */
	uint64_t broken_ns, answers;

	uint64_t clears;    /* that have begun */
	uint64_t join_ns;   /* since when the latest has been awaited */
	bool patient;	    /* it gives a masked rank a whole deadline too, if that answers */
	uint32_t excluders; /* when this rank was excluded; any thread may read it */

	struct peer_health self; /* by way of its own NICs */
	uint32_t n;
	uint16_t contact_of[FERRY_MAX_RANKS];
	struct peer_health contacts[];
};

static inline uint64_t contact_silence_ns(const struct peer_health *c)
{
	return c->rails[c->worst].silent_ns;
}

static inline bool watch_masks(const struct watchdog *w, uint32_t rank)
{
	return mask_load(group_ctrl(w->group), rank);
}

static inline void watch_mask(const struct watchdog *w, uint32_t rank, enum mask mask)
{
	__atomic_store_n(&peer_state_of(group_ctrl(w->group), rank)->masked, mask,
			 __ATOMIC_RELEASE);
}

static inline bool heartbeat_is_joining(struct heartbeat p)
{
	return p.joining > p.joined;
}

/* watch.c. Closing accepts NULL. */
int watch_open(struct ferry_group *g);
void watch_close(struct watchdog *w);

/* blame.c: a tick's judgement. Returns the rank's depth, with HEARTBEAT_ASKS if it needs answers.
 */
uint64_t blame_tick(struct watchdog *w);

/* How far it is from a rank that waits for nobody; 0 if it is one, or is silent. */
uint32_t contact_depth(const struct watchdog *w, const struct peer_health *c);

/* status.c: what ferry_info --status reads. */
int status_open(void);
void status_close(int file);
void status_publish(const struct watchdog *w);

/* join.c: a clear. Its tick says whether a launch is waiting for it. */
void join_begin(struct watchdog *w, bool patient);
bool join_tick(struct watchdog *w);

/* Any thread: whether a rank is masked, given that a clear lifts the masks as it begins. */
bool join_masks(struct watchdog *w, uint32_t rank);

/* lapse.c: the watchdog's masks. `f` is NULL if the contact has masked this rank, or is out. */
void lapse_add(struct watchdog *w, struct peer_health *c, const struct fault *f);

/* Whether more ranks have masked this one than are left to it, once it has lost `lost`, if any. */
bool lapses_outweigh(const struct watchdog *w, const struct peer_health *lost);
void rank_exclude(struct watchdog *w);

/* presence.c: tells at once that a local peer has ended. The watchdog's thread holds its rank's. */
void presence_init(struct host_ctrl *own);
void presence_hold(struct host_ctrl *own);
void presence_release(struct host_ctrl *own);
bool presence_has_ended(const struct host_ctrl *neighbour);

#endif
