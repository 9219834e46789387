/* SPDX-License-Identifier: MIT */
/* The watch's thread, and what it hears. */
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

static struct pulse pulse_read(const struct watch *w, const struct contact *c, uint32_t rail)
{
	struct pulse p;

	if (!c->mail)
		return proxy_pulse(w->group->proxy, rail, c->link);
	p = pulse_for(c->mail, w->group->view.rank);
	/* A neighbour writes straight into this rank's window, so nothing is ever on its way. */
	p.beat |= PULSE_SETTLED;
	return p;
}

static void contact_hear(struct watch *w, struct contact *c, uint64_t tick_ns)
{
	uint32_t depth;

	/* Before its last pulse and its verdict are read, which may say why. */
	if (c->mail && c->pulse.beat >= PULSE_BEAT && !c->ended)
		c->ended = presence_has_ended(c->mail);
	for (uint32_t i = 0; i < (c->mail ? 1 : w->group->wire.rails); i++) {
		struct pulse p = pulse_read(w, c, i);

		if (p.beat / PULSE_BEAT != c->rails[i].pulse.beat / PULSE_BEAT) {
			c->rails[i].heard_ns = w->now_ns;
			c->rails[i].silent_ns = 0;
			if (p.beat & PULSE_ASKS && c != &w->self)
				w->troubled_ns = w->now_ns;
		} else if (c->mail || w->pulse.beat & PULSE_ASKS) {
			c->rails[i].silent_ns += tick_ns;
		}
		c->rails[i].pulse = p;
		if (p.beat / PULSE_BEAT >= c->pulse.beat / PULSE_BEAT)
			c->pulse = p;
		if (!i || c->rails[i].heard_ns < c->rails[c->worst].heard_ns)
			c->worst = i;
	}
	depth = c->pulse.beat & PULSE_DEPTH;
	if (depth && depth < PULSE_DEPTH)
		c->excused_ns = MAX(c->excused_ns, c->rails[c->worst].heard_ns);
}

/* Without masks, one rank's failure is all ranks'. */
static void verdicts_hear(struct watch *w)
{
	struct ferry_group *g = w->group;
	const struct fault *told = g->proxy ? proxy_verdict(g->proxy) : NULL;
	struct fault f;

	for (const struct contact *c = w->contacts; !told && c < w->contacts + w->n; c++)
		if (c->mail && __atomic_load_n(&c->mail->judged, __ATOMIC_ACQUIRE))
			told = &c->mail->verdict;
	if (!told)
		return;
	f = *told;
	if (fault_is_valid(g, &f))
		fault_declare(g, f);
}

/* A rank that was itself stopped has heard nothing, and must give the others their time again. */
static void watch_resume(struct watch *w)
{
	w->self.excused_ns = w->broken_ns = w->now_ns;
	w->join_ns = 0;
	for (uint32_t i = 0; i < w->n; i++)
		w->contacts[i].excused_ns = w->now_ns;
}

/* Returns the bits of the rank's next pulse. */
static uint64_t watch_judge(struct watch *w)
{
	struct ferry_group *g = w->group;
	uint64_t bits = 0;

	if (fault_find(g))
		return g->opts.masks ? PULSE_MASKED | PULSE_OUT : 0;
	if (!pulse_is_joining(w->pulse))
		bits = blame_tick(w);
	else if (join_tick(w))
		bits = PULSE_ASKS | 1;
	return exclusion_check(g) ? bits | PULSE_OUT : bits;
}

static void watch_tick(struct watch *w, uint64_t expected_ns)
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
	w->pulse.beat = (w->pulse.beat / PULSE_BEAT + 1) * PULSE_BEAT | bits;
	pulse_store(&group_mail(g)->pulse, w->pulse);
	status_publish(w);
}

static void *watch_run(void *arg)
{
	struct watch *w = arg;

	presence_hold(group_mail(w->group));
	pthread_mutex_lock(&w->lock);
	for (uint64_t tick_ns = 0; !w->leaving;) {
		uint64_t ms = MIN(w->timeout_ns / TICKS / NS_PER_MS, LONGEST_TICK_MS);

		watch_tick(w, tick_ns);
		if (ms < SHORTEST_TICK_MS || (pulse_is_joining(w->pulse) && w->join_ns))
			ms = SHORTEST_TICK_MS;
		tick_ns = ms * NS_PER_MS;
		thread_wait(&w->changed, &w->lock, tick_ns);
	}
	pthread_mutex_unlock(&w->lock);
	/* The others must hear of a last call's failure, even if the caller never asked. */
	fault_find(w->group);
	presence_release(group_mail(w->group));
	return NULL;
}

static void contact_add(struct watch *w, struct contact c)
{
	w->contact_of[c.rank] = (uint16_t)w->n;
	w->contacts[w->n++] = c;
}

int watch_open(struct ferry_group *g)
{
	const struct view *v = &g->view;
	uint32_t wires = g->proxy ? v->wires : 0;
	struct watch *w = calloc(1, sizeof(*w) + (wires + g->nodes.sharers) * sizeof(*w->contacts));
	int err;

	if (!w)
		return error_memory();
	g->watch = w;
	w->group = g;
	w->now_ns = clock_ns();
	w->timeout_ns = v->timeout_ns;
	w->self = (struct contact){.rank = v->rank, .link = wires};
	for (uint32_t link = 0; link < wires; link++)
		contact_add(w, (struct contact){.rank = g->nodes.peers[link], .link = link});
	for (uint32_t i = 0; i < g->nodes.sharers; i++)
		if (i != v->sharer)
			contact_add(w, (struct contact){
					       .rank = g->nodes.sharer_ranks[i],
					       .mail = (struct mail *)(g->far +
								       i * v->far_layout.bytes)});
	pthread_mutex_init(&w->lock, NULL);
	thread_condition_init(&w->changed);
	w->status = status_open();
	presence_init(group_mail(g));
	err = thread_start(&w->thread, "ferry-watch", NULL, watch_run, w);
	w->started = !err;
	return err;
}

void watch_close(struct watch *w)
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
