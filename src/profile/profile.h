/* SPDX-License-Identifier: MIT */
/* A group's profile, and the ranges that NVIDIA's tools show. */
#ifndef FERRY_PROFILE_PROFILE_H
#define FERRY_PROFILE_PROFILE_H

#include "api/group.h"

/* Whether the options or the variable ask for one. */
bool profile_is_wanted(const struct ferry_group *g);

/* Starts one if so. Closing accepts NULL. */
int profile_open(struct ferry_group *g);
void profile_close(struct profile *p);

/* Gives a call its entry in the counters. */
void profile_aim(struct kernel_args *k);

enum ferry_operation operation_of(const struct kernel_args *k);

/* ranges.c */
void range_begin(const struct kernel_args *k);
void range_end(void);

#endif
