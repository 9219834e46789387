/* SPDX-License-Identifier: MIT */
#include "plan/route_layout.h"
#include "util/error.h"
#include "util/hash.h"

int route_check_limits(uint32_t tokens, uint32_t experts, uint32_t topk)
{
	if (tokens > FERRY_MAX_TOKENS)
		return error_set(EINVAL, "%u tokens: the limit is %d", tokens, FERRY_MAX_TOKENS);
	if (!experts || experts > FERRY_MAX_EXPERTS)
		return error_set(EINVAL, "experts is %u: the limits are 1 and %d", experts,
				 FERRY_MAX_EXPERTS);
	if (!topk || topk > FERRY_MAX_TOPK)
		return error_set(EINVAL, "topk is %u: the limits are 1 and %d", topk,
				 FERRY_MAX_TOPK);
	return 0;
}

static void shape_derive(const struct rank_map *map, const struct ferry_route *from,
			 struct route *r)
{
	const uint32_t share = from->experts / map->ranks;
	const bool bins_suffice = map->ranks + from->experts <= COUNT_BINS;

	*r = (struct route){
		.tokens = from->tokens,
		.experts = from->experts,
		.topk = from->topk,
		.own_topk = OR_DEFAULT(from->own_topk, from->topk),
		.batch_tokens = 32 / from->topk,
		.id_bytes = OR_DEFAULT(from->id_bytes, 8),
		.per_expert = from->layout == FERRY_PER_EXPERT,
		.align = MAX(from->align, 1),
		.stride = from->stride,
		.rows = from->rows,
		.flags = from->flags,
		.extent_bytes = OR_DEFAULT(from->extent_bytes, 4),
		.share = share,
		.extra = from->experts % map->ranks,
		.expert_bin_mask = bins_suffice ? DST_NO_EXPERT : COUNT_BINS - FERRY_MAX_RANKS - 1,
		.group_tokens = divisor_of(route_group_tokens(from->topk)),
		.by_topk = divisor_of(from->topk),
		.by_own_topk = divisor_of(OR_DEFAULT(from->own_topk, from->topk)),
		.by_share = divisor_of(share),
		.by_larger_share = divisor_of(share + 1),
		.header_columns = divisor_of(1 + DIV_UP(from->experts, map->ranks)),
		.out_rank_tokens = from->rank_tokens,
		.out_expert_rows = from->expert_rows,
		.out_source_rows = from->source_rows,
		.out_starts = from->starts,
		.out_firsts = from->section_firsts,
		.out_sizes = from->section_sizes,
		.out_needed = from->rows_needed,
		.out_rank_sums = from->rank_sums,
		.out_expert_ends = from->expert_ends,
		.out_expert_totals = from->expert_totals,
		.out_ids_copy = from->ids_copy,
		.rank_period = OR_DEFAULT(from->rank_period, map->ranks),
		.expert_align = MAX(from->expert_align, 1),
	};
	r->first_expert = route_first_expert(r, map->rank);
	r->first_in_node = r->first_expert;
	if (map->regular)
		r->first_in_node -= route_first_expert(r, map->rank - map->local_rank);
	r->local_experts = route_first_expert(r, map->rank + 1) - r->first_expert;
	r->columns = divisor_of(1 + r->local_experts);
	r->sections = r->per_expert ? r->local_experts : map->ranks;
	r->bins = map->ranks + MIN(r->experts, r->expert_bin_mask + 1);
	r->offsets_at = map->ranks;
	r->run_tokens = MIN(COUNT_BINS / r->bins, RUN_GROUPS) * r->group_tokens.n;
	r->starts_at = r->offsets_at + (map->ranks + 1) * r->columns.n;
	r->plan_words = r->starts_at + r->sections + 1;
}

static void recv_part_size(uint32_t ranks, uint32_t max_tokens, struct route *r)
{
	const uint64_t all_tokens = (uint64_t)ranks * max_tokens;

	r->recv_room = (uint32_t)MIN(route_row_limit(r), OR_DEFAULT(all_tokens, r->rows));
	if (r->recv_room == all_tokens)
		r->dense_tokens = max_tokens;
}

static void tiles_size(struct route *r)
{
	uint32_t tokens = r->group_tokens.n;

	while (tokens * MAX_TILES < r->tokens)
		tokens *= 2;
	r->tile_tokens = divisor_of(tokens);
	r->tiles = DIV_UP(r->tokens, tokens);
}

/* Of all that a kept route's send part depends on. */
static uint32_t key_of(uint32_t key, const struct route *r)
{
	const uint32_t words[] = {r->tokens, r->experts, r->topk,  r->per_expert,
				  r->flags,  r->align,	 r->stride};

	for (size_t i = 0; i < ARRAY_LENGTH(words); i++)
		key = hash_add(key, words[i]);
	return key;
}

struct part {
	uintptr_t start; /* an integer, since it may be NULL */
	uint64_t bytes;
};

static void *part_take(struct part *part, uint64_t bytes)
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	return (void *)(part->start + region_take(&part->bytes, bytes));
}

/* No size falls as tokens or rows rise, so parts that were sized for more will do. */
static struct route_sizes tables_place(const struct rank_map *map, const struct ferry_route *from,
				       struct route *r)
{
	const uint64_t word = sizeof(uint32_t), ranks = map->ranks;
	const uint64_t groups = DIV_UP(r->tokens, r->group_tokens.n);
	struct part send = {(uintptr_t)from->send_part, 0}, recv = {(uintptr_t)from->recv_part, 0};

	r->head = part_take(&send, sizeof(*r->head) + sizeof(*route_view(r)));
	r->plan = part_take(&send, word * r->plan_words);
	r->tile_counts = part_take(&send, word * MIN(groups, MAX_TILES) * (ranks + r->experts));
	r->token_bits = part_take(&send, word * groups * map->nodes);
	r->send_entries = part_take(&send, sizeof(struct send_entry) * r->tokens * r->topk);
	r->recv_tokens = part_take(&recv, word * r->recv_room);
	r->recv_entries = part_take(&recv, sizeof(struct recv_entry) * r->recv_room * r->topk);
	if (r->flags & FERRY_SORT_SLOTS)
		r->sorted_columns = part_take(&recv, (uint64_t)r->rows * r->topk);
	return (struct route_sizes){send.bytes, recv.bytes};
}

struct route_sizes route_layout(const struct rank_map *map, uint32_t group_key,
				const struct ferry_route *from, struct route *route)
{
	shape_derive(map, from, route);
	recv_part_size(map->ranks, from->max_tokens, route);
	tiles_size(route);
	route->key = key_of(group_key, route);
	return tables_place(map, from, route);
}
