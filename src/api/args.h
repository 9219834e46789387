/* SPDX-License-Identifier: MIT */
/* Checks a call's arguments, and turns them into the kernels'. Nothing here changes the group. */
#ifndef FERRY_API_ARGS_H
#define FERRY_API_ARGS_H

#include "plan/chunking.h"
#include "plan/route_layout.h"
#include "setup/comm.h"

/* ---- args.c: what calls of any kind need ---- */

struct pointer {
	const char *name;
	const void *at;
	uint32_t align;
	bool needed;
};

int pointers_check(const struct comm *comm, const struct pointer *pointers, size_t n);
int flags_check(uint32_t flags, uint32_t known, const char *call);

/* Of an id or an extent, if it is given. */
int width_check(const char *name, uint32_t bytes);

/* Of rows that a combine adds up. */
int summed_rows_check(uint32_t format, uint32_t hidden);

/* The caller's rows of `hidden` elements. `stride_bytes` is 0 if they are dense. */
struct rows {
	const char *name;
	const void *at;
	uint64_t stride_bytes;
	uint32_t hidden, element_bytes;
};

/* Also clears the call's `aligned` if they are not. */
int rows_describe(struct rows rows, struct array *array, struct call *call);

/* Starts on a call: all is zero but its kind and the group. */
void args_begin(const struct comm *comm, enum call_kind kind, struct kernel_args *args);

/* Ends on a local one. It waits for nobody, so it may spread beyond the group's budget of SMs. */
void local_schedule(const struct comm *comm, uint32_t coops, struct kernel_args *args);

/* Ends on a collective one: checks the route's pointers, and chooses the chunks. */
int args_end(const struct comm *comm, struct chunk_request request, struct kernel_args *args);

/* ---- route.c ---- */

int route_read(const struct comm *comm, const struct ferry_route *from, struct kernel_args *args);
int route_sizes(const struct comm *comm, const struct ferry_route *from, struct route_sizes *sizes);

/*
 * For a CPU rank, whose host can read the ids and the route, and so refuse what a GPU must fail on.
 */
int route_check_contents(const struct kernel_args *args);

int route_args(const struct comm *comm, const struct ferry_route *route, const void *ids,
	       struct kernel_args *args);
int tally_args(const struct comm *comm, const struct ferry_route *route, struct tally_args tally,
	       struct kernel_args *args);

/* ---- dispatch.c and combine.c. `sms` gets the caller's limit, or 0. ---- */

int dispatch_args(const struct comm *comm, const struct ferry_route *route,
		  const struct ferry_dispatch *from, struct kernel_args *args, uint32_t *sms);

/* Makes a route's call the first launch of a dispatch. */
int dispatch_announce(const struct comm *comm, const struct ferry_dispatch *from,
		      struct kernel_args *args);

/* `weights` becomes the call that must run first, if there is one; otherwise it is left alone. */
int combine_args(const struct comm *comm, const struct ferry_route *route,
		 const struct ferry_combine *from, struct kernel_args *args,
		 struct kernel_args *weights, uint32_t *sms);

/* ---- weigh.c ---- */

int weigh_args(const struct comm *comm, const struct ferry_weigh *from, struct kernel_args *args);

#endif
