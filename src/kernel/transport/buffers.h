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

DEV_INLINE struct slice slice_of(const struct kernel_args *k, uint32_t chunk, uint32_t part,
				 struct divisor parts, uint32_t tokens)
{
	uint32_t each = split(k->chunk_tokens, parts).whole;
	struct slice s;

	s.offset = part * each;
	s.token = chunk * k->chunk_tokens + s.offset;
	s.n = s.token < tokens ? MIN(each, tokens - s.token) : 0;
	return s;
}

DEV_INLINE uint32_t chunks_of(const struct kernel_args *k, uint32_t tokens)
{
	return (tokens + k->chunk_tokens - 1) >> highest_bit(k->chunk_tokens);
}

DEV_INLINE uint32_t slot_of(const struct kernel_args *k, uint32_t chunk)
{
	return split(chunk, k->slots).rest;
}

DEV_INLINE uint32_t round_of(const struct kernel_args *k, uint32_t chunk)
{
	return split(chunk, k->round_chunks).whole;
}

/* What a chunk's flag rises to. */
DEV_INLINE uint64_t seq_of(const struct coop *c, uint32_t chunk)
{
	return c->shmem->round + 1 + round_of(c->call, chunk);
}

/* The buffer that `writer` fills in the window of `local`. */
DEV_INLINE char *near_buffer(const struct kernel_args *k, uint32_t local, uint32_t writer)
{
	return near_window(&k->view, local) + k->view.buffers_at +
	       ((uint64_t)writer * CHANNELS + k->channel) * k->view.host_layout.buffer_bytes;
}

DEV_INLINE bool link_is_near(const struct dev_comm *v, uint32_t link)
{
	return IN_FULL(v->masks) && link >= v->wires;
}

/* The other end of a near link: how far that rank's window is from this one's, and its link. */
struct far_end {
	int64_t away;
	uint32_t link;
};

DEV_INLINE struct far_end far_end_of(const struct dev_comm *v, uint32_t link)
{
	uint32_t nth = link - v->wires, before = nth < v->p2p_rank;
	struct far_end end = {((int64_t)nth + !before - v->p2p_rank) * (int64_t)v->near_bytes,
			      v->wires + v->p2p_rank - before};

	return end;
}

/* A near link has only receive buffers: a rank writes straight into its peer's. */
DEV_NOINLINE char *near_link_buffer(const struct kernel_args *k, uint32_t link,
				    enum buffer_side side)
{
	struct far_end end = {0, link};

	if (side == SEND_BUFFER)
		end = far_end_of(&k->view, link);
	return near_buffer(k, 0, 1 + end.link - k->view.wires) + end.away;
}

DEV_INLINE char *far_buffer(const struct kernel_args *k, uint32_t local, uint32_t link,
			    enum buffer_side side)
{
	if (link_is_near(&k->view, link))
		return near_link_buffer(k, link, side);
	return k->view.link_buffers + local * k->view.link_buffers_step +
	       net_buffer_at(&k->view.host_layout, link, k->channel, side);
}

/* This rank's end of its stream with a node. Its own node's needs no second buffer. */
DEV_INLINE char *node_buffer(const struct kernel_args *k, uint32_t node, enum buffer_side side)
{
	const struct dev_comm *v = &k->view;

	return node == v->node ? near_buffer(k, v->local, v->local)
			       : far_buffer(k, v->local, v->node_at[node].link, side);
}

/* Where a rank's header and tokens arrive on this node. */
DEV_INLINE char *source_buffer(const struct kernel_args *k, uint32_t source)
{
	struct place p;

	if (k->view.nodes == 1)
		return near_buffer(k, source, source);
	p = k->view.places[source];
	return p.node == k->view.node ? near_buffer(k, p.forwarder, p.forwarder)
				      : far_buffer(k, p.forwarder, p.link, RECV_BUFFER);
}

DEV_INLINE uint32_t slot_at(const struct kernel_args *k, uint32_t slot)
{
	return k->header_bytes + slot * k->slot_bytes;
}

DEV_INLINE uint32_t row_at(const struct kernel_args *k, uint32_t slot, uint32_t row)
{
	return slot_at(k, slot) + CHUNK_HEAD_BYTES + row * k->row_bytes;
}

DEV_INLINE uint32_t neighbour_rank(const struct dev_comm *v, uint32_t local)
{
	return v->nodes == 1 ? local : v->neighbours[local];
}

/* What `local` keeps about `other`. */
DEV_INLINE struct neighbour *neighbour_of(const struct kernel_args *k, uint32_t local,
					  uint32_t other)
{
	return (struct neighbour *)(near_window(&k->view, local) + k->view.neighbours_at) +
	       (other * CHANNELS + k->channel);
}

DEV_INLINE uint64_t *ready_flag(const struct kernel_args *k, uint32_t local, uint32_t source,
				uint32_t flag)
{
	struct signals *ready = (struct signals *)(near_window(&k->view, local) + k->view.ready_at);

	return &ready[source * CHANNELS + k->channel].flag[flag];
}

DEV_INLINE uint64_t *link_flag(const struct kernel_args *k, uint32_t link, uint32_t flag)
{
	return host_signal(&k->view.host_layout, far_window(&k->view, k->view.local), link,
			   k->channel, flag);
}

DEV_INLINE uint64_t *mirror_of(const struct dev_comm *v, uint32_t link, uint32_t channel,
			       uint32_t flag)
{
	struct signals *mirrors = (struct signals *)(near_window(v, v->local) + v->mirrors_at);

	return &mirrors[link * CHANNELS + channel].flag[flag];
}

/* Any one thread, after a barrier. A near link's flags are its mirrors, which the peer raises. */
DEV_NOINLINE void near_link_raise(const struct kernel_args *k, uint32_t link, uint32_t flag,
				  uint64_t seq)
{
	struct far_end end = far_end_of(&k->view, link);

	store_release_sys(
		(uint64_t *)((char *)mirror_of(&k->view, end.link, k->channel, flag) + end.away),
		2 * seq);
}

DEV_NOINLINE bool mirror_watch(const struct kernel_args *k, uint64_t *mirror, const uint64_t *flag,
			       uint64_t want, enum fault_code code, uint32_t who)
{
	uint64_t seen;

	while ((seen = load_acquire_sys(mirror)) / 2 < want) {
		if (seen % 2 || !flag) {
			seen = wait_long(k, mirror, seen + 1, code, who);
		} else if (cas_relaxed_gpu(mirror, seen, seen + 1)) {
			uint64_t raised = wait_long(k, flag, seen / 2 + 1, code, who);

			if (raised)
				store_release_gpu(mirror, raised == SKIPPED ? seen : 2 * raised);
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
 * Any one thread: wait_for() on a link's flag. That is in host memory, where a GPU's reads of one
 * word take turns and hold up its other traffic. So one thread at a time watches it, for all who
 * wait: a mirror in the device window has twice the value last seen, and one more while it is
 * watched.
 */
DEV_INLINE bool wait_far(const struct kernel_args *k, uint32_t link, uint32_t flag, uint64_t want,
			 enum fault_code code, uint32_t who)
{
	uint64_t *mirror = mirror_of(&k->view, link, k->channel, flag);

	return load_acquire_sys(mirror) / 2 >= want ||
	       mirror_watch(k, mirror,
			    link_is_near(&k->view, link) ? NULL : link_flag(k, link, flag), want,
			    code, who);
}

/*
 * Once all ranks have begun this call, most credits for the one before have come. Mirroring them
 * now spares the next call a read of host memory. That call is on the other channel, so nobody
 * watches.
 */
DEV_INLINE void credits_mirror(const struct kernel_args *k)
{
	const struct dev_comm *v = &k->view;

	coop_for (link, v->wires)
		store_release_gpu(
			mirror_of(v, link, !k->channel, SIGNAL_CREDIT),
			2 * load_acquire_sys(host_signal(&v->host_layout, far_window(v, v->local),
							 link, !k->channel, SIGNAL_CREDIT)));
}

/* Raises a flag that only this node reads. A rank with no local peer is spared the wider fence. */
DEV_INLINE void near_set(const struct kernel_args *k, uint64_t *flag, uint64_t value)
{
	if (k->view.locals > 1)
		store_release_sys(flag, value);
	else
		store_release_gpu(flag, value);
}

/* After a barrier: tells the node that a source's slot is ready. Pairs with wait_for(). */
DEV_INLINE void announce(const struct kernel_args *k, uint32_t source, uint32_t flag, uint64_t seq)
{
	coop_for (local, k->view.locals)
		near_set(k, ready_flag(k, local, source, flag), seq);
}

/*
 * Any one thread, after a barrier: asks a proxy for a write. A ring cannot overflow: it has room
 * for every slot of every send buffer, and a slot is credited only after its descriptor was taken.
 */
DEV_INLINE void ring_post(const struct kernel_args *k, uint32_t link, uint32_t flag, uint64_t seq,
			  uint32_t offset, uint32_t bytes)
{
	const struct dev_comm *v = &k->view;
	/* A stream's chunks take the rails in turn. Streams and calls start on different ones. */
	uint32_t rails = v->host_layout.rails;
	uint32_t rail = rails > 1 ? (flag + link + v->node + (uint32_t)seq) % rails : 0;
	uint64_t at = increment_relaxed_gpu(&control_of(v, v->local)->posted[rail]);
	uint64_t range = (uint64_t)MAX(bytes, (uint32_t)MIN_WRITE_BYTES) << DESC_BITS | offset;
	struct desc d;

	/* Pairs with the acquire in ring_peek(): the rows are complete. */
	fence_sys();
	d.range = desc_lap(&v->host_layout, at) | range;
	d.seal = (at + 1) << 32 | imm_make(link, k->channel, flag, seq);
	desc_store(ring_desc(&v->host_layout, far_window(v, v->local), rail, at), d);
}

/* Sends part of a send buffer, by whatever its link needs. A masked rank gets nothing. */
DEV_INLINE void post(const struct kernel_args *k, uint32_t link, uint32_t flag, uint64_t seq,
		     uint32_t offset, uint32_t bytes)
{
	if (IN_FULL(k->view.masks) && is_masked(&k->view, k->view.peers[link]))
		return;
	if (link_is_near(&k->view, link))
		near_link_raise(k, link, flag, seq);
	else
		ring_post(k, link, flag, seq, offset, bytes);
}

/* Passes a remote rank's flag on to the node: only the owning GPU sees a NIC's writes in order. */
DEV_INLINE bool relay(const struct coop *c, uint32_t source, uint32_t flag, uint64_t seq)
{
	const struct kernel_args *k = c->call;
	uint32_t link = k->view.places[source].link;
	bool near = link_is_near(&k->view, link);

	if (!coop_wait(c,
		       near ? mirror_of(&k->view, link, k->channel, flag)
			    : link_flag(k, link, flag),
		       seq << near, flag == SIGNAL_HEADER ? FAULT_WAIT_HEADER : FAULT_WAIT_ROWS,
		       source))
		return false;
	announce(k, source, flag, seq);
	return true;
}

#endif
