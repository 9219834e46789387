/* SPDX-License-Identifier: MIT */
/* Puts and waits from the host, and what a kernel needs for its own. None takes the lock. */
#include "api/group.h"
#include "health/describe.h"
#include "util/error.h"

enum {
	BLOCK_PUT_BYTES = 256 << 10 /* of a put within the node */
};

static struct ferry_device device_of(const struct comm *c)
{
	const struct dev_comm *dev = &c->dev;
	const struct put_layout *puts = &c->windows.plan.puts;
	const uint16_t *members = c->map.members + c->map.node_infos[c->map.node].first;
	char *own = own_device_window(&c->windows);
	char *host = dev->host_windows + dev->local_rank * dev->host.bytes;
	struct control *control = (struct control *)own;
	struct ferry_device made = {
		.rank = dev->rank,
		.ranks = dev->ranks,
		.traps = dev->traps,
		.trap_turn = dev->trap_turn,
		.rings = rings_of(&dev->host, host, control),
		.watch = watch_of((struct host_ctrl *)host, dev->timeout_ns),
		.failures = &control->user_failures,
		.fault = &((struct host_ctrl *)host)->user_fault,
	};

	if (!puts->signals)
		return made;
	made.signals = puts->signals;
	made.node_first = members[0];
	made.node_span = members[dev->local_ranks - 1] + 1U - members[0];
	made.local_rank = dev->local_rank;
	made.cells = host + puts->cells_at;
	made.arrays = heap_own(&c->heap);
	made.states = (struct ferry_signal_state *)(own + puts->states_at);
	made.arrays_step = dev->arrays_step;
	made.states_step = dev->device.bytes;
	made.ends = (uint64_t *)(own + puts->ends_at);
	made.local_ranks = (uint16_t *)(own + puts->local_ranks_at);
	made.host_signals = (uint64_t *)(host + puts->host_signals_at);
	return made;
}

int ferry_device_fill(struct ferry_group *g, struct ferry_device *dev, uint32_t layout)
{
	int err = group_check(g);

	if (err)
		return err;
	if (!dev)
		return error_set(EINVAL, "the struct ferry_device is NULL");
	if (layout != FERRY_DEVICE_LAYOUT)
		return error_set(
			EINVAL,
			"the program has layout %u of ferry_device.cuh, and ferry %s has %d: "
			"compile it again",
			layout, ferry_version(), FERRY_DEVICE_LAYOUT);
	*dev = device_of(g->comm);
	return 0;
}

/* Refuses what the kernel would fail the group for. */
static int args_begin(struct ferry_group *g, uint32_t rank, uint32_t signal, struct put_args *args)
{
	const bool may_have_none = !args->waits && signal == FERRY_NO_SIGNAL;
	int err = group_check(g);

	if (err)
		return err;
	args->dev = device_of(g->comm);
	if (rank >= args->dev.ranks)
		return bad_put_describe(FAULT_RANK, rank, 0, args->dev.ranks);
	if (!args->dev.signals || (signal >= args->dev.signals && !may_have_none))
		return bad_put_describe(FAULT_SIGNAL, signal, args->dev.signals, 0);
	args->rank = rank;
	args->signal = signal;
	args->is_local = g->comm->map.places[rank].node == g->comm->map.node;
	return health_check(&g->health);
}

/* A CPU rank has finished when its launch returns. */
static int put_launch(struct ferry_group *g, const struct put_args *args, uint32_t blocks,
		      void *stream)
{
	struct device *device = g->comm->device;
	int err;

	interrupt_begin(group_interrupt(g));
	err = device->ops->put(device, args, blocks, stream);
	interrupt_end();
	if (!err && !device_is_gpu(device))
		err = health_check(&g->health);
	return err;
}

static int place_check(const struct heap *heap, enum fault_code code, const void *at,
		       uint64_t offset, uint64_t bytes)
{
	if (offset + bytes >= offset && heap_holds(heap, at, offset + bytes))
		return 0;
	return bad_put_describe(code, offset, bytes, 0);
}

int ferry_put(struct ferry_group *g, uint32_t rank, void *to, uint64_t to_offset, const void *from,
	      uint64_t from_offset, uint64_t bytes, uint32_t signal, void *stream)
{
	struct put_args args = {.bytes = bytes};
	int err = args_begin(g, rank, signal, &args);
	uint64_t blocks;

	if (!err && bytes)
		err = place_check(&g->comm->heap, FAULT_TARGET, to, to_offset, bytes);
	if (!err && bytes)
		err = place_check(&g->comm->heap, FAULT_SOURCE, from, from_offset, bytes);
	if (err)
		return err;
	if (bytes) {
		args.to = (char *)to + to_offset;
		args.from = (const char *)from + from_offset;
	}
	blocks = MIN(bytes / BLOCK_PUT_BYTES, budget_sms(&g->budget));
	if (!args.is_local || blocks < 2)
		return put_launch(g, &args, 1, stream);

	/* The signal follows all blocks, as a launch of its own. */
	args.signal = FERRY_NO_SIGNAL;
	err = put_launch(g, &args, (uint32_t)blocks, stream);
	args.signal = signal;
	args.bytes = 0;
	if (!err && signal != FERRY_NO_SIGNAL)
		err = put_launch(g, &args, 1, stream);
	return err;
}

int ferry_wait(struct ferry_group *g, uint32_t rank, uint32_t signal, uint32_t count, void *stream)
{
	struct put_args args = {.waits = true, .count = count};
	int err = args_begin(g, rank, signal, &args);

	return err ? err : put_launch(g, &args, 1, stream);
}
