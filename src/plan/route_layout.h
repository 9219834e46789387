/* SPDX-License-Identifier: MIT */
/* Turns a route's description into the kernels' form, and places its tables in the two parts. */
#ifndef FERRY_PLAN_ROUTE_LAYOUT_H
#define FERRY_PLAN_ROUTE_LAYOUT_H

#include "plan/rank_map.h"
#include "proto/route.h"

struct route_sizes {
	uint64_t send_bytes, recv_bytes;
};

/* Refuses a shape beyond the limits of ferry.h. */
int route_check_limits(uint32_t tokens, uint32_t experts, uint32_t topk);

/* The description has been checked. Its parts may be NULL, if only their sizes are wanted. */
struct route_sizes route_layout(const struct rank_map *map, uint32_t group_key,
				const struct ferry_route *from, struct route *route);

#endif
