/* SPDX-License-Identifier: MIT */
/*
 * Waits until a word has risen to a value. Each wait says what it is for, as a fault_code, and
 * which rank it awaits. It is watched as ferry_device.cuh's are, and also ends at a halt.
 */
#ifndef FERRY_KERNEL_TRANSPORT_WAIT_H
#define FERRY_KERNEL_TRANSPORT_WAIT_H

#include "kernel/transport/fail.h"

enum wait_outcome {
	WAIT_FAILED, /* the group has, or the launch has halted */
	WAIT_DONE,
	WAIT_GIVEN_UP, /* one with FAULT_NONE, which has nobody to blame, ends at its first check */
	WAIT_GOES_ON,
};

struct wait_result {
	uint64_t value; /* of the word, with WAIT_DONE */
	enum wait_outcome outcome;
};

/* The profile counts a launch's longest wait. */
DEV_INLINE void wait_profile(const struct transport *t, uint64_t ns)
{
	uint64_t longest_ns = max_relaxed_gpu(&t->comm.counters->longest_wait_ns, ns);

	if (ns > longest_ns)
		add_relaxed_gpu(&t->profile->wait_ns, ns - longest_ns);
}

/*
 * A node without proxies seldom reports its progress. This updates the status of all its ranks.
 * Nothing orders its read of a local peer's word: an old value only leaves the status behind.
 */
DEV_INLINE void progress_show(const struct dev_comm *comm)
{
	thread_for (i, 0, comm->local_ranks * CHANNELS) {
		uint32_t local_rank = i / CHANNELS, channel = i % CHANNELS;
		uint64_t seq =
			load_relaxed_gpu(&control_of(comm, local_rank)->channel[channel].seq);

		store_after_reads_sys(&host_ctrl_of(comm, local_rank)->progress[channel], seq);
	}
}

/* Whether the watchdog has found that the view cannot get this launch through. */
DEV_INLINE bool view_is_stale(const struct dev_comm *comm)
{
	return load_relaxed_gpu(&own_control(comm)->position) >=
	       load_acquire_sys(&own_host_ctrl(comm)->halt_at);
}

/* What a wait does now and then, since it reads host memory. */
DEV_INLINE enum wait_outcome wait_check(const struct dev_comm *comm, struct ferry_waiting *w)
{
	enum fault_code fault = FAULT_ABORTED;

	if (w->code == FAULT_NONE)
		return WAIT_GIVEN_UP;
	if (IN_MASKED(comm->view) && view_is_stale(comm))
		halt(comm);
	if (!load_acquire_sys(&own_control(comm)->failed))
		fault = (enum fault_code)ferry_waiting_check(own_watch(comm), w);
	if (fault != FAULT_NONE) {
		fail(comm, fault, w->awaited);
		return WAIT_FAILED;
	}
	if (w->waited_ns >= FERRY_SHOWN_WAIT_NS && CALLS_PER_REPORT > 1 &&
	    w->code != FAULT_WAIT_SELF && !comm->links && !IN_MASKED(comm->view))
		progress_show(comm);
	return WAIT_GOES_ON;
}

/* Reads the word until it has risen or a check is due, and returns the last value. */
DEV_INLINE uint64_t wait_spin(const struct transport *t, const uint64_t *word, uint64_t want,
			      struct ferry_waiting *w)
{
	uint64_t value = load_acquire_sys(word);

	ROLLED
	while (value < want && ++w->spins % FERRY_SPINS_PER_CHECK) {
		spin_idle(w->spins);
		/* While it lasts, since afterwards it would hold up the work. */
		if (w->spins % SPINS_PER_TIMING == 0 && PROFILED(&t->comm) &&
		    w->awaited != t->comm.rank)
			wait_profile(t, clock_ns() - w->began_ns);
		value = load_acquire_sys(word);
	}
	return value;
}

DEV_NOINLINE struct wait_result wait_long(const struct transport *t, const uint64_t *word,
					  uint64_t want, enum fault_code code, uint32_t awaited)
{
	const struct dev_comm *comm = &t->comm;
	const bool for_peer = code != FAULT_WAIT_SELF;
	/* Read now: afterwards this load would be a trip to memory on the way to the work. */
	uint64_t *wait_ns = IN_FULL(for_peer) ? t->wait_ns : NULL;
	struct ferry_waiting w = {(uint32_t)code, awaited, 0, clock_ns(), 0, 0, 0};
	struct wait_result result = {0, WAIT_GOES_ON};

	while (result.outcome == WAIT_GOES_ON) {
		result.value = wait_spin(t, word, want, &w);
		result.outcome = result.value >= want ? WAIT_DONE : wait_check(comm, &w);
	}
	if (result.outcome == WAIT_FAILED)
		return result;
	ferry_waiting_end(own_watch(comm), &w);
	if (wait_ns)
		add_acq_rel_gpu(&wait_ns[awaited], clock_ns() - w.began_ns);
	return result;
}

/* Any one thread. The coop's next barrier passes on what the word vouches for to the others. */
DEV_INLINE struct wait_result wait_value(const struct transport *t, const uint64_t *word,
					 uint64_t want, enum fault_code code, uint32_t awaited)
{
	/* A wait may have to be timed from its start, and in a long call it slows the rows. */
	const uint32_t quick_spins = HAS_LONG_CHAIN || PROFILED(&t->comm) ? 1 : QUICK_SPINS;
	struct wait_result result = {0, WAIT_DONE};
	uint32_t spins = 0;

	ROLLED
	do
		result.value = load_acquire_sys(word);
	while (result.value < want && ++spins < quick_spins);
	if (RARELY(result.value < want))
		return wait_long(t, word, want, code, awaited);
	return result;
}

/* The same, and false if the group has failed. */
DEV_INLINE bool wait_for(const struct transport *t, const uint64_t *word, uint64_t want,
			 enum fault_code code, uint32_t awaited)
{
	return wait_value(t, word, want, code, awaited).outcome != WAIT_FAILED;
}

/* For all threads of a coop. */
DEV_INLINE bool coop_wait(const struct transport *t, const uint64_t *word, uint64_t want,
			  enum fault_code code, uint32_t awaited)
{
	return coop_all(!is_first_thread() || wait_for(t, word, want, code, awaited));
}

/* The same, for another coop of this rank. */
DEV_INLINE bool coop_wait_own(const struct transport *t, const uint64_t *word, uint64_t want)
{
	return coop_wait(t, word, want, FAULT_WAIT_SELF, t->comm.rank);
}

#endif
