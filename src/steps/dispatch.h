/* SPDX-License-Identifier: MIT */
/*
 * The work list of a dispatch. A route or a barrier is one without rows.
 *
 * An item waits only for items that come earlier in this order, on this rank or another. So the
 * call ends with any number of resident crews, one included.
 *
 *   send      count the tiles; headers; pack the chunks that fit the boxes
 *   complete  relay headers; plan; fill;
 *             for each chunk i: relay(i); pull(i) of every source; acknowledge; pack(i + slots / 2)
 */
#ifndef FERRY_STEPS_DISPATCH_H
#define FERRY_STEPS_DISPATCH_H

#include "steps/pull.h"

STEP bool relay_chunk(const struct crew *c, uint32_t nth, uint32_t chunk)
{
	const struct call *k = c->call;
	uint32_t source = k->view.served[k->view.local * k->view.turns + nth];

	return chunk * k->chunk_tokens >= k->route.source_tokens[source] ||
	       relay(c, source, chunk % k->slots, stamp_of(c, chunk));
}

/*
 * Runs item i, unless it is a pack: both halves have those, and one call keeps the kernel small.
 * Then *packs is chunk * parts + part. False when the crew has nothing more to do.
 */
STEP bool dispatch_item(struct crew *c, uint64_t i, uint64_t *packs)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	uint32_t own_chunks = k->moves ? DIV_UP(k->route.tokens, k->chunk_tokens) : 0;
	uint32_t pulls = v->ranks * k->recv_parts, chunk, acks, late_packs, each;

	if (k->halves & HALF_SEND) {
		if (among(&i, k->fresh ? k->route.tiles : 0))
			return count(c, (uint32_t)i);
		if (among(&i, v->nodes))
			return send_header(c, (uint32_t)i);
		if (among(&i, (uint64_t)MIN(own_chunks, k->slots) * k->send_parts)) {
			*packs = i;
			return true;
		}
	}
	if (k->halves & HALF_COMPLETE) {
		if (among(&i, v->landed))
			return relay_header(c, (uint32_t)i);
		if (among(&i, 1))
			return plan(c);
		if (!await_plan(c))
			return false;
		if (among(&i, k->fills)) {
			fill(k, (uint32_t)i);
			return true;
		}
	}
	acks = c->chunks > k->slots;
	late_packs = own_chunks > k->slots ? k->send_parts : 0;
	each = v->landed + pulls + acks + late_packs;
	if (!among(&i, k->halves & HALF_COMPLETE ? (uint64_t)c->chunks * each : 0)) {
		crew_end(c, i, c->chunks, 0);
		return false;
	}
	chunk = (uint32_t)(i / each);
	i %= each;
	if (among(&i, v->landed))
		return relay_chunk(c, (uint32_t)i, chunk);
	/* Each rank starts at a different source, to spread the reads over the node's links. */
	if (among(&i, pulls))
		return pull(c, (v->rank + (uint32_t)i / k->recv_parts) % v->ranks, chunk,
			    (uint32_t)i % k->recv_parts) &&
		       consume(c, chunk);
	if (among(&i, acks))
		return acknowledge(c, chunk, pulls);
	chunk += k->slots / 2;
	if (chunk >= k->slots && chunk < own_chunks)
		*packs = (uint64_t)chunk * k->send_parts + i;
	return true;
}

STEP void dispatch_run(const struct call *k, struct desk *desk)
{
	struct crew c;
	bool more = crew_begin(&c, k, desk);

	while (more) {
		uint64_t packs = UINT64_MAX;

		more = dispatch_item(&c, crew_ticket(&c), &packs);
		if (packs != UINT64_MAX)
			more = pack(&c, (uint32_t)packs / k->send_parts,
				    (uint32_t)packs % k->send_parts);
	}
}

#endif
