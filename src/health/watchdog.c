/* SPDX-License-Identifier: MIT */
#include "health/watchdog.h"
#include "health/describe.h"
#include "health/presence.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/thread.h"
#include <stdlib.h>

enum {
	TICKS = 64, /* in a deadline: a cycle of waits takes up to half as many to show */
	SHORTEST_TICK_MS = 2,
	LONGEST_TICK_MS = 100,
	MASKS_TICK_MS = 20, /* the longest where a loss is to cost little */
	HURRY_MS = 1000,    /* of the shortest ticks, after a change of the membership */
	ASKING_MS = 100,    /* at most, before a wait makes the rank ask for heartbeats */
	SUSPECT_MS = 5000,
};

static const struct fault *peers_error(const struct watchdog *w)
{
	const struct proxy *proxy = w->health->o.proxy;

	if (proxy && proxy_peers_error(proxy))
		return proxy_peers_error(proxy);
	for_each_peer (peer, &w->seen)
		if (peer->ctrl && __atomic_load_n(&peer->ctrl->has_error, __ATOMIC_ACQUIRE))
			return &peer->ctrl->first_error;
	return NULL;
}

/* Without masks, one rank's failure is all ranks'. */
static void errors_hear(struct watchdog *w)
{
	const struct fault *told = peers_error(w);
	struct fault fault;

	if (!told)
		return;
	fault = *told;
	if (fault_is_valid(&w->health->o, &fault))
		health_fail(w->health, fault);
}

static void write_failed(struct watchdog *w, uint32_t link, uint32_t rail, int error)
{
	const uint16_t rank = (uint16_t)w->seen.self.rank;
	const struct fault fault = {
		.detail.net = {error > 0 && error <= MAX_ERRNO ? error : EIO, w->peers[link].rank},
		.culprit = rank,
		.witness = rank,
		.code = FAULT_WRITE,
		.rail = (uint8_t)rail,
	};

	/* With masks the two part. If the target still answers the others, this rank goes. */
	if (w->seen.masks && is_candidate(w, &w->peers[link]) && !w->peers[link].ended) {
		w->membership.yields = true;
		peer_mask(w, &w->peers[link], &fault);
	} else if (!w->seen.masks && w->write.fault.code == FAULT_NONE) {
		w->write = (struct failed_write){fault, .since_ns = w->seen.now_ns};
	}
}

static void writes_judge(struct watchdog *w)
{
	const struct health_opts *o = &w->health->o;
	const struct fault *failed = &w->write.fault;
	struct fault fault;

	for (uint32_t link = 0; link < o->map->endpoint_links; link++) {
		for (uint32_t rail = 0; rail < o->rails; rail++) {
			int error = proxy_take_write_error(o->proxy, rail, link);

			if (error)
				write_failed(w, link, rail, error);
		}
	}
	if (failed->code == FAULT_NONE)
		return;
	if (peer_of(w, failed->detail.net.target)->rails[failed->rail].heard_ns == w->seen.now_ns)
		w->write.answers++;
	fault = blame_write(&w->seen, &w->write);
	if (fault.code != FAULT_NONE)
		health_fail(w->health, fault);
}

/* The deadline may be minutes away. */
static void silences_warn(const struct watchdog *w)
{
	const struct health_opts *o = &w->health->o;
	char text[RANK_TEXT_BYTES];

	for_each_peer (peer, &w->seen)
		if (MIN(peer_silence_ns(peer), peer->waited_ns) >= SUSPECT_MS * NS_PER_MS)
			log_warn(o->log, "%s is awaited, and has not answered for %d s",
				 rank_text(o, peer->rank, peer->worst_rail, text),
				 SUSPECT_MS / 1000);
}

static void mask_or_fail(struct watchdog *w, const struct fault *fault)
{
	enum remedy remedy = blame_remedy(&w->seen, fault);

	/* A vote is no wait for this rank's own work, nor can its ranks differ in their calls. */
	if (is_set(w, HEARTBEAT_VOTES) && remedy == REMEDY_FAIL_GROUP)
		remedy = REMEDY_MASK_PEER;
	switch (remedy) {
	case REMEDY_FAIL_GROUP:
		health_fail(w->health, *fault);
		break;
	case REMEDY_EXCLUDE_SELF:
		self_exclude(w);
		break;
	case REMEDY_MASK_PEER:
		peer_mask(w, peer_of(w, fault->culprit), fault);
		break;
	}
}

/* This and the next return the bits of the rank's next heartbeat. */
static uint64_t waits_judge(struct watchdog *w, uint64_t tick_ns)
{
	struct snapshot *seen = &w->seen;
	uint64_t longest_ns = waits_read(w), bits = 0;
	struct fault fault;

	writes_judge(w);
	local_peers_observe(w);
	if (seen->masks)
		longest_ns = members_await(w, longest_ns, tick_ns);
	if (w->write.fault.code != FAULT_NONE ||
	    longest_ns >= MIN(seen->timeout_ns / 16, ASKING_MS * NS_PER_MS)) {
		bits = HEARTBEAT_ASKS;
		w->asking_ns = seen->now_ns;
	}
	silences_warn(w);
	if (blame_own_depth(seen) || is_set(w, HEARTBEAT_VOTES))
		seen->self.excused_ns = seen->now_ns;
	/* A reset has its own limits, and does not count as part of a cycle. */
	if (is_set(w, HEARTBEAT_RESETS))
		return bits | is_set(w, HEARTBEAT_VOTES);
	fault = blame_waits(seen);
	/* A failed write knows more of the cause than the waits that follow from it. */
	if (fault.code != FAULT_NONE && w->write.fault.code == FAULT_NONE)
		mask_or_fail(w, &fault);
	return bits | blame_own_depth(seen);
}

static uint64_t watchdog_judge(struct watchdog *w, uint64_t tick_ns)
{
	uint64_t bits;

	if (!w->seen.masks) {
		errors_hear(w);
		return health_first_error(w->health) ? 0 : waits_judge(w, tick_ns);
	}
	if (health_first_error(w->health)) {
		view_halt_now(w);
		return HEARTBEAT_MASKED | HEARTBEAT_OUT | HEARTBEAT_STALE;
	}
	vote_open(w);
	news_hear(w);
	bits = waits_judge(w, tick_ns);
	if (is_set(w, HEARTBEAT_VOTES))
		vote_tick(w, tick_ns);
	accusation_make(w);
	if (health_check_exclusion(w->health))
		bits |= HEARTBEAT_OUT;
	return bits | w->membership.bits;
}

/* A rank that was itself stopped has heard nothing, and must give the others their time again. */
static void watchdog_resume(struct watchdog *w)
{
	w->write.since_ns = w->seen.now_ns;
	w->membership.asked_ns = w->seen.now_ns;
	w->seen.self.excused_ns = w->seen.now_ns;
	for_each_peer (peer, &w->seen)
		peer->excused_ns = w->seen.now_ns;
}

static void watchdog_tick(struct watchdog *w, uint64_t slept_ns)
{
	uint64_t tick_ns = clock_ns() - w->seen.now_ns, bits;

	w->seen.now_ns += tick_ns;
	if (tick_ns > MAX(w->seen.timeout_ns / 2, 8 * slept_ns)) {
		watchdog_resume(w);
		tick_ns = slept_ns;
	}
	heartbeats_hear(w, tick_ns);
	bits = watchdog_judge(w, tick_ns);
	w->heartbeat.beat = (heartbeat_ticks(w->heartbeat) + 1) * HEARTBEAT_TICK | bits;
	heartbeat_store(&w->health->ctrl->heartbeat, w->heartbeat);
	status_publish(w);
}

static uint64_t sleep_ns(const struct watchdog *w)
{
	uint64_t ms = MIN(w->seen.timeout_ns / TICKS / NS_PER_MS, LONGEST_TICK_MS);

	if (w->seen.masks)
		ms = MIN(ms, MASKS_TICK_MS);
	if (ms < SHORTEST_TICK_MS || w->seen.now_ns < w->seen.changed_ns + HURRY_MS * NS_PER_MS)
		ms = SHORTEST_TICK_MS;
	return ms * NS_PER_MS;
}

static void *watchdog_run(void *arg)
{
	struct watchdog *w = arg;
	uint64_t slept_ns = 0;

	presence_hold(w->health->ctrl);
	pthread_mutex_lock(&w->lock);
	/* health_open() goes on once the lock is free again, which is after the first tick. */
	pthread_cond_broadcast(&w->changed);
	while (!w->leaving) {
		watchdog_tick(w, slept_ns);
		slept_ns = sleep_ns(w);
		thread_wait(&w->changed, &w->lock, slept_ns);
	}
	pthread_mutex_unlock(&w->lock);
	/* The others must hear of a last call's failure, even if the caller never asked. */
	health_first_error(w->health);
	presence_release(w->health->ctrl);
	return NULL;
}

static struct host_ctrl *ctrl_of(const struct health_opts *o, uint32_t local_rank)
{
	return (struct host_ctrl *)(o->host_windows + local_rank * o->plan->host.bytes);
}

static void peer_add(struct watchdog *w, struct peer_health peer)
{
	w->peer_index[peer.rank] = (uint16_t)w->seen.peer_count;
	w->peers[w->seen.peer_count++] = peer;
}

static void peers_list(struct watchdog *w, const struct health_opts *o)
{
	const struct rank_map *map = o->map;

	w->seen = (struct snapshot){
		.nodes = map->nodes,
		.masks = map->masks,
		.now_ns = clock_ns(),
		.timeout_ns = o->timeout_ms * NS_PER_MS,
		.self = {.rank = map->rank, .link = map->endpoint_links},
		.peers = w->peers,
	};
	for (uint32_t link = 0; link < map->endpoint_links; link++)
		peer_add(w, (struct peer_health){.rank = map->peers[link], .link = link});
	for (uint32_t i = 0; i < map->local_ranks; i++)
		if (i != map->local_rank)
			peer_add(w, (struct peer_health){.rank = local_members_of(map)[i],
							 .ctrl = ctrl_of(o, i)});
}

int health_open(struct health *h, const struct health_opts *opts)
{
	const size_t peers = opts->map->endpoint_links + opts->map->local_ranks;
	struct watchdog *w = calloc(1, sizeof(*w) + peers * sizeof(*w->peers));
	int err;

	if (!w)
		return error_memory();
	*h = (struct health){
		.o = *opts, .ctrl = ctrl_of(opts, opts->map->local_rank), .watchdog = w};
	pthread_mutex_init(&h->error_lock, NULL);
	w->health = h;
	w->status_file = status_open();
	pthread_mutex_init(&w->lock, NULL);
	thread_condition_init(&w->changed);
	peers_list(w, opts);
	if (opts->map->masks)
		membership_open(w);
	presence_init(h->ctrl);
	err = thread_start(&w->thread, "ferry-watch", NULL, watchdog_run, w);
	if (err)
		return err;
	w->started = true;
	/* A rank that died before its first heartbeat would be known only at the deadline. */
	pthread_mutex_lock(&w->lock);
	while (!heartbeat_ticks(w->heartbeat))
		pthread_cond_wait(&w->changed, &w->lock);
	pthread_mutex_unlock(&w->lock);
	return 0;
}

void health_close(struct health *h)
{
	struct watchdog *w = h->watchdog;

	if (!w)
		return;
	pthread_mutex_lock(&w->lock);
	w->leaving = true;
	pthread_cond_broadcast(&w->changed);
	pthread_mutex_unlock(&w->lock);
	if (w->started)
		pthread_join(w->thread, NULL);
	status_close(w->status_file);
	pthread_cond_destroy(&w->changed);
	pthread_mutex_destroy(&w->lock);
	pthread_mutex_destroy(&h->error_lock);
	free(w);
}
