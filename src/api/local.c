/* SPDX-License-Identifier: MIT */
/* The calls on routes and rows that involve no other rank. */
#include "api/args.h"
#include "api/group.h"

int ferry_route_bytes(struct ferry_group *g, const struct ferry_route *route, size_t *send_bytes,
		      size_t *recv_bytes)
{
	struct route_sizes sizes;
	int err = group_check(g);

	if (!err)
		err = route_sizes(g->comm, route, &sizes);
	if (!err && send_bytes)
		*send_bytes = sizes.send_bytes;
	if (!err && recv_bytes)
		*recv_bytes = sizes.recv_bytes;
	return err;
}

int ferry_tally(struct ferry_group *g, const struct ferry_route *route, const void *ids,
		int32_t *counts, uint8_t *in_rank, void *stream)
{
	struct kernel_args args;
	int err = group_check(g);

	if (!err)
		err = tally_args(g->comm, route,
				 (struct tally_args){ids, (uint32_t *)counts, in_rank}, &args);
	if (!err)
		err = group_launch(g, &args, stream);
	return err;
}

int ferry_weigh(struct ferry_group *g, const struct ferry_weigh *weigh, void *stream)
{
	struct kernel_args args;
	int err = group_check(g);

	if (!err)
		err = weigh_args(g->comm, weigh, &args);
	if (!err)
		err = group_launch(g, &args, stream);
	return err;
}
