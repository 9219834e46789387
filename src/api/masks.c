/* SPDX-License-Identifier: MIT */
/* The calls on masks. */
#include "api/args.h"
#include "api/group.h"
#include "util/error.h"

static int masks_check(const struct ferry_group *g)
{
	int err = group_check(g);

	if (!err && !g->comm->map.masks)
		err = error_set(ENOTSUP, "the group was created without `masks`");
	return err;
}

static struct kernel_args masks_args(const struct ferry_group *g, enum call_kind kind)
{
	struct kernel_args args;

	args_begin(g->comm, kind, &args);
	args.schedule.sms = args.schedule.coops = 1;
	return args;
}

/* It takes no lock, so that it answers while a call is stuck. */
static int masks_launch(struct ferry_group *g, struct kernel_args *args, void *stream)
{
	int err = health_check_failure(&g->health);

	return err ? err : group_launch(g, args, stream);
}

int ferry_mask_query(struct ferry_group *g, int32_t *masked, int32_t *live, void *stream)
{
	const struct pointer pointers[] = {{"masked", masked, 4, !live}, {"live", live, 4, false}};
	struct kernel_args args;
	int err = masks_check(g);

	if (!err)
		err = pointers_check(g->comm, pointers, ARRAY_LENGTH(pointers));
	if (err)
		return err;
	args = masks_args(g, CALL_MASK_QUERY);
	args.mask = (struct mask_args){.out_masked = masked, .out_live = live};
	return masks_launch(g, &args, stream);
}

int ferry_mask_peek(struct ferry_group *g, int32_t *masked)
{
	int err = masks_check(g);

	if (err)
		return err;
	if (!masked)
		return error_set(EINVAL, "masked is NULL");
	for (uint32_t rank = 0; rank < g->comm->map.ranks; rank++)
		masked[rank] = mask_load(g->health.ctrl, rank) != MASK_NONE;
	return 0;
}

int mask_launch(struct ferry_group *g, uint32_t rank, void *stream)
{
	struct kernel_args args = masks_args(g, CALL_MASK_SET);

	args.mask.rank = rank;
	return masks_launch(g, &args, stream);
}

int ferry_mask_set(struct ferry_group *g, uint32_t rank, void *stream)
{
	int err = masks_check(g);

	if (err)
		return err;
	if (rank >= g->comm->map.ranks || g->comm->map.ranks == 1)
		return error_set(EINVAL, "cannot mask rank %u in a group of %u", rank,
				 g->comm->map.ranks);
	return mask_launch(g, rank, stream);
}

static int stream_await(struct device *device, void *stream)
{
	static const uint64_t never;

	return device->ops->wait(device, stream, &never);
}

int masks_reset(struct ferry_group *g, bool patient, void *stream)
{
	struct kernel_args args = masks_args(g, CALL_MASK_RESET);
	struct device *device = g->comm->device;
	int err = device->ops->may_wait(device, stream);

	if (!err && has_open_call(&g->open))
		err = error_set(EBUSY, "a call is open: complete it before clearing the masks");
	if (!err)
		err = masks_launch(g, &args, stream);
	if (!err)
		err = stream_await(device, stream);
	if (!err)
		health_reset(&g->health, patient);
	return err;
}

static int view_await(struct ferry_group *g, void *stream)
{
	struct kernel_args args = masks_args(g, CALL_MEND);
	int err = masks_launch(g, &args, stream);

	if (!err)
		err = stream_await(g->comm->device, stream);
	if (!err)
		err = health_check(&g->health);
	return err;
}

static int masks_clear(struct ferry_group *g, bool waits, void *stream)
{
	int err = masks_check(g);

	if (!err)
		err = group_enter(g);
	if (err)
		return err;
	err = masks_reset(g, waits, stream);
	if (!err && waits)
		err = view_await(g, stream);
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
