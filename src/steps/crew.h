/* SPDX-License-Identifier: MIT */
/*
 * A crew is LANES threads that work on one item at a time. This file gives it tickets, waits and
 * a way to fail. The device's lanes header and row operations come first.
 *
 * Unless it says otherwise, a step is called by all lanes and returns the same value to each:
 * false once the group has failed.
 */
#ifndef FERRY_STEPS_CREW_H
#define FERRY_STEPS_CREW_H

#include "steps/batch.h"

#define each_lane(i, n)                                                                            \
	ROLLED                                                                                     \
	for (uint32_t i = lane(); (i) < (n); (i) += LANES)

enum {
	EXPERT_BUCKETS = 256
};

/* The memory that a crew's lanes share. Nothing in it outlives an item. */
struct desk {
	uint64_t ticket, value;
	uint32_t mask, most_tokens, largest_section;
	union {
		struct {
			uint32_t rank_tokens[FERRY_MAX_RANKS];
			uint32_t bucket_tokens[EXPERT_BUCKETS];
			uint16_t expert[BATCH_TERMS];
		} count;
		uint64_t partial[MAX_LANES];
		struct {
			struct batch batch;
			union {
				uint64_t seat[BATCH_TERMS];
				struct cell cell[BATCH_TERMS];
			};
			uint16_t expert[BATCH_TERMS];
			uint32_t entry[MAX_SPAN], row[MAX_SPAN];
			uint32_t own_slots[MAX_SPAN], last_slots[MAX_SPAN];
		} rows;
	};
};

/* Each lane has its own copy, and all copies are equal. */
struct crew {
	const struct call *call;
	struct desk *desk;
	struct channel *channel;
	uint64_t round, turn; /* the channel's, as the call began */
	uint64_t room;	      /* rounds that everyone is known to have consumed */
	uint32_t chunks;      /* the most of any rank */
	bool counted, planned;
};

STEP char *near_window(const struct view *v, uint32_t local)
{
	return v->near + local * v->near_bytes;
}

STEP char *far_window(const struct view *v, uint32_t local)
{
	return v->far + local * v->far_layout.bytes;
}

STEP struct control *control_of(const struct view *v, uint32_t local)
{
	return (struct control *)near_window(v, local);
}

/* Any one lane: fails the group, unless it has failed already. Returns false. */
RARE bool fail(const struct view *v, enum fault_code code, uint32_t who, uint32_t field,
	       int64_t got, int64_t want)
{
	struct fault *f = &((struct mail *)far_window(v, v->local))->fault;

	if (counter_add(&control_of(v, v->local)->failed, 1))
		return false;
	f->who = who;
	f->field = field;
	f->got = got;
	f->want = want;
	/* Pairs with the acquire in fault_check(): the other fields are complete. */
	flag_set(&f->code, code);
	return false;
}

RARE uint64_t wait_long(const struct view *v, const uint64_t *flag, uint64_t want,
			enum fault_code code, uint32_t who)
{
	const struct mail *mail = (struct mail *)far_window(v, v->local);
	/* A wait on this rank's own work outlasts the wait behind it, which knows whom to name. */
	uint64_t limit_ns = code == FAULT_WAIT_SELF ? 2 * v->timeout_ns : v->timeout_ns;
	uint64_t began_ns = clock_ns();

	for (uint32_t spins = 1;; spins++) {
		uint64_t seen = flag_get(flag);

		if (seen >= want && v->wait_ns && code != FAULT_WAIT_SELF)
			counter_add(&v->wait_ns[who], clock_ns() - began_ns);
		if (seen >= want)
			return seen;
		lane_idle(spins);
		if (spins % SPINS_PER_CHECK)
			continue;
		if (flag_get(&control_of(v, v->local)->failed) || flag_get(&mail->abort))
			return fail(v, FAULT_ABORTED, 0, 0, 0, 0);
		if (clock_ns() - began_ns > limit_ns)
			return fail(v, code, who, 0, 0, 0);
	}
}

/*
 * Any one lane: waits until a flag reaches `want`, which is not 0, and returns its value, or 0 on
 * failure. The crew's next barrier passes on what the flag vouches for to the other lanes.
 */
STEP uint64_t wait_for(const struct crew *c, const uint64_t *flag, uint64_t want,
		       enum fault_code code, uint32_t who)
{
	uint64_t seen = flag_get(flag);

	return seen >= want ? seen : wait_long(&c->call->view, flag, want, code, who);
}

/* A barrier that tells whether every lane is still well. */
STEP bool crew_all(bool ok)
{
	return crew_count(!ok) == 0;
}

STEP bool crew_wait(const struct crew *c, const uint64_t *flag, uint64_t want, enum fault_code code,
		    uint32_t who)
{
	return crew_all(lane() || wait_for(c, flag, want, code, who));
}

/* The next item's number. Taking it also releases what the crew did for the last one. */
STEP uint64_t crew_ticket(const struct crew *c)
{
	crew_sync();
	if (!lane())
		c->desk->ticket = counter_add(&c->channel->ticket, 1);
	crew_sync();
	return c->desk->ticket;
}

/* Counts a finished part. True for the crew that finishes the last, which sees the work of all. */
STEP bool crew_finishes(uint64_t *finished, uint32_t parts)
{
	bool last = parts == 1;

	crew_sync();
	if (last)
		return true;
	if (!lane()) {
		last = counter_add(finished, 1) + 1 == parts;
		if (last)
			*finished = 0;
	}
	return crew_count(last) != 0;
}

/* Walks a list of runs: true if item *i is among the next n, and otherwise skips them. */
STEP bool among(uint64_t *i, uint64_t n)
{
	if (*i < n)
		return true;
	*i -= n;
	return false;
}

STEP uint32_t bits_below(uint32_t n)
{
	return (uint32_t)((UINT64_C(1) << n) - 1);
}

#endif
