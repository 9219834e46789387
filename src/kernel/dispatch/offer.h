/* SPDX-License-Identifier: MIT */
/*
 * A dispatch in place, on one node. A rank whose outputs are registered arrays offers them in its
 * header. Those that have made an offer themselves then write their rows straight there, and only
 * the rows' slots go by the buffer. An offer is made by a running kernel, so the arrays are free.
 */
#ifndef FERRY_KERNEL_DISPATCH_OFFER_H
#define FERRY_KERNEL_DISPATCH_OFFER_H

#include "kernel/header.h"

DEV_INLINE bool is_in_place(const struct kernel_args *args)
{
	return IN_LONG(args->schedule.in_place);
}

DEV_INLINE struct offer *offer_of(const struct kernel_args *args, uint32_t rank)
{
	return (struct offer *)(buffer_local(&args->transport, rank, rank) + args->chunk.offer_at);
}

DEV_INLINE uint32_t *offer_first_rows(const struct kernel_args *args, struct offer *offer,
				      uint32_t source)
{
	return (uint32_t *)(offer + 1) + (size_t)source * args->route.header_columns.n;
}

DEV_INLINE bool offer_needs_grant(const struct offer *offer)
{
	return offer->per_expert || !offer->stride;
}

/* One thread. */
DEV_INLINE void offer_make(const struct kernel_args *args, struct offer *offer)
{
	const struct dev_comm *comm = comm_of(args);

	offer->out = array_moved(args->out, -arrays_of(comm, comm->local_rank));
	offer->rows = args->route.rows;
	offer->stride = args->route.stride;
	offer->per_expert = args->route.per_expert;
}

/* For the coop that has found the plan sound: tells each source where its rows start. */
DEV_NOINLINE void offer_grant(const struct kernel_args *args, const uint32_t *plan, uint64_t seq)
{
	const struct route *route = &args->route;
	struct offer *offer = offer_of(args, comm_of(args)->rank);
	const uint32_t *starts = plan_starts(route, plan);

	if (!offer_needs_grant(offer))
		return;
	coop_for (p, comm_of(args)->ranks * route->columns.n) {
		const struct division at = divide(p, route->columns);
		const uint32_t source = at.quotient, column = at.remainder;
		uint32_t *first_row = &offer_first_rows(args, offer, source)[column];

		if (route->per_expert && column)
			*first_row = starts[column - 1] + plan_offsets(route, plan, source)[column];
		else if (!route->per_expert && !column)
			*first_row = starts[source];
	}
	coop_sync();
	signal_local(&args->transport, SIGNAL_GRANT, seq);
}

/* One thread. A rank that is in another call must not be written to, whatever it has offered. */
DEV_INLINE bool offer_await(const struct coop *coop, uint32_t rank)
{
	const struct transport *t = transport_of(coop);

	if (!local_header_wait(coop, rank) || !header_check(coop, rank))
		return false;
	if (!header_from(t, rank)->in_place)
		return true;
	coop_atomic_or(&coop->shmem->in_place_peers, 1U << rank);
	return !offer_needs_grant(offer_of(coop->args, rank)) ||
	       wait_for(t, own_signal_copy(t, rank, SIGNAL_GRANT), ferry_copy_of(header_seq(coop)),
			FAULT_WAIT_HEADER, rank);
}

/* Before a coop's first pack: learns who has made an offer, and waits for their grants. */
DEV_INLINE bool await_offers(struct coop *coop)
{
	bool ok = true;

	if (!is_in_place(coop->args) || coop->state & HAS_OFFERS)
		return true;
	coop_for (rank, comm_of(coop->args)->ranks)
		ok = ok && offer_await(coop, rank);
	coop->state |= HAS_OFFERS;
	return coop_all(ok);
}

/* Whether this rank and that both have. In a stamped call, a few tokens leave no slots for it. */
DEV_INLINE bool has_offered(const struct coop *coop, uint32_t rank)
{
	const struct shmem *shmem = coop->shmem;

	if (!coop->stamps)
		return has_bit(shmem->in_place_peers, rank);
	return coop->args->schedule.stamped_offer &&
	       shmem->intents[rank] > coop->args->chunk.box_tokens &&
	       shmem->offers[rank].offer.stride;
}

DEV_INLINE struct offer *offer_from(const struct coop *coop, uint32_t rank)
{
	return coop->stamps ? &coop->shmem->offers[rank].offer : offer_of(coop->args, rank);
}

/*
 * One thread: where a slot's row goes in its rank's arrays. One that has no room there gets NULL.
 */
DEV_INLINE struct row_ref offered_row(const struct kernel_args *args, struct offer *offer,
				      struct send_entry entry)
{
	const struct dev_comm *comm = comm_of(args);
	const uint32_t *first_rows = offer_first_rows(args, offer, comm->rank);
	const struct row_ref none = {NULL, NULL, 0};
	uint32_t section = comm->rank, row = dst_in_rank(entry.dst_index);

	if (offer->per_expert) {
		section =
			dst_expert(entry.dst_index) - route_first_expert(&args->route, entry.rank);
		row = first_rows[1 + section] + dst_in_expert(entry.dst_index);
	} else if (!offer->stride) {
		row += first_rows[0];
	} else if (row < offer->stride) {
		row += section * offer->stride;
	} else {
		return none;
	}
	if (row >= offer->rows)
		return none;

	const struct array out = array_moved(offer->out, arrays_of(comm, entry.rank));

	return array_row_in(&out, row, section);
}

#endif
