/* SPDX-License-Identifier: MIT */
#include "setup/peer_info.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/hash.h"
#include "util/seal.h"
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const number_names[PEER_INFO_NUMBERS] = {
	"ranks",      "device (1 for a GPU)",
	"max_tokens", "hidden",
	"experts",    "topk",
	"masks",      "signals",
	"capacity",   "a hash of the secret",
};

/* Ranks can share memory if they have one kernel, and one network namespace to pass it through. */
static void machine_name(struct peer_info *mine)
{
	FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
	char host[65] = "";
	struct stat network = {0};

	if (file && !fgets(mine->boot, sizeof(mine->boot), file))
		mine->boot[0] = 0;
	if (file)
		fclose(file);
	gethostname(host, sizeof(host) - 1);
	stat("/proc/thread-self/ns/net", &network);
	snprintf(mine->machine, sizeof(mine->machine), "%s %s %ju", host, mine->boot,
		 (uintmax_t)network.st_ino);
}

void peer_info_fill(const struct config *config, const struct device *device,
		    struct peer_info *mine)
{
	const struct ferry_opts *o = &config->opts;
	const uint64_t numbers[PEER_INFO_NUMBERS] = {
		o->ranks,
		device_is_gpu(device),
		o->max_tokens,
		o->hidden,
		o->experts,
		o->topk,
		o->masks,
		o->signals,
		o->capacity,
		o->secret ? siphash(seal_from(o->secret).tag_key, "", 0) % UINT32_MAX + 1 : 0,
	};

	for (int i = 0; i < COMMON_SETTINGS; i++)
		memcpy(mine->settings[i], config->settings.text[i],
		       strlen(config->settings.text[i]));
	memcpy(mine->numbers, numbers, sizeof(numbers));
	mine->rank = o->rank;
	mine->node = o->node;
	mine->gpus = device->kin;
	machine_name(mine);
	memcpy(mine->gpu, device->uuid, sizeof(mine->gpu));
}

static const char *setting_text(const struct peer_info *info, int id)
{
	return *info->settings[id] ? info->settings[id] : "unset";
}

static int peer_info_compare(const struct peer_info *first, const struct peer_info *info,
			     uint32_t rank)
{
	if (info->rank != rank)
		return error_set(EINVAL, "the all-gather put rank %u in place %u", info->rank,
				 rank);
	for (int i = 0; i < COMMON_SETTINGS; i++)
		if (memcmp(info->settings[i], first->settings[i], WORD_BYTES) != 0)
			return error_set(EINVAL, "%s is %.32s on rank %u, but %.32s on rank 0",
					 setting_table[i].name, setting_text(info, i), rank,
					 setting_text(first, i));
	for (int i = 0; i < PEER_INFO_NUMBERS; i++)
		if (info->numbers[i] != first->numbers[i])
			return error_set(
				EINVAL, "%s is %" PRIu64 " on rank %u, but %" PRIu64 " on rank 0",
				number_names[i], info->numbers[i], rank, first->numbers[i]);
	return 0;
}

static uint32_t machine_of(const struct peer_info *all, uint32_t rank)
{
	uint32_t first = 0;

	while (memcmp(all[first].machine, all[rank].machine, sizeof(all->machine)) != 0)
		first++;
	return first;
}

/* Of the nodes that free places make: as asked, or else as the ranks' nodes or machine suggest. */
static uint32_t free_node_ranks(const struct config *config, const struct peer_info *all,
				const uint16_t *node_of)
{
	uint16_t sizes[FERRY_MAX_RANKS] = {0};
	uint32_t each = (uint32_t)config->settings.number[SET_RANKS_PER_NODE];

	for (uint32_t rank = 0; rank < config->opts.ranks; rank++)
		sizes[node_of[rank]]++;
	for (uint32_t node = 0; node < config->opts.ranks; node++)
		each = MAX(each, sizes[node]);
	if (sizes[0] == config->opts.ranks)
		each = MAX(each, all->gpus);
	return MIN(each, most_node_ranks(config));
}

static void map_make(const struct config *config, const struct peer_info *all, struct rank_map *map,
		     struct placement *placement)
{
	const struct ferry_opts *o = &config->opts;
	const struct rank_set *unreached[FERRY_MAX_RANKS];
	struct rank_site sites[FERRY_MAX_RANKS];
	uint16_t node_of[FERRY_MAX_RANKS];

	for (uint32_t rank = 0; rank < o->ranks; rank++) {
		sites[rank] = (struct rank_site){machine_of(all, rank), all[rank].node};
		unreached[rank] = &all[rank].reach.unreached;
		if (sites[rank].machine == rank)
			placement->machines++;
	}
	placement->machine = machine_of(all, o->rank);
	nodes_assign(sites, o->ranks, most_node_ranks(config), node_of);
	nodes_split(unreached, o->ranks, node_of);
	nodes_extend(o->ranks, o->capacity, free_node_ranks(config, all, node_of), node_of);
	/* The ranks of a node that is all free may run anywhere. */
	if (node_of[o->capacity - 1] != node_of[o->ranks - 1])
		placement->machines++;
	rank_map_make(map, o->rank, o->capacity, node_of, o->masks);
	if (o->signals)
		rank_map_link_all(map);
}

uint32_t route_key_of(const struct rank_map *map)
{
	uint32_t key = 0;

	for (uint32_t rank = 0; rank < map->ranks; rank++)
		key = hash_add(key + 1, map->places[rank].node);
	key = hash_add(key, map->rank);
	/* A route may lack ranks that only its own group has masked. */
	if (map->masks)
		key = hash_add(key, (uint32_t)clock_ns());
	return key;
}

static void gpus_compare(const struct device *device, const struct peer_info *all, uint32_t ranks,
			 const struct rank_map *map, struct placement *placement)
{
	for (uint32_t rank = 0; rank < ranks; rank++) {
		bool same_gpu = !memcmp(all[rank].gpu, device->uuid, sizeof(all->gpu));

		if (rank == map->rank)
			continue;
		if (!same_gpu && map->places[rank].node == map->node)
			placement->node_has_other_gpus = true;
		if (same_gpu)
			placement->gpu_ranks++;
		if (same_gpu && rank < map->rank)
			placement->gpu_turn++;
	}
	/* Those who join will probably do as the first ranks have. */
	if (placement->gpu_ranks > 1)
		placement->gpu_ranks += map->ranks - ranks;
	else if (map->local_ranks > 1)
		placement->node_has_other_gpus = true;
}

int peer_infos_read(const struct config *config, const struct device *device,
		    const struct peer_info *all, struct rank_map *map, struct placement *placement)
{
	for (uint32_t rank = 0; rank < config->opts.ranks; rank++) {
		int err = peer_info_compare(all, &all[rank], rank);

		if (err)
			return err;
	}
	*placement = (struct placement){.gpu_ranks = 1};
	map_make(config, all, map, placement);
	placement->route_key = route_key_of(map);
	if (device_is_gpu(device))
		gpus_compare(device, all, config->opts.ranks, map, placement);
	/* Ranks wait for each other, so all that share a GPU must fit on it at once. */
	if (placement->gpu_ranks > device->sms)
		return error_set(EINVAL, "%u ranks share a GPU of %u SMs, and each needs one",
				 placement->gpu_ranks, device->sms);
	return 0;
}
