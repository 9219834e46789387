/* SPDX-License-Identifier: MIT */
/* Which ranks a rank has in its view, and which it could have in the next. */
#include "health/watchdog.h"
#include "util/clock.h"

static enum standing standing_of(const struct peer_health *peer, struct tables tables)
{
	if (peer->is_vacant)
		return STANDING_NONE;
	if (!peer->is_member)
		return STANDING_LINKED;
	if (peer->ctrl || tables.link_infos[peer->link].is_idle)
		return STANDING_MEMBER;
	return STANDING_PARTNER;
}

/* Writes the members' view where the kernels will find it, and tells the proxy. */
static void view_write(struct watchdog *w)
{
	const struct health_opts *o = &w->health->o;
	const struct tables tables = latest_tables(w->health);
	struct rank_set live = {{0}};
	uint32_t alive = 0;

	rank_set_add(&live, w->seen.self.rank);
	for_each_peer (peer, &w->seen) {
		if (peer->is_member)
			rank_set_add(&live, peer->rank);
		else if (peer->ctrl && !peer->is_vacant && !peer->ended)
			alive |= 1U << o->map->places[peer->rank].local_rank;
	}
	tables.view->evicts = tables.view->live & alive;
	tables.view->round = w->membership.view_round;
	tables_fill(o->map, &live, tables);
	for_each_peer (peer, &w->seen)
		if (o->proxy)
			proxy_standing_set(o->proxy, peer->rank, standing_of(peer, tables));
	w->heartbeat.halt = UINT64_MAX;
	__atomic_store_n(&w->health->ctrl->halt_at, UINT64_MAX, __ATOMIC_RELEASE);
}

void membership_open(struct watchdog *w)
{
	for_each_peer (peer, &w->seen) {
		peer->is_member = rank_set_has(&w->health->o.present, peer->rank);
		peer->is_vacant = !peer->is_member;
		if (peer->is_vacant)
			mask_store(w->health->ctrl, peer->rank, MASK_FOUND);
	}
	w->membership.yields = w->health->o.joins;
	view_write(w);
}

void view_halt(struct watchdog *w, uint64_t position)
{
	struct host_ctrl *ctrl = w->health->ctrl;
	struct membership *m = &w->membership;

	if (position >= w->heartbeat.halt)
		return;
	if (!is_set(w, HEARTBEAT_STALE)) {
		m->bits = HEARTBEAT_STALE;
		w->heartbeat.round++;
	}
	w->seen.changed_ns = w->seen.now_ns;
	w->heartbeat.halt = position;
	__atomic_store_n(&ctrl->halt_at, ctrl->origin + position, __ATOMIC_RELEASE);
}

void view_halt_now(struct watchdog *w)
{
	view_halt(w, position_shown(w->health->ctrl));
}

/* While a launch waits: positions now count from that one's. */
void era_begin(struct watchdog *w, uint64_t era)
{
	struct host_ctrl *ctrl = w->health->ctrl;

	__atomic_store_n(&ctrl->origin, ctrl->origin + w->heartbeat.position, __ATOMIC_RELEASE);
	w->heartbeat.era = era;
	w->heartbeat.position = w->heartbeat.halt = 0;
	w->membership.bits &= ~(uint64_t)HEARTBEAT_RESETS;
}

/* Its pledge stays in the heartbeat, for those who have yet to see it. */
void view_renew(struct watchdog *w)
{
	struct membership *m = &w->membership;

	if (is_set(w, HEARTBEAT_RESETS))
		era_begin(w, w->heartbeat.round);
	for_each_peer (peer, &w->seen) {
		uint64_t told = MASK_TOLD;

		peer->is_member = peer->has_come;
		peer->excludes = peer->is_accused = false;
		__atomic_compare_exchange_n(&peer_state_of(w->health->ctrl, peer->rank)->masked,
					    &told, MASK_NONE, false, __ATOMIC_RELEASE,
					    __ATOMIC_RELAXED);
	}
	m->bits &= HEARTBEAT_PLEDGES | HEARTBEAT_MAY_REDO;
	m->yields &= w->heartbeat.members == 1;
	m->view_round = w->heartbeat.round;
	m->stuck_ns = 0;
	view_write(w);
}

/* ---- For the caller's threads ---- */

static struct watchdog *watchdog_enter(struct health *h)
{
	pthread_mutex_lock(&h->watchdog->lock);
	return h->watchdog;
}

static void watchdog_leave(struct watchdog *w)
{
	pthread_cond_broadcast(&w->changed);
	pthread_mutex_unlock(&w->lock);
}

void health_reset(struct health *h, bool patient)
{
	struct watchdog *w = watchdog_enter(h);
	struct membership *m = &w->membership;

	view_halt_now(w);
	mask_store(h->ctrl, w->seen.self.rank, MASK_NONE);
	for_each_peer (peer, &w->seen) {
		if (!is_set(w, HEARTBEAT_RESETS))
			peer->was_masked = false;
		peer->was_masked |= is_masked(w, peer);
		peer->excludes = peer->is_accused = false;
		if (peer->is_vacant || (peer->ended && is_masked(w, peer)))
			continue;
		peer->is_member = true;
		mask_store(h->ctrl, peer->rank, MASK_NONE);
	}
	m->bits |= HEARTBEAT_RESETS;
	m->first_pledge = 0;
	m->is_patient = patient;
	w->seen.changed_ns = clock_ns();
	__atomic_store_n(&h->ctrl->excluded, 0, __ATOMIC_RELAXED);
	watchdog_leave(w);
}

struct tenant health_tenant(struct health *h, uint32_t rank)
{
	struct watchdog *w = watchdog_enter(h);
	const struct peer_health *peer = peer_of(w, rank);
	const uint64_t clears = HEARTBEAT_VOTES | HEARTBEAT_RESETS;
	const struct tenant tenant = {
		.is_linked = !peer->is_vacant,
		.has_ended = peer->ended,
		.is_given_up = is_masked(w, peer) && !peer->is_new,
		.is_clearing = (peer->heartbeat.beat & clears) == clears &&
			       peer->heartbeat.round > w->membership.view_round,
		.is_in_view = !latest_tables(h).view->masked[rank],
	};

	pthread_mutex_unlock(&w->lock);
	return tenant;
}

void health_unlink(struct health *h, uint32_t rank, const struct host_info *next)
{
	struct watchdog *w = watchdog_enter(h);
	struct peer_health *peer = peer_of(w, rank);

	peer_mask_quietly(w, peer);
	h->o.hosts[rank] = *next;
	*peer = (struct peer_health){rank, peer->link, peer->ctrl, .is_vacant = true};
	if (h->o.proxy)
		proxy_standing_set(h->o.proxy, rank, STANDING_NONE);
	watchdog_leave(w);
}

void health_link(struct health *h, uint32_t rank)
{
	struct watchdog *w = watchdog_enter(h);
	struct peer_health *peer = peer_of(w, rank);

	peer->is_vacant = false;
	peer->is_new = true;
	if (h->o.proxy)
		proxy_standing_set(h->o.proxy, rank, STANDING_LINKED);
	watchdog_leave(w);
}
