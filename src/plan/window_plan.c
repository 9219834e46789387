/* SPDX-License-Identifier: MIT */
#include "plan/window_plan.h"
#include "proto/chunks.h"
#include "proto/format.h"
#include "util/error.h"
#include <inttypes.h>

#define GPU_PAGE_BYTES (UINT64_C(2) << 20)
#define MOST_PREFILL_BYTES (UINT64_C(1380) << 20) /* cxi before 2.3 is slow past 1.5 GiB */

enum {
	MIN_BUFFER_BYTES = 4 << 10,
	MAX_BUFFER_BYTES = 16 << 20,  /* MAX_BUF_SLOTS chunks of the usual size */
	ROOMY_BUFFER_BYTES = 8 << 20, /* smaller ones give up nothing for boxes */
	RING_SLOT_BYTES = 512 << 10,  /* a whole chunk of the usual size */
	MOST_RING_SLOTS = 64,
	NODE_RING_SLOTS = 8 * MOST_RING_SLOTS, /* of all a rank's rings together */
	ROUND_TOKENS = ROUNDS * GROUP_TOKENS,  /* a whole chunk for each round */
	PREFILL_TOKENS = 4 * ROUND_TOKENS,     /* in a buffer: a credit queues behind the rows */
	DECODE_TOKENS = 1024,
	BOX_BYTES = BOX_CELLS * sizeof(uint64_t),
};

static_assert(MAX_BUFFER_BYTES <= 1 << FERRY_BYTES_BITS,
	      "a descriptor can name any part of a buffer");

static void tables_place(const struct rank_map *map, struct window_plan *plan)
{
	const uint64_t ranks = map->ranks, links = map->most_links;
	uint64_t *end = &plan->tables_bytes;

	if (map->masks)
		region_take(end, sizeof(struct view));
	plan->places_at = region_take(end, sizeof(struct rank_place) * ranks);
	plan->node_infos_at = region_take(end, sizeof(struct node_info) * map->nodes);
	plan->members_at = region_take(end, sizeof(uint16_t) * ranks);
	plan->link_infos_at = region_take(end, sizeof(struct link_info) * links);
	plan->sources_at = region_take(end, sizeof(uint16_t) * map->most_local_ranks * (links + 1));
}

/* Lays out all of the host window but its buffers. */
static void host_place(const struct rank_map *map, uint32_t rails, struct window_plan *plan)
{
	struct host_layout *host = &plan->host;
	struct put_layout *puts = &plan->puts;
	const uint64_t streams = (uint64_t)map->most_links * CHANNELS;
	const uint64_t most_experts = DIV_UP((uint64_t)FERRY_MAX_EXPERTS, map->ranks);
	/* A descriptor for every slot and header, so that a stream never waits for its own. */
	const uint64_t descs = MAX(streams * (MAX_BUF_SLOTS + 1), FERRY_PUTS_UNDER_WAY);
	uint64_t end = 0;

	while (UINT64_C(1) << host->ring_bits < descs)
		host->ring_bits++;
	host->rails = rails;
	host->side_buffers = (uint32_t)streams;
	region_take(&end, sizeof(struct host_ctrl) + map->ranks * sizeof(struct ferry_peer_state) +
				  (map->masks ? plan->tables_bytes : 0));
	host->signals_at =
		region_take(&end, map->most_local_ranks * streams * sizeof(struct signals));
	host->ring_at = region_take(&end, rails * sizeof(struct ferry_desc) << host->ring_bits);
	host->counts_at = region_take(&end, sizeof(int32_t) * (map->ranks + most_experts));
	if (puts->signals && rails) {
		puts->host_signals_at =
			region_take(&end, (uint64_t)map->ranks * puts->signals * SECTOR_BYTES);
		end = ROUND_UP(end, PAGE_BYTES);
		puts->cells_at = region_take(&end, (uint64_t)rails * RAIL_CELLS_BYTES);
	}
	host->bytes = ROUND_UP(end, PAGE_BYTES);
}

/* The same for the device window. */
static void device_place(const struct rank_map *map, struct window_plan *plan)
{
	struct device_layout *device = &plan->device;
	const uint64_t ranks = map->ranks, rings = map->most_local_ranks << map->masks;
	uint64_t end = 0;

	region_take(&end, sizeof(struct control));
	device->local_peers_at = region_take(&end, sizeof(struct local_peer) * rings * CHANNELS);
	device->signals_at = region_take(&end, sizeof(struct signals) * ranks * CHANNELS);
	plan->tables_at = region_take(&end, plan->tables_bytes);
	if (plan->puts.signals) {
		plan->puts.states_at = region_take(&end, sizeof(struct ferry_signal_state) * ranks *
								 plan->puts.signals);
		plan->puts.ends_at = region_take(&end, sizeof(uint64_t) * MOST_ARRAY_PAGES);
		plan->puts.local_ranks_at = region_take(&end, sizeof(uint16_t) * ranks);
	}
	device->buffers_at = end;
}

static bool can_stamp(const struct rank_map *map)
{
	return map->nodes == 1 && !map->masks && map->ranks > 1 && map->ranks <= BOX_RANKS;
}

/* A staging ring has a slot for each node, even where a link's buffer has only one for each round.
 */
static uint64_t ring_bytes_for(const struct window_plan *plan, uint64_t buffer_bytes)
{
	const uint64_t slot_bytes = MIN(buffer_bytes / ROUNDS, RING_SLOT_BYTES);

	return MAX(buffer_bytes, ROUND_UP(plan->ring_slots * slot_bytes, MIN_WRITE_BYTES));
}

static uint64_t all_buffers_bytes(const struct window_plan *plan, uint64_t buffer_bytes)
{
	return plan->net_buffers * buffer_bytes +
	       plan->local_buffers * ring_bytes_for(plan, buffer_bytes);
}

/* The largest buffers that so many bytes are enough for. */
static uint32_t buffer_bytes_within(const struct window_plan *plan, uint64_t bytes)
{
	uint32_t each = 0;

	for (uint32_t step = MAX_BUFFER_BYTES; step >= MIN_WRITE_BYTES; step /= 2)
		if (each + step <= MAX_BUFFER_BYTES &&
		    all_buffers_bytes(plan, each + step) <= bytes)
			each += step;
	return each;
}

/*
 * A buffer that holds so many BF16 tokens in either direction, however they are cut into chunks,
 * and a round of tokens with a row for each slot.
 */
static uint64_t buffer_bytes_for(const struct rank_map *map, struct window_request request,
				 uint32_t tokens)
{
	const uint64_t row_bytes = (uint64_t)BF16_BYTES * request.hidden +
				   FERRY_MAX_TOPK * (sizeof(uint64_t) + sizeof(float)) +
				   CHUNK_HEAD_BYTES;
	const uint64_t counts =
		map->most_local_ranks * (2 + (uint64_t)FERRY_MAX_EXPERTS / map->ranks);
	uint32_t rows = ROUNDS * MAX(request.topk, 1);

	while (rows < MIN(tokens, ROUND_TOKENS) || rows & (rows - 1))
		rows += rows & -rows;
	rows = MAX(rows, tokens > ROUND_TOKENS ? ROUND_UP(tokens, ROUND_TOKENS) : 0);
	/* A header has either the counts or the weights. */
	return ROUND_UP(rows * row_bytes +
				sizeof(uint32_t) * MAX(counts, (uint64_t)tokens * FERRY_MAX_TOPK) +
				LINE_BYTES,
			PAGE_BYTES / 16);
}

/* A decode is to fit its send half. A prefill runs in rounds anyway, and needs long ones. */
static uint64_t budget_for_shape(const struct rank_map *map, struct window_request request,
				 const struct window_plan *plan, uint64_t fixed_bytes)
{
	const uint64_t whole = buffer_bytes_for(map, request, request.max_tokens);
	const uint64_t in_rounds =
		MIN(buffer_bytes_for(map, request, PREFILL_TOKENS), MAX_BUFFER_BYTES);
	uint64_t bytes = MIN(all_buffers_bytes(plan, in_rounds), MOST_PREFILL_BYTES);

	if (!request.max_tokens || !request.hidden || map->nodes == 1)
		return DEFAULT_WINDOW_BYTES;
	if (request.max_tokens <= DECODE_TOKENS && whole <= MAX_BUFFER_BYTES)
		bytes = all_buffers_bytes(plan, whole);
	bytes = MAX(bytes, all_buffers_bytes(
				   plan, MIN(buffer_bytes_for(map, request, 1), MAX_BUFFER_BYTES)));
	return MAX(fixed_bytes + GPU_PAGE_BYTES + bytes, DEFAULT_WINDOW_BYTES);
}

/* What is left of the budget goes to the buffers. Each may have a box too. */
static int buffers_size(const struct rank_map *map, struct window_request request,
			struct window_plan *plan)
{
	const uint64_t fixed =
		plan->host.bytes + plan->device.buffers_at + 2 * (uint64_t)PAGE_BYTES;
	const uint64_t least = fixed + all_buffers_bytes(plan, MIN_BUFFER_BYTES);
	const uint64_t boxes = (uint64_t)plan->local_buffers * BOX_BYTES;
	uint64_t left;

	plan->budget_bytes =
		OR_DEFAULT(request.budget_bytes, budget_for_shape(map, request, plan, fixed));
	if (plan->budget_bytes < least)
		return error_set(ENOBUFS,
				 "a window of %" PRIu64 " bytes is too small for these nodes: set "
				 "FERRY_WINDOW_BYTES to %" PRIu64 " or more",
				 plan->budget_bytes, least);
	left = plan->budget_bytes - fixed;
	/* A GPU rounds up to whole pages. Leave room for that, unless the budget is only a few. */
	if (plan->budget_bytes - least > 4 * GPU_PAGE_BYTES)
		left -= GPU_PAGE_BYTES;
	if (can_stamp(map) && left >= all_buffers_bytes(plan, ROOMY_BUFFER_BYTES) + boxes) {
		plan->device.boxes_at = region_take(&plan->device.buffers_at, boxes);
		left -= boxes;
	}
	plan->host.buffer_bytes = buffer_bytes_within(plan, left);
	plan->device.ring_bytes = (uint32_t)ring_bytes_for(plan, plan->host.buffer_bytes);
	return 0;
}

int window_plan_make(const struct rank_map *map, struct window_request request,
		     struct window_plan *plan)
{
	const bool has_spares = map->masks && map->most_local_ranks > 1;
	const uint64_t local_buffers = (uint64_t)CHANNELS * map->most_local_ranks << has_spares;
	const uint64_t net_buffers = (uint64_t)CHANNELS * map->most_links * 2;
	uint64_t *net_window = request.direct ? &plan->device.bytes : &plan->host.bytes;
	int err;

	*plan = (struct window_plan){
		.net_buffers = (uint32_t)net_buffers,
		.local_buffers = (uint32_t)local_buffers,
		.direct = request.direct,
		.puts.signals = request.signals,
	};
	if (map->most_local_ranks > 1)
		plan->ring_slots = MIN(MIN(map->nodes, MOST_RING_SLOTS),
				       NODE_RING_SLOTS / map->most_local_ranks);
	/* Without a shape the budget cannot grow for the spares. */
	if (has_spares && !request.max_tokens)
		plan->ring_slots /= 2;
	tables_place(map, plan);
	host_place(map, request.rails, plan);
	device_place(map, plan);
	err = buffers_size(map, request, plan);
	if (err)
		return err;
	plan->device.bytes = ROUND_UP(
		plan->device.buffers_at + local_buffers * plan->device.ring_bytes, PAGE_BYTES);
	/* A flush reads one more word, and a signal with no bytes writes another. */
	if (net_buffers)
		plan->net_buffers_bytes = ROUND_UP(
			net_buffers * plan->host.buffer_bytes + 2 * sizeof(uint32_t), PAGE_BYTES);
	plan->net_buffers_at = *net_window;
	*net_window += plan->net_buffers_bytes;
	plan->device.bytes = ROUND_UP(plan->device.bytes, MAX(request.granule_bytes, PAGE_BYTES));
	return 0;
}

uint64_t window_budget_for(const struct window_plan *plan, uint64_t buffer_bytes)
{
	uint64_t more = all_buffers_bytes(plan, ROUND_UP(buffer_bytes, MIN_WRITE_BYTES)) -
			all_buffers_bytes(plan, plan->host.buffer_bytes);

	if (buffer_bytes > MAX_BUFFER_BYTES)
		return 0;
	if (buffer_bytes > ROOMY_BUFFER_BYTES)
		more += (uint64_t)plan->local_buffers * BOX_BYTES;
	return plan->budget_bytes + more + GPU_PAGE_BYTES;
}

uint64_t window_most_bytes(uint32_t ranks, uint64_t budget_bytes)
{
	/*
	 * Every other rank may be a link. The rest grows with the ranks, and is rounded to pages.
	 */
	uint64_t buffers = (uint64_t)CHANNELS * 2 * ranks;
	uint64_t useful =
		buffers * MAX_BUFFER_BYTES + (uint64_t)ranks * PAGE_BYTES + 2 * GPU_PAGE_BYTES;

	return ROUND_UP(MIN(useful, OR_DEFAULT(budget_bytes, DEFAULT_WINDOW_BYTES)),
			GPU_PAGE_BYTES);
}
