/* SPDX-License-Identifier: MIT */
#include "test/tools/nccl_host.h"
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int host_events = -1;

static int version;
static const struct nccl_profiler_v4 *v4;
static const struct nccl_profiler_v5 *v5;
static const struct nccl_profiler_v8 *v8;

static void need(bool holds, const char *what)
{
	if (holds)
		return;
	fprintf(stderr, "version %d of the plugin: %s failed\n", version, what);
	abort();
}

void host_load(int wanted)
{
	char program[PATH_MAX] = "", path[PATH_MAX + 32], symbol[32];
	const void *plugin;

	version = wanted;
	need(readlink("/proc/self/exe", program, sizeof(program) - 1) > 0, "readlink");
	snprintf(path, sizeof(path), "%s/libnccl-profiler-ferry.so", dirname(program));
	snprintf(symbol, sizeof(symbol), "ncclProfiler_v%d", version);
	plugin = dlsym(dlopen(path, RTLD_NOW), symbol);
	need(plugin, "dlsym");
	if (version == 4)
		v4 = plugin;
	else if (version == 8)
		v8 = plugin;
	else
		v5 = plugin;
}

void *host_init(uint64_t hash, int ranks, int rank)
{
	void *context = NULL;
	int err;

	if (v4)
		err = v4->init(&context, &host_events, NULL, hash, 1, ranks, rank, NULL);
	else if (v8)
		err = v8->init(&context, hash, &host_events, NULL, 1, ranks, rank, NULL, NULL);
	else
		err = v5->init(&context, hash, &host_events, NULL, 1, ranks, rank, NULL);
	need(!err, "init");
	return context;
}

void host_finalize(void *context)
{
	if (v4)
		need(!v4->finalize(context), "finalize");
	else if (v8)
		need(!v8->finalize(context), "finalize");
	else
		need(!v5->finalize(context), "finalize");
}

void *host_event(void *context, uint64_t type, void *parent, union nccl_details details)
{
	void *handle = NULL;

	if (v4) {
		struct nccl_event_v4 e;

		/* NCCL leaves the bytes after this short type as they were. */
		memset(&e, 0xff, sizeof(e));
		e.type = (uint8_t)type;
		e.parent = parent;
		e.details = details;
		need(!v4->start(context, &handle, &e) && !v4->stop(handle), "an event");
	} else if (v8) {
		struct nccl_event_v8 e = {type, parent, .details = details};

		need(!v8->start(context, &handle, &e) && !v8->stop(handle, NULL), "an event");
	} else {
		struct nccl_event_v5 e = {type, parent, .details = details};

		need(!v5->start(context, &handle, &e) && !v5->stop(handle), "an event");
	}
	return handle;
}

void host_state(void *handle, int state, const uint64_t *ns)
{
	if (v4)
		need(!v4->record(handle, state, ns), "a state");
	else if (v8 && ns)
		need(!v8->record(handle, state, &(struct nccl_state_v8){.ns = *ns}), "a state");
	else if (v8)
		need(!v8->record(handle, state, NULL), "a state");
	else
		need(!v5->record(handle, state, ns), "a state");
}
