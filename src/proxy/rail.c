/* SPDX-License-Identifier: MIT */
/* A rail's poll: descriptors become writes, and immediate data become signals. */
#include "proxy/rail.h"
#include "util/clock.h"
#include <stdio.h>

static_assert((int)IMM_LINK_BITS == (int)ENDPOINT_LINK_BITS &&
		      (int)IMM_CHANNEL_SHIFT == (int)ENDPOINT_OWN_BITS,
	      "a descriptor's low bits are the endpoint's");

enum {
	PARK_MS = 5, /* a full queue has room again sooner */
	DESCS_AHEAD = 32,
};

static bool head_peek(const struct rail *r, struct ferry_desc *to)
{
	return ring_peek(r->proxy->rings, r->index, r->head, to);
}

static struct peer *desc_peer(const struct rail *r, struct ferry_desc d)
{
	return &r->peers[imm_link(desc_imm_data(d))];
}

/* False if it is refused for now. A failure goes to the listener. */
static bool desc_write(struct rail *r, struct ferry_desc d)
{
	const struct proxy_opts *o = &r->proxy->o;
	uint32_t imm_data = desc_imm_data(d), link = imm_link(imm_data),
		 channel = imm_channel(imm_data);
	uint64_t from = net_buffer_at(&o->layout, link, channel, SEND_BUFFER) + desc_from(d);
	uint64_t to =
		net_buffer_at(&o->layout, o->back_links[link], channel, RECV_BUFFER) + desc_from(d);

	return !link_stands(r->proxy, link, STANDING_MEMBER) ||
	       !endpoint_write(r->endpoint, imm_data, from, to, desc_bytes(d));
}

/* A provider may refuse writes to a dead peer for ever. Those step aside for the other peers'. */
static bool desc_park(struct rail *r, struct ferry_desc d)
{
	struct peer *peer = desc_peer(r, d);

	if (!r->refused_since_ns)
		r->refused_since_ns = clock_ns();
	if (!peer->parked && clock_ns() - r->refused_since_ns < PARK_MS * NS_PER_MS)
		return false;
	peer->parked++;
	r->park[r->parked++] = d;
	return true;
}

static int parked_send(struct rail *r)
{
	uint32_t kept = 0, n = r->parked;

	r->passes++;
	for (uint32_t i = 0; i < n; i++) {
		struct peer *peer = desc_peer(r, r->park[i]);

		if (peer->refused_in != r->passes && desc_write(r, r->park[i])) {
			peer->parked--;
		} else {
			peer->refused_in = r->passes;
			r->park[kept++] = r->park[i];
		}
	}
	r->parked = kept;
	return (int)(n - kept);
}

/* A put never steps aside: a group that has any has no masks, and so fails with a dead peer. */
static int ring_send(struct rail *r)
{
	struct ferry_desc d;
	int sent = 0;

	for (; sent < ENDPOINT_BATCH && head_peek(r, &d); sent++, r->head++) {
		int err = 0;

		/* A GPU's writes leave a line in no cache. Several in a row promise more. */
		if (sent)
			__builtin_prefetch(
				ferry_ring_at(r->proxy->rings, r->index, r->head + DESCS_AHEAD));
		if (desc_is_put(d))
			err = put_post(r, d);
		else if (!desc_write(r, d) && !desc_park(r, d))
			err = -EAGAIN;
		if (err)
			return err == -EAGAIN ? sent : err;
		r->refused_since_ns = 0;
	}
	return sent;
}

/* A stream's descriptor is retired once it is taken, and a put's once its source has been read. */
static void ring_retire(struct rail *r)
{
	const uint64_t before = r->retired;

	while (r->retired != r->head && !r->is_under_way[r->retired % FERRY_PUTS_UNDER_WAY])
		r->retired++;
	/* Pairs with the kernels' waits for room, and their flushes. */
	if (r->retired != before)
		__atomic_store_n(r->proxy->ctrl->retired[r->index], r->retired, __ATOMIC_RELEASE);
}

bool rail_has_sent(const struct rail *r, uint32_t link)
{
	return !head_peek(r, &(struct ferry_desc){0}) && !r->peers[link].parked;
}

static void node_signal(struct proxy *p, uint32_t link, uint32_t channel, uint32_t signal,
			uint64_t seq)
{
	for (uint32_t reader = 0; reader < p->o.local_ranks; reader++)
		signal_raise(signal_of(p, reader, link, channel, signal), seq);
}

/*
 * Counts a call's headers, and above FERRY_MAX_RANKS those that came alone. Any rail may have the
 * last, so it acquires what the others have seen. None of the next call's can come before it.
 */
static void headers_count(struct proxy *p, uint32_t channel, uint64_t seq, bool came_alone)
{
	const uint32_t count = __atomic_add_fetch(
		&p->headers[channel], 1 + came_alone * FERRY_MAX_RANKS, __ATOMIC_ACQ_REL);

	if (count % FERRY_MAX_RANKS != p->o.stream_links)
		return;
	__atomic_store_n(&p->headers[channel], 0, __ATOMIC_RELAXED);
	node_signal(p, 0, channel, SIGNAL_ALL_HEADERS, seq + (count < FERRY_MAX_RANKS));
}

int arrival_refuse(const struct proxy *p, uint32_t imm_data)
{
	return error_set(EPROTO, "rank %u sent the signal %#x, which no peer should send",
			 p->o.peers[imm_link(imm_data)], imm_data);
}

/*
 * A peer writes within a few rounds of the progress of this node's slowest rank, so the low bits
 * say which round it means. A header's credit can be sooner than the host's word, so that may still
 * be of the call before. A masked peer may be anywhere.
 */
static int arrival_signal(struct proxy *p, uint32_t imm_data)
{
	uint32_t link = imm_link(imm_data), channel = imm_channel(imm_data);
	uint32_t signal = imm_signal(imm_data);
	int64_t seq = imm_seq(imm_data, node_progress(p, channel));

	if ((signal > SIGNAL_HEADER && signal != SIGNAL_HEADER_AND_FIRST) ||
	    link >= p->o.stream_links)
		return arrival_refuse(p, imm_data);
	if (seq <= 0 || !link_stands(p, link, STANDING_MEMBER))
		return 0;
	/* The count comes first: once the header's own signal has risen, its call can end. */
	if (signal >= SIGNAL_HEADER && p->o.regular)
		headers_count(p, channel, (uint64_t)seq, signal == SIGNAL_HEADER);
	if (signal == SIGNAL_HEADER_AND_FIRST)
		node_signal(p, link, channel, 0, (uint64_t)seq);
	node_signal(p, link, channel, MIN(signal, SIGNAL_HEADER), (uint64_t)seq);
	return 0;
}

void rail_keep_error_text(struct rail *r)
{
	if (r->has_error_text)
		return;
	snprintf(r->error_text, sizeof(r->error_text), "%s", ferry_last_error());
	__atomic_store_n(&r->has_error_text, true, __ATOMIC_RELEASE);
}

int rail_poll(struct rail *r)
{
	uint32_t imm_data[ENDPOINT_BATCH], n;
	int sent = parked_send(r), taken = ring_send(r), polled;

	if (taken < 0)
		return taken;
	sent += taken + ctrl_send(r);
	polled = endpoint_poll(r->endpoint, imm_data, &n);
	if (polled < 0)
		return polled;
	for (uint32_t i = 0; i < n; i++) {
		int err = imm_is_put(imm_data[i]) ? put_arrived(r, imm_data[i])
						  : arrival_signal(r->proxy, imm_data[i]);

		if (err)
			return err;
	}
	ring_retire(r);
	return sent + polled;
}
