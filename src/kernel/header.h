/* SPDX-License-Identifier: MIT */
/* Headers: each call sends one to every node, and checks that all describe the same call. */
#ifndef FERRY_KERNEL_HEADER_H
#define FERRY_KERNEL_HEADER_H

#include "kernel/dispatch/count.h"
#include "kernel/transport/credit.h"
#include "kernel/weights.h"

DEV_INLINE uint32_t shape_field(const struct coop *c, uint32_t field)
{
	const struct kernel_args *k = c->call;

	if (field != SHAPE_ROUTE)
		return k->shape[field];
	if (k->fresh)
		return k->shape[field] +
		       (uint32_t)(c->shmem->round / CALL_STEP * CHANNELS + k->channel);
	return k->moves ? k->route.head->id : 0;
}

/* One thread: the new weight of a slot of a source's token, in a combine that has such weights. */
DEV_INLINE float late_weight(const struct kernel_args *k, uint32_t source, uint32_t token,
			     uint32_t slot)
{
	const struct header *h = (const struct header *)source_buffer(k, source);

	if (source == k->view.rank)
		return own_weight(k, token, slot);
	return ((const float *)(h + 1))[token * k->route.topk + slot];
}

/* Every call sends one header to each node, even with no tokens. A combine's may have weights. */
DEV_INLINE bool send_header(struct coop *c, uint32_t node, uint32_t weights)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	const struct route *r = &k->route;
	struct header *h = (struct header *)node_buffer(k, node, SEND_BUFFER);
	struct node to = v->node_at[node];
	uint32_t counts = k->fresh ? to.size * r->header_columns.n : 0;

	if (!await_room(c, 0))
		return false;
	if (node != v->node && coop_masked(v, node))
		return true;
	coop_for_from_last (field, SHAPE_FIELDS)
		h->shape[field] = shape_field(c, field);
	if (!tid()) {
		h->tokens = r->tokens;
		h->vote = k->vote;
	}
	weights_copy(k, (float *)(h + 1), weights);
	if (!await_counts(c))
		return false;
	coop_for (p, counts) {
		struct split at = split(p, r->header_columns);
		uint32_t rank = v->nodes > 1 ? v->members[to.first + at.whole] : at.whole;
		uint32_t expert = route_first_expert(r, rank) + at.rest - 1;

		if (!at.rest || expert < route_first_expert(r, rank + 1))
			((uint32_t *)(h + 1))[p] =
				tally_of(k, at.rest ? v->ranks + expert : rank, r->tiles);
	}
	coop_sync();
	if (node == v->node)
		announce(k, v->rank, SIGNAL_HEADER, c->shmem->round + 1);
	else if (!tid())
		post(k, to.link, SIGNAL_HEADER, c->shmem->round + 1, 0,
		     (uint32_t)sizeof(*h) + 4 * (counts + weights));
	return true;
}

DEV_INLINE bool relay_header(const struct coop *c, uint32_t nth)
{
	const struct dev_comm *v = &c->call->view;

	return relay(c, v->sources[v->local * v->turns + nth], SIGNAL_HEADER, c->shmem->round + 1);
}

/*
 * Waits for the node's headers, or for `all`, before any is judged: by then this rank has relayed
 * its share, and every other rank can find the same difference. The node's come first, since a late
 * local peer also holds up the headers that it relays.
 */
DEV_INLINE bool headers_await(const struct coop *c, bool all)
{
	const struct kernel_args *k = c->call;
	bool ok = true;

	thread_for (wide, 0, 1U + (all && k->view.nodes > 1)) {
		coop_for (i, wide ? k->view.ranks : k->view.locals) {
			uint32_t source = wide ? i : neighbour_rank(&k->view, i);

			ok = ok && wait_for(c, ready_flag(k, k->view.local, source, SIGNAL_HEADER),
					    c->shmem->round + 1, FAULT_WAIT_HEADER, source);
		}
		if (!coop_all(ok))
			return false;
	}
	if (IN_FULL(k->view.masks)) {
		coop_for (rank, k->view.ranks)
			c->shmem->absent[rank] = is_masked(&k->view, rank);
		coop_sync();
	}
	return true;
}

/* After headers_await(): whether a source is left out, and so has no header. */
DEV_INLINE bool is_absent(const struct coop *c, uint32_t source)
{
	return IN_FULL(c->call->view.masks) && c->shmem->absent[source];
}

/* Compares their shapes with this rank's. Each thread has its own result. */
DEV_INLINE bool headers_check(const struct coop *c, bool all)
{
	const struct kernel_args *k = c->call;
	bool ok = true;

	coop_for_from_last (i, all ? k->view.ranks : k->view.locals) {
		uint32_t source = all ? i : neighbour_rank(&k->view, i), field;
		const struct header *h = (const struct header *)source_buffer(k, source);
		uint32_t most = k->route.direct ? k->route.direct : FERRY_MAX_TOKENS;
		uint32_t differ;
		bool bytes;

		if (is_absent(c, source))
			continue;
		differ = (uint32_t)(h->tokens > most) << SHAPE_FIELDS;
		UNROLL
		for (field = 0; field < SHAPE_FIELDS; field++)
			differ |= (uint32_t)(h->shape[field] != shape_field(c, field)) << field;
		if (!differ)
			continue;
		field = lowest_bit(differ) % SHAPE_FIELDS;
		bytes = field == SHAPE_HIDDEN && k->shape[SHAPE_FORMAT] == FERRY_BYTES;
		ok = fail(&k->view, differ == 1U << SHAPE_FIELDS ? FAULT_GARBLED : FAULT_SHAPE,
			  source, bytes ? (uint32_t)SHAPE_ROW_BYTES : field, h->shape[field],
			  shape_field(c, field));
	}
	return ok;
}

/* For the coop that ends a call, while all its headers are still there. */
DEV_NOINLINE void votes_count(const struct kernel_args *k)
{
	bool any = k->vote;

	coop_for (source, k->view.ranks)
		if (source != k->view.rank && !is_masked(&k->view, source))
			any |= ((const struct header *)source_buffer(k, source))->vote != 0;
	any = coop_count(any) != 0;
	if (!tid())
		*k->out_vote = any;
}

DEV_INLINE bool agree(const struct coop *c, bool all)
{
	if (!headers_await(c, all) || !coop_all(headers_check(c, all)))
		return false;
	if (all)
		credits_mirror(c->call);
	return true;
}

#endif
