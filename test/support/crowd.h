/* SPDX-License-Identifier: MIT */
/*
 * A group whose ranks are processes that come and go. The test's body is their keeper, which is no
 * rank: it starts, stops and kills them. They have a folder for a store, and meet nobody.
 */
#ifndef FERRY_TEST_SUPPORT_CROWD_H
#define FERRY_TEST_SUPPORT_CROWD_H

#include "test/support/team.h"

#define CROWD_SECRET "known to these tests only"

enum {
	CROWD_PLACES = 8
};

/* All of its processes share it. */
struct crowd {
	uint32_t founders, capacity;
	uint32_t join_ms; /* the store's limit */
	pid_t pids[CROWD_PLACES];
	char folder[64];
	void *arg; /* as much shared memory as crowd_run() was asked for */
};

static inline struct crowd *crowd_of(const struct rank *r)
{
	return (struct crowd *)r->team->arg;
}

/* The team's `ranks` are the founders. `arg` is copied. It ends the processes that are left. */
void crowd_run(struct team team, struct crowd crowd, size_t arg_bytes,
	       void (*keeper)(struct rank *r));

/* ---- For the keeper ---- */

/* A founder's body begins with its group, and another's with none. */
void crowd_found(struct rank *keeper, void (*body)(struct rank *r));
void crowd_start(struct rank *keeper, uint32_t rank, void (*body)(struct rank *r));

/* Waits for one's end, after a signal unless that is 0. */
void crowd_end(struct rank *keeper, pid_t pid, int signal);

/* One turn of a wait for a rank, which must not crash. */
void crowd_pause(struct rank *keeper, uint32_t rank);

/* ---- For a rank ---- */

struct ferry_store crowd_store(const struct rank *r);
struct ferry_opts crowd_opts(struct rank *r);
int crowd_join(struct rank *r);
int crowd_admit(struct rank *r, uint32_t rank_bits);

/* A bit for each rank that is masked. */
uint32_t crowd_masked(struct rank *r);

#endif
