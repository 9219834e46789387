/* SPDX-License-Identifier: MIT */
/*
 * Combine: a sum for each rank, staged at the landing rank; a sum for each node, sent home; and the
 * sum at home. With one node the last two are the same.
 *
 * A turn is one chunk of the n-th source that each rank of the node lands. As in a dispatch, an
 * item waits only for items that come earlier in this order:
 *
 *   produce(t)  stage(t) at each neighbour; node_sum(t - lag)
 *   send        headers; check the node's; produce the turns whose chunks fit the boxes
 *   complete    relay headers; check all;
 *               for each chunk i: home(i); acknowledge; produce the turns of chunk i + slots / 2
 */
#ifndef FERRY_STEPS_COMBINE_H
#define FERRY_STEPS_COMBINE_H

#include "steps/forward.h"
#include "steps/plan.h"

struct turn {
	uint64_t stamp;
	uint32_t chunk, slot; /* `slot` is in the staging rings */
	uint32_t source;      /* or NOBODY, if the source has no such chunk or there is none */
};

STEP struct turn turn_of(const struct crew *c, uint64_t number, uint32_t landing)
{
	const struct call *k = c->call;
	struct turn t;

	t.stamp = c->turn + number + 1;
	t.chunk = (uint32_t)(number / k->view.turns);
	t.slot = (uint32_t)(number % k->slots);
	t.source = k->view.served[landing * k->view.turns + (uint32_t)(number % k->view.turns)];
	if (t.source != NOBODY && t.chunk * k->chunk_tokens >= k->route.source_tokens[t.source])
		t.source = NOBODY;
	return t;
}

STEP struct slice turn_slice(const struct call *k, struct turn t, uint32_t part)
{
	return slice_of(k, t.chunk, part, k->send_parts,
			t.source == NOBODY ? 0 : k->route.source_tokens[t.source]);
}

/* Any one lane: waits until a landing rank has summed the last turn that had this slot. */
STEP bool slot_is_freed(const struct crew *c, struct turn t, uint32_t landing)
{
	const struct call *k = c->call;
	const struct channel *there = &control_of(&k->view, landing)->channel[k->channel];

	return t.stamp - c->turn <= k->slots ||
	       wait_for(c, &there->freed[t.slot], t.stamp - k->slots,
			landing == k->view.local ? FAULT_WAIT_SELF : FAULT_WAIT_ROOM,
			k->view.neighbours[landing]);
}

/* Pushes this rank's sums to a landing rank, tagged with their slots: it remembers no token. */
STEP bool stage(struct crew *c, uint64_t number, uint32_t landing, uint32_t part)
{
	const struct call *k = c->call;
	uint32_t local = k->view.local;
	struct turn t = turn_of(c, number, landing);
	struct slice s = turn_slice(k, t, part);
	char *ring = near_box(k, landing, local);

	if (!await_room(c, 0))
		return false;
	terms_reset(c);
	if (s.n)
		terms_own(c, t.source, t.chunk);
	if (!crew_all(lane() != LANES - 1 || slot_is_freed(c, t, landing)))
		return false;
	each_lane (p, k->chunk_tokens / k->send_parts * k->positions) {
		uint32_t at = s.offset * k->positions + p;

		((uint32_t *)(ring + slot_at(k, t.slot)))[at] =
			k->forwards ? part_slots(k, c->desk->rows.own_slots[at / k->positions],
						 at % k->positions)
				    : c->desk->rows.own_slots[at];
	}
	terms_deliver(c, s, TO_STAGE, ring + row_at(k, t.slot, 0));
	if (crew_finishes(&neighbour_of(k, local, landing)->parts[t.slot], k->send_parts) &&
	    !lane())
		flag_set(&neighbour_of(k, landing, local)->staged[t.slot], t.stamp);
	return true;
}

/* Notes the sums that the neighbours have staged here for a turn. */
STEP bool terms_staged(const struct crew *c, struct turn t)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	uint32_t each = k->chunk_tokens * k->positions;
	bool ok = true;

	each_lane (g, v->locals)
		ok = ok &&
		     (g == v->local ? slot_is_freed(c, t, g)
				    : wait_for(c, &neighbour_of(k, v->local, g)->staged[t.slot],
					       t.stamp, FAULT_WAIT_SUMS, v->neighbours[g]));
	if (!crew_all(ok))
		return false;
	each_lane (p, v->locals * each) {
		uint32_t g = p / each, i = p % each;
		char *ring = near_box(k, v->local, g);
		uint32_t slots = g == v->local ? 0 : ((uint32_t *)(ring + slot_at(k, t.slot)))[i];

		if (slots & bits_below(k->route.topk))
			terms_part(c, k->forwards ? i / k->positions : i,
				   slots & bits_below(k->route.topk), ring + row_at(k, t.slot, i));
	}
	crew_sync();
	return true;
}

/* Adds the staged sums to this rank's own rows, and sends the result to the source. */
STEP bool node_sum(struct crew *c, uint64_t number, uint32_t part)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	struct turn t = turn_of(c, number, v->local);
	struct slice s = turn_slice(k, t, part);
	bool streams = v->nodes > 1 && t.source != NOBODY, remote = streams && t.source != v->rank;
	uint32_t link = remote ? v->places[t.source].link : 0, slot = t.chunk % k->slots;
	char *box = remote ? far_box(k, v->local, link, OUTBOX) : near_box(k, v->local, v->local);

	if (streams && !await_room(c, t.chunk))
		return false;
	terms_reset(c);
	if (t.source != NOBODY)
		terms_own(c, t.source, t.chunk);
	if (!terms_staged(c, t))
		return false;
	terms_deliver(c, s, streams ? TO_BOX : TO_HOME, box + row_at(k, slot, 0));
	if (v->ranks == 1 && c->chunks <= k->slots)
		return true; /* nobody will ask for the slot */
	if (!crew_finishes(&c->channel->parts[t.slot], k->send_parts) || lane())
		return true;
	/* The source knows which chunks are empty, so those need no write. */
	if (remote && c->desk->mask)
		post(k, link, slot, stamp_of(c, t.chunk), row_at(k, slot, 0),
		     bit_count(c->desk->mask) * k->row_bytes);
	else if (streams && !remote)
		counter_set(ready_flag(k, v->local, v->rank, slot), stamp_of(c, t.chunk));
	near_set(k, &c->channel->freed[t.slot], t.stamp);
	return true;
}

/* Adds up what the nodes have sent for some of this rank's tokens. */
STEP bool home(const struct crew *c, uint32_t chunk, uint32_t part)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	struct slice s = slice_of(k, chunk, part, k->recv_parts, k->route.tokens);
	uint32_t slot = chunk % k->slots, topk = k->route.topk;
	bool ok = true;

	if (!s.n)
		return true;
	terms_reset(c);
	each_lane (p, s.n * topk) {
		const struct pick *picks = k->route.picks + (size_t)(s.token + p / topk) * topk;
		uint32_t node = picks[p % topk].node, i = s.offset + p / topk, slots = 0, row;

		each_in (other, 0, topk)
			slots |= (uint32_t)(picks[other].node == node) << other;
		if (node != NOBODY && k->forwards)
			slots = position_slots(k, chunk, i * topk + p % topk);
		if (node == NOBODY || slots >> p % topk != 1)
			continue;
		row = k->forwards ? position_row(k, chunk, i * topk + p % topk)
				  : bit_count(chunk_mask(k, chunk, node) & bits_below(i));
		terms_part(c, i, slots, node_box(k, node, INBOX) + row_at(k, slot, row));
	}
	each_lane (node, v->nodes) {
		struct node from = v->node_at[node];

		if (ok && chunk_mask(k, chunk, node) >> s.offset & bits_below(s.n))
			ok = wait_for(c,
				      node == v->node ? ready_flag(k, v->local, v->rank, slot)
						      : link_flag(k, from.link, slot),
				      stamp_of(c, chunk),
				      node == v->node ? FAULT_WAIT_SELF : FAULT_WAIT_SUMS,
				      from.landing);
	}
	if (!crew_all(ok))
		return false;
	terms_deliver(c, s, TO_HOME, NULL);
	return true;
}

/* Item i of produce(number), in a half that has the turns from `first` up to `end`. */
struct produce {
	uint64_t number, first, end;
	uint32_t i;
};

STEP bool produce(struct crew *c, struct produce p)
{
	const struct view *v = &c->call->view;
	uint32_t nth = p.i / c->call->send_parts + 1, part = p.i % c->call->send_parts;
	uint64_t number = nth < v->locals ? p.number : p.number - c->call->lag;

	if (number < p.first || number >= p.end)
		return true;
	return nth < v->locals ? stage(c, number, (v->local + nth) % v->locals, part)
			       : node_sum(c, number, part);
}

/* Runs item i, or describes it in *p if it produces. False when there is nothing more to do. */
STEP bool combine_item(struct crew *c, uint64_t i, struct produce *p)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	uint32_t streamed = v->nodes > 1 ? c->chunks : 0, per_turn = v->locals * k->send_parts;
	uint32_t acks = streamed > k->slots, chunk;
	uint32_t each = k->recv_parts + acks * (1 + v->turns * per_turn);
	uint64_t turns = (uint64_t)c->chunks * v->turns;
	uint64_t early = acks ? (uint64_t)k->slots * v->turns : turns;
	bool completes = k->halves & HALF_COMPLETE && v->nodes > 1;

	if (k->halves & HALF_SEND) {
		if (among(&i, v->ranks > 1 ? v->nodes : 0))
			return send_header(c, (uint32_t)i);
		if (among(&i, v->locals > 1))
			return agree(c, v->neighbours, v->locals);
		if (among(&i, early ? (early + k->lag) * per_turn : 0)) {
			p->number = i / per_turn;
			p->i = (uint32_t)(i % per_turn);
			p->end = early;
			return true;
		}
	}
	if (completes && among(&i, v->landed))
		return relay_header(c, (uint32_t)i);
	if (completes && among(&i, 1))
		return agree(c, v->members, v->ranks);
	if (!completes || !among(&i, (uint64_t)streamed * each)) {
		crew_end(c, i, streamed, turns);
		return false;
	}
	chunk = (uint32_t)(i / each);
	i %= each;
	if (among(&i, k->recv_parts))
		return home(c, chunk, (uint32_t)i) && consume(c, chunk);
	if (among(&i, 1))
		return acknowledge(c, chunk, k->recv_parts);
	p->number = (uint64_t)(chunk + k->slots / 2) * v->turns + i / per_turn;
	p->i = (uint32_t)(i % per_turn);
	p->first = early;
	p->end = turns;
	return true;
}

STEP void combine_run(const struct call *k, struct desk *desk)
{
	struct crew c;
	bool more = crew_begin(&c, k, desk);

	while (more) {
		struct produce p = {0, 0, 0, 0};

		more = combine_item(&c, crew_ticket(&c), &p) && produce(&c, p);
	}
}

#endif
