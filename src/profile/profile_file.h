/* SPDX-License-Identifier: MIT */
/* A profile's file. A thread replaces it every few seconds, and once more at the end or at exit. */
#ifndef FERRY_PROFILE_PROFILE_FILE_H
#define FERRY_PROFILE_PROFILE_FILE_H

#include "util/arith.h"
#include "util/exit.h"
#include "util/json.h"
#include "util/log.h"
#include <ferry.h>

struct profile_file {
	struct running running;

	/* The owner's. `fill` adds its fields to the file's object. */
	const struct log *log;
	const char *source;
	void (*fill)(struct profile_file *file, struct json_object *root);

	int folder;
	char name[128];
	uint64_t began_ns;
	time_t began;
	pthread_t thread;
	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool open, leaving, joined;
};

/* Makes the folder if need be, and writes SOURCE-NAME.json there. Closing accepts a zeroed one. */
int profile_file_open(struct profile_file *file, const char *folder, const char *name);
void profile_file_close(struct profile_file *file);

/* For `fill`: the list "operations", or another of that form. */
struct json_object *calls_json(const char *const *names, size_t n,
			       const struct ferry_calls (*calls)[FERRY_SIZE_RANGES]);

static inline uint32_t size_range(uint64_t bytes)
{
	uint32_t range = bytes ? 64 - (uint32_t)__builtin_clzll(bytes) : 0;

	return MIN(range, FERRY_SIZE_RANGES - 1);
}

#endif
