/* SPDX-License-Identifier: MIT */
#include "plan/rank_map.h"
#include <string.h>

void domains_assign(const struct rank_site *sites, uint32_t ranks, uint32_t most,
		    uint16_t *domain_of)
{
	uint16_t domains = 0;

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
			domain_of[rank] = domains++;
		else
			domain_of[rank] = domain_of[latest];
	}
}

void domains_split(const struct rank_set *const *unreached, uint32_t ranks, uint16_t *domain_of)
{
	uint16_t part_of[FERRY_MAX_RANKS];

	for (uint32_t rank = 0; rank < ranks; rank++) {
		struct rank_set closed = {{0}}; /* parts */
		uint16_t part = 0;

		for (uint32_t other = 0; other < rank; other++)
			if (domain_of[other] != domain_of[rank] ||
			    rank_set_has(unreached[rank], other) ||
			    rank_set_has(unreached[other], rank))
				rank_set_add(&closed, part_of[other]);
		while (rank_set_has(&closed, part))
			part++;
		part_of[rank] = part;
	}
	memcpy(domain_of, part_of, ranks * sizeof(*domain_of));
}

static void domains_list(struct rank_map *map)
{
	uint16_t sizes[FERRY_MAX_RANKS] = {0};

	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		uint16_t domain = map->domain_of[rank];

		map->p2p_rank_of[rank] = sizes[domain]++;
		map->most_p2p_ranks = MAX(map->most_p2p_ranks, sizes[domain]);
		if (domain == map->domain_of[map->rank])
			map->p2p_members[map->p2p_ranks++] = (uint16_t)rank;
	}
	map->p2p_rank = map->p2p_rank_of[map->rank];
}

static void nodes_list(struct rank_map *map)
{
	struct node_info *infos = map->node_infos;

	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		uint16_t node = map->masks ? (uint16_t)rank : map->domain_of[rank];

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

enum link_kind {
	LINK_NONE,
	LINK_NET,
	LINK_P2P,
};

/* A link carries one rank's tokens to its forwarder and their sums back, or those of both. */
static enum link_kind link_between(const struct rank_map *map, uint32_t a, uint32_t b)
{
	uint32_t node_a = map->places[a].node, node_b = map->places[b].node;

	if (node_a == node_b ||
	    (forwarder_of(map, a, node_b) != b && forwarder_of(map, b, node_a) != a))
		return LINK_NONE;
	return map->domain_of[a] == map->domain_of[b] ? LINK_P2P : LINK_NET;
}

/* A rank's links of one kind, with the ranks below `end`. */
static uint32_t links_count(const struct rank_map *map, uint32_t rank, enum link_kind kind,
			    uint32_t end)
{
	uint32_t links = 0;

	for (uint32_t other = 0; other < end; other++)
		if (link_between(map, rank, other) == kind)
			links++;
	return links;
}

/* A rank numbers its net links in the order of its peers, and then its p2p links. */
static uint16_t link_number(const struct rank_map *map, uint32_t rank, uint32_t peer)
{
	if (link_between(map, rank, peer) != LINK_P2P)
		return (uint16_t)links_count(map, rank, LINK_NET, peer);
	return (uint16_t)(links_count(map, rank, LINK_NET, map->ranks) +
			  links_count(map, rank, LINK_P2P, peer));
}

static void links_list(struct rank_map *map)
{
	for (uint32_t rank = 0; rank < map->ranks; rank++) {
		uint32_t forwarder = forwarder_of(map, rank, map->node);
		uint32_t net_links = links_count(map, rank, LINK_NET, map->ranks);

		map->most_net_links = MAX(map->most_net_links, net_links);
		map->places[rank].forwarder = map->places[forwarder].local_rank;
		map->places[rank].link = link_number(map, forwarder, rank);
		if (link_between(map, map->rank, rank) != LINK_NONE) {
			uint32_t link = link_number(map, map->rank, rank);

			map->peers[link] = (uint16_t)rank;
			map->back_links[link] = link_number(map, rank, map->rank);
			map->links++;
		}
	}
	map->net_links = links_count(map, map->rank, LINK_NET, map->ranks);
	map->endpoint_links = map->net_links;
	map->most_endpoint_links = map->most_net_links;
	map->most_links = map->masks ? map->ranks - 1 : map->most_net_links;
	for (uint32_t node = 0; node < map->nodes; node++) {
		struct node_info *info = &map->node_infos[node];

		info->forwarder = forwarder_of(map, map->rank, node);
		info->link = link_number(map, map->rank, info->forwarder);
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

void rank_map_make(struct rank_map *map, uint32_t rank, uint32_t ranks, const uint16_t *domain_of,
		   bool masks)
{
	memset(map, 0, sizeof(*map));
	map->rank = rank;
	map->ranks = ranks;
	map->masks = masks;
	memcpy(map->domain_of, domain_of, ranks * sizeof(*domain_of));
	domains_list(map);
	nodes_list(map);
	links_list(map);
	sources_count(map);
	map->regular = is_regular(map);
}

static bool needs_put_link(const struct rank_map *map, uint32_t a, uint32_t b)
{
	return map->places[a].node != map->places[b].node && link_between(map, a, b) == LINK_NONE;
}

static uint16_t put_link_number(const struct rank_map *map, uint32_t rank, uint32_t peer)
{
	uint32_t link = links_count(map, rank, LINK_NET, map->ranks);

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
	comm->net_links = map->net_links;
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

void rank_map_link_infos(const struct rank_map *map, struct link_info *link_infos)
{
	for (uint32_t link = 0; link < map->links; link++) {
		uint16_t peer = map->peers[link];

		link_infos[link] = (struct link_info){peer, .back_link = map->back_links[link]};
		if (link >= map->net_links)
			link_infos[link].windows_away =
				map->p2p_rank_of[peer] - (int32_t)map->p2p_rank;
	}
}
