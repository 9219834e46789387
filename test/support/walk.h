/* SPDX-License-Identifier: MIT */
/*
 * A seeded walk: node layouts, shapes, registered arrays, call orders and delays, in windows so
 * small that most calls take rounds. Every call that ends well is checked, element by element.
 */
#ifndef FERRY_TEST_SUPPORT_WALK_H
#define FERRY_TEST_SUPPORT_WALK_H

#include "test/support/survivors.h"

enum {
	MOST_RANKS = 8, /* that team_draw() gives */
	MOST_WALKERS = 20,
	TRIPS = 3,
};

struct leg {
	struct round_trip round_trip;
	struct survivors survivors; /* with masks */
	bool combines;		    /* next, or now */
	uint32_t call;		    /* or 0 */
};

struct walk {
	uint64_t state, own;   /* all ranks' dice, and this rank's */
	uint64_t moves, trips; /* that have ended */
	bool brisk;	       /* few tokens, and no delays */
	struct leg legs[TRIPS];
};

#define each_seed(seed, first, count)                                                              \
	for (uint64_t seed = team_number("TEST_SEED", first),                                      \
		      end = (seed) + team_number("TEST_SEEDS", count);                             \
	     (seed) < end; (seed)++)

static inline bool one_in(uint64_t *state, uint32_t n)
{
	return !random_below(state, n);
}

/* `nodes` must outlive the team. */
struct team team_draw(uint64_t *state, uint32_t least_ranks, bool masks,
		      uint32_t nodes[MOST_RANKS]);

/* Collective. */
void walk_open(struct rank *r, struct walk *w, uint64_t seed, bool brisk);
void walk_close(struct rank *r, struct walk *w);

/* With no call open: brings ranks that have made different moves to the same new start. */
void walk_restart(struct walk *w, uint64_t seed);

/* One call or half, or all that are needed to end every trip. Both return ferry's error. */
int walk_move(struct rank *r, struct walk *w);
int walk_finish(struct rank *r, struct walk *w);

/* An excluded rank can only end its open calls. */
void walk_give_up(struct rank *r, struct walk *w);

#endif
