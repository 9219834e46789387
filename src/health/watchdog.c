/* SPDX-License-Identifier: MIT */
/* The watchdog's thread, and what it hears. */
#include "health/watchdog.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/thread.h"
#include <stdlib.h>

enum {
	TICKS = 64, /* in a deadline: a cycle of waits takes up to half as many to show */
	SHORTEST_TICK_MS = 2,
	LONGEST_TICK_MS = 100,
};

static struct heartbeat heartbeat_read(const struct watchdog *w, const struct peer_health *c,
				       uint32_t rail)
{
	struct heartbeat p;

	if (!c->ctrl)
		return proxy_heartbeat(w->group->proxy, rail, c->link);
	p = heartbeat_for(c->ctrl, w->group->view.rank);
	/* A local peer writes straight into this rank's window, so nothing is ever on its way. */
	p.beat |= HEARTBEAT_SETTLED;
	return p;
}

static void contact_hear(struct watchdog *w, struct peer_health *c, uint64_t tick_ns)
{
	uint32_t depth;

	/* Before its last heartbeat and its first error are read, which may say why. */
	if (c->ctrl && c->heartbeat.beat >= HEARTBEAT_TICK && !c->ended)
		c->ended = presence_has_ended(c->ctrl);
	for (uint32_t i = 0; i < (c->ctrl ? 1 : w->group->wire.rails); i++) {
		struct heartbeat p = heartbeat_read(w, c, i);

		if (p.beat / HEARTBEAT_TICK != c->rails[i].heartbeat.beat / HEARTBEAT_TICK) {
			c->rails[i].heard_ns = w->now_ns;
			c->rails[i].silent_ns = 0;
			if (p.beat & HEARTBEAT_ASKS && c != &w->self)
				w->troubled_ns = w->now_ns;
		} else if (c->ctrl || w->heartbeat.beat & HEARTBEAT_ASKS) {
			c->rails[i].silent_ns += tick_ns;
		}
		c->rails[i].heartbeat = p;
		if (p.beat / HEARTBEAT_TICK >= c->heartbeat.beat / HEARTBEAT_TICK)
			c->heartbeat = p;
		if (!i || c->rails[i].heard_ns < c->rails[c->worst].heard_ns)
			c->worst = i;
	}
	depth = c->heartbeat.beat & HEARTBEAT_DEPTH;
	if (depth && depth < HEARTBEAT_DEPTH)
		c->excused_ns = MAX(c->excused_ns, c->rails[c->worst].heard_ns);
}

/* Without masks, one rank's failure is all ranks'. */
static void verdicts_hear(struct watchdog *w)
{
	struct ferry_group *g = w->group;
	const struct fault *told = g->proxy ? proxy_error(g->proxy) : NULL;
	struct fault f;

	for (const struct peer_health *c = w->contacts; !told && c < w->contacts + w->n; c++)
		if (c->ctrl && __atomic_load_n(&c->ctrl->has_error, __ATOMIC_ACQUIRE))
			told = &c->ctrl->first_error;
	if (!told)
		return;
	f = *told;
	if (fault_is_valid(g, &f))
		fault_declare(g, f);
}

/* A rank that was itself stopped has heard nothing, and must give the others their time again. */
static void watch_resume(struct watchdog *w)
{
	w->self.excused_ns = w->broken_ns = w->now_ns;
	w->join_ns = 0;
	for (uint32_t i = 0; i < w->n; i++)
		w->contacts[i].excused_ns = w->now_ns;
}

/* Returns the bits of the rank's next heartbeat. */
static uint64_t watch_judge(struct watchdog *w)
{
	struct ferry_group *g = w->group;
	uint64_t bits = 0;

	if (fault_find(g))
		return g->opts.masks ? HEARTBEAT_MASKED | HEARTBEAT_OUT : 0;
	if (!heartbeat_is_joining(w->heartbeat))
		bits = blame_tick(w);
	else if (join_tick(w))
		bits = HEARTBEAT_ASKS | 1;
	return exclusion_check(g) ? bits | HEARTBEAT_OUT : bits;
}

static void watch_tick(struct watchdog *w, uint64_t expected_ns)
{
	struct ferry_group *g = w->group;
	uint64_t tick_ns = clock_ns() - w->now_ns, bits;

	w->now_ns += tick_ns;
	if (tick_ns > MAX(w->timeout_ns / 2, 8 * expected_ns)) {
		watch_resume(w);
		tick_ns = expected_ns;
	}
	for (uint32_t i = 0; i < w->n; i++)
		contact_hear(w, &w->contacts[i], tick_ns);
	if (g->proxy)
		contact_hear(w, &w->self, tick_ns);
	if (!g->opts.masks)
		verdicts_hear(w);
	bits = watch_judge(w);
	w->heartbeat.beat = (w->heartbeat.beat / HEARTBEAT_TICK + 1) * HEARTBEAT_TICK | bits;
	heartbeat_store(&group_ctrl(g)->heartbeat, w->heartbeat);
	status_publish(w);
}

static void *watch_run(void *arg)
{
	struct watchdog *w = arg;

	presence_hold(group_ctrl(w->group));
	pthread_mutex_lock(&w->lock);
	for (uint64_t tick_ns = 0; !w->leaving;) {
		uint64_t ms = MIN(w->timeout_ns / TICKS / NS_PER_MS, LONGEST_TICK_MS);

		watch_tick(w, tick_ns);
		if (ms < SHORTEST_TICK_MS || (heartbeat_is_joining(w->heartbeat) && w->join_ns))
			ms = SHORTEST_TICK_MS;
		tick_ns = ms * NS_PER_MS;
		thread_wait(&w->changed, &w->lock, tick_ns);
	}
	pthread_mutex_unlock(&w->lock);
	/* The others must hear of a last call's failure, even if the caller never asked. */
	fault_find(w->group);
	presence_release(group_ctrl(w->group));
	return NULL;
}

static void contact_add(struct watchdog *w, struct peer_health c)
{
	w->contact_of[c.rank] = (uint16_t)w->n;
	w->contacts[w->n++] = c;
}

int watch_open(struct ferry_group *g)
{
	const struct dev_comm *v = &g->view;
	uint32_t wires = g->proxy ? v->wires : 0;
	struct watchdog *w =
		calloc(1, sizeof(*w) + (wires + g->nodes.p2p_ranks) * sizeof(*w->contacts));
	int err;

	if (!w)
		return error_memory();
	g->watch = w;
	w->group = g;
	w->now_ns = clock_ns();
	w->timeout_ns = v->timeout_ns;
	w->self = (struct peer_health){.rank = v->rank, .link = wires};
	for (uint32_t link = 0; link < wires; link++)
		contact_add(w, (struct peer_health){.rank = g->nodes.peers[link], .link = link});
	for (uint32_t i = 0; i < g->nodes.p2p_ranks; i++)
		if (i != v->p2p_rank)
			contact_add(
				w, (struct peer_health){
					   .rank = g->nodes.p2p_rank_ranks[i],
					   .ctrl = (struct host_ctrl *)(g->far +
									i * v->host_layout.bytes)});
	pthread_mutex_init(&w->lock, NULL);
	thread_condition_init(&w->changed);
	w->status = status_open();
	presence_init(group_ctrl(g));
	err = thread_start(&w->thread, "ferry-watch", NULL, watch_run, w);
	w->started = !err;
	return err;
}

void watch_close(struct watchdog *w)
{
	if (!w)
		return;
	pthread_mutex_lock(&w->lock);
	w->leaving = true;
	pthread_cond_broadcast(&w->changed);
	pthread_mutex_unlock(&w->lock);
	if (w->started)
		pthread_join(w->thread, NULL);
	status_close(w->status);
	pthread_cond_destroy(&w->changed);
	pthread_mutex_destroy(&w->lock);
	free(w);
}
