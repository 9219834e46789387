/* SPDX-License-Identifier: MIT */
/*
 * A plan says where a rank's received rows go. It is a run of words, in the route's send part or in
 * a coop's shared memory:
 *
 *   tokens   [ranks]              all that each source has, wherever they go
 *   offsets  [ranks + 1][columns] what earlier sources send here: tokens, then each expert's rows
 *   starts   [sections + 1]       each section's first row, then the rows needed
 */
#ifndef FERRY_PROTO_PLAN_H
#define FERRY_PROTO_PLAN_H

#include "proto/route.h"

DEV_INLINE const uint32_t *plan_offsets(const struct route *route, const uint32_t *plan,
					uint32_t source)
{
	return plan + (route->offsets_at + source * route->columns.n);
}

DEV_INLINE const uint32_t *plan_starts(const struct route *route, const uint32_t *plan)
{
	return plan + route->starts_at;
}

/* What one source sends. */
DEV_INLINE uint32_t plan_count(const struct route *route, const uint32_t *plan, uint32_t source,
			       uint32_t column)
{
	return plan_offsets(route, plan, source + 1)[column] -
	       plan_offsets(route, plan, source)[column];
}

/* [local experts] the slots that name each. These are the last of the offsets. */
DEV_INLINE const uint32_t *plan_expert_rows(const struct route *route, const uint32_t *plan)
{
	return plan_starts(route, plan) - route->local_experts;
}

/* Without padding. */
DEV_INLINE uint32_t plan_section_rows(const struct route *route, const uint32_t *plan,
				      uint32_t section)
{
	if (route->per_expert)
		return plan_expert_rows(route, plan)[section];
	return plan_count(route, plan, section, 0);
}

/* Where the last section's tokens end. */
DEV_INLINE uint32_t plan_rows_used(const struct route *route, const uint32_t *plan)
{
	uint32_t last = route->sections - 1;

	if (!route->sections)
		return 0;
	return plan_starts(route, plan)[last] + plan_section_rows(route, plan, last);
}

#endif
