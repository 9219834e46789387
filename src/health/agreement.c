/* SPDX-License-Identifier: MIT */
/*
 * How ranks agree on their next view. A rank votes while a launch of its own waits for one. Once
 * each of its candidates has come to the same position, it pledges them, and it adopts that view
 * once they have all pledged the same in the same round. A pledge that changes takes a new round,
 * so no two views that share a rank share their calls' numbers.
 *
 * Nothing is lost if only some adopt it: their calls cannot end without the rest, whose next round
 * halts them again.
 */
#include "health/watchdog.h"
#include "util/clock.h"
#include "util/hash.h"

enum {
	ABSENT_MS = 2000, /* in a reset: for a rank that was masked, or that had masked this one */
	DISCORD_MS = 500,
};

static uint64_t absence_limit_ns(const struct watchdog *w)
{
	return MIN(w->seen.timeout_ns / 2, ABSENT_MS * NS_PER_MS);
}

static uint64_t discord_limit_ns(const struct watchdog *w)
{
	return MIN(w->seen.timeout_ns / 2, DISCORD_MS * NS_PER_MS);
}

static bool has_all(struct heartbeat h, uint64_t bits)
{
	return (h.beat & bits) == bits;
}

static bool shares_pledge(const struct watchdog *w, struct heartbeat theirs)
{
	return is_set(w, HEARTBEAT_PLEDGES) && theirs.beat & HEARTBEAT_PLEDGES &&
	       theirs.round == w->heartbeat.round && theirs.digest == w->heartbeat.digest;
}

static bool votes_alike(const struct watchdog *w, struct heartbeat theirs)
{
	if (is_set(w, HEARTBEAT_RESETS))
		return has_all(theirs, HEARTBEAT_VOTES | HEARTBEAT_RESETS);
	return theirs.beat & HEARTBEAT_VOTES && !(theirs.beat & HEARTBEAT_RESETS) &&
	       theirs.round > w->membership.view_round && theirs.era == w->heartbeat.era &&
	       theirs.position == w->heartbeat.position;
}

/* Its kernels are quiet, none of its old writes is under way, and it still answers. */
static bool has_come(const struct watchdog *w, const struct peer_health *peer)
{
	for (uint32_t rail = 0; rail < peer_rails(w, peer); rail++) {
		const struct heartbeat theirs = peer->rails[rail].heartbeat;

		if (!(theirs.beat & HEARTBEAT_SETTLED) || theirs.beat & HEARTBEAT_MASKED ||
		    !(shares_pledge(w, theirs) || votes_alike(w, theirs)))
			return false;
	}
	return peer_silence_ns(peer) < discord_limit_ns(w) / 2;
}

static bool is_heard_anew(const struct watchdog *w, const struct peer_health *peer)
{
	return peer->rails[peer->worst_rail].heard_ns > w->membership.asked_ns;
}

static bool is_ahead(const struct watchdog *w, const struct peer_health *peer)
{
	const struct heartbeat theirs = peer->heartbeat;

	return theirs.era == w->heartbeat.era && theirs.position > w->heartbeat.position &&
	       !(theirs.beat & HEARTBEAT_MASKED) && !shares_pledge(w, theirs);
}

/*
 * Every call needs every member, so a long wait is one for all that have not passed this rank. A
 * vote needs a word from those too.
 */
uint64_t members_await(struct watchdog *w, uint64_t longest_ns, uint64_t tick_ns)
{
	struct membership *m = &w->membership;
	const bool votes = is_set(w, HEARTBEAT_VOTES), is_stale = is_set(w, HEARTBEAT_STALE);

	if (!is_stale)
		m->stuck_ns = longest_ns;
	else if (votes || longest_ns)
		m->stuck_ns += tick_ns;
	/* A rank can end a call although a write of its own fails, and then no other can. */
	if (is_stale && MIN(longest_ns, w->seen.now_ns - w->seen.changed_ns) >= discord_limit_ns(w))
		view_halt_now(w);
	for_each_peer (peer, &w->seen) {
		peer->has_come = votes && is_candidate(w, peer) && has_come(w, peer);
		if (!is_candidate(w, peer) || votes)
			peer->waited_ns = 0;
		if (!votes && !longest_ns && is_stale)
			peer->excused_ns = MIN(peer->excused_ns + tick_ns, w->seen.now_ns);
		else if (is_candidate(w, peer) && !peer->has_come && !peer->ended &&
			 (votes || !is_ahead(w, peer)))
			wait_note(peer, m->stuck_ns,
				  peer->waited_ns ? peer->waited_for : FAULT_WAIT_HEADER);
		else if (!peer->waited_ns)
			peer->excused_ns = w->seen.now_ns;
		else if (!peer->ended) /* Its part is done, so any other is likelier at fault. */
			peer->waited_ns /= 2;
	}
	return votes ? UINT64_MAX : longest_ns;
}

void vote_open(struct watchdog *w)
{
	const struct mend_request *request = &w->health->ctrl->request;
	/* Pairs with the release in watchdog_ask(). */
	const uint64_t number = __atomic_load_n(&request->number, __ATOMIC_ACQUIRE);
	struct membership *m = &w->membership;

	w->heartbeat.position = position_shown(w->health->ctrl);
	if (number == m->request)
		return;
	view_halt_now(w);
	m->request = number;
	m->asked_ns = w->seen.changed_ns = w->seen.now_ns;
	m->bits &= ~(uint64_t)HEARTBEAT_MAY_REDO;
	m->bits |= HEARTBEAT_VOTES | (request->may_redo ? HEARTBEAT_MAY_REDO : 0);
	w->heartbeat.round = MAX(w->heartbeat.round, request->calls + 1);
}

static void request_answer(struct watchdog *w, uint32_t answer)
{
	w->membership.bits &= ~(uint64_t)HEARTBEAT_VOTES;
	w->seen.self.excused_ns = w->seen.now_ns;
	__atomic_store_n(&w->health->ctrl->answer, w->membership.request * MEND_ANSWERS + answer,
			 __ATOMIC_RELEASE);
}

static void pledge_retract(struct watchdog *w)
{
	if (is_set(w, HEARTBEAT_PLEDGES))
		w->heartbeat.round++;
	w->membership.bits &= ~(uint64_t)(HEARTBEAT_PLEDGES | HEARTBEAT_SHUNNED | HEARTBEAT_YIELDS);
	w->membership.discord_ns = 0;
}

/* Whether the era that it is in began with a pledge of this rank's, since taken back. */
static bool has_gone_on_with(const struct watchdog *w, struct heartbeat theirs)
{
	const uint64_t first = w->membership.first_pledge;

	return first && theirs.era >= first && theirs.era <= w->heartbeat.round &&
	       !(theirs.beat & (HEARTBEAT_MASKED | HEARTBEAT_RESETS | HEARTBEAT_LEFT)) &&
	       !shares_pledge(w, theirs);
}

/* In a reset, a rank that has not come may be gone for good, or be going on without this one. */
static void absentee_judge(struct watchdog *w, struct peer_health *peer)
{
	const struct membership *m = &w->membership;
	const struct heartbeat theirs = peer->heartbeat;
	const bool masks_this = is_heard_anew(w, peer) && theirs.beat & HEARTBEAT_MASKED;
	const bool has_parted = peer->was_masked || masks_this;
	/* One that admits this rank, or has waited, may need a deadline for a loss first. */
	const bool is_held_up = peer->is_new || peer->excused_ns > m->asked_ns;
	const uint64_t waited_ns = w->seen.now_ns - m->asked_ns;
	uint64_t absent_ns = waited_ns;
	struct fault fault;

	if (m->is_patient || peer->is_new)
		absent_ns = MIN(absent_ns, peer_silence_ns(peer));
	if (masks_this && !peer->is_new && has_all(theirs, HEARTBEAT_VOTES | HEARTBEAT_RESETS))
		absent_ns = UINT64_MAX;
	if (waited_ns < w->seen.timeout_ns << is_held_up &&
	    (!has_parted || absent_ns < absence_limit_ns(w)))
		return;
	if (has_parted) {
		peer->excludes = masks_this && peer_silence_ns(peer) < absence_limit_ns(w) / 2;
		peer_mask_quietly(w, peer);
		return;
	}
	fault = blame_peer(&w->seen, peer);
	peer_mask(w, peer, &fault);
}

static void candidate_judge(struct watchdog *w, struct peer_health *peer)
{
	struct fault fault;

	if (peer->ended) {
		peer->waited_for = FAULT_WAIT_HEADER;
		fault = blame_peer(&w->seen, peer);
		if (is_set(w, HEARTBEAT_RESETS) && peer->was_masked)
			peer_mask_quietly(w, peer);
		else
			peer_mask(w, peer, &fault);
	} else if (is_set(w, HEARTBEAT_RESETS) && has_gone_on_with(w, peer->heartbeat)) {
		pledge_retract(w);
		era_begin(w, peer->heartbeat.era);
	} else if (is_set(w, HEARTBEAT_RESETS) && !peer->has_come) {
		absentee_judge(w, peer);
	}
}

/* Returns false if a candidate has yet to come. */
static bool pledge_make(struct watchdog *w)
{
	struct membership *m = &w->membership;
	struct heartbeat *own = &w->heartbeat;
	uint64_t digest = hash_mix(w->seen.self.rank + 1), round = own->round;
	uint16_t members = 1;
	uint64_t doubts = m->yields ? HEARTBEAT_YIELDS : 0;

	/* A dead NIC fails the writes both ways, and only its own rank can tell whose it is. */
	if (blame_own_silence_ns(&w->seen) >= discord_limit_ns(w) / 2)
		doubts = HEARTBEAT_SHUNNED | HEARTBEAT_YIELDS;
	for_each_peer (peer, &w->seen) {
		peer->has_come = is_candidate(w, peer) && has_come(w, peer);
		doubts |= peer->excludes ? HEARTBEAT_SHUNNED : 0;
		if (is_candidate(w, peer) && !peer->has_come)
			return false;
		if (!peer->has_come)
			continue;
		peer->is_new = false;
		members++;
		digest += hash_mix(peer->rank + 1);
		round = MAX(round, peer->heartbeat.round);
	}
	if (!is_set(w, HEARTBEAT_RESETS))
		digest = hash_mix(hash_mix(digest + own->era) + own->position);
	if (digest != own->digest)
		pledge_retract(w);
	if (!is_set(w, HEARTBEAT_PLEDGES))
		w->seen.changed_ns = w->seen.now_ns;
	own->round = MAX(own->round, round);
	own->digest = digest;
	own->members = members;
	m->bits |= HEARTBEAT_PLEDGES | doubts;
	m->first_pledge = OR_DEFAULT(m->first_pledge, own->round);
	return true;
}

static void discord_judge(struct watchdog *w, uint64_t tick_ns)
{
	struct peer_health *loser = blame_discord(&w->seen, w->heartbeat);
	struct membership *m = &w->membership;
	struct fault fault;

	m->discord_ns = loser && loser == m->loser ? m->discord_ns + tick_ns : 0;
	m->loser = loser;
	if (!loser || m->discord_ns < discord_limit_ns(w))
		return;
	loser->waited_for = FAULT_WAIT_HEADER;
	fault = blame_peer(&w->seen, loser);
	fault.cause = CAUSE_PARTED;
	peer_mask(w, loser, &fault);
}

static void pledges_count(struct watchdog *w, uint64_t tick_ns)
{
	bool redoes = is_set(w, HEARTBEAT_MAY_REDO);

	for_each_peer (peer, &w->seen) {
		if (!peer->has_come)
			continue;
		if (!shares_pledge(w, peer->heartbeat)) {
			discord_judge(w, tick_ns);
			return;
		}
		redoes &= !!(peer->heartbeat.beat & HEARTBEAT_MAY_REDO);
	}
	view_renew(w);
	request_answer(w, MEND_NEW_VIEW | (redoes ? MEND_REDO : 0));
}

/*
 * A rank that has passed this position will never make its launch again. Old news of it won't do:
 * it may have masked this one since.
 */
static bool is_passed(const struct watchdog *w)
{
	for_each_peer (peer, &w->seen)
		if (is_candidate(w, peer) && is_ahead(w, peer) && is_heard_anew(w, peer))
			return !is_set(w, HEARTBEAT_RESETS);
	return false;
}

void vote_tick(struct watchdog *w, uint64_t tick_ns)
{
	for_each_peer (peer, &w->seen)
		if (is_candidate(w, peer))
			candidate_judge(w, peer);
	self_exclude_if_outnumbered(w);
	if (health_check_exclusion(w->health)) {
		pledge_retract(w);
		request_answer(w, MEND_EXCLUDED);
	} else if (is_passed(w)) {
		pledge_retract(w);
		accused_show(w);
		request_answer(w, 0);
	} else if (pledge_make(w)) {
		pledges_count(w, tick_ns);
	} else {
		pledge_retract(w);
	}
}
