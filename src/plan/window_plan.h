/* SPDX-License-Identifier: MIT */
/* Shares a rank's memory budget out among its two windows. All ranks get the same layout. */
#ifndef FERRY_PLAN_WINDOW_PLAN_H
#define FERRY_PLAN_WINDOW_PLAN_H

#include "plan/rank_map.h"
#include "proto/puts.h"

#define DEFAULT_WINDOW_BYTES (UINT64_C(256) << 20)

struct window_request {
	uint64_t budget_bytes;		   /* if 0, the default or what the shape needs */
	uint32_t max_tokens, hidden, topk; /* as in struct ferry_opts */
	uint64_t granule_bytes;		   /* of the device */
	uint32_t rails;
	bool direct; /* the NICs reach the device window */
	uint32_t signals;
};

struct window_plan {
	struct device_layout device;
	struct host_layout host;
	struct put_layout puts;
	uint64_t budget_bytes;
	uint32_t net_buffers, local_buffers;
	uint32_t ring_slots; /* that a staging ring should have */

	/*
	 * The net links' buffers are registered, so they have whole pages of one window or the
	 * other.
	 */
	bool direct; /* of the device window */
	uint64_t net_buffers_at, net_buffers_bytes;

	/* The view and the tables of struct dev_comm: in the device window, and from there. */
	uint64_t tables_at, tables_bytes;
	uint64_t places_at, node_infos_at, members_at, link_infos_at, sources_at;
};

/* Fails with -ENOBUFS if the budget is too small for these nodes. */
int window_plan_make(const struct rank_map *map, struct window_request request,
		     struct window_plan *plan);

static inline uint64_t window_plan_bytes(const struct window_plan *plan)
{
	return plan->device.bytes + plan->host.bytes;
}

/* Soft-RoCE takes no more. A chunk has a quarter of a buffer, so only direct combines meet it. */
static inline uint32_t window_largest_write(const struct window_plan *plan)
{
	return MIN(plan->host.buffer_bytes, 8U << 20);
}

/* A budget that would give larger buffers of this size, or 0 if none would. */
uint64_t window_budget_for(const struct window_plan *plan, uint64_t buffer_bytes);

/* The most that a rank takes of a budget, on any nodes. */
uint64_t window_most_bytes(uint32_t ranks, uint64_t budget_bytes);

#endif
