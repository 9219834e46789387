/* SPDX-License-Identifier: MIT */
/* The collective calls: each takes a channel, and launches one half or both. */
#include "api/args.h"
#include "api/sized.h"
#include "profile/profile.h"
#include "util/error.h"
#include <string.h>

#define ANNOUNCED "a route has announced its dispatch, which must be the group's next call"

static const char *part_name(uint32_t halves)
{
	if (halves & HALF_PAUSE || !(halves & HALF_COMPLETE))
		return "the start of ";
	return halves == HALF_BOTH ? "" : "the end of ";
}

static int launch(struct ferry_group *g, struct kernel_args *k, uint32_t halves, void *stream)
{
	int err;

	k->halves = halves;
	if (halves & HALF_SEND)
		spread_work(g, k);
	log_line(&g->log, LOG_TRACE, LOG_CALL, "%s%s: %u tokens, hidden %u, channel %u, %u SMs",
		 part_name(halves), call_kind_names[k->shape[SHAPE_KIND]], k->route.tokens,
		 k->shape[SHAPE_HIDDEN], k->channel, k->sms);
	range_begin(k);
	err = g->device->ops->launch(g->device, k, stream);
	range_end();
	return err;
}

/* The group's failure or the rank's exclusion. With either, it spoils the call's outputs. */
static int failure_apply(struct ferry_group *g, const struct kernel_args *k, void *stream)
{
	struct kernel_args spoil;
	int err = health_check(g);

	if (!err)
		return 0;
	g->paused = false;
	spoil = *k;
	spoil.halves = HALF_SPOIL;
	spoil.sms = spoil.coops = 1;
	/* This fails too if an earlier kernel has trapped, but the first cause counts. */
	g->device->ops->launch(g->device, &spoil, stream);
	return health_check(g);
}

/* A CPU rank has finished when its launch returns. A GPU's failure shows at the next call. */
static int launch_outcome(struct ferry_group *g, const struct kernel_args *k, bool open,
			  void *stream)
{
	if (g->device->id != FERRY_DEVICE_CPU)
		return 0;
	/* An excluded rank may use the channel again, so its call must be left to end. */
	if (open && !fault_check(g))
		return 0;
	/* Steps that have failed have spoilt the outputs themselves. */
	if (group_ctrl(g)->faulted)
		return fault_check(g);
	return failure_apply(g, k, stream);
}

/*
 * A combine prefers channel 1 and the rest channel 0, so that a layer's calls never wait for each
 * other's credits. Taking channels in turn would not do: a graph would freeze the choice.
 */
static int channel_choose(const struct ferry_group *g, struct kernel_args *k)
{
	k->channel = k->shape[SHAPE_KIND] == CALL_COMBINE;
	if (g->open_id[k->channel])
		k->channel ^= 1;
	if (g->open_id[k->channel])
		return error_set(EBUSY,
				 "two calls are open, which is the limit: complete one first");
	if (g->open_id[!k->channel] && g->open[!k->channel].route.head == k->route.head &&
	    (k->fresh || g->open[!k->channel].fresh))
		return error_set(EBUSY, "an open call has this route: complete it first");
	return 0;
}

/* Makes a dispatch the second launch of the call that its route began. */
static int call_resume(struct ferry_group *g, struct kernel_args *k, bool open)
{
	const struct kernel_args *route = &g->announced;

	if (k->shape[SHAPE_KIND] != CALL_DISPATCH || k->route.head != route->route.head)
		return error_set(EBUSY, ANNOUNCED);
	if (open)
		return error_set(EINVAL, "a dispatch that its route has announced runs whole");
	k->shape[SHAPE_KIND] = CALL_ROUTE_AND_DISPATCH;
	k->channel = route->channel;
	k->vote = route->vote;
	if (memcmp(k->shape, route->shape, sizeof(k->shape)) != 0)
		return error_set(EINVAL, "the dispatch has another shape than its route announced");
	return 0;
}

/* What a call's first launch runs. It is `open` if ferry_complete() is to follow. */
static uint32_t halves_choose(const struct ferry_group *g, const struct kernel_args *k, bool open)
{
	uint32_t halves = HALF_BOTH;

	if (open && (!k->send_all || chunking_fits_send_half(k)))
		halves = HALF_SEND;
	if (g->paused)
		return halves | HALF_RESUME;
	if (k->shape[SHAPE_KIND] == CALL_ROUTE_AND_DISPATCH && !k->moves)
		return halves | HALF_PAUSE;
	return halves;
}

/* With the lock held. `first` is an optional call that runs whole, on the same channel. */
static int call_start(struct ferry_group *g, struct kernel_args *k, struct kernel_args *first,
		      void *stream, uint32_t *id)
{
	int err = failure_apply(g, k, stream);

	if (!err)
		err = g->paused ? call_resume(g, k, id) : channel_choose(g, k);
	if (!err)
		err = route_check_contents(g, k);
	if (!err && g->profile)
		profile_aim(k);
	if (!err && first) {
		first->entry = k->entry;
		first->channel = k->channel;
		err = launch(g, first, HALF_BOTH, stream);
	}
	if (!err)
		err = launch(g, k, halves_choose(g, k, id), stream);
	if (err)
		return err;
	g->paused = false;
	err = launch_outcome(g, k, id, stream);
	if (!err && id) {
		g->calls_opened = g->calls_opened % UINT32_MAX + 1;
		g->open[k->channel] = *k;
		*id = g->open_id[k->channel] = g->calls_opened;
	}
	return err;
}

static int call_run(struct ferry_group *g, struct kernel_args *k, struct kernel_args *first,
		    void *stream, uint32_t *id)
{
	int err = group_enter(g);

	if (err)
		return err;
	err = call_start(g, k, first, stream, id);
	group_leave(g);
	return err;
}

static int route_count(struct ferry_group *g, struct kernel_args *k, struct ferry_counts *counts,
		       void *stream)
{
	const struct dev_comm *v = &g->view;
	const int32_t *got = (int32_t *)(group_far(g) + v->host_layout.counts_at);
	uint64_t *routed = &group_ctrl(g)->routed;
	int err = g->device->ops->wait(g->device, stream, NULL);

	*routed = 0;
	k->host_counts =
		(int32_t *)(v->far + v->local * v->host_layout.bytes + v->host_layout.counts_at);
	if (!err)
		err = call_start(g, k, NULL, stream, NULL);
	if (!err)
		err = g->device->ops->wait(g->device, stream, routed);
	if (!err)
		err = health_check(g);
	if (err)
		return err;
	g->paused = k->halves & HALF_PAUSE;
	g->announced = *k;
	counts->rows = (uint32_t)(*routed - 1);
	if (counts->rank_tokens)
		memcpy(counts->rank_tokens, got, sizeof(*got) * v->ranks);
	if (counts->expert_rows)
		memcpy(counts->expert_rows, got + v->ranks, sizeof(*got) * k->route.local_experts);
	return 0;
}

int ferry_route(struct ferry_group *g, const struct ferry_route *route, const void *ids,
		struct ferry_counts *counts, void *stream)
{
	struct ferry_counts checked;
	struct kernel_args k;
	int err = args_route(g, route, ids, &k);

	if (!err && counts)
		err = sized_copy_from(&checked, sizeof(checked), counts,
				      offsetof(struct ferry_counts, dispatch), "ferry_counts");
	if (!err && counts && checked.dispatch)
		err = args_announce(g, checked.dispatch, &k);
	if (err || !counts)
		return err ? err : call_run(g, &k, NULL, stream, NULL);
	err = group_enter(g);
	if (err)
		return err;
	err = route_count(g, &k, counts, stream);
	group_leave(g);
	return err;
}

int ferry_tally(struct ferry_group *g, const struct ferry_route *route, const void *ids,
		int32_t *counts, uint8_t *in_rank, void *stream)
{
	struct kernel_args k;
	int err = args_tally(g, route, ids, counts, in_rank, &k);

	return err ? err : g->device->ops->launch(g->device, &k, stream);
}

int ferry_dispatch(struct ferry_group *g, const struct ferry_route *route,
		   const struct ferry_dispatch *args, void *stream, uint32_t *call)
{
	struct kernel_args k;
	int err = args_dispatch(g, route, args, &k);

	return err ? err : call_run(g, &k, NULL, stream, call);
}

int ferry_combine(struct ferry_group *g, const struct ferry_route *route,
		  const struct ferry_combine *args, void *stream, uint32_t *call)
{
	struct kernel_args k, weights = {.moves = false};
	int err = args_combine(g, route, args, &k, &weights);

	return err ? err : call_run(g, &k, weights.moves ? &weights : NULL, stream, call);
}

static int call_complete(struct ferry_group *g, uint32_t call, void *stream)
{
	uint32_t channel = g->open_id[1] == call;
	struct kernel_args *k = &g->open[channel];
	int err = 0;

	if (!call || g->open_id[channel] != call) {
		err = fault_check(g);
		return err ? err : error_set(EINVAL, "call %u is not open", call);
	}
	if (g->paused)
		return error_set(EBUSY, ANNOUNCED);
	g->open_id[channel] = 0;
	if (!fault_check(g) && !(k->halves & HALF_COMPLETE))
		err = launch(g, k, HALF_COMPLETE, stream);
	return err ? err : failure_apply(g, k, stream);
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

int ferry_barrier(struct ferry_group *g, void *stream)
{
	struct kernel_args k;
	int err = args_barrier(g, &k);

	return err ? err : call_run(g, &k, NULL, stream, NULL);
}
