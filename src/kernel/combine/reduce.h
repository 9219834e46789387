/* SPDX-License-Identifier: MIT */
/* The first two levels of a combine: stages and node sums. combine.h says what a turn is. */
#ifndef FERRY_KERNEL_COMBINE_REDUCE_H
#define FERRY_KERNEL_COMBINE_REDUCE_H

#include "kernel/combine/forward.h"

DEV_INLINE struct turn turn_of(const struct coop *c, uint64_t number, uint32_t forwarder)
{
	const struct kernel_args *k = c->call;
	struct split at = split_long(number, k->turns);
	uint32_t source = k->view.nodes > 1 ? k->view.sources[forwarder * k->view.turns + at.rest]
					    : forwarder;
	struct turn t = {c->shmem->turn + number + 1, at.whole, split_long(number, k->slots).rest,
			 forwarder, source_of(&k->route, source == NOBODY ? 0 : source)};

	if (source == NOBODY || t.chunk * k->chunk_tokens >= t.from.sent)
		t.from.sent = 0;
	return t;
}

/* Any one thread: waits until the forwarder has summed whatever last had the turn's slot. */
DEV_INLINE bool slot_is_freed(const struct coop *c, struct turn t)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	bool again = t.seq - c->shmem->turn > k->slots.n, own = t.forwarder == v->local;

	if (!again && (own || !c->shmem->round))
		return true;
	return wait_for(c,
			again ? &control_of(v, t.forwarder)->channel[k->channel].freed[t.slot]
			      : &neighbour_of(k, v->local, t.forwarder)->progress,
			again ? t.seq - k->slots.n : c->shmem->round,
			own ? FAULT_WAIT_SELF : FAULT_WAIT_ROOM, neighbour_rank(v, t.forwarder));
}

/* Notes this rank's rows of a turn, and waits for its slot, or for what is staged there. */
DEV_INLINE bool turn_begin(const struct coop *c, struct turn t, struct slice s)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	bool stages = t.forwarder != v->local, ok = true;

	terms_reset(c);
	if (k->header_weights && t.from.sent && t.from.rank != v->rank && !tid())
		ok = wait_for(c, ready_flag(k, v->local, t.from.rank, SIGNAL_HEADER),
			      c->shmem->round + 1, FAULT_WAIT_HEADER, t.from.rank);
	if (!coop_all(ok))
		return false;
	if (stages ? s.n : t.from.sent)
		terms_own(c, t.from, s);
	coop_for_from_last (g, stages ? 1 : v->locals)
		ok = ok && (stages || g == v->local
				    ? slot_is_freed(c, t)
				    : wait_for(c, &neighbour_of(k, v->local, g)->staged[t.slot],
					       t.seq, FAULT_WAIT_SUMS, neighbour_rank(v, g)));
	return coop_all(ok);
}

/* Tags each staged sum with its slots, so that the forwarder need remember no token. */
DEV_INLINE void tags_write(const struct coop *c, struct slice s, uint32_t *imm_batch)
{
	const struct kernel_args *k = c->call;
	const uint32_t *own = c->shmem->rows.own_slots;

	coop_for_from_last (p, split(k->chunk_tokens, k->send_parts).whole * k->positions) {
		uint32_t at = s.offset * k->positions + p;
		struct split slot = split(at, k->route.by_topk);

		imm_batch[at] = k->forwards ? part_slots(k, own[slot.whole], slot.rest) : own[at];
	}
}

/* Notes the sums that the local peers have staged here for a turn. */
DEV_INLINE void tags_read(const struct coop *c, struct turn t)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	uint32_t each = k->chunk_tokens * k->positions, shift = highest_bit(2 * each - 1);

	coop_for (p, (v->locals - 1) << shift) {
		uint32_t g = p >> shift, i = p & bits_below(shift), slots = 0;
		char *ring = near_buffer(k, v->local, g + (g >= v->local));

		if (i < each)
			slots = ((uint32_t *)(ring + slot_at(k, t.slot)))[i] &
				bits_below(k->route.topk);
		if (slots)
			terms_part(c, k->forwards ? split(i, k->route.by_topk).whole : i, slots,
				   ring + row_at(k, t.slot, i));
	}
	coop_sync();
}

/* A later dispatch on the route sends the new weights. */
DEV_INLINE void picks_reweigh(const struct kernel_args *k, struct slice s)
{
	size_t first = (size_t)s.token * k->route.topk;

	coop_for_from_last (p, s.n * k->route.topk) {
		struct split at = split(p, k->route.by_topk);

		k->route.picks[first + p].weight = own_weight(k, s.token + at.whole, at.rest);
	}
}

/* The first thread, once all parts of a node's sum are done: sends it, and frees its turn's slot.
 */
DEV_INLINE void node_sum_end(const struct coop *c, const struct turn *t)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	uint32_t slot = slot_of(k, t->chunk);

	/* The source knows which chunks are empty, so those need no write. */
	if (t->from.rank != v->rank && c->shmem->mask)
		post(k, v->places[t->from.rank].link, slot, seq_of(c, t->chunk), row_at(k, slot, 0),
		     bit_count(c->shmem->mask) * k->row_bytes);
	else if (t->from.rank == v->rank && t->from.sent && v->nodes > 1)
		store_release_gpu(ready_flag(k, v->local, v->rank, slot), seq_of(c, t->chunk));
	if (t->seq - c->shmem->turn + k->slots.n <= (uint64_t)c->chunks * v->turns)
		near_set(k, &channel_of(k)->freed[t->slot], t->seq);
}

/* Counts a part of the shmem's turn as done. The last part passes the turn on. */
DEV_INLINE void turn_end(const struct coop *c)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	const struct turn *t = &c->shmem->in_hand;
	bool stages = t->forwarder != v->local;

	if (v->nodes == 1 && !stages && t->chunk + k->slots.n >= c->chunks)
		return; /* nobody will ask for the slot */
	if (!lane_finishes(stages ? &neighbour_of(k, v->local, t->forwarder)->parts[t->slot]
				  : &channel_of(k)->parts[t->slot],
			   stages ? k->send_parts.n : k->sum_parts.n))
		return;
	if (stages)
		store_release_sys(&neighbour_of(k, t->forwarder, v->local)->staged[t->slot],
				  t->seq);
	else
		node_sum_end(c, t);
}

/*
 * One part of a turn. At a local peer it is a stage, which pushes this rank's sums there. At this
 * rank it is a node sum, which adds those to its own rows and sends the result to the source.
 */
DEV_INLINE bool produce(struct coop *c, struct turn t, uint32_t part)
{
	const struct kernel_args *k = c->call;
	const struct dev_comm *v = &k->view;
	bool stages = t.forwarder != v->local, streams = !stages && v->nodes > 1 && t.from.sent;
	struct divisor parts = stages ? k->send_parts : k->sum_parts;
	struct slice s = slice_of(k, t.chunk, part, parts, t.from.sent);
	char *buffer = streams && t.from.rank != v->rank
			       ? far_buffer(k, v->local, v->places[t.from.rank].link, SEND_BUFFER)
			       : near_buffer(k, t.forwarder, v->local);

	if (streams && !await_room(c, t.chunk))
		return false;
	if (streams && coop_masked(v, t.from.rank))
		t.from.sent = s.n = 0;
	if (!tid())
		c->shmem->in_hand = t;
	if (!turn_begin(c, t, s))
		return false;
	if (stages)
		tags_write(c, s, (uint32_t *)(buffer + slot_at(k, t.slot)));
	else if (v->locals > 1)
		tags_read(c, t);
	if (k->weights && !stages && t.from.rank == v->rank)
		picks_reweigh(k, s);
	terms_deliver(c, s, stages ? TO_STAGE : (streams ? TO_BUFFER : TO_HOME),
		      buffer + row_at(k, stages ? t.slot : slot_of(k, t.chunk), 0));
	turn_end(c);
	return true;
}

#endif
