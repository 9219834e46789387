/* SPDX-License-Identifier: MIT */
/*
 * Whom to blame, as pure functions of what a watchdog knows at one tick.
 *
 * A rank that shows itself to be waiting too is excused: at the end of that chain is one that is
 * silent or late, and whoever awaits it will say so. The depths in the heartbeats tell a chain from
 * a cycle, in which they count up to their limit.
 */
#ifndef FERRY_HEALTH_BLAME_H
#define FERRY_HEALTH_BLAME_H

#include "proto/host_ctrl.h"

/* A rank whose heartbeat this one can hear: by a link, or in a window that both map. */
struct peer_health {
	uint32_t rank, link;
	const struct host_ctrl *ctrl; /* NULL if it is heard by its link */

	struct heartbeat heartbeat; /* the latest by any rail */
	struct {
		struct heartbeat heartbeat;
		uint64_t heard_ns;
		uint64_t silent_ns; /* for which it has been asked in vain */
	} rails[MAX_RAILS];
	uint32_t worst_rail; /* the one that was heard longest ago */
	uint64_t excused_ns; /* when it was last known to wait for another */

	/* This rank's longest wait for it, or 0. */
	uint64_t waited_ns;
	enum fault_code waited_for;

	/* With masks. */
	bool is_vacant;
	bool is_member;	 /* of the view, or since a reset a candidate for the next */
	bool is_new;	 /* the two have never been in a view together */
	bool was_masked; /* as the reset began */
	bool has_come;	 /* to the vote that is open */
	bool is_accused; /* by another rank */
	bool excludes;	 /* it masked this rank before this one masked it */

	uint64_t progress[CHANNELS], lags_since_ns; /* of a local peer */
	bool ended;	     /* as a rank of its node has seen, or by its farewell */
	uint32_t vain_ticks; /* since then, in which a wait for it went on */
	uint64_t vain_ns;    /* that wait, at the last of them */
};

struct snapshot {
	uint32_t nodes;
	bool masks;
	uint64_t now_ns, timeout_ns;
	uint64_t changed_ns;	 /* the membership, last */
	struct peer_health self; /* as its own NICs return it */
	struct peer_health *peers;
	uint32_t peer_count;
};

#define for_each_peer(peer, snapshot)                                                              \
	for (struct peer_health * (peer) = (snapshot)->peers;                                      \
	     (peer) < (snapshot)->peers + (snapshot)->peer_count; (peer)++)

static inline uint64_t peer_silence_ns(const struct peer_health *peer)
{
	return peer->rails[peer->worst_rail].silent_ns;
}

/* How far a peer is from a rank that waits for nobody; 0 if it is one, or is silent. */
uint32_t blame_peer_depth(const struct snapshot *s, const struct peer_health *peer);

/* The same for this rank, for its next heartbeat. */
uint32_t blame_own_depth(const struct snapshot *s);

/* For how long a NIC that used to return this rank's own heartbeats has not. */
uint64_t blame_own_silence_ns(const struct snapshot *s);

/* What to say of a peer that this rank gives up. */
struct fault blame_peer(const struct snapshot *s, const struct peer_health *peer);

/* A wait that has lasted too long. The fault's code is FAULT_NONE if there is none. */
struct fault blame_waits(const struct snapshot *s);

/* A write fails if either end has. It is unknown which, until its target answers or does not. */
struct failed_write {
	struct fault fault; /* which blames this rank; FAULT_NONE if there is no such write */
	uint64_t since_ns;
	uint32_t answers;
};

/* Its fault with the right culprit, or FAULT_NONE if it is too soon to say. */
struct fault blame_write(const struct snapshot *s, const struct failed_write *write);

enum remedy {
	REMEDY_FAIL_GROUP,
	REMEDY_EXCLUDE_SELF,
	REMEDY_MASK_PEER,
};

/* For a fault of blame_waits(). With masks the group goes on, unless no one peer is at fault. */
enum remedy blame_remedy(const struct snapshot *s, const struct fault *fault);

/*
 * Ranks that all answer may pledge different views, as when two of them have parted. Of the members
 * whose pledge is not `own`, this is the one that is to go; or NULL if that is for others to do.
 */
struct peer_health *blame_discord(const struct snapshot *s, struct heartbeat own);

#endif
