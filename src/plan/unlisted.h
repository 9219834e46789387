/* SPDX-License-Identifier: MIT */
/* Schedules for the calls that have no work list: a coop's work follows from its index. */
#ifndef FERRY_PLAN_UNLISTED_H
#define FERRY_PLAN_UNLISTED_H

#include "proto/kernel_args.h"

struct schedule lone_schedule(const struct kernel_args *args, uint32_t sms);

/* Adds to the schedule of the short chain, which the call may yet fall back on. */
void stamped_schedule(const struct kernel_args *args, struct schedule *s);

#endif
