/* SPDX-License-Identifier: MIT */
/* The fake Cassini's command queues, which the provider writes itself, and the initiator's side. */
#include "test/fake/cxi.h"
#include "util/arith.h"
#include <assert.h>
#include <stdlib.h>
#include <string.h>

static_assert(sizeof(struct c_full_dma_cmd) <= COMMAND_BYTES, "a command fits a packet");

struct command_queue {
	struct cxi_cq cq;
	struct command_queue *next;
	struct interface *interface;
	bool transmits;
	uint32_t read;		   /* in halves of a 64-byte slot */
	struct c_cstate_cmd state; /* for the commands that carry their own data */
	struct c_cmdq doorbell[2];
};

struct transfer {
	struct flight flight;
	char inlined[256];
};

static struct command_queue *queues;

static void transfer_send(struct interface *i, struct transfer *t, struct c_full_dma_cmd command)
{
	const union c_fab_addr to = command.dfa;

	t->flight.to = (uint64_t)to.unicast.nid << PID_BITS |
		       to.unicast.endpoint_defined % (1 << PID_BITS);
	memcpy(t->flight.command, &command, sizeof(command));
	i->plan->operations++;
	i->plan->writes += t->flight.kind == FLIGHT_WRITE;
	i->plan->reads += t->flight.kind == FLIGHT_READ;
	i->plan->restricted += t->flight.kind == FLIGHT_WRITE && command.restricted;
	port_send(&i->port, &t->flight);
}

static void dma_run(struct command_queue *q, const struct c_full_dma_cmd *command)
{
	const bool is_get = command->command.opcode == C_CMD_GET;
	struct transfer *t = zeroed(sizeof(*t));
	struct iovec *local = t->flight.local;

	RULE(is_get || command->command.opcode == C_CMD_PUT, "DMA command %d is not modelled",
	     command->command.opcode);
	t->flight.kind = is_get ? FLIGHT_READ : FLIGHT_WRITE;
	local->iov_len = command->request_len;
	local->iov_base = mapping_reach(q->interface, command->local_addr, local->iov_len,
					is_get ? CXI_MAP_WRITE : CXI_MAP_READ);
	if (local->iov_len && !local->iov_base)
		t->flight.status = C_RC_NO_TRANSLATION;
	transfer_send(q->interface, t, *command);
}

/* A command that is followed by its data travels as the put that it stands for. */
static void inlined_run(struct command_queue *q, struct c_full_dma_cmd put, enum flight_kind kind,
			const void *data, size_t bytes)
{
	struct transfer *t = zeroed(sizeof(*t));

	t->flight.kind = kind;
	t->flight.local[0] = (struct iovec){memcpy(t->inlined, data, bytes), bytes};
	put.index_ext = q->state.index_ext;
	put.initiator = q->state.initiator;
	put.eq = q->state.eq;
	put.event_success_disable = q->state.event_success_disable;
	transfer_send(q->interface, t, put);
}

static void small_message_run(struct command_queue *q, const struct c_idc_msg_hdr *message)
{
	const struct c_full_dma_cmd put = {
		.dfa = message->dfa,
		.match_bits = message->match_bits,
		.header_data = message->header_data,
		.user_ptr = message->user_ptr,
	};

	inlined_run(q, put, FLIGHT_MESSAGE, message->data, message->length - sizeof(*message));
}

static void small_put_run(struct command_queue *q, const struct c_idc_put_cmd *small)
{
	const struct c_full_dma_cmd put = {
		.dfa = small->idc_header.dfa,
		.remote_offset = small->idc_header.remote_offset,
		.restricted = q->state.restricted,
		.user_ptr = q->state.user_ptr,
	};

	inlined_run(q, put, FLIGHT_WRITE, small->data, small->idc_header.length - sizeof(*small));
}

static void transmit_command_run(struct command_queue *q, const union c_cmdu *u)
{
	const int type = u->command.cmd_type, opcode = u->command.opcode;

	if (opcode == C_CMD_NOOP && type != C_CMD_TYPE_CQ)
		return;
	if (type == C_CMD_TYPE_CQ)
		RULE(opcode != C_CMD_CQ_FENCE, "a fence would stall the whole queue");
	else if (type == C_CMD_TYPE_DMA)
		dma_run(q, &u->full_dma);
	else if (type == C_CMD_TYPE_IDC && opcode == C_CMD_CSTATE)
		q->state = u->c_state;
	else if (type == C_CMD_TYPE_IDC && opcode == C_CMD_SMALL_MESSAGE)
		small_message_run(q, &u->idc_msg);
	else if (type == C_CMD_TYPE_IDC && opcode == C_CMD_PUT)
		small_put_run(q, &u->idc_put);
	else
		breach("command %d of type %d is not modelled", opcode, type);
}

void device_complete(struct port *port, struct flight *f)
{
	enum c_return_code code = OR_DEFAULT(f->status, C_RC_OK);
	struct c_full_dma_cmd command;

	(void)port;
	memcpy(&command, f->command, sizeof(command));
	if (f->status < 0)
		code = f->status == WIRE_GONE ? C_RC_PTLTE_NOT_FOUND : C_RC_UNDELIVERABLE;
	if (f->status || !command.event_success_disable)
		event_add(command.eq,
			  (union c_event){.init_short = {.user_ptr = command.user_ptr,
							 .mlength = f->local->iov_len}},
			  f->kind == FLIGHT_READ ? C_EVENT_REPLY : C_EVENT_ACK, code);
	free(f);
}

static bool queue_run(struct command_queue *q)
{
	/* Every way of ringing ends by setting this. A low-latency one wraps it a moment later. */
	const uint64_t rung = __atomic_load_n(&q->cq.hw_wp32, __ATOMIC_ACQUIRE);

	if (rung == q->read || rung >= q->cq.size32)
		return false;
	q->interface->plan->doorbells += q->transmits;
	while (q->read != rung) {
		const union c_cmdu *u = (const union c_cmdu *)&q->cq.cmds32[q->read];

		if (!q->transmits)
			target_command_run(u);
		else if (q->interface->has_endpoint)
			transmit_command_run(q, u);
		q->read += 1 << u->command.cmd_size;
		if (q->read >= q->cq.size32)
			q->read = C_CQ_FIRST_WR_PTR_32;
	}
	__atomic_thread_fence(__ATOMIC_RELEASE);
	q->cq.status->rd_ptr = q->read / 2;
	return true;
}

bool device_turn(void)
{
	bool worked = false;

	for (struct command_queue *q = queues; q; q = q->next)
		worked |= queue_run(q);
	return events_show() || worked;
}

int cxil_alloc_cmdq(struct cxil_lni *lni, struct cxi_eq *eq, const struct cxi_cq_alloc_opts *opts,
		    struct cxi_cq **out)
{
	const uint32_t slots = ROUND_UP(opts->count + C_CQ_FIRST_WR_PTR, 64);
	struct command_queue *q = zeroed(sizeof(*q));

	(void)eq;
	cxi_cq_init(&q->cq, zeroed((size_t)slots * C_CQ_CMD_SIZE), slots, q->doorbell, 0);
	q->interface = interface_of(lni);
	q->transmits = opts->flags & CXI_CQ_IS_TX;
	q->read = C_CQ_FIRST_WR_PTR_32;
	wire_lock();
	q->next = queues;
	queues = q;
	wire_unlock();
	*out = &q->cq;
	return 0;
}

int cxil_destroy_cmdq(struct cxi_cq *cq)
{
	struct command_queue **at = &queues;

	wire_lock();
	while (&(*at)->cq != cq)
		at = &(*at)->next;
	*at = (*at)->next;
	wire_unlock();
	free(cq->cmds32);
	free(cq);
	return 0;
}

int cxil_cmdq_ack_counter(struct cxi_cq *cq, unsigned *unacknowledged)
{
	(void)cq;
	*unacknowledged = 0;
	return 0;
}
