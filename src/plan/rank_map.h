/* SPDX-License-Identifier: MIT */
/* Which ranks form a node, who forwards whose tokens, and so who has a link with whom. */
#ifndef FERRY_PLAN_RANK_MAP_H
#define FERRY_PLAN_RANK_MAP_H

#include "proto/dev_comm.h"

/* Where a rank has said that it runs. */
struct rank_site {
	uint32_t machine; /* equal for ranks that can share memory */
	uint32_t label;	  /* the caller's `node` */
};

/*
 * Groups ranks that have the same site, `most` at a time, into nodes: ranks that map each other's
 * windows. Those are numbered in order of first appearance.
 */
void nodes_assign(const struct rank_site *sites, uint32_t ranks, uint32_t most, uint16_t *node_of);

/* Gives nodes to the ranks up to `capacity`: first the last rank's, and then new ones of `each`. */
void nodes_extend(uint32_t ranks, uint32_t capacity, uint32_t each, uint16_t *node_of);

struct rank_set {
	uint64_t words[FERRY_MAX_RANKS / 64];
};

static inline void rank_set_add(struct rank_set *set, uint32_t rank)
{
	set->words[rank / 64] |= UINT64_C(1) << rank % 64;
}

static inline void rank_set_drop(struct rank_set *set, uint32_t rank)
{
	set->words[rank / 64] &= ~(UINT64_C(1) << rank % 64);
}

static inline void rank_set_join(struct rank_set *set, const struct rank_set *more)
{
	for (size_t i = 0; i < ARRAY_LENGTH(set->words); i++)
		set->words[i] |= more->words[i];
}

static inline bool rank_set_has(const struct rank_set *set, uint32_t rank)
{
	return set->words[rank / 64] >> rank % 64 & 1;
}

/*
 * Splits nodes until no rank has one of its `unreached` beside it. A rank joins the first part of
 * its node that it can. The parts are numbered as nodes are.
 */
void nodes_split(const struct rank_set *const *unreached, uint32_t ranks, uint16_t *node_of);

/* The group, seen from one rank, if none is masked. */
struct rank_map {
	/* These and the tables of the same names are as in struct dev_comm. */
	uint32_t rank, ranks, node, nodes, local_rank, local_ranks, links;
	uint32_t most_sources;
	bool masks, regular;

	/* The most of any rank, so that all can size their windows alike. */
	uint32_t most_local_ranks, most_links;

	/* An endpoint has the links, and for puts one to every other remote rank after them. */
	uint32_t endpoint_links, most_endpoint_links;

	struct rank_place places[FERRY_MAX_RANKS];
	struct node_info node_infos[FERRY_MAX_RANKS];
	uint16_t members[FERRY_MAX_RANKS];
	uint16_t peers[FERRY_MAX_RANKS];      /* [links] ranks */
	uint16_t back_links[FERRY_MAX_RANKS]; /* [links] this rank's link at each peer */
};

void rank_map_make(struct rank_map *map, uint32_t rank, uint32_t ranks, const uint16_t *node_of,
		   bool masks);

/* For a group without masks. */
void rank_map_link_all(struct rank_map *map);

/* [local_ranks] the ranks of its node. */
static inline const uint16_t *local_members_of(const struct rank_map *map)
{
	return &map->members[map->node_infos[map->node].first];
}

/* These fill the counts of a struct dev_comm, and its `sources`. */
void rank_map_counts(const struct rank_map *map, struct dev_comm *comm);
void rank_map_sources(const struct rank_map *map, uint16_t *sources);

#endif
