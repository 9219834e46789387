/* SPDX-License-Identifier: MIT */
/*
 * NCCL's recent calls, and the totals of all. A handle is a number, so a late, repeated or NULL
 * one is harmless. The caller keeps threads apart.
 */
#ifndef FERRY_PROFILE_NCCL_CALLS_H
#define FERRY_PROFILE_NCCL_CALLS_H

#include <ferry.h>
#include <json.h>
#include <stdbool.h>

enum {
	NCCL_OPERATIONS = 10
};

struct nccl_totals {
	struct ferry_calls timed[NCCL_OPERATIONS][FERRY_SIZE_RANGES];
	struct ferry_calls untimed[NCCL_OPERATIONS][FERRY_SIZE_RANGES];
};

/* A new call, which counts once it has been given a collective or a point. */
void *call_new(void);

/* The call that the program has made, at its first launch. Any other launch is a new call. */
void *call_launch(void *made);

void call_set_collective(void *handle, const char *name, const char *datatype, size_t count);
void call_add_point(void *handle, const char *name, const char *datatype, size_t count);
void call_add_start(void *handle, uint64_t ns);
void call_add_end(void *handle, uint64_t ns);

void totals_copy(struct nccl_totals *copy);

/* The fields "operations" and "untimed". */
void totals_add(const struct nccl_totals *copy, struct json_object *root);

#endif
