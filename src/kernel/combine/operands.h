/* SPDX-License-Identifier: MIT */
/*
 * Finds what a chunk's sums are made of. At each level those are this rank's own rows, and partial
 * sums that other ranks have made. For the chunk's token i, shared memory gets:
 *
 *   own_slots[i]      a bit for each slot whose row is here, which entry[] gives with its weight
 *   dropped_slots[i]  those that add nothing
 *   partial_slots[i]  a bit for the last slot of each partial sum; partials[] has it for every slot
 *   token_bits        bit i, if it has any operand
 */
#ifndef FERRY_KERNEL_COMBINE_OPERANDS_H
#define FERRY_KERNEL_COMBINE_OPERANDS_H

#include "kernel/header.h"

enum {
	SPARE_PLACES = 8 /* cheaper to look at than to rule out */
};

/* A barrier must follow. */
DEV_INLINE void operands_reset(const struct coop *coop)
{
	const struct kernel_args *args = coop->args;
	struct shmem *shmem = coop->shmem;

	coop_for (i, args->chunk.tokens) {
		shmem->rows.own_slots[i] = 0;
		shmem->rows.dropped_slots[i] = 0;
		shmem->rows.partial_slots[i] = 0;
	}
	if (is_first_thread())
		shmem->token_bits = 0;
	if (args->call.flags & FERRY_GRADS)
		coop_for (p, args->chunk.tokens * args->route.topk)
			shmem->rows.batch.partials[p] = NULL;
}

DEV_INLINE struct source source_of(const struct route *route, uint32_t rank)
{
	size_t at = (size_t)rank * route->columns.n;
	struct source source = {rank, route->source_tokens[rank], route->offsets[at],
				route->counts[at]};

	return source;
}

/*
 * Narrows a source's places down to a few more than those of the chunk at `token`. No more places
 * come before the chunk than tokens do, nor after it. Between those bounds each thread tries one.
 */
DEV_INLINE struct source places_search(const struct kernel_args *args, struct source source,
				       uint32_t token)
{
	const uint32_t *tokens = args->route.recv_tokens + source.first_place;
	uint32_t low = source.places - MIN(source.places, source.tokens - token);
	uint32_t high = MIN(source.places, token);

	while (high - low > SPARE_PLACES) {
		uint32_t step = ((high - low) >> highest_bit(COOP_THREADS + 1)) + 1;
		uint32_t at = low + (tid() + 1) * step - 1;

		low += coop_count(at < high && tokens[at] < token) * step;
		high = MIN(high, low + step - 1);
	}
	source.first_place += low;
	source.places = MIN(source.places, high + args->chunk.tokens) - low;
	return source;
}

/*
 * One thread: what the caller gives for a slot of a received row, be that a gradient or a weight.
 */
DEV_INLINE float row_value(const struct kernel_args *args, size_t row, uint32_t slot)
{
	const struct route *route = &args->route;

	if (IN_FULL(route->sorted_columns))
		slot = route->sorted_columns[row * route->topk + slot] % route->topk;
	return args->combine.row_values[route->per_expert ? row : row * route->topk + slot];
}

/* One thread: the new weight of a slot of a source's token, in a combine that has such weights. */
DEV_INLINE float new_weight(const struct kernel_args *args, uint32_t source, uint32_t token,
			    uint32_t slot)
{
	const float *in_header = (const float *)(header_from(&args->transport, source) + 1);

	if (source == comm_of(args)->rank)
		return own_weight(args, token, slot);
	return in_header[token * args->route.topk + slot];
}

/* Lists this rank's rows of a slice's whole chunk, and keeps new weights. A barrier must follow. */
DEV_INLINE void operands_add_own(const struct coop *coop, struct source source, struct slice s)
{
	const struct kernel_args *args = coop->args;
	const struct route *route = &args->route;
	const uint32_t flags = args->call.flags;
	const bool reweighs = args->chunk.header_weights || args->call.weights;
	struct shmem *shmem = coop->shmem;
	uint32_t token = s.token - s.offset, n = MIN(source.tokens - token, args->chunk.tokens);

	if (route->dense_tokens) {
		source.first_place = source.rank * route->dense_tokens + token;
		source.places = n;
	} else {
		source = places_search(args, source, token);
	}
	coop_for (p, source.places * route->topk) {
		struct division at = divide(p, route->by_topk);
		struct recv_entry *kept =
			&route->recv_entries[(size_t)source.first_place * route->topk + p];
		uint32_t i = at.quotient, slot = at.remainder;
		struct recv_entry entry;
		bool overflowed;

		if (!route->dense_tokens)
			i = route->recv_tokens[source.first_place + at.quotient] - token;
		entry.row = kept->row;
		/* Before the test, so that this load does not wait for the one above. */
		if (reweighs)
			entry.weight = new_weight(args, source.rank, token + MIN(i, n - 1), slot);
		else
			entry.weight = kept->weight;
		if (i >= n || (uint32_t)entry.row >= route_row_limit(route))
			continue;
		if (reweighs && i - s.offset < s.n)
			kept->weight = entry.weight;
		overflowed = IN_FULL((uint32_t)entry.row >= route->rows);
		if (IN_FULL(flags & FERRY_ROW_WEIGHTS) && !overflowed)
			entry.weight = row_value(args, (size_t)entry.row, slot);
		if (overflowed ||
		    (bits_of(entry.weight) == WEIGHT_DROPPED && flags & FERRY_WEIGHTED))
			coop_atomic_or(&shmem->rows.dropped_slots[i], 1U << slot);
		shmem->rows.entry[i * route->topk + slot] = entry;
		if (!coop_atomic_or(&shmem->rows.own_slots[i], 1U << slot))
			coop_atomic_or(&shmem->token_bits, 1U << i);
	}
}

/* One thread: lists a partial sum of the chunk's token i, which covers the slots in `slot_bits`. */
DEV_INLINE void operands_add_partial(const struct coop *coop, uint32_t i, uint32_t slot_bits,
				     char *partial)
{
	struct shmem *shmem = coop->shmem;

	if (!coop_atomic_or(&shmem->rows.partial_slots[i], 1U << highest_bit(slot_bits)))
		coop_atomic_or(&shmem->token_bits, 1U << i);
	ROLLED
	for (; slot_bits; slot_bits &= slot_bits - 1)
		shmem->rows.batch.partials[i * coop->args->route.topk + lowest_bit(slot_bits)] =
			partial;
}

/*
 * One thread: a token's slots that have a row here. One without any still sends a sum, of nothing.
 */
DEV_INLINE uint32_t own_rows(const struct shmem *shmem, uint32_t i)
{
	return shmem->rows.own_slots[i] & ~shmem->rows.dropped_slots[i];
}

/* Whether own rows need a sum of their own. Slots that share a row add it once, unless weighted. */
DEV_INLINE bool own_are_inner(const struct kernel_args *args, uint32_t own)
{
	return args->call.flags & FERRY_WEIGHTED || (args->route.per_expert && bit_count(own) > 1);
}

DEV_INLINE char *expert_row(const struct kernel_args *args, struct recv_entry entry)
{
	return args->in.rows + entry.row * args->in.row_step;
}

DEV_INLINE float weight_if_asked(const struct kernel_args *args, float weight)
{
	return args->call.flags & FERRY_WEIGHTED ? weight : 1;
}

/* Gradients follow their row's payload. */
DEV_INLINE float *row_grads(const struct kernel_args *args, char *row)
{
	return (float *)(row + args->row.tail_at);
}

/*
 * One thread: a slot's gradient, from the rank that holds its expert or as the sum of all ranks'.
 */
DEV_NOINLINE float slot_grad(const struct kernel_args *args, const struct shmem *shmem, uint32_t i,
			     uint32_t slot)
{
	uint32_t topk = args->route.topk, own = own_rows(shmem, i);
	const struct recv_entry *entries = shmem->rows.entry + (size_t)i * topk;
	char *const *partials = shmem->rows.batch.partials + (size_t)i * topk;
	float grad = 0;

	if (!(args->call.flags & FERRY_SUM_GRADS)) {
		if (has_bit(own, slot))
			return row_value(args, (size_t)entries[slot].row, slot);
		return partials[slot] ? row_grads(args, partials[slot])[slot] : 0;
	}
	if (own)
		grad = row_value(args, (size_t)entries[lowest_bit(own)].row, slot);
	ROLLED
	for (uint32_t rest = shmem->rows.partial_slots[i]; rest; rest &= rest - 1)
		grad += row_grads(args, partials[lowest_bit(rest)])[slot];
	return grad;
}

#endif
