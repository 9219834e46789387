/* SPDX-License-Identifier: MIT */
/*
 * Hands operations to the provider. Where a NIC has doorbells, the latest is held back until the
 * next comes or the batch ends. Then all but the last can say that more follow, and one rings.
 */
#include "fabric/ops.h"
#include "util/clock.h"
#include "util/error.h"

enum {
	PAUSE_FACTOR = 20 /* so a link that blocks takes a twentieth of its rail's time */
};

static bool is_goodbye(const struct op *op)
{
	return op->kind == OP_MESSAGE && op->msg.kind == CTRL_GOODBYE;
}

int op_failed(const struct endpoint *ep, const struct op *op, int code, const char *detail)
{
	const uint32_t link = link_of(op->imm_data);
	const bool is_write = op->kind == OP_WRITE;

	if (op->kind == OP_RECEIVE)
		return endpoint_check(ep, code, "receive", detail);
	if (op_is_outlived(ep, op))
		return 0;
	if (op->kind == OP_MESSAGE && op->msg.kind == CTRL_KEY)
		ep->links[link].handshake_sent = false;
	if (is_goodbye(op))
		ep->links[link].goodbye_heard = true;
	if (op->importance == OPTIONAL)
		return 0;
	if (op->kind == OP_FLUSH)
		return endpoint_check(ep, code, "flush", detail);
	ep->links[link].lost += is_write ? 1 : op->msg.n;
	error_text("a %s to rank %u failed on %s (provider %s): %s", is_write ? "write" : "message",
		   link_rank(ep, link), ep->o.nic->name, ep->o.provider->name,
		   library.fi_strerror(code));
	if (detail)
		error_text("%s: %s", ferry_last_error(), detail);
	if (!ep->listener.failed)
		return -EIO;
	ep->listener.failed(ep->listener.context, link, code);
	return 0;
}

/* ---- These return libfabric's result. `more` is FI_MORE or 0. ---- */

static ssize_t write_post(struct endpoint *ep, struct op *op, uint64_t more)
{
	const struct link *l = op_link(ep, op);
	const uint32_t at_peer =
		with_link(op->imm_data, ep->peers.back_links[link_of(op->imm_data)]);
	const uint64_t data = at_peer ^ immediate_seal(ep, l, &ep->self);
	void *desc = fi_mr_desc(op->write.source ? op->write.source->mr : ep->mr[REGION_SEND]);
	const struct iovec source = {op->write.from, op->bytes};
	const struct fi_rma_iov target = {op->write.to.address, op->bytes, op->write.to.key};
	const struct fi_msg_rma write = {&source, &desc, 1, l->address, &target, 1, op, data};

	/* A plain completion can precede the data. */
	if (!ep->peers.immediates)
		return fi_writemsg(ep->fid, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE | more);
	if (!ep->o.provider->rules->cassini)
		return fi_writemsg(ep->fid, &write, FI_COMPLETION | FI_REMOTE_CQ_DATA | more);
	return fi_writedata(more ? ep->with_more : ep->fid, source.iov_base, op->bytes, desc, data,
			    l->address, target.addr, target.key, op);
}

static ssize_t message_post(struct endpoint *ep, struct op *op, uint64_t more)
{
	void *desc = fi_mr_desc(ep->mr[REGION_OPS]);
	const struct iovec body = {&op->msg, op->bytes};
	const struct fi_msg message = {&body, &desc, 1, op_link(ep, op)->address, op, 0};
	uint64_t flags = FI_COMPLETION | more;

	/* Sites make cxi send all but injected messages by rendezvous. */
	if (op->bytes <= ep->o.nic->info->tx_attr->inject_size)
		flags |= FI_INJECT;
	return fi_sendmsg(ep->fid, &message, flags);
}

static ssize_t provider_post(struct endpoint *ep, struct op *op, uint64_t more)
{
	if (op->kind == OP_WRITE)
		return write_post(ep, op, more);
	if (op->kind == OP_MESSAGE)
		return message_post(ep, op, more);
	return fi_read(ep->fid, &op->msg, sizeof(uint32_t), fi_mr_desc(ep->mr[REGION_OPS]),
		       ep->self.address, ep->flush_address, ep->flush_key, op);
}

/*
 * rxm connects anew at each post to a peer that it has lost. Before libfabric 1.21 that blocks for
 * seconds if the peer's machine is gone. So after a failure, posts fail without being tried.
 */
__attribute__((noinline)) static ssize_t connection_post(struct endpoint *ep, struct op *op)
{
	struct link *l = op_link(ep, op);
	const uint64_t began_ns = clock_ns();
	ssize_t result;

	if (began_ns < l->pause_ends_ns)
		return -FI_EHOSTUNREACH;
	result = provider_post(ep, op, 0);
	if (result && result != -FI_EAGAIN)
		l->pause_ends_ns = began_ns + PAUSE_FACTOR * (clock_ns() - began_ns);
	return result;
}

/* ---- Batches ---- */

static int held_post(struct endpoint *ep, uint64_t more)
{
	struct op *op = ep->held;
	ssize_t result;

	if (!op)
		return 0;
	if (ep->o.provider->rules->rxm)
		result = connection_post(ep, op);
	else
		result = provider_post(ep, op, more);
	if (result == -FI_EAGAIN)
		return -EAGAIN;
	ep->held = NULL;
	if (!result)
		return 0;
	op_free(ep, op);
	return op_failed(ep, op, (int)-result, NULL);
}

/* Every write passes here, and calls would be a good part of what a proxy spends on one. */
__attribute__((flatten)) int op_submit(struct endpoint *ep, struct op *op)
{
	int err;

	if (op_link(ep, op)->is_parting && !is_goodbye(op)) {
		op_free(ep, op);
		return op_failed(ep, op, FI_ECONNRESET, NULL);
	}
	err = held_post(ep, FI_MORE);
	if (err) {
		op_free(ep, op);
		return err;
	}
	ep->held = op;
	if (ep->o.provider->rules->doorbells)
		return 0;
	/* The others may refuse one peer for ever, so what they refuse cannot stay in the way. */
	err = held_post(ep, 0);
	if (err == -EAGAIN) {
		ep->held = NULL;
		op_free(ep, op);
	}
	return err;
}

int batch_end(struct endpoint *ep)
{
	int err = held_post(ep, 0);

	return err == -EAGAIN ? 0 : err;
}
