/* SPDX-License-Identifier: MIT */
/* The collective calls: each takes a channel, and launches one half or both. */
#include "api/args.h"
#include "api/group.h"
#include "api/sized.h"
#include "health/describe.h"
#include "profile/profile.h"
#include "util/error.h"
#include <string.h>

#define ANNOUNCED "a route has announced its dispatch, which must be the group's next call"

/* A call on its way to its first launch. */
struct request {
	struct kernel_args args;
	struct kernel_args *first; /* NULL, or one that must run whole before it, on its channel */
	uint32_t sms;		   /* the caller's limit, or 0 */
	void *stream;
	uint32_t *id; /* NULL, or where an open call's goes */
};

static const char *halves_text(uint32_t halves)
{
	if (halves & HALF_PAUSE || !(halves & HALF_COMPLETE))
		return "the start of ";
	return halves == HALF_BOTH ? "" : "the end of ";
}

static int launch(const struct ferry_group *g, struct kernel_args *args, void *stream)
{
	int err;

	log_line(&g->comm->config.log, LOG_TRACE, LOG_CALL,
		 "%s%s: %u tokens, hidden %u, channel %u, %u SMs", halves_text(args->call.halves),
		 call_kind_names[kind_of(args)], args->route.tokens, args->call.shape[SHAPE_HIDDEN],
		 args->transport.channel, args->schedule.sms);
	range_begin(args);
	err = group_launch(g, args, stream);
	range_end();
	return err;
}

static int launch_first(const struct ferry_group *g, const struct request *r,
			struct kernel_args *args, uint32_t halves)
{
	args->call.halves = halves;
	args->schedule = schedule_make(args, budget_share(&g->budget, r->sms));
	return launch(g, args, r->stream);
}

/* The group's failure or the rank's exclusion. With either, it spoils the call's outputs. */
static int failure_apply(struct ferry_group *g, const struct kernel_args *args, void *stream)
{
	struct kernel_args spoil;

	if (!health_check(&g->health))
		return 0;
	g->open.paused = false;
	spoil = *args;
	spoil.call.halves = HALF_SPOIL;
	spoil.schedule.sms = spoil.schedule.coops = 1;
	/* This fails too if an earlier kernel has trapped, but the first cause counts. */
	group_launch(g, &spoil, stream);
	return health_check(&g->health);
}

/* A CPU rank has finished when its launch returns. A GPU's failure shows at the next call. */
static int launch_outcome(struct ferry_group *g, const struct request *r)
{
	if (device_is_gpu(g->comm->device))
		return 0;
	/* An excluded rank may use the channel again, so its call must be left to end. */
	if (r->id && !health_check_failure(&g->health))
		return 0;
	/* A kernel that has failed has spoilt the outputs itself. */
	if (g->health.ctrl->faulted)
		return health_check_failure(&g->health);
	return failure_apply(g, &r->args, r->stream);
}

/*
 * A combine prefers channel 1 and the rest channel 0, so that a layer's calls never wait for each
 * other's credits. Taking channels in turn would not do: a graph would freeze the choice.
 */
static int channel_choose(const struct open_calls *open, struct kernel_args *args)
{
	uint32_t channel = kind_of(args) == CALL_COMBINE ? 1 : 0;
	const struct kernel_args *other;

	if (open->ids[channel])
		channel = !channel;
	if (open->ids[channel])
		return error_set(EBUSY,
				 "two calls are open, which is the limit: complete one first");
	args->transport.channel = channel;
	/* Calls that have taken the channels in turn will probably go on so. */
	args->call.credit_rides = kind_of(args) >= CALL_DISPATCH && channel != open->last_channel &&
				  !open->ids[!channel];
	other = &open->args[!channel];
	if (open->ids[!channel] && other->route.head == args->route.head &&
	    (args->call.new_route || other->call.new_route))
		return error_set(EBUSY, "an open call has this route: complete it first");
	return 0;
}

/* Makes a dispatch the second launch of the call that its route began. */
static int call_resume(const struct kernel_args *route, struct request *r)
{
	struct call *call = &r->args.call;

	if (kind_of(&r->args) != CALL_DISPATCH || r->args.route.head != route->route.head)
		return error_set(EBUSY, ANNOUNCED);
	if (r->id)
		return error_set(EINVAL, "a dispatch that its route has announced runs whole");
	r->args.transport.channel = route->transport.channel;
	call->credit_rides = route->call.credit_rides;
	call->shape[SHAPE_KIND] = CALL_ROUTE_AND_DISPATCH;
	call->vote = route->call.vote;
	if (memcmp(call->shape, route->call.shape, sizeof(call->shape)) != 0)
		return error_set(EINVAL, "the dispatch has another shape than its route announced");
	return 0;
}

/* Whether a send half is sure to send all rows. It follows from the shape, so all ranks agree. */
static bool fits_send_half(const struct kernel_args *args)
{
	if (kind_of(args) == CALL_COMBINE && comm_of(args)->nodes == 1)
		return true;
	return chunking_fits_buffers(&args->chunk, args->call.shape[SHAPE_MAX_TOKENS]);
}

static uint32_t halves_choose(const struct open_calls *open, const struct request *r)
{
	const struct kernel_args *args = &r->args;
	uint32_t halves = HALF_BOTH;

	if (r->id && (!args->call.send_all || fits_send_half(args)))
		halves = HALF_SEND;
	if (open->paused)
		return halves | HALF_RESUME;
	if (kind_of(args) == CALL_ROUTE_AND_DISPATCH && !args->call.moves)
		return halves | HALF_PAUSE;
	return halves;
}

/* Gives a call its channel, or refuses it. */
static int call_admit(struct ferry_group *g, struct request *r)
{
	int err = failure_apply(g, &r->args, r->stream);

	if (err)
		return err;
	if (g->open.paused)
		err = call_resume(&g->open.announced, r);
	else
		err = channel_choose(&g->open, &r->args);
	if (!err && !device_is_gpu(g->comm->device))
		err = route_check_contents(&r->args);
	return err;
}

static uint32_t call_keep_open(struct open_calls *open, const struct kernel_args *args)
{
	open->last_id = open->last_id % UINT32_MAX + 1;
	open->args[args->transport.channel] = *args;
	open->ids[args->transport.channel] = open->last_id;
	return open->last_id;
}

/* With the lock held. */
static int call_start(struct ferry_group *g, struct request *r)
{
	int err = call_admit(g, r);

	if (err)
		return err;
	if (g->profile)
		r->args.transport.profile = profile_entry(&r->args);
	if (r->first) {
		r->first->transport = r->args.transport;
		err = launch_first(g, r, r->first, HALF_BOTH);
	}
	if (!err)
		err = launch_first(g, r, &r->args, halves_choose(&g->open, r));
	if (err)
		return err;
	g->open.paused = false;
	g->open.last_channel = r->args.transport.channel;
	err = launch_outcome(g, r);
	if (!err && r->id)
		*r->id = call_keep_open(&g->open, &r->args);
	return err;
}

static int call_run(struct ferry_group *g, struct request *r)
{
	int err = group_enter(g);

	if (err)
		return err;
	err = call_start(g, r);
	group_leave(g);
	return err;
}

/* With the lock held: makes a route, and waits until its counts are in the host window. */
static int route_count(struct ferry_group *g, struct request *r, struct ferry_counts *counts)
{
	const struct dev_comm *dev = &g->comm->dev;
	struct device *device = g->comm->device;
	const int32_t *got = (int32_t *)(own_host_window(&g->comm->windows) + dev->host.counts_at);
	uint64_t *routed = &g->health.ctrl->routed;
	int err = device->ops->may_wait(device, r->stream);

	*routed = 0;
	r->args.dispatch.host_counts =
		(int32_t *)(dev->host_windows + dev->local_rank * dev->host.bytes +
			    dev->host.counts_at);
	if (!err)
		err = call_start(g, r);
	if (!err)
		err = device->ops->wait(device, r->stream, routed);
	if (!err)
		err = health_check(&g->health);
	if (err)
		return err;
	g->open.paused = r->args.call.halves & HALF_PAUSE;
	g->open.announced = r->args;
	counts->rows = (uint32_t)(*routed - 1);
	if (counts->rank_tokens)
		memcpy(counts->rank_tokens, got, sizeof(*got) * dev->ranks);
	if (counts->expert_rows)
		memcpy(counts->expert_rows, got + dev->ranks,
		       sizeof(*got) * r->args.route.local_experts);
	return 0;
}

int ferry_route(struct ferry_group *g, const struct ferry_route *route, const void *ids,
		struct ferry_counts *counts, void *stream)
{
	struct request r = {.stream = stream};
	struct ferry_counts checked;
	int err = group_check(g);

	if (!err)
		err = route_args(g->comm, route, ids, &r.args);
	if (err)
		return err;
	if (!counts)
		return call_run(g, &r);
	err = sized_copy(&checked, counts, SIZED_COUNTS);
	if (!err && checked.dispatch)
		err = dispatch_announce(g->comm, checked.dispatch, &r.args);
	if (!err)
		err = group_enter(g);
	if (err)
		return err;
	err = route_count(g, &r, counts);
	group_leave(g);
	return err;
}

int ferry_dispatch(struct ferry_group *g, const struct ferry_route *route,
		   const struct ferry_dispatch *args, void *stream, uint32_t *call)
{
	struct request r = {.stream = stream, .id = call};
	int err = group_check(g);

	if (!err)
		err = dispatch_args(g->comm, route, args, &r.args, &r.sms);
	if (!err)
		err = call_run(g, &r);
	return err;
}

int ferry_combine(struct ferry_group *g, const struct ferry_route *route,
		  const struct ferry_combine *args, void *stream, uint32_t *call)
{
	struct request r = {.stream = stream, .id = call};
	struct kernel_args weights = {.call.moves = false};
	int err = group_check(g);

	if (!err)
		err = combine_args(g->comm, route, args, &r.args, &weights, &r.sms);
	if (weights.call.moves)
		r.first = &weights;
	if (!err)
		err = call_run(g, &r);
	return err;
}

int ferry_barrier(struct ferry_group *g, void *stream)
{
	struct request r = {.stream = stream, .sms = 1};
	int err = group_check(g);

	if (err)
		return err;
	args_begin(g->comm, CALL_BARRIER, &r.args);
	err = args_end(g->comm, (struct chunk_request){0}, &r.args);
	if (!err)
		err = call_run(g, &r);
	return err;
}

static int call_complete(struct ferry_group *g, uint32_t id, void *stream)
{
	struct open_calls *open = &g->open;
	const uint32_t channel = open->ids[1] == id ? 1 : 0;
	struct kernel_args *args = &open->args[channel];
	int failure = health_check_failure(&g->health), err = 0;

	if (!id || open->ids[channel] != id)
		return failure ? failure : error_set(EINVAL, "call %u is not open", id);
	if (open->paused)
		return error_set(EBUSY, ANNOUNCED);
	open->ids[channel] = 0;
	if (!failure && !(args->call.halves & HALF_COMPLETE)) {
		args->call.halves = HALF_COMPLETE;
		err = launch(g, args, stream);
	}
	if (!err)
		err = failure_apply(g, args, stream);
	return err;
}

int ferry_complete(struct ferry_group *g, uint32_t call, void *stream)
{
	int err = group_check(g);

	if (!err)
		err = group_enter(g);
	if (err)
		return err;
	err = call_complete(g, call, stream);
	group_leave(g);
	return err;
}
