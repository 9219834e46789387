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

#include "kernel/shmem.h"
#include "kernel/transport/fail.h"

/*
 * A coop's number in its launch. One coop has the duties of the first, and one those of the last.
 */
struct coop_place {
	uint32_t index;
	bool first, last;
};

/* What a coop knows. */
enum coop_state {
	ODD_TICKET = 1, /* which of the two in shared memory is its own */
	HAS_COUNTS = 2,
	HAS_PLAN = 4,
	HAS_OFFERS = 8,
	HAS_INTENT = 16,   /* its rank has told the node */
	TRIES = 32,	   /* a stamped call, and has not yet found a rank that does not */
	HAS_AGREED = 64,   /* all ranks try the same */
	HAS_HEADERS = 128, /* of all ranks */
	HAS_FIRSTS = 256,  /* and their first chunks */
	REDOES = 512,	   /* its launch has halted, and it now does all the work alone */
	CREDITED = 1024,   /* times 1 + this call's rounds that everyone has consumed */
};

/* Each thread has its own copy, and all copies are equal. */
struct coop {
	const struct kernel_args *args;
	struct shmem *shmem;
	bool stages;	    /* it has a combine with local peers, or may */
	bool stamps;	    /* its rank is to try a stamped call */
	uint32_t state;	    /* enum coop_state, in one register */
	uint32_t inherited; /* 1 + the seat whose node sum it is making for another rank, or 0 */
};

DEV_INLINE const struct transport *transport_of(const struct coop *coop)
{
	return &coop->args->transport;
}

/* What the coop runs of its call. A new view has nothing of what was sent in the last. */
DEV_INLINE uint32_t halves_of(const struct coop *coop)
{
	return coop->args->call.halves | (IN_MASKED(coop->state & REDOES) ? HALF_SEND : 0);
}

/* Whether the launch's coops each count and plan a new route in their own shared memory. */
DEV_INLINE bool makes_own_route(const struct kernel_args *args)
{
	return !has_long_chain(args) && args->call.new_route;
}

DEV_INLINE bool has_plan_copy(const struct kernel_args *args)
{
	return args->schedule.plan_words == args->route.plan_words;
}

/* Once the coop has it. */
DEV_INLINE uint32_t *plan_of(const struct coop *coop)
{
	return has_plan_copy(coop->args) ? coop->shmem->own.plan : coop->args->route.plan;
}

/* All that a source has, once the coop has the plan. */
DEV_INLINE uint32_t source_tokens(const struct coop *coop, uint32_t source)
{
	if (IN_LONG(!coop->args->schedule.plan_words))
		return coop->args->route.plan[source];
	return coop->shmem->own.plan[source];
}

/*
 * Each look at the route's would be a trip to memory on the way to the rows. A barrier must follow.
 */
DEV_INLINE void plan_copy(const struct coop *coop)
{
	coop_for (i, coop->args->schedule.plan_words)
		coop->shmem->own.plan[i] = coop->args->route.plan[i];
}

/* One thread: takes up a kept route, and fails the group if that is not what was described. */
DEV_INLINE void route_take_up(const struct kernel_args *args, struct shmem *shmem)
{
	const bool is_kept = args->call.moves && !args->call.new_route;
	const uint32_t most_tokens = is_kept ? args->route.head->most_tokens : args->route.tokens;
	const uint32_t id = is_kept ? args->route.head->id : 0;
	const enum fault_code fault = route_fault(args);

	shmem->most_tokens = most_tokens;
	shmem->route_id = id;
	shmem->overflow = shmem->in_place_peers = 0;
	shmem->unsound = fault != FAULT_NONE;
	if (RARELY(fault != FAULT_NONE))
		fail(comm_of(args), fault, comm_of(args)->rank);
}

/* A barrier must follow. */
DEV_INLINE void ticket_draw(struct coop *coop, bool by_this_thread)
{
	struct channel *channel = own_channel(transport_of(coop));

	coop->state ^= ODD_TICKET;
	if (by_this_thread)
		coop->shmem->ticket[coop->state & ODD_TICKET] =
			add_after_reads_gpu(&channel->ticket, 1);
}

/*
 * Before a work item. With a coop for each, this one can learn that it has no more while it works.
 * True for the thread that has drawn, which must then call last_item_note().
 */
DEV_INLINE bool ticket_draw_early(struct coop *coop)
{
	/* The spare warp may have a header to write, or one of eight batches. */
	const bool draws = tid() == (COOP_THREADS - 1) / 2;

	if (!coop->args->schedule.one_item_each)
		return false;
	ticket_draw(coop, draws);
	return draws;
}

DEV_INLINE void last_item_note(const struct coop *coop, bool is_last)
{
	coop->shmem->is_last_item[coop->state & ODD_TICKET] = is_last;
}

/*
 * Ends a work item, and says if there may be another. The first thread may still be raising a
 * signal, so another draws the next.
 */
DEV_INLINE bool coop_next(struct coop *coop)
{
	const bool has_drawn = coop->args->schedule.one_item_each;

	if (!has_drawn)
		ticket_draw(coop, is_spare_thread());
	coop_sync();
	return !has_drawn || !coop->shmem->is_last_item[coop->state & ODD_TICKET];
}

DEV_INLINE uint64_t ticket_drawn(const struct coop *coop)
{
	return narrowed(coop->shmem->ticket[coop->state & ODD_TICKET]);
}

/* Its number in the work list, which follows a stamped call's sends. */
DEV_INLINE uint64_t coop_ticket(const struct coop *coop)
{
	return narrowed(ticket_drawn(coop) -
			(coop->stamps ? coop->args->schedule.stamped_sends : 0));
}

/* Gives each thread the sum of what those before it have. A barrier must come before the next. */
DEV_INLINE uint64_t coop_sum_before(struct shmem *shmem, uint64_t own)
{
	uint64_t sum = warp_sum_through(own);

	if (lane() == LANES - 1)
		shmem->warp_sums[warp()] = sum;
	coop_sync();
	thread_for (earlier, 0, warp())
		sum += shmem->warp_sums[earlier];
	return sum - own;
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
