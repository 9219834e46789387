/* SPDX-License-Identifier: MIT */
/* The fake Cassini's event queues, which the provider reads in its own memory. */
#include "test/fake/cxi.h"
#include "util/arith.h"
#include <stdlib.h>
#include <string.h>

enum {
	SLOT_BYTES = C_EE_CFG_ECB_SIZE, /* every event takes a whole one here */
	QUEUES = 2048,
};

/* The first slot is the status. The counts run freely over the others. */
struct event_queue {
	struct cxi_eq eq;
	struct fake_plan *plan;
	union c_ee_cfg_eq_sw_state reader;
	uint32_t slots, warning_percent, reports;
	uint64_t shown, added;
	union c_event held[];
};

static struct event_queue *queues[QUEUES];
static uint32_t queues_made;

static uint32_t slots_used(const struct event_queue *q)
{
	const union c_ee_cfg_eq_sw_state reader = {
		.qw = __atomic_load_n(&q->reader.qw, __ATOMIC_ACQUIRE)};
	const uint32_t read = MAX(reader.rd_ptr, 1) - 1;

	return (q->added + q->slots - read) % q->slots;
}

/* The provider holds its posts back when the status's time changes. */
static void fullness_report(struct event_queue *q)
{
	q->reports++;
	*q->eq.status =
		(struct c_eq_status){.timestamp_ns = q->reports, .timestamp_ns_cpy = q->reports};
}

void event_add(uint32_t queue, union c_event event, enum c_event_type type, enum c_return_code code)
{
	struct event_queue *q = queues[queue];
	uint32_t used;

	if (!q)
		return;
	used = slots_used(q);
	RULE(used + 2 < q->slots, "an event queue of %u overflowed, at which cxi aborts", q->slots);
	if (q->warning_percent && used == q->slots * q->warning_percent / 100)
		fullness_report(q);
	if (type == C_EVENT_PUT && event.tgt_long.header_data) {
		q->plan->immediates++;
		q->plan->most_unread = MAX(q->plan->most_unread, used + 1);
	}
	/* The code has one place for an initiator, and the last byte makes any event valid. */
	if (type == C_EVENT_ACK || type == C_EVENT_REPLY)
		event.init_long.return_code = code;
	event.tgt_long.event_size = C_EVENT_SIZE_64_BYTE;
	event.tgt_long.event_type = type;
	event.tgt_long.return_code = code;
	q->held[q->added++ % q->slots] = event;
}

static void event_show(struct event_queue *q)
{
	const uint8_t *from = (const uint8_t *)&q->held[q->shown % q->slots];
	uint8_t *to = q->eq.events + (1 + q->shown++ % q->slots) * SLOT_BYTES;

	memcpy(to, from, SLOT_BYTES - 1);
	/* The provider takes an event once this byte is there. */
	__atomic_store_n(to + SLOT_BYTES - 1, from[SLOT_BYTES - 1], __ATOMIC_RELEASE);
}

bool events_show(void)
{
	bool shown = false;

	for (uint32_t i = 1; i <= queues_made; i++) {
		struct event_queue *q = queues[i];

		for (; q && q->shown != q->added && !q->plan->deaf; shown = true)
			event_show(q);
	}
	return shown;
}

int cxil_alloc_evtq(struct cxil_lni *lni, const struct cxi_md *md, const struct cxi_eq_attr *attr,
		    struct cxil_wait_obj *event_wait, struct cxil_wait_obj *status_wait,
		    struct cxi_eq **out)
{
	const uint32_t slots = attr->queue_len / SLOT_BYTES - 1;
	struct event_queue *q = zeroed(sizeof(*q) + slots * sizeof(*q->held));
	uint32_t number = 1;

	(void)md, (void)event_wait, (void)status_wait;
	q->plan = interface_of(lni)->plan;
	q->slots = slots;
	if (attr->status_thresh_count)
		q->warning_percent = attr->status_thresh_base;
	memset(attr->queue, 0, attr->queue_len);
	wire_lock();
	for (; queues[number]; number++)
		RULE(number + 1 < QUEUES, "out of event queues");
	cxi_eq_init(&q->eq, attr->queue, attr->queue_len, number, &q->reader.qw);
	queues[number] = q;
	queues_made = MAX(queues_made, number);
	wire_unlock();
	*out = &q->eq;
	return 0;
}

int cxil_destroy_evtq(struct cxi_eq *eq)
{
	wire_lock();
	queues[eq->eqn] = NULL;
	wire_unlock();
	free(eq);
	return 0;
}

int cxil_evtq_adjust_reserved_fc(struct cxi_eq *eq, int slots)
{
	(void)eq, (void)slots;
	return 0;
}
