/* SPDX-License-Identifier: MIT */
/*
 * The watch: a thread of each rank that keeps its deadlines. It sees whom the steps await, and
 * exchanges pulses with those ranks, so that it can blame one that is not itself waiting.
 */
#ifndef FERRY_CORE_WATCH_H
#define FERRY_CORE_WATCH_H

#include "core/group.h"

/* A rank whose pulse this one can hear: by a wire, or in a window that both map. */
struct contact {
	uint32_t rank, link;
	const struct mail *mail; /* NULL if it is wired */

	struct pulse pulse; /* the latest by any rail */
	struct {
		struct pulse pulse;
		uint64_t heard_ns;
		uint64_t silent_ns; /* for which it has been asked in vain */
	} rails[MAX_RAILS];
	uint32_t worst;	     /* the rail that was heard longest ago */
	uint64_t excused_ns; /* when it was last known to wait for another */

	/* This rank's longest wait for it, as of this tick. */
	uint64_t waited_ns;
	enum fault_code code;

	uint64_t progress[CHANNELS], lags_since_ns; /* of a neighbour */
};

/* All is the thread's own, or its holder's who has the lock. */
struct watch {
	struct ferry_group *group;
	pthread_t thread;
	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool started, leaving;
	int status;	 /* a file, or -1 */
	uint32_t lapses; /* any thread may read it */

	uint64_t now_ns, timeout_ns;
	uint64_t troubled_ns; /* when this rank, or a contact, last asked */
	struct pulse pulse;   /* its own */

	struct fault broken; /* a failed write, while it is unknown whose fault that was */
	uint64_t broken_ns, answers;
	uint64_t join_ns;

	struct contact self; /* by way of its own NICs */
	uint32_t n;
	uint16_t contact_of[FERRY_MAX_RANKS];
	struct contact contacts[];
};

static inline uint64_t contact_silence_ns(const struct contact *c)
{
	return c->rails[c->worst].silent_ns;
}

static inline bool watch_masks(const struct watch *w, uint32_t rank)
{
	return __atomic_load_n(&mail_regard(group_mail(w->group), rank)->masked, __ATOMIC_RELAXED);
}

static inline void watch_mask(const struct watch *w, uint32_t rank, bool masked)
{
	__atomic_store_n(&mail_regard(group_mail(w->group), rank)->masked, masked,
			 __ATOMIC_RELAXED);
}

/* watch.c. Closing accepts NULL. */
int watch_open(struct ferry_group *g);
void watch_close(struct watch *w);

/* blame.c: a tick's judgement. Returns the rank's depth, with PULSE_ASKS if it needs answers. */
uint64_t blame_tick(struct watch *w);

/* How far it is from a rank that waits for nobody; 0 if it is one, or is silent. */
uint32_t contact_depth(const struct watch *w, const struct contact *c);

/* status.c: what ferry_info --status reads. */
int status_open(void);
void status_close(int file);
void status_publish(const struct watch *w);

/* masks.c: a tick of a clear. */
void join_tick(struct watch *w);

#endif
