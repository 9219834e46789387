/* SPDX-License-Identifier: MIT */
/*
 * Chooses a call's coops, and the parts into which they cut its chunks. These are each rank's own
 * choice, and change only the speed. docs/performance.md has the measurements behind them.
 */
#include "api/group.h"

enum {
	COOP_BYTES = 256 << 10, /* with less to move, an SM is better off as one wide coop */
	ITEM_BYTES = 128 << 10, /* with less, a large call's coops spend their time on tables */
	HURRIED_CHUNKS = 2,
	WIRED_CHUNKS = 8, /* in hand: the wire idles until the first of them is done */
};

/* What the choices go by, if routing is even and all ranks have as many tokens. */
struct load {
	uint64_t chunks;   /* in hand at once */
	double item_bytes; /* a coop's share of the cache */
	bool hurries; /* it waits for a wire, and so ends soonest if its first chunks leave soon */
};

/* Cuts chunks finer until `items` uncut ones would about fill the coops. */
static uint32_t parts_for(const struct kernel_args *k, uint64_t items)
{
	uint32_t parts = 1;

	while (parts < k->chunk_tokens && 2 * items * parts <= k->coops)
		parts *= 2;
	return parts;
}

/* And finer still, until a part of a chunk's `bytes` fits a coop's share of the cache. */
static uint32_t parts_cached(const struct kernel_args *k, struct load l, uint64_t items,
			     double bytes)
{
	uint32_t parts = parts_for(k, items);

	while (parts < k->chunk_tokens && bytes > l.item_bytes * parts)
		parts *= 2;
	return parts;
}

static void dispatch_spread(const struct ferry_group *g, struct kernel_args *k, struct load l)
{
	const struct dev_comm *v = &k->view;
	uint32_t packs = parts_for(k, l.hurries ? 1 : l.chunks);
	uint32_t pulls = parts_for(k, l.hurries ? v->nodes : l.chunks * v->ranks);
	uint32_t items = v->num_sources + v->ranks * pulls;

	k->send_parts = divisor_of(packs);
	k->recv_parts = divisor_of(pulls);
	/* Packs lead by what the coops have in hand, or by what stays cached. A wire needs more. */
	k->ahead = MAX(DIV_UP(k->coops, items + packs), g->cache_bytes / 4 / k->slot_bytes);
	if (v->nodes > 1 || k->ahead > k->slots.n / 2)
		k->ahead = k->slots.n / 2;
	if (k->route.tokens > (v->nodes > 1 ? k->slots.n : k->ahead) * k->chunk_tokens)
		items += packs;
	k->chunk_items[0] = divisor_of(items);
	k->chunk_items[1] = divisor_of(items + 1);
	k->plans_first = k->coops >= 4 * (v->num_sources + 1);
	k->fills =
		k->out_ids || k->flags & FERRY_ZERO_PAD ? MIN(k->route.sections + 1, k->coops) : 0;
}

static void combine_spread(struct kernel_args *k, struct load l)
{
	const struct dev_comm *v = &k->view;
	uint64_t turns = l.chunks * v->turns;
	double bytes = chunking_share(v->ranks, k->route.own_topk) * k->slot_bytes;
	uint32_t stages = parts_cached(k, l, turns * MAX(v->locals - 1, 1), bytes);
	/* A node's sum reads from all its ranks, but writes less. */
	uint32_t sums = parts_cached(k, l, turns, bytes * v->locals / 2),
		 homes = parts_for(k, l.chunks);

	k->send_parts = divisor_of(stages);
	k->sum_parts = divisor_of(sums);
	k->recv_parts = k->chunk_items[0] = divisor_of(homes);
	k->turns = divisor_of(v->turns);
	k->turn_stages = divisor_of((v->locals - 1) * stages);
	k->turn_items = divisor_of(k->turn_stages.n + sums);
	k->chunk_items[1] = divisor_of(homes + 1 + v->turns * k->turn_items.n);
	/*
	 * A node's sum trails its stages by the turns that the coops have in hand, so that it
	 * seldom waits. It must stay within the staging ring, and ahead of the sum at home.
	 */
	k->lag = v->locals > 1 ? MAX(k->coops / k->turn_items.n, 1) : 0;
	if (l.hurries)
		k->lag = DIV_UP(k->lag, 4);
	k->lag = MIN(k->lag, k->slots.n / (v->nodes > 1 ? ROUNDS : 2));
}

/* Wide coops end a few items soonest. Narrow ones overlap the waits of many. */
static uint32_t coops_for(const struct ferry_group *g, const struct kernel_args *k, double bytes)
{
	bool stages = k->shape[SHAPE_KIND] == CALL_COMBINE && k->view.locals > 1;
	uint32_t coops = k->sms;

	while (coops < k->sms * g->device->coops_per_sm &&
	       (k->moves ? bytes > (double)coops * COOP_BYTES : coops < k->route.tiles) &&
	       (!stages || 2 * coops <= g->cache_bytes / ITEM_BYTES))
		coops *= 2;
	return coops;
}

void spread_work(const struct ferry_group *g, struct kernel_args *k)
{
	const struct dev_comm *v = &g->view;
	const struct route *r = &k->route;
	/* A rank that cannot tell how much is coming prepares for much. */
	uint32_t tokens = r->tokens ? r->tokens
				    : (k->shape[SHAPE_MAX_TOKENS] ? k->shape[SHAPE_MAX_TOKENS]
								  : FERRY_MAX_TOKENS);
	double bytes = (double)tokens * k->row_bytes,
	       copies = v->ranks * chunking_share(v->ranks, r->own_topk);
	struct load l = {.chunks = DIV_UP(tokens, k->chunk_tokens)};
	bool wired = v->nodes > 1, fits = l.chunks <= k->slots.n;

	if (!k->moves)
		k->sms = MIN(k->sms, r->tiles + 1);
	/* A coop that watches host memory slows its SM's others down. */
	k->coops = coops_for(g, k, wired && fits ? bytes : copies * bytes);
	k->large = 2 * bytes * (r->per_expert ? r->own_topk : copies) > g->cache_bytes
			   ? FROM_CALLER | TO_CALLER
			   : 0;
	l.item_bytes = (double)g->cache_bytes / k->coops;
	l.hurries = wired && fits && k->halves & HALF_COMPLETE;
	l.chunks = MIN(l.chunks, l.hurries ? HURRIED_CHUNKS
					   : (wired && !fits ? WIRED_CHUNKS : k->slots.n / 2));
	if (k->shape[SHAPE_KIND] == CALL_COMBINE)
		combine_spread(k, l);
	else
		dispatch_spread(g, k, l);
}
