/* SPDX-License-Identifier: MIT */
/* Checks a transfer's arguments, and turns them into a call for the steps. */
#ifndef FERRY_API_ARGS_H
#define FERRY_API_ARGS_H

#include "api/group.h"

int args_barrier(const struct ferry_group *g, struct call *call);
int args_tally(const struct ferry_group *g, const struct ferry_route *route, const void *ids,
	       int32_t *counts, uint8_t *in_rank, struct call *k);
int args_route(const struct ferry_group *g, const struct ferry_route *route, const void *ids,
	       struct call *call);
/* Makes a route's call the first launch of a dispatch. */
int args_announce(const struct ferry_group *g, const struct ferry_dispatch *args, struct call *k);
int args_masks(const struct ferry_group *g, enum call_kind kind, int32_t *masked, int32_t *live,
	       struct call *k);
int args_dispatch(const struct ferry_group *g, const struct ferry_route *route,
		  const struct ferry_dispatch *args, struct call *call);

/* `weights` becomes the call that must run first, if there is one; otherwise it is left alone. */
int args_combine(const struct ferry_group *g, const struct ferry_route *route,
		 const struct ferry_combine *args, struct call *call, struct call *weights);

#endif
