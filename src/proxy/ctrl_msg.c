/* SPDX-License-Identifier: MIT */
/* What proxies tell each other by message: credits, notes, heartbeats and the first error. */
#include "proxy/rail.h"
#include <string.h>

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

	if (heartbeat_ticks(heartbeat) >= heartbeat_ticks(peer->heard))
		heartbeat_store(&peer->heard, heartbeat);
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

/*
 * At each tick of the watchdog. The rail also asks itself, at first to learn if its NIC allows
 * that.
 */
static void heartbeats_make_due(struct rail *r, struct heartbeat heartbeat)
{
	const struct proxy *p = r->proxy;

	r->beat = heartbeat.beat;
	for (uint32_t link = 0; link <= p->o.links; link++) {
		struct peer *peer = &r->peers[link];
		bool masked = link_is_masked(p, link) && heartbeat.joining == heartbeat.joined;
		bool probes_itself = link_is_own(p, link) && !peer->heard.beat;

		if (masked)
			endpoint_drop(r->endpoint, link);
		else
			peer->knows_mask = false;
		/* A late rank must learn of its mask, even if this one is gone by then. */
		peer->answer_due = masked && !peer->knows_mask;
		peer->ask_due = (heartbeat.beat & HEARTBEAT_ASKS && !masked) || probes_itself;
	}
	r->messages_due = true;
}

/* This and the next return false if they are refused for now. */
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
	if (endpoint_ctrl_send(
		    r->endpoint, link,
		    (struct ctrl_payload){CTRL_HEARTBEAT, &heartbeat, .bytes = sizeof(heartbeat)}))
		return false;
	r->peers[link].knows_mask = heartbeat.beat & HEARTBEAT_MASKED;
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

	/* Relaxed: it only says when to look. */
	if (__atomic_load_n(&p->ctrl->heartbeat.beat, __ATOMIC_RELAXED) != r->beat)
		heartbeats_make_due(r, heartbeat_load(&p->ctrl->heartbeat));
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
