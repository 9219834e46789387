/* SPDX-License-Identifier: MIT */
/*
 * Where ranks are, and which links lead to them. Any one thread may call these. A regular group
 * works that out, since each load from a table would be a trip to memory on the way to the rows.
 */
#ifndef FERRY_KERNEL_TRANSPORT_PLACES_H
#define FERRY_KERNEL_TRANSPORT_PLACES_H

#include "kernel/arch.h"
#include "proto/builds.h"
#include "proto/dev_comm.h"

DEV_INLINE bool needs_tables(const struct dev_comm *comm)
{
	return IN_FULL(!comm->regular);
}

/* In a regular group, every rank has a link to each other node, in their order. */
DEV_INLINE uint16_t regular_link(const struct dev_comm *comm, uint32_t node)
{
	return (uint16_t)(node > comm->node ? node - 1 : node);
}

DEV_INLINE struct rank_place place_of(const struct dev_comm *comm, uint32_t rank)
{
	const struct division at = divide(rank, comm->by_local_ranks);
	const struct rank_place place = {(uint16_t)at.quotient, (uint16_t)at.remainder,
					 regular_link(comm, at.quotient), (uint16_t)at.remainder};

	if (needs_tables(comm))
		return comm->places[rank];
	return place;
}

DEV_INLINE struct node_info node_info_of(const struct dev_comm *comm, uint32_t node)
{
	const uint32_t first = node * comm->local_ranks;
	const struct node_info info = {(uint16_t)first, (uint16_t)comm->local_ranks,
				       regular_link(comm, node),
				       (uint16_t)(first + comm->local_rank)};

	if (needs_tables(comm))
		return comm->node_infos[node];
	return info;
}

DEV_INLINE uint32_t rank_in_node(const struct dev_comm *comm, struct node_info node, uint32_t nth)
{
	if (needs_tables(comm))
		return comm->members[node.first + nth];
	return node.first + nth;
}

DEV_INLINE uint32_t rank_of_local(const struct dev_comm *comm, uint32_t local_rank)
{
	if (needs_tables(comm))
		return comm->local_members[local_rank];
	return comm->rank - comm->local_rank + local_rank;
}

/* A rank's number on its own node. */
DEV_INLINE uint32_t local_rank_of(const struct dev_comm *comm, uint32_t rank)
{
	return place_of(comm, rank).local_rank;
}

DEV_INLINE uint32_t link_peer(const struct dev_comm *comm, uint32_t link)
{
	if (needs_tables(comm))
		return comm->link_infos[link].peer;
	return node_info_of(comm, link < comm->node ? link : link + 1).forwarder;
}

/* The n-th rank that a local rank forwards for, or NOBODY. */
DEV_INLINE uint32_t forwarded_source(const struct dev_comm *comm, uint32_t forwarder, uint32_t nth)
{
	if (needs_tables(comm))
		return comm->sources[forwarder * comm->most_sources + nth];
	return rotate(comm->node, nth + 1, comm->nodes) * comm->local_ranks + forwarder;
}

DEV_INLINE bool link_is_p2p(const struct dev_comm *comm, uint32_t link)
{
	return IN_FULL(comm->masks) && link >= comm->net_links;
}

#endif
