/* SPDX-License-Identifier: MIT */
/* A crew's waits, and what they show to the watch, the status and the profile. */
#ifndef FERRY_KERNEL_TRANSPORT_WAIT_H
#define FERRY_KERNEL_TRANSPORT_WAIT_H

#include "kernel/coop.h"

#define SKIPPED UINT64_MAX

enum {
	STAMP_NS = 1000000,	     /* a shorter wait is not shown to the watch */
	LONGEST_STEP_NS = 100000000, /* between two checks; more means that the rank was stopped */
	UNWATCHED_NS = 1000000000,
};

/* The profile counts a launch's longest wait. */
STEP void wait_note(const struct call *k, uint64_t ns)
{
	uint64_t longest_ns = counter_raise(&k->view.ledger->longest_wait_ns, ns);

	if (ns > longest_ns)
		counter_post(&k->entry->wait_ns, ns - longest_ns);
}

/* Updates the status of a node without proxies, also for the ranks that are not running. */
STEP void progress_show(const struct view *v)
{
	each_in (i, 0, v->links ? 0 : v->locals * CHANNELS)
		flag_free(&((struct mail *)far_window(v, i / CHANNELS))->progress[i % CHANNELS],
			  counter_peek(&control_of(v, i / CHANNELS)->channel[i % CHANNELS].round));
}

/*
 * The watch keeps the deadline, since only it can tell a silent rank from one that waits too. A
 * wait shows itself to it, and does as told. It ends by itself only if the watch has stopped.
 */
RARE uint64_t wait_long(const struct call *k, const uint64_t *flag, uint64_t want,
			enum fault_code code, uint32_t who)
{
	const struct view *v = &k->view;
	const bool peer = code != FAULT_WAIT_SELF;
	struct mail *mail = own_mail(v);
	struct regard *regard = mail_regard(mail, peer ? who : v->rank);
	uint64_t began_ns = clock_ns(), waited_ns = 0, unwatched_ns = 0, beat = 0, seen;

	if (peer && is_masked(v, who))
		return SKIPPED;
	for (uint32_t spins = 1; (seen = flag_get(flag)) < want; spins++) {
		uint64_t step_ns;

		lane_idle(spins);
		/* While it lasts, since afterwards it would hold up the work. */
		if (spins % SPINS_PER_TIMING == 0 && peer && PROFILED(v) && who != v->rank)
			wait_note(k, clock_ns() - began_ns);
		if (spins % SPINS_PER_CHECK)
			continue;
		if (flag_get(&control_of(v, v->local)->failed) || flag_get(&mail->abort))
			return fail(v, FAULT_ABORTED, 0, 0, 0, 0);
		if (peer && IN_FULL(v->masks) && flag_get(&regard->masked)) {
			exclusion_heed(v);
			counter_set(&v->masks[who], 1);
			seen = SKIPPED;
			break;
		}
		waited_ns += step_ns = clock_ns() - began_ns - waited_ns;
		if (waited_ns >= STAMP_NS) {
			flag_free(&regard->wait, waited_ns << WAIT_CODE_BITS | code);
			if (peer && CALLS_PER_REPORT > 1)
				progress_show(v);
		}
		seen = flag_get(&mail->pulse.beat);
		unwatched_ns =
			seen == beat ? unwatched_ns + MIN(step_ns, (uint64_t)LONGEST_STEP_NS) : 0;
		beat = seen;
		if (unwatched_ns > v->timeout_ns + UNWATCHED_NS)
			return fail(v, code, peer ? who : v->rank, 0, 0, 0);
	}
	if (waited_ns >= STAMP_NS)
		flag_free(&regard->wait, 0);
	if (peer && v->wait_ns)
		counter_add(&v->wait_ns[who], clock_ns() - began_ns);
	return seen;
}

/*
 * Any one lane: waits until a flag reaches `want`, which is not 0, and returns its value, or 0 on
 * failure. The crew's next barrier passes on what the flag vouches for to the other lanes. A wait
 * for a masked rank returns SKIPPED, so look at the mask after it, before touching that rank's box.
 */
STEP uint64_t wait_for(const struct crew *c, const uint64_t *flag, uint64_t want,
		       enum fault_code code, uint32_t who)
{
	uint64_t seen = flag_get(flag);

	return seen >= want ? seen : wait_long(c->call, flag, want, code, who);
}

STEP bool crew_wait(const struct crew *c, const uint64_t *flag, uint64_t want, enum fault_code code,
		    uint32_t who)
{
	return crew_all(lane() || wait_for(c, flag, want, code, who));
}

#endif
