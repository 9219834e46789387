/* SPDX-License-Identifier: MIT */
/* Plays NCCL to the profiler plugin, in one version of the interface. An error exits. */
#ifndef FERRY_TEST_TOOLS_NCCL_HOST_H
#define FERRY_TEST_TOOLS_NCCL_HOST_H

#include "profile/nccl_events.h"

/* NCCL's mask. */
extern int host_events;

void host_load(int version);

/* Returns the communicator's context. */
void *host_init(uint64_t hash, int ranks, int rank);
void host_finalize(void *context);

/* Starts an event and stops it at once, as NCCL does on the host. Returns its handle. */
void *host_event(void *context, uint64_t type, void *parent, union nccl_details details);

/* `ns` may be NULL. */
void host_state(void *handle, int state, const uint64_t *ns);

#endif
