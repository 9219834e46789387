/* SPDX-License-Identifier: MIT */
/* Streams: where a chunk lies, and how it is announced. */
#ifndef FERRY_KERNEL_TRANSPORT_BUFFERS_H
#define FERRY_KERNEL_TRANSPORT_BUFFERS_H

#include "kernel/transport/wait.h"

/* The tokens of one part of a chunk. */
struct slice {
	uint32_t token;	 /* the first */
	uint32_t offset; /* its position in the chunk */
	uint32_t n;
};

STEP struct slice slice_of(const struct call *k, uint32_t chunk, uint32_t part,
			   struct divisor parts, uint32_t tokens)
{
	uint32_t each = split(k->chunk_tokens, parts).whole;
	struct slice s;

	s.offset = part * each;
	s.token = chunk * k->chunk_tokens + s.offset;
	s.n = s.token < tokens ? MIN(each, tokens - s.token) : 0;
	return s;
}

STEP uint32_t chunks_of(const struct call *k, uint32_t tokens)
{
	return (tokens + k->chunk_tokens - 1) >> highest_bit(k->chunk_tokens);
}

STEP uint32_t slot_of(const struct call *k, uint32_t chunk)
{
	return split(chunk, k->slots).rest;
}

STEP uint32_t round_of(const struct call *k, uint32_t chunk)
{
	return split(chunk, k->round_chunks).whole;
}

/* What a chunk's flag rises to. */
STEP uint64_t stamp_of(const struct crew *c, uint32_t chunk)
{
	return c->desk->round + 1 + round_of(c->call, chunk);
}

/* The box that `writer` fills in the window of `local`. */
STEP char *near_box(const struct call *k, uint32_t local, uint32_t writer)
{
	return near_window(&k->view, local) + k->view.boxes_at +
	       ((uint64_t)writer * CHANNELS + k->channel) * k->view.far_layout.box_bytes;
}

STEP bool link_is_near(const struct view *v, uint32_t link)
{
	return IN_FULL(v->masks) && link >= v->wires;
}

/* The other end of a near link: how far that rank's window is from this one's, and its link. */
struct far_end {
	int64_t away;
	uint32_t link;
};

STEP struct far_end far_end_of(const struct view *v, uint32_t link)
{
	uint32_t nth = link - v->wires, before = nth < v->sharer;
	struct far_end end = {((int64_t)nth + !before - v->sharer) * (int64_t)v->near_bytes,
			      v->wires + v->sharer - before};

	return end;
}

/* A near link has only inboxes: a rank writes straight into its peer's. */
RARE char *near_link_box(const struct call *k, uint32_t link, enum box_side side)
{
	struct far_end end = {0, link};

	if (side == OUTBOX)
		end = far_end_of(&k->view, link);
	return near_box(k, 0, 1 + end.link - k->view.wires) + end.away;
}

STEP char *far_box(const struct call *k, uint32_t local, uint32_t link, enum box_side side)
{
	if (link_is_near(&k->view, link))
		return near_link_box(k, link, side);
	return k->view.link_boxes + local * k->view.link_boxes_step +
	       far_box_at(&k->view.far_layout, link, k->channel, side);
}

/* This rank's end of its stream with a node. Its own node's needs no second box. */
STEP char *node_box(const struct call *k, uint32_t node, enum box_side side)
{
	const struct view *v = &k->view;

	return node == v->node ? near_box(k, v->local, v->local)
			       : far_box(k, v->local, v->node_at[node].link, side);
}

/* Where a rank's header and tokens arrive on this node. */
STEP char *source_box(const struct call *k, uint32_t source)
{
	struct place p;

	if (k->view.nodes == 1)
		return near_box(k, source, source);
	p = k->view.places[source];
	return p.node == k->view.node ? near_box(k, p.landing, p.landing)
				      : far_box(k, p.landing, p.link, INBOX);
}

STEP uint32_t slot_at(const struct call *k, uint32_t slot)
{
	return k->header_bytes + slot * k->slot_bytes;
}

STEP uint32_t row_at(const struct call *k, uint32_t slot, uint32_t row)
{
	return slot_at(k, slot) + CHUNK_HEAD_BYTES + row * k->row_bytes;
}

STEP uint32_t neighbour_rank(const struct view *v, uint32_t local)
{
	return v->nodes == 1 ? local : v->neighbours[local];
}

/* What `local` keeps about `other`. */
STEP struct neighbour *neighbour_of(const struct call *k, uint32_t local, uint32_t other)
{
	return (struct neighbour *)(near_window(&k->view, local) + k->view.neighbours_at) +
	       (other * CHANNELS + k->channel);
}

STEP uint64_t *ready_flag(const struct call *k, uint32_t local, uint32_t source, uint32_t flag)
{
	struct flags *ready = (struct flags *)(near_window(&k->view, local) + k->view.ready_at);

	return &ready[source * CHANNELS + k->channel].flag[flag];
}

STEP uint64_t *link_flag(const struct call *k, uint32_t link, uint32_t flag)
{
	return far_flag(&k->view.far_layout, far_window(&k->view, k->view.local), link, k->channel,
			flag);
}

STEP uint64_t *mirror_of(const struct view *v, uint32_t link, uint32_t channel, uint32_t flag)
{
	struct flags *mirrors = (struct flags *)(near_window(v, v->local) + v->mirrors_at);

	return &mirrors[link * CHANNELS + channel].flag[flag];
}

/* Any one lane, after a barrier. A near link's flags are its mirrors, which the peer raises. */
RARE void near_link_raise(const struct call *k, uint32_t link, uint32_t flag, uint64_t stamp)
{
	struct far_end end = far_end_of(&k->view, link);

	flag_set((uint64_t *)((char *)mirror_of(&k->view, end.link, k->channel, flag) + end.away),
		 2 * stamp);
}

RARE bool mirror_watch(const struct call *k, uint64_t *mirror, const uint64_t *flag, uint64_t want,
		       enum fault_code code, uint32_t who)
{
	uint64_t seen;

	while ((seen = flag_get(mirror)) / 2 < want) {
		if (seen % 2 || !flag) {
			seen = wait_long(k, mirror, seen + 1, code, who);
		} else if (counter_claim(mirror, seen, seen + 1)) {
			uint64_t raised = wait_long(k, flag, seen / 2 + 1, code, who);

			if (raised)
				counter_set(mirror, raised == SKIPPED ? seen : 2 * raised);
			seen = 2 * raised;
		} else {
			continue;
		}
		if (!seen || seen / 2 >= want)
			return seen;
	}
	return true;
}

/*
 * Any one lane: wait_for() on a link's flag. That is in host memory, where a GPU's reads of one
 * word take turns and hold up its other traffic. So one lane at a time watches it, for all who
 * wait: a mirror in the near window has twice the value last seen, and one more while it is
 * watched.
 */
STEP bool wait_far(const struct call *k, uint32_t link, uint32_t flag, uint64_t want,
		   enum fault_code code, uint32_t who)
{
	uint64_t *mirror = mirror_of(&k->view, link, k->channel, flag);

	return flag_get(mirror) / 2 >= want ||
	       mirror_watch(k, mirror,
			    link_is_near(&k->view, link) ? NULL : link_flag(k, link, flag), want,
			    code, who);
}

/*
 * Once all ranks have begun this call, most credits for the one before have come. Mirroring them
 * now spares the next call a read of host memory. That call is on the other channel, so nobody
 * watches.
 */
STEP void credits_mirror(const struct call *k)
{
	const struct view *v = &k->view;

	each_lane (link, v->wires)
		counter_set(mirror_of(v, link, !k->channel, FLAG_CREDIT),
			    2 * flag_get(far_flag(&v->far_layout, far_window(v, v->local), link,
						  !k->channel, FLAG_CREDIT)));
}

/* Raises a flag that only this node reads. A rank with no neighbour is spared the wider fence. */
STEP void near_set(const struct call *k, uint64_t *flag, uint64_t value)
{
	if (k->view.locals > 1)
		flag_set(flag, value);
	else
		counter_set(flag, value);
}

/* After a barrier: tells the node that a source's slot is ready. Pairs with wait_for(). */
STEP void announce(const struct call *k, uint32_t source, uint32_t flag, uint64_t stamp)
{
	each_lane (local, k->view.locals)
		near_set(k, ready_flag(k, local, source, flag), stamp);
}

/*
 * Any one lane, after a barrier: asks a proxy for a write. A ring cannot overflow: it has room
 * for every slot of every outbox, and a slot is credited only after its descriptor was taken.
 */
STEP void ring_post(const struct call *k, uint32_t link, uint32_t flag, uint64_t stamp,
		    uint32_t offset, uint32_t bytes)
{
	const struct view *v = &k->view;
	/* A stream's chunks take the rails in turn. Streams and calls start on different ones. */
	uint32_t rails = v->far_layout.rails;
	uint32_t rail = rails > 1 ? (flag + link + v->node + (uint32_t)stamp) % rails : 0;
	uint64_t at = counter_next(&control_of(v, v->local)->posted[rail]);
	uint64_t range = (uint64_t)MAX(bytes, (uint32_t)MIN_WRITE_BYTES) << DESC_BITS | offset;
	struct desc d;

	/* Pairs with the acquire in ring_peek(): the rows are complete. */
	desc_fence();
	d.range = desc_lap(&v->far_layout, at) | range;
	d.seal = (at + 1) << 32 | tag_make(link, k->channel, flag, stamp);
	desc_set(far_desc(&v->far_layout, far_window(v, v->local), rail, at), d);
}

/* Sends part of an outbox, by whatever its link needs. A masked rank gets nothing. */
STEP void post(const struct call *k, uint32_t link, uint32_t flag, uint64_t stamp, uint32_t offset,
	       uint32_t bytes)
{
	if (IN_FULL(k->view.masks) && is_masked(&k->view, k->view.peers[link]))
		return;
	if (link_is_near(&k->view, link))
		near_link_raise(k, link, flag, stamp);
	else
		ring_post(k, link, flag, stamp, offset, bytes);
}

/* Passes a remote rank's flag on to the node: only the owning GPU sees a NIC's writes in order. */
STEP bool relay(const struct crew *c, uint32_t source, uint32_t flag, uint64_t stamp)
{
	const struct call *k = c->call;
	uint32_t link = k->view.places[source].link;
	bool near = link_is_near(&k->view, link);

	if (!crew_wait(c,
		       near ? mirror_of(&k->view, link, k->channel, flag)
			    : link_flag(k, link, flag),
		       stamp << near, flag == FLAG_HEADER ? FAULT_WAIT_HEADER : FAULT_WAIT_ROWS,
		       source))
		return false;
	announce(k, source, flag, stamp);
	return true;
}

#endif
