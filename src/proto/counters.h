/* SPDX-License-Identifier: MIT */
/* A rank's profile, which its kernels keep in its own memory. */
#ifndef FERRY_PROTO_COUNTERS_H
#define FERRY_PROTO_COUNTERS_H

#include "proto/base.h"

/* Added to the clock, so that a time which lacks a launch's start or end stands out. */
#define COUNTERS_EPOCH (UINT64_C(1) << 61)

struct counters {
	uint64_t began, longest_wait_ns; /* of the latest launch */
	alignas(LINE_BYTES) struct ferry_calls operations[FERRY_OPERATIONS][FERRY_SIZE_RANGES];
	uint64_t peer_rows[FERRY_MAX_RANKS], peer_bytes[FERRY_MAX_RANKS];
	uint64_t expert_rows[FERRY_MAX_EXPERTS];
};

#endif
