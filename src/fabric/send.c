/* SPDX-License-Identifier: MIT */
/*
 * Posts writes and control messages. A write's imm_data rides on it as an immediate, or follows it
 * in a message once the provider has confirmed delivery. Either way it counts against its link's
 * quota until the peer says that it has taken it, which bounds what an endpoint can be left
 * holding.
 */
#include "fabric/state.h"
#include "util/clock.h"
#include "util/error.h"
#include <string.h>

/* Relaxed: statistics vouch for nothing. */
static void count(uint64_t *counter, uint64_t n)
{
	__atomic_store_n(counter, *counter + n, __ATOMIC_RELAXED);
}

static struct link *op_link(const struct endpoint *ep, const struct op *op)
{
	return &ep->links[link_of(op->imm_data)];
}

int op_failed(const struct endpoint *ep, const struct op *op, int code, const char *detail)
{
	const uint32_t link = link_of(op->imm_data);
	const bool is_write = op->kind == OP_WRITE;

	if (op->kind == OP_RECEIVE)
		return endpoint_check(ep, code, "receive", detail);
	if (op->kind == OP_FLUSH)
		return endpoint_check(ep, code, "flush", detail);
	ep->links[link].lost += is_write ? 1 : op->msg.n;
	error_text("a %s to rank %u failed on %s (provider %s): %s", is_write ? "write" : "message",
		   ep->peers.peers[link], ep->o.nic->name, ep->o.provider->name,
		   library.fi_strerror(code));
	if (detail)
		error_text("%s: %s", ferry_last_error(), detail);
	if (!ep->listener.failed)
		return -EIO;
	ep->listener.failed(ep->listener.context, link, code);
	return 0;
}

struct op *op_prepare(struct endpoint *ep, enum op_kind kind, uint32_t imm_data,
		      enum importance importance)
{
	struct op *op = ep->free_ops;

	if (op) {
		op->kind = kind;
		op->imm_data = imm_data;
		op->importance = importance;
	}
	return op;
}

int op_posted(struct endpoint *ep, struct op *op, ssize_t result, uint64_t traffic_bytes)
{
	if (result == -FI_EAGAIN)
		return -EAGAIN;
	if (result && op->importance == OPTIONAL)
		return 0;
	if (result)
		return op_failed(ep, op, (int)-result, NULL);
	ep->free_ops = op->next;
	op_link(ep, op)->pending[op->importance]++;
	if (traffic_bytes) {
		count(&ep->counts.bytes, traffic_bytes);
		count(&ep->counts.writes, 1);
	}
	if (op->kind == OP_WRITE && ep->writing++ == 0)
		ep->busy_since_ns = clock_ns();
	return 0;
}

void op_free(struct endpoint *ep, struct op *op)
{
	if (op->kind == OP_RECEIVE) {
		op->next = ep->idle_receives;
		ep->idle_receives = op;
		return;
	}
	op_link(ep, op)->pending[op->importance]--;
	if (op->kind == OP_WRITE && --ep->writing == 0)
		count(&ep->counts.busy_ns, clock_ns() - ep->busy_since_ns);
	op->next = ep->free_ops;
	ep->free_ops = op;
}

/* ---- Writes ---- */

static bool link_is_full(const struct endpoint *ep, const struct link *l)
{
	bool peer_has_no_room = l->sent - l->acked >= ep->quota + l->lost;
	bool queue_could_overflow = l->queued + l->pending[ESSENTIAL] >= ep->quota;
	bool share_is_used = l->pending[ESSENTIAL] >= ep->shares[ESSENTIAL];

	return peer_has_no_room || queue_could_overflow || share_is_used;
}

static int write_post(struct endpoint *ep, uint32_t imm_data, uint64_t from, uint64_t to,
		      uint64_t bytes)
{
	struct link *l = &ep->links[link_of(imm_data)];
	struct op *op = op_prepare(ep, OP_WRITE, imm_data, ESSENTIAL);
	void *desc = fi_mr_desc(ep->mr[REGION_SEND]);
	const struct iovec source = {ep->o.region + from, bytes};
	const struct fi_rma_iov target = {l->base + to, bytes, l->key};
	const struct fi_msg_rma write = {&source, &desc, 1, l->address, &target, 1, op, 0};
	const uint32_t at_peer = with_link(imm_data, ep->peers.back_links[link_of(imm_data)]);
	ssize_t result;

	if (!op || link_is_full(ep, l))
		return -EAGAIN;
	/* cxi refuses an immediate in fi_writemsg(). A plain completion can precede the data. */
	if (ep->peers.immediates)
		result = fi_writedata(ep->fid, source.iov_base, bytes, desc,
				      at_peer ^ immediate_seal(ep, l), l->address, target.addr,
				      l->key, op);
	else
		result = fi_writemsg(ep->fid, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE);
	if (result != -FI_EAGAIN)
		l->sent++;
	return op_posted(ep, op, result, bytes);
}

int endpoint_write(struct endpoint *ep, uint32_t imm_data, uint64_t from, uint64_t to,
		   uint64_t bytes)
{
	struct link *l = &ep->links[link_of(imm_data)];
	int err = write_post(ep, imm_data, from, to, bytes);

	if (err == -EAGAIN && !l->refused)
		count(&ep->counts.retries, 1);
	l->refused = err == -EAGAIN;
	return err;
}

/* ---- Control messages ---- */

struct message_post {
	uint32_t link;
	size_t bytes; /* of the payload, or of the imm_data */
	enum importance importance;
	bool is_traffic;
};

static int message_post(struct endpoint *ep, struct ctrl_msg msg, struct message_post how)
{
	struct link *l = &ep->links[how.link];
	struct op *op = op_prepare(ep, OP_MESSAGE, how.link, how.importance);
	void *desc = fi_mr_desc(ep->mr[REGION_OPS]);
	struct iovec body = {NULL, offsetof(struct ctrl_msg, payload) + how.bytes};
	const struct fi_msg message = {&body, &desc, 1, l->address, op, 0};
	uint64_t flags = FI_COMPLETION;
	int err;

	if (!op)
		return -EAGAIN;
	/* Sites make cxi send all but injected messages by rendezvous. */
	if (body.iov_len <= ep->o.nic->info->tx_attr->inject_size)
		flags |= FI_INJECT;
	msg.link = (uint16_t)how.link;
	if (l != &ep->links[ep->peers.links])
		msg.link = ep->peers.back_links[how.link];
	msg.taken = l->taken;
	msg.secret = l->secret;
	op->msg = msg;
	body.iov_base = &op->msg;
	err = op_posted(ep, op, fi_sendmsg(ep->fid, &message, flags),
			how.is_traffic ? body.iov_len : 0);
	if (!err)
		l->taken_told = l->taken;
	return err;
}

int endpoint_ctrl_send(struct endpoint *ep, uint32_t link, struct ctrl_payload payload)
{
	struct ctrl_msg msg = {.kind = payload.kind};

	if (ep->links[link].pending[OPTIONAL] >= ep->shares[OPTIONAL])
		return -EAGAIN;
	memcpy(msg.payload, payload.data, payload.bytes);
	return message_post(
		ep, msg, (struct message_post){link, payload.bytes, OPTIONAL, payload.is_traffic});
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

void endpoint_drop(struct endpoint *ep, uint32_t link)
{
	struct link *l = &ep->links[link];

	l->lost += l->queued;
	l->queued = 0;
	for (uint32_t i = 0; l->due; i++) {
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
	const size_t bytes = msg.n * sizeof(*msg.imm_data);
	int err;

	memcpy(msg.imm_data, l->queue, bytes);
	err = message_post(
		ep, msg, (struct message_post){link, bytes, l->due_importance, l->handshake_sent});
	if (err)
		return err;
	l->queued -= msg.n;
	memmove(l->queue, l->queue + msg.n, l->queued * sizeof(*l->queue));
	l->handshake_sent = true;
	if (!l->queued)
		link_clear_due(l);
	return 0;
}

int messages_send_due(struct endpoint *ep)
{
	uint32_t kept = 0;
	int sent = 0, failure = 0;

	for (uint32_t i = 0; i < ep->dues; i++) {
		uint32_t link = ep->due[i];
		int err = failure ? failure : message_send_due(ep, link);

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

int endpoint_awaited(const struct endpoint *ep)
{
	for (uint32_t link = 0; link < ep->peers.links; link++)
		if (!ep->links[link].heard || endpoint_is_writing(ep, link))
			return ep->peers.peers[link];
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
