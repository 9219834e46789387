/* SPDX-License-Identifier: MIT */
/*
 * The watchdog: a thread of each rank that keeps its deadlines. At each tick it listens to its
 * peers, sees whom the kernels await, acts on what blame.h makes of that, and publishes a
 * heartbeat. docs/design.md has a picture of its states.
 */
#ifndef FERRY_HEALTH_WATCHDOG_H
#define FERRY_HEALTH_WATCHDOG_H

#include "health/blame.h"
#include "health/health.h"

/*
 * A clear of the masks. It is under way while the heartbeat says that the rank is joining. At first
 * the rank only offers a call number; from `asked_ns` on it waits for the others.
 */
struct rejoin {
	uint64_t clears;   /* that have begun */
	uint64_t asked_ns; /* when a launch asked for the latest to end, or 0 */
	bool patient;
};

struct watchdog {
	struct health *health;
	pthread_t thread;
	bool started;
	int status_file; /* or -1 */

	/* The lock guards the rest. The thread holds it, but for its sleep between ticks. */
	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool leaving;

	struct heartbeat heartbeat; /* its own */
	uint64_t asking_ns;	    /* when this rank, or a peer, last asked for heartbeats */
	struct snapshot seen;
	struct failed_write write;
	struct rejoin rejoin;
	struct {
		struct oldest seen;
		uint64_t since_ns;
	} oldest[MAX_RAILS];

	uint16_t peer_index[FERRY_MAX_RANKS];
	struct peer_health peers[]; /* by net link, and then the rest of the p2p domain */
};

static inline struct peer_health *peer_of(struct watchdog *w, uint32_t rank)
{
	return rank == w->seen.self.rank ? &w->seen.self : &w->peers[w->peer_index[rank]];
}

/* The ways by which a peer is heard. */
static inline uint32_t peer_rails(const struct watchdog *w, const struct peer_health *peer)
{
	return peer->ctrl ? 1 : w->health->o.rails;
}

/* observe.c: these update the snapshot. The second returns the longest wait for a peer. */
void heartbeats_hear(struct watchdog *w, uint64_t tick_ns);
uint64_t waits_read(struct watchdog *w);
void local_peers_observe(struct watchdog *w);

/* masking.c. `fault` is NULL if the peer has masked this rank, or is out. */
void peer_mask(struct watchdog *w, struct peer_health *peer, const struct fault *fault);
void self_exclude(struct watchdog *w);
void self_exclude_if_outnumbered(struct watchdog *w);

/* rejoin.c: a tick during a clear. Returns whether a launch is waiting for it. */
bool rejoin_tick(struct watchdog *w);

/* status.c: what ferry_info --status reads. */
int status_open(void);
void status_close(int file);
void status_publish(const struct watchdog *w);

#endif
