/* SPDX-License-Identifier: MIT */
/* Checks a transfer's arguments, and turns them into a call for the kernels. */
#ifndef FERRY_API_ARGS_H
#define FERRY_API_ARGS_H

#include "api/group.h"

int args_barrier(const struct ferry_group *g, struct kernel_args *call);
int args_tally(const struct ferry_group *g, const struct ferry_route *route, const void *ids,
	       int32_t *counts, uint8_t *in_rank, struct kernel_args *k);
int args_route(const struct ferry_group *g, const struct ferry_route *route, const void *ids,
	       struct kernel_args *call);
/* Makes a route's call the first launch of a dispatch. */
int args_announce(const struct ferry_group *g, const struct ferry_dispatch *args,
		  struct kernel_args *k);
int args_masks(const struct ferry_group *g, enum call_kind kind, int32_t *masked, int32_t *live,
	       struct kernel_args *k);
int args_dispatch(const struct ferry_group *g, const struct ferry_route *route,
		  const struct ferry_dispatch *args, struct kernel_args *call);

/* `weights` becomes the call that must run first, if there is one; otherwise it is left alone. */
int args_combine(const struct ferry_group *g, const struct ferry_route *route,
		 const struct ferry_combine *args, struct kernel_args *call,
		 struct kernel_args *weights);

#endif
