/* SPDX-License-Identifier: MIT */
#include "proxy/proxy.h"
#include "core/clock.h"
#include "core/error.h"
#include "fabric/fabric.h"
#include "proxy/exit.h"
#include "proxy/rest.h"
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TAG_LINK_MASK ((1U << TAG_LINK_BITS) - 1)

static_assert((int)TAG_LINK_BITS == (int)FABRIC_LINK_BITS, "a descriptor's tag is the fabric's");

enum {
	/* How long close waits for credits. A peer that has left without destroy sends none. */
	LINGER_MS = 2000,
	EXIT_MS = 10000, /* how long an exit waits for writes: it may be a failed program's */
};

/* A thread's own, but for `err` and `error`. */
struct rail {
	alignas(LINE_BYTES) struct proxy *proxy;
	struct fabric *fabric;
	uint32_t index;
	pthread_t thread;
	uint64_t head;		   /* descriptors taken */
	uint64_t refused_since_ns; /* for the one at the head, or 0 */
	int err;
	char error[ERROR_BYTES];
};

struct proxy {
	struct running running;
	struct proxy_opts o;
	char *window;
	struct mail *mail;
	uint32_t started, joined;
	uint64_t closing_ns;
	uint32_t closing_ms; /* the most that it waits from then */
	bool exited;
	bool settled; /* by the first rail: no rows are on their way in either direction */
	struct rail rails[MAX_RAILS];

	/* The first rail sends all credits, so each flag has one writer at a time. */
	uint64_t all_credited[CHANNELS], credited[][CHANNELS];
};

static bool ring_peek(const struct rail *r, struct desc *to)
{
	const struct far_layout *far = &r->proxy->o.layout;
	const struct desc *d = far_desc(far, r->proxy->window, r->index, r->head);

	/* The second pairs with the release in post(): the rows are complete. */
	to->seal = __atomic_load_n(&d->seal, __ATOMIC_RELAXED);
	to->range = __atomic_load_n(&d->range, __ATOMIC_ACQUIRE) ^ desc_lap(far, r->head);
	return to->seal >> 32 == (uint32_t)(r->head + 1) && !(to->range >> 2 * DESC_BITS);
}

/* A provider may refuse writes to a dead peer for ever, and never say why. */
static int rail_refused(struct rail *r, uint32_t link)
{
	const struct proxy_opts *o = &r->proxy->o;

	if (!r->refused_since_ns)
		r->refused_since_ns = clock_ns();
	if (clock_ns() - r->refused_since_ns < o->timeout_ms * NS_PER_MS)
		return 0;
	return error_set(ETIMEDOUT, "%s took no write to rank %u for %u ms (FERRY_TIMEOUT_MS)",
			 o->rails[r->index].nic, o->peers[link], o->timeout_ms);
}

/* This and the other pollers return how much they did, or an error. */
static int rail_send(struct rail *r)
{
	const struct proxy_opts *o = &r->proxy->o;
	struct desc d;
	int sent = 0;

	for (; sent < FABRIC_BATCH && ring_peek(r, &d); sent++, r->head++) {
		uint32_t tag = (uint32_t)d.seal, link = tag & TAG_LINK_MASK;
		uint32_t channel = tag >> TAG_CHANNEL_SHIFT & 1;
		uint64_t from = far_box_at(&o->layout, link, channel, OUTBOX);
		uint64_t to = far_box_at(&o->layout, o->back_links[link], channel, INBOX);
		uint64_t offset = d.range % (1 << DESC_BITS);
		int err = fabric_write(r->fabric, tag, from + offset, to + offset,
				       d.range >> DESC_BITS);

		if (err)
			return err == -EAGAIN ? rail_refused(r, link) : err;
		r->refused_since_ns = 0;
	}
	return sent;
}

static uint64_t progress_of(const struct proxy *p, uint32_t local, uint32_t channel)
{
	const struct mail *mail = (struct mail *)(p->o.windows + local * p->o.layout.bytes);

	/* Pairs with the release in report_progress(): that rank has read those rounds. */
	return __atomic_load_n(&mail->progress[channel], __ATOMIC_ACQUIRE);
}

/*
 * Tells the peers how many rounds the whole node has consumed. A kernel could not: it may be gone
 * before its neighbours finish. A credit may be lost if its peer has made its last call and left;
 * if that peer has not, its own deadline will pass.
 */
static int proxy_credit(struct proxy *p, uint32_t channel)
{
	uint64_t rounds = UINT64_MAX;
	bool refused = false;
	int sent = 0;

	for (uint32_t local = 0; local < p->o.locals; local++) {
		uint64_t progress = progress_of(p, local, channel);

		rounds = MIN(rounds, progress);
	}
	for (uint32_t link = 0; rounds != p->all_credited[channel] && link < p->o.links; link++) {
		if (p->credited[link][channel] == rounds)
			continue;
		if (fabric_signal(p->rails->fabric, tag_make(link, channel, FLAG_CREDIT, rounds))) {
			refused = true;
		} else {
			p->credited[link][channel] = rounds;
			sent++;
		}
	}
	if (!refused)
		p->all_credited[channel] = rounds;
	return sent;
}

/* No peer is more than a few rounds from this rank, so a tag's low bits say which it means. */
static int proxy_raise(struct proxy *p, uint32_t tag)
{
	uint32_t channel = tag >> TAG_CHANNEL_SHIFT & 1, index = (uint8_t)(tag >> TAG_FLAG_SHIFT);
	uint64_t near = progress_of(p, p->o.local, channel), *flag;
	int32_t ahead = (int32_t)(tag - ((uint32_t)near << TAG_ROUND_SHIFT)) >> TAG_ROUND_SHIFT;
	int64_t round = (int64_t)near + ahead;

	if (index > FLAG_CREDIT)
		return error_set(EPROTO, "rank %u sent the tag %#x, which no peer should send",
				 p->o.peers[tag & TAG_LINK_MASK], tag);
	flag = far_flag(&p->o.layout, p->window, tag & TAG_LINK_MASK, channel, index);
	/* Credits may overtake each other. Pairs with wait_for(): the write has been placed. */
	if (round > (int64_t)__atomic_load_n(flag, __ATOMIC_RELAXED))
		__atomic_store_n(flag, (uint64_t)round, __ATOMIC_RELEASE);
	return 0;
}

static int rail_poll(struct rail *r)
{
	uint32_t tags[FABRIC_BATCH], n = 0;
	int done = rail_send(r), all = done;

	for (uint32_t channel = 0; !r->index && channel < CHANNELS; channel++)
		all += proxy_credit(r->proxy, channel);
	if (done >= 0)
		all += done = fabric_poll(r->fabric, tags, &n);
	for (uint32_t i = 0; done >= 0 && i < n; i++)
		done = proxy_raise(r->proxy, tags[i]);
	return done < 0 ? done : all;
}

static bool steps_failed(const struct proxy *p)
{
	return __atomic_load_n(&p->mail->fault.code, __ATOMIC_RELAXED);
}

/* A completion does not prove that a write arrived, but the peer's credit does. */
static bool credits_settled(const struct proxy *p)
{
	for (uint32_t i = 0; i < p->o.links * CHANNELS; i++) {
		uint32_t link = i / CHANNELS, channel = i % CHANNELS;
		uint64_t rounds = progress_of(p, p->o.local, channel);

		if (p->credited[link][channel] < rounds ||
		    *far_flag(&p->o.layout, p->window, link, channel, FLAG_CREDIT) < rounds)
			return false;
	}
	return true;
}

static bool rail_may_leave(const struct rail *r)
{
	struct proxy *p = r->proxy;
	/* Pairs with the release in closing_start(): the rank's last call has ended. */
	uint64_t closing_ns = __atomic_load_n(&p->closing_ns, __ATOMIC_ACQUIRE), waited_ms;
	bool drained;

	/* Relaxed: after an abort, nothing that is on its way matters. */
	if (!closing_ns || __atomic_load_n(&p->mail->abort, __ATOMIC_RELAXED))
		return closing_ns;
	waited_ms = (clock_ns() - closing_ns) / NS_PER_MS;
	drained = !ring_peek(r, &(struct desc){0}) && !fabric_busy(r->fabric, false);
	/* Relaxed: the other rails only leave on it. */
	if (!r->index && credits_settled(p))
		__atomic_store_n(&p->settled, true, __ATOMIC_RELAXED);
	if (waited_ms < MIN(p->closing_ms, LINGER_MS))
		return drained && __atomic_load_n(&p->settled, __ATOMIC_RELAXED) &&
		       !fabric_busy(r->fabric, true);
	return drained || steps_failed(p) || waited_ms >= p->closing_ms;
}

static void *rail_run(void *arg)
{
	struct rail *r = arg;
	struct rest rest = {0};
	int done = 0;

	while (done >= 0 && !rail_may_leave(r)) {
		done = rail_poll(r);
		rest_after(&rest, done);
	}
	if (done < 0 && !steps_failed(r->proxy)) {
		snprintf(r->error, sizeof(r->error), "%s", ferry_last_error());
		/* Pairs with the acquire in proxy_error(), also for steps that see the abort. */
		__atomic_store_n(&r->err, done, __ATOMIC_RELEASE);
		__atomic_store_n(&r->proxy->mail->abort, 1, __ATOMIC_RELEASE);
	}
	return NULL;
}

int proxy_error(const struct proxy *p)
{
	for (const struct rail *r = p->rails; r < p->rails + p->started; r++) {
		int err = __atomic_load_n(&r->err, __ATOMIC_ACQUIRE);

		if (err)
			return error_set(-err, "rank %u: %s", p->o.rank, r->error);
	}
	/* Pairs with the release in exit_stop(), also for steps that see the abort. */
	if (__atomic_load_n(&p->exited, __ATOMIC_ACQUIRE))
		return error_set(ESHUTDOWN, "rank %u's process is exiting", p->o.rank);
	return 0;
}

static void closing_start(struct proxy *p, uint32_t most_ms)
{
	p->closing_ms = MIN(p->o.timeout_ms, most_ms);
	__atomic_store_n(&p->closing_ns, clock_ns(), __ATOMIC_RELEASE);
}

static void rails_join(struct proxy *p)
{
	while (p->joined < p->started)
		pthread_join(p->rails[p->joined++].thread, NULL);
}

static void exit_warn(struct running *r)
{
	closing_start((struct proxy *)r, EXIT_MS);
}

/* Other threads and later exit handlers may still make calls, which must not wait. */
static void exit_stop(struct running *r)
{
	struct proxy *p = (struct proxy *)r;

	rails_join(p);
	__atomic_store_n(&p->exited, true, __ATOMIC_RELEASE);
	__atomic_store_n(&p->mail->abort, 1, __ATOMIC_RELEASE);
}

static int rail_start(struct rail *r, const cpu_set_t *cpus)
{
	pthread_attr_t attr;
	sigset_t all, callers;
	int err;

	pthread_attr_init(&attr);
	pthread_attr_setaffinity_np(&attr, sizeof(*cpus), cpus);
	/* The program's signals are for the program's threads. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &callers);
	err = errno = pthread_create(&r->thread, &attr, rail_run, r);
	pthread_sigmask(SIG_SETMASK, &callers, NULL);
	pthread_attr_destroy(&attr);
	if (err == EINVAL)
		return error_set(EINVAL, "FERRY_PROXY_CPUS names CPUs that this job may not use");
	if (err)
		return error_system("start a proxy thread");
	pthread_setname_np(r->thread, "ferry-proxy");
	return 0;
}

int proxy_open(const struct proxy_opts *opts, struct proxy **out)
{
	size_t bytes = ROUND_UP(sizeof(struct proxy) + sizeof(uint64_t) * CHANNELS * opts->links,
				LINE_BYTES);
	struct proxy *p = aligned_alloc(LINE_BYTES, bytes);
	int err = 0;

	if (!p)
		return error_memory();
	memset(p, 0, bytes);
	p->o = *opts;
	p->window = opts->windows + opts->local * opts->layout.bytes;
	p->mail = (struct mail *)p->window;
	for (uint32_t i = 0; !err && i < opts->layout.rails; i++) {
		p->rails[i] =
			(struct rail){.proxy = p, .fabric = opts->rails[i].fabric, .index = i};
		err = rail_start(&p->rails[i], &opts->rails[i].cpus);
		p->started += !err;
	}
	if (err) {
		proxy_close(p);
		return err;
	}
	p->running = (struct running){.warn = exit_warn, .stop = exit_stop};
	running_add(&p->running);
	*out = p;
	return 0;
}

void proxy_close(struct proxy *p)
{
	if (!p)
		return;
	running_drop(&p->running);
	closing_start(p, UINT32_MAX);
	rails_join(p);
	free(p);
}
