/* SPDX-License-Identifier: MIT */
/*
 * What the plugin uses of NCCL's profiler interface. Version 4 came with NCCL 2.27, 5 with 2.28,
 * 6 with 2.29, 7 with 2.31 and 8 with 2.32. Each function returns an ncclResult_t.
 */
#ifndef FERRY_PROFILE_NCCL_EVENTS_H
#define FERRY_PROFILE_NCCL_EVENTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	EVENT_GROUP = 1 << 0,	   /* one launch; a graph's replay repeats it and its children */
	EVENT_COLLECTIVE = 1 << 1, /* a launch's collective */
	EVENT_POINT = 1 << 2,	   /* a launch's send or receive */
	EVENT_CHANNEL = 1 << 6,	   /* one block's work for its parent, from a thread of NCCL's */
	/* From version 5: the program's own calls, whatever runs them. */
	EVENT_GROUP_API = 1 << 8,
	EVENT_COLLECTIVE_API = 1 << 9,
	/* From version 6: a collective that copy engines run. */
	EVENT_COPY_ENGINE = 1 << 12,

	STATE_CHANNEL_END = 22,
};

union nccl_details {
	/* A copy-engine event agrees with this as far as `datatype`. */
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
		size_t count;
		const char *datatype;
		int root;
		void *stream;
		bool captured; /* by a graph, so not run now */
	} api;
	struct {
		const char *name;
		const void *at;
		const char *datatype;
		size_t count;
		int peer;
		uint8_t channels;
		void *group; /* from version 5; before that, it is the parent */
	} point;
	struct {
		uint8_t id;
		uint64_t ns; /* on the GPU's clock */
	} channel;
};

struct nccl_event_v4 {
	uint8_t type;
	void *parent;
	int rank;
	union nccl_details details;
};

/* Versions 6 and 7 only add types, and fields after those above. */
struct nccl_event_v5 {
	uint64_t type;
	void *parent;
	int rank;
	union nccl_details details;
};

struct nccl_event_v8 {
	uint64_t type;
	void *parent;
	int rank;
	uint64_t cpu_ns, cpu_error_ns;
	union nccl_details details;
};

struct nccl_state_v8 {
	uint64_t cpu_ns, cpu_error_ns;
	uint64_t ns;
};

struct nccl_profiler_v4 {
	const char *name;
	int (*init)(void **context, int *events, const char *name, uint64_t hash, int nodes,
		    int ranks, int rank, void *logger);
	int (*start)(void *context, void **handle, const struct nccl_event_v4 *event);
	int (*stop)(void *handle);
	int (*record)(void *handle, int state, const uint64_t *ns);
	int (*finalize)(void *context);
};

/* Also versions 6 and 7. */
struct nccl_profiler_v5 {
	const char *name;
	int (*init)(void **context, uint64_t hash, int *events, const char *name, int nodes,
		    int ranks, int rank, void *logger);
	int (*start)(void *context, void **handle, const struct nccl_event_v5 *event);
	int (*stop)(void *handle);
	int (*record)(void *handle, int state, const uint64_t *ns);
	int (*finalize)(void *context);
};

struct nccl_profiler_v8 {
	const char *name;
	int (*init)(void **context, uint64_t hash, int *events, const char *name, int nodes,
		    int ranks, int rank, void *logger, void *config);
	int (*start)(void *context, void **handle, const struct nccl_event_v8 *event);
	int (*stop)(void *handle, const struct nccl_event_v8 *event);
	int (*record)(void *handle, int state, const struct nccl_state_v8 *arguments);
	int (*finalize)(void *context);
};

#endif
