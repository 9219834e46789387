/* SPDX-License-Identifier: MIT */
#include "health/blame.h"
#include "util/clock.h"

enum {
	ANSWER_MS = 1000, /* for the target of a failed write to show that it lives */
	ANSWERS = 3,	  /* the first may have been on their way */
	VAIN_TICKS = 3,	  /* the first may show waits that had yet to see a rank's last signals */
};

uint32_t blame_peer_depth(const struct snapshot *s, const struct peer_health *peer)
{
	if (peer_silence_ns(peer) >= s->timeout_ns / 4)
		return 0;
	return heartbeat_depth(peer->heartbeat);
}

uint32_t blame_own_depth(const struct snapshot *s)
{
	uint32_t depth = HEARTBEAT_DEPTH;
	bool waits = false;

	for_each_peer (peer, s) {
		if (!peer->waited_ns)
			continue;
		waits = true;
		depth = MIN(depth, blame_peer_depth(s, peer) + 1);
	}
	return waits ? depth : 0;
}

static bool is_silent(const struct snapshot *s, const struct peer_health *peer, uint32_t rail)
{
	return peer->rails[rail].silent_ns >= s->timeout_ns / 2;
}

/* Whether a rail's NIC has ever returned this rank's own heartbeat. Not every provider does. */
static bool rail_loops_back(const struct snapshot *s, uint32_t rail)
{
	return s->self.rails[rail].heartbeat.beat != 0;
}

uint64_t blame_own_silence_ns(const struct snapshot *s)
{
	return rail_loops_back(s, s->self.worst_rail) ? peer_silence_ns(&s->self) : 0;
}

/*
 * Its own heartbeat no longer returns, or none comes from any of several nodes that must be there.
 */
static bool rail_is_deaf(const struct snapshot *s, uint32_t rail)
{
	if (rail_loops_back(s, rail) && is_silent(s, &s->self, rail))
		return true;
	if (s->nodes <= 2 || s->masks)
		return false;
	for_each_peer (peer, s)
		if (!peer->ctrl && !is_silent(s, peer, rail))
			return false;
	return true;
}

static uint64_t unexcused_ns(const struct snapshot *s, const struct peer_health *peer)
{
	return MIN(peer->waited_ns, s->now_ns - peer->excused_ns);
}

static bool is_in_cycle(const struct snapshot *s, const struct peer_health *peer)
{
	return blame_peer_depth(s, peer) == HEARTBEAT_DEPTH;
}

/* For a peer that is awaited. One that has long been silent is overdue as soon as it is. */
static bool is_overdue(const struct snapshot *s, const struct peer_health *peer)
{
	bool has_gone = peer->vain_ticks >= VAIN_TICKS;
	bool long_silent = peer_silence_ns(peer) >= s->timeout_ns + s->timeout_ns / 8;
	/* Ranks that are on their way to a new view wait for each other too. */
	bool deadlocked = is_in_cycle(s, peer) &&
			  MIN(peer->waited_ns, s->now_ns - s->changed_ns) >= s->timeout_ns;

	return has_gone || long_silent || deadlocked || unexcused_ns(s, peer) >= s->timeout_ns;
}

struct fault blame_peer(const struct snapshot *s, const struct peer_health *peer)
{
	struct fault fault = {
		.detail.wait.timeout_ms = (uint32_t)(s->timeout_ns / NS_PER_MS),
		.culprit = (uint16_t)peer->rank,
		.witness = (uint16_t)s->self.rank,
		.code = peer->waited_for,
	};

	if (peer->ended) {
		fault.cause = CAUSE_ENDED;
	} else if (!is_silent(s, peer, peer->worst_rail)) {
		fault.cause = is_in_cycle(s, peer) ? CAUSE_CYCLE : CAUSE_LATE;
	} else if (peer->ctrl || !rail_is_deaf(s, peer->worst_rail)) {
		fault.cause = CAUSE_SILENT;
		fault.rail = (uint8_t)peer->worst_rail;
	} else {
		fault.cause = CAUSE_DEAF;
		fault.rail = (uint8_t)peer->worst_rail;
		fault.culprit = fault.witness;
	}
	return fault;
}

struct fault blame_waits(const struct snapshot *s)
{
	const struct peer_health *guilty = NULL;

	for_each_peer (peer, s) {
		if (!peer->waited_ns || !is_overdue(s, peer))
			continue;
		if (!guilty || peer_silence_ns(peer) > peer_silence_ns(guilty))
			guilty = peer;
	}
	/* A wait on this rank's own work outlasts any wait for a peer that is behind it. */
	if (!guilty && unexcused_ns(s, &s->self) >= 2 * s->timeout_ns)
		guilty = &s->self;
	if (!guilty)
		return (struct fault){.code = FAULT_NONE};
	return blame_peer(s, guilty);
}

struct fault blame_write(const struct snapshot *s, const struct failed_write *write)
{
	const uint64_t since_failure_ns = s->now_ns - write->since_ns;
	struct fault fault = write->fault;

	if (write->answers >= ANSWERS)
		return fault;
	if (since_failure_ns < MIN(s->timeout_ns * 3 / 4, ANSWER_MS * NS_PER_MS))
		return (struct fault){.code = FAULT_NONE};
	/* With a long deadline, silence has not lasted long enough for rail_is_deaf(). */
	if (rail_loops_back(s, fault.rail) &&
	    s->self.rails[fault.rail].silent_ns > since_failure_ns / 2)
		return fault;
	fault.culprit = (uint16_t)fault.detail.net.target;
	return fault;
}

enum remedy blame_remedy(const struct snapshot *s, const struct fault *fault)
{
	if (!s->masks || fault->cause == CAUSE_CYCLE)
		return REMEDY_FAIL_GROUP;
	if (fault->cause == CAUSE_DEAF && fault->code != FAULT_WAIT_SELF)
		return REMEDY_EXCLUDE_SELF;
	if (fault->culprit == s->self.rank)
		return REMEDY_FAIL_GROUP;
	return REMEDY_MASK_PEER;
}

/* The fewer ranks it can go on with, the sooner it goes. Then the doubted, and the highest. */
static uint64_t claim_to_stay(struct heartbeat h, uint32_t rank)
{
	const uint64_t doubts =
		(h.beat & (HEARTBEAT_SHUNNED | HEARTBEAT_YIELDS)) / HEARTBEAT_SHUNNED;

	return (4 * (uint64_t)h.members - doubts) * FERRY_MAX_RANKS - rank;
}

struct peer_health *blame_discord(const struct snapshot *s, struct heartbeat own)
{
	uint64_t least = claim_to_stay(own, s->self.rank);
	struct peer_health *loser = NULL;

	for_each_peer (peer, s) {
		const struct heartbeat h = peer->heartbeat;

		/* It may yet turn out to be the cause of the others' difference. */
		if (peer->has_come && !(h.beat & HEARTBEAT_PLEDGES))
			return NULL;
		if (peer->has_come && h.digest != own.digest &&
		    claim_to_stay(h, peer->rank) < least) {
			least = claim_to_stay(h, peer->rank);
			loser = peer;
		}
	}
	return loser;
}
