/* SPDX-License-Identifier: MIT */
/*
 * In a clear the watchdogs agree on the call to go on from. A rank shows in its heartbeat that it
 * has come, but decides whom to admit only once a launch needs that. So it does not matter how far
 * apart the ranks come, if all have come before the first of them goes on.
 */
#include "health/watchdog.h"
#include "util/clock.h"

enum {
	ABSENT_MS = 2000 /* for a rank that was masked, or that had masked this one */
};

/* The call to go on from is later than any that this rank has made. */
void health_clear_masks(struct health *h, bool patient)
{
	struct watchdog *w = h->watchdog;
	uint64_t calls_made = MAX(h->ctrl->progress[0], h->ctrl->progress[1]) / SEQ_PER_CALL;

	pthread_mutex_lock(&w->lock);
	if (!heartbeat_is_joining(w->heartbeat))
		w->heartbeat.joining = MAX(calls_made, w->heartbeat.joined) + 1;
	w->rejoin = (struct rejoin){.clears = w->rejoin.clears + 1, .patient = patient};
	mask_store(h->ctrl, w->seen.self.rank, MASK_NONE);
	for_each_peer (peer, &w->seen)
		if (mask_load(h->ctrl, peer->rank) != MASK_NONE)
			mask_store(h->ctrl, peer->rank, MASK_FOUND);
	__atomic_store_n(&h->ctrl->excluded, 0, __ATOMIC_RELAXED);
	pthread_cond_broadcast(&w->changed);
	pthread_mutex_unlock(&w->lock);
}

bool health_is_masked(struct health *h, uint32_t rank)
{
	struct watchdog *w = h->watchdog;
	enum mask mask;
	bool lifted;

	pthread_mutex_lock(&w->lock);
	mask = mask_load(h->ctrl, rank);
	lifted = mask == MASK_FOUND && heartbeat_is_joining(w->heartbeat);
	pthread_mutex_unlock(&w->lock);
	return mask != MASK_NONE && !lifted;
}

/* Whether a peer has ended this same clear, with this rank. */
static bool has_admitted(const struct watchdog *w, struct heartbeat theirs)
{
	return theirs.joined == w->heartbeat.joining && !(theirs.beat & HEARTBEAT_MASKED);
}

/* It has come to the same call, or has left it with this rank, and no old write is under way. */
static bool has_joined(const struct watchdog *w, const struct peer_health *peer)
{
	for (uint32_t rail = 0; rail < peer_rails(w, peer); rail++) {
		struct heartbeat theirs = peer->rails[rail].heartbeat;
		bool comes = heartbeat_is_joining(theirs) && theirs.joining == w->heartbeat.joining;

		if (!(theirs.beat & HEARTBEAT_SETTLED) || !(comes || has_admitted(w, theirs)))
			return false;
	}
	return true;
}

/* All take the highest call that any offers, until one of them has gone on from it. */
static void call_agree(struct watchdog *w)
{
	uint64_t highest = w->heartbeat.joining;

	for_each_peer (peer, &w->seen) {
		if (has_admitted(w, peer->heartbeat))
			return;
		if (heartbeat_is_joining(peer->heartbeat))
			highest = MAX(highest, peer->heartbeat.joining);
	}
	w->heartbeat.joining = highest;
}

static uint64_t absence_limit_ns(const struct watchdog *w)
{
	return MIN(w->seen.timeout_ns / 2, ABSENT_MS * NS_PER_MS);
}

static bool is_awaited(const struct watchdog *w, const struct peer_health *peer)
{
	enum mask mask = mask_load(w->health->ctrl, peer->rank);
	bool parted = mask != MASK_NONE || peer->heartbeat.beat & HEARTBEAT_MASKED;
	uint64_t absent_ns = w->seen.now_ns - w->rejoin.asked_ns;

	if (mask == MASK_ASKED || peer->ended || has_joined(w, peer))
		return false;
	if (w->rejoin.patient)
		absent_ns = MIN(absent_ns, peer_silence_ns(peer));
	return !parted || absent_ns < absence_limit_ns(w);
}

static void rejoin_end(struct watchdog *w)
{
	struct host_ctrl *ctrl = w->health->ctrl;

	for_each_peer (peer, &w->seen) {
		bool answers = !peer->ended && peer_silence_ns(peer) < absence_limit_ns(w) / 2;
		bool has_gone_on_without = peer->heartbeat.beat & HEARTBEAT_MASKED &&
					   !heartbeat_is_joining(peer->heartbeat);

		peer->excludes = false;
		if (mask_load(ctrl, peer->rank) == MASK_ASKED)
			continue;
		peer->excludes = answers && has_gone_on_without;
		mask_store(ctrl, peer->rank, has_joined(w, peer) ? MASK_NONE : MASK_FOUND);
	}
	w->heartbeat.joined = w->heartbeat.joining;
	w->seen.self.excused_ns = w->seen.now_ns;
	self_exclude_if_outnumbered(w);
	ctrl->resume_seq = w->heartbeat.joined * SEQ_PER_CALL;
	/* Pairs with the wait in clear_apply(). */
	__atomic_store_n(&ctrl->cleared, w->rejoin.clears, __ATOMIC_RELEASE);
}

bool rejoin_tick(struct watchdog *w)
{
	struct rejoin *rejoin = &w->rejoin;
	bool asked = __atomic_load_n(&w->health->ctrl->clear_awaited, __ATOMIC_ACQUIRE) ==
		     rejoin->clears;
	bool waits = false;

	call_agree(w);
	if (!asked && !rejoin->patient)
		return false;
	if (!rejoin->asked_ns)
		rejoin->asked_ns = w->seen.now_ns;
	for_each_peer (peer, &w->seen)
		waits |= is_awaited(w, peer);
	if (waits && w->seen.now_ns - rejoin->asked_ns < w->seen.timeout_ns)
		return true;
	rejoin_end(w);
	return false;
}
