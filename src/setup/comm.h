/* SPDX-License-Identifier: MIT */
/* Ranks that have been connected: all that create builds before it starts a thread. */
#ifndef FERRY_SETUP_COMM_H
#define FERRY_SETUP_COMM_H

#include "proto/host_info.h"
#include "setup/charter.h"
#include "setup/heap.h"
#include "util/seal.h"

struct comm {
	struct config config;
	struct device *device;
	struct rank_map map;
	struct placement placement;
	struct rails rails;
	struct windows windows;
	struct heap heap;
	struct net net;
	struct host_info *hosts; /* [ranks] */
	struct dev_comm dev;
	uint64_t id;		 /* a random number that all its ranks know */
	struct rank_set present; /* the ranks that it has connected */
	struct peer_info info;	 /* this rank's */

	/* With a secret. */
	struct charter *charter;
	struct seal seal;
	struct window_files files;
	bool joins;
	uint32_t astray[MOST_SEATS]; /* by local rank: the last life that ran on another machine */
};

/*
 * Collective. `err` is this rank's failure so far, as in reading the settings, which the others
 * must hear of too. Where the settings demand what the fabric lacks, it fails with -ENODIRECT,
 * -ENOGPUNICS or -ENOIMMEDIATES, and says only what is lacking.
 */
int comm_open(const struct ferry_opts *opts, const struct settings *settings, int err,
	      struct comm **out);

/* Local: a comm that has only this rank, and the places and choices of the charter's group. */
int comm_join(const struct ferry_opts *opts, const struct settings *settings,
	      const struct charter *charter, struct comm **out);

/* Turns those three into the errors that users get, and passes any other on. */
int comm_error_for_user(int err);

/* Accepts NULL. */
void comm_close(struct comm *comm);

#endif
