/* SPDX-License-Identifier: MIT */
/* The fake EFA's queue pairs: work requests, and what their targets make of them. */
#include "test/fake/efa.h"
#include <assert.h>
#include <dlfcn.h>
#include <stdlib.h>

enum {
	RETRY_FOR_EVER = 7
};

/* What a target needs of a work request. */
struct command {
	uint64_t address;
	uint32_t key, qkey, immediate;
	bool has_immediate, skips_receive;
};

static_assert(sizeof(struct command) <= COMMAND_BYTES, "a command fits a packet");

struct request {
	struct flight flight;
	struct command command;
	struct request *next;
	uint64_t id;
	uint32_t retries;
	char inlined[INLINE_BYTES];
};

struct receive {
	uint64_t id;
	struct ibv_sge buffer;
};

struct qp {
	struct port port;
	struct ibv_qp_ex ex;
	struct cq *cq;
	uint32_t qkey, depth, retries;
	bool skips_receives, has_one_opcode;
	struct request *staged; /* since the last doorbell, the newest first */
	uint32_t head, tail, size;
	struct receive receives[];
};

static struct qp *qp_of(void *verbs)
{
	return CONTAINER(verbs, struct qp, ex);
}

/* ---- Posting ---- */

static struct command *request_stage(struct ibv_qp_ex *ex, enum flight_kind kind)
{
	struct qp *qp = qp_of(ex);
	struct request *r = zeroed(sizeof(*r));

	r->flight.kind = kind;
	r->command.skips_receive = qp->skips_receives;
	r->id = ex->wr_id;
	r->next = qp->staged;
	qp->staged = r;
	return &r->command;
}

static void send_stage(struct ibv_qp_ex *ex)
{
	request_stage(ex, FLIGHT_MESSAGE);
}

static void immediate_add(struct ibv_qp_ex *ex, uint32_t immediate)
{
	qp_of(ex)->staged->command.has_immediate = true;
	qp_of(ex)->staged->command.immediate = immediate;
}

static void send_immediate_stage(struct ibv_qp_ex *ex, uint32_t immediate)
{
	send_stage(ex);
	immediate_add(ex, immediate);
}

static void rdma_stage(struct ibv_qp_ex *ex, enum flight_kind kind, uint32_t key, uint64_t address)
{
	struct command *command = request_stage(ex, kind);

	command->key = key;
	command->address = address;
}

static void read_stage(struct ibv_qp_ex *ex, uint32_t key, uint64_t address)
{
	rdma_stage(ex, FLIGHT_READ, key, address);
}

static void write_stage(struct ibv_qp_ex *ex, uint32_t key, uint64_t address)
{
	rdma_stage(ex, FLIGHT_WRITE, key, address);
}

static void write_immediate_stage(struct ibv_qp_ex *ex, uint32_t key, uint64_t address,
				  uint32_t immediate)
{
	write_stage(ex, key, address);
	immediate_add(ex, immediate);
}

static void pieces_set(struct ibv_qp_ex *ex, size_t n, const struct ibv_sge *pieces)
{
	struct flight *f = &qp_of(ex)->staged->flight;
	const unsigned access = f->kind == FLIGHT_READ ? IBV_ACCESS_LOCAL_WRITE : 0;

	RULE(n <= 1 || (n == 2 && f->kind == FLIGHT_MESSAGE), "a request has too many pieces");
	wire_lock();
	for (size_t i = 0; i < n; i++) {
		f->local[i].iov_base = mr_reach(ex->qp_base.pd, pieces[i], access);
		f->local[i].iov_len = pieces[i].length;
		if (!f->local[i].iov_base)
			f->status = BAD_LOCAL_KEY;
	}
	wire_unlock();
	if (f->kind == FLIGHT_MESSAGE && f->local[0].iov_len + f->local[1].iov_len > MTU)
		f->status = TOO_LONG;
}

static void piece_set(struct ibv_qp_ex *ex, uint32_t key, uint64_t address, uint32_t bytes)
{
	pieces_set(ex, 1, &(struct ibv_sge){address, bytes, key});
}

static void inline_set(struct ibv_qp_ex *ex, void *at, size_t bytes)
{
	struct request *r = qp_of(ex)->staged;
	struct iovec *local = r->flight.local;

	RULE(local->iov_len + bytes <= INLINE_BYTES, "too many bytes are inline");
	memcpy(r->inlined + local->iov_len, at, bytes);
	*local = (struct iovec){r->inlined, local->iov_len + bytes};
}

static void inlines_set(struct ibv_qp_ex *ex, size_t n, const struct ibv_data_buf *pieces)
{
	for (size_t i = 0; i < n; i++)
		inline_set(ex, pieces[i].addr, pieces[i].length);
}

static void target_set(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t qp, uint32_t qkey)
{
	struct request *r = qp_of(ex)->staged;

	wire_lock();
	r->flight.to = ah_name(ah) * QUEUE_PAIRS + qp;
	wire_unlock();
	r->command.qkey = qkey;
}

static void staged_drop(struct ibv_qp_ex *ex)
{
	for (struct request *r; (r = qp_of(ex)->staged); free(r))
		qp_of(ex)->staged = r->next;
}

/* The requests go all together, or not at all. */
static int doorbell_ring(struct ibv_qp_ex *ex)
{
	struct qp *qp = qp_of(ex);
	struct fake_plan *plan = qp->port.plan;
	uint32_t n = 0;

	for (const struct request *r = qp->staged; r; r = r->next)
		n++;
	if (qp->cq->unpolled + n > qp->depth) {
		staged_drop(ex);
		return ENOMEM;
	}
	qp->cq->unpolled += n;
	plan->operations += n;
	plan->doorbells++;
	wire_lock();
	for (struct request *r; (r = qp->staged); qp->staged = r->next) {
		plan->writes += r->flight.kind == FLIGHT_WRITE;
		plan->reads += r->flight.kind == FLIGHT_READ;
		memcpy(r->flight.command, &r->command, sizeof(r->command));
		port_send(&qp->port, &r->flight);
	}
	wire_unlock();
	return 0;
}

/* The older way to post, by which libfabric 1.17 sends. */
int sends_post(struct ibv_qp *verbs, struct ibv_send_wr *list, struct ibv_send_wr **refused)
{
	struct ibv_qp_ex *ex = &qp_of(verbs)->ex;

	for (const struct ibv_send_wr *w = list; w; w = w->next) {
		RULE(w->opcode == IBV_WR_SEND, "only sends are posted that way");
		ex->wr_id = w->wr_id;
		send_stage(ex);
		if (!(w->send_flags & IBV_SEND_INLINE))
			pieces_set(ex, w->num_sge, w->sg_list);
		else
			for (int i = 0; i < w->num_sge; i++)
				/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
				inline_set(ex, (void *)w->sg_list[i].addr, w->sg_list[i].length);
		target_set(ex, w->wr.ud.ah, w->wr.ud.remote_qpn, w->wr.ud.remote_qkey);
	}
	*refused = list;
	return doorbell_ring(ex);
}

int receives_post(struct ibv_qp *verbs, struct ibv_recv_wr *list, struct ibv_recv_wr **refused)
{
	struct qp *qp = qp_of(verbs);

	wire_lock();
	for (; list && qp->tail - qp->head < qp->size; list = list->next) {
		struct receive *r = &qp->receives[qp->tail++ % qp->size];

		*r = (struct receive){.id = list->wr_id};
		if (list->num_sge)
			r->buffer = *list->sg_list;
	}
	wire_unlock();
	*refused = list;
	return list ? ENOMEM : 0;
}

/* ---- The NIC's side ---- */

/* Gives the place of a packet's whole transfer, or a status. */
static int target_find(struct qp *qp, const struct packet *p, const struct command *c,
		       char **memory)
{
	const struct ibv_pd *pd = qp->ex.qp_base.pd;
	const struct ibv_sge buffer = qp->receives[qp->head % qp->size].buffer;
	const struct ibv_sge range = {c->address, (uint32_t)p->total, c->key};

	if (p->kind == FLIGHT_MESSAGE) {
		if (p->total > buffer.length)
			return RECEIVE_TOO_SHORT;
		*memory = mr_reach(pd, buffer, IBV_ACCESS_LOCAL_WRITE);
	} else if (ah_find(pd->context, p->from / QUEUE_PAIRS) == NO_HANDLE) {
		return UNKNOWN_PEER;
	} else if (c->has_immediate && c->skips_receive != qp->skips_receives) {
		return FEATURE_MISMATCH;
	} else {
		*memory = mr_reach(pd, range,
				   p->kind == FLIGHT_READ ? IBV_ACCESS_REMOTE_READ
							  : IBV_ACCESS_REMOTE_WRITE);
	}
	return *memory ? 0 : BAD_REMOTE_KEY;
}

static void arrival_show(struct qp *qp, const struct packet *p, const struct command *c,
			 bool takes_receive)
{
	struct entry entry = {
		.sender = p->from / QUEUE_PAIRS,
		.opcode = p->kind == FLIGHT_MESSAGE ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
		.bytes = (uint32_t)p->total,
		.immediate = c->immediate & ((UINT64_C(1) << qp->port.plan->bits) - 1),
		.flags = c->has_immediate ? IBV_WC_WITH_IMM : 0,
		.qp = qp->ex.qp_base.qp_num,
		.sender_qp = p->from % QUEUE_PAIRS,
		.sender_ah = ah_find(qp->ex.qp_base.context, p->from / QUEUE_PAIRS),
		.is_unsolicited = !takes_receive,
	};

	if (takes_receive)
		entry.id = qp->receives[qp->head++ % qp->size].id;
	cq_add(qp->cq, entry);
}

int device_receive(struct port *port, const struct packet *p, char *bytes)
{
	struct qp *qp = (struct qp *)port;
	bool shows, takes_receive;
	struct command c;
	char *memory;
	int status;

	memcpy(&c, p->command, sizeof(c));
	shows = p->kind == FLIGHT_MESSAGE || (c.has_immediate && p->is_last);
	takes_receive = p->kind == FLIGHT_MESSAGE || (shows && !qp->skips_receives);
	if (c.qkey != qp->qkey)
		return BAD_QUEUE_PAIR;
	if (takes_receive && qp->head == qp->tail) {
		port->plan->unexpected++;
		return NO_RECEIVE;
	}
	status = target_find(qp, p, &c, &memory);
	if (status)
		return status;
	port_move(port, p, bytes, memory);
	if (shows)
		arrival_show(qp, p, &c, takes_receive);
	return 0;
}

void device_complete(struct port *port, struct flight *f)
{
	static const enum ibv_wc_opcode opcodes[] = {[FLIGHT_MESSAGE] = IBV_WC_SEND,
						     [FLIGHT_WRITE] = IBV_WC_RDMA_WRITE,
						     [FLIGHT_READ] = IBV_WC_RDMA_READ};
	struct request *r = (struct request *)f;
	struct qp *qp = (struct qp *)port;

	if (f->status == NO_RECEIVE &&
	    (qp->retries == RETRY_FOR_EVER || r->retries++ < qp->retries)) {
		f->status = 0;
		port_send(port, f);
		return;
	}
	if (f->status < 0)
		f->status = f->status == WIRE_GONE ? BAD_QUEUE_PAIR : UNRESPONSIVE;
	cq_add(qp->cq, (struct entry){.id = r->id,
				      .opcode = qp->has_one_opcode ? IBV_WC_SEND : opcodes[f->kind],
				      .status = f->status,
				      .bytes = f->local[0].iov_len + f->local[1].iov_len,
				      .qp = qp->ex.qp_base.qp_num});
	free(r);
}

bool device_turn(void)
{
	return false;
}

/* ---- A queue pair's life ---- */

/* The rdma-core of libfabric 1.17's time called all that it had posted a send, as that expects. */
static bool has_one_opcode(void)
{
	uint32_t (*version)(void) = dlsym(RTLD_DEFAULT, "fi_version");

	return version && version() < (1 << 16 | 18);
}

EXPORTED struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context,
					   struct ibv_qp_init_attr_ex *attr,
					   struct efa_qp_attr *efa_attr, uint32_t bytes)
{
	const uint32_t receives = attr->cap.max_recv_wr;
	struct qp *qp = zeroed(sizeof(*qp) + receives * sizeof(*qp->receives));

	(void)bytes;
	RULE(attr->send_cq == attr->recv_cq && !((struct cq *)attr->send_cq)->qp,
	     "the fake has one completion queue for each queue pair");
	qp->cq = (struct cq *)attr->send_cq;
	qp->depth = attr->cap.max_send_wr;
	qp->size = receives;
	qp->retries = RETRY_FOR_EVER;
	qp->skips_receives = efa_attr->flags & 1;
	qp->has_one_opcode = has_one_opcode();
	qp->ex = (struct ibv_qp_ex){
		.qp_base = {.context = context, .pd = attr->pd, .qp_type = attr->qp_type},
		.wr_start = staged_drop,
		.wr_abort = staged_drop,
		.wr_complete = doorbell_ring,
		.wr_send = send_stage,
		.wr_send_imm = send_immediate_stage,
		.wr_rdma_read = read_stage,
		.wr_rdma_write = write_stage,
		.wr_rdma_write_imm = write_immediate_stage,
		.wr_set_sge = piece_set,
		.wr_set_sge_list = pieces_set,
		.wr_set_inline_data = inline_set,
		.wr_set_inline_data_list = inlines_set,
		.wr_set_ud_addr = target_set,
	};
	qp->ex.qp_base.send_cq = qp->ex.qp_base.recv_cq = attr->send_cq;
	wire_lock();
	port_open(&qp->port, efa_nic(context), efa_name(context) * QUEUE_PAIRS + 1,
		  QUEUE_PAIRS - 1);
	qp->cq->qp = qp->ex.qp_base.qp_num = qp->port.address % QUEUE_PAIRS;
	wire_unlock();
	return &qp->ex.qp_base;
}

EXPORTED struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *verbs)
{
	return &qp_of(verbs)->ex;
}

EXPORTED int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask)
{
	wire_lock();
	if (mask & IBV_QP_QKEY)
		qp_of(verbs)->qkey = attr->qkey;
	if (mask & IBV_QP_RNR_RETRY)
		qp_of(verbs)->retries = attr->rnr_retry;
	wire_unlock();
	return 0;
}

EXPORTED int ibv_destroy_qp(struct ibv_qp *verbs)
{
	struct qp *qp = qp_of(verbs);

	port_close(&qp->port);
	staged_drop(&qp->ex);
	qp->cq->qp = 0;
	free(qp);
	return 0;
}

EXPORTED int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode,
					uint32_t flags)
{
	(void)qp, (void)opcode, (void)flags;
	return 0;
}

/* Without this, efa keeps to the verbs, and does not write the device's rings itself. */
EXPORTED int efadv_query_qp_wqs(struct ibv_qp *qp, void *sends, void *receives, uint32_t bytes)
{
	(void)qp, (void)sends, (void)receives, (void)bytes;
	return EOPNOTSUPP;
}
