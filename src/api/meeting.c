/* SPDX-License-Identifier: MIT */
#include "api/meeting.h"
#include "health/presence.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/interrupt.h"
#include <stdio.h>

enum {
	STEP_BITS = 12,
	TEXT_BYTES = 200,
};

static_assert(FERRY_MAX_RANKS + 2 < 1 << STEP_BITS, "a call may meet once for each rank");

enum ending {
	ENDING_NONE,
	ENDING_HELD,
	ENDING_LATE,
	ENDING_GONE,
	ENDING_FAILED,
};

/* How the latest meeting ended. It is one word, so the first rank to change it decides for all. */
union verdict {
	uint64_t word;
	struct {
		uint64_t number : 48;
		uint64_t culprit : 12; /* a local rank */
		uint64_t ending : 3;
		uint64_t side : 1;
	};
};

struct report {
	struct meeting_note note;
	int32_t err;
	char text[TEXT_BYTES];
};

/* A rank's, in its host window. */
struct seat {
	uint64_t verdict; /* only local rank 0's is used */
	uint64_t arrived; /* at the meeting of this number; set after the report */
	/* By side. No meeting is held without a rank, so what it still reads is not overwritten. */
	struct report reports[2];
};

static_assert(sizeof(struct seat) <= sizeof(((struct host_ctrl *)0)->seat), "a seat fits");

static struct host_ctrl *ctrl_of(const struct meetings *m, uint32_t local_rank)
{
	const struct windows *w = &m->comm->windows;
	const uint32_t first = w->own - m->comm->heap.local_rank;

	return (struct host_ctrl *)(w->host + (first + local_rank) * w->plan.host.bytes);
}

static struct seat *seat_of(const struct meetings *m, uint32_t local_rank)
{
	return (struct seat *)ctrl_of(m, local_rank)->seat;
}

/* For the last meeting that was held. */
static const struct report *report_of(const struct meetings *m, uint32_t local_rank)
{
	return &seat_of(m, local_rank)->reports[!m->side];
}

const struct meeting_note *meeting_note_of(const struct meetings *m, uint32_t local_rank)
{
	return &report_of(m, local_rank)->note;
}

void meetings_begin(struct meetings *m, struct meeting_note note)
{
	m->number = ((m->number >> STEP_BITS) + 1) << STEP_BITS;
	m->note = note;
}

static void arrive(struct meetings *m, int err)
{
	struct seat *seat = seat_of(m, m->comm->heap.local_rank);
	struct report *report = &seat->reports[m->side];

	report->note = m->note;
	report->err = err;
	if (err)
		snprintf(report->text, sizeof(report->text), "%s", ferry_last_error());
	/* Pairs with the acquire in verdict_propose(): the report is complete. */
	__atomic_store_n(&seat->arrived, ++m->number, __ATOMIC_RELEASE);
}

static bool has_ended(const struct host_ctrl *peer)
{
	return heartbeat_ticks(heartbeat_load(&peer->heartbeat)) && presence_has_ended(peer);
}

/* How the meeting should end, as far as this rank can see now. */
static union verdict verdict_propose(const struct meetings *m, uint64_t deadline_ns)
{
	union verdict v = {.number = m->number, .ending = ENDING_HELD, .side = m->side};

	if (health_check_failure(m->health)) {
		v.ending = ENDING_FAILED;
		v.culprit = m->comm->heap.local_rank;
		return v;
	}
	for (uint32_t i = 0; i < m->comm->heap.local_ranks; i++) {
		if (__atomic_load_n(&seat_of(m, i)->arrived, __ATOMIC_ACQUIRE) >= m->number)
			continue;
		v.culprit = i;
		if (has_ended(ctrl_of(m, i))) {
			v.ending = ENDING_GONE;
			return v;
		}
		v.ending = clock_ns() < deadline_ns ? ENDING_NONE : ENDING_LATE;
	}
	if (v.ending == ENDING_HELD)
		v.side = !m->side;
	return v;
}

/* Returns this meeting's verdict, or that of a later one which was called off. */
static union verdict verdict_await(const struct meetings *m)
{
	const uint64_t deadline_ns = clock_ns() + m->comm->dev.timeout_ns;
	uint64_t *word = &seat_of(m, 0)->verdict;

	for (uint64_t polls = 0;; polls++) {
		/* Pairs with the exchange below, whose rank had seen every report. */
		union verdict seen = {__atomic_load_n(word, __ATOMIC_ACQUIRE)}, own;

		if (seen.number >= m->number)
			return seen;
		own = verdict_propose(m, deadline_ns);
		if (own.ending != ENDING_NONE) {
			__atomic_compare_exchange_n(word, &seen.word, own.word, false,
						    __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
			continue;
		}
		clock_idle(polls);
		/* A caller that wants to stop fails the group, which the next turn sees. */
		interrupt_poll();
	}
}

static int verdict_explain(const struct meetings *m, union verdict v)
{
	const uint32_t rank = meeting_rank_of(m, v.culprit);
	int err = health_check_failure(m->health);

	if (err)
		return err;
	if (v.ending == ENDING_FAILED)
		return error_set(ECANCELED, "the group has failed on rank %u", rank);
	if (v.ending == ENDING_GONE)
		return error_set(ETIMEDOUT, "rank %u did not come: it has died or left the group",
				 rank);
	return error_set(ETIMEDOUT,
			 "rank %u did not come within %u ms (FERRY_TIMEOUT_MS): all ranks must "
			 "allocate and free the same arrays",
			 rank, m->comm->config.opts.timeout_ms);
}

int meeting_attend(struct meetings *m, int err)
{
	union verdict v;

	arrive(m, err);
	v = verdict_await(m);
	if (v.side == m->side)
		return verdict_explain(m, v);
	m->side = v.side;
	for (uint32_t i = 0; i < m->comm->heap.local_ranks; i++) {
		const struct report *report = report_of(m, i);

		if (report->err)
			return error_set(-report->err, "rank %u: %.*s", meeting_rank_of(m, i),
					 TEXT_BYTES, report->text);
	}
	return 0;
}
