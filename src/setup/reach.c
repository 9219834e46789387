/* SPDX-License-Identifier: MIT */
#include "setup/reach.h"
#include "util/error.h"
#include <string.h>

static const struct {
	const char *cause, *cure;
} faults[REACH_FAULTS] = {
	[REACH_HIDDEN] =
		{"the second's GPU is hidden from the first",
		 "let each process see all the job's GPUs on its machine: under Slurm, --gpus-per-node "
		 "and --gpu-bind=none, not --gpus-per-task; one container for all of them, not one for "
		 "each; and no CUDA_VISIBLE_DEVICES of a single GPU"},
	[REACH_NO_ACCESS] = {"CUDA has no peer access between their GPUs",
			     "choose GPUs that 'nvidia-smi topo -p2p r' shows as OK"},
	[REACH_NO_ECHO] =
		{"their GPUs map each other's memory, but a word did not pass between them",
		 "turn off PCIe ACS and the IOMMU's translation, or check the NVLinks"},
	[REACH_CONTAINERS] =
		{"they have different host names or network namespaces",
		 "run a machine's ranks in one container or pod that has all its GPUs, not a pod for "
		 "each GPU"},
};

int reach_note(struct reach *reach, uint32_t peer, enum reach_fault fault)
{
	rank_set_add(&reach->unreached, peer);
	reach->peer = peer;
	reach->fault = fault;
	return error_set(EUNREACHED, "this rank and rank %u cannot be one node: %s", peer,
			 faults[fault].cause);
}

static void pair_warn(const struct log *log, uint32_t rank, uint32_t peer, enum reach_fault fault)
{
	log_warn(log,
		 "ranks %u and %u share a machine but not a node, so their rows take the network, "
		 "which is slower: %s. To join them, %s. To accept it, ask for such nodes with "
		 "FERRY_RANKS_PER_NODE or FERRY_P2P_DISABLE=1",
		 rank, peer, faults[fault].cause, faults[fault].cure);
}

static void first_note_warn(const struct log *log, const struct peer_info *all, uint32_t ranks,
			    enum reach_fault fault)
{
	for (uint32_t rank = 0; rank < ranks; rank++) {
		if (all[rank].reach.fault == fault) {
			pair_warn(log, rank, all[rank].reach.peer, fault);
			return;
		}
	}
}

/* CPU ranks all have the same `gpu`, so this holds for none of them. */
static bool containers_part(const struct peer_info *a, const struct peer_info *b)
{
	bool same_kernel = *a->boot && memcmp(a->boot, b->boot, sizeof(a->boot)) == 0;
	bool same_machine = memcmp(a->machine, b->machine, sizeof(a->machine)) == 0;
	bool same_gpu = memcmp(a->gpu, b->gpu, sizeof(a->gpu)) == 0;

	return same_kernel && !same_machine && !same_gpu && a->node == b->node;
}

static void containers_warn(const struct config *config, const struct peer_info *all,
			    const struct rank_map *map)
{
	for (uint32_t rank = 0; rank < config->opts.ranks; rank++) {
		bool has_room =
			map->node_infos[map->places[rank].node].size < most_node_ranks(config);

		for (uint32_t peer = 0; has_room && peer < config->opts.ranks; peer++) {
			if (containers_part(&all[rank], &all[peer])) {
				pair_warn(&config->log, rank, peer, REACH_CONTAINERS);
				return;
			}
		}
	}
}

void reach_warn(const struct config *config, const struct peer_info *all,
		const struct rank_map *map)
{
	if (map->rank != 0)
		return;
	for (enum reach_fault fault = REACH_FINE + 1; fault < REACH_FAULTS; fault++)
		first_note_warn(&config->log, all, config->opts.ranks, fault);
	containers_warn(config, all, map);
}
