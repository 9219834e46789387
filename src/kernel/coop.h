/* SPDX-License-Identifier: MIT */
/*
 * A coop is COOP_THREADS threads that run one work item at a time. It draws each from its call's
 * list by a ticket.
 *
 * Unless it says otherwise, a function in kernel/ is called by all threads of a coop. One that
 * returns bool gives each the same value: false once the group has failed.
 */
#ifndef FERRY_KERNEL_COOP_H
#define FERRY_KERNEL_COOP_H

#include "kernel/batch.h"
#include "kernel/transport/windows.h"

/* A rank that has sent tokens, and their places in the route's receive part. */
struct source {
	uint32_t rank, tokens, first_place, places;
};

/* One chunk of one source, on its way back: see combine/work.h. */
struct reduce_step {
	uint64_t seq; /* counts the channel's steps, from 1 */
	uint32_t chunk, ring_slot;
	uint32_t forwarder;   /* the local rank that makes its node sum */
	struct source source; /* `tokens` is 0 if it has no such chunk, or if there is none */
};

/* The memory that a coop's threads share. Nothing in the union outlives a work item. */
struct shmem {
	uint64_t seq, reduce_steps; /* the channel's, as the call began */
	uint64_t ticket[2];	    /* in turn, since the next is drawn while this one is read */
	uint64_t planned, rows_needed, exited;
	uint32_t token_bits, most_tokens, overflow;
	struct reduce_step step; /* a sum needs nearly all registers, and would spill this */
	union {
		struct {
			/* token bits: of each rank, then of each expert */
			uint32_t bins[COUNT_BINS];
			uint16_t expert[BATCH_OPERANDS];
		} count;
		uint64_t thread_rows[MAX_COOP_THREADS];
		bool absent[FERRY_MAX_RANKS]; /* the masks, at one moment */
		/* These have an element for each slot, or for each token, of a chunk or a part. */
		struct {
			struct batch batch;
			struct recv_entry entry[BATCH_OPERANDS];
			uint16_t expert[BATCH_OPERANDS];
			uint32_t place[GROUP_TOKENS], row[GROUP_TOKENS];
			uint32_t own_slots[GROUP_TOKENS], dropped_slots[GROUP_TOKENS];
			uint32_t partial_slots[GROUP_TOKENS];
		} rows;
	};
};

/* Each thread has its own copy, and all copies are equal. */
struct coop {
	const struct kernel_args *args;
	struct shmem *shmem;
	uint32_t credited; /* 1 + this call's rounds that everyone is known to have consumed */
	uint32_t chunks;   /* the most of any rank */
	bool counted, planned, odd_ticket;
};

DEV_INLINE const struct transport *transport_of(const struct coop *coop)
{
	return &coop->args->transport;
}

/* The last thread draws it while the first may still be raising a signal. A barrier must follow. */
DEV_INLINE void ticket_draw(struct coop *coop)
{
	struct channel *channel = own_channel(transport_of(coop));

	coop->odd_ticket = !coop->odd_ticket;
	if (is_last_thread())
		coop->shmem->ticket[coop->odd_ticket] = increment_after_reads_gpu(&channel->ticket);
}

/* Ends a work item, and draws the next. */
DEV_INLINE void coop_next(struct coop *coop)
{
	ticket_draw(coop);
	coop_sync();
}

DEV_INLINE uint64_t coop_ticket(const struct coop *coop)
{
	return coop->shmem->ticket[coop->odd_ticket];
}

/* Counts one of `parts` as done. True only for the first thread of the coop that does the last. */
DEV_INLINE bool thread_finishes(uint64_t *parts_done, uint32_t parts)
{
	coop_sync();
	if (!is_first_thread())
		return false;
	if (parts == 1)
		return true;
	if (add_acq_rel_gpu(parts_done, 1) + 1 != parts)
		return false;
	*parts_done = 0;
	return true;
}

/* The same for all its threads. Either then sees the work of all parts. */
DEV_INLINE bool coop_finishes(uint64_t *parts_done, uint32_t parts)
{
	bool last = thread_finishes(parts_done, parts);

	return parts == 1 || coop_any(last);
}

#endif
