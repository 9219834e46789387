/* SPDX-License-Identifier: MIT */
/* The calls on masks. */
#include "api/args.h"
#include "health/watchdog.h"
#include "util/error.h"

/* It takes no lock, so that it answers while a call is stuck. */
static int masks_launch(struct ferry_group *g, const struct kernel_args *k, void *stream)
{
	int err = fault_check(g);

	return err ? err : g->device->ops->launch(g->device, k, stream);
}

int ferry_mask_query(struct ferry_group *g, int32_t *masked, int32_t *live, void *stream)
{
	struct kernel_args k;
	int err = args_masks(g, CALL_MASK_QUERY, masked, live, &k);

	return err ? err : masks_launch(g, &k, stream);
}

int ferry_mask_peek(struct ferry_group *g, int32_t *masked)
{
	int err = args_masks(g, CALL_MASK_SET, NULL, NULL, &(struct kernel_args){0});

	if (!err && !masked)
		return error_set(EINVAL, "masked is NULL");
	for (uint32_t rank = 0; !err && rank < g->view.ranks; rank++)
		masked[rank] = join_masks(g->watch, rank);
	return err;
}

int ferry_mask_set(struct ferry_group *g, uint32_t rank, void *stream)
{
	struct kernel_args k;
	int err = args_masks(g, CALL_MASK_SET, NULL, NULL, &k);

	if (!err && (rank >= g->view.ranks || g->view.ranks == 1))
		err = error_set(EINVAL, "cannot mask rank %u in a group of %u", rank,
				g->view.ranks);
	k.rank_to_mask = rank;
	return err ? err : masks_launch(g, &k, stream);
}

static int stream_await(struct ferry_group *g, void *stream)
{
	static const uint64_t never;

	return g->device->ops->wait(g->device, stream, &never);
}

static int masks_reset(struct ferry_group *g, struct kernel_args *k, bool patient, void *stream)
{
	int err = g->device->ops->wait(g->device, stream, NULL);

	if (!err && (g->open_id[0] || g->open_id[1] || g->paused))
		err = error_set(EBUSY, "a call is open: complete it before clearing the masks");
	if (!err)
		err = masks_launch(g, k, stream);
	if (!err)
		err = stream_await(g, stream);
	if (!err)
		join_begin(g->watch, patient);
	return err;
}

static int masks_rejoin(struct ferry_group *g, struct kernel_args *k, void *stream)
{
	int err = 0;

	k->shape[SHAPE_KIND] = CALL_REJOIN;
	for (k->channel = 0; !err && k->channel < CHANNELS; k->channel++)
		err = masks_launch(g, k, stream);
	if (!err)
		err = stream_await(g, stream);
	return err ? err : health_check(g);
}

static int masks_clear(struct ferry_group *g, bool waits, void *stream)
{
	struct kernel_args k;
	int err = args_masks(g, CALL_MASK_RESET, NULL, NULL, &k);

	if (!err)
		err = group_enter(g);
	if (err)
		return err;
	err = masks_reset(g, &k, waits, stream);
	if (!err && waits)
		err = masks_rejoin(g, &k, stream);
	group_leave(g);
	return err;
}

int ferry_mask_clear(struct ferry_group *g, void *stream)
{
	return masks_clear(g, true, stream);
}

int ferry_mask_reset(struct ferry_group *g, void *stream)
{
	return masks_clear(g, false, stream);
}
