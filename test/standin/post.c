/* SPDX-License-Identifier: MIT */
/* Checks each operation, and queues it. */
#include "test/standin/standin.h"
#include "util/clock.h"

enum {
	SMALL_BYTES = 256
};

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

static ssize_t post(struct fid_ep *fid, struct head head, void *at, void *desc, fi_addr_t to,
		    void *context)
{
	static const uint64_t access[] = {
		[PACKET_WRITE] = FI_WRITE, [PACKET_MESSAGE] = FI_SEND, [PACKET_READ] = FI_READ};
	struct endpoint *e = ((struct handle *)fid)->endpoint;
	const uint64_t began_ns = clock_ns() - e->pace.reading_ns;
	const uint32_t post_ns = e->domain->plan->post_ns;
	struct region *region = region_of(e, at, head.total, desc, access[head.kind]);
	struct op *op;

	RULE(to < e->av->peers && e->av->peer[to].inserted,
	     "a post to an address that fi_av_insert() did not give");
	RULE(!region->gpu || (head.kind == PACKET_WRITE && head.total >= SMALL_BYTES),
	     "the CPU would copy %llu bytes of GPU memory", (long long)head.total);
	RULE(head.total <= MOST_BYTES, "a write of %llu bytes", (long long)head.total);
	RULE(!(head.flags & FI_INJECT) || head.total <= INJECT_BYTES, "too large to inject");
	if (e->outstanding == MAX_SENDS || !pace_has_room(e, &e->av->peer[to]))
		return -FI_EAGAIN;
	if (head.kind == PACKET_WRITE && countdown(&e->domain->plan->bad_post))
		return -FI_EIO;
	op = e->free_ops;
	e->free_ops = op->next;
	*op = (struct op){NULL, head, region, at, context, .peer = (uint32_t)to};
	if (head.flags & FI_INJECT)
		op->source = memcpy(e->injected[op - e->op], at, head.total);
	*(e->ops ? &e->last_op->next : &e->ops) = op;
	e->last_op = op;
	if (head.kind != PACKET_READ)
		pace_post(e, op, began_ns + post_ns);
	e->outstanding++;
	pace_charge(&e->pace, began_ns, post_ns);
	return 0;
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

	if (!personality.writedata)
		return -FI_ENOSYS;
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
	RULE(flags & (FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE),
	     "a plain completion says nothing of the target's memory");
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
	e->receive[e->receives++] = (struct receive){at, context, bytes};
	return 0;
}

struct fi_ops_msg message_ops = {sizeof(message_ops), receive_post, .sendmsg = send_message};
struct fi_ops_rma rma_ops = {sizeof(rma_ops), read_post, .writemsg = write_message,
			     .writedata = write_data};
