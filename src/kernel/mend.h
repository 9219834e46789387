/* SPDX-License-Identifier: MIT */
/*
 * The kernels' side of a change of view; health/agreement.h has the other. A launch that cannot end
 * in its view halts, and its last coop then asks the watchdog. It either does the launch again,
 * alone and in a new view, or gives the call up.
 */
#ifndef FERRY_KERNEL_MEND_H
#define FERRY_KERNEL_MEND_H

#include "kernel/loss.h"
#include "kernel/transport/credit.h"

/* One thread: whether the call's send half and its kept route are both of the present view. */
DEV_INLINE bool suits_view(const struct kernel_args *args, uint32_t halves)
{
	const uint64_t stamp = view_stamp(comm_of(args));

	if (!(halves & HALF_SEND) && own_channel(&args->transport)->sent_in != stamp)
		return false;
	return !has_kept_route(args) || *route_view(&args->route) == stamp;
}

/* A local peer reads some of these as soon as it has the new view, so they go before the vote. */
DEV_INLINE void own_words_wipe(const struct dev_comm *comm)
{
	struct local_peer *peers =
		(struct local_peer *)((char *)own_control(comm) + comm->device.local_peers_at);

	coop_for (p, CHANNELS * MAX_BUF_SLOTS) {
		struct channel *channel = &own_control(comm)->channel[p / MAX_BUF_SLOTS];
		const uint32_t slot = p % MAX_BUF_SLOTS;

		channel->parts_done[slot] = channel->freed[slot] = 0;
		if (slot < ROUNDS)
			channel->consumed[slot] = 0;
		if (!slot)
			channel->counted = channel->planned = 0;
	}
	coop_for (p, comm->local_ranks * CHANNELS * MAX_BUF_SLOTS)
		peers[p / MAX_BUF_SLOTS].parts_done[p % MAX_BUF_SLOTS] = 0;
	coop_for (rank, comm->ranks)
		store_after_reads_sys(&peer_state_of(own_host_ctrl(comm), rank)->wait, 0);
}

/* One thread. Returns an enum mend_answer, which is MEND_EXCLUDED too if the group has failed. */
DEV_INLINE uint32_t watchdog_ask(const struct dev_comm *comm, bool may_redo)
{
	struct control *control = own_control(comm);
	struct host_ctrl *ctrl = own_host_ctrl(comm);
	struct ferry_waiting w = {FAULT_WAIT_SELF, comm->rank, 0, clock_ns(), 0, 0, 0};
	const uint64_t number = ++control->requests;
	uint64_t answer;

	ctrl->request.calls =
		MAX(control->channel[0].seq, control->channel[1].seq) / SEQ_PER_CALL + 1;
	ctrl->request.may_redo = may_redo;
	store_release_sys(&ctrl->request.number, number);
	/* Pairs with the release in request_answer(). */
	while ((answer = load_acquire_sys(&ctrl->answer)) / MEND_ANSWERS != number) {
		enum fault_code fault = FAULT_NONE;

		spin_idle(++w.spins);
		if (w.spins % FERRY_SPINS_PER_CHECK == 0)
			fault = (enum fault_code)ferry_waiting_check(own_watch(comm), &w);
		if (fault != FAULT_NONE) {
			store_release_gpu(&control->evicted, 0);
			store_release_gpu(&control->failed, 0);
			fail(comm, fault, comm->rank);
			return MEND_EXCLUDED;
		}
	}
	ferry_waiting_end(own_watch(comm), &w);
	return (uint32_t)(answer % MEND_ANSWERS);
}

/*
 * Adopt: takes up the view that its ranks have agreed on, and moves both channels on to its first
 * call. Nobody writes to this rank in that view before it has this rank's progress.
 *
 * Reads   the view, in the host window
 * Writes  the tables; `evicted` at the local peers that it drops; then this rank's progress
 */
DEV_INLINE void view_adopt(const struct dev_comm *comm)
{
	struct control *control = own_control(comm);
	struct host_ctrl *ctrl = own_host_ctrl(comm);
	const uint64_t *latest = (const uint64_t *)latest_view(ctrl, comm->ranks);
	struct local_peer *peers =
		(struct local_peer *)((char *)control + comm->device.local_peers_at);

	/* The first word is the kernels' own. */
	coop_for (i, comm->view_words - 1)
		((uint64_t *)comm->view)[1 + i] = latest[1 + i];
	/* The spare rings' too, which a peer may have needed until it voted. */
	coop_for (p, 2 * comm->local_ranks * CHANNELS * MAX_BUF_SLOTS)
		store_after_reads_sys(&peers[p / MAX_BUF_SLOTS].staged[p % MAX_BUF_SLOTS], 0);
	coop_sync();
	tables_copy(comm);
	coop_for (i, comm->local_ranks)
		if (has_bit(comm->view->evicts, i))
			store_release_sys(&control_of(comm, i)->evicted, 1);
	if (is_first_thread()) {
		store_release_gpu(&control->evicted, 0);
		store_release_gpu(&control->failed, 0);
	}
	coop_sync();
	coop_for (p, comm->local_ranks * CHANNELS) {
		const uint64_t seq = comm->view->round * SEQ_PER_CALL;
		const uint32_t holder = p / CHANNELS, channel = p % CHANNELS;
		struct local_peer *own = &peers[comm->local_rank * CHANNELS + channel];

		if (holder == comm->local_rank) {
			control->channel[channel].seq = seq;
			control->channel[channel].reduce_steps = 0;
			store_after_reads_sys(&ctrl->credit_due[channel], seq);
			store_release_sys(&ctrl->progress[channel], seq);
		} else if (!local_is_masked(comm, holder)) {
			store_release_sys((uint64_t *)at_holder(comm, holder, &own->progress), seq);
		}
	}
}

/* For a launch's only coop. Returns an enum mend_answer. Without a new view it stays halted. */
DEV_NOINLINE uint32_t view_mend(const struct dev_comm *comm, struct shmem *shmem, bool may_redo)
{
	own_words_wipe(comm);
	coop_sync();
	if (is_first_thread()) {
		halt(comm);
		shmem->mend_answer = watchdog_ask(comm, may_redo);
	}
	coop_sync();
	if (shmem->mend_answer & MEND_NEW_VIEW)
		view_adopt(comm);
	coop_sync();
	return shmem->mend_answer;
}

/* One thread. `stamp` is what the launch leaves for another of its call. */
DEV_INLINE void position_advance(const struct kernel_args *args, const struct shmem *shmem,
				 uint64_t stamp)
{
	const struct dev_comm *comm = comm_of(args);
	uint64_t after = shmem->position;

	if (!(args->call.halves & HALF_PAUSE))
		after += bit_count(args->call.halves & HALF_BOTH);
	own_channel(&args->transport)->sent_in = stamp;
	store_after_reads_sys(&own_control(comm)->position, after);
	store_after_reads_sys(&own_host_ctrl(comm)->position, after);
}

/* One thread: whether a new view could still give the call its results. */
DEV_INLINE bool may_redo(const struct kernel_args *args)
{
	const struct call *call = &args->call;

	if (call->halves & HALF_RESUME || (!(call->halves & HALF_SEND) && call->send_all))
		return false;
	if (kind_of(args) == CALL_COMBINE)
		thread_for (nth, 0, args->combine.biases)
			if (args->combine.bias[nth] == args->out.rows)
				return false;
	return !has_kept_route(args) || *route_view(&args->route) != STAMP_LOST;
}

/* What a launch's last coop does with one that has not run to its end. */
enum mend_way {
	MEND_ASK,
	MEND_PRUNE,   /* only its route is behind */
	MEND_GIVE_UP, /* its call's earlier launch has found it lost */
};

/* One thread. */
DEV_INLINE enum mend_way mend_way_of(const struct kernel_args *args, bool has_halted)
{
	const uint32_t halves = args->call.halves;
	const bool goes_on = halves & HALF_RESUME || !(halves & HALF_SEND);

	if (goes_on && own_channel(&args->transport)->sent_in == STAMP_LOST)
		return MEND_GIVE_UP;
	return has_halted || goes_on || !may_redo(args) ? MEND_ASK : MEND_PRUNE;
}

DEV_NOINLINE void launch_lose(const struct kernel_args *args, const struct shmem *shmem,
			      bool is_agreed)
{
	const uint32_t halves = args->call.halves;
	struct host_ctrl *ctrl = own_host_ctrl(comm_of(args));

	if (halves & HALF_COMPLETE)
		call_lose(args);
	if (!is_first_thread())
		return;
	if (halves & HALF_COMPLETE && !(halves & HALF_PAUSE))
		store_release_sys(&ctrl->lost_calls, load_acquire_sys(&ctrl->lost_calls) + 1);
	/* A send half that others have passed leaves the question to the complete half. */
	position_advance(args, shmem, is_agreed || halves & HALF_PAUSE ? STAMP_LOST : 0);
}

/* For that coop. True if it is to run the launch again. */
DEV_NOINLINE bool launch_mend(const struct kernel_args *args, struct shmem *shmem, bool has_halted)
{
	const struct dev_comm *comm = comm_of(args);
	const enum mend_way way = mend_way_of(args, has_halted);
	uint32_t answer = way == MEND_PRUNE ? MEND_REDO : 0;

	if (way == MEND_ASK)
		answer = view_mend(comm, shmem, may_redo(args));
	coop_sync();
	if (answer & MEND_EXCLUDED && is_first_thread())
		own_channel(&args->transport)->sent_in = 0;
	if (answer & MEND_EXCLUDED)
		outputs_spoil(args);
	else if (!(answer & MEND_REDO))
		launch_lose(args, shmem, answer & MEND_NEW_VIEW);
	else if (has_kept_route(args) && route_fault(args) == FAULT_NONE)
		route_prune(args);
	coop_sync();
	return answer & MEND_REDO;
}

/* For the last coop of a launch that has run to its end. */
DEV_INLINE void launch_note(const struct kernel_args *args, const struct shmem *shmem)
{
	const uint64_t stamp = view_stamp(comm_of(args));

	if (is_last_thread())
		position_advance(args, shmem, stamp);
	if (!(args->call.halves & HALF_COMPLETE))
		return;
	if (args->call.new_route && is_first_thread())
		*route_view(&args->route) = stamp;
	if (RARELY(kind_of(args) != CALL_COMBINE && has_kept_route(args) &&
		   args->row.payload_bytes))
		masked_sources_void(args);
	if (RARELY(kind_of(args) == CALL_COMBINE && args->combine.out_lost))
		lost_slots_write(args);
}

#endif
