/* SPDX-License-Identifier: MIT */
#include "plan/window_plan.h"
#include "util/error.h"
#include <inttypes.h>

#define GPU_PAGE_BYTES (UINT64_C(2) << 20)

enum {
	MIN_BUFFER_BYTES = 4 << 10,
	MAX_BUFFER_BYTES = 16 << 20,  /* MAX_BUF_SLOTS chunks of the usual size */
	ROOMY_BUFFER_BYTES = 8 << 20, /* smaller ones give up nothing for boxes */
	BOX_BYTES = BOX_CELLS * sizeof(uint64_t),
};

static_assert(MAX_BUFFER_BYTES <= 1 << DESC_BITS, "a descriptor can name any part of a buffer");

/* Lays out all of the host window but its buffers. */
static void host_place(const struct rank_map *map, uint32_t rails, struct host_layout *host)
{
	const uint64_t streams = (uint64_t)map->most_net_links * CHANNELS;
	const uint64_t most_experts = DIV_UP((uint64_t)FERRY_MAX_EXPERTS, map->ranks);
	uint64_t end = 0;

	/* A descriptor for every slot and header. */
	while (UINT64_C(1) << host->ring_bits < streams * (MAX_BUF_SLOTS + 1))
		host->ring_bits++;
	host->rails = rails;
	host->side_buffers = (uint32_t)streams;
	region_take(&end, sizeof(struct host_ctrl) + map->ranks * sizeof(struct peer_state));
	host->signals_at =
		region_take(&end, map->most_local_ranks * streams * sizeof(struct signals));
	host->ring_at = region_take(&end, rails * sizeof(struct desc) << host->ring_bits);
	host->counts_at = region_take(&end, sizeof(int32_t) * (map->ranks + most_experts));
	host->bytes = ROUND_UP(end, PAGE_BYTES);
}

/* The same for the device window. */
static void device_place(const struct rank_map *map, struct window_plan *plan)
{
	struct device_layout *device = &plan->device;
	const uint64_t ranks = map->ranks, links = map->most_links;
	uint64_t end = 0;

	region_take(&end, sizeof(struct control));
	device->local_peers_at =
		region_take(&end, sizeof(struct local_peer) * map->most_p2p_ranks * CHANNELS);
	device->signals_at = region_take(&end, sizeof(struct signals) * ranks * CHANNELS);
	if (map->masks)
		plan->masks_at = region_take(&end, sizeof(uint64_t) * (ranks + 1));
	plan->places_at = region_take(&end, sizeof(struct rank_place) * ranks);
	plan->node_infos_at = region_take(&end, sizeof(struct node_info) * map->nodes);
	plan->members_at = region_take(&end, sizeof(uint16_t) * ranks);
	plan->link_infos_at = region_take(&end, sizeof(struct link_info) * links);
	plan->sources_at =
		region_take(&end, sizeof(uint16_t) * map->most_local_ranks * (links + 1));
	device->buffers_at = end;
}

static bool can_stamp(const struct rank_map *map)
{
	return map->nodes == 1 && !map->masks && map->ranks > 1 && map->ranks <= BOX_RANKS;
}

/* What is left of the budget goes to the buffers, in equal parts. Each may have a box too. */
static int buffers_size(const struct rank_map *map, struct window_plan *plan)
{
	const uint64_t budget = plan->budget_bytes;
	uint64_t fixed = plan->host.bytes + plan->device.buffers_at + 2 * (uint64_t)PAGE_BYTES;
	uint64_t least = fixed + (uint64_t)plan->buffers * MIN_BUFFER_BYTES, each;

	if (budget < least)
		return error_set(ENOBUFS,
				 "a window of %" PRIu64 " bytes is too small for these nodes: set "
				 "FERRY_WINDOW_BYTES to %" PRIu64 " or more",
				 budget, least);
	/* A GPU rounds up to whole pages. Leave room for that, unless the budget is only a few. */
	if (budget - least > 4 * GPU_PAGE_BYTES)
		fixed += GPU_PAGE_BYTES;
	each = (budget - fixed) / plan->buffers;
	if (can_stamp(map) && each >= ROOMY_BUFFER_BYTES + BOX_BYTES) {
		plan->device.boxes_at =
			region_take(&plan->device.buffers_at, (uint64_t)plan->buffers * BOX_BYTES);
		each -= BOX_BYTES;
	}
	each = MIN(each, MAX_BUFFER_BYTES);
	plan->host.buffer_bytes = (uint32_t)(each - each % MIN_WRITE_BYTES);
	return 0;
}

int window_plan_make(const struct rank_map *map, struct window_request request,
		     struct window_plan *plan)
{
	const uint64_t local_buffers = (uint64_t)CHANNELS * map->most_p2p_ranks;
	const uint64_t net_buffers = (uint64_t)CHANNELS * map->most_net_links * 2;
	uint64_t *net_window = request.direct ? &plan->device.bytes : &plan->host.bytes;
	int err;

	*plan = (struct window_plan){
		.budget_bytes = request.budget_bytes,
		.buffers = (uint32_t)(local_buffers + net_buffers),
		.direct = request.direct,
	};
	host_place(map, request.rails, &plan->host);
	device_place(map, plan);
	err = buffers_size(map, plan);
	if (err)
		return err;
	plan->device.bytes = ROUND_UP(
		plan->device.buffers_at + local_buffers * plan->host.buffer_bytes, PAGE_BYTES);
	/* A flush reads one more word. */
	if (net_buffers)
		plan->net_buffers_bytes = ROUND_UP(
			net_buffers * plan->host.buffer_bytes + sizeof(uint32_t), PAGE_BYTES);
	plan->net_buffers_at = *net_window;
	*net_window += plan->net_buffers_bytes;
	plan->device.bytes = ROUND_UP(plan->device.bytes, MAX(request.granule_bytes, PAGE_BYTES));
	return 0;
}

uint64_t window_budget_for(const struct window_plan *plan, uint64_t buffer_bytes)
{
	uint64_t more = ROUND_UP(buffer_bytes, MIN_WRITE_BYTES) - plan->host.buffer_bytes;

	if (buffer_bytes > MAX_BUFFER_BYTES)
		return 0;
	if (buffer_bytes > ROOMY_BUFFER_BYTES)
		more += BOX_BYTES;
	return plan->budget_bytes + more * plan->buffers + GPU_PAGE_BYTES;
}

uint64_t window_most_bytes(uint32_t ranks, uint64_t budget_bytes)
{
	/*
	 * Every other rank may be a link. The rest grows with the ranks, and is rounded to pages.
	 */
	uint64_t buffers = CHANNELS * (2 * (uint64_t)ranks - 1);
	uint64_t useful =
		buffers * MAX_BUFFER_BYTES + (uint64_t)ranks * PAGE_BYTES + 2 * GPU_PAGE_BYTES;

	return ROUND_UP(MIN(useful, budget_bytes), GPU_PAGE_BYTES);
}
