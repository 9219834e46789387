/* SPDX-License-Identifier: MIT */
/* The life of a proxy's threads. */
#include "fabric/library.h"
#include "proxy/rail.h"
#include "proxy/rest.h"
#include "util/clock.h"
#include <stdlib.h>
#include <string.h>

enum {
	/* How long close waits for credits. A peer that has left without destroy sends none. */
	LINGER_MS = 2000,
	/* And for the peers to repeat the first error, which the rank at fault may not. */
	ERROR_MS = 500,
	EXIT_MS = 10000, /* how long an exit waits for writes: it may be a failed program's */
};

static bool is_awaited(const struct rail *r, uint32_t link)
{
	return link_stands(r->proxy, link, STANDING_MEMBER) && !link_is_masked(r->proxy, link) &&
	       !r->peers[link].has_left;
}

/* A completion does not prove that a write arrived, but the peer's credit does. */
static bool credits_settled(const struct rail *r)
{
	const struct proxy *p = r->proxy;

	for (uint32_t i = 0; i < p->o.stream_links * CHANNELS; i++) {
		uint32_t link = i / CHANNELS, channel = i % CHANNELS;
		uint64_t rounds = progress_of(p, p->o.local_rank, channel);

		if (link_stands(p, link, STANDING_PARTNER) && is_awaited(r, link) &&
		    (r->peers[link].credited[channel] < rounds ||
		     *signal_of(p, p->o.local_rank, link, channel, SIGNAL_CREDIT) < rounds))
			return false;
	}
	return true;
}

static bool rail_is_drained(const struct rail *r,
			    bool (*has_work)(const struct endpoint *, uint32_t))
{
	for (uint32_t link = 0; link < r->proxy->o.links; link++)
		if (is_awaited(r, link) && (!rail_has_sent(r, link) || has_work(r->endpoint, link)))
			return false;
	return true;
}

static bool error_is_out(const struct rail *r)
{
	for (uint32_t link = 0; link < r->proxy->o.links; link++)
		if (r->peers[link].error_due || !r->peers[link].error_heard ||
		    endpoint_is_busy(r->endpoint, link))
			return false;
	return true;
}

static bool has_failed(const struct proxy *p)
{
	for (uint32_t rail = 0; rail < p->o.layout.rails; rail++)
		if (proxy_rail_error(p, rail))
			return true;
	/* Relaxed: it only says how long to stay. */
	return __atomic_load_n(&p->ctrl->abort, __ATOMIC_RELAXED);
}

static bool rail_may_leave(const struct rail *r)
{
	struct proxy *p = r->proxy;
	/* Pairs with the release in closing_start(): the rank's last call has ended. */
	uint64_t closing_ns = __atomic_load_n(&p->closing_ns, __ATOMIC_ACQUIRE), waited_ms;

	if (!closing_ns)
		return false;
	waited_ms = (clock_ns() - closing_ns) / NS_PER_MS;
	/* After a failure, only the first error matters. */
	if (has_failed(p))
		return p->o.masks || error_is_out(r) || waited_ms >= MIN(p->closing_ms, ERROR_MS);
	/* Relaxed: the other rails only leave on it. */
	if (!r->index && credits_settled(r))
		__atomic_store_n(&p->settled, true, __ATOMIC_RELAXED);
	if (waited_ms < MIN(p->closing_ms, LINGER_MS))
		return __atomic_load_n(&p->settled, __ATOMIC_RELAXED) && puts_are_settled(r) &&
		       rail_is_drained(r, endpoint_is_busy);
	return rail_is_drained(r, endpoint_is_writing) || waited_ms >= p->closing_ms;
}

/* Relaxed: the lock does the ordering. */
static void rail_give_way(struct rail *r)
{
	if (!__atomic_load_n(&r->is_wanted, __ATOMIC_RELAXED))
		return;
	pthread_mutex_unlock(&r->lock);
	while (__atomic_load_n(&r->is_wanted, __ATOMIC_RELAXED))
		sched_yield();
	pthread_mutex_lock(&r->lock);
}

static void *rail_run(void *arg)
{
	struct rail *r = arg;
	struct rest rest = {.refuge = r->proxy->o.near_cpus};
	int done = 0;

	pthread_mutex_lock(&r->lock);
	ctrl_listen(r);
	while (done >= 0 && !rail_may_leave(r)) {
		done = rail_poll(r);
		rest_after(&rest, done);
		rail_give_way(r);
	}
	if (done >= 0 && r->proxy->o.masks && !r->index)
		farewells_send(r);
	pthread_mutex_unlock(&r->lock);
	if (done < 0) {
		rail_keep_error_text(r);
		/*
		 * Pairs with the acquire in proxy_rail_error(), by which the watchdog fails the
		 * group.
		 */
		__atomic_store_n(&r->error, -done, __ATOMIC_RELEASE);
	}
	return NULL;
}

int proxy_rail_error(const struct proxy *p, uint32_t rail)
{
	return __atomic_load_n(&p->rails[rail].error, __ATOMIC_ACQUIRE);
}

struct ferry_nic proxy_count(const struct proxy *p)
{
	struct ferry_nic sum = {0};

	for (uint32_t rail = 0; p && rail < p->o.layout.rails; rail++) {
		const struct ferry_nic nic = endpoint_count(p->rails[rail].endpoint);

		sum.bytes += nic.bytes;
		sum.writes += nic.writes;
	}
	return sum;
}

const char *proxy_strerror(int error)
{
	return library.fi_strerror(error);
}

bool proxy_exited(const struct proxy *p)
{
	/* Pairs with the release in exit_stop(), also for kernels that see the abort. */
	return __atomic_load_n(&p->exited, __ATOMIC_ACQUIRE);
}

const char *proxy_error_text(const struct proxy *p, uint32_t rail)
{
	const struct rail *r = &p->rails[rail];

	return __atomic_load_n(&r->has_error_text, __ATOMIC_ACQUIRE) ? r->error_text : "";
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
	__atomic_store_n(&p->ctrl->abort, 1, __ATOMIC_RELEASE);
}

static int rail_puts_open(struct rail *r)
{
	const struct proxy *p = r->proxy;
	char *cells = p->window + p->o.puts.cells_at + ferry_cell_at(r->index, 0, 0);
	const struct exposure exposure = {cells, RAIL_CELLS_BYTES, .gpu = -1, .dmabuf = -1};

	r->put_links = calloc(p->o.links, sizeof(*r->put_links));
	if (!r->put_links)
		return error_memory();
	return endpoint_expose(r->endpoint, exposure, &r->cells, &(struct remote_place){0});
}

static int rail_start(struct proxy *p, uint32_t index)
{
	struct rail *r = &p->rails[index];
	char name[] = "ferry-proxy-0";
	int err;

	*r = (struct rail){.proxy = p,
			   .endpoint = p->o.rails[index].endpoint,
			   .index = index,
			   .lock = PTHREAD_MUTEX_INITIALIZER};
	r->peers = calloc(p->o.links + 1, sizeof(*r->peers));
	r->park = calloc((size_t)1 << p->o.layout.ring_bits, sizeof(*r->park));
	if (!r->peers || !r->park)
		return error_memory();
	err = p->o.puts.signals ? rail_puts_open(r) : 0;
	if (err)
		return err;
	name[sizeof(name) - 2] = (char)('0' + index);
	err = thread_start_on(p->o.rails[index].cpus, &r->thread, name, rail_run, r);
	if (err == -EINVAL)
		return error_set(EINVAL, "FERRY_PROXY_CPUS names CPUs that this job may not use");
	if (!err)
		p->started++;
	return err;
}

int proxy_open(const struct proxy_opts *opts, struct proxy **out)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct proxy *p = aligned_alloc(LINE_BYTES, sizeof(*p));
	int err = 0;

	if (!p)
		return error_memory();
	memset(p, 0, sizeof(*p));
	p->o = *opts;
	p->window = opts->windows + opts->local_rank * opts->layout.bytes;
	p->ctrl = (struct host_ctrl *)p->window;
	p->rings.descs = (struct ferry_desc *)(p->window + opts->layout.ring_at);
	p->rings.bits = opts->layout.ring_bits;
	for (uint32_t link = 0; link < opts->links; link++)
		p->link_of[opts->peers[link]] = (uint16_t)link;
	if (opts->puts.signals) {
		p->array_at = calloc(MOST_ARRAY_PAGES, sizeof(struct put_array *));
		err = p->array_at ? 0 : error_memory();
	}
	for (uint32_t i = 0; !err && i < opts->layout.rails; i++)
		err = rail_start(p, i);
	if (err) {
		proxy_close(p);
		return err;
	}
	p->running = (struct running){.warn = exit_warn, .stop = exit_stop};
	running_add(&p->running, &once);
	*out = p;
	return 0;
}

void proxy_stop(struct proxy *p)
{
	if (!p)
		return;
	running_drop(&p->running);
	closing_start(p, UINT32_MAX);
	rails_join(p);
}

void proxy_close(struct proxy *p)
{
	if (!p)
		return;
	proxy_stop(p);
	for (uint32_t i = 0; i < MAX_RAILS; i++) {
		free(p->rails[i].peers);
		free(p->rails[i].park);
		free(p->rails[i].put_links);
	}
	arrays_forget(p);
	free(p);
}
