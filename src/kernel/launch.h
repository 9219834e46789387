/* SPDX-License-Identifier: MIT */
/* What each coop of a launch does before its first work item, and after its last. */
#ifndef FERRY_KERNEL_LAUNCH_H
#define FERRY_KERNEL_LAUNCH_H

#include "kernel/counters.h"
#include "kernel/header.h"
#include "kernel/masks.h"
#include "kernel/spoil.h"

/*
 * For one coop, before it begins. A replay makes no host call, and reads host memory only in a long
 * wait, so without this it could run on after the host had failed the group.
 */
DEV_INLINE void host_state_take_up(const struct dev_comm *comm)
{
	if (is_first_thread() && load_acquire_sys(&own_host_ctrl(comm)->abort))
		fail(comm, FAULT_ABORTED, comm->rank);
	coop_sync();
}

/*
 * Sets a coop up, with its first ticket. False if the group has failed, or if a kept route is not
 * what was described.
 */
DEV_INLINE bool coop_begin(struct coop *coop, const struct kernel_args *args, struct shmem *shmem)
{
	const struct transport *t = &args->transport;
	const bool kept_route = args->call.moves && !args->call.new_route;
	uint32_t most_tokens = kept_route ? args->route.head->most_tokens : 0;
	enum fault_code fault;
	uint64_t seq, reduce_steps;

	if (IN_FULL(t->comm.masks))
		rejoin(t);
	seq = own_channel(t)->seq;
	reduce_steps = own_channel(t)->reduce_steps;
	coop->args = args;
	coop->shmem = shmem;
	coop->credited = 0;
	coop->counted = !args->call.new_route || !args->route.tiles;
	coop->planned = false;
	coop->odd_ticket = false;
	ticket_draw(coop);
	if (is_first_thread()) {
		shmem->seq = seq;
		shmem->reduce_steps = reduce_steps;
	}
	coop->chunks = chunks_of(&args->chunk, most_tokens);
	fault = route_fault(args);
	if (fault != FAULT_NONE)
		return fail(&t->comm, fault, t->comm.rank);
	return coop_all(!is_first_thread() || !load_acquire_sys(&own_control(&t->comm)->failed));
}

/* For the coop that ends a call in a group with masks. */
DEV_NOINLINE void masks_end(const struct kernel_args *args, struct shmem *shmem)
{
	const struct control *control = own_control(comm_of(args));

	if (coop_any(is_first_thread() && load_acquire_sys(&control->excluded))) {
		outputs_spoil(args);
		return;
	}
	if (kind_of(args) != CALL_COMBINE && args->row.payload_bytes)
		masked_sources_void(args, shmem);
	totals_add(args);
}

/* For the last coop of a call: moves the channel on, and reports all its rounds as consumed. */
DEV_INLINE void call_end(const struct coop *coop, uint64_t reduce_steps, bool reads_only)
{
	const struct kernel_args *args = coop->args;
	struct channel *channel = own_channel(&args->transport);
	uint64_t seq = coop->shmem->seq + SEQ_PER_CALL;

	if (IN_FULL(args->call.out_vote))
		votes_count(args);
	if (is_first_thread()) {
		channel->counted = 0;
		channel->seq = seq;
		channel->reduce_steps = coop->shmem->reduce_steps + reduce_steps;
	}
	credit_report(&args->transport, seq, reads_only);
	if (IN_FULL(comm_of(args)->masks))
		masks_end(args, coop->shmem);
	else
		totals_add(args);
}

/* Counts a coop out, and returns the channel's `exited` from before. */
DEV_INLINE uint64_t coop_exit(const struct coop *coop, bool reads_only)
{
	uint64_t *exited = &own_channel(transport_of(coop))->exited;

	coop_sync();
	if (is_first_thread())
		coop->shmem->exited =
			reads_only ? increment_after_reads_gpu(exited) : add_acq_rel_gpu(exited, 1);
	coop_sync();
	return coop->shmem->exited;
}

/*
 * For every coop, whether its ticket is beyond the list or it has failed. The last readies the
 * channel for the next launch, or spoils the outputs.
 */
DEV_INLINE void coop_end(const struct coop *coop, uint32_t buffered_chunks, uint64_t reduce_steps)
{
	const struct kernel_args *args = coop->args;
	const struct dev_comm *comm = comm_of(args);
	struct channel *channel = own_channel(&args->transport);
	/* Only earlier reports, rows to void, or votes to count need a fence. */
	const bool reads_only = buffered_chunks <= args->chunk.buf_slots.n &&
				!IN_FULL(comm->masks || args->call.out_vote);
	uint64_t ended = counters_clock(comm), exited = coop_exit(coop, reads_only);

	if (exited % EXITED_FAILED != args->schedule.coops - 1)
		return;
	if (is_first_thread()) {
		channel->ticket = 0;
		channel->exited = exited & EXITED_FAILED;
	}
	if (exited & EXITED_FAILED) {
		failure_deliver(args);
		return;
	}
	counters_end(&args->transport, ended);
	if (!(args->call.halves & HALF_COMPLETE))
		return;
	if (!(args->call.halves & HALF_PAUSE))
		call_end(coop, reduce_steps, reads_only);
	else if (is_first_thread())
		channel->counted = channel->planned = 0;
}

#endif
