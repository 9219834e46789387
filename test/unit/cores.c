/* SPDX-License-Identifier: MIT */
/* The cores that groups get, by create's own stages, on a machine of two packages of 24 cores. */
#include "setup/rails.h"
#include "util/names.h"
#include <criterion/criterion.h>
#include <ferry.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	PACKAGE_CPUS = 48, /* two in a row make a core */
	RANKS = 4,
};

struct span {
	unsigned first, last;
};

struct group {
	struct config config[RANKS];
	struct rails rails[RANKS];
};

/* As for a group on every other GPU of a machine that has four on each package. */
static const struct span two_a_package[RANKS] = {{0, 47}, {0, 47}, {48, 95}, {48, 95}};

static unsigned first_cpu;

/* The CPUs have numbers that no real group, and no test that runs beside this one, leases. */
static void machine_describe(unsigned test)
{
	char text[1024] = "pack:2 core:24 pu:2(indexes=";

	first_cpu = 2000 + 1000 * test + (unsigned)getpid() % 10 * 100;
	for (unsigned cpu = 0; cpu < 2 * PACKAGE_CPUS; cpu++)
		text_add(text, sizeof(text), "%u,", first_cpu + cpu);
	text[strlen(text) - 1] = ')';
	setenv("HWLOC_SYNTHETIC", text, 1);
	setenv("FERRY_SOCKET_IFNAME", "lo", 1);
	unsetenv("FERRY_TOPO_FILE");
}

TestSuite(cores, .timeout = 120);

static int surveys_gather(const void *mine, void *all, size_t bytes, void *group)
{
	const struct group *g = group;

	for (uint32_t rank = 0; rank < RANKS; rank++) {
		const void *part =
			bytes == WORD_BYTES && !strcmp(mine, "tcp") ? mine : &g->rails[rank].claim;

		memcpy((char *)all + rank * bytes, part, bytes);
	}
	return 0;
}

/* Returns NULL if it fails, since a forked child cannot use Criterion. */
static struct group *group_open(const struct span masks[RANKS])
{
	const struct device device = {.id = FERRY_DEVICE_CPU};
	const struct placement placement = {.machines = 1};
	struct group *g = calloc(1, sizeof(*g));
	int err = !g;

	for (uint32_t rank = 0; !err && rank < RANKS; rank++) {
		struct config *config = &g->config[rank];
		char cpus[32];

		config->opts = (struct ferry_opts){.rank = rank,
						   .ranks = RANKS,
						   .provider = "tcp",
						   .allgather = surveys_gather,
						   .context = g};
		snprintf(cpus, sizeof(cpus), "%u-%u", first_cpu + masks[rank].first,
			 first_cpu + masks[rank].last);
		err = settings_read(&config->settings, &config->opts) ||
		      settings_put(&config->settings, SET_PROXY_CPUS, cpus) ||
		      rails_survey(&g->rails[rank], config, &device, &placement);
	}
	for (uint32_t rank = 0; !err && rank < RANKS; rank++) {
		struct claim *all = NULL;

		err = rails_gather(&g->rails[rank], &g->config[rank], &all);
		g->rails[rank].count = topo_rails((struct claims){all, RANKS}, MAX_RAILS);
		if (!err)
			err = rails_choose(&g->rails[rank], &g->config[rank], &device, &placement,
					   (struct claims){all, RANKS});
		free(all);
	}
	if (!err)
		return g;
	free(g);
	return NULL;
}

static void group_close(struct group *g)
{
	for (uint32_t rank = 0; rank < RANKS; rank++)
		rails_close(&g->rails[rank]);
	free(g);
}

/* A bit for each core that has a proxy to itself. No two of the group's may have the same. */
static uint64_t cores_of(const struct group *g)
{
	uint64_t cores = 0;

	cr_assert(g, "%s", ferry_last_error());
	for (const struct rails *rails = g->rails; rails < g->rails + RANKS; rails++) {
		for (uint32_t rail = 0; rail < rails->count; rail++) {
			hwloc_const_bitmap_t cpus = rails->places[rail].cpus;
			unsigned core = ((unsigned)hwloc_bitmap_first(cpus) - first_cpu) / 2;

			if (hwloc_bitmap_isequal(cpus, rails->cpus))
				continue;
			cr_assert(hwloc_bitmap_isincluded(cpus, rails->cpus));
			cr_assert_leq(hwloc_bitmap_weight(cpus), 2);
			cr_assert(!(cores >> core & 1), "two proxies have core %u", core);
			cores |= UINT64_C(1) << core;
		}
	}
	return cores;
}

static uint64_t cores_now(const struct span masks[RANKS])
{
	struct group *g = group_open(masks);
	uint64_t cores = cores_of(g);

	group_close(g);
	return cores;
}

Test(cores, groups_of_one_process_share_none_until_all_are_taken)
{
	struct group *groups[4];
	uint64_t taken = 0;

	machine_describe(0);
	for (int i = 0; i < 4; i++) {
		groups[i] = group_open(two_a_package);
		cr_assert_eq(cores_of(groups[i]) & taken, 0);
		taken |= cores_of(groups[i]);
		cr_assert_eq(__builtin_popcountll(taken), MIN(16 * (i + 1), 48));
	}
	for (int i = 0; i < 4; i++)
		group_close(groups[i]);
}

Test(cores, overlapping_masks_share_none)
{
	static const struct span masks[RANKS] = {{0, 95}, {48, 95}, {72, 95}, {2, 95}};

	machine_describe(1);
	cr_assert_eq(__builtin_popcountll(cores_now(masks)), 16);
}

Test(cores, masks_on_the_two_threads_of_a_core_share_none)
{
	static const struct span masks[RANKS] = {{0, 46}, {1, 47}, {48, 94}, {49, 95}};

	machine_describe(2);
	cr_assert_eq(__builtin_popcountll(cores_now(masks)), 16);
}

/* Leaves a child that has started, and that lives as long as the test's process. */
static bool child_start(const int life[2])
{
	int ready[2];
	char byte;

	if (pipe(ready))
		return false;
	if (fork())
		return !close(ready[1]) && !read(ready[0], &byte, 1);
	close(ready[1]);
	close(life[1]);
	_exit((int)read(life[0], &byte, 1));
}

Test(cores, a_destroyed_group_frees_them_though_its_process_has_forked)
{
	struct group *g;
	uint64_t cores;
	int life[2];

	machine_describe(3);
	g = group_open(two_a_package);
	cores = cores_of(g);
	cr_assert(!pipe(life) && child_start(life));
	cr_assert_eq(cores_now(two_a_package) & cores, 0);
	group_close(g);
	cr_assert_eq(cores_now(two_a_package), cores);
}

Test(cores, another_process_keeps_them_until_it_is_killed_though_its_child_lives)
{
	int life[2], ready[2];
	uint64_t cores;
	pid_t other;
	char byte;

	machine_describe(4);
	cores = cores_now(two_a_package);
	cr_assert(!pipe(life) && !pipe(ready));
	other = fork();
	if (!other) {
		if (!group_open(two_a_package) || !child_start(life) || write(ready[1], "", 1) != 1)
			_exit(1);
		close(life[1]);
		_exit((int)read(life[0], &byte, 1));
	}
	close(ready[1]);
	cr_assert(other > 0 && read(ready[0], &byte, 1) == 1);
	cr_assert_eq(__builtin_popcountll(cores_now(two_a_package) & ~cores), 16);
	cr_assert(!kill(other, SIGKILL) && waitpid(other, NULL, 0) == other);
	cr_assert_eq(cores_now(two_a_package), cores);
}
