/* SPDX-License-Identifier: MIT */
/*
 * Makes writes and control messages. A write's imm_data rides on it as an immediate, or follows it
 * in a message once the provider has confirmed delivery. Either way it counts against its link's
 * quota until the peer says that it has taken it, which bounds what an endpoint must hold.
 */
#include "fabric/ops.h"
#include <string.h>

static void traffic_count(struct endpoint *ep, uint64_t bytes)
{
	counter_add(&ep->counts.bytes, bytes);
	counter_add(&ep->counts.writes, 1);
}

/* ---- Writes ---- */

static bool link_is_full(const struct endpoint *ep, const struct link *l)
{
	bool peer_has_no_room = l->sent - l->acked >= ep->quota + l->lost;
	bool queue_could_overflow = l->queued + l->pending[ESSENTIAL] >= ep->quota;
	bool share_is_used = l->pending[ESSENTIAL] >= ep->shares[ESSENTIAL];

	return peer_has_no_room || queue_could_overflow || share_is_used;
}

static int write_submit(struct endpoint *ep, uint32_t imm_data, const struct write *write,
			uint64_t bytes)
{
	struct link *l = &ep->links[link_of(imm_data)];
	const bool acks = ep->peers.immediates && l->taken - l->acks_sent >= ack_step(ep);
	struct op *op;
	int err;

	if (link_is_full(ep, l))
		return -EAGAIN;
	op = op_take(ep, OP_WRITE, imm_data | (acks ? IMM_ACK : 0), ESSENTIAL);
	if (!op)
		return -EAGAIN;
	op->bytes = bytes;
	/* The caller has just stored these singly, and wider loads would stall on that. */
	op->write.from = write->from;
	op->write.source = write->source;
	op->write.to.key = write->to.key;
	op->write.to.address = write->to.address;
	op->write.cookie = write->cookie;
	err = op_submit(ep, op);
	if (err)
		return err;
	l->sent++;
	if (acks)
		count_learn(&l->taken_told, l->acks_sent += ack_step(ep), l->taken);
	traffic_count(ep, bytes);
	return 0;
}

int endpoint_put(struct endpoint *ep, uint32_t imm_data, const struct write *write, uint64_t bytes)
{
	struct link *l = &ep->links[link_of(imm_data)];
	int err = write_submit(ep, imm_data, write, bytes);

	if (err == -EAGAIN && !l->refused)
		counter_add(&ep->counts.retries, 1);
	l->refused = err == -EAGAIN;
	return err;
}

int endpoint_write(struct endpoint *ep, uint32_t imm_data, uint64_t from, uint64_t to,
		   uint64_t bytes)
{
	const struct link *l = &ep->links[link_of(imm_data)];
	const struct write write = {ep->o.region + from, .to = {l->key, l->base + to}};

	return endpoint_put(ep, imm_data, &write, bytes);
}

/* ---- Control messages ---- */

struct message_way {
	uint32_t link;
	size_t bytes; /* of the payload, or of the imm_data */
	enum importance importance;
	bool is_traffic;
};

static int message_submit(struct endpoint *ep, struct ctrl_msg msg, struct message_way way)
{
	const size_t bytes = offsetof(struct ctrl_msg, payload) + way.bytes;
	struct link *l = &ep->links[way.link];
	struct op *op = op_take(ep, OP_MESSAGE, way.link, way.importance);
	int err;

	if (!op)
		return -EAGAIN;
	msg.link = (uint16_t)way.link;
	if (way.link != ep->peers.links)
		msg.link = ep->peers.back_links[way.link];
	msg.taken = l->taken;
	msg.secret = seal_of(l, &ep->self);
	op->msg = msg;
	op->bytes = bytes;
	err = op_submit(ep, op);
	if (err)
		return err;
	l->taken_told = l->taken;
	if (way.is_traffic)
		traffic_count(ep, bytes);
	return 0;
}

int endpoint_ctrl_send(struct endpoint *ep, uint32_t link, struct ctrl_payload payload)
{
	struct ctrl_msg msg = {.kind = payload.kind};

	if (ep->links[link].pending[OPTIONAL] >= ep->shares[OPTIONAL])
		return -EAGAIN;
	memcpy(msg.payload, payload.data, payload.bytes);
	return message_submit(
		ep, msg, (struct message_way){link, payload.bytes, OPTIONAL, payload.is_traffic});
}

void message_make_due(struct endpoint *ep, uint32_t link)
{
	if (!ep->links[link].due)
		ep->due[ep->dues++] = link;
	ep->links[link].due = true;
}

void imm_data_queue(struct endpoint *ep, uint32_t imm_data)
{
	struct link *l = &ep->links[link_of(imm_data)];

	l->queue[l->queued++] = with_link(imm_data, 0);
	l->due_importance = ESSENTIAL;
	message_make_due(ep, link_of(imm_data));
}

static void link_clear_due(struct link *l)
{
	l->due = false;
	l->due_importance = OPTIONAL;
}

static void link_lose_queue(struct link *l)
{
	l->lost += l->queued;
	l->queued = 0;
}

void endpoint_drop(struct endpoint *ep, uint32_t link)
{
	struct link *l = &ep->links[link];

	link_lose_queue(l);
	for (uint32_t i = 0; l->due && l->handshake_sent && !l->is_parting; i++) {
		if (ep->due[i] == link) {
			ep->due[i] = ep->due[--ep->dues];
			link_clear_due(l);
		}
	}
}

static int message_send_due(struct endpoint *ep, uint32_t link)
{
	struct link *l = &ep->links[link];
	struct ctrl_msg msg = {.n = (uint8_t)MIN(l->queued, CTRL_IMM_DATA)};
	size_t bytes = msg.n * sizeof(*msg.imm_data);
	int err;

	memcpy(msg.imm_data, l->queue, bytes);
	if (l->mr && !l->handshake_sent) {
		const struct remote_place place = link_region_place(ep, link);

		msg.kind = CTRL_KEY;
		bytes = sizeof(place);
		memcpy(msg.payload, &place, bytes);
	}
	err = message_submit(
		ep, msg, (struct message_way){link, bytes, l->due_importance, l->handshake_sent});
	if (err)
		return err;
	l->queued -= msg.n;
	memmove(l->queue, l->queue + msg.n, l->queued * sizeof(*l->queue));
	l->handshake_sent = true;
	if (!l->queued)
		link_clear_due(l);
	return 0;
}

static int link_send_due(struct endpoint *ep, uint32_t link)
{
	struct link *l = &ep->links[link];
	int err;

	if (!l->is_parting)
		return message_send_due(ep, link);
	err = goodbye_send(ep, link);
	if (err)
		return err;
	link_lose_queue(l);
	link_clear_due(l);
	return 0;
}

int messages_send_due(struct endpoint *ep)
{
	uint32_t kept = 0;
	int sent = 0, failure = 0;

	for (uint32_t i = 0; i < ep->dues; i++) {
		uint32_t link = ep->due[i];
		int err = failure ? failure : link_send_due(ep, link);

		if (!err)
			sent++;
		else if (err != -EAGAIN)
			failure = err;
		if (ep->links[link].due)
			ep->due[kept++] = link;
	}
	ep->dues = kept;
	return failure ? failure : sent;
}

/* ---- What is under way ---- */

bool endpoint_is_writing(const struct endpoint *ep, uint32_t link)
{
	const struct link *l = &ep->links[link];

	return l->due_importance == ESSENTIAL || l->pending[ESSENTIAL];
}

bool endpoint_is_busy(const struct endpoint *ep, uint32_t link)
{
	const struct link *l = &ep->links[link];

	return l->due || l->pending[ESSENTIAL] || l->pending[OPTIONAL];
}

bool endpoint_is_settled(const struct endpoint *ep, uint32_t link)
{
	const struct link *l = &ep->links[link];

	return !endpoint_is_writing(ep, link) && l->sent - l->acked <= l->lost;
}

bool endpoint_is_up(const struct endpoint *ep, uint32_t link)
{
	const struct link *l = &ep->links[link];

	return l->heard && l->handshake_sent && !endpoint_is_writing(ep, link);
}

int endpoint_awaited(const struct endpoint *ep)
{
	for (uint32_t link = 0; link < greeted_links(ep); link++)
		if (!ep->links[link].is_vacant && !endpoint_is_up(ep, link))
			return (int)link_rank(ep, link);
	if (ep->o.flush && !ep->flush_proven)
		return (int)ep->peers.rank;
	return -1;
}

struct ferry_nic endpoint_count(const struct endpoint *ep)
{
	return (struct ferry_nic){
		.writes = __atomic_load_n(&ep->counts.writes, __ATOMIC_RELAXED),
		.bytes = __atomic_load_n(&ep->counts.bytes, __ATOMIC_RELAXED),
		.retries = __atomic_load_n(&ep->counts.retries, __ATOMIC_RELAXED),
		.busy_ns = __atomic_load_n(&ep->counts.busy_ns, __ATOMIC_RELAXED),
	};
}
