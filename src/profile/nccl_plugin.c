/* SPDX-License-Identifier: MIT */
/*
 * A profiler plugin for NCCL, in each version of its interface. NCCL takes the newest that it
 * knows, so the version also tells what that NCCL can report.
 *
 * Nothing here returns an error: after an init that fails, NCCL 2.28 and later crash at a destroy.
 */
#include "profile/nccl_profile.h"

#define EXPORTED __attribute__((visibility("default")))

static int init(int version, void **context, uint64_t hash, int *events, int ranks, int rank)
{
	*context = communicator_add(version, events, hash, ranks, rank);
	return 0;
}

static int finalize(void *context)
{
	communicator_drop(context);
	return 0;
}

/* ---- Version 4 ---- */

static int init_v4(void **context, int *events, const char *name, uint64_t hash, int nodes,
		   int ranks, int rank, void *logger)
{
	(void)name, (void)nodes, (void)logger;
	return init(4, context, hash, events, ranks, rank);
}

static int start_v4(void *context, void **handle, const struct nccl_event_v4 *e)
{
	void *parent = e->parent;

	/* Here a collective's parent is its launch, and not the program's call. */
	if (e->type == EVENT_COLLECTIVE)
		parent = NULL;
	*handle = event_start(context, e->type, parent, &e->details);
	return 0;
}

/* The host's events end before the GPU's begin, and a channel's end comes as a state. */
static int stop_v4(void *handle)
{
	(void)handle;
	return 0;
}

static int record_v4(void *handle, int state, const uint64_t *ns)
{
	if (state == STATE_CHANNEL_END && ns)
		channel_end(handle, *ns);
	return 0;
}

EXPORTED const struct nccl_profiler_v4 ncclProfiler_v4 = {
	"ferry", init_v4, start_v4, stop_v4, record_v4, finalize,
};

/* ---- Versions 5 to 7 ---- */

static int init_v5(void **context, uint64_t hash, int *events, const char *name, int nodes,
		   int ranks, int rank, void *logger)
{
	(void)name, (void)nodes, (void)logger;
	return init(5, context, hash, events, ranks, rank);
}

static int init_v6(void **context, uint64_t hash, int *events, const char *name, int nodes,
		   int ranks, int rank, void *logger)
{
	(void)name, (void)nodes, (void)logger;
	return init(6, context, hash, events, ranks, rank);
}

static int init_v7(void **context, uint64_t hash, int *events, const char *name, int nodes,
		   int ranks, int rank, void *logger)
{
	(void)name, (void)nodes, (void)logger;
	return init(7, context, hash, events, ranks, rank);
}

static void *handle_v5(void *context, uint64_t type, void *parent, const union nccl_details *d)
{
	/* A point belongs to its launch, while its parent is the program's call. */
	if (type == EVENT_POINT)
		parent = d->point.group;
	return event_start(context, type, parent, d);
}

static int start_v5(void *context, void **handle, const struct nccl_event_v5 *e)
{
	*handle = handle_v5(context, e->type, e->parent, &e->details);
	return 0;
}

EXPORTED const struct nccl_profiler_v5 ncclProfiler_v5 = {
	"ferry", init_v5, start_v5, stop_v4, record_v4, finalize,
};

EXPORTED const struct nccl_profiler_v5 ncclProfiler_v6 = {
	"ferry", init_v6, start_v5, stop_v4, record_v4, finalize,
};

EXPORTED const struct nccl_profiler_v5 ncclProfiler_v7 = {
	"ferry", init_v7, start_v5, stop_v4, record_v4, finalize,
};

/* ---- Version 8 ---- */

/* The config stays as it came, so NCCL reads no CPU clock for the plugin. */
static int init_v8(void **context, uint64_t hash, int *events, const char *name, int nodes,
		   int ranks, int rank, void *logger, void *config)
{
	(void)name, (void)nodes, (void)logger, (void)config;
	return init(8, context, hash, events, ranks, rank);
}

static int start_v8(void *context, void **handle, const struct nccl_event_v8 *e)
{
	*handle = handle_v5(context, e->type, e->parent, &e->details);
	return 0;
}

static int stop_v8(void *handle, const struct nccl_event_v8 *e)
{
	(void)e;
	return stop_v4(handle);
}

static int record_v8(void *handle, int state, const struct nccl_state_v8 *arguments)
{
	if (!arguments)
		return 0;
	return record_v4(handle, state, &arguments->ns);
}

EXPORTED const struct nccl_profiler_v8 ncclProfiler_v8 = {
	"ferry", init_v8, start_v8, stop_v8, record_v8, finalize,
};
