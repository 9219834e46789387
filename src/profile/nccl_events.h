/* SPDX-License-Identifier: MIT */
/* What the plugin uses of version 4 of NCCL's profiler interface, which came with NCCL 2.27. */
#ifndef FERRY_PROFILE_NCCL_EVENTS_H
#define FERRY_PROFILE_NCCL_EVENTS_H

#include <stddef.h>
#include <stdint.h>

enum {
	EVENT_GROUP = 1,
	EVENT_COLLECTIVE = 2,
	EVENT_POINT = 4,    /* a send or a receive; its parent is a group */
	EVENT_CHANNEL = 64, /* one block's work for its parent, reported by NCCL's proxy thread */
	STATE_CHANNEL_END = 22,
};

struct nccl_event {
	uint8_t type;
	void *parent;
	int rank;
	union {
		struct {
			uint64_t number;
			const char *name;
			const void *from, *to;
			size_t count;
			int root;
			const char *datatype;
		} collective;
		struct {
			const char *name;
			const void *at;
			const char *datatype;
			size_t count;
		} point;
		struct {
			uint8_t id;
			uint64_t ns; /* on the GPU's clock */
		} channel;
	};
};

/* Each returns an ncclResult_t. */
struct nccl_profiler {
	const char *name;
	int (*init)(void **context, int *events, const char *name, uint64_t hash, int nodes,
		    int ranks, int rank, void *logger);
	int (*start)(void *context, void **handle, const struct nccl_event *event);
	int (*stop)(void *handle);
	int (*record)(void *handle, int state, const uint64_t *ns);
	int (*finalize)(void *context);
};

#endif
