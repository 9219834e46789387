/* SPDX-License-Identifier: MIT */
/* A process's profile of NCCL, in any version of the interface. Any thread may call; none fails. */
#ifndef FERRY_PROFILE_NCCL_PROFILE_H
#define FERRY_PROFILE_NCCL_PROFILE_H

#include "profile/nccl_events.h"

/* Returns the context. `events` is NCCL's mask for the whole process, and stays valid. */
void *communicator_add(int version, int *events, uint64_t hash, int ranks, int rank);
void communicator_drop(void *context);

/* Returns the handle, or NULL for an event that is of no further use. */
void *event_start(void *context, uint64_t type, void *parent, const union nccl_details *details);
void channel_end(void *handle, uint64_t ns);

#endif
