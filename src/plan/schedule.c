/* SPDX-License-Identifier: MIT */
/* docs/design.md has the reasons for these choices. */
#include "plan/schedule.h"
#include "plan/chunking.h"

enum {
	COOP_BYTES = 256 << 10, /* with less to move, an SM is better off as one wide coop */
	ITEM_BYTES = 128 << 10, /* with less, a large call's coops spend their time on tables */
	HURRIED_CHUNKS = 2,
	WIRED_CHUNKS = 8, /* in hand: the wire idles until the first of them is done */
};

/* What the choices go by, if routing is even and all ranks have as many tokens. */
struct load {
	uint32_t coops, chunk_tokens, cache_bytes;
	uint64_t chunks; /* in hand at once */
	bool hurries; /* it waits for a wire, and so ends soonest if its first chunks leave soon */
};

/* Cuts chunks finer until `items` uncut ones would about fill the coops. */
static uint32_t parts_for(struct load load, uint64_t items)
{
	uint32_t parts = 1;

	while (parts < load.chunk_tokens && 2 * items * parts <= load.coops)
		parts *= 2;
	return parts;
}

/* And finer still, until a part of a chunk's `bytes` fits a coop's share of the cache. */
static uint32_t parts_cached(struct load load, uint64_t items, double bytes)
{
	const double coop_bytes = (double)load.cache_bytes / load.coops;
	uint32_t parts = parts_for(load, items);

	while (parts < load.chunk_tokens && bytes > coop_bytes * parts)
		parts *= 2;
	return parts;
}

static void dispatch_schedule(const struct kernel_args *args, struct load load, struct schedule *s)
{
	const struct dev_comm *comm = comm_of(args);
	const uint32_t buf_slots = args->chunk.buf_slots.n;
	uint32_t packs = parts_for(load, load.hurries ? 1 : load.chunks);
	uint32_t pulls = parts_for(load, load.hurries ? comm->nodes : load.chunks * comm->ranks);
	uint32_t items = comm->ranks * pulls;
	uint32_t early_chunks = buf_slots;

	s->pack_parts = divisor_of(packs);
	s->pull_parts = divisor_of(pulls);
	s->pack_lead = buf_slots / 2;
	if (comm->nodes == 1) {
		/*
		 * With no wire to feed, packs lead by what the coops have in hand or the cache
		 * holds.
		 */
		uint32_t in_hand = DIV_UP(load.coops, items + packs);
		uint32_t cached = load.cache_bytes / 4 / args->chunk.slot_bytes;

		s->pack_lead = MIN(s->pack_lead, MAX(in_hand, cached));
		early_chunks = s->pack_lead;
	}
	if (args->route.tokens > early_chunks * load.chunk_tokens)
		items += packs;
	s->chunk_items = divisor_of(items);
	s->chunk_items_in_rounds = divisor_of(items + 1);
	s->plan_first = load.coops >= 4;
	if (args->dispatch.out_ids || args->call.flags & FERRY_ZERO_PAD)
		s->fills = MIN(args->route.sections + 1, load.coops);
}

static void combine_schedule(const struct kernel_args *args, struct load load, struct schedule *s)
{
	const struct dev_comm *comm = comm_of(args);
	const uint32_t local_peers = comm->local_ranks - 1;
	const uint64_t steps = load.chunks * comm->steps_per_chunk;
	const double bytes = even_share(comm->ranks, args->route.own_topk) * args->chunk.slot_bytes;
	uint32_t rank_parts = parts_cached(load, steps * MAX(local_peers, 1), bytes);
	/* A node sum reads from all its ranks, but writes less. */
	uint32_t node_parts = parts_cached(load, steps, bytes * comm->local_ranks / 2);
	uint32_t final_parts = parts_for(load, load.chunks);

	s->rank_parts = divisor_of(rank_parts);
	s->node_parts = divisor_of(node_parts);
	s->final_parts = divisor_of(final_parts);
	s->chunk_steps = divisor_of(comm->steps_per_chunk);
	s->step_rank_items = divisor_of(local_peers * rank_parts);
	s->step_items = divisor_of(s->step_rank_items.n + node_parts);
	s->chunk_items = divisor_of(final_parts);
	s->chunk_items_in_rounds =
		divisor_of(final_parts + 1 + comm->steps_per_chunk * s->step_items.n);
	if (!local_peers)
		return;
	/*
	 * A node sum trails its rank sums by the steps that the coops have in hand, so that it
	 * seldom waits. It must stay within the staging ring, and ahead of the final sum.
	 */
	s->node_lag = MAX(load.coops / s->step_items.n, 1);
	if (load.hurries)
		s->node_lag = DIV_UP(s->node_lag, 4);
	s->node_lag = MIN(s->node_lag, args->chunk.buf_slots.n / (comm->nodes > 1 ? ROUNDS : 2));
}

/* Wide coops end a few items soonest. Narrow ones overlap the waits of many. */
static uint32_t coops_for(const struct kernel_args *args, struct device_share share, double bytes)
{
	const bool stages = kind_of(args) == CALL_COMBINE && comm_of(args)->local_ranks > 1;
	uint32_t coops = share.sms;

	for (; coops < share.sms * share.coops_per_sm; coops *= 2) {
		bool has_work = args->call.moves ? bytes > (double)coops * COOP_BYTES
						 : coops < args->route.tiles;
		bool would_spill_cache = stages && 2 * coops > share.cache_bytes / ITEM_BYTES;

		if (!has_work || would_spill_cache)
			break;
	}
	return coops;
}

/* A rank that cannot tell how much is coming prepares for much. */
static uint32_t tokens_expected(const struct kernel_args *args)
{
	if (args->route.tokens)
		return args->route.tokens;
	return OR_DEFAULT(args->call.shape[SHAPE_MAX_TOKENS], FERRY_MAX_TOKENS);
}

struct schedule schedule_make(const struct kernel_args *args, struct device_share share)
{
	const struct dev_comm *comm = comm_of(args);
	const struct route *route = &args->route;
	const uint32_t tokens = tokens_expected(args), buf_slots = args->chunk.buf_slots.n;
	const double bytes = (double)tokens * args->row.bytes;
	const double ranks_per_token = comm->ranks * even_share(comm->ranks, route->own_topk);
	const double rows_per_token = route->per_expert ? route->own_topk : ranks_per_token;
	const uint32_t chunks = DIV_UP(tokens, args->chunk.tokens);
	const bool wired = comm->nodes > 1, fits = chunks <= buf_slots;
	struct load load = {.chunk_tokens = args->chunk.tokens, .cache_bytes = share.cache_bytes};
	struct schedule s = {0};

	if (!args->call.moves)
		share.sms = MIN(share.sms, route->tiles + 1);
	s.sms = share.sms;
	/* A coop that polls host memory slows its SM's others down. */
	s.coops = load.coops =
		coops_for(args, share, wired && fits ? bytes : ranks_per_token * bytes);
	if (2 * bytes * rows_per_token > share.cache_bytes)
		s.uncached = FROM_CALLER | TO_CALLER;
	load.hurries = wired && fits && args->call.halves & HALF_COMPLETE;
	if (load.hurries)
		load.chunks = MIN(chunks, HURRIED_CHUNKS);
	else if (wired && !fits)
		load.chunks = MIN(chunks, WIRED_CHUNKS);
	else
		load.chunks = MIN(chunks, buf_slots / 2);
	if (kind_of(args) == CALL_COMBINE)
		combine_schedule(args, load, &s);
	else
		dispatch_schedule(args, load, &s);
	return s;
}
