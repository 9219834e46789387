/* SPDX-License-Identifier: MIT */
/* The fake EFA's completion queues. The NIC's thread fills one, and a poll takes no lock. */
#include "test/fake/efa.h"
#include "util/arith.h"
#include <stdlib.h>

static struct cq *cq_of(struct ibv_cq_ex *ex)
{
	return (struct cq *)ex;
}

static bool is_immediate(const struct entry *entry)
{
	return entry->opcode == IBV_WC_RECV_RDMA_WITH_IMM;
}

void cq_add(struct cq *cq, struct entry entry)
{
	RULE(cq->tail - cq->head < (uint32_t)cq->ex.cqe, "a completion queue of %d overflowed",
	     cq->ex.cqe);
	if (is_immediate(&entry)) {
		const uint32_t unread = ++cq->unread;

		cq->plan->immediates++;
		cq->plan->most_unread = MAX(cq->plan->most_unread, unread);
	}
	cq->entries[cq->tail % cq->ex.cqe] = entry;
	cq->tail++;
}

static enum ibv_wc_status status_of(enum efa_status status)
{
	switch (status) {
	case BAD_LOCAL_KEY:
		return IBV_WC_LOC_PROT_ERR;
	case TOO_LONG:
		return IBV_WC_LOC_LEN_ERR;
	case BAD_REMOTE_KEY:
		return IBV_WC_REM_ACCESS_ERR;
	case BAD_QUEUE_PAIR:
	case FEATURE_MISMATCH:
		return IBV_WC_REM_INV_RD_REQ_ERR;
	case NO_RECEIVE:
		return IBV_WC_RNR_RETRY_EXC_ERR;
	case RECEIVE_TOO_SHORT:
		return IBV_WC_REM_INV_REQ_ERR;
	case UNRESPONSIVE:
		return IBV_WC_RESP_TIMEOUT_ERR;
	case UNKNOWN_PEER:
		return IBV_WC_REM_OP_ERR;
	}
	return IBV_WC_SUCCESS;
}

/* The entries of a queue pair that is gone are never shown. */
static int poll_next(struct ibv_cq_ex *ex)
{
	struct cq *cq = cq_of(ex);

	if (cq->head == cq->tail || cq->plan->deaf || !cq->qp)
		return ENOENT;
	cq->current = cq->entries[cq->head % ex->cqe];
	cq->head++;
	if (is_immediate(&cq->current))
		cq->unread--;
	if (!(cq->current.opcode & IBV_WC_RECV))
		cq->unpolled--;
	ex->wr_id = cq->current.id;
	ex->status = status_of(cq->current.status);
	return 0;
}

static int poll_start(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
	(void)attr;
	return poll_next(ex);
}

static void poll_end(struct ibv_cq_ex *ex)
{
	(void)ex;
}

#define FIELD_READER(field)                                                                        \
	static __typeof__(((struct entry *)0)->field) field##_read(struct ibv_cq_ex *ex)           \
	{                                                                                          \
		return cq_of(ex)->current.field;                                                   \
	}

FIELD_READER(opcode)
FIELD_READER(status)
FIELD_READER(bytes)
FIELD_READER(immediate)
FIELD_READER(flags)
FIELD_READER(qp)
FIELD_READER(sender_qp)
FIELD_READER(sender_ah)

/* The device names only a sender that it has no handle for. */
static int sender_read(struct efa_cq_ops *ops, union ibv_gid *gid)
{
	const struct entry *entry = &CONTAINER(ops, struct cq, ops)->current;

	*gid = efa_gid(entry->sender);
	return entry->sender_ah == NO_HANDLE ? 0 : -ENOENT;
}

static bool is_unsolicited(struct efa_cq_ops *ops)
{
	return CONTAINER(ops, struct cq, ops)->current.is_unsolicited;
}

struct ibv_cq_ex *cq_create(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	uint32_t size = 1;
	struct cq *cq;

	errno = EINVAL;
	if (attr->cqe > MOST_ENTRIES)
		return NULL;
	while (size < attr->cqe)
		size *= 2;
	cq = zeroed(sizeof(*cq) + size * sizeof(*cq->entries));
	cq->plan = fake_plan();
	cq->ops = (struct efa_cq_ops){0, sender_read, is_unsolicited};
	cq->ex = (struct ibv_cq_ex){
		.context = context,
		.cqe = (int)size,
		.start_poll = poll_start,
		.next_poll = poll_next,
		.end_poll = poll_end,
		.read_opcode = opcode_read,
		.read_vendor_err = status_read,
		.read_byte_len = bytes_read,
		.read_imm_data = immediate_read,
		.read_qp_num = qp_read,
		.read_src_qp = sender_qp_read,
		.read_wc_flags = flags_read,
		.read_slid = sender_ah_read,
	};
	return &cq->ex;
}

EXPORTED struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context,
					   struct ibv_cq_init_attr_ex *attr, void *efa_attr,
					   uint32_t bytes)
{
	(void)efa_attr, (void)bytes;
	return cq_create(context, attr);
}

EXPORTED struct efa_cq_ops *efadv_cq_from_ibv_cq_ex(struct ibv_cq_ex *ex)
{
	return &cq_of(ex)->ops;
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *cq)
{
	RULE(!((struct cq *)cq)->qp, "a completion queue was closed before its queue pair");
	free(cq);
	return 0;
}

/* Without this, the verbs provider passes over the device. */
EXPORTED struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user,
				      struct ibv_comp_channel *channel, int vector)
{
	(void)context, (void)entries, (void)user, (void)channel, (void)vector;
	errno = EOPNOTSUPP;
	return NULL;
}

/* Without this, efa keeps to the verbs, and does not read the device's ring itself. */
EXPORTED int efadv_query_cq(struct ibv_cq *cq, void *attr, uint32_t bytes)
{
	(void)cq, (void)attr, (void)bytes;
	return EOPNOTSUPP;
}
