/* SPDX-License-Identifier: MIT */
/* Fills the watchdog's snapshot: what its peers say, and whom its kernels await. */
#include "health/presence.h"
#include "health/watchdog.h"

static struct heartbeat heartbeat_read(const struct watchdog *w, const struct peer_health *peer,
				       uint32_t rail)
{
	struct heartbeat heartbeat;

	if (!peer->ctrl)
		return proxy_heartbeat(w->health->o.proxy, rail, peer->link);
	heartbeat = heartbeat_for(peer->ctrl, w->seen.self.rank);
	/* It writes straight into this rank's window, so nothing is ever on its way. */
	heartbeat.beat |= HEARTBEAT_SETTLED;
	return heartbeat;
}

/* A heartbeat in a window is always fresh. One by a link comes only if it is asked for. */
static void rail_hear(struct watchdog *w, struct peer_health *peer, uint32_t rail, uint64_t tick_ns)
{
	const struct heartbeat heard = heartbeat_read(w, peer, rail);

	if (heartbeat_ticks(heard) != heartbeat_ticks(peer->rails[rail].heartbeat)) {
		peer->rails[rail].heard_ns = w->seen.now_ns;
		peer->rails[rail].silent_ns = 0;
		if (heard.beat & HEARTBEAT_ASKS && peer != &w->seen.self)
			w->asking_ns = w->seen.now_ns;
	} else if (peer->ctrl || w->heartbeat.beat & HEARTBEAT_ASKS) {
		peer->rails[rail].silent_ns += tick_ns;
	}
	peer->rails[rail].heartbeat = heard;
	if (heartbeat_ticks(heard) >= heartbeat_ticks(peer->heartbeat))
		peer->heartbeat = heard;
}

static void peer_hear(struct watchdog *w, struct peer_health *peer, uint64_t tick_ns)
{
	uint32_t depth;

	if (peer->is_vacant)
		return;
	/* Before its last heartbeat and its first error are read, which may say why. */
	if (peer->ctrl && heartbeat_ticks(peer->heartbeat) && !peer->ended)
		peer->ended = presence_has_ended(peer->ctrl);
	peer->worst_rail = 0;
	for (uint32_t rail = 0; rail < peer_rails(w, peer); rail++) {
		rail_hear(w, peer, rail, tick_ns);
		if (peer->rails[rail].heard_ns < peer->rails[peer->worst_rail].heard_ns)
			peer->worst_rail = rail;
	}
	if (peer->heartbeat.beat & HEARTBEAT_LEFT)
		peer->ended = true;
	depth = heartbeat_depth(peer->heartbeat);
	if (depth && depth < HEARTBEAT_DEPTH)
		peer->excused_ns = MAX(peer->excused_ns, peer->rails[peer->worst_rail].heard_ns);
}

void heartbeats_hear(struct watchdog *w, uint64_t tick_ns)
{
	for_each_peer (peer, &w->seen)
		peer_hear(w, peer, tick_ns);
	peer_hear(w, &w->seen.self, tick_ns);
}

/* A remote rank's header and tokens come by way of its forwarder, so that is whom a wait needs. */
static uint32_t supplier_of(const struct health *h, uint32_t rank, enum fault_code code)
{
	const struct rank_map *map = h->o.map;
	const struct rank_place place = (map->masks ? latest_tables(h).places : map->places)[rank];
	const bool relayed = code == FAULT_WAIT_HEADER || code == FAULT_WAIT_ROWS;

	if (relayed && place.node != map->node && place.forwarder != map->local_rank)
		return local_members_of(map)[place.forwarder];
	return rank;
}

void wait_note(struct peer_health *peer, uint64_t ns, enum fault_code code)
{
	if (ns <= peer->waited_ns)
		return;
	peer->waited_ns = ns;
	peer->waited_for = code;
}

/* A put that stays holds up its rail, though no kernel need be waiting for it. */
static void puts_observe(struct watchdog *w)
{
	for (uint32_t rail = 0; rail < w->health->o.rails; rail++) {
		const struct oldest oldest = proxy_oldest(w->health->o.proxy, rail);
		const struct oldest before = w->oldest[rail].seen;

		w->oldest[rail].seen = oldest;
		if (oldest.put_to < 0 || before.put_to != oldest.put_to ||
		    before.position != oldest.position)
			w->oldest[rail].since_ns = w->seen.now_ns;
		else
			wait_note(peer_of(w, (uint32_t)oldest.put_to),
				  w->seen.now_ns - w->oldest[rail].since_ns, FAULT_WAIT_CREDIT);
	}
}

uint64_t waits_read(struct watchdog *w)
{
	const struct rank_map *map = w->health->o.map;
	uint64_t longest_ns = 0;

	w->seen.self.waited_ns = 0;
	for_each_peer (peer, &w->seen)
		peer->waited_ns = 0;
	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		/* Relaxed: a wait vouches for nothing. */
		uint64_t wait = __atomic_load_n(&peer_state_of(w->health->ctrl, rank)->wait,
						__ATOMIC_RELAXED);

		if (wait)
			wait_note(peer_of(w, supplier_of(w->health, rank, wait_unpack_code(wait))),
				  wait_unpack_ns(wait), wait_unpack_code(wait));
	}
	puts_observe(w);
	for_each_peer (peer, &w->seen)
		longest_ns = MAX(longest_ns, peer->waited_ns);
	return longest_ns;
}

/*
 * The proxy holds its credits back for the node's slowest rank. While anybody is stuck, that counts
 * as a wait, since no kernel need be waiting for that rank itself.
 */
static void lag_observe(struct watchdog *w, struct peer_health *peer)
{
	const uint64_t now_ns = w->seen.now_ns;
	const bool anybody_stuck = now_ns - w->asking_ns <= w->seen.timeout_ns / 4;
	bool lags = false, moved = false;

	for (uint32_t i = 0; i < CHANNELS; i++) {
		uint64_t progress = __atomic_load_n(&peer->ctrl->progress[i], __ATOMIC_RELAXED);

		lags |= progress < __atomic_load_n(&w->health->ctrl->progress[i], __ATOMIC_RELAXED);
		moved |= progress != peer->progress[i];
		peer->progress[i] = progress;
	}
	if (!lags || moved || !anybody_stuck)
		peer->lags_since_ns = now_ns;
	if (!peer->waited_ns) {
		peer->waited_ns = now_ns - peer->lags_since_ns;
		peer->waited_for = FAULT_WAIT_CREDIT;
	}
}

/* A local peer may end once its own calls have. It is at fault only if it is awaited after that. */
static void end_observe(struct peer_health *peer)
{
	if (!peer->waited_ns)
		peer->vain_ticks = 0;
	else if (peer->waited_ns != peer->vain_ns)
		peer->vain_ticks++;
	peer->vain_ns = peer->waited_ns;
}

void local_peers_observe(struct watchdog *w)
{
	for_each_peer (peer, &w->seen) {
		if (peer->ctrl && w->health->o.proxy && !w->seen.masks)
			lag_observe(w, peer);
		if (peer->ended)
			end_observe(peer);
	}
}
