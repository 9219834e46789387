/* SPDX-License-Identifier: MIT */
/* Headers: each call sends one to every node, and checks that all describe the same call. */
#ifndef FERRY_KERNEL_HEADER_H
#define FERRY_KERNEL_HEADER_H

#include "kernel/chunk.h"
#include "kernel/counts.h"
#include "kernel/transport/buffers.h"
#include "kernel/transport/put.h"
#include "kernel/weights.h"

/* Whose headers a step needs. */
enum header_scope {
	HEADERS_OF_NODE,
	HEADERS_OF_ALL,
};

/* One thread. A route's id is the number of the call that made it. */
DEV_INLINE uint32_t own_shape(const struct coop *coop, uint32_t field)
{
	const struct kernel_args *args = coop->args;
	uint64_t call_number = coop->shmem->seq / SEQ_PER_CALL * CHANNELS + args->transport.channel;

	if (field != SHAPE_ROUTE)
		return args->call.shape[field];
	if (args->call.new_route)
		return args->call.shape[field] + (uint32_t)call_number;
	return args->call.moves ? args->route.head->id : 0;
}

DEV_INLINE const struct header *header_from(const struct transport *t, uint32_t source)
{
	return (const struct header *)buffer_from_source(t, source);
}

/* What this rank sends to each rank of a node: its tokens, and its rows for each expert. */
DEV_INLINE void header_fill_counts(const struct kernel_args *args, struct node_info node,
				   uint32_t *counts, uint32_t n)
{
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;

	coop_for (p, n) {
		struct division at = divide(p, route->header_columns);
		uint32_t rank = rank_in_node(comm, node, at.quotient), column = at.remainder;
		uint32_t expert = route_first_expert(route, rank) + column - 1;
		uint32_t bin = column ? comm->ranks + expert : rank;

		if (!column || expert < route_first_expert(route, rank + 1))
			counts[p] = count_in_tiles(route, comm->ranks, bin, route->tiles);
	}
}

/*
 * Header: tells a node what this call is. Every call sends one to each, even with no tokens.
 *
 * Waits for  the buffer's credit, and a new route's counts
 * Reads      those counts, or the first `weights` of a combine's new ones
 * Writes     the start of the send buffer for that node, and its signal
 */
DEV_INLINE bool header_send(struct coop *coop, uint32_t node, uint32_t weights)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;
	struct header *header = (struct header *)buffer_for_node(t, node, SEND_BUFFER);
	struct node_info to = node_info_of(&t->comm, node);
	uint32_t counts = args->call.new_route ? to.size * args->route.header_columns.n : 0;

	if (!await_room(coop, 0))
		return false;
	/* With masks, a node is a rank. */
	if (node != t->comm.node && coop_is_masked(&t->comm, node))
		return true;
	coop_for_from_last (field, SHAPE_FIELDS)
		header->shape[field] = own_shape(coop, field);
	if (is_first_thread()) {
		header->tokens = args->route.tokens;
		header->vote = args->call.vote;
	}
	weights_copy(args, (float *)(header + 1), weights);
	if (!await_counts(coop))
		return false;
	header_fill_counts(args, to, (uint32_t *)(header + 1), counts);
	coop_sync();
	if (node == t->comm.node)
		signal_local(t, SIGNAL_HEADER, header_seq(coop));
	else if (is_first_thread())
		put_signal(t, to.link, SIGNAL_HEADER, header_seq(coop), 0,
			   (uint32_t)sizeof(*header) + 4 * (counts + weights));
	return true;
}

/* Any one thread. */
DEV_INLINE bool header_wait(const struct coop *coop, uint32_t source)
{
	return source_wait(transport_of(coop), source, SIGNAL_HEADER, header_seq(coop),
			   FAULT_WAIT_HEADER);
}

DEV_INLINE uint32_t scope_ranks(const struct dev_comm *comm, enum header_scope scope)
{
	return scope == HEADERS_OF_ALL ? comm->ranks : comm->local_ranks;
}

/* The node's come first, so that a thread that waits for each in turn finds a dead neighbour. */
DEV_INLINE uint32_t scope_rank(const struct dev_comm *comm, uint32_t nth)
{
	struct node_info from = node_info_of(comm, comm->node);

	from.first = (uint16_t)rotate(from.first, nth, comm->ranks);
	return rank_in_node(comm, from, 0);
}

/*
 * The host refuses an excluded rank's calls, but cannot refuse a replay. That must not judge its
 * peers' headers, which may be those of any call that it missed. So it masks them all first.
 */
DEV_NOINLINE void peers_mask_if_excluded(const struct dev_comm *comm)
{
	if (!coop_any(is_first_thread() && exclusion_take_up(comm)))
		return;
	coop_for (rank, comm->ranks)
		if (rank != comm->rank)
			store_release_gpu(&comm->masks[rank], 1);
	coop_sync();
}

/* Waits for every header before any is judged, so that every rank can find the same difference. */
DEV_INLINE bool headers_await(const struct coop *coop, enum header_scope scope)
{
	const struct dev_comm *comm = comm_of(coop->args);
	bool ok = true;

	if (IN_FULL(comm->masks) && scope == HEADERS_OF_ALL)
		peers_mask_if_excluded(comm);
	coop_for (i, scope_ranks(comm, scope))
		ok = ok && header_wait(coop, scope_rank(comm, i));
	if (!coop_all(ok))
		return false;
	if (IN_FULL(comm->masks)) {
		coop_for (rank, comm->ranks)
			coop->shmem->absent[rank] = is_masked(comm, rank);
		coop_sync();
	}
	return true;
}

/* After headers_await(): whether a source is masked, and so has no header. */
DEV_INLINE bool is_absent(const struct coop *coop, uint32_t source)
{
	return IN_FULL(comm_of(coop->args)->masks) && coop->shmem->absent[source];
}

/* One thread: fails the group if a source's header describes another call than this rank's. */
DEV_INLINE bool header_check(const struct coop *coop, uint32_t source)
{
	const struct kernel_args *args = coop->args;
	const struct header *header = header_from(&args->transport, source);
	uint32_t most_tokens = OR_DEFAULT(args->route.dense_tokens, (uint32_t)FERRY_MAX_TOKENS);
	bool garbled = header->tokens > most_tokens;
	uint32_t differences = 0, field, named;

	UNROLL
	for (field = 0; field < SHAPE_FIELDS; field++)
		differences |= bit_if(header->shape[field] != own_shape(coop, field), field);
	if (!differences)
		return !garbled || fail(comm_of(args), FAULT_GARBLED, source);
	named = field = lowest_bit(differences);
	if (field == SHAPE_HIDDEN && args->call.shape[SHAPE_FORMAT] == FERRY_BYTES)
		named = SHAPE_ROW_BYTES;
	return fail_shape(comm_of(args), source, named, header->shape[field],
			  own_shape(coop, field));
}

/* Each thread has its own result. */
DEV_INLINE bool headers_check(const struct coop *coop, enum header_scope scope)
{
	const struct dev_comm *comm = comm_of(coop->args);
	bool ok = true;

	coop_for_from_last (i, scope_ranks(comm, scope)) {
		uint32_t source = scope_rank(comm, i);

		if (!is_absent(coop, source) && !header_check(coop, source))
			ok = false;
	}
	return ok;
}

/*
 * Agree: makes sure that other ranks are in the same combine.
 *
 * Waits for  their headers
 * Writes     nothing but a failure
 */
DEV_INLINE bool headers_agree(const struct coop *coop, enum header_scope scope)
{
	if (!headers_await(coop, scope) || !coop_all(headers_check(coop, scope)))
		return false;
	if (scope == HEADERS_OF_ALL)
		credits_copy(transport_of(coop));
	return true;
}

/* For the coop that ends a call, while all its headers are still there. */
DEV_NOINLINE void votes_count(const struct kernel_args *args)
{
	const struct dev_comm *comm = comm_of(args);
	bool any = args->call.vote;

	coop_for (source, comm->ranks)
		if (source != comm->rank && !is_masked(comm, source))
			any |= header_from(&args->transport, source)->vote != 0;
	any = coop_any(any);
	if (is_first_thread())
		*args->call.out_vote = any;
}

#endif
