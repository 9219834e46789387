/* SPDX-License-Identifier: MIT */
/*
 * Masks that the watchdog sets, and the exclusion of a rank that the others have gone on without.
 * One peer's mask is not enough for that, or a rank with a bad NIC would take the healthy ones with
 * it.
 */
#include "health/describe.h"
#include "health/watchdog.h"
#include "util/error.h"

/* The kernels may have the caller's mask on its way. */
static void mask_raise(const struct watchdog *w, const struct peer_health *peer, enum mask mask)
{
	uint64_t *word = &peer_state_of(w->health->ctrl, peer->rank)->masked;
	uint64_t was = __atomic_load_n(word, __ATOMIC_RELAXED);

	while (was < mask && !__atomic_compare_exchange_n(word, &was, mask, true, __ATOMIC_RELEASE,
							  __ATOMIC_RELAXED))
		;
}

/* The halt comes first: no launch may begin in a view whose rank the caller sees masked. */
void peer_mask_quietly(struct watchdog *w, struct peer_health *peer)
{
	if (peer->is_member)
		view_halt_now(w);
	mask_raise(w, peer, MASK_FOUND);
}

/*
 * A caller that only watches the masks must learn of a lost call too. If only this rank is accused,
 * then by one that it does not hear.
 */
void accused_show(struct watchdog *w)
{
	const struct peer_health *quietest = NULL;
	bool shows = false;

	for_each_peer (peer, &w->seen) {
		if (!peer->is_member)
			continue;
		if (peer->is_accused)
			mask_raise(w, peer, MASK_TOLD);
		shows |= peer->is_accused || is_masked(w, peer);
		if (!quietest || peer_silence_ns(peer) > peer_silence_ns(quietest))
			quietest = peer;
	}
	if (!shows && quietest)
		mask_raise(w, quietest, MASK_TOLD);
}

/* Newcomers that have given up on this rank do not outvote it. */
static uint32_t excluders_count(const struct watchdog *w)
{
	uint32_t excluders = 0;

	for_each_peer (peer, &w->seen)
		if (peer->excludes && !peer->is_new && !(peer->heartbeat.beat & HEARTBEAT_OUT))
			excluders++;
	return excluders;
}

/* Whether more ranks have masked this one than are left to it, once it has lost `lost`, if any. */
static bool is_outnumbered(const struct watchdog *w, const struct peer_health *lost)
{
	uint32_t left = 0;

	for_each_peer (peer, &w->seen)
		if (peer != lost && !is_masked(w, peer))
			left++;
	return excluders_count(w) > left;
}

static void lapse_count(struct health *h)
{
	__atomic_store_n(&h->lapses, h->lapses + 1, __ATOMIC_RELAXED);
}

/* The heartbeat and `excluded` come first, so that nobody takes the masks for a survivor's. */
void self_exclude(struct watchdog *w)
{
	struct health *h = w->health;

	if (__atomic_load_n(&h->ctrl->excluded, __ATOMIC_RELAXED))
		return;
	view_halt_now(w);
	w->membership.yields = true;
	w->heartbeat.beat |= HEARTBEAT_OUT;
	heartbeat_store(&h->ctrl->heartbeat, w->heartbeat);
	__atomic_store_n(&h->excluders, excluders_count(w), __ATOMIC_RELAXED);
	lapse_count(h);
	__atomic_store_n(&h->ctrl->excluded, 1, __ATOMIC_RELEASE);
	health_check_exclusion(h);
	log_error(h->o.log, false, ferry_last_error());
	for_each_peer (peer, &w->seen)
		mask_raise(w, peer, MASK_FOUND);
}

void self_exclude_if_outnumbered(struct watchdog *w)
{
	if (is_outnumbered(w, NULL) || is_masked(w, &w->seen.self))
		self_exclude(w);
}

void peer_mask(struct watchdog *w, struct peer_health *peer, const struct fault *fault)
{
	struct health *h = w->health;
	char text[RANK_TEXT_BYTES];

	if (is_masked(w, peer))
		return;
	peer->excludes = !fault;
	if (is_outnumbered(w, peer)) {
		self_exclude(w);
		return;
	}
	lapse_count(h);
	peer_mask_quietly(w, peer);
	if (fault)
		fault_describe(&h->o, fault);
	else if (peer->heartbeat.beat & HEARTBEAT_OUT)
		error_text("%s has failed, or is excluded", rank_text(&h->o, peer->rank, 0, text));
	else
		error_text("%s has masked this rank", rank_text(&h->o, peer->rank, 0, text));
	log_warn(h->o.log, "lapse %u: masked rank %u: %s", h->lapses, peer->rank,
		 ferry_last_error());
}
