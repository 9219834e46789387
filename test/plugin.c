/* SPDX-License-Identifier: MIT */
/* NCCL's profiler plugin, with events in the order that NCCL gives them. */
#include "profile/nccl_events.h"
#include "test/team.h"
#include <dlfcn.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const struct nccl_profiler *plugin;

static void plugin_load(void)
{
	char program[PATH_MAX] = "", path[PATH_MAX + 32];

	cr_assert_gt(readlink("/proc/self/exe", program, sizeof(program) - 1), 0);
	snprintf(path, sizeof(path), "%s/libnccl-profiler-ferry.so", dirname(program));
	plugin = dlsym(dlopen(path, RTLD_NOW), "ncclProfiler_v4");
	cr_assert(plugin, "%s", dlerror());
}

TestSuite(plugin, .init = plugin_load, .timeout = 60);

/* The host's events end at once, long before the GPU's begin. */
static void *event(struct nccl_event e)
{
	void *handle = NULL;

	plugin->start(NULL, &handle, &e);
	plugin->stop(handle);
	return handle;
}

static void channel_runs(void *parent, uint64_t from_ns, uint64_t to_ns)
{
	plugin->record(event((struct nccl_event){EVENT_CHANNEL, parent, .channel.ns = from_ns}),
		       STATE_CHANNEL_END, &to_ns);
}

static void events_come(struct rank *r)
{
	void *context, *group, *gathers[2], *points[3];
	int events = 0;

	CHECK(r, !plugin->init(&context, &events, "", 1, 1, 8, 5, NULL) && events & EVENT_CHANNEL,
	      "it was refused");
	group = event((struct nccl_event){.type = EVENT_GROUP});
	for (int i = 0; i < 2; i++)
		gathers[i] = event((struct nccl_event){EVENT_COLLECTIVE, group,
						       .collective = {.name = "AllGather",
								      .count = 600,
								      .datatype = "ncclBfloat16"}});
	group = event((struct nccl_event){.type = EVENT_GROUP});
	for (int i = 0; i < 3; i++)
		points[i] = event((struct nccl_event){
			EVENT_POINT, group,
			.point = {i ? "Send" : "Recv", NULL, "ncclFloat8e4m3", 100}});
	channel_runs(gathers[0], 1100, 1500);
	channel_runs(gathers[1], 2000, 2300);
	channel_runs(gathers[0], 1000, 1400);
	for (int i = 0; i < 3; i++)
		channel_runs(points[i], 3000 + i, 3040 + i);
	plugin->finalize(context);
	exit(0);
}

Test(plugin, a_call_lasts_from_its_first_channel_to_its_last_on_the_gpus_clock)
{
	char folder[] = "/tmp/ferry-test-XXXXXX", pattern[64];
	glob_t files;

	cr_assert(mkdtemp(folder) && !setenv("FERRY_PROFILE", folder, 1));
	team_run((struct team){.ranks = 1, .processes = true, .no_group = true}, events_come);
	snprintf(pattern, sizeof(pattern), "%s/nccl-5-*.json", folder);
	cr_assert(!glob(pattern, 0, NULL, &files) && files.gl_pathc == 1);
	cr_assert_eq(lines_count(*files.gl_pathv, "\"name\""), 2);
	cr_assert(lines_count(
		*files.gl_pathv,
		"\"AllGather\", \"from_bytes\": 1024, \"calls\": 2, \"bytes\": 2400, \"ns\": 800,"));
	cr_assert(lines_count(
		*files.gl_pathv,
		"\"SendRecv\", \"from_bytes\": 128, \"calls\": 1, \"bytes\": 200, \"ns\": 42,"));
	cr_assert(!unlink(*files.gl_pathv) && !rmdir(folder));
	globfree(&files);
}

Test(plugin, without_a_folder_it_asks_for_no_events)
{
	void *context;
	int events = -1;

	unsetenv("FERRY_PROFILE");
	cr_assert(freopen("/dev/null", "we", stderr));
	cr_assert(!plugin->init(&context, &events, "", 1, 1, 2, 0, NULL) && !events);
}
