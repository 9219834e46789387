/* SPDX-License-Identifier: MIT */
#include "plan/rank_map.h"
#include "util/error.h"
#include <stdlib.h>
#include <string.h>

static uint16_t landing_of(const struct nodes *n, uint32_t rank, uint32_t node)
{
	return n->members[n->node_at[node].first + n->local_of[rank] % n->node_at[node].size];
}

/* A link carries one rank's tokens to its landing rank and their sums back, or those of both. */
static bool linked(const struct nodes *n, uint32_t a, uint32_t b)
{
	uint32_t node_a = n->places[a].node, node_b = n->places[b].node;

	return node_a != node_b && (landing_of(n, a, node_b) == b || landing_of(n, b, node_a) == a);
}

static bool wired(const struct nodes *n, uint32_t a, uint32_t b)
{
	return n->share_of[a] != n->share_of[b] && linked(n, a, b);
}

/* A rank numbers its wires in the order of its peers, and then its near links. */
static uint16_t links_before(const struct nodes *n, uint32_t ranks, uint32_t rank, uint32_t peer)
{
	bool near = peer < ranks && n->share_of[rank] == n->share_of[peer];
	uint16_t links = 0;

	for (uint32_t other = 0; other < ranks; other++)
		links += wired(n, rank, other) ? near || other < peer
					       : near && other < peer && linked(n, rank, other);
	return links;
}

static void sharers_list(struct nodes *n, struct view *v)
{
	uint16_t sizes[FERRY_MAX_RANKS] = {0};

	for (uint32_t rank = 0; rank < v->ranks; rank++) {
		uint16_t share = n->share_of[rank] = n->places[rank].node;

		if (rank == v->rank)
			v->sharer = sizes[share];
		if (share == n->places[v->rank].node)
			n->sharer_ranks[n->sharers++] = (uint16_t)rank;
		sizes[share]++;
		n->most_sharers = MAX(n->most_sharers, sizes[share]);
	}
}

static void members_list(struct nodes *n, struct view *v)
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

static void links_list(struct nodes *n, struct view *v)
{
	for (uint32_t rank = 0; rank < v->ranks; rank++) {
		uint32_t landing = landing_of(n, rank, v->node),
			 wires = links_before(n, v->ranks, rank, v->ranks);

		n->most_wires = MAX(n->most_wires, wires);
		n->places[rank].landing = n->local_of[landing];
		n->places[rank].link = links_before(n, v->ranks, landing, rank);
		if (linked(n, v->rank, rank)) {
			uint32_t link = links_before(n, v->ranks, v->rank, rank);

			n->peers[link] = (uint16_t)rank;
			n->back_links[link] = links_before(n, v->ranks, rank, v->rank);
			v->links++;
			v->wires += wired(n, v->rank, rank);
		}
	}
	for (uint32_t node = 0; node < v->nodes; node++) {
		n->node_at[node].landing = landing_of(n, v->rank, node);
		n->node_at[node].link =
			links_before(n, v->ranks, v->rank, n->node_at[node].landing);
	}
}

/*
 * Remote sources come first, so that their sums reach the wire early. Each node starts after
 * itself, so that no source gets all its sums at once.
 */
static int served_list(struct nodes *n, struct view *v)
{
	uint16_t landed[FERRY_MAX_RANKS] = {0};

	v->turns = 1;
	for (uint32_t rank = 0; rank < v->ranks; rank++) {
		landed[n->places[rank].landing] += n->places[rank].node != v->node;
		v->turns = MAX(v->turns, landed[n->places[rank].landing] + 1U);
	}
	v->landed = landed[v->local];
	n->served = malloc(sizeof(*n->served) * v->locals * v->turns);
	if (!n->served)
		return error_memory();
	memset(n->served, 0xff, sizeof(*n->served) * v->locals * v->turns); /* NOBODY */
	memset(landed, 0, sizeof(landed));
	for (uint32_t i = 0; i < v->ranks; i++) {
		uint32_t rank = n->members[(n->node_at[v->node].first + i) % v->ranks];
		struct place p = n->places[rank];

		n->served[p.landing * v->turns +
			  (p.node == v->node ? v->turns - 1 : landed[p.landing]++)] =
			(uint16_t)rank;
	}
	return 0;
}

int nodes_derive(struct nodes *n, struct view *v, bool masks)
{
	sharers_list(n, v);
	for (uint32_t rank = 0; masks && rank < v->ranks; rank++)
		n->places[rank].node = (uint16_t)rank;
	members_list(n, v);
	links_list(n, v);
	return served_list(n, v);
}
