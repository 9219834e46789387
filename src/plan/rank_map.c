/* SPDX-License-Identifier: MIT */
#include "plan/rank_map.h"
#include "util/error.h"
#include <stdlib.h>
#include <string.h>

static uint16_t forwarder_of(const struct rank_map *n, uint32_t rank, uint32_t node)
{
	return n->members[n->node_at[node].first + n->local_of[rank] % n->node_at[node].size];
}

/* A link carries one rank's tokens to its forwarder and their sums back, or those of both. */
static bool linked(const struct rank_map *n, uint32_t a, uint32_t b)
{
	uint32_t node_a = n->places[a].node, node_b = n->places[b].node;

	return node_a != node_b &&
	       (forwarder_of(n, a, node_b) == b || forwarder_of(n, b, node_a) == a);
}

static bool wired(const struct rank_map *n, uint32_t a, uint32_t b)
{
	return n->share_of[a] != n->share_of[b] && linked(n, a, b);
}

/* A rank numbers its wires in the order of its peers, and then its near links. */
static uint16_t links_before(const struct rank_map *n, uint32_t ranks, uint32_t rank, uint32_t peer)
{
	bool near = peer < ranks && n->share_of[rank] == n->share_of[peer];
	uint16_t links = 0;

	for (uint32_t other = 0; other < ranks; other++)
		links += wired(n, rank, other) ? near || other < peer
					       : near && other < peer && linked(n, rank, other);
	return links;
}

static void p2p_ranks_list(struct rank_map *n, struct dev_comm *v)
{
	uint16_t sizes[FERRY_MAX_RANKS] = {0};

	for (uint32_t rank = 0; rank < v->ranks; rank++) {
		uint16_t share = n->share_of[rank] = n->places[rank].node;

		if (rank == v->rank)
			v->p2p_rank = sizes[share];
		if (share == n->places[v->rank].node)
			n->p2p_rank_ranks[n->p2p_ranks++] = (uint16_t)rank;
		sizes[share]++;
		n->most_p2p_ranks = MAX(n->most_p2p_ranks, sizes[share]);
	}
}

static void members_list(struct rank_map *n, struct dev_comm *v)
{
	for (uint32_t rank = 0; rank < v->ranks; rank++) {
		v->nodes = MAX(v->nodes, n->places[rank].node + 1U);
		n->local_of[rank] = n->node_at[n->places[rank].node].size++;
		n->most_locals = MAX(n->most_locals, n->local_of[rank] + 1U);
	}
	for (uint32_t node = 1; node < v->nodes; node++)
		n->node_at[node].first = n->node_at[node - 1].first + n->node_at[node - 1].size;
	for (uint32_t rank = 0; rank < v->ranks; rank++)
		n->members[n->node_at[n->places[rank].node].first + n->local_of[rank]] =
			(uint16_t)rank;
	v->node = n->places[v->rank].node;
	v->local = n->local_of[v->rank];
	v->locals = n->node_at[v->node].size;
}

static void links_list(struct rank_map *n, struct dev_comm *v)
{
	for (uint32_t rank = 0; rank < v->ranks; rank++) {
		uint32_t forwarder = forwarder_of(n, rank, v->node),
			 wires = links_before(n, v->ranks, rank, v->ranks);

		n->most_wires = MAX(n->most_wires, wires);
		n->places[rank].forwarder = n->local_of[forwarder];
		n->places[rank].link = links_before(n, v->ranks, forwarder, rank);
		if (linked(n, v->rank, rank)) {
			uint32_t link = links_before(n, v->ranks, v->rank, rank);

			n->peers[link] = (uint16_t)rank;
			n->back_links[link] = links_before(n, v->ranks, rank, v->rank);
			v->links++;
			v->wires += wired(n, v->rank, rank);
		}
	}
	for (uint32_t node = 0; node < v->nodes; node++) {
		n->node_at[node].forwarder = forwarder_of(n, v->rank, node);
		n->node_at[node].link =
			links_before(n, v->ranks, v->rank, n->node_at[node].forwarder);
	}
}

/*
 * Remote sources come first, so that their sums reach the wire early. Each node starts after
 * itself, so that no source gets all its sums at once.
 */
static int sources_list(struct rank_map *n, struct dev_comm *v)
{
	uint16_t num_sources[FERRY_MAX_RANKS] = {0};

	v->turns = 1;
	for (uint32_t rank = 0; rank < v->ranks; rank++) {
		num_sources[n->places[rank].forwarder] += n->places[rank].node != v->node;
		v->turns = MAX(v->turns, num_sources[n->places[rank].forwarder] + 1U);
	}
	v->num_sources = num_sources[v->local];
	n->sources = malloc(sizeof(*n->sources) * v->locals * v->turns);
	if (!n->sources)
		return error_memory();
	memset(n->sources, 0xff, sizeof(*n->sources) * v->locals * v->turns); /* NOBODY */
	memset(num_sources, 0, sizeof(num_sources));
	for (uint32_t i = 0; i < v->ranks; i++) {
		uint32_t rank = n->members[(n->node_at[v->node].first + i) % v->ranks];
		struct place p = n->places[rank];

		n->sources[p.forwarder * v->turns +
			   (p.node == v->node ? v->turns - 1 : num_sources[p.forwarder]++)] =
			(uint16_t)rank;
	}
	return 0;
}

int nodes_derive(struct rank_map *n, struct dev_comm *v, bool masks)
{
	p2p_ranks_list(n, v);
	for (uint32_t rank = 0; masks && rank < v->ranks; rank++)
		n->places[rank].node = (uint16_t)rank;
	members_list(n, v);
	links_list(n, v);
	return sources_list(n, v);
}
