/* SPDX-License-Identifier: MIT */
/* Reads an endpoint's completion queue: what has completed, what has failed, and what has come. */
#include "fabric/ops.h"
#include "util/error.h"
#include <string.h>

enum {
	EVENT_POLLS = 1024 /* between looks at the event queue */
};

void endpoint_listen(struct endpoint *ep, struct endpoint_listener listener)
{
	ep->listener = listener;
}

static int receives_post(struct endpoint *ep)
{
	for (struct op *op; (op = ep->idle_receives); ep->idle_receives = op->next) {
		ssize_t result;

		/* Or a stranger's empty message would repeat the last one. */
		op->msg.secret = 0;
		result = fi_recv(ep->fid, &op->msg, sizeof(op->msg), fi_mr_desc(ep->mr[REGION_OPS]),
				 FI_ADDR_UNSPEC, op);
		if (result == -FI_EAGAIN)
			break;
		if (result)
			return op_failed(ep, op, (int)-result, NULL);
	}
	return 0;
}

static int garbled(const struct endpoint *ep)
{
	return error_set(EPROTO, "got a signal on %s that no peer should send", ep->o.nic->name);
}

static int arrival_add(struct endpoint *ep, uint32_t imm_data)
{
	if (link_of(imm_data) >= ep->peers.links || ep->arrived - ep->returned == MAX_UNREAD)
		return garbled(ep);
	ep->arrivals[ep->arrived++ % MAX_UNREAD] = imm_data;
	return 0;
}

static int immediate_read(struct endpoint *ep, uint64_t data)
{
	const uint32_t link = link_of((uint32_t)(data ^ immediate_seal(ep, &ep->self, &ep->self)));
	const struct link *sender = &ep->links[MIN(link, ep->peers.links)];
	const uint64_t seal = immediate_seal(ep, &ep->self, sender), unsealed = data ^ seal;
	const bool forged = seal && (unsealed > UINT32_MAX || link >= ep->peers.links);

	if (forged || !ep->peers.immediates)
		return 0;
	return arrival_add(ep, (uint32_t)unsealed);
}

static void key_take(struct link *l, const struct ctrl_msg *msg)
{
	struct remote_place place;

	memcpy(&place, msg->payload, sizeof(place));
	l->key = place.key;
	l->base = place.address;
	l->heard = true;
}

/* A payload comes alone, and no imm_data come from this endpoint itself. */
static bool message_is_valid(const struct endpoint *ep, const struct ctrl_msg *msg)
{
	if (msg->kind || msg->link == ep->peers.links)
		return msg->link <= ep->peers.links && !msg->n;
	return msg->link < ep->peers.links && msg->n <= CTRL_IMM_DATA;
}

static int message_read(struct endpoint *ep, const struct ctrl_msg *msg)
{
	struct link *l = &ep->links[MIN(msg->link, ep->peers.links)];
	int err = 0;

	if (msg->secret != seal_of(&ep->self, l) || l->is_vacant)
		return 0;
	if (!message_is_valid(ep, msg))
		return garbled(ep);
	l->heard |= !l->mr;
	l->pause_ends_ns = 0;
	count_learn(&l->acked, msg->taken, l->sent);
	if (msg->kind == CTRL_GOODBYE)
		goodbye_take(ep, msg->link);
	else if (msg->kind == CTRL_KEY)
		key_take(l, msg);
	else if (msg->kind == CTRL_LEASE)
		lease_hear(ep, msg->link, msg->payload);
	else if (msg->kind && ep->listener.received)
		ep->listener.received(ep->listener.context, msg->link, msg->kind, msg->payload);
	for (uint32_t i = 0; !err && i < msg->n; i++)
		err = arrival_add(ep, with_link(msg->imm_data[i], msg->link));
	return err;
}

static int op_complete(struct endpoint *ep, struct op *op)
{
	if (op->kind == OP_RECEIVE)
		return message_read(ep, &op->msg);
	if (op_is_outlived(ep, op))
		return 0;
	if (op->kind == OP_WRITE && !ep->peers.immediates)
		imm_data_queue(ep, op->imm_data);
	if (op->kind == OP_WRITE && op->write.source && ep->listener.sent)
		ep->listener.sent(ep->listener.context, op->write.cookie);
	if (op->kind == OP_FLUSH) {
		ep->flushed = ep->flushing;
		ep->flush_pending = false;
		ep->flush_proven = true;
	}
	return 0;
}

/* Own writes, and messages, may have data too. efa 1.17 calls an arrival a write of both kinds. */
static bool is_arrival(uint64_t flags)
{
	if (flags & FI_REMOTE_WRITE)
		return true;
	return flags & FI_REMOTE_CQ_DATA && !(flags & (FI_WRITE | FI_RECV));
}

/*
 * The operation that an entry ends, or NULL. On efa-direct an arrival may have used up a posted
 * receive. Elsewhere its context means nothing, and efa-rdm leaves an earlier one in it.
 */
static struct op *op_of(const struct endpoint *ep, void *context, uint64_t flags)
{
	if (is_arrival(flags) && !ep->o.provider->rules->direct_fabric)
		return NULL;
	return (uintptr_t)context - (uintptr_t)ep->ops < ops_bytes(ep) ? context : NULL;
}

/*
 * Nothing says who sent what failed to arrive: a stranger, or a peer that has left. If it was
 * needed, its sender's own failure or a deadline will tell. So only own operations count here.
 */
static int error_read(struct endpoint *ep)
{
	struct cq_error error = {0};
	const struct fi_cq_err_entry *e = &error.entry;
	const char *detail = NULL;
	struct op *op;

	if (fi_cq_readerr(ep->cq, &error.entry, 0) != 1)
		return 0;
	op = op_of(ep, e->op_context, e->flags);
	if (!op)
		return 1;
	op_free(ep, op);
	if (op->kind == OP_RECEIVE)
		return 1;
	if (e->prov_errno)
		detail = fi_cq_strerror(ep->cq, e->prov_errno, e->err_data, NULL, 0);
	return op_failed(ep, op, e->err, detail);
}

/*
 * Here efa reports the failures of what it does on its own, as when it reads a write from a sender
 * that has died. They are arrivals too, and are only cleared away.
 */
static void events_drain(struct endpoint *ep)
{
	struct fi_eq_err_entry error = {0};

	if (ep->eq && ++ep->polls % EVENT_POLLS == 0)
		while (fi_eq_readerr(ep->eq, &error, 0) > 0)
			error = (struct fi_eq_err_entry){0};
}

static int entry_read(struct endpoint *ep, const struct fi_cq_data_entry *entry)
{
	struct op *op = op_of(ep, entry->op_context, entry->flags);

	if (op)
		op_free(ep, op);
	if (!is_arrival(entry->flags))
		return op ? op_complete(ep, op) : garbled(ep);
	return entry->flags & FI_REMOTE_CQ_DATA ? immediate_read(ep, entry->data) : 0;
}

/* Returns how many there were, or an error. */
static int entries_read(struct endpoint *ep)
{
	struct fi_cq_data_entry entries[ENDPOINT_BATCH];
	int got = (int)fi_cq_read(ep->cq, entries, ENDPOINT_BATCH);

	if (got == -FI_EAGAIN)
		return 0;
	if (got == -FI_EAVAIL)
		return error_read(ep);
	if (got < 0)
		return endpoint_check(ep, got, "read its completions", NULL);
	for (int i = 0; i < got; i++) {
		int err = entry_read(ep, &entries[i]);

		if (err)
			return err;
	}
	return got;
}

/*
 * A write's entry goes to the host and its data to the GPU, so the entry can be first. A read by
 * the same NIC cannot pass the data. One covers all that has arrived; the very first is a trial.
 */
static int arrivals_flush(struct endpoint *ep)
{
	struct op *op;
	int err;

	if (!ep->o.flush) {
		ep->flushed = ep->arrived;
		return 0;
	}
	if (ep->flush_pending || (ep->flushed == ep->arrived && ep->flush_proven))
		return 0;
	op = op_take(ep, OP_FLUSH, ep->peers.links, ESSENTIAL);
	if (!op)
		return 0;
	err = op_submit(ep, op);
	ep->flushing = ep->arrived;
	ep->flush_pending = !err;
	if (err)
		return err == -EAGAIN ? 0 : err;
	return batch_end(ep);
}

/* Writes and messages that go anyway usually tell the sender sooner. */
static void arrival_count(struct endpoint *ep, uint32_t imm_data)
{
	struct link *l = &ep->links[link_of(imm_data)];

	l->taken++;
	if (imm_data & IMM_ACK)
		count_learn(&l->acked, l->acks_got += ack_step(ep), l->sent);
	if (l->taken - l->taken_told >= DIV_UP(ep->quota, 2))
		message_make_due(ep, link_of(imm_data));
}

/* Those from `fresh` on have come in this poll. */
static uint32_t arrivals_take(struct endpoint *ep, uint32_t fresh,
			      uint32_t imm_data[ENDPOINT_BATCH])
{
	const uint64_t now_ns = ep->o.life && ep->returned != ep->arrived ? clock_ns() : 0;
	uint32_t n = 0;

	/* Before their turn, so that all links ask at once. */
	for (; ep->o.life && fresh != ep->arrived; fresh++)
		lease_renew(ep, link_of(ep->arrivals[fresh % MAX_UNREAD]), now_ns);
	for (; n < ENDPOINT_BATCH && ep->returned != ep->flushed; ep->returned++) {
		const uint32_t arrival = ep->arrivals[ep->returned % MAX_UNREAD];
		const struct link *l = &ep->links[link_of(arrival)];
		const bool is_leased = !ep->o.life || lease_renew(ep, link_of(arrival), now_ns);

		/* It is from the peer's last life. */
		if (l->mr && !l->heard)
			continue;
		if (!is_leased && !l->lease.is_forgone)
			break;
		arrival_count(ep, arrival);
		if (is_leased)
			imm_data[n++] = arrival & ~(uint32_t)IMM_ACK;
	}
	return n;
}

int endpoint_poll(struct endpoint *ep, uint32_t imm_data[ENDPOINT_BATCH], uint32_t *n)
{
	const uint32_t fresh = ep->arrived;
	int err, sent, got;

	*n = 0;
	sent = messages_send_due(ep);
	if (sent < 0)
		return sent;
	err = batch_end(ep);
	if (!err)
		err = receives_post(ep);
	if (err)
		return err;
	events_drain(ep);
	got = entries_read(ep);
	if (got < 0)
		return got;
	err = arrivals_flush(ep);
	if (err)
		return err;
	*n = arrivals_take(ep, fresh, imm_data);
	return sent + got + (int)*n;
}
