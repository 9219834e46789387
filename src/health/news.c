/* SPDX-License-Identifier: MIT */
/*
 * A view is stale from the first position that one of its ranks will not get past. Whoever finds
 * that tells the others, and whom it accuses. Calls before that position may still end well.
 */
#include "health/watchdog.h"

/* A local peer's own word is later than its last heartbeat. Of others only a farewell tells. */
static void end_hear(struct watchdog *w, const struct peer_health *peer)
{
	if (peer->heartbeat.era != w->heartbeat.era && peer->ctrl)
		view_halt_now(w);
	else if (peer->ctrl)
		view_halt(w, position_shown(peer->ctrl));
	else if (peer->heartbeat.beat & HEARTBEAT_LEFT)
		view_halt(w,
			  peer->heartbeat.era == w->heartbeat.era ? peer->heartbeat.position : 0);
}

/* A place may have passed to another process since. */
static void accusation_hear(struct watchdog *w, struct heartbeat h)
{
	const struct health_opts *o = &w->health->o;
	struct peer_health *accused;

	if (h.accused >= o->map->ranks || h.accused == o->map->rank ||
	    h.accused_life != o->hosts[h.accused].life)
		return;
	accused = peer_of(w, h.accused);
	accused->is_accused = accused->is_member;
	if (h.beat & HEARTBEAT_SAW_END && !accused->is_vacant && !accused->ctrl)
		accused->ended = true;
}

static void member_hear(struct watchdog *w, struct peer_health *peer)
{
	const struct heartbeat h = peer->heartbeat;
	const bool is_stale = h.beat & HEARTBEAT_STALE && h.round > w->membership.view_round;
	const uint64_t halt = h.era == w->heartbeat.era ? h.halt : 0;
	/* A mask shows at once, and what follows from it at its watchdog's next tick. */
	const bool tells_halt = h.beat & HEARTBEAT_STALE || h.round != w->membership.view_round;

	if (peer->ended)
		end_hear(w, peer);
	if (is_stale) {
		view_halt(w, halt);
		accusation_hear(w, h);
	}
	/* It may have ended a call that this rank is still in, and that others need it for. */
	if (h.beat & HEARTBEAT_MASKED && tells_halt &&
	    !(is_stale && w->heartbeat.halt > w->heartbeat.position))
		peer_mask(w, peer, NULL);
}

void news_hear(struct watchdog *w)
{
	for_each_peer (peer, &w->seen) {
		if (!peer->is_member)
			continue;
		if (is_masked(w, peer))
			view_halt_now(w);
		else if (!is_set(w, HEARTBEAT_RESETS))
			member_hear(w, peer);
		else if (peer->heartbeat.beat & HEARTBEAT_STALE &&
			 peer->heartbeat.beat & HEARTBEAT_SAW_END)
			accusation_hear(w, peer->heartbeat);
	}
	self_exclude_if_outnumbered(w);
}

/* A heartbeat has room for one, so they take turns. */
void accusation_make(struct watchdog *w)
{
	const struct rank_map *map = w->health->o.map;
	const uint32_t last = w->heartbeat.accused % map->ranks;

	w->heartbeat.accused = NOBODY;
	w->membership.bits &= ~(uint64_t)HEARTBEAT_SAW_END;
	for (uint32_t i = 1; is_set(w, HEARTBEAT_STALE) && i <= map->ranks; i++) {
		const struct peer_health *peer = peer_of(w, (last + i) % map->ranks);

		if (!peer->is_member || !(peer->ended || peer->is_accused || is_masked(w, peer)))
			continue;
		w->heartbeat.accused = (uint16_t)peer->rank;
		w->heartbeat.accused_life = w->health->o.hosts[peer->rank].life;
		if (peer->ended)
			w->membership.bits |= HEARTBEAT_SAW_END;
		return;
	}
}
