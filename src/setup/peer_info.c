/* SPDX-License-Identifier: MIT */
#include "setup/peer_info.h"
#include "util/clock.h"
#include "util/error.h"
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const number_names[PEER_INFO_NUMBERS] = {
	"ranks", "device (1 for a GPU)", "max_tokens", "hidden", "experts", "topk", "masks",
};

/* Ranks can share memory if they have one kernel, and one network namespace to pass it through. */
static void machine_name(char *name, size_t bytes)
{
	FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
	char boot[40] = "", host[65] = "";
	struct stat network = {0};

	if (file && !fgets(boot, sizeof(boot), file))
		boot[0] = 0;
	if (file)
		fclose(file);
	gethostname(host, sizeof(host) - 1);
	stat("/proc/thread-self/ns/net", &network);
	snprintf(name, bytes, "%s %s %ju", host, boot, (uintmax_t)network.st_ino);
}

void peer_info_fill(const struct ferry_group *g, struct peer_info *mine)
{
	const struct ferry_opts *o = &g->opts;
	const uint64_t numbers[PEER_INFO_NUMBERS] = {
		o->ranks,      g->device->id != FERRY_DEVICE_CPU,
		o->max_tokens, o->hidden,
		o->experts,    o->topk,
		o->masks,
	};

	for (int i = 0; i < COMMON_SETTINGS; i++)
		memcpy(mine->settings[i], g->settings.text[i], strlen(g->settings.text[i]));
	memcpy(mine->numbers, numbers, sizeof(numbers));
	mine->rank = o->rank;
	mine->node = o->node;
	machine_name(mine->machine, sizeof(mine->machine));
	memcpy(mine->gpu, g->device->uuid, sizeof(mine->gpu));
}

static int peer_info_compare(const struct peer_info *first, const struct peer_info *h,
			     uint32_t rank)
{
	if (h->rank != rank)
		return error_set(EINVAL, "the all-gather put rank %u in place %u", h->rank, rank);
	for (int i = 0; i < COMMON_SETTINGS; i++)
		if (memcmp(h->settings[i], first->settings[i], WORD_BYTES) != 0)
			return error_set(EINVAL, "%s is %.32s on rank %u, but %.32s on rank 0",
					 setting_table[i].name,
					 *h->settings[i] ? h->settings[i] : "unset", rank,
					 *first->settings[i] ? first->settings[i] : "unset");
	for (int i = 0; i < PEER_INFO_NUMBERS; i++)
		if (h->numbers[i] != first->numbers[i])
			return error_set(EINVAL,
					 "%s is %" PRIu64 " on rank %u, but %" PRIu64 " on rank 0",
					 number_names[i], h->numbers[i], rank, first->numbers[i]);
	return 0;
}

static bool same_machine(const struct peer_info *a, const struct peer_info *b)
{
	return !memcmp(a->machine, b->machine, sizeof(a->machine));
}

static void nodes_assign(struct ferry_group *g, const struct peer_info *all)
{
	const uint64_t *set = g->settings.number;
	uint64_t each = set[SET_RANKS_PER_NODE] ? set[SET_RANKS_PER_NODE] : FERRY_MAX_RANKS;
	uint16_t nodes = 0;

	for (uint32_t rank = 0; rank < g->opts.ranks; rank++) {
		uint32_t earlier = 0, latest = 0, machine = rank;

		for (uint32_t other = 0; other < rank; other++) {
			if (!same_machine(&all[other], &all[rank]))
				continue;
			machine = MIN(machine, other);
			if (all[other].node == all[rank].node && !set[SET_P2P_DISABLE]) {
				earlier++;
				latest = other;
			}
		}
		g->machines += machine == rank;
		g->machine = rank == g->opts.rank ? machine : g->machine;
		g->nodes.places[rank].node =
			earlier % each ? g->nodes.places[latest].node : nodes++;
		g->key = hash_add(g->key + 1, g->nodes.places[rank].node);
	}
	g->key = hash_add(g->key, g->opts.rank);
	/* A route may lack ranks that only its own group has masked. */
	if (g->opts.masks)
		g->key = hash_add(g->key, (uint32_t)clock_ns());
}

/* Ranks wait for each other, so all that share a GPU must fit on it at once. They trap in turn. */
static int sms_assign(struct ferry_group *g, const struct peer_info *all)
{
	uint32_t sharing = 1;

	for (uint32_t rank = 0; g->device->id != FERRY_DEVICE_CPU && rank < g->opts.ranks; rank++) {
		if (rank == g->opts.rank)
			g->view.traps = g->opts.traps ? sharing : 0;
		else if (!memcmp(all[rank].gpu, g->device->uuid, sizeof(all->gpu)))
			sharing++;
	}
	if (sharing > g->device->sms)
		return error_set(EINVAL, "%u ranks share a GPU of %u SMs, and each needs one",
				 sharing, g->device->sms);
	g->cache_bytes = g->device->cache_bytes / sharing;
	g->sms = g->most_sms =
		MIN(g->device->sms / sharing, g->opts.sms ? g->opts.sms : UINT32_MAX);
	return 0;
}

/* With masks, a rank reads only its own receive buffers. */
static bool has_neighbour_gpus(const struct ferry_group *g, const struct peer_info *all)
{
	const struct place *places = g->nodes.places;

	for (uint32_t rank = 0; !g->opts.masks && rank < g->opts.ranks; rank++)
		if (places[rank].node == places[g->opts.rank].node &&
		    memcmp(all[rank].gpu, g->device->uuid, sizeof(all->gpu)) != 0)
			return true;
	return false;
}

int peer_info_read(struct ferry_group *g, const struct peer_info *all)
{
	for (uint32_t rank = 0; rank < g->opts.ranks; rank++) {
		int err = peer_info_compare(all, &all[rank], rank);

		if (err)
			return err;
	}
	nodes_assign(g, all);
	g->wire.neighbour_gpus = has_neighbour_gpus(g, all);
	return sms_assign(g, all);
}
