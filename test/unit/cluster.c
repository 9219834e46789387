/* SPDX-License-Identifier: MIT */
#include "test/unit/cluster.h"
#include <criterion/criterion.h>
#include <string.h>

void cluster_map(struct cluster cluster, uint32_t rank, struct rank_map *map)
{
	const uint32_t ranks = (uint32_t)strlen(cluster.nodes);
	struct rank_site sites[FERRY_MAX_RANKS];
	uint16_t domain_of[FERRY_MAX_RANKS];

	for (uint32_t i = 0; i < ranks; i++)
		sites[i] = (struct rank_site){.machine = (uint32_t)cluster.nodes[i]};
	domains_assign(sites, ranks, FERRY_MAX_RANKS, domain_of);
	rank_map_make(map, rank, ranks, domain_of, cluster.masks);
}

int cluster_window(struct cluster cluster, const struct rank_map *map, struct window_plan *window)
{
	const struct window_request request = {
		.budget_bytes = OR_DEFAULT(cluster.window_bytes, 256 << 20),
		.granule_bytes = 0,
		.rails = 1,
		.direct = true,
	};

	return window_plan_make(map, request, window);
}

struct kernel_args cluster_call(struct cluster cluster, const struct rank_map *map,
				struct paper_call call)
{
	const struct ferry_route route = {.tokens = call.tokens, .experts = 256, .topk = call.topk};
	const struct chunk_request request = {
		.payload_bytes = (uint64_t)BF16_BYTES * call.hidden,
		.combines = call.kind == CALL_COMBINE,
	};
	struct kernel_args args = {
		.call = {.shape[SHAPE_KIND] = call.kind, .halves = call.halves, .moves = true},
	};
	struct window_plan window;

	args.call.new_route = call.kind == CALL_ROUTE_AND_DISPATCH;
	rank_map_counts(map, &args.transport.comm);
	route_layout(map, 0, &route, &args.route);
	cr_assert_eq(cluster_window(cluster, map, &window), 0);
	cr_assert_eq(chunking_make(map, &window, &args.route, request, &args.row, &args.chunk), 0);
	args.schedule = schedule_make(&args, call.device);
	return args;
}
