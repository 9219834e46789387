/* SPDX-License-Identifier: MIT */
/*
 * A libfabric endpoint that moves no bytes, and is its own peer on every link. It checks each
 * write.
 */
#include "fabric/state.h"
#include "perf/ring.h"
#include "proxy/rail.h"
#include "util/clock.h"
#include <stdlib.h>
#include <string.h>

enum {
	ENTRIES = 2 * RING_SLOTS,
	OPS = RING_LINKS * OPS_PER_LINK,
	QUOTA = MAX_UNREAD / RING_LINKS,
	LINK_MASK = (1 << IMM_LINK_BITS) - 1,
};

struct queue {
	uint32_t head, tail;
	struct fi_cq_data_entry entries[ENTRIES];
};

static struct {
	struct endpoint endpoint;
	struct op ops[2 * OPS], *receives[OPS];
	uint32_t posted_receives, seqs[RING_SLOTS], puts[RING_LINKS];
	struct queue completions, arrivals;
	const uint64_t *gate;
	uint64_t began_ns;
	struct echo_counts counts;
	char region[1 << 16];
} echo;

static void queue_push(struct queue *q, void *context, uint64_t flags, uint64_t data)
{
	q->entries[q->tail++ % ENTRIES] = (struct fi_cq_data_entry){context, flags, .data = data};
}

static size_t queue_take(struct queue *q, struct fi_cq_data_entry *out, size_t most)
{
	size_t n = 0;

	while (n < most && q->head != q->tail)
		out[n++] = q->entries[q->head++ % ENTRIES];
	return n;
}

static bool message_deliver(const void *msg, size_t bytes)
{
	struct op *receive;

	if (!echo.posted_receives)
		return false;
	receive = echo.receives[--echo.posted_receives];
	memcpy(&receive->msg, msg, bytes);
	queue_push(&echo.completions, receive, FI_MSG | FI_RECV, 0);
	return true;
}

/* What a peer would say that has taken all of a link's puts. */
static bool puts_credit(uint32_t link)
{
	struct ctrl_msg msg = {
		.link = (uint16_t)link, .kind = CTRL_PUT_CREDITS, .taken = echo.puts[link]};

	memcpy(msg.payload, &(struct put_credits){.applied = echo.puts[link]},
	       sizeof(struct put_credits));
	return message_deliver(&msg, sizeof(msg));
}

static bool put_is_wrong(const struct fi_msg_rma *m)
{
	const uint32_t link = m->data & LINK_MASK;

	return link >= RING_LINKS || m->msg_iov->iov_len != PUT_BYTES ||
	       m->rma_iov->addr != (uint64_t)link * PUT_BYTES ||
	       put_imm_number((uint32_t)m->data) != echo.puts[link]++ % PUT_NUMBERS;
}

static bool chunk_is_wrong(const struct fi_msg_rma *m)
{
	const uint64_t data = m->data, to = m->rma_iov->addr, bytes = m->msg_iov->iov_len;
	uint32_t slot =
		(uint8_t)(data >> IMM_SIGNAL_SHIFT) * RING_LINKS + (uint32_t)(data & LINK_MASK);
	uint32_t seq = (uint32_t)data >> IMM_ROUND_SHIFT;

	return slot >= RING_SLOTS || seq != ++echo.seqs[slot] ||
	       (bytes << 16 | to) != ring_mark(slot, seq) ||
	       (uintptr_t)m->msg_iov->iov_base != (uintptr_t)echo.region + to;
}

static ssize_t write_message(struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t flags)
{
	const bool is_put = imm_is_put((uint32_t)m->data);
	const uint32_t link = m->data % RING_LINKS;

	(void)ep, (void)flags;
	if (echo.gate && !echo.counts.writes) {
		if (!__atomic_load_n(echo.gate, __ATOMIC_RELAXED))
			return -FI_EAGAIN;
		echo.began_ns = clock_ns();
	}
	if (is_put ? put_is_wrong(m) : chunk_is_wrong(m))
		echo.counts.wrong++;
	queue_push(&echo.completions, m->context, FI_RMA | FI_WRITE, 0);
	if (!is_put)
		queue_push(&echo.arrivals, NULL, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
			   m->data);
	else if (echo.puts[link] % (QUOTA / 2) == 0)
		puts_credit(link);
	if (++echo.counts.writes == RING_SLOTS && echo.gate)
		echo.counts.send_ns = clock_ns() - echo.began_ns;
	return 0;
}

static ssize_t send_message(struct fid_ep *ep, const struct fi_msg *m, uint64_t flags)
{
	const struct ctrl_msg *msg = m->msg_iov->iov_base;

	(void)ep, (void)flags;
	if (!(msg->kind == CTRL_PUT_CREDITS ? puts_credit(msg->link)
					    : message_deliver(msg, m->msg_iov->iov_len)))
		return -FI_EAGAIN;
	queue_push(&echo.completions, m->context, FI_MSG | FI_SEND, 0);
	return 0;
}

static ssize_t receive_post(struct fid_ep *ep, void *at, size_t bytes, void *desc, fi_addr_t from,
			    void *context)
{
	(void)ep, (void)at, (void)bytes, (void)desc, (void)from;
	echo.receives[echo.posted_receives++] = context;
	return 0;
}

/* The receiving side has ended when the proxy comes back after the last arrival. */
static ssize_t entries_read(struct fid_cq *cq, void *out, size_t most)
{
	size_t n = queue_take(&echo.completions, out, most);

	(void)cq;
	if (echo.gate && echo.arrivals.head == RING_SLOTS && !echo.counts.receive_ns)
		echo.counts.receive_ns = clock_ns() - echo.began_ns - echo.counts.send_ns;
	if (!echo.gate || echo.counts.writes == RING_SLOTS)
		n += queue_take(&echo.arrivals, (struct fi_cq_data_entry *)out + n, most - n);
	return n ? (ssize_t)n : -FI_EAGAIN;
}

static int address_insert(struct fid_av *av, const void *name, size_t count, fi_addr_t *address,
			  uint64_t flags, void *context)
{
	(void)av, (void)name, (void)count, (void)flags, (void)context;
	*address = 0;
	return 1;
}

static struct fid_mr mr;

static int memory_register(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags,
			   struct fid_mr **out)
{
	(void)domain, (void)attr, (void)flags;
	*out = &mr;
	return 0;
}

struct endpoint *echo_open(const uint16_t links[RING_LINKS], const uint64_t *gate)
{
	static struct fi_ops_msg messages = {.recv = receive_post, .sendmsg = send_message};
	static struct fi_ops_rma writes = {.writemsg = write_message};
	static struct fi_ops_cq reads = {.read = entries_read};
	static struct fi_ops_av inserts = {.insert = address_insert};
	static struct fid_ep ep = {.msg = &messages, .rma = &writes};
	static struct fid_cq cq = {.ops = &reads};
	static struct fid_av av = {.ops = &inserts};
	static struct fi_ops_mr registrations = {.regattr = memory_register};
	static struct fid_domain domain = {.mr = &registrations};
	static struct fi_domain_attr domain_attr;
	static struct fi_tx_attr tx = {.inject_size = sizeof(struct ctrl_msg)};
	static struct fi_info info = {.tx_attr = &tx, .domain_attr = &domain_attr};
	static const struct nic nic = {"echo", .info = &info};
	static const struct rules rules;
	static struct provider provider = {.name = "echo", .rules = &rules};
	static struct endpoint_address all[RING_LINKS];
	const struct endpoint_peers peers = {
		.all = all,
		.present = RING_LINKS,
		.links = RING_LINKS,
		.peers = links,
		.back_links = links,
		.most_links = RING_LINKS,
		.immediates = true,
		.room = MAX_UNREAD,
	};
	struct endpoint *f = &echo.endpoint;

	memset(&echo, 0, sizeof(echo));
	echo.gate = gate;
	f->o = (struct endpoint_opts){&provider, &nic, .region = echo.region};
	f->domain = &domain;
	f->av = &av;
	f->cq = &cq;
	f->fid = &ep;
	f->mr[REGION_SEND] = f->mr[REGION_OPS] = &mr;
	f->sends = f->receives = OPS;
	endpoint_stock(f, echo.ops);
	return endpoint_connect(f, &peers) ? NULL : f;
}

struct echo_counts echo_close(void)
{
	for (struct exposed *next; echo.endpoint.exposed; echo.endpoint.exposed = next) {
		next = echo.endpoint.exposed->next;
		free(echo.endpoint.exposed);
	}
	free(echo.endpoint.links);
	free(echo.endpoint.due);
	free(echo.endpoint.queues);
	return echo.counts;
}
