/* SPDX-License-Identifier: MIT */
/* NCCL EP's groups for a team. GPU ranks are processes with a real communicator, in two nodes. */
#ifndef FERRY_TEST_SUPPORT_EP_TEAM_H
#define FERRY_TEST_SUPPORT_EP_TEAM_H

#include "check/ep.h"
#include "test/support/round_trip.h"

struct ep_round_trip {
	struct round_trip t;
	struct ep e;
	ncclEpGroupConfig_t config;
	ncclEpGroup_t group;
	int allocations; /* by the callbacks, and not yet freed */
	struct rank *r;
};

#define EP(r, call) CHECK(r, (call) == ncclSuccess, "see the warning above")

void ep_log_capture(void); /* as log_capture(), with the layer's reasons too */
void ep_team_run(struct team team, void (*body)(struct rank *r));
ncclComm_t ep_comm(struct rank *r);

/*
 * Uneven batches of real values. Change the job, then call ep_round_trip_shape(); then the config.
 */
void ep_round_trip_plan(struct rank *r, struct ep_round_trip *p);
void ep_round_trip_shape(struct ep_round_trip *p, enum ep_mode mode);

/* Opens the trip unless it is open, and makes the group and a handle that has had no update. */
void ep_round_trip_open(struct ep_round_trip *p, enum ep_mode mode);
void ep_round_trip_close(struct ep_round_trip *p);

/* A dispatch and a combine, both checked. */
void ep_round_trip_run(struct ep_round_trip *p);

#endif
