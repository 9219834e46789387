/* SPDX-License-Identifier: MIT */
/*
 * A group's profile: the counters that its kernels and endpoints keep, for the caller and in a
 * file.
 */
#ifndef FERRY_PROFILE_PROFILE_H
#define FERRY_PROFILE_PROFILE_H

#include "fabric/endpoint.h"
#include "proto/device.h"
#include "proto/host_info.h"

/* What the pointers lead to must outlive the profile. */
struct profile_opts {
	const struct log *log;
	const char *folder; /* or empty, for no file */
	struct device *device;
	uint64_t group_id;
	uint32_t rank, ranks, rails;
	const struct host_info *host; /* this rank's */
	struct endpoint *const *endpoints;
};

struct profile;

/* Gives the counters for the kernels. Close it even if this fails. Closing accepts NULL. */
int profile_open(const struct profile_opts *opts, struct counters **counters, struct profile **out);
void profile_close(struct profile *p);

/* Fills the outputs, and the arrays that are given. */
int profile_read(struct profile *p, struct ferry_profile *out);

enum ferry_operation operation_of(const struct kernel_args *args);

/* A call's entry among the counters. */
struct ferry_calls *profile_entry(const struct kernel_args *args);

/* ranges.c: the ranges that NVIDIA's tools show. */
void range_begin(const struct kernel_args *args);
void range_end(void);

#endif
