/* SPDX-License-Identifier: MIT */
#include "proxy/proxy.h"
#include "core/clock.h"
#include "core/error.h"
#include "fabric/fabric.h"
#include <ferry.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#define NO_CREDIT UINT64_MAX
#define TAG_PEER_MASK ((1U << TAG_PEER_BITS) - 1)

enum {
	/* How long close waits for credits. A peer that has left without destroy sends none. */
	LINGER_MS = 2000,
};

struct link {
	uint64_t credited[CHANNELS]; /* the last credit sent, or NO_CREDIT */
	bool heard;
};

struct proxy {
	struct proxy_opts o;
	char *window;
	struct mail *mail;
	pthread_t thread;

	/* The thread's own. */
	uint64_t head;			     /* descriptors taken */
	uint64_t refused_since_ns;	     /* for the one at the head, or 0 */
	uint64_t credited[CHANNELS];	     /* what every link has been sent, or NO_CREDIT */
	uint16_t link_of[TAG_PEER_MASK + 1]; /* 1 + a rank's link, or 0 */

	/* Written by the thread and read by others, but for `closing_ns`. */
	uint64_t closing_ns, bytes, writes;
	int err;
	char error[ERROR_BYTES];
	struct link links[];
};

static int proxy_write(struct proxy *p, struct fabric_write w, bool counted)
{
	int err;

	w.immediate = (w.immediate & ~TAG_PEER_MASK) | p->o.rank;
	err = fabric_write(p->o.fabric, &w);
	if (!err && counted) {
		/* Relaxed: statistics vouch for nothing. */
		__atomic_store_n(&p->bytes, p->bytes + w.bytes, __ATOMIC_RELAXED);
		__atomic_store_n(&p->writes, p->writes + 1, __ATOMIC_RELAXED);
	}
	return err;
}

static const struct desc *ring_peek(const struct proxy *p)
{
	const struct far_layout *far = &p->o.layout;
	const struct desc *d =
		(struct desc *)(p->window + far->ring_at) + (p->head & far->ring_mask);

	/* Pairs with the release in post(): the descriptor and its rows are complete. */
	return __atomic_load_n(&d->seal, __ATOMIC_ACQUIRE) >> 32 == (uint32_t)(p->head + 1) ? d
											    : NULL;
}

/* A provider may refuse writes to a dead peer for ever, and never say why. */
static int proxy_refused(struct proxy *p, uint32_t link)
{
	if (!p->refused_since_ns)
		p->refused_since_ns = clock_ns();
	if (clock_ns() - p->refused_since_ns < p->o.timeout_ms * NS_PER_MS)
		return 0;
	return error_set(ETIMEDOUT,
			 "provider %s took no write to rank %u for %u ms (FERRY_TIMEOUT_MS)",
			 fabric_provider(p->o.fabric), p->o.peers[link], p->o.timeout_ms);
}

/* This and the other pollers return how much they did, or an error. */
static int proxy_send(struct proxy *p)
{
	const struct desc *d;
	int sent = 0;

	for (; sent < FABRIC_BATCH && (d = ring_peek(p)); sent++, p->head++) {
		uint32_t tag = (uint32_t)d->seal, link = tag & TAG_PEER_MASK;
		uint32_t channel = tag >> TAG_CHANNEL_SHIFT & 1;
		const struct fabric_write w = {
			.link = link,
			.immediate = tag,
			.from = far_box_at(&p->o.layout, link, channel, OUTBOX) + d->offset,
			.to = far_box_at(&p->o.layout, p->o.back_links[link], channel, INBOX) +
			      d->offset,
			.bytes = d->bytes,
			.vital = true,
		};
		int err = proxy_write(p, w, true);

		if (err)
			return err == -EAGAIN ? proxy_refused(p, link) : err;
		p->refused_since_ns = 0;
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
 * before its neighbours finish. Credit 0 is the greeting. Later ones may fail, as a peer that has
 * made its last call may leave; if it has not, its own deadline will pass.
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
	for (uint32_t link = 0; rounds != p->credited[channel] && link < p->o.links; link++) {
		const struct fabric_write w = {
			.link = link,
			.immediate = tag_make(0, channel, FLAG_CREDIT, rounds),
			.from = offsetof(struct mail, blank),
			.to = offsetof(struct mail, sink),
			.bytes = sizeof(p->mail->sink),
			.vital = !rounds,
		};
		uint64_t *credited = &p->links[link].credited[channel];
		int err = *credited == rounds ? 0 : proxy_write(p, w, rounds);

		if (err && err != -EAGAIN)
			return err;
		sent += !err && *credited != rounds;
		refused |= err;
		*credited = err ? *credited : rounds;
	}
	if (!refused)
		p->credited[channel] = rounds;
	return sent;
}

/* No peer is more than a few rounds from this rank, so a tag's low bits say which it means. */
static int proxy_raise(struct proxy *p, uint32_t tag)
{
	uint32_t link = p->link_of[tag & TAG_PEER_MASK] - 1U,
		 channel = tag >> TAG_CHANNEL_SHIFT & 1;
	uint32_t index = (uint8_t)(tag >> TAG_FLAG_SHIFT);
	uint64_t near = progress_of(p, p->o.local, channel), *flag;
	int32_t ahead = (int32_t)(tag - ((uint32_t)near << TAG_ROUND_SHIFT)) >> TAG_ROUND_SHIFT;
	int64_t round = (int64_t)near + ahead;

	if (link >= p->o.links || index > FLAG_CREDIT)
		return error_set(EPROTO, "got the immediate %#x, which no peer should send", tag);
	flag = far_flag(&p->o.layout, p->window, link, channel, index);
	/* Credits may overtake each other. Pairs with wait_for(): the write has been placed. */
	if (round > (int64_t)*flag)
		__atomic_store_n(flag, (uint64_t)round, __ATOMIC_RELEASE);
	__atomic_store_n(&p->links[link].heard, true, __ATOMIC_RELAXED);
	return 0;
}

static int proxy_receive(struct proxy *p)
{
	uint32_t tags[FABRIC_BATCH], n;
	int done = fabric_poll(p->o.fabric, tags, &n);

	for (uint32_t i = 0; i < n; i++) {
		int err = proxy_raise(p, tags[i]);

		if (err)
			return err;
	}
	return done;
}

static int proxy_poll(struct proxy *p)
{
	int done = proxy_send(p), all = done;

	for (uint32_t channel = 0; done >= 0 && channel < CHANNELS; channel++)
		all += done = proxy_credit(p, channel);
	if (done >= 0)
		all += done = proxy_receive(p);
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

		if (p->links[link].credited[channel] < rounds ||
		    *far_flag(&p->o.layout, p->window, link, channel, FLAG_CREDIT) < rounds)
			return false;
	}
	return !fabric_pending(p->o.fabric, false);
}

static bool proxy_may_leave(const struct proxy *p)
{
	uint64_t closing_ns = __atomic_load_n(&p->closing_ns, __ATOMIC_ACQUIRE), waited_ms;
	bool drained;

	if (!closing_ns)
		return false;
	waited_ms = (clock_ns() - closing_ns) / NS_PER_MS;
	drained = !ring_peek(p) && !fabric_pending(p->o.fabric, true);
	if (waited_ms < MIN(p->o.timeout_ms, LINGER_MS))
		return drained && credits_settled(p);
	return drained || steps_failed(p) || waited_ms >= p->o.timeout_ms;
}

static void *proxy_run(void *arg)
{
	struct proxy *p = arg;
	uint64_t idle = 0;
	int done = 0;

	pthread_setname_np(pthread_self(), "ferry-proxy");
	while (done >= 0 && !proxy_may_leave(p)) {
		done = proxy_poll(p);
		idle = done ? 0 : idle + 1;
		if (idle)
			clock_idle(idle);
	}
	if (done < 0 && !steps_failed(p)) {
		snprintf(p->error, sizeof(p->error), "%s", ferry_last_error());
		/* Pairs with the acquire in proxy_error(), also for steps that see the abort. */
		__atomic_store_n(&p->err, done, __ATOMIC_RELEASE);
		__atomic_store_n(&p->mail->abort, 1, __ATOMIC_RELEASE);
	}
	return NULL;
}

int proxy_error(const struct proxy *p)
{
	int err = __atomic_load_n(&p->err, __ATOMIC_ACQUIRE);

	return err ? error_set(-err, "rank %u: %s", p->o.rank, p->error) : 0;
}

void proxy_count(const struct proxy *p, uint64_t *bytes, uint64_t *writes)
{
	*bytes = __atomic_load_n(&p->bytes, __ATOMIC_RELAXED);
	*writes = __atomic_load_n(&p->writes, __ATOMIC_RELAXED);
}

/* Connections take tens of milliseconds, or never come up: both belong in create. */
static int proxy_greet(const struct proxy *p)
{
	uint64_t deadline_ns = clock_ns() + p->o.timeout_ms * NS_PER_MS, polls = 0;

	for (uint32_t link = 0; link < p->o.links; link++) {
		while (!__atomic_load_n(&p->links[link].heard, __ATOMIC_RELAXED)) {
			int err = proxy_error(p);

			if (err)
				return err;
			if (clock_ns() > deadline_ns)
				return error_set(
					ETIMEDOUT,
					"heard nothing from rank %u over provider %s in %u ms",
					p->o.peers[link], fabric_provider(p->o.fabric),
					p->o.timeout_ms);
			clock_idle(++polls);
		}
	}
	return 0;
}

/* The program's signals are for the program's threads. */
static int proxy_start(struct proxy *p)
{
	sigset_t all, callers;
	int err;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &callers);
	err = errno = pthread_create(&p->thread, NULL, proxy_run, p);
	pthread_sigmask(SIG_SETMASK, &callers, NULL);
	return err ? error_system("start the proxy thread") : 0;
}

int proxy_open(const struct proxy_opts *opts, struct proxy **out)
{
	struct proxy *p = calloc(1, sizeof(*p) + opts->links * sizeof(struct link));
	int err;

	if (!p)
		return error_memory();
	p->o = *opts;
	p->window = opts->windows + opts->local * opts->layout.bytes;
	p->mail = (struct mail *)p->window;
	for (uint32_t i = 0; i < opts->links * CHANNELS; i++) {
		p->link_of[opts->peers[i / CHANNELS]] = (uint16_t)(i / CHANNELS + 1);
		p->links[i / CHANNELS].credited[i % CHANNELS] = p->credited[i % CHANNELS] =
			NO_CREDIT;
	}
	err = proxy_start(p);
	if (err) {
		free(p);
		return err;
	}
	err = proxy_greet(p);
	if (err)
		proxy_close(p);
	else
		*out = p;
	return err;
}

void proxy_close(struct proxy *p)
{
	if (!p)
		return;
	__atomic_store_n(&p->closing_ns, clock_ns(), __ATOMIC_RELEASE);
	pthread_join(p->thread, NULL);
	free(p);
}
