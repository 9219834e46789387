/* SPDX-License-Identifier: MIT */
/*
 * Combine: a sum for each rank, staged at the landing rank; a sum for each node, sent home; and the
 * sum at home. With one node the last two are the same.
 *
 * A turn is one chunk of the n-th source that each rank of the node lands. As in a dispatch, an
 * item waits only for items that come earlier in this order:
 *
 *   produce(t)  stage(t) at each neighbour; node_sum(t - lag)
 *   send        headers; relay those that bring weights; check the node's;
 *               produce the turns whose chunks fit the boxes
 *   complete    relay headers; check all;
 *               for each chunk i: home(i); acknowledge; produce the turns of chunk i + slots / 2
 */
#ifndef FERRY_STEPS_COMBINE_H
#define FERRY_STEPS_COMBINE_H

#include "steps/forward.h"

struct turn {
	uint64_t stamp;
	uint32_t chunk, slot; /* `slot` is in the staging rings */
	uint32_t source, sent; /* `sent` is its tokens, or 0 if it has no such chunk or there is none */
	uint32_t landing;
};

STEP struct turn turn_of(const struct crew *c, uint64_t number, uint32_t landing)
{
	const struct call *k = c->call;
	struct split at = split_long(number, k->turns);
	struct turn t = {c->turn + number + 1, at.whole, split_long(number, k->slots).rest, landing, 0,
			 landing};

	if (k->view.nodes > 1)
		t.source = k->view.served[landing * k->view.turns + at.rest];
	if (t.source != NOBODY)
		t.sent = k->route.source_tokens[t.source];
	if (t.chunk * k->chunk_tokens >= t.sent)
		t.sent = 0;
	return t;
}

/* Any one lane: waits until the landing rank has summed whatever last had the turn's slot. */
STEP bool slot_is_freed(const struct crew *c, struct turn t)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	bool again = t.stamp - c->turn > k->slots.n, own = t.landing == v->local;

	if (!again && (own || !c->round))
		return true;
	return wait_for(c,
			again ? &control_of(v, t.landing)->channel[k->channel].freed[t.slot]
			      : &neighbour_of(k, v->local, t.landing)->progress,
			again ? t.stamp - k->slots.n : c->round,
			own ? FAULT_WAIT_SELF : FAULT_WAIT_ROOM, neighbour_rank(v, t.landing));
}

/* Notes this rank's rows of a turn, and waits for its slot, or for what is staged there. */
STEP bool turn_begin(const struct crew *c, struct turn t, struct slice s)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	bool stages = t.landing != v->local, ok = true;

	terms_reset(c);
	if (k->shape[SHAPE_WEIGHTS] && t.sent && t.source != v->rank && !lane())
		ok = wait_for(c, ready_flag(k, v->local, t.source, FLAG_HEADER), c->round + 1,
			      FAULT_WAIT_HEADER, t.source);
	if (!crew_all(ok))
		return false;
	if (stages ? s.n : t.sent)
		terms_own(c, t.source, t.sent, s);
	each_last_lane (g, stages ? 1 : v->locals)
		ok = ok && (stages || g == v->local
				    ? slot_is_freed(c, t)
				    : wait_for(c, &neighbour_of(k, v->local, g)->staged[t.slot], t.stamp,
					       FAULT_WAIT_SUMS, neighbour_rank(v, g)));
	return crew_all(ok);
}

/* Tags each staged sum with its slots, so that the landing rank need remember no token. */
STEP void tags_write(const struct crew *c, struct slice s, uint32_t *tags)
{
	const struct call *k = c->call;
	const uint32_t *own = c->desk->rows.own_slots;

	each_last_lane (p, split(k->chunk_tokens, k->send_parts).whole * k->positions) {
		uint32_t at = s.offset * k->positions + p;
		struct split slot = split(at, k->route.by_topk);

		tags[at] = k->forwards ? part_slots(k, own[slot.whole], slot.rest) : own[at];
	}
}

/* Notes the sums that the neighbours have staged here for a turn. */
STEP void tags_read(const struct crew *c, struct turn t)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	uint32_t each = k->chunk_tokens * k->positions, shift = highest_bit(2 * each - 1);

	each_lane (p, (v->locals - 1) << shift) {
		uint32_t g = p >> shift, i = p & bits_below(shift), slots = 0;
		char *ring = near_box(k, v->local, g + (g >= v->local));

		if (i < each)
			slots = ((uint32_t *)(ring + slot_at(k, t.slot)))[i] & bits_below(k->route.topk);
		if (slots)
			terms_part(c, k->forwards ? split(i, k->route.by_topk).whole : i, slots,
				   ring + row_at(k, t.slot, i));
	}
	crew_sync();
}

/* The first lane, once all parts of a node's sum are done: sends it, and frees its turn's slot. */
STEP void node_sum_end(const struct crew *c, struct turn t)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	uint32_t slot = slot_of(k, t.chunk);

	/* The source knows which chunks are empty, so those need no write. */
	if (t.source != v->rank && c->desk->mask)
		post(k, v->places[t.source].link, slot, stamp_of(c, t.chunk), row_at(k, slot, 0),
		     bit_count(c->desk->mask) * k->row_bytes);
	else if (t.source == v->rank && t.sent && v->nodes > 1)
		counter_set(ready_flag(k, v->local, v->rank, slot), stamp_of(c, t.chunk));
	if (t.stamp - c->turn + k->slots.n <= (uint64_t)c->chunks * v->turns)
		near_set(k, &channel_of(k)->freed[t.slot], t.stamp);
}

/*
 * One part of a turn. At a neighbour it is a stage, which pushes this rank's sums there. At this
 * rank it is a node sum, which adds those to its own rows and sends the result to the source.
 */
STEP bool produce(struct crew *c, struct turn t, uint32_t part)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	bool stages = t.landing != v->local, streams = !stages && v->nodes > 1 && t.sent;
	struct divisor parts = stages ? k->send_parts : k->sum_parts;
	struct slice s = slice_of(k, t.chunk, part, parts, t.sent);
	char *box = streams && t.source != v->rank
			    ? far_box(k, v->local, v->places[t.source].link, OUTBOX)
			    : near_box(k, t.landing, v->local);

	if ((streams && !await_room(c, t.chunk)) || !turn_begin(c, t, s))
		return false;
	if (stages)
		tags_write(c, s, (uint32_t *)(box + slot_at(k, t.slot)));
	else if (v->locals > 1)
		tags_read(c, t);
	each_last_lane (p, k->weights && !stages && t.source == v->rank ? s.n * k->route.topk : 0)
		k->route.picks[(size_t)s.token * k->route.topk + p].weight =
			k->weights[(size_t)s.token * k->route.topk + p];
	terms_deliver(c, s, stages ? TO_STAGE : (streams ? TO_BOX : TO_HOME),
		      box + row_at(k, stages ? t.slot : slot_of(k, t.chunk), 0));
	if (v->nodes == 1 && !stages && t.chunk + k->slots.n >= c->chunks)
		return true; /* nobody will ask for the slot */
	if (!lane_finishes(stages ? &neighbour_of(k, v->local, t.landing)->parts[t.slot]
				  : &channel_of(k)->parts[t.slot],
			   parts.n))
		return true;
	if (stages)
		flag_set(&neighbour_of(k, t.landing, v->local)->staged[t.slot], t.stamp);
	else
		node_sum_end(c, t);
	return true;
}

/* Adds up what the nodes have sent for some of this rank's tokens. */
STEP bool home(const struct crew *c, uint32_t chunk, uint32_t part)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	struct slice s = slice_of(k, chunk, part, k->recv_parts, k->route.tokens);
	uint32_t slot = slot_of(k, chunk), topk = k->route.topk;
	bool ok = true;

	if (!s.n)
		return true;
	terms_reset(c);
	crew_sync();
	each_lane (p, s.n * topk) {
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
		terms_part(c, i, slots, node_box(k, node, INBOX) + row_at(k, slot, row));
	}
	each_last_lane (node, v->nodes) {
		struct node from = v->node_at[node];

		if (ok && chunk_mask(k, chunk, node) >> s.offset & bits_below(s.n))
			ok = node == v->node ? wait_for(c, ready_flag(k, v->local, v->rank, slot), stamp_of(c, chunk), FAULT_WAIT_SELF, 0)
					     : wait_far(k, from.link, slot, stamp_of(c, chunk), FAULT_WAIT_SUMS, from.landing);
	}
	if (!crew_all(ok))
		return false;
	terms_deliver(c, s, TO_HOME, NULL);
	return true;
}

/* An item of produce(number), in a half that has the turns from `first` up to `end`. */
struct product {
	uint64_t number, first, end;
	uint32_t i;
};

/* Item i among those of n turns. The first `lag` have only stages, and as many more only a sum. */
STEP struct product early_product(const struct call *k, uint64_t i, uint64_t n)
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

/* Runs item i, or describes it in *p if it produces. False when there is nothing more to do. */
STEP bool combine_item(struct crew *c, uint64_t i, struct product *p)
{
	const struct call *k = c->call;
	const struct view *v = &k->view;
	uint32_t streamed = v->nodes > 1 ? c->chunks : 0, chunk;
	bool acks = streamed > k->slots.n, sends = k->halves & HALF_SEND;
	bool completes = k->halves & HALF_COMPLETE && v->nodes > 1;
	uint64_t turns = (uint64_t)c->chunks * v->turns;
	uint64_t early = acks ? (uint64_t)k->slots.n * v->turns : turns;
	uint32_t relays = k->shape[SHAPE_WEIGHTS] ? v->landed : 0;
	struct split at;

	if (sends) {
		if (among(&i, v->ranks > 1 ? v->nodes : 0))
			return send_header(c, (uint32_t)i);
		if (among(&i, relays))
			return relay_header(c, (uint32_t)i);
		if (among(&i, v->locals > 1))
			return agree(c, false);
		if (among(&i, early * k->turn_items.n)) {
			*p = early_product(k, i, early);
			return true;
		}
	}
	if (completes && among(&i, v->landed - relays))
		return relay_header(c, (uint32_t)i);
	if (completes && among(&i, 1))
		return agree(c, true);
	if (!completes || i >= (uint64_t)streamed * k->chunk_items[acks].n) {
		crew_end(c, streamed, turns);
		return false;
	}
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

STEP void combine_run(const struct call *k, struct desk *desk)
{
	const struct view *v = &k->view;
	struct crew c;

	if (!crew_begin(&c, k, desk))
		return;
	for (;; crew_next(&c)) {
		struct product p = {0, 0, 0, 0};
		struct split at;

		if (!combine_item(&c, crew_ticket(&c), &p))
			return;
		at = split(p.i, k->send_parts);
		if (p.i >= k->turn_stages.n) {
			at.whole = v->locals - 1;
			at.rest = p.i - k->turn_stages.n;
			p.number -= k->lag;
		}
		if (p.number >= p.first && p.number < p.end &&
		    !produce(&c, turn_of(&c, p.number, after(v->local, at.whole + 1, v->locals)), at.rest))
			return;
	}
}

#endif
