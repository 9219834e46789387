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
 * Groups ranks that have the same site, `most` at a time, into p2p domains: ranks that map each
 * other's windows. Those are numbered in order of first appearance.
 */
void domains_assign(const struct rank_site *sites, uint32_t ranks, uint32_t most,
		    uint16_t *domain_of);

struct rank_set {
	uint64_t words[FERRY_MAX_RANKS / 64];
};

static inline void rank_set_add(struct rank_set *set, uint32_t rank)
{
	set->words[rank / 64] |= UINT64_C(1) << rank % 64;
}

static inline bool rank_set_has(const struct rank_set *set, uint32_t rank)
{
	return set->words[rank / 64] >> rank % 64 & 1;
}

/*
 * Splits domains until no rank has one of its `unreached` beside it. A rank joins the first part of
 * its domain that it can. The parts are numbered as domains are.
 */
void domains_split(const struct rank_set *const *unreached, uint32_t ranks, uint16_t *domain_of);

/* The group, seen from one rank. A domain is a node, but with masks every rank is its own. */
struct rank_map {
	/* These and the tables of the same names are as in struct dev_comm. */
	uint32_t rank, ranks, node, nodes, local_rank, local_ranks, links, net_links;
	uint32_t most_sources;
	uint32_t p2p_rank, p2p_ranks; /* this rank's place in its domain, and the size of that */
	bool masks, regular;

	/* The most of any rank, so that all can size their windows alike. */
	uint32_t most_local_ranks, most_p2p_ranks, most_links, most_net_links;

	/* An endpoint has the net links, and for puts one to every other remote rank after them. */
	uint32_t endpoint_links, most_endpoint_links;

	uint16_t domain_of[FERRY_MAX_RANKS], p2p_rank_of[FERRY_MAX_RANKS];
	uint16_t p2p_members[FERRY_MAX_RANKS]; /* [p2p_ranks] */
	struct rank_place places[FERRY_MAX_RANKS];
	struct node_info node_infos[FERRY_MAX_RANKS];
	uint16_t members[FERRY_MAX_RANKS];
	uint16_t peers[FERRY_MAX_RANKS];      /* [links] ranks */
	uint16_t back_links[FERRY_MAX_RANKS]; /* [links] this rank's link at each peer */
};

void rank_map_make(struct rank_map *map, uint32_t rank, uint32_t ranks, const uint16_t *domain_of,
		   bool masks);

/* For a group without masks. */
void rank_map_link_all(struct rank_map *map);

/*
 * These fill the counts of a struct dev_comm, and those of its tables that the map does not hold.
 */
void rank_map_counts(const struct rank_map *map, struct dev_comm *comm);
void rank_map_sources(const struct rank_map *map, uint16_t *sources);
void rank_map_link_infos(const struct rank_map *map, struct link_info *link_infos);

#endif
