/* SPDX-License-Identifier: MIT */
/* A rail's poll: descriptors become writes, and tags become flags. */
#include "proxy/rail.h"
#include "util/clock.h"
#include <ferry.h>
#include <stdio.h>

#define IMM_LINK_MASK ((1U << IMM_LINK_BITS) - 1)

static_assert((int)IMM_LINK_BITS == (int)ENDPOINT_LINK_BITS, "a descriptor's tag is the fabric's");

enum {
	PARK_MS = 5 /* a full queue has room again sooner */
};

static bool ring_peek(const struct rail *r, struct desc *to)
{
	const struct host_layout *far = &r->proxy->o.layout;
	const struct desc *d = ring_desc(far, r->proxy->window, r->index, r->head);

	/* The second pairs with the release in ring_post(): the rows are complete. */
	to->seal = __atomic_load_n(&d->seal, __ATOMIC_RELAXED);
	to->range = __atomic_load_n(&d->range, __ATOMIC_ACQUIRE) ^ desc_lap(far, r->head);
	return to->seal >> 32 == (uint32_t)(r->head + 1) && !(to->range >> 2 * DESC_BITS);
}

static int desc_write(struct rail *r, struct desc d)
{
	const struct proxy_opts *o = &r->proxy->o;
	uint32_t imm_data = (uint32_t)d.seal, link = imm_data & IMM_LINK_MASK;
	uint32_t channel = imm_data >> IMM_CHANNEL_SHIFT & 1;
	uint64_t from = net_buffer_at(&o->layout, link, channel, SEND_BUFFER);
	uint64_t to = net_buffer_at(&o->layout, o->back_links[link], channel, RECV_BUFFER);
	uint64_t offset = d.range % (1 << DESC_BITS);

	if (link_is_masked(r->proxy, link))
		return 0;
	return endpoint_write(r->fabric, imm_data, from + offset, to + offset,
			      d.range >> DESC_BITS);
}

/* A provider may refuse writes to a dead peer for ever. Those step aside for the other peers'. */
static bool desc_park(struct rail *r, struct desc d)
{
	struct peer *peer = &r->peers[d.seal & IMM_LINK_MASK];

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
		struct peer *peer = &r->peers[r->park[i].seal & IMM_LINK_MASK];

		if (peer->refused_in == r->passes || desc_write(r, r->park[i])) {
			peer->refused_in = r->passes;
			r->park[kept++] = r->park[i];
		} else {
			peer->parked--;
		}
	}
	r->parked = kept;
	return (int)(n - kept);
}

/* The listener gets a write's failure, so here it can only be refused. */
static int ring_send(struct rail *r)
{
	struct desc d;
	int sent = 0;

	for (; sent < ENDPOINT_BATCH && ring_peek(r, &d); sent++, r->head++) {
		if (desc_write(r, d) && !desc_park(r, d))
			break;
		r->refused_since_ns = 0;
	}
	return sent;
}

bool rail_has_sent(const struct rail *r, uint32_t link)
{
	return !ring_peek(r, &(struct desc){0}) && !r->peers[link].parked;
}

/*
 * A peer writes in this rank's current call, and within a few rounds of its progress, so a tag's
 * low bits say which round it means. A masked peer may be anywhere.
 */
static int imm_raise(struct proxy *p, uint32_t imm_data)
{
	uint32_t channel = imm_data >> IMM_CHANNEL_SHIFT & 1,
		 index = (uint8_t)(imm_data >> IMM_SIGNAL_SHIFT);
	uint64_t near = progress_of(p, p->o.local, channel);
	int32_t ahead =
		(int32_t)(imm_data - ((uint32_t)near << IMM_ROUND_SHIFT)) >> IMM_ROUND_SHIFT;
	int64_t round = (int64_t)near + ahead;

	if (index > SIGNAL_HEADER)
		return error_set(EPROTO, "rank %u sent the tag %#x, which no peer should send",
				 p->o.peers[imm_data & IMM_LINK_MASK], imm_data);
	if (round > 0 && !link_is_masked(p, imm_data & IMM_LINK_MASK))
		signal_raise(host_signal(&p->o.layout, p->window, imm_data & IMM_LINK_MASK, channel,
					 index),
			     (uint64_t)round);
	return 0;
}

void rail_note_trouble(struct rail *r)
{
	if (r->troubled)
		return;
	snprintf(r->trouble, sizeof(r->trouble), "%s", ferry_last_error());
	__atomic_store_n(&r->troubled, true, __ATOMIC_RELEASE);
}

int rail_poll(struct rail *r)
{
	uint32_t imm_batch[ENDPOINT_BATCH], n = 0;
	int all = r->parked ? parked_send(r) : 0, done;

	all += ring_send(r);
	all += words_send(r);
	all += done = endpoint_poll(r->fabric, imm_batch, &n);
	for (uint32_t i = 0; done >= 0 && i < n; i++)
		done = imm_raise(r->proxy, imm_batch[i]);
	return done < 0 ? done : all;
}
