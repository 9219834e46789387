/* SPDX-License-Identifier: MIT */
#include "setup/mirror.h"
#include "util/error.h"
#include <stdlib.h>
#include <string.h>

int mirror_map(struct rank_map *map, uint32_t nodes)
{
	const uint32_t each = map->ranks;
	uint16_t node_of[FERRY_MAX_RANKS];

	if (map->nodes > 1 || map->masks)
		return error_set(EINVAL, "only one node can be mirrored, and these ranks are %u",
				 map->nodes);
	if (nodes > FERRY_MAX_RANKS / each)
		return error_set(EINVAL, "%u nodes of %u ranks: the limit is %d ranks", nodes, each,
				 FERRY_MAX_RANKS);
	for (uint32_t rank = 0; rank < nodes * each; rank++)
		node_of[rank] = (uint16_t)(rank / each);
	rank_map_make(map, map->rank, nodes * each, node_of, false);
	for (uint32_t link = 0; link < map->links; link++)
		map->back_links[link] = (uint16_t)(map->links - 1 - link);
	return 0;
}

int mirror_gathered(const struct rank_map *map, uint32_t real_ranks, size_t bytes, void **all)
{
	char *grown = realloc(*all, map->ranks * bytes);

	if (!grown)
		return error_memory();
	for (size_t rank = real_ranks; rank < map->ranks; rank++)
		memcpy(grown + rank * bytes, grown + rank % real_ranks * bytes, bytes);
	*all = grown;
	return 0;
}
