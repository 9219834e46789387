/* SPDX-License-Identifier: MIT */
/*
 * A clear is a meeting of the watches, which agree on the call to go on from. A rank shows in its
 * heartbeat that it has come, but decides whom to admit only once a launch needs that. So it does
 * not matter how far apart the ranks come, if all have come before the first of them goes on.
 */
#include "health/watchdog.h"
#include "util/clock.h"

enum {
	ABSENT_MS = 2000 /* for a rank that was masked, or that had masked this one */
};

/* With no launch under way. The call to go on from is later than any that this rank has made. */
void join_begin(struct watchdog *w, bool patient)
{
	struct host_ctrl *ctrl = group_ctrl(w->group);
	uint64_t made = MAX(ctrl->progress[0], ctrl->progress[1]) / CALL_STEP;

	pthread_mutex_lock(&w->lock);
	if (!heartbeat_is_joining(w->heartbeat))
		w->heartbeat.joining = MAX(made, w->heartbeat.joined) + 1;
	w->clears++;
	w->patient = patient;
	w->join_ns = 0;
	watch_mask(w, w->self.rank, MASK_NONE);
	for (const struct peer_health *c = w->contacts; c < w->contacts + w->n; c++)
		if (watch_masks(w, c->rank))
			watch_mask(w, c->rank, MASK_FOUND);
	__atomic_store_n(&ctrl->excluded, 0, __ATOMIC_RELAXED);
	pthread_cond_broadcast(&w->changed);
	pthread_mutex_unlock(&w->lock);
}

bool join_masks(struct watchdog *w, uint32_t rank)
{
	bool masked;

	pthread_mutex_lock(&w->lock);
	if (heartbeat_is_joining(w->heartbeat))
		masked = mask_load(group_ctrl(w->group), rank) == MASK_ASKED;
	else
		masked = watch_masks(w, rank);
	pthread_mutex_unlock(&w->lock);
	return masked;
}

static bool has_admitted(const struct watchdog *w, struct heartbeat p)
{
	return p.joined == w->heartbeat.joining && !(p.beat & HEARTBEAT_MASKED);
}

/* It has come to the same call, or has left it with this rank, and no old write is under way. */
static bool has_joined(const struct watchdog *w, const struct peer_health *c)
{
	for (uint32_t i = 0; i < (c->ctrl ? 1 : w->group->wire.rails); i++) {
		struct heartbeat p = c->rails[i].heartbeat;
		bool comes = heartbeat_is_joining(p) && p.joining == w->heartbeat.joining;

		if (!(p.beat & HEARTBEAT_SETTLED) || !(comes || has_admitted(w, p)))
			return false;
	}
	return true;
}

/* All take the highest call that any offers, until one of them has gone on from it. */
static void call_agree(struct watchdog *w)
{
	uint64_t highest = w->heartbeat.joining;

	for (const struct peer_health *c = w->contacts; c < w->contacts + w->n; c++) {
		if (has_admitted(w, c->heartbeat))
			return;
		if (heartbeat_is_joining(c->heartbeat))
			highest = MAX(highest, c->heartbeat.joining);
	}
	w->heartbeat.joining = highest;
}

static uint64_t absence_limit_ns(const struct watchdog *w)
{
	return MIN(w->timeout_ns / 2, ABSENT_MS * NS_PER_MS);
}

static bool is_awaited(const struct watchdog *w, const struct peer_health *c)
{
	enum mask mask = mask_load(group_ctrl(w->group), c->rank);
	bool parted = mask || c->heartbeat.beat & HEARTBEAT_MASKED;
	uint64_t absent_ns = w->now_ns - w->join_ns;

	if (mask == MASK_ASKED || c->ended || has_joined(w, c))
		return false;
	if (w->patient)
		absent_ns = MIN(absent_ns, contact_silence_ns(c));
	return !parted || absent_ns < absence_limit_ns(w);
}

static void join_end(struct watchdog *w)
{
	struct host_ctrl *ctrl = group_ctrl(w->group);

	for (struct peer_health *c = w->contacts; c < w->contacts + w->n; c++) {
		bool answers = !c->ended && contact_silence_ns(c) < absence_limit_ns(w) / 2;

		c->excludes = false;
		if (mask_load(ctrl, c->rank) == MASK_ASKED)
			continue;
		c->excludes = answers && c->heartbeat.beat & HEARTBEAT_MASKED &&
			      !heartbeat_is_joining(c->heartbeat);
		watch_mask(w, c->rank, has_joined(w, c) ? MASK_NONE : MASK_FOUND);
	}
	w->heartbeat.joined = w->heartbeat.joining;
	w->self.excused_ns = w->now_ns;
	if (lapses_outweigh(w, NULL))
		rank_exclude(w);
	ctrl->resume_round = w->heartbeat.joined * CALL_STEP;
	/* Pairs with the wait in clear_apply(). */
	__atomic_store_n(&ctrl->cleared, w->clears, __ATOMIC_RELEASE);
}

bool join_tick(struct watchdog *w)
{
	const struct host_ctrl *ctrl = group_ctrl(w->group);
	bool waits = false;

	call_agree(w);
	if (!w->patient && __atomic_load_n(&ctrl->clear_awaited, __ATOMIC_ACQUIRE) != w->clears)
		return false;
	if (!w->join_ns)
		w->join_ns = w->now_ns;
	for (const struct peer_health *c = w->contacts; c < w->contacts + w->n; c++)
		waits |= is_awaited(w, c);
	if (waits && w->now_ns - w->join_ns < w->timeout_ns)
		return true;
	join_end(w);
	return false;
}
