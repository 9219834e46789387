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

/* With masks. The rest of it is in the rank's heartbeat. */
struct membership {
	uint64_t bits;	       /* of that, from HEARTBEAT_STALE on */
	uint64_t view_round;   /* of the view that the kernels have */
	uint64_t first_pledge; /* the round of the first since a reset, or 0 */
	bool is_patient, yields;
	uint64_t stuck_ns; /* for which its launches have waited without a new view */

	/* A launch's request, which is open while the rank votes. */
	uint64_t request, asked_ns;
	const struct peer_health *loser; /* the member to go, since it has pledged another view, */
	uint64_t discord_ns;		 /* and for how long */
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
	struct membership membership;
	struct {
		struct oldest seen;
		uint64_t since_ns;
	} oldest[MAX_RAILS];

	uint16_t peer_index[FERRY_MAX_RANKS];
	struct peer_health peers[]; /* by link, and then the rest of the node */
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
void wait_note(struct peer_health *peer, uint64_t ns, enum fault_code code);
void local_peers_observe(struct watchdog *w);

static inline bool is_masked(const struct watchdog *w, const struct peer_health *peer)
{
	return has_masked(w->health->ctrl, peer->rank);
}

/* Whether it is in the view that this rank would go on with. */
static inline bool is_candidate(const struct watchdog *w, const struct peer_health *peer)
{
	return peer->is_member && !is_masked(w, peer);
}

static inline bool is_set(const struct watchdog *w, uint64_t bit)
{
	return w->membership.bits & bit;
}

static inline struct tables latest_tables(const struct health *h)
{
	return tables_at(h->o.map, h->o.plan, (char *)latest_view(h->ctrl, h->o.map->ranks));
}

/* masking.c. `fault` is NULL if the peer has masked this rank, or is out. */
void peer_mask(struct watchdog *w, struct peer_health *peer, const struct fault *fault);
void peer_mask_quietly(struct watchdog *w, struct peer_health *peer);
void accused_show(struct watchdog *w);
void self_exclude(struct watchdog *w);
void self_exclude_if_outnumbered(struct watchdog *w);

/* membership.c: the view's life. It halts at a position, and its successor has the candidates. */
void membership_open(struct watchdog *w);
void view_halt(struct watchdog *w, uint64_t position);
void view_halt_now(struct watchdog *w);
void view_renew(struct watchdog *w);
void era_begin(struct watchdog *w, uint64_t era);

/* news.c: what the members' heartbeats mean for the view, and whom this rank's accuses. */
void news_hear(struct watchdog *w);
void accusation_make(struct watchdog *w);

/* agreement.c. The first notes whom the rank awaits, given its longest wait, and returns that. */
uint64_t members_await(struct watchdog *w, uint64_t longest_ns, uint64_t tick_ns);
void vote_open(struct watchdog *w);
void vote_tick(struct watchdog *w, uint64_t tick_ns);

/* status.c: what ferry_info --status reads. */
int status_open(void);
void status_close(int file);
void status_publish(const struct watchdog *w);

#endif
