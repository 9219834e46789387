/* SPDX-License-Identifier: MIT */
/* docs/design.md has the reasons for these choices. */
#include "plan/schedule.h"
#include "plan/chain.h"
#include "plan/chunking.h"
#include "plan/items.h"
#include "plan/unlisted.h"

enum {
	COOP_BYTES = 256 << 10, /* with less to move, an SM is better off as one wide coop */
	ITEM_BYTES = 256 << 10, /* with less, a large call's coops spend their time on tables */
	SOLO_BYTES = 32 << 10,	/* with less, a chunk is done sooner than parts can be counted */
	LEAST_TURNS = 4,	/* items of each kind, for a coop of a long call */
	SPARE_LEAD = 2,		/* chunks, since a pack takes longer than a pull */
	CACHED_CALLS = 8, /* with room for fewer, the rows of a round trip push out its code */
	HEADER_ITEMS =
		2, /* beside its rows, a call has one that sends headers, and one that checks */
	HURRIED_SUMS = 8, /* that a part should have at most, if a wire waits for it */
	HURRIED_CHUNKS = 4,
	WIRED_CHUNKS = 8, /* in hand: the wire idles until the first of them is done */
	WIRED_SHARE = 8, /* with more of a buffer in hand, a credit is the last thing on the wire */
};

/* What the choices go by, if routing is even and all ranks have as many tokens. */
struct load {
	uint32_t coops, cache_bytes;
	uint32_t chunk_tokens; /* that a chunk is expected to have */
	uint64_t all_chunks;
	uint64_t chunks; /* in hand at once */
	bool hurries; /* it waits for a wire, and so ends soonest if its first chunks leave soon */
};

/* A rank that cannot tell how much is coming prepares for much. */
static uint32_t tokens_expected(const struct kernel_args *args)
{
	if (args->route.tokens)
		return args->route.tokens;
	return OR_DEFAULT(args->call.shape[SHAPE_MAX_TOKENS], FERRY_MAX_TOKENS);
}

/* Whether coops have many items each, so that no one item's time matters. */
static bool is_lasting(struct load load)
{
	return load.all_chunks > 2 * load.chunks;
}

/* Cuts chunks finer until `items` uncut ones would about fill the coops. */
static uint32_t parts_for(struct load load, uint64_t items)
{
	const uint32_t parts = (uint32_t)MIN(MAX(load.coops / items, 1), load.chunk_tokens);

	/* A chunk's tokens are a power of two, and a lasting call does best with equal parts. */
	if (is_lasting(load) && !load.hurries)
		return 0x80000000U >> __builtin_clz(parts);
	return parts;
}

/*
 * And finer still, until a part of a chunk's `bytes` fits a coop's share of the cache, and a long
 * call has enough items that its coops end together.
 */
static uint32_t parts_cached(struct load load, uint64_t items, double bytes)
{
	const double coop_bytes = (double)load.cache_bytes / load.coops;
	uint32_t parts = parts_for(load, items);

	while (parts < load.chunk_tokens && bytes > coop_bytes * parts)
		parts = MIN(2 * parts, load.chunk_tokens);
	if (is_lasting(load) && 2 * parts <= load.chunk_tokens &&
	    load.all_chunks * (items / load.chunks) * parts < (uint64_t)LEAST_TURNS * load.coops)
		parts *= 2;
	return parts;
}

/* The same coops, less those that have other items in hand. */
static struct load load_beside(struct load load, uint32_t items)
{
	load.coops -= MIN(items, load.coops / 4);
	return load;
}

/* The same, if that still leaves most of them: then each coop has but one item. */
static struct load load_less(struct load load, uint64_t items)
{
	if (2 * items <= load.coops)
		load.coops -= (uint32_t)items;
	return load;
}

static bool is_solo(const struct kernel_args *args, struct load load)
{
	return load.chunk_tokens * args->row.payload_bytes <= SOLO_BYTES;
}

/* The coops that a call's first rows have. */
static struct load load_of_first(struct load load, enum chain chain)
{
	return chain == CHAIN_SHORT ? load_beside(load, HEADER_ITEMS) : load;
}

static void packs_schedule(const struct kernel_args *args, struct load load, struct schedule *s)
{
	const uint32_t buf_slots = args->chunk.buf_slots.n;
	const uint32_t own_chunks =
		args->call.moves ? DIV_UP(MAX(args->route.tokens, 1), args->chunk.tokens) : 0;
	uint32_t items = s->chunk_pulls, early_chunks = buf_slots;

	s->pack_lead = buf_slots / 2;
	if (comm_of(args)->nodes == 1 && s->chain == CHAIN_LONG && !s->in_place) {
		/*
		 * With no wire to feed, packs lead by what the coops have in hand or the cache
		 * holds.
		 */
		const uint32_t in_hand = DIV_UP(load.coops, items + s->pack_parts.n) + SPARE_LEAD;
		const uint32_t cached = load.cache_bytes / 4 / args->chunk.slot_bytes;

		s->pack_lead = MIN(s->pack_lead, MAX(in_hand, cached));
		if ((args->call.halves & HALF_BOTH) == HALF_BOTH)
			early_chunks = s->pack_lead;
	}
	s->early_packs = MIN(own_chunks, early_chunks) * s->pack_parts.n;
	if (own_chunks > early_chunks)
		items += s->pack_parts.n;
	s->chunk_items = divisor_of(items);
	s->chunk_items_in_rounds = divisor_of(items + 1);
}

/* Where sources outnumber the coops, a pull takes several, as far as their rows fit its tables. */
static uint32_t pull_sources_for(const struct kernel_args *args, struct load load)
{
	const struct dev_comm *comm = comm_of(args);
	const double rows = even_share(comm->ranks, args->route.own_topk) * load.chunk_tokens;
	const uint64_t pulls = (load.hurries ? 1 : load.chunks) * comm->ranks;
	const uint32_t fit = (uint32_t)(0.75 * args->route.group_tokens.n / rows);

	if (comm->nodes == 1)
		return 1;
	return (uint32_t)MAX(MIN(DIV_UP(pulls, load.coops), MIN(fit, ROSTER_LOTS)), 1);
}

static void dispatch_schedule(const struct kernel_args *args, struct load load, struct schedule *s)
{
	const uint32_t tokens = tokens_expected(args), fills = fills_for(args, load.coops);
	const uint32_t ranks = comm_of(args)->ranks;
	uint32_t packs =
		is_solo(args, load) ? 1 : parts_for(load_of_first(load, s->chain), load.chunks);
	uint32_t pulls = parts_for(load_less(load, HEADER_ITEMS + packs * load.chunks + fills),
				   (load.hurries ? 1 : load.chunks) * ranks);

	/* With no wire to feed, packs need not fill the coops by themselves. */
	if (comm_of(args)->nodes == 1 && is_lasting(load) && !s->in_place)
		packs = pulls = parts_cached(load, load.chunks * ranks, 0);
	s->pack_parts = divisor_of(packs);
	s->pull_parts = divisor_of(pulls);
	s->pull_sources = pull_sources_for(args, load_beside(load, HEADER_ITEMS));
	s->chunk_pulls = DIV_UP(ranks, s->pull_sources) * pulls;
	packs_schedule(args, load, s);
	s->pull_chunks = MIN(DIV_UP(tokens, args->chunk.tokens), args->chunk.buf_slots.n);
	s->pull_first = tokens <= args->chunk.riding_tokens;
	/* Otherwise they go ahead, so that the plan is ready when the first rows come. */
	s->headers_ride = comm_of(args)->nodes > 1 && args->call.moves &&
			  !(args->call.halves & HALF_RESUME) &&
			  args->route.tokens <= args->chunk.riding_tokens;
	s->plan_first = !s->headers_ride && (load.coops >= 4 || s->in_place);
	s->fills = fills;
	s->fixed_sections = sections_are_fixed(args);
	s->one_item_each =
		s->chain == CHAIN_SHORT &&
		HEADER_ITEMS + s->early_packs + fills + s->pull_chunks * s->chunk_items.n <=
			load.coops;
}

static void steps_schedule(const struct kernel_args *args, struct load load, struct schedule *s)
{
	const struct dev_comm *comm = comm_of(args);
	const uint32_t local_peers = comm->local_ranks - 1;
	const struct chunk_layout *chunk = &args->chunk;
	const uint64_t steps = load.chunks * chunk->chunk_steps.n;
	const double bytes = even_share(comm->ranks, args->route.own_topk) * chunk->slot_bytes *
			     chunk->step_sources;
	const double sums = even_share(comm->nodes, args->route.own_topk) * load.chunk_tokens *
			    chunk->step_sources;
	const uint32_t rank_parts = s->in_place || is_solo(args, load)
					    ? 1
					    : parts_cached(load_of_first(load, s->chain),
							   steps * MAX(local_peers, 1), bytes);
	struct load late = load_less(load, HEADER_ITEMS + steps * local_peers * rank_parts);
	const bool shares = comm->nodes == 1 && late.coops < load.coops;
	uint32_t node_parts;

	/* A step of several sources can be cut finer than a chunk. */
	if (load.hurries)
		late.chunk_tokens = MAX(late.chunk_tokens, (uint32_t)(sums / 2));
	/* A node sum reads from all its ranks, but writes less. */
	node_parts = parts_cached(late, steps, bytes * comm->local_ranks / 2);
	if (load.hurries)
		node_parts = MAX(node_parts, MIN((uint32_t)(sums / HURRIED_SUMS), load.coops / 2));
	s->rank_parts = divisor_of(rank_parts);
	s->node_slices = divisor_of(node_parts);
	s->node_shares =
		divisor_of(shares ? shares_for(args, late.coops, tokens_expected(args)) : 1);
	s->node_parts = divisor_of(node_parts * s->node_shares.n);
	s->step_rank_items = divisor_of(local_peers * rank_parts);
	s->step_items = divisor_of(s->step_rank_items.n + s->node_parts.n);
	if (!local_peers)
		return;
	/*
	 * A node sum trails its rank sums by the steps that the coops have in hand, so that it
	 * seldom waits. It must stay within the staging ring, and ahead of the final sum.
	 */
	s->node_lag = MAX(divide(load.coops, s->step_items).quotient, 1);
	if (s->chain == CHAIN_SHORT && comm->nodes == 1)
		s->node_lag = (uint32_t)steps;
	s->node_lag = MIN(s->node_lag, chunk->ring_steps.n / 2);
	if (comm->nodes > 1)
		s->node_lag = MIN(s->node_lag, chunk->buf_slots.n / ROUNDS * chunk->chunk_steps.n);
}

/* Returns the sends, if no rank has more tokens. */
static uint32_t direct_schedule(const struct kernel_args *args, struct load load,
				struct schedule *s)
{
	const struct dev_comm *comm = comm_of(args);
	const uint32_t tokens = MIN(tokens_expected(args), args->chunk.direct_tokens);
	const uint32_t topk = args->route.own_topk;
	const double token_rows = args->chunk.header_weights ? (double)topk / comm->ranks
							     : even_share(comm->ranks, topk);
	uint32_t bits, runs, parts;

	for (uint32_t batches = 0; batches < DIRECT_BATCHES; batches++) {
		const uint32_t lots = args->chunk.direct_ranks.n << batches;

		for (bits = 0;
		     comm->nodes > load.coops << bits && lots << (bits + 1) <= ROSTER_LOTS;)
			bits++;
		s->direct_node_bits[batches] = bits;
	}
	bits = s->direct_node_bits[tokens > args->route.batch_tokens];
	runs = DIV_UP(comm->nodes, 1U << bits);
	parts = (uint32_t)(token_rows * tokens * (comm->local_ranks << bits) * args->row.bytes /
			   SOLO_BYTES) +
		1;
	parts = comm->nodes > MAX_BUF_SLOTS ? 1 : MIN(parts, MAX(load.coops / runs, 1));
	s->direct_parts = divisor_of(parts);
	s->direct_shares =
		divisor_of(shares_for(args, load_less(load, runs * parts + 1).coops, tokens));
	return runs * parts;
}

/* A wire of FP8 is too quick to hide many items, so each coop then gets about one final sum. */
static uint32_t final_parts_for(const struct kernel_args *args, struct load load)
{
	const uint32_t parts = parts_for(load, load.hurries ? 1 : load.chunks);

	if (load.hurries && args->combine.formats.fp8_row.bytes)
		return (uint32_t)MIN(parts, DIV_UP(load.coops, load.all_chunks));
	return parts;
}

static void combine_schedule(const struct kernel_args *args, struct load load, struct schedule *s)
{
	const struct dev_comm *comm = comm_of(args);
	const uint32_t tokens = tokens_expected(args), steps = args->chunk.chunk_steps.n;
	const uint32_t final_parts = final_parts_for(args, load);
	const uint32_t sends = args->chunk.direct_tokens ? direct_schedule(args, load, s) : 0;
	uint64_t items;

	steps_schedule(args, load, s);
	s->header_parts = divisor_of(
		args->chunk.header_weights ? MIN(comm->nodes, DIV_UP(load.coops, 2)) : 1);
	s->headers_ride =
		args->chunk.step_sources > 1 && comm->regular && !args->chunk.header_weights;
	s->final_slices = divisor_of(final_parts);
	s->final_shares = divisor_of(shares_for(args, load.coops / 2, tokens));
	s->chunk_items = s->final_parts = divisor_of(final_parts * s->final_shares.n);
	s->chunk_items_in_rounds = divisor_of(s->final_parts.n + 1 + steps * s->step_items.n);
	items = s->header_parts.n + steps * s->step_items.n +
		(comm->nodes > 1 ? 1 + s->final_parts.n : 0);
	if (tokens <= args->chunk.direct_tokens)
		items = sends + (uint64_t)tokens * s->direct_shares.n;
	s->one_item_each =
		s->chain == CHAIN_SHORT && tokens <= args->chunk.tokens && items < load.coops;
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
	struct load load = {.all_chunks = chunks,
			    .chunk_tokens = MIN(args->chunk.tokens, tokens),
			    .cache_bytes = share.cache_bytes};
	struct schedule s = {.chain = chain_choose(args),
			     .in_place = chain_is_in_place(args, share.in_place)};
	bool is_stamped;

	if (s.chain == CHAIN_LONE)
		return lone_schedule(args, share.sms);
	is_stamped = s.chain == CHAIN_SHORT && chain_is_stamped(args, s.in_place);
	/* A stamped dispatch has its own offer, and none if it must go on with its work list. */
	if (is_stamped && kind_of(args) != CALL_COMBINE)
		s.in_place = false;
	s.plan_words = plan_words_for(args, s.chain);
	/* A coop needs its block to itself to make its own route, and to run the smaller builds. */
	if (s.chain == CHAIN_SHORT)
		share.coops_per_sm = 1;
	if (!args->call.moves)
		share.sms = MIN(share.sms, route->tiles + 1);
	s.sms = share.sms;
	/* A coop that polls host memory slows its SM's others down. */
	s.coops = load.coops =
		coops_for(args, share, wired && fits ? bytes : ranks_per_token * bytes);
	if (CACHED_CALLS * bytes * rows_per_token > share.cache_bytes)
		s.uncached = FROM_CALLER | TO_CALLER;
	load.hurries = wired && fits && args->call.halves & HALF_COMPLETE;
	if (load.hurries)
		load.chunks = MIN(chunks, HURRIED_CHUNKS);
	else if (wired && !fits)
		load.chunks = MIN(MAX(buf_slots / WIRED_SHARE, 1), WIRED_CHUNKS);
	else
		load.chunks = MIN(chunks, buf_slots / 2);
	if (kind_of(args) == CALL_COMBINE)
		combine_schedule(args, load, &s);
	else
		dispatch_schedule(args, load, &s);
	if (is_stamped)
		stamped_schedule(args, &s);
	return s;
}
