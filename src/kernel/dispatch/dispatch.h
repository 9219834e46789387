/* SPDX-License-Identifier: MIT */
/*
 * The work list of a dispatch. A route or a barrier is one without rows.
 *
 * An item waits only for items that come earlier in this order, on this rank or another. So the
 * call ends with any number of resident coops, one included.
 *
 *   send      count the tiles; headers; pack the chunks that fit the buffers
 *   complete  relay headers; plan; fill;
 *             for each chunk i: relay(i); pull(i) of every source; acknowledge; pack(i + ahead)
 *
 * No pack waits for the plan, nor the plan for a pack, so a whole call may have either first.
 * On one node it also starts with only `ahead` packs, so that the pulls find them in the cache.
 */
#ifndef FERRY_KERNEL_DISPATCH_DISPATCH_H
#define FERRY_KERNEL_DISPATCH_DISPATCH_H

#include "kernel/launch.h"

DEV_INLINE bool relay_chunk(const struct coop *c, uint32_t nth, uint32_t chunk)
{
	const struct kernel_args *k = c->call;
	uint32_t source = k->view.sources[k->view.local * k->view.turns + nth];

	return chunk * k->chunk_tokens >= k->route.source_tokens[source] ||
	       relay(c, source, slot_of(k, chunk), seq_of(c, chunk));
}

/*
 * Runs item i, unless it is a pack: both halves have those, and one call keeps the kernel small.
 * Then *packs is its chunk and part. False when the coop has nothing more to do.
 */
DEV_INLINE bool dispatch_item(struct coop *c, uint64_t i, struct split *packs)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	bool sends = k->halves & HALF_SEND, completes = k->halves & HALF_COMPLETE, acks;
	uint32_t own_chunks = k->moves ? chunks_of(k, k->route.tokens) : 0, chunk;
	uint32_t early = sends && completes && v->nodes == 1 ? k->ahead : k->slots.n;
	uint32_t early_packs = sends ? MIN(own_chunks, early) * k->send_parts.n : 0;
	uint32_t pulls = v->ranks * k->recv_parts.n, plans = completes ? v->num_sources + 1 : 0;
	struct split at;

	if (among(&i, sends && k->fresh ? k->route.tiles : 0))
		return count(c, (uint32_t)i);
	if (among(&i, sends && !(k->halves & HALF_RESUME) ? v->nodes : 0))
		return send_header(c, (uint32_t)i, 0);
	if (among(&i, early_packs + plans)) {
		uint32_t nth = (uint32_t)i - (k->plans_first ? 0 : early_packs);

		if (nth < plans)
			return nth < v->num_sources ? relay_header(c, nth) : plan(c);
		*packs = split((uint32_t)i - (k->plans_first ? plans : 0), k->send_parts);
		return true;
	}
	if (completes && !await_plan(c))
		return false;
	if (among(&i, completes ? k->fills : 0)) {
		fill(k, (uint32_t)i);
		return true;
	}
	acks = c->chunks > k->slots.n;
	if (!completes || i >= (uint64_t)c->chunks * k->chunk_items[acks].n)
		return false;
	at = split_long(i, k->chunk_items[acks]);
	chunk = at.whole;
	i = at.rest;
	if (among(&i, v->num_sources))
		return relay_chunk(c, (uint32_t)i, chunk);
	if (among(&i, pulls)) {
		at = split((uint32_t)i, k->recv_parts);
		return pull(c, after(v->rank, at.whole, v->ranks), chunk, at.rest) &&
		       consume(c, chunk);
	}
	if (among(&i, acks))
		return acknowledge(c, chunk, pulls);
	chunk += k->ahead;
	if (chunk >= early && chunk < own_chunks) {
		packs->whole = chunk;
		packs->rest = (uint32_t)i;
	}
	return true;
}

DEV_INLINE void dispatch_items(struct coop *c)
{
	for (;; coop_next(c)) {
		struct split packs = {UINT32_MAX, 0};

		if (!dispatch_item(c, coop_ticket(c), &packs) ||
		    (packs.whole != UINT32_MAX && !pack(c, packs.whole, packs.rest)))
			return;
	}
}

DEV_INLINE void dispatch_run(const struct kernel_args *k, struct shmem *shmem)
{
	struct coop c;

	if (coop_begin(&c, k, shmem))
		dispatch_items(&c);
	coop_end(&c, c.chunks, 0);
}

#endif
