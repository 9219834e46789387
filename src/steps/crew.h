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

/* From the other end, so that a GPU runs it beside a short each_lane(), not after it. */
#define each_last_lane(i, n)                                                                       \
	ROLLED                                                                                     \
	for (uint32_t i = LANES - 1 - lane(); (i) < (n); (i) += LANES)

#define SKIPPED UINT64_MAX

enum {
	STAMP_NS = 1000000,	     /* a shorter wait is not shown to the watch */
	LONGEST_STEP_NS = 100000000, /* between two checks; more means that the rank was stopped */
	UNWATCHED_NS = 1000000000,
};

/* The memory that a crew's lanes share. Nothing in the union outlives an item. */
struct desk {
	uint64_t round, turn; /* the channel's, as the call began */
	uint64_t ticket[2], planned, value;
	uint32_t mask, most_tokens, overflow;
	union {
		struct {
			uint32_t tokens[MARKS]; /* of each rank, then of each expert */
			uint16_t expert[BATCH_TERMS];
		} count;
		uint64_t partial[MAX_LANES];
		bool absent[FERRY_MAX_RANKS]; /* the masks, at one moment */
		struct {
			struct batch batch;
			struct cell cell[BATCH_TERMS];
			uint16_t expert[BATCH_TERMS];
			uint32_t entry[MAX_SPAN], row[MAX_SPAN];
			uint32_t own_slots[MAX_SPAN], last_slots[MAX_SPAN];
		} rows;
	};
	uint64_t began; /* for the profile */
};

/* Each lane has its own copy, and all copies are equal. */
struct crew {
	const struct call *call;
	struct desk *desk;
	uint32_t room;	 /* 1 + this call's rounds that everyone is known to have consumed */
	uint32_t chunks; /* the most of any rank */
	bool counted, planned, odd;
};

STEP char *near_window(const struct view *v, uint32_t local)
{
	return v->near + local * v->near_bytes;
}

STEP char *far_window(const struct view *v, uint32_t local)
{
	return v->far + local * v->far_layout.bytes;
}

STEP struct mail *own_mail(const struct view *v)
{
	return (struct mail *)far_window(v, v->local);
}

STEP struct control *control_of(const struct view *v, uint32_t local)
{
	return (struct control *)near_window(v, local);
}

STEP struct channel *channel_of(const struct call *k)
{
	return &control_of(&k->view, k->view.local)->channel[k->channel];
}

/* Any one lane. A mask may be set at any moment of a call, and then stays. */
STEP bool is_masked(const struct view *v, uint32_t rank)
{
	return IN_FULL(v->masks) && flag_get(&v->masks[rank]);
}

STEP bool crew_masked(const struct view *v, uint32_t rank)
{
	return IN_FULL(v->masks) && crew_count(!lane() && is_masked(v, rank));
}

/* Any one lane: fails the group, unless it has failed already. Returns false. */
RARE bool fail(const struct view *v, enum fault_code code, uint32_t who, uint32_t field,
	       int64_t got, int64_t want)
{
	struct fault f = {got,
			  who,
			  (uint32_t)want,
			  (uint16_t)v->rank,
			  (uint8_t)code,
			  (uint8_t)field,
			  CAUSE_UNKNOWN,
			  0};

	if (counter_add(&control_of(v, v->local)->failed, 1))
		return false;
	own_mail(v)->fault = f;
	/* Pairs with the acquire in fault_find(). */
	flag_set(&own_mail(v)->faulted, 1);
	return false;
}

/* The profile counts a launch's longest wait. A view is the start of its call. */
STEP void wait_note(const struct view *v, uint64_t ns)
{
	uint64_t longest_ns = counter_raise(&v->ledger->longest_wait_ns, ns);

	if (ns > longest_ns)
		counter_post(&((const struct call *)v)->entry->wait_ns, ns - longest_ns);
}

/* Brings the status of a node without proxies up to date, for the ranks that are not running too.
 */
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
RARE uint64_t wait_long(const struct view *v, const uint64_t *flag, uint64_t want,
			enum fault_code code, uint32_t who)
{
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
			wait_note(v, clock_ns() - began_ns);
		if (spins % SPINS_PER_CHECK)
			continue;
		if (flag_get(&control_of(v, v->local)->failed) || flag_get(&mail->abort))
			return fail(v, FAULT_ABORTED, 0, 0, 0, 0);
		if (peer && IN_FULL(v->masks) && flag_get(&regard->masked)) {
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

/* The last lane draws it while the first may still be raising a flag. A barrier must follow. */
STEP void ticket_draw(struct crew *c)
{
	c->odd = !c->odd;
	if (lane() == LANES - 1)
		c->desk->ticket[c->odd] = counter_next(&channel_of(c->call)->ticket);
}

/* Ends an item, and draws the next. */
STEP void crew_next(struct crew *c)
{
	ticket_draw(c);
	crew_sync();
}

STEP uint64_t crew_ticket(const struct crew *c)
{
	return c->desk->ticket[c->odd];
}

/* Counts a finished part. True for the first lane of the crew that finishes the last. */
STEP bool lane_finishes(uint64_t *finished, uint32_t parts)
{
	crew_sync();
	if (lane() || parts == 1)
		return !lane();
	if (counter_add(finished, 1) + 1 != parts)
		return false;
	*finished = 0;
	return true;
}

/* The same for all lanes. Either then sees the work of all parts. */
STEP bool crew_finishes(uint64_t *finished, uint32_t parts)
{
	bool last = lane_finishes(finished, parts);

	return parts == 1 || crew_count(last);
}

RARE uint32_t quotient_long(uint64_t p, uint32_t n)
{
	return (uint32_t)(p / n);
}

/* As split(), for any p whose quotient has 32 bits. */
STEP struct split split_long(uint64_t p, struct divisor by)
{
	struct split s = split((uint32_t)p, by);

	if (p >= by.inverse) {
		s.whole = quotient_long(p, by.n);
		s.rest = (uint32_t)p - s.whole * by.n;
	}
	return s;
}

/* Counts on from `own`, around n. If all start from themselves, no two turn to the same at once. */
STEP uint32_t after(uint32_t own, uint32_t steps, uint32_t n)
{
	return own + steps - (own + steps < n ? 0 : n);
}

/* Walks a list of runs: true if item *i is among the next n, and otherwise skips them. */
STEP bool among(uint64_t *i, uint64_t n)
{
	if (*i < n)
		return true;
	*i -= n;
	return false;
}

#endif
