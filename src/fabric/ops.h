/* SPDX-License-Identifier: MIT */
/* An endpoint's stock of operations. Every write passes here twice, so it is inline. */
#ifndef FERRY_FABRIC_OPS_H
#define FERRY_FABRIC_OPS_H

#include "fabric/state.h"
#include "util/clock.h"

/* Relaxed: statistics vouch for nothing. */
static inline void counter_add(uint64_t *counter, uint64_t n)
{
	__atomic_store_n(counter, *counter + n, __ATOMIC_RELAXED);
}

static inline struct link *op_link(const struct endpoint *ep, const struct op *op)
{
	return &ep->links[link_of(op->imm_data)];
}

/* Whether its link has passed to another life of the peer. */
static inline bool op_is_outlived(const struct endpoint *ep, const struct op *op)
{
	return op->life != op_link(ep, op)->life;
}

/* NULL if none is free. */
static inline struct op *op_take(struct endpoint *ep, enum op_kind kind, uint32_t imm_data,
				 enum importance importance)
{
	struct op *op = ep->free_ops;

	if (!op)
		return NULL;
	ep->free_ops = op->next;
	op->is_taken = true;
	op->kind = kind;
	op->imm_data = imm_data;
	op->importance = importance;
	op->life = op_link(ep, op)->life;
	op_link(ep, op)->pending[importance]++;
	if (kind == OP_WRITE && ep->writing++ == 0)
		ep->busy_since_ns = clock_ns();
	return op;
}

static inline void op_free(struct endpoint *ep, struct op *op)
{
	if (op->kind == OP_RECEIVE) {
		op->next = ep->idle_receives;
		ep->idle_receives = op;
		return;
	}
	op->is_taken = op->is_dropped = false;
	if (!op_is_outlived(ep, op))
		op_link(ep, op)->pending[op->importance]--;
	if (op->kind == OP_WRITE && --ep->writing == 0)
		counter_add(&ep->counts.busy_ns, clock_ns() - ep->busy_since_ns);
	op->next = ep->free_ops;
	ep->free_ops = op;
}

#endif
