/* SPDX-License-Identifier: MIT */
/*
 * Spoils what rank 0 gathers from the others at create: outcomes, peer infos and claims to NICs. It
 * stops before their addresses are used, since a spoilt address could be anybody's.
 */
#include "plan/window_plan.h"
#include "setup/rails.h"
#include "test/fuzz/fuzz.h"
#include <string.h>

enum {
	MOST_RANKS = 16
};

struct input {
	uint32_t ranks;
	const uint8_t *data;
	size_t bytes;
	int gathers;
};

static void records_make(const struct input *in, const void *mine, void *all, size_t bytes)
{
	for (uint32_t rank = 0; rank < in->ranks; rank++)
		memcpy((char *)all + rank * bytes, mine, bytes);
	spoil((char *)all + bytes, (in->ranks - 1) * bytes, in->data, in->bytes);
}

static int gather_once(const void *mine, void *all, size_t bytes, void *context)
{
	struct input *in = context;

	records_make(in, mine, all, bytes);
	return in->gathers++;
}

static void outcomes_try(struct input *in)
{
	struct ferry_opts opts = {
		sizeof(opts), 0, in->ranks, FERRY_DEVICE_CPU, .allgather = gather_once,
		.context = in};
	struct ferry_group *group = NULL;
	int err = ferry_group_create(&opts, &group);

	HOLDS(err < 0 && err > -4096 && !group);
}

static void links_check(const struct rank_map *map)
{
	HOLDS(map->local_rank < map->local_ranks && map->node < map->nodes &&
	      map->links <= map->most_links);
	for (uint32_t link = 0; link < map->links; link++)
		HOLDS(map->places[map->peers[link]].node != map->node &&
		      map->back_links[link] < map->most_links);
}

static void peer_infos_try(const struct input *in, uint32_t bits)
{
	static struct config config;
	static struct rank_map map;
	const struct device device = {.id = FERRY_DEVICE_CPU, .sms = 1};
	struct window_request request = {.rails = 1};
	struct peer_info mine = {0}, all[MOST_RANKS];
	struct placement placement;
	struct window_plan plan;

	config.opts = (struct ferry_opts){.ranks = in->ranks,
					  .capacity = in->ranks,
					  .ranks_per_node = bits / 2,
					  .masks = bits % 2};
	HOLDS(!settings_read(&config.settings, &config.opts));
	request.budget_bytes = config.settings.number[SET_WINDOW_BYTES];
	peer_info_fill(&config, &device, &mine);
	records_make(in, &mine, all, sizeof(mine));
	for (uint32_t rank = 0; rank < in->ranks; rank++)
		all[rank].rank ^= rank;
	if (peer_infos_read(&config, &device, all, &map, &placement))
		return;
	HOLDS(!window_plan_make(&map, request, &plan) &&
	      window_plan_bytes(&plan) <= OR_DEFAULT(request.budget_bytes, DEFAULT_WINDOW_BYTES));
	links_check(&map);
}

static void claims_try(const struct input *in)
{
	static hwloc_topology_t topo;
	struct claim mine = {.nics = 0x5a}, all[MOST_RANKS];
	const struct claims claims = {all, in->ranks};
	struct rail_place places[MAX_RAILS];
	uint32_t rails;

	HOLDS(topo || !topo_open("", &topo));
	records_make(in, &mine, all, sizeof(mine));
	rails = topo_rails(claims, MAX_RAILS);
	HOLDS(rails && rails <= MAX_RAILS);
	HOLDS(!topo_deal(claims, 0, hwloc_topology_get_topology_cpuset(topo), rails, places));
	HOLDS(!topo_lease_cores(topo, "ferry-fuzz", claims, 0, rails, places));
	for (uint32_t rail = 0; rail < rails; rail++)
		HOLDS(mine.nics >> places[rail].nic & 1 && !hwloc_bitmap_iszero(places[rail].cpus));
	topo_places_free(places, rails);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	struct input in;

	if (!bytes)
		return 0;
	in = (struct input){2 + *data % 16 % (MOST_RANKS - 1), data + 1, bytes - 1, 0};
	outcomes_try(&in);
	peer_infos_try(&in, *data / 16);
	claims_try(&in);
	return 0;
}
