/* SPDX-License-Identifier: MIT */
/* Headers: each call sends one to every node, and checks that all describe the same call. */
#ifndef FERRY_KERNEL_HEADER_H
#define FERRY_KERNEL_HEADER_H

#include "kernel/slices.h"
#include "kernel/transport/buffers.h"
#include "kernel/transport/put.h"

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
	return coop->shmem->route_id;
}

DEV_INLINE const struct header *header_from(const struct transport *t, uint32_t source)
{
	return (const struct header *)buffer_from_source(t, source);
}

/* Once the call has room. `intent` is one of proto/box.h. */
DEV_INLINE void intent_send(const struct coop *coop, uint32_t intent)
{
	const struct transport *t = transport_of(coop);

	coop_for_from_middle (holder, t->comm.local_ranks)
		store_after_reads_sys(&local_peer_of(t, holder, t->comm.local_rank)->intent,
				      coop->shmem->seq + intent);
}

DEV_INLINE struct node_span nodes_part(uint32_t nodes, uint32_t part, struct divisor parts)
{
	const struct slice s = part_of(nodes, part, parts);
	const struct node_span span = {s.token, s.token + s.n};

	return span;
}

DEV_INLINE bool span_has_node(const struct dev_comm *comm, struct node_span span, uint32_t node)
{
	return rotate(node, comm->nodes - 1 - comm->node, comm->nodes) - span.first <
	       span.end - span.first;
}

/* One thread. */
DEV_INLINE struct header *header_for(const struct transport *t, uint32_t node)
{
	return (struct header *)buffer_for_node(t, node, SEND_BUFFER);
}

/* The same for each of a span's nodes that is `step` after the last, from its n-th. */
#define header_for_each(header, t, span, nth, step)                                                \
	ROLLED                                                                                     \
	for (uint32_t header##_nth = (span).first + (nth); header##_nth < (span).end;              \
	     header##_nth += (step))                                                               \
		for (struct header * (header) =                                                    \
			     header_for(t, header_node(&(t)->comm, header##_nth));                 \
		     header; (header) = NULL)

/* Fills in the headers for some nodes, once their buffers have room. A body follows each. */
DEV_INLINE void headers_begin(const struct coop *coop, struct node_span span)
{
	const struct kernel_args *args = coop->args;
	const struct transport *t = &args->transport;

	if (t->boxes && !(coop->state & HAS_INTENT))
		intent_send(coop, INTENT_UNSTAMPED);
	coop_for_from_middle (p, (span.end - span.first) * SHAPE_FIELDS)
		header_for_each (header, t, span, p / SHAPE_FIELDS, t->comm.nodes)
			header->shape[p % SHAPE_FIELDS] = own_shape(coop, p % SHAPE_FIELDS);
	if (is_spare_warp()) {
		const uint32_t credit = t->comm.links ? credit_to_carry(t) : 0;

		header_for_each (header, t, span, lane(), LANES) {
			header->tokens = args->route.tokens;
			header->vote = args->call.vote;
			header->in_place = args->schedule.in_place;
			header->credit = credit;
		}
	}
}

/* All of a span's nodes but this rank's own. */
DEV_INLINE uint32_t span_puts(const struct dev_comm *comm, struct node_span span)
{
	return MIN(span.end, comm->nodes - 1) - span.first;
}

/* Sends them by themselves. */
DEV_INLINE void headers_send(const struct coop *coop, struct node_span span, uint32_t bytes)
{
	const struct transport *t = transport_of(coop);

	coop_sync();
	put_for (i, span_puts(&t->comm, span))
		put_signal(t, node_info_of(&t->comm, header_node(&t->comm, span.first + i)).link,
			   SIGNAL_HEADER, header_seq(coop), 0, bytes);
	if (span.end == t->comm.nodes)
		signal_local_after(t, span_puts(&t->comm, span), SIGNAL_HEADER, header_seq(coop));
}

/* One thread: waits a while for a local rank's header or first chunk. */
DEV_INLINE bool local_signal_comes(const struct coop *coop, uint32_t local_rank, uint32_t signal)
{
	const struct transport *t = transport_of(coop);
	const uint32_t rank = rank_of_local(&t->comm, local_rank);

	return wait_value(t, own_signal_copy(t, rank, signal), ferry_copy_of(header_seq(coop)),
			  FAULT_NONE, rank)
		       .outcome == WAIT_DONE;
}

/*
 * Before a wait for all headers, and perhaps for all first chunks. Hundreds of threads that each
 * polled a link's would clog the bus, so this awaits each proxy's word for all of them, beside the
 * node's own. If that takes long, it leaves them to the single waits, which know whom to blame.
 */
DEV_INLINE void headers_gather(struct coop *coop, bool with_firsts)
{
	const struct transport *t = transport_of(coop);
	const struct dev_comm *comm = &t->comm;
	uint64_t least = UINT64_MAX;

	if (comm->nodes == 1 || needs_tables(comm) || IN_FULL(t->wait_ns) ||
	    coop->state & HAS_HEADERS)
		return;
	coop_for (holder, comm->local_ranks) {
		uint64_t *copy =
			own_signal_copy(t, rank_of_local(comm, holder), SIGNAL_ALL_HEADERS);
		const uint64_t seen =
			copy_wait(t, copy,
				  signal_in_host(comm, holder, 0, t->channel, SIGNAL_ALL_HEADERS),
				  header_seq(coop), FAULT_NONE, link_peer(comm, 0))
				.value;

		least = MIN(least, seen);
	}
	coop_for_from_middle (i, comm->local_ranks << with_firsts)
		if (!local_signal_comes(coop, i >> with_firsts,
					(i & with_firsts) ? 0 : SIGNAL_HEADER))
			least = 0;
	if (with_firsts && coop_all(least > header_seq(coop)))
		coop->state |= HAS_HEADERS | HAS_FIRSTS;
	else if (coop_all(least >= header_seq(coop)))
		coop->state |= HAS_HEADERS;
}

/* Any one thread. */
DEV_INLINE bool header_wait(const struct coop *coop, uint32_t source)
{
	if (coop->state & HAS_HEADERS)
		return true;
	return source_wait(transport_of(coop), source, SIGNAL_HEADER, header_seq(coop),
			   FAULT_WAIT_HEADER);
}

/* The same for a rank of this node. */
DEV_INLINE bool local_header_wait(const struct coop *coop, uint32_t rank)
{
	const struct transport *t = transport_of(coop);

	return wait_for(t, own_signal_copy(t, rank, SIGNAL_HEADER), ferry_copy_of(header_seq(coop)),
			FAULT_WAIT_HEADER, rank);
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

/* Waits for every header before any is judged, so that every rank can find the same difference. */
DEV_INLINE bool headers_await(struct coop *coop, enum header_scope scope)
{
	const struct dev_comm *comm = comm_of(coop->args);
	bool ok = true;

	if (scope == HEADERS_OF_ALL)
		headers_gather(coop, false);
	coop_for (i, scope_ranks(comm, scope))
		ok = ok && header_wait(coop, scope_rank(comm, i));
	return coop_all(ok);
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

		if (!is_masked(comm, source) && !header_check(coop, source))
			ok = false;
	}
	return ok;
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
