/* SPDX-License-Identifier: MIT */
/* What a rank sends in a tagged combine: its new weights, and its sums or else loans of its rows.
 */
#ifndef FERRY_KERNEL_COMBINE_TAGGED_SEND_H
#define FERRY_KERNEL_COMBINE_TAGGED_SEND_H

#include "kernel/combine/lend.h"
#include "kernel/combine/sum.h"
#include "kernel/slices.h"
#include "kernel/stamped.h"

enum {
	LOAN_PER_EXPERT = 1, /* in the lowest bit of an aligned row's place */
};

/* Shares out 0 to n - 1 among the threads of so many coops, of which this is a `part`. */
#define thread_of_coops_for(i, n, part, parts)                                                     \
	ROLLED                                                                                     \
	for (uint32_t i = (part)*COOP_THREADS + tid(); (i) < (n); (i) += (parts)*COOP_THREADS)

/* ---- New weights ---- */

DEV_INLINE void weights_post(const struct coop *coop, uint32_t part)
{
	const struct kernel_args *args = coop->args;

	thread_of_coops_for (p, args->route.tokens * args->route.topk, part,
			     args->schedule.boxed_sends) {
		const struct division at = divide(p, args->route.by_topk);
		const float weight = own_weight(args, at.quotient, at.remainder);

		thread_for (holder, 0, comm_of(args)->ranks)
			word_post(coop, holder, p, bits_of(weight));
	}
}

/* One thread: waits for the weight of a source's p-th slot, which the route keeps. */
DEV_INLINE bool weight_fetch(const struct coop *coop, uint32_t source, uint32_t p,
			     struct recv_entry *kept, float *weight)
{
	uint32_t word;
	const bool ok = cell_fetch(coop, source, BOX_WORDS_AT + p, FAULT_WAIT_HEADER, &word);

	kept->weight = *weight = float_of(word);
	return ok;
}

/* ---- Staging ---- */

/* Stages this rank's sums for a run of a source's tokens. */
DEV_INLINE bool run_stage(const struct coop *coop, uint32_t source, struct slice s)
{
	const struct kernel_args *args = coop->args;
	char *rows = tagged_row(args, source, comm_of(args)->rank, s.token);
	bool ok = true;

	batch_for (b, &args->route, 0, s.n) {
		struct term terms[LANE_TURNS] = {no_term()};

		terms_load(coop, source, s, b, terms);
		if (args->chunk.header_weights)
			slot_for (p, b)
				ok = ok &&
				     weight_fetch(coop, source, (s.token + b.first) * b.width.n + p,
						  terms[lane_turn(p)].kept,
						  &terms[lane_turn(p)].weight);
		terms_add_own(args, b, terms);
		terms_list(coop, s, b, terms, TO_STAGING, rows);
	}
	if (!coop_all(ok))
		return false;
	sums_run(coop, s, TO_STAGING, rows, whole_rows());
	return true;
}

/* For the first warp, which may then name the coop's next part. */
DEV_INLINE void sums_tag(const struct coop *coop)
{
	const struct shmem *shmem = coop->shmem;

	ROLLED
	for (uint32_t i = lane(); i < shmem->part.n; i += LANES)
		tag_post(coop, shmem->step.source, shmem->part.token + i, 0);
	warp_sync();
}

/* Stages and tags a part of the tokens of one of the other ranks. It has a barrier in any case. */
DEV_INLINE void sums_stage(struct coop *coop, uint32_t nth)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	struct shmem *shmem = coop->shmem;

	if (is_first_thread()) {
		const struct division at = divide(nth, args->schedule.send_parts);

		shmem->step.source = rotate(comm->rank, at.quotient + 1, comm->ranks);
		shmem->part = part_of(boxed_tokens(coop, shmem->step.source), at.remainder,
				      args->schedule.send_parts);
	}
	if (args->chunk.header_weights)
		ranks_agree(coop);
	else
		coop_sync();
	run_for (s, &args->route, shmem->part) {
		if (s.token > shmem->part.token)
			coop_sync();
		if (is_trying(coop) && !run_stage(coop, shmem->step.source, s))
			coop->state &= ~(TRIES | HAS_AGREED);
	}
	if (ranks_agree(coop) && warp() == 0)
		sums_tag(coop);
}

/* ---- Lending ---- */

/* A slot of another rank's token. */
struct peer_slot {
	uint32_t source, p;
	struct recv_entry *kept; /* NULL if there is no such slot */
};

DEV_INLINE uint32_t peer_slot_bits(const struct coop *coop)
{
	return bits_to_count(coop->shmem->most_tokens * coop->args->route.topk);
}

/* Shares out the other ranks' slots, as thread_of_coops_for() does. */
#define peer_slot_for(nth, coop, part, parts)                                                      \
	thread_of_coops_for (nth, (comm_of((coop)->args)->ranks - 1) << peer_slot_bits(coop),      \
			     part, parts)

DEV_INLINE struct peer_slot peer_slot_at(const struct coop *coop, uint32_t nth)
{
	const struct route *route = &coop->args->route;
	const struct dev_comm *comm = comm_of(coop->args);
	struct peer_slot slot = {rotate(comm->rank, (nth >> peer_slot_bits(coop)) + 1, comm->ranks),
				 nth & bits_below(peer_slot_bits(coop)), NULL};

	if (slot.p < boxed_tokens(coop, slot.source) * route->topk)
		slot.kept = &route->recv_entries[(size_t)(slot.source * route->dense_tokens) *
							 route->topk +
						 slot.p];
	return slot;
}

DEV_INLINE uint64_t *loan_cells(const struct transport *t, uint32_t holder, uint32_t sender,
				uint32_t p)
{
	return box_of(t, holder, sender) + (BOX_LOANS_AT + 2 * p);
}

DEV_INLINE void loans_post(const struct coop *coop, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);

	peer_slot_for (nth, coop, part, args->schedule.boxed_sends) {
		const struct peer_slot slot = peer_slot_at(coop, nth);
		const uint32_t row = slot.kept ? (uint32_t)slot.kept->row : UINT32_MAX;
		const uint64_t at = loan_at(comm, args->in.rows + row * args->in.row_step) +
				    (args->route.per_expert ? LOAN_PER_EXPERT : 0);

		if (row < args->route.rows)
			pair_store(loan_cells(&args->transport, slot.source, comm->rank, slot.p),
				   stamp_of(coop->shmem->seq), (uint32_t)at, (uint32_t)(at >> 32));
	}
}

/* A lender needs the others' new weights only for later calls. A thread may fail alone. */
DEV_INLINE void lent_weights_keep(const struct coop *coop, uint32_t part)
{
	peer_slot_for (nth, coop, part, coop->args->schedule.coops) {
		const struct peer_slot slot = peer_slot_at(coop, nth);
		float weight;

		if (slot.kept && !weight_fetch(coop, slot.source, slot.p, slot.kept, &weight))
			return;
	}
}

#endif
