/* SPDX-License-Identifier: MIT */
#include "plan/rank_map.h"
#include <string.h>

void nodes_assign(const struct rank_site *sites, uint32_t ranks, uint32_t most, uint16_t *node_of)
{
	uint16_t nodes = 0;

	for (uint32_t rank = 0; rank < ranks; rank++) {
		uint32_t earlier = 0, latest = 0;

		for (uint32_t other = 0; other < rank; other++) {
			if (sites[other].machine == sites[rank].machine &&
			    sites[other].label == sites[rank].label) {
				earlier++;
				latest = other;
			}
		}
		if (earlier % most == 0)
			node_of[rank] = nodes++;
		else
			node_of[rank] = node_of[latest];
	}
}

void nodes_extend(uint32_t ranks, uint32_t capacity, uint32_t each, uint16_t *node_of)
{
	uint16_t node = node_of[ranks - 1], nodes = 0;
	uint32_t size = 0;

	for (uint32_t rank = 0; rank < ranks; rank++) {
		nodes = MAX(nodes, node_of[rank] + 1);
		size += node_of[rank] == node;
	}
	for (uint32_t rank = ranks; rank < capacity; rank++, size++) {
		if (size >= each) {
			node = nodes++;
			size = 0;
		}
		node_of[rank] = node;
	}
}

void nodes_split(const struct rank_set *const *unreached, uint32_t ranks, uint16_t *node_of)
{
	uint16_t part_of[FERRY_MAX_RANKS];

	for (uint32_t rank = 0; rank < ranks; rank++) {
		struct rank_set closed = {{0}}; /* parts */
		uint16_t part = 0;

		for (uint32_t other = 0; other < rank; other++)
			if (node_of[other] != node_of[rank] ||
			    rank_set_has(unreached[rank], other) ||
			    rank_set_has(unreached[other], rank))
				rank_set_add(&closed, part_of[other]);
		while (rank_set_has(&closed, part))
			part++;
		part_of[rank] = part;
	}
	memcpy(node_of, part_of, ranks * sizeof(*node_of));
}

static void nodes_list(struct rank_map *map, const uint16_t *node_of)
{
	struct node_info *infos = map->node_infos;

	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		uint16_t node = node_of[rank];

		map->places[rank].node = node;
		map->places[rank].local_rank = infos[node].size++;
		map->nodes = MAX(map->nodes, node + 1U);
		map->most_local_ranks = MAX(map->most_local_ranks, infos[node].size);
	}
	for (uint32_t node = 1; node < map->nodes; node++)
		infos[node].first = infos[node - 1].first + infos[node - 1].size;
	for (uint32_t rank = 0; rank < map->ranks; rank++)
		map->members[infos[map->places[rank].node].first + map->places[rank].local_rank] =
			(uint16_t)rank;
	map->node = map->places[map->rank].node;
	map->local_rank = map->places[map->rank].local_rank;
	map->local_ranks = infos[map->node].size;
}

/* The i-th rank of a node sends to the i-th of each other, modulo that one's size. */
static uint16_t forwarder_of(const struct rank_map *map, uint32_t rank, uint32_t node)
{
	struct node_info info = map->node_infos[node];

	return map->members[info.first + map->places[rank].local_rank % info.size];
}

/*
 * A link carries one rank's tokens to its forwarder and their sums back, or those of both. With
 * masks any rank may come to forward, so all ranks of a node have the same links.
 */
static bool are_linked(const struct rank_map *map, uint32_t a, uint32_t b)
{
	uint32_t node_a = map->places[a].node, node_b = map->places[b].node;

	return node_a != node_b && (map->masks || forwarder_of(map, a, node_b) == b ||
				    forwarder_of(map, b, node_a) == a);
}

/* A rank numbers its links in the order of its peers. */
static uint16_t links_before(const struct rank_map *map, uint32_t rank, uint32_t peer)
{
	uint16_t links = 0;

	for (uint32_t other = 0; other < peer; other++)
		if (are_linked(map, rank, other))
			links++;
	return links;
}

static void links_list(struct rank_map *map)
{
	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		uint32_t forwarder = forwarder_of(map, rank, map->node);

		map->most_links = MAX(map->most_links, links_before(map, rank, map->ranks));
		map->places[rank].forwarder = map->places[forwarder].local_rank;
		map->places[rank].link = links_before(map, forwarder, rank);
		if (are_linked(map, map->rank, rank)) {
			map->peers[map->links] = (uint16_t)rank;
			map->back_links[map->links++] = links_before(map, rank, map->rank);
		}
	}
	map->endpoint_links = map->links;
	map->most_endpoint_links = map->most_links;
	for (uint32_t node = 0; node < map->nodes; node++) {
		struct node_info *info = &map->node_infos[node];

		info->forwarder = forwarder_of(map, map->rank, node);
		info->link = links_before(map, map->rank, info->forwarder);
	}
}

static void sources_count(struct rank_map *map)
{
	uint16_t sources[FERRY_MAX_RANKS] = {0};

	map->most_sources = 1;
	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		struct rank_place place = map->places[rank];

		if (place.node != map->node)
			sources[place.forwarder]++;
		map->most_sources = MAX(map->most_sources, sources[place.forwarder] + 1U);
	}
}

static bool is_regular(const struct rank_map *map)
{
	for (uint32_t rank = 0; rank < map->ranks; rank++)
		if (map->places[rank].node != rank / map->most_local_ranks)
			return false;
	return !map->masks && map->ranks % map->most_local_ranks == 0;
}

void rank_map_make(struct rank_map *map, uint32_t rank, uint32_t ranks, const uint16_t *node_of,
		   bool masks)
{
	memset(map, 0, sizeof(*map));
	map->rank = rank;
	map->ranks = ranks;
	map->masks = masks;
	nodes_list(map, node_of);
	links_list(map);
	sources_count(map);
	map->regular = is_regular(map);
}

static bool needs_put_link(const struct rank_map *map, uint32_t a, uint32_t b)
{
	return map->places[a].node != map->places[b].node && !are_linked(map, a, b);
}

static uint16_t put_link_number(const struct rank_map *map, uint32_t rank, uint32_t peer)
{
	uint32_t link = links_before(map, rank, map->ranks);

	for (uint32_t other = 0; other < peer; other++)
		if (needs_put_link(map, rank, other))
			link++;
	return (uint16_t)link;
}

void rank_map_link_all(struct rank_map *map)
{
	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		const uint32_t remote = map->ranks - map->node_infos[map->places[rank].node].size;

		map->most_endpoint_links = MAX(map->most_endpoint_links, remote);
		if (needs_put_link(map, map->rank, rank)) {
			map->peers[map->endpoint_links] = (uint16_t)rank;
			map->back_links[map->endpoint_links++] =
				put_link_number(map, rank, map->rank);
		}
	}
}

void rank_map_counts(const struct rank_map *map, struct dev_comm *comm)
{
	comm->rank = map->rank;
	comm->ranks = map->ranks;
	comm->node = map->node;
	comm->nodes = map->nodes;
	comm->local_rank = map->local_rank;
	comm->local_ranks = map->local_ranks;
	comm->links = map->links;
	comm->regular = map->regular;
	comm->by_local_ranks = divisor_of(map->local_ranks);
	comm->most_sources = map->most_sources;
}

/*
 * Remote sources come first, so that their sums reach the wire early. Each node starts after
 * itself, so that no source gets all its sums at once.
 */
void rank_map_sources(const struct rank_map *map, uint16_t *sources)
{
	const uint32_t steps = map->most_sources;
	uint16_t listed[FERRY_MAX_RANKS] = {0};

	for (uint32_t i = 0; i < map->local_ranks * steps; i++)
		sources[i] = NOBODY;
	for (uint32_t i = 0; i < map->ranks; i++) {
		uint16_t rank = map->members[(map->node_infos[map->node].first + i) % map->ranks];
		struct rank_place place = map->places[rank];
		uint32_t nth = place.node == map->node ? steps - 1 : listed[place.forwarder]++;

		sources[place.forwarder * steps + nth] = rank;
	}
}
