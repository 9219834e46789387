/* SPDX-License-Identifier: MIT */
/*
 * A combine in place. A rank whose rows lie in registered arrays stages no sums. It lends the rows:
 * it stages where they are, and the forwarder adds them up from there, to the same bits. The lender
 * then stays until its node has read them, since its caller may change them once it has ended.
 */
#ifndef FERRY_KERNEL_COMBINE_LEND_H
#define FERRY_KERNEL_COMBINE_LEND_H

#include "kernel/combine/terms.h"

DEV_INLINE struct loan *row_loans(char *row)
{
	return (struct loan *)row;
}

/* Where a row lies among the node's registered arrays. */
DEV_INLINE uint64_t loan_at(const struct dev_comm *comm, const char *row)
{
	return (uintptr_t)row - arrays_of(comm, 0);
}

/* One thread, in place of a slot's share of the rank sum that would go to `row`. */
DEV_INLINE void loan_write(const struct dev_comm *comm, char *row, uint32_t slot, struct term term)
{
	const struct loan loan = {loan_at(comm, term.row), term.weight, term.adds};

	if (term.kind != TERM_NONE)
		row_loans(row)[slot] = loan;
}

DEV_INLINE char *lent_row(const struct dev_comm *comm, uint64_t at)
{
	if (comm->arrays)
		return comm->arrays + at;
	return own_host_ctrl(comm)->arrays + at;
}

/* One thread, for a slot whose partial sum has turned out to be loans. */
DEV_INLINE void term_make_lent(const struct dev_comm *comm, struct slot slot, struct term *term)
{
	const struct loan loan = row_loans(term->row)[slot.k];

	term->kind = TERM_LENT;
	term->adds = loan.adds;
	term->row = lent_row(comm, loan.at);
	term->weight = loan.weight;
}

/* One thread, before it lists a lender's loans: those of another call would lead anywhere. */
DEV_INLINE bool lender_admit(const struct coop *coop, uint32_t local_rank)
{
	const uint32_t rank = rank_of_local(comm_of(coop->args), local_rank);

	if (has_bit(coop_atomic_or(&coop->shmem->in_place_peers, 0), local_rank))
		return true;
	if (!local_header_wait(coop, rank) || !header_check(coop, rank))
		return false;
	coop_atomic_or(&coop->shmem->in_place_peers, 1U << local_rank);
	return true;
}

/* After a barrier. */
DEV_INLINE bool has_borrowed(const struct coop *coop)
{
	return coop->stages && coop->shmem->in_place_peers;
}

/*
 * For the last coop. A lender that fails leaves at once, so what was read of its rows holds only if
 * it has not. If it has, its error is on the way.
 */
DEV_NOINLINE bool lenders_check(const struct transport *t)
{
	const struct dev_comm *comm = &t->comm;
	bool ok = true;

	coop_for (local_rank, comm->local_ranks) {
		const uint32_t rank = rank_of_local(comm, local_rank);
		const uint64_t *failed = &control_of(comm, local_rank)->failed;

		if (ok && local_rank != comm->local_rank && load_acquire_sys(failed))
			ok = wait_for(t, failed, UINT64_MAX, FAULT_WAIT_SUMS, rank);
	}
	return coop_all(ok);
}

/* A rank's progress once it has made all its node sums. The call's end has a higher one. */
DEV_INLINE uint64_t returned_seq(const struct coop *coop)
{
	return coop->shmem->seq + SEQ_PER_CALL - 1;
}

/* For the last coop of a send half that had all the steps. */
DEV_INLINE void loans_return(const struct coop *coop)
{
	const struct transport *t = transport_of(coop);

	coop_for (holder, t->comm.local_ranks)
		if (holder != t->comm.local_rank)
			store_after_reads_sys(
				&local_peer_of(t, holder, t->comm.local_rank)->progress,
				returned_seq(coop));
}

/* For the last coop, once it has reported its own progress. */
DEV_INLINE bool loans_await(const struct coop *coop)
{
	const struct transport *t = transport_of(coop);
	const struct dev_comm *comm = &t->comm;
	bool ok = true;

	if (!RARELY(coop->args->schedule.in_place) || !(coop->args->call.halves & HALF_SEND))
		return true;
	coop_for (i, comm->local_ranks)
		if (ok && i != comm->local_rank)
			ok = wait_for(t, &local_peer_of(t, comm->local_rank, i)->progress,
				      returned_seq(coop), FAULT_WAIT_CREDIT,
				      rank_of_local(comm, i));
	return coop_all(ok);
}

#endif
