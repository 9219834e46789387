/* SPDX-License-Identifier: MIT */
/* Chooses a call's coops, and the parts into which they cut its chunks. */
#ifndef FERRY_PLAN_SCHEDULE_H
#define FERRY_PLAN_SCHEDULE_H

#include "proto/kernel_args.h"

/* What a call may use of its device. */
struct device_share {
	uint32_t sms, coops_per_sm, cache_bytes;
	struct in_place_bytes in_place;
};

/* For a call that has its chunks, and the halves of its first launch. */
struct schedule schedule_make(const struct kernel_args *args, struct device_share share);

#endif
