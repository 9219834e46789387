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

/* Every wait empties a GPU's first cache, so one build reads a copy in shared memory. */
#define TABLE(comm, name) ((__typeof__((comm)->name))table_find(comm, (comm)->name))

DEV_INLINE const void *table_find(const struct dev_comm *comm, const void *table)
{
	if (BUILD == BUILD_MASKED)
		table = table_copy() + (uint32_t)((const char *)table - (const char *)comm->view);
	return table;
}

/* For the whole coop, before it reads any, and again once the view has changed. */
DEV_INLINE void tables_copy(const struct dev_comm *comm)
{
	if (BUILD == BUILD_MASKED) {
		coop_for (i, comm->view_words)
			((uint64_t *)table_copy())[i] = ((const uint64_t *)comm->view)[i];
		coop_sync();
	}
}

DEV_INLINE bool needs_tables(const struct dev_comm *comm)
{
	return BUILD == BUILD_MASKED || IN_FULL(!comm->regular);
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
		return TABLE(comm, places)[rank];
	return place;
}

DEV_INLINE struct node_info node_info_of(const struct dev_comm *comm, uint32_t node)
{
	const uint32_t first = node * comm->local_ranks;
	const struct node_info info = {(uint16_t)first, (uint16_t)comm->local_ranks,
				       regular_link(comm, node),
				       (uint16_t)(first + comm->local_rank)};

	if (needs_tables(comm))
		return TABLE(comm, node_infos)[node];
	return info;
}

DEV_INLINE uint32_t rank_in_node(const struct dev_comm *comm, struct node_info node, uint32_t nth)
{
	if (needs_tables(comm))
		return TABLE(comm, members)[node.first + nth];
	return node.first + nth;
}

DEV_INLINE uint32_t rank_of_local(const struct dev_comm *comm, uint32_t local_rank)
{
	if (needs_tables(comm))
		return TABLE(comm, local_members)[local_rank];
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
		return TABLE(comm, link_infos)[link].peer;
	return node_info_of(comm, link < comm->node ? link : link + 1).forwarder;
}

/* The n-th rank that a local rank forwards for, or NOBODY. */
DEV_INLINE uint32_t forwarded_source(const struct dev_comm *comm, uint32_t forwarder, uint32_t nth)
{
	if (needs_tables(comm))
		return TABLE(comm, sources)[forwarder * comm->most_sources + nth];
	return rotate(comm->node, nth + 1, comm->nodes) * comm->local_ranks + forwarder;
}

/* ---- With masks. A view changes only while one coop of the rank runs. ---- */

DEV_INLINE bool is_masked(const struct dev_comm *comm, uint32_t rank)
{
	return IN_MASKED(comm->view) && TABLE(comm, view)->masked[rank];
}

/* Its windows may be missing, or be changing hands: nothing may touch them. */
DEV_INLINE bool local_is_masked(const struct dev_comm *comm, uint32_t local_rank)
{
	return IN_MASKED(comm->view) && !has_bit(TABLE(comm, view)->live, local_rank);
}

DEV_INLINE bool link_is_idle(const struct dev_comm *comm, uint32_t link)
{
	return IN_MASKED(comm->view) && TABLE(comm, link_infos)[link].is_idle;
}

#endif
