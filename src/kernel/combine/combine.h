/* SPDX-License-Identifier: MIT */
/*
 * Combine: a sum for each rank, staged at the forwarder; a sum for each node, sent home; and the
 * sum at home. With one node the last two are the same.
 *
 * A turn is one chunk of the n-th source that each rank of the node lands. As in a dispatch, an
 * item waits only for items that come earlier in this order:
 *
 *   produce(t)  stage(t) at each local peer; node_sum(t - lag)
 *   send        headers; relay those that bring weights; check the node's;
 *               produce the turns whose chunks fit the buffers
 *   complete    relay headers; check all;
 *               for each chunk i: home(i); acknowledge; produce the turns of chunk i + slots / 2
 */
#ifndef FERRY_KERNEL_COMBINE_COMBINE_H
#define FERRY_KERNEL_COMBINE_COMBINE_H

#include "kernel/combine/reduce.h"
#include "kernel/launch.h"

/* Adds up what the nodes have sent for some of this rank's tokens. */
DEV_INLINE bool home(const struct coop *c, uint32_t chunk, uint32_t part)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	struct slice s = slice_of(k, chunk, part, k->recv_parts, k->route.tokens);
	uint32_t slot = slot_of(k, chunk), topk = k->route.topk;
	bool ok = true;

	if (!s.n)
		return true;
	terms_reset(c);
	coop_sync();
	coop_for (p, s.n * topk) {
		struct split at = split(p, k->route.by_topk);
		const struct pick *picks = k->route.picks + (size_t)(s.token + at.whole) * topk;
		uint32_t node = picks[at.rest].node, i = s.offset + at.whole, slots = 0, row;

		for (uint32_t other = 0; other < topk; other++)
			slots |= (uint32_t)(picks[other].node == node) << other;
		if (node != NOBODY && k->forwards)
			slots = position_slots(k, chunk, i * topk + at.rest);
		if (node == NOBODY || slots >> at.rest != 1)
			continue;
		row = k->forwards ? position_row(k, chunk, i * topk + at.rest)
				  : bit_count(chunk_mask(k, chunk, node) & bits_below(i));
		terms_part(c, i, slots, node_buffer(k, node, RECV_BUFFER) + row_at(k, slot, row));
	}
	coop_for_from_last (node, v->nodes) {
		struct node from = v->node_at[node];

		if (ok && chunk_mask(k, chunk, node) >> s.offset & bits_below(s.n) &&
		    !is_masked(v, node))
			ok = node == v->node ? wait_for(c, ready_flag(k, v->local, v->rank, slot),
							seq_of(c, chunk), FAULT_WAIT_SELF, 0)
					     : wait_far(k, from.link, slot, seq_of(c, chunk),
							FAULT_WAIT_SUMS, from.forwarder);
	}
	if (!coop_all(ok))
		return false;
	if (IN_FULL(v->masks))
		terms_drop(k, c->shmem, s);
	terms_deliver(c, s, TO_HOME, NULL);
	return true;
}

/* An item of produce(number), in a half that has the turns from `first` up to `end`. */
struct product {
	uint64_t number, first, end;
	uint32_t i;
};

/* Item i among those of n turns. The first `lag` have only stages, and as many more only a sum. */
DEV_INLINE struct product early_product(const struct kernel_args *k, uint64_t i, uint64_t n)
{
	uint64_t lag = MIN(k->lag, n);
	struct product p = {0, 0, n, 0};
	struct divisor each = k->turn_stages;
	struct split at;

	if (!among(&i, lag * each.n)) {
		bool both = among(&i, (n - lag) * k->turn_items.n);

		each = both ? k->turn_items : k->sum_parts;
		p.number = both ? lag : n - lag + k->lag;
		p.i = both ? 0 : k->turn_stages.n;
	}
	at = split_long(i, each);
	p.number += at.whole;
	p.i += at.rest;
	return p;
}

/* On one node the sums go straight to the output, and no chunk passes through a buffer. */
DEV_INLINE uint32_t streamed_chunks(const struct coop *c)
{
	return c->call->view.nodes > 1 ? c->chunks : 0;
}

/* Runs item i, or describes it in *p if it produces. False when there is nothing more to do. */
DEV_INLINE bool combine_item(struct coop *c, uint64_t i, struct product *p)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	uint32_t streamed = streamed_chunks(c), chunk;
	bool acks = streamed > k->slots.n, sends = k->halves & HALF_SEND;
	bool completes = k->halves & HALF_COMPLETE && v->nodes > 1;
	uint64_t turns = (uint64_t)c->chunks * v->turns;
	uint64_t early = acks ? (uint64_t)k->slots.n * v->turns : turns;
	uint32_t relays = k->header_weights ? v->num_sources : 0;
	struct split at;

	if (sends) {
		if (among(&i, v->ranks > 1 ? v->nodes : 0))
			return send_header(c, (uint32_t)i,
					   k->header_weights ? k->route.tokens * k->route.topk : 0);
		if (among(&i, relays))
			return relay_header(c, (uint32_t)i);
		if (among(&i, v->locals > 1))
			return agree(c, false);
		if (among(&i, early * k->turn_items.n)) {
			*p = early_product(k, i, early);
			return true;
		}
	}
	if (completes && among(&i, v->num_sources - relays))
		return relay_header(c, (uint32_t)i);
	if (completes && among(&i, 1))
		return agree(c, true);
	if (!completes || i >= (uint64_t)streamed * k->chunk_items[acks].n)
		return false;
	at = split_long(i, k->chunk_items[acks]);
	chunk = at.whole;
	i = at.rest;
	if (among(&i, k->recv_parts.n))
		return home(c, chunk, (uint32_t)i) && consume(c, chunk);
	if (among(&i, 1))
		return acknowledge(c, chunk, k->recv_parts.n);
	at = split_long(i, k->turn_items);
	p->number = (uint64_t)(chunk + k->slots.n / 2) * v->turns + at.whole;
	p->i = at.rest;
	p->first = early;
	p->end = turns;
	return true;
}

DEV_INLINE void combine_items(struct coop *c)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;

	for (;; coop_next(c)) {
		struct product p = {0, 0, 0, 0};
		struct split at;

		if (!combine_item(c, coop_ticket(c), &p))
			return;
		at = split(p.i, k->send_parts);
		if (p.i >= k->turn_stages.n) {
			at.whole = v->locals - 1;
			at.rest = p.i - k->turn_stages.n;
			p.number -= k->lag;
		}
		if (p.number >= p.first && p.number < p.end &&
		    !produce(c, turn_of(c, p.number, after(v->local, at.whole + 1, v->locals)),
			     at.rest))
			return;
	}
}

DEV_INLINE void combine_run(const struct kernel_args *k, struct shmem *shmem)
{
	struct coop c;

	if (coop_begin(&c, k, shmem))
		combine_items(&c);
	coop_end(&c, streamed_chunks(&c), (uint64_t)c.chunks * k->view.turns);
}

#endif
