/* SPDX-License-Identifier: MIT */
#include "test/unit/cluster.h"
#include <criterion/criterion.h>
#include <string.h>

void cluster_map(struct cluster cluster, uint32_t rank, struct rank_map *map)
{
	const uint32_t ranks = (uint32_t)strlen(cluster.nodes);
	struct rank_site sites[FERRY_MAX_RANKS];
	uint16_t node_of[FERRY_MAX_RANKS];

	for (uint32_t i = 0; i < ranks; i++)
		sites[i] = (struct rank_site){.machine = (uint32_t)cluster.nodes[i]};
	nodes_assign(sites, ranks, FERRY_MAX_RANKS, node_of);
	rank_map_make(map, rank, ranks, node_of, cluster.masks);
}

int cluster_window(struct cluster cluster, const struct rank_map *map, struct window_plan *window)
{
	const struct window_request request = {
		.budget_bytes = cluster.window_bytes,
		.max_tokens = cluster.max_tokens,
		.hidden = cluster.hidden,
		.topk = cluster.topk,
		.granule_bytes = 0,
		.rails = 1,
		.direct = true,
	};

	return window_plan_make(map, request, window);
}

struct kernel_args cluster_call(struct cluster cluster, const struct rank_map *map,
				struct paper_call call)
{
	static struct view view;
	const struct ferry_route route = {
		.tokens = call.tokens,
		.max_tokens = call.max_tokens,
		.experts = OR_DEFAULT(call.experts, 256),
		.topk = call.topk,
		.layout = call.per_expert ? FERRY_PER_EXPERT : FERRY_PER_RANK,
		.stride = call.stride,
		.rows = OR_DEFAULT(call.rows, map->ranks * call.max_tokens),
	};
	struct chunk_request request = {
		.payload_bytes = (uint64_t)BF16_BYTES * call.hidden,
		.max_tokens = call.max_tokens,
		.combines = call.kind == CALL_COMBINE,
		.allows_direct = call.kind == CALL_COMBINE && !call.no_node_sum &&
				 !(call.flags & FERRY_GRADS),
		.forwards = call.no_node_sum,
	};
	struct kernel_args args = {
		.call.shape = {[SHAPE_KIND] = call.kind, [SHAPE_MAX_TOKENS] = call.max_tokens},
		.call.flags = call.flags,
		.call.halves = call.halves,
		.call.moves = true,
		.call.aligned = !call.unaligned,
		.call.registered = call.registered,
	};
	struct window_plan window;

	args.call.new_route = call.kind == CALL_ROUTE_AND_DISPATCH;
	rank_map_counts(map, &args.transport.comm);
	if (cluster.masks)
		args.transport.comm.view = &view;
	route_layout(map, 0, &route, &args.route);
	cr_assert_eq(cluster_window(cluster, map, &window), 0);
	if (call.new_weights)
		request.header_weights = chunking_fits_weights(&window, call.max_tokens, call.topk,
							       request.payload_bytes);
	cr_assert_eq(chunking_make(map, &window, &args.route, request, &args.row, &args.chunk), 0);
	args.schedule = schedule_make(&args, call.device);
	return args;
}
