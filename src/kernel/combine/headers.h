/* SPDX-License-Identifier: MIT */
/* A combine's headers, which carry its new weights if they are few. */
#ifndef FERRY_KERNEL_COMBINE_HEADERS_H
#define FERRY_KERNEL_COMBINE_HEADERS_H

#include "kernel/header.h"
#include "kernel/weights.h"

enum {
	WEIGHTS_IN_FLIGHT = 3 /* a coop of 512 then takes 128 tokens at once */
};

DEV_INLINE uint32_t header_weights_count(const struct kernel_args *args)
{
	return args->chunk.header_weights ? args->route.tokens * args->route.topk : 0;
}

/*
 * Puts the first n weights into some headers. Every rank waits for this, so each thread has several
 * loads in flight, and only then looks for slots that have changed.
 */
DEV_INLINE void weights_copy(const struct kernel_args *args, struct node_span span, uint32_t n)
{
	const struct divisor by_topk = args->route.by_topk;

	ROLLED
	for (uint32_t first = tid(); first < n; first += WEIGHTS_IN_FLIGHT * COOP_THREADS) {
		float weights[WEIGHTS_IN_FLIGHT];
		uint32_t changed = 0;

		UNROLL
		for (uint32_t u = 0; u < WEIGHTS_IN_FLIGHT; u++) {
			struct division at = divide(MIN(first + u * COOP_THREADS, n - 1), by_topk);

			weights[u] = given_weight(args, at.quotient, at.remainder);
			if (args->call.late_ids)
				changed |= bit_if(slot_has_changed(args, at.quotient, at.remainder),
						  u);
		}
		header_for_each (header, &args->transport, span, 0, 1) {
			UNROLL
			for (uint32_t u = 0; u < WEIGHTS_IN_FLIGHT; u++)
				if (first + u * COOP_THREADS < n)
					((float *)(header + 1))[first + u * COOP_THREADS] =
						weights[u];
		}
		ROLLED
		for (; changed; changed &= changed - 1) {
			uint32_t p = first + lowest_bit(changed) * COOP_THREADS;
			struct division at = divide(p, by_topk);

			if (p < n)
				header_for_each (header, &args->transport, span, 0, 1)
					((float *)(header + 1))[p] =
						weight_moved(args, at.quotient, at.remainder);
		}
	}
}

DEV_INLINE void combine_headers_write(const struct coop *coop, struct node_span span)
{
	headers_begin(coop, span);
	weights_copy(coop->args, span, header_weights_count(coop->args));
}

/* After a barrier. The route keeps the weights of this rank's own header, for later calls. */
DEV_INLINE void header_weights_keep(const struct kernel_args *args, struct node_span span)
{
	const struct header *header = header_from(&args->transport, comm_of(args)->rank);

	coop_for_from_last (p, span.end == comm_of(args)->nodes ? header_weights_count(args) : 0)
		args->route.send_entries[p].weight = ((const float *)(header + 1))[p];
}

/* Whether other nodes get theirs with the node sums of the first chunk. */
DEV_INLINE bool combine_headers_ride(const struct coop *coop)
{
	return coop->args->schedule.headers_ride && coop->shmem->most_tokens;
}

/* Headers: as a dispatch's, for a part of the nodes. */
DEV_INLINE bool combine_headers_send(struct coop *coop, uint32_t part)
{
	const struct kernel_args *args = coop->args;
	struct node_span span = nodes_part(comm_of(args)->nodes, part, args->schedule.header_parts);

	if (combine_headers_ride(coop))
		span.first = span.end - 1;
	if (!await_room(coop, 0))
		return false;
	combine_headers_write(coop, span);
	headers_send(coop, span,
		     sizeof(struct header) + sizeof(float) * header_weights_count(args));
	header_weights_keep(args, span);
	return true;
}

#endif
