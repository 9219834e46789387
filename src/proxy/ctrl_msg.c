/* SPDX-License-Identifier: MIT */
/* What proxies tell each other by message: credits, notes, heartbeats and the first error. */
#include "proxy/rail.h"
#include "util/clock.h"
#include <string.h>

enum {
	FAREWELL_MS = 100
};

union payload {
	struct credits credits;
	struct heartbeat heartbeat;
	struct fault error;
	struct put_credits put_credits;
	struct note_msg note;
};

static_assert(sizeof(union payload) == CTRL_PAYLOAD_BYTES, "a payload is the endpoint's");

static bool link_is_own(const struct proxy *p, uint32_t link)
{
	return link == p->o.links;
}

/* ---- Receiving ---- */

static void heartbeat_received(struct rail *r, uint32_t link, struct heartbeat heartbeat)
{
	struct peer *peer = &r->peers[link];

	if (!r->proxy->o.masks)
		heartbeat = (struct heartbeat){.beat = heartbeat.beat};
	if (heartbeat_ticks(heartbeat) >= heartbeat_ticks(heartbeat_load(&peer->heard)))
		heartbeat_store(&peer->heard, heartbeat);
	if (heartbeat.beat & HEARTBEAT_LEFT)
		peer->has_left = true;
	if (heartbeat.beat & HEARTBEAT_ASKS && !link_is_own(r->proxy, link)) {
		peer->answer_due = true;
		r->messages_due = true;
	}
}

static void error_received(struct rail *r, uint32_t link, struct fault error)
{
	r->peers[link].error_heard = true;
	if (r->has_peers_error)
		return;
	r->peers_error = error;
	__atomic_store_n(&r->has_peers_error, true, __ATOMIC_RELEASE);
}

static void ctrl_received(void *rail, uint32_t link, uint32_t kind, const void *bytes)
{
	struct rail *r = rail;
	const bool has_puts = r->put_links && !link_is_own(r->proxy, link);
	union payload payload;

	memcpy(&payload, bytes, sizeof(payload));
	if (kind == CTRL_HEARTBEAT)
		heartbeat_received(r, link, payload.heartbeat);
	else if (kind == CTRL_ERROR)
		error_received(r, link, payload.error);
	else if (kind == CTRL_CREDITS && r->index == 0 && link < r->proxy->o.stream_links)
		credits_received(r, link, payload.credits);
	else if (kind == CTRL_PUT_CREDITS && has_puts)
		put_credits_received(r, link, payload.put_credits);
	else if (kind == CTRL_NOTE && has_puts)
		note_received(r, link, payload.note);
}

static void link_failed(void *rail, uint32_t link, int code)
{
	struct rail *r = rail;

	rail_keep_error_text(r);
	__atomic_store_n(&r->peers[link].write_error, OR_DEFAULT(code, EIO), __ATOMIC_RELEASE);
}

void ctrl_listen(struct rail *r)
{
	endpoint_listen(r->endpoint,
			(struct endpoint_listener){ctrl_received, link_failed, r, put_sent});
}

/* ---- Sending ---- */

/* What the other ranks must hear at once, though they may not be waiting. */
static bool is_news(struct heartbeat h, struct heartbeat told)
{
	const uint64_t bits =
		HEARTBEAT_OUT | HEARTBEAT_STALE | HEARTBEAT_RESETS | HEARTBEAT_PLEDGES;

	return (h.beat ^ told.beat) & bits || h.round != told.round || h.halt != told.halt;
}

static void link_dues_set(struct rail *r, uint32_t link, bool asks, bool has_news)
{
	const struct proxy *p = r->proxy;
	struct peer *peer = &r->peers[link];
	const bool hears = link_stands(p, link, STANDING_LINKED) && !peer->has_left;
	const bool masked = link_is_masked(p, link);

	if (masked && !link_stands(p, link, STANDING_MEMBER))
		endpoint_drop(r->endpoint, link);
	endpoint_forgo(r->endpoint, link, masked || peer->has_left);
	if (!masked)
		peer->knows_mask = false;
	/* A late rank must learn of its mask, even if this one is gone by then. */
	peer->answer_due = hears && (masked ? !peer->knows_mask : has_news || peer->answer_due);
	peer->ask_due = hears && asks && !masked;
}

/*
 * At each tick of the watchdog. The rail also asks itself, at first to learn if its NIC allows
 * that.
 */
static void heartbeats_make_due(struct rail *r, struct heartbeat heartbeat)
{
	struct peer *self = &r->peers[r->proxy->o.links];
	const bool asks = heartbeat.beat & HEARTBEAT_ASKS;

	for (uint32_t link = 0; link < r->proxy->o.links; link++)
		link_dues_set(r, link, asks, r->proxy->o.masks && is_news(heartbeat, r->news));
	self->ask_due = asks || !heartbeat_count(&self->heard);
	r->news = heartbeat;
	r->messages_due = true;
}

/* This and the next two return false if they are refused for now. */
static bool heartbeat_post(struct rail *r, uint32_t link, struct heartbeat heartbeat)
{
	const size_t bytes = r->proxy->o.masks ? sizeof(heartbeat) : sizeof(heartbeat.beat);

	return !endpoint_ctrl_send(
		r->endpoint, link,
		(struct ctrl_payload){CTRL_HEARTBEAT, &heartbeat, .bytes = bytes});
}

static bool heartbeat_send(struct rail *r, uint32_t link)
{
	const struct proxy *p = r->proxy;
	struct heartbeat heartbeat;

	if (link_is_own(p, link))
		heartbeat = heartbeat_load(&p->ctrl->heartbeat);
	else
		heartbeat = heartbeat_for(p->ctrl, p->o.peers[link]);
	if (!r->peers[link].ask_due)
		heartbeat.beat &= ~(uint64_t)HEARTBEAT_ASKS;
	if (rail_has_sent(r, link) && endpoint_is_settled(r->endpoint, link))
		heartbeat.beat |= HEARTBEAT_SETTLED;
	if (!heartbeat_post(r, link, heartbeat))
		return false;
	/* A member heeds its mask only once it hears where the view ends. */
	r->peers[link].knows_mask =
		heartbeat.beat & HEARTBEAT_MASKED &&
		(heartbeat.beat & HEARTBEAT_STALE || !link_stands(p, link, STANDING_MEMBER));
	return true;
}

static bool error_send(struct rail *r, uint32_t link)
{
	const struct fault *error = &r->proxy->ctrl->first_error;

	return !endpoint_ctrl_send(
		r->endpoint, link,
		(struct ctrl_payload){CTRL_ERROR, error, .bytes = sizeof(*error)});
}

static void dues_send(struct rail *r)
{
	r->messages_due = false;
	for (uint32_t link = 0; link <= r->proxy->o.links; link++) {
		struct peer *peer = &r->peers[link];

		if (peer->error_due && error_send(r, link))
			peer->error_due = false;
		if ((peer->ask_due || peer->answer_due) && heartbeat_send(r, link))
			peer->ask_due = peer->answer_due = false;
		if (peer->error_due || peer->ask_due || peer->answer_due)
			r->messages_due = true;
	}
}

int ctrl_send(struct rail *r)
{
	const struct proxy *p = r->proxy;
	int credits = r->index == 0 ? credits_send(r) : 0;
	const uint64_t beats = heartbeat_count(&p->ctrl->heartbeat);

	if (beats != r->beats)
		heartbeats_make_due(r, heartbeat_load(&p->ctrl->heartbeat));
	r->beats = beats;
	/*
	 * Pairs with the release in health_fail(). With masks, the others go on without this rank.
	 */
	if (!r->spreads_error && !p->o.masks &&
	    __atomic_load_n(&p->ctrl->has_error, __ATOMIC_ACQUIRE)) {
		for (uint32_t link = 0; link < p->o.links; link++)
			r->peers[link].error_due = true;
		r->spreads_error = true;
		r->messages_due = true;
	}
	if (r->messages_due)
		dues_send(r);
	if (r->put_links) {
		put_credits_send(r, __atomic_load_n(&p->closing_ns, __ATOMIC_RELAXED));
		notes_send(r);
	}
	return credits;
}

/* With masks, once the rank's writes have arrived: spares the others a deadline. */
void farewells_send(struct rail *r)
{
	const struct proxy *p = r->proxy;
	const uint64_t ends_ns = clock_ns() + FAREWELL_MS * NS_PER_MS;
	const uint64_t last_tick = ~(uint64_t)(HEARTBEAT_TICK - 1);
	struct heartbeat farewell = heartbeat_load(&p->ctrl->heartbeat);
	uint32_t imm_data[ENDPOINT_BATCH], n;
	bool is_busy = true;

	farewell.beat = last_tick | HEARTBEAT_LEFT;
	farewell.position = position_shown(p->ctrl);
	for (uint32_t link = 0; link < p->o.links; link++)
		r->peers[link].answer_due =
			link_stands(p, link, STANDING_LINKED) && !link_is_masked(p, link);
	for (uint64_t polls = 1; is_busy && clock_ns() < ends_ns; clock_idle(polls++)) {
		is_busy = false;
		for (uint32_t link = 0; link < p->o.links; link++) {
			struct peer *peer = &r->peers[link];

			if (peer->has_left || link_is_masked(p, link))
				continue;
			if (peer->answer_due && heartbeat_post(r, link, farewell))
				peer->answer_due = false;
			is_busy |= peer->answer_due || endpoint_is_busy(r->endpoint, link);
		}
		if (endpoint_poll(r->endpoint, imm_data, &n) < 0)
			return;
	}
}

/* ---- For the watchdog ---- */

int proxy_take_write_error(struct proxy *p, uint32_t rail, uint32_t link)
{
	int *error = &p->rails[rail].peers[link].write_error;

	if (!__atomic_load_n(error, __ATOMIC_RELAXED))
		return 0;
	return __atomic_exchange_n(error, 0, __ATOMIC_ACQUIRE);
}

struct heartbeat proxy_heartbeat(const struct proxy *p, uint32_t rail, uint32_t link)
{
	return heartbeat_load(&p->rails[rail].peers[link].heard);
}

const struct fault *proxy_peers_error(const struct proxy *p)
{
	for (uint32_t rail = 0; rail < p->o.layout.rails; rail++)
		if (__atomic_load_n(&p->rails[rail].has_peers_error, __ATOMIC_ACQUIRE))
			return &p->rails[rail].peers_error;
	return NULL;
}
