/* SPDX-License-Identifier: MIT */
/* Checks each operation against its provider's rules, and queues it. */
#include "test/standin/standin.h"
#include <stdatomic.h>

#define MARK 0xd7
#define SMALL_BYTES 256

/* efa-direct keeps its own state in a context, until the operation completes. */
void context_check(const struct endpoint *e, const void *context)
{
	for (size_t i = 0; e->domain->fabric->direct && i < sizeof(struct fi_context2); i++)
		RULE(((const unsigned char *)context)[i] == MARK,
		     "a context was changed in flight");
}

static void context_take(const struct endpoint *e, void *context)
{
	if (!e->domain->fabric->direct)
		return;
	RULE(context, "efa-direct needs a context");
	for (const struct op *op = e->ops; op; op = op->next)
		RULE(op->context != context, "a context is in use twice");
	memset(context, MARK, sizeof(struct fi_context2));
}

static struct region *region_of(const struct endpoint *e, const void *at, size_t bytes, void *desc,
				uint64_t access)
{
	struct region *r = NULL;

	RULE(e->enabled, "a post before fi_enable()");
	for (int i = 0; i < MAX_REGIONS; i++)
		r = desc && e->domain->regions[i] == desc ? desc : r;
	RULE(r, "a post without a descriptor of this domain");
	RULE(r->enabled, "a post from a region that was never enabled");
	RULE((r->access & access) == access, "a region lacks the access %#llx", (long long)access);
	RULE((char *)at >= r->at && (char *)at + bytes <= r->at + r->bytes,
	     "a buffer is outside its descriptor's region");
	return r;
}

/* Whether a countdown of the plan ends now. */
static bool countdown(_Atomic uint32_t *left)
{
	uint32_t seen = *left;

	while (seen && !atomic_compare_exchange_weak(left, &seen, seen - 1))
		;
	return seen == 1;
}

static ssize_t op_queue(struct endpoint *e, struct op op, fi_addr_t to)
{
	struct standin_plan *plan = e->domain->plan;
	size_t peer = (to - (uintptr_t)e->av->peer) / sizeof(struct peer);
	bool write = op.head.kind == PACKET_WRITE, large = write && op.head.total > SMALL_BYTES;
	struct op **last = &e->ops;

	RULE(peer < e->av->peers && to == (uintptr_t)&e->av->peer[peer] &&
		     e->av->peer[peer].inserted,
	     "a post to an address that fi_av_insert() did not give");
	if (e->outstanding >= plan->depth ||
	    (e->carrier ? plan->again && e->posts++ % plan->again == 0
			: !pace_has_room(e, &e->av->peer[peer]))) {
		plan->refusals++;
		return -FI_EAGAIN;
	}
	if (write && countdown(&plan->bad_post))
		return -FI_EIO;
	op.err = write && countdown(&plan->bad_entry) ? FI_EHOSTUNREACH : 0;
	op.fetched = op.err || (large && plan->lose);
	op.spoilt = large && countdown(&plan->spoil);
	if (op.head.flags & FI_INJECT)
		memcpy(op.copy, op.source, op.head.total);
	context_take(e, op.context);
	memcpy(op.head.from, e->name, NAME_BYTES);
	op.head.id = ++e->ids;
	op.peer = (uint32_t)peer;
	if (e->carrier)
		op.due_ns = network_due(e, op.head.total) +
			    (op.head.kind == PACKET_MESSAGE) * UINT64_C(1000000) * plan->message_ms;
	else if (!op.fetched && op.head.kind != PACKET_READ)
		pace_post(e, &op);
	while (*last)
		last = &(*last)->next;
	*last = memcpy(zeroed(sizeof(op)), &op, sizeof(op));
	e->outstanding++;
	return 0;
}

static ssize_t post(struct fid_ep *fid, struct head head, void *at, void *desc, fi_addr_t to,
		    void *context)
{
	static const uint64_t access[] = {
		[PACKET_WRITE] = FI_WRITE, [PACKET_MESSAGE] = FI_SEND, [PACKET_READ] = FI_READ};
	struct endpoint *e = (struct endpoint *)fid;
	struct op op = {.head = head, .source = at, .context = context};
	bool direct = e->domain->fabric->direct;
	ssize_t result;

	domain_enter(e->domain);
	op.region = region_of(e, at, head.total, desc, access[head.kind]);
	RULE(!(head.flags & FI_FENCE), "a fence stalls cxi's whole queue, and efa has none");
	RULE(!(head.flags & FI_MORE), "the stand-in does not hold doorbells");
	RULE(!op.region->gpu || (head.kind == PACKET_WRITE && head.total >= SMALL_BYTES),
	     "the CPU would copy %llu bytes of GPU memory", (long long)head.total);
	RULE(!personality.cxi || head.kind == PACKET_MESSAGE || e->domain->hybrid,
	     "cxi would ignore the descriptor, and search its cache for each write");
	RULE(!(head.flags & FI_INJECT) || (head.total <= (direct ? 32 : 192) &&
					   (!direct || head.kind == PACKET_MESSAGE)),
	     "too large to inject");
	RULE(head.kind != PACKET_MESSAGE || head.total <= 8192, "too large a message");
	result = op_queue(e, op, to);
	domain_leave(e->domain);
	return result;
}

static ssize_t write_data(struct fid_ep *fid, const void *at, size_t bytes, void *desc,
			  uint64_t data, fi_addr_t to, uint64_t address, uint64_t key,
			  void *context)
{
	const struct head head = {.kind = PACKET_WRITE,
				  .key = key,
				  .address = address,
				  .data = data,
				  .flags = FI_REMOTE_CQ_DATA,
				  .total = bytes};

	if (!((struct endpoint *)fid)->domain->writedata)
		return -FI_ENOSYS;
	RULE(personality.cxi || data <= UINT32_MAX, "efa's immediates have 32 bits");
	return post(fid, head, (void *)at, desc, to, context);
}

static ssize_t write_message(struct fid_ep *fid, const struct fi_msg_rma *m, uint64_t flags)
{
	const struct head head = {.kind = PACKET_WRITE,
				  .key = m->rma_iov->key,
				  .address = m->rma_iov->addr,
				  .data = m->data,
				  .flags = flags,
				  .total = m->msg_iov->iov_len};

	RULE(m->iov_count == 1 && m->rma_iov_count == 1 && m->rma_iov->len == head.total && m->desc,
	     "a write has one source and one target, of one size");
	if (personality.cxi && flags & FI_REMOTE_CQ_DATA)
		return -FI_EBADFLAGS;
	return post(fid, head, m->msg_iov->iov_base, *m->desc, m->addr, m->context);
}

static ssize_t read_post(struct fid_ep *fid, void *at, size_t bytes, void *desc, fi_addr_t from,
			 uint64_t address, uint64_t key, void *context)
{
	const struct head head = {
		.kind = PACKET_READ, .key = key, .address = address, .total = bytes};

	return post(fid, head, at, desc, from, context);
}

static ssize_t send_message(struct fid_ep *fid, const struct fi_msg *m, uint64_t flags)
{
	const struct head head = {
		.kind = PACKET_MESSAGE, .flags = flags, .total = m->msg_iov->iov_len};

	RULE(m->iov_count == 1 && m->desc, "the stand-in sends one buffer");
	return post(fid, head, m->msg_iov->iov_base, *m->desc, m->addr, m->context);
}

static ssize_t receive_post(struct fid_ep *fid, void *at, size_t bytes, void *desc, fi_addr_t from,
			    void *context)
{
	struct endpoint *e = (struct endpoint *)fid;

	RULE(!region_of(e, at, bytes, desc, FI_RECV)->gpu, "the CPU would copy into GPU memory");
	RULE(from == FI_ADDR_UNSPEC, "a directed receive, without FI_DIRECTED_RECV");
	if (e->receives == MAX_RECEIVES)
		return -FI_EAGAIN;
	context_take(e, context);
	e->receive[e->receives++] = (struct receive){at, context, bytes};
	return 0;
}

struct fi_ops_msg message_ops = {sizeof(message_ops), receive_post, .sendmsg = send_message};
struct fi_ops_rma rma_ops = {sizeof(rma_ops), read_post, .writemsg = write_message,
			     .writedata = write_data};
