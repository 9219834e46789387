/* SPDX-License-Identifier: MIT */
/*
 * A coop is COOP_THREADS threads that work on one item at a time. This file gives it tickets and a
 * way to fail. The device's threads header and row operations come first.
 *
 * Unless it says otherwise, a step is called by all threads and returns the same value to each:
 * false once the group has failed.
 */
#ifndef FERRY_KERNEL_COOP_H
#define FERRY_KERNEL_COOP_H

#include "kernel/batch.h"

#define coop_for(i, n)                                                                             \
	ROLLED                                                                                     \
	for (uint32_t i = tid(); (i) < (n); (i) += COOP_THREADS)

/* From the other end, so that a GPU runs it beside a short coop_for(), not after it. */
#define coop_for_from_last(i, n)                                                                   \
	ROLLED                                                                                     \
	for (uint32_t i = COOP_THREADS - 1 - tid(); (i) < (n); (i) += COOP_THREADS)

/* A source's tokens, and its entries in the route. */
struct source {
	uint32_t rank, sent, first, entries;
};

/* Of a combine: combine.h says what it is. */
struct turn {
	uint64_t seq;
	uint32_t chunk, slot; /* `slot` is in the staging rings */
	uint32_t forwarder;
	struct source from; /* `sent` is 0 if it has no such chunk, or if there is none */
};

/* The memory that a coop's threads share. Nothing in the union outlives an item. */
struct shmem {
	uint64_t round, turn; /* the channel's, as the call began */
	uint64_t ticket[2], planned, value, left;
	uint32_t mask, most_tokens, overflow;
	struct turn in_hand; /* a sum needs nearly all registers, and would spill this */
	union {
		struct {
			uint32_t tokens[MARKS]; /* of each rank, then of each expert */
			uint16_t expert[BATCH_OPERANDS];
		} count;
		uint64_t partial[BLOCK_THREADS];
		bool absent[FERRY_MAX_RANKS]; /* the masks, at one moment */
		struct {
			struct batch batch;
			struct cell cell[BATCH_OPERANDS];
			uint16_t expert[BATCH_OPERANDS];
			uint32_t entry[GROUP_TOKENS], row[GROUP_TOKENS];
			uint32_t own_slots[GROUP_TOKENS], dropped_slots[GROUP_TOKENS],
				last_slots[GROUP_TOKENS];
		} rows;
	};
};

/* Each thread has its own copy, and all copies are equal. */
struct coop {
	const struct kernel_args *call;
	struct shmem *shmem;
	uint32_t room;	 /* 1 + this call's rounds that everyone is known to have consumed */
	uint32_t chunks; /* the most of any rank */
	bool counted, planned, odd;
};

DEV_INLINE char *near_window(const struct dev_comm *v, uint32_t local)
{
	return v->near + local * v->near_bytes;
}

DEV_INLINE char *far_window(const struct dev_comm *v, uint32_t local)
{
	return v->far + local * v->host_layout.bytes;
}

DEV_INLINE struct host_ctrl *own_ctrl(const struct dev_comm *v)
{
	return (struct host_ctrl *)far_window(v, v->local);
}

DEV_INLINE struct control *control_of(const struct dev_comm *v, uint32_t local)
{
	return (struct control *)near_window(v, local);
}

DEV_INLINE struct channel *channel_of(const struct kernel_args *k)
{
	return &control_of(&k->view, k->view.local)->channel[k->channel];
}

/* Any one thread. A mask may be set at any moment of a call, and then stays. */
DEV_INLINE bool is_masked(const struct dev_comm *v, uint32_t rank)
{
	return IN_FULL(v->masks) && load_acquire_sys(&v->masks[rank]);
}

DEV_INLINE bool coop_masked(const struct dev_comm *v, uint32_t rank)
{
	return IN_FULL(v->masks) && coop_count(!tid() && is_masked(v, rank));
}

/* Any one thread. Only a reset takes an exclusion back. */
DEV_INLINE void exclusion_heed(const struct dev_comm *v)
{
	if (load_acquire_sys(&own_ctrl(v)->excluded))
		store_release_gpu(&control_of(v, v->local)->excluded, 1);
}

/* Any one thread: fails the group, unless it has failed already. Returns false. */
DEV_NOINLINE bool fail(const struct dev_comm *v, enum fault_code code, uint32_t who, uint32_t field,
		       int64_t got, int64_t want)
{
	struct fault f = {got,
			  who,
			  (uint32_t)want,
			  (uint16_t)v->rank,
			  (uint8_t)code,
			  (uint8_t)field,
			  CAUSE_UNKNOWN,
			  0};

	if (add_acq_rel_gpu(&control_of(v, v->local)->failed, 1))
		return false;
	/* This thread's coop has yet to leave, so the last one is sure to see it. */
	thread_for (channel, 0, CHANNELS)
		add_acq_rel_gpu(&control_of(v, v->local)->channel[channel].left, LEFT_FAILED);
	own_ctrl(v)->fault = f;
	/* Pairs with the acquire in fault_find(). */
	store_release_sys(&own_ctrl(v)->faulted, 1);
	return false;
}

/* A barrier that tells whether every thread is still well. */
DEV_INLINE bool coop_all(bool ok)
{
	return coop_count(!ok) == 0;
}

/* The last thread draws it while the first may still be raising a flag. A barrier must follow. */
DEV_INLINE void ticket_draw(struct coop *c)
{
	c->odd = !c->odd;
	if (tid() == COOP_THREADS - 1)
		c->shmem->ticket[c->odd] = increment_relaxed_gpu(&channel_of(c->call)->ticket);
}

/* Ends an item, and draws the next. */
DEV_INLINE void coop_next(struct coop *c)
{
	ticket_draw(c);
	coop_sync();
}

DEV_INLINE uint64_t coop_ticket(const struct coop *c)
{
	return c->shmem->ticket[c->odd];
}

/* Counts a finished part. True for the first thread of the coop that finishes the last. */
DEV_INLINE bool lane_finishes(uint64_t *finished, uint32_t parts)
{
	coop_sync();
	if (tid() || parts == 1)
		return !tid();
	if (add_acq_rel_gpu(finished, 1) + 1 != parts)
		return false;
	*finished = 0;
	return true;
}

/* The same for all threads. Either then sees the work of all parts. */
DEV_INLINE bool coop_finishes(uint64_t *finished, uint32_t parts)
{
	bool last = lane_finishes(finished, parts);

	return parts == 1 || coop_count(last);
}

DEV_NOINLINE uint32_t quotient_long(uint64_t p, uint32_t n)
{
	return (uint32_t)(p / n);
}

/* As split(), for any p whose quotient has 32 bits. */
DEV_INLINE struct split split_long(uint64_t p, struct divisor by)
{
	struct split s = split((uint32_t)p, by);

	if (p >= by.inverse) {
		s.whole = quotient_long(p, by.n);
		s.rest = (uint32_t)p - s.whole * by.n;
	}
	return s;
}

/* Counts on from `own`, around n. If all start from themselves, no two turn to the same at once. */
DEV_INLINE uint32_t after(uint32_t own, uint32_t steps, uint32_t n)
{
	return own + steps - (own + steps < n ? 0 : n);
}

/* Walks a list of runs: true if item *i is among the next n, and otherwise skips them. */
DEV_INLINE bool among(uint64_t *i, uint64_t n)
{
	if (*i < n)
		return true;
	*i -= n;
	return false;
}

#endif
