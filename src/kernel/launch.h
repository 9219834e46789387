/* SPDX-License-Identifier: MIT */
/* What each coop of a launch does before its first work item, and after its last. */
#ifndef FERRY_KERNEL_LAUNCH_H
#define FERRY_KERNEL_LAUNCH_H

#include "kernel/combine/lend.h"
#include "kernel/counters.h"
#include "kernel/header.h"
#include "kernel/mend.h"

/*
 * Waits for the launch before this one. A replay makes no host call, and reads host memory only in
 * a long wait, so one coop meanwhile makes sure that the host has not failed the group, nor
 * found its view stale.
 */
DEV_INLINE void launch_begin(const struct kernel_args *args, struct coop_place place)
{
	const struct dev_comm *comm = comm_of(args);
	const bool aborted =
		place.last && is_first_thread() && load_acquire_sys(&own_host_ctrl(comm)->abort);
	uint64_t halt_at = UINT64_MAX;

	if (IN_MASKED(comm->view) && place.last && is_last_thread())
		halt_at = load_acquire_sys(&own_host_ctrl(comm)->halt_at);
	stream_await();
	tables_copy(comm);
	/* The launch before may have mended it since. */
	if (IN_MASKED(RARELY(halt_at != UINT64_MAX)) && view_is_stale(comm))
		halt(comm);
	if (place.first)
		counters_begin(args);
	if (RARELY(aborted))
		fail(comm, FAULT_ABORTED, comm->rank);
	/* That read takes a microsecond, in which other coops draw the first tickets. */
	if (place.last)
		coop_sync();
}

DEV_INLINE struct coop coop_of(const struct kernel_args *args, struct shmem *shmem, bool stages,
			       bool stamps, bool redoes)
{
	struct coop coop;

	coop.args = args;
	coop.shmem = shmem;
	coop.stages = stages;
	coop.stamps = stamps;
	coop.state = IN_MASKED(redoes) ? (uint32_t)REDOES : 0;
	coop.inherited = 0;
	if (!args->call.new_route || !args->route.tiles)
		coop.state |= HAS_COUNTS;
	if (!has_long_chain(args) && !args->call.new_route)
		coop.state |= HAS_PLAN;
	return coop;
}

/*
 * Draws a coop's first ticket, and loads what it needs of the channel and the route. Each load has
 * a warp of its own, so that all take one trip to memory. The result is for coop_begin().
 */
DEV_INLINE bool coop_load(struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	const struct channel *channel = own_channel(t);
	struct shmem *shmem = coop->shmem;
	const bool checks_view = IN_MASKED(tid() == COOP_THREADS / 4);
	uint64_t seq = 0, reduce_steps = 0, swept = 0, failed = 0, position = 0;

	if (is_last_thread()) {
		seq = channel->seq;
		reduce_steps = channel->reduce_steps;
		if (coop->stamps)
			swept = load_relaxed_gpu(&channel->swept);
		failed = load_relaxed_gpu(&own_control(&t->comm)->failed);
		if (IN_MASKED(t->comm.view))
			position = load_relaxed_gpu(&own_control(&t->comm)->position);
	}
	ticket_draw(coop, is_last_thread());
	if (is_last_thread()) {
		shmem->seq = seq;
		shmem->reduce_steps = reduce_steps;
		shmem->swept = swept;
		shmem->failed = failed != 0;
		if (IN_MASKED(true))
			shmem->position = position;
	}
	if (is_spare_thread())
		route_take_up(args, shmem);
	if (checks_view)
		shmem->behind = t->comm.view && !suits_view(args, halves_of(coop));
	if (!args->call.new_route)
		plan_copy(coop);
	return credits_have_come(t);
}

/* False if the group has failed. */
DEV_INLINE bool coop_begin(struct coop *coop, bool has_credits)
{
	const struct shmem *shmem = coop->shmem;

	if (coop_all(has_credits))
		coop->state |= CREDITED;
	return !(shmem->failed | shmem->unsound) && !IN_MASKED(shmem->behind);
}

/* What a caller gets only once its call has ended well. */
DEV_INLINE void outputs_end(const struct kernel_args *args)
{
	totals_add(args);
	ready_end(args);
}

/* For the last coop of a call: moves the channel on, and reports all its rounds as consumed. */
DEV_INLINE void call_end(const struct coop *coop, uint64_t reduce_steps, bool in_rounds,
			 bool reads_only)
{
	const struct kernel_args *args = coop->args;
	struct channel *channel = own_channel(&args->transport);
	uint64_t seq = coop->shmem->seq + SEQ_PER_CALL;

	if (IN_FULL(args->call.out_vote))
		votes_count(args);
	if (is_last_thread()) {
		channel->counted = 0;
		channel->seq = seq;
		channel->reduce_steps = coop->shmem->reduce_steps + reduce_steps;
	}
	credit_report(&args->transport, seq, reads_only);
	if (comm_of(args)->links && (in_rounds || !args->call.credit_rides) && is_spare_thread())
		store_after_reads_sys(
			&own_host_ctrl(comm_of(args))->credit_due[args->transport.channel], seq);
	outputs_end(args);
}

/* Counts a coop out, and returns the channel's `exited` with this coop in it. */
DEV_INLINE uint64_t coop_exit(const struct coop *coop, bool reads_only)
{
	uint64_t *exited = &own_channel(transport_of(coop))->exited;
	uint64_t own = 1;

	stream_release();
	coop_sync();
	if (is_first_thread()) {
		if (has_borrowed(coop))
			own += EXITED_BORROWER;
		if (reads_only)
			coop->shmem->exited = own + add_after_reads_gpu(exited, own);
		else
			coop->shmem->exited = own + add_acq_rel_gpu(exited, own);
	}
	coop_sync();
	return coop->shmem->exited;
}

/* For the last coop of a launch that has not failed so far. */
DEV_INLINE bool launch_end(const struct coop *coop, uint64_t reduce_steps, bool in_rounds,
			   bool reads_only)
{
	const struct kernel_args *args = coop->args;
	struct channel *channel = own_channel(&args->transport);
	const bool combines = coop->stages;

	if (combines && RARELY(coop->shmem->exited >= EXITED_BORROWER) &&
	    !lenders_check(&args->transport))
		return false;
	if (IN_MASKED(comm_of(args)->view))
		launch_note(args, coop->shmem);
	if (IN_LONG(args->call.halves & HALF_PAUSE)) {
		if (is_first_thread())
			channel->counted = channel->planned = 0;
	} else if (args->call.halves & HALF_COMPLETE) {
		call_end(coop, reduce_steps, in_rounds, reads_only);
	} else if (combines && !in_rounds && !IN_MASKED(comm_of(args)->view)) {
		loans_return(coop);
	}
	return !combines || loans_await(coop);
}

/* Whether the last coop needs more of the others than that they have read their rows. */
DEV_INLINE bool exit_needs_fence(const struct coop *coop, bool in_rounds)
{
	const struct kernel_args *args = coop->args;

	/* Earlier reports of progress, totals to add, rows to vouch for, or votes. */
	return in_rounds || IN_MASKED(coop->state & REDOES) || adds_totals(args) ||
	       tells_readiness(args) || IN_FULL(args->call.out_vote);
}

/* For a last coop that may redo the others' work. They are leaving, so it needs no deadline. */
DEV_NOINLINE void fences_await(const struct channel *channel)
{
	/* Pairs with the release in coop_end(). */
	for (uint32_t spins = 1; is_spare_thread() && load_acquire_sys(&channel->fenced); spins++)
		spin_idle(spins);
	coop_sync();
}

/* For the last coop, after all reads of the launch. */
DEV_INLINE bool launch_has_halted(const struct dev_comm *comm)
{
	return coop_any((is_first_thread() && load_acquire_sys(&own_control(comm)->failed)) ||
			(is_last_thread() && is_evicted(comm)));
}

/*
 * For every coop, whether its ticket is beyond the list or it has failed. The last readies the
 * channel for the next launch, or spoils the outputs. True if it is to run the launch again.
 */
DEV_INLINE bool coop_end(const struct coop *coop, uint32_t buffered_chunks, uint64_t reduce_steps)
{
	const struct kernel_args *args = coop->args;
	struct channel *channel = own_channel(&args->transport);
	const bool in_rounds = has_long_chain(args) && buffered_chunks > args->chunk.buf_slots.n;
	const bool reads_only = !exit_needs_fence(coop, in_rounds);
	const uint64_t ended = counters_clock(comm_of(args)), exited = coop_exit(coop, reads_only);
	const bool has_view = IN_MASKED(comm_of(args)->view);
	const bool redoes = IN_MASKED(coop->state & REDOES);

	if (exited % EXITED_BORROWER != args->schedule.coops && !redoes) {
		/* Only now, so that a launch which ends well waits for no fence. */
		if (has_view && is_first_thread())
			add_release_gpu(&channel->fenced, 1);
		return false;
	}
	if (is_spare_thread()) {
		channel->ticket = 0;
		channel->exited = exited & EXITED_FAILED;
		if (has_view && !redoes)
			add_relaxed_gpu(&channel->fenced, 1 - (uint64_t)args->schedule.coops);
	}
	if (has_view && !(exited & EXITED_FAILED)) {
		const bool has_halted = launch_has_halted(comm_of(args));

		if (RARELY(has_halted || coop->shmem->unsound || coop->shmem->behind)) {
			fences_await(channel);
			if (launch_mend(args, coop->shmem, has_halted))
				return true;
			counters_end(&args->transport, counters_clock(comm_of(args)));
			return false;
		}
	}
	if (RARELY(exited & EXITED_FAILED ||
		   !launch_end(coop, reduce_steps, in_rounds, reads_only)))
		failure_deliver(args);
	else
		counters_end(&args->transport, ended);
	return false;
}

#endif
