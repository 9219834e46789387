/* SPDX-License-Identifier: MIT */
/* A coop's waits, and what they show to the watchdog, the status and the profile. */
#ifndef FERRY_KERNEL_TRANSPORT_WAIT_H
#define FERRY_KERNEL_TRANSPORT_WAIT_H

#include "kernel/coop.h"

#define SKIPPED UINT64_MAX

enum {
	SEQ_NS = 1000000,	     /* a shorter wait is not shown to the watchdog */
	LONGEST_STEP_NS = 100000000, /* between two checks; more means that the rank was stopped */
	UNWATCHED_NS = 1000000000,
};

/* The profile counts a launch's longest wait. */
DEV_INLINE void wait_note(const struct kernel_args *k, uint64_t ns)
{
	uint64_t longest_ns = max_relaxed_gpu(&k->view.counters->longest_wait_ns, ns);

	if (ns > longest_ns)
		add_relaxed_gpu(&k->entry->wait_ns, ns - longest_ns);
}

/* Updates the status of a node without proxies, also for the ranks that are not running. */
DEV_INLINE void progress_show(const struct dev_comm *v)
{
	thread_for (i, 0, v->links ? 0 : v->locals * CHANNELS)
		store_relaxed_sys(
			&((struct host_ctrl *)far_window(v, i / CHANNELS))->progress[i % CHANNELS],
			load_relaxed_gpu(
				&control_of(v, i / CHANNELS)->channel[i % CHANNELS].round));
}

/*
 * The watchdog keeps the deadline, since only it can tell a silent rank from one that waits too. A
 * wait shows itself to it, and does as told. It ends by itself only if the watchdog has stopped.
 */
DEV_NOINLINE uint64_t wait_long(const struct kernel_args *k, const uint64_t *flag, uint64_t want,
				enum fault_code code, uint32_t who)
{
	const struct dev_comm *v = &k->view;
	const bool peer = code != FAULT_WAIT_SELF;
	struct host_ctrl *ctrl = own_ctrl(v);
	struct peer_state *peer_state = peer_state_of(ctrl, peer ? who : v->rank);
	uint64_t began_ns = clock_ns(), waited_ns = 0, unwatched_ns = 0, beat = 0, seen;

	if (peer && is_masked(v, who))
		return SKIPPED;
	for (uint32_t spins = 1; (seen = load_acquire_sys(flag)) < want; spins++) {
		uint64_t step_ns;

		spin_idle(spins);
		/* While it lasts, since afterwards it would hold up the work. */
		if (spins % SPINS_PER_TIMING == 0 && peer && PROFILED(v) && who != v->rank)
			wait_note(k, clock_ns() - began_ns);
		if (spins % SPINS_PER_CHECK)
			continue;
		if (load_acquire_sys(&control_of(v, v->local)->failed) ||
		    load_acquire_sys(&ctrl->abort))
			return fail(v, FAULT_ABORTED, 0, 0, 0, 0);
		if (peer && IN_FULL(v->masks) && load_acquire_sys(&peer_state->masked)) {
			exclusion_heed(v);
			store_release_gpu(&v->masks[who], 1);
			seen = SKIPPED;
			break;
		}
		waited_ns += step_ns = clock_ns() - began_ns - waited_ns;
		if (waited_ns >= SEQ_NS) {
			store_relaxed_sys(&peer_state->wait, waited_ns << WAIT_CODE_BITS | code);
			if (peer && CALLS_PER_REPORT > 1)
				progress_show(v);
		}
		seen = load_acquire_sys(&ctrl->heartbeat.beat);
		unwatched_ns =
			seen == beat ? unwatched_ns + MIN(step_ns, (uint64_t)LONGEST_STEP_NS) : 0;
		beat = seen;
		if (unwatched_ns > v->timeout_ns + UNWATCHED_NS)
			return fail(v, code, peer ? who : v->rank, 0, 0, 0);
	}
	if (waited_ns >= SEQ_NS)
		store_relaxed_sys(&peer_state->wait, 0);
	if (peer && v->wait_ns)
		add_acq_rel_gpu(&v->wait_ns[who], clock_ns() - began_ns);
	return seen;
}

/*
 * Any one thread: waits until a flag reaches `want`, which is not 0, and returns its value, or 0 on
 * failure. The coop's next barrier passes on what the flag vouches for to the other threads. A wait
 * for a masked rank returns SKIPPED, so look at the mask after it, before touching that rank's
 * buffer.
 */
DEV_INLINE uint64_t wait_for(const struct coop *c, const uint64_t *flag, uint64_t want,
			     enum fault_code code, uint32_t who)
{
	uint64_t seen = load_acquire_sys(flag);

	return seen >= want ? seen : wait_long(c->call, flag, want, code, who);
}

DEV_INLINE bool coop_wait(const struct coop *c, const uint64_t *flag, uint64_t want,
			  enum fault_code code, uint32_t who)
{
	return coop_all(tid() || wait_for(c, flag, want, code, who));
}

#endif
