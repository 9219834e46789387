/* SPDX-License-Identifier: MIT */
/* A checked round trip of one rank, in the shape that most tests start from. */
#ifndef FERRY_TEST_SUPPORT_ROUND_TRIP_H
#define FERRY_TEST_SUPPORT_ROUND_TRIP_H

#include "check/reference.h"
#include "test/support/team.h"

enum mode {
	DECODE,	 /* route fused; rows per expert, at a stride; ferry applies the weights */
	PREFILL, /* counts first; rows per rank, packed; the experts apply the weights */
};

#define each_mode(m) for (enum mode m = DECODE; (m) <= PREFILL; (m)++)

/* Zero gives 8 tokens a rank, of hidden 256, and top-2 of 8 experts. */
struct shape {
	uint32_t tokens, hidden, experts, topk;
	const uint32_t *each; /* [ranks] tokens, instead of `tokens` */
};

struct round_trip {
	struct job job;
	struct exchange x;
	enum routing routing;
};

/* Slot k of the n-th token picks expert n + k, with weight 1. Change the job, then open it. */
void round_trip_plan(struct rank *r, struct round_trip *t, enum mode mode, struct shape shape);

/* The same, but with random experts, weights and values, so that sums lose bits. */
void round_trip_plan_real(struct rank *r, struct round_trip *t, enum mode mode, struct shape shape);

void round_trip_choose(struct round_trip *t, int64_t id0,
		       int64_t id1); /* for every token; top-2 only */

/* These two are collective: on a shared GPU, nobody may launch while another allocates or frees. */
void round_trip_open(struct rank *r, struct round_trip *t);
void round_trip_close(struct rank *r, struct round_trip *t);

/*
 * Opens it so that the tokens keep the job's ids, but all that is expected lacks the slots that
 * `lose` sets to -1. Do not renew it.
 */
void round_trip_open_losing(struct rank *r, struct round_trip *t, void (*lose)(struct job *job));

/* For that: the slots that FERRY_DROP loses, if `rows` is a multiple of the alignment. */
void job_lose_overflow(struct job *job);

/*
 * Opens two trips that were planned alike. `fewer` loses some slots, and `whole`'s combine takes
 * its ids, weights and output: so run `whole`, and check the sums of `fewer`.
 */
void round_trip_open_with_late_drops(struct rank *r, struct round_trip *whole,
				     struct round_trip *fewer);

void round_trip_renew(struct round_trip *t); /* new values, in the same places */

/* Gives the route `own_topk`, and leaves only so many columns of the ids and weights. */
void round_trip_narrow(struct round_trip *t, uint32_t own_topk);

/* Reverses the order of each token's slots in an input. */
void round_trip_reverse_slots(struct round_trip *t, enum buffer_id id);

/* An output, on the host. The caller frees it. */
void *round_trip_read(struct round_trip *t, enum buffer_id id);

#define DISPATCH(r, t, call)                                                                       \
	CHECK(r, !exchange_dispatch(&(t)->x, (t)->routing, call), round_trip_problem(t))
#define COMBINE(r, t, call) OK(r, exchange_combine(&(t)->x, call))
#define DISPATCHED(r, t) CHECK(r, !exchange_check_dispatch(&(t)->x), round_trip_problem(t))
#define COMBINED(r, t) CHECK(r, !exchange_check_combine(&(t)->x), round_trip_problem(t))
const char *round_trip_problem(struct round_trip *t);

/* Tries a call with one field changed. */
#define SPOIL(part, field, value, call, code, words)                                               \
	do {                                                                                       \
		struct exchange bad = t->x;                                                        \
                                                                                                   \
		bad.part.field = (value);                                                          \
		REFUSED(r, call, code, words);                                                     \
	} while (0)

void round_trip_check(struct rank *r,
		      struct round_trip *t);		   /* both outputs, and the group's error */
void round_trip_run(struct rank *r, struct round_trip *t); /* dispatch, combine and check */
void round_trip_once(struct rank *r, struct round_trip *t); /* open, run and close */
void *round_trip_capture(struct rank *r,
			 struct round_trip *t); /* a graph of a dispatch and a combine */
void round_trip_default(struct rank *r);	/* the default shape, once in each mode */

/* These outputs are as a failed call leaves them. They are then made to differ from that. */
void round_trip_check_no_rows(struct rank *r, struct round_trip *t);
void round_trip_check_no_sums(struct rank *r, struct round_trip *t);

/* The combine's result is `gain` times the tokens, without asking the reference. Before a check. */
void round_trip_check_gain(struct rank *r, struct round_trip *t, float gain);

#endif
