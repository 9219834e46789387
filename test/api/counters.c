/* SPDX-License-Identifier: MIT */
/* Counters that wrap. To bring them there in good time, this reaches inside an idle group. */
#include "api/group.h"
#include "fabric/state.h"
#include "proxy/rail.h"
#include "test/support/round_trip.h"
#include <stdlib.h>

TestSuite(counters, .timeout = 600);

static void steps_run(struct rank *r, struct round_trip *t, uint32_t steps)
{
	for (uint32_t step = 0; step < steps; step++) {
		round_trip_renew(t);
		round_trip_run(r, t);
	}
}

static void endpoint_preset(struct endpoint *ep, uint32_t to)
{
	ep->returned = ep->flushed = ep->flushing = ep->arrived = to;
	for (struct link *l = ep->links; l < ep->links + ep->peers.links; l++)
		l->sent = l->acked = l->taken = l->taken_told = to;
}

/* As if the ring had been filled up to there, lap by lap. */
static void rail_preset(struct rail *r, uint64_t to)
{
	const struct ferry_rings rings = r->proxy->rings;

	__atomic_store_n(&r->is_wanted, true, __ATOMIC_RELAXED);
	pthread_mutex_lock(&r->lock);
	r->is_wanted = false;
	for (uint64_t position = to - (1U << rings.bits); position < to; position++)
		ferry_ring_fill(rings, r->index, position, 0, 0, 0);
	r->head = r->retired = to;
	pthread_mutex_unlock(&r->lock);
}

/* Rounds need no help: they pass 2^31 and 2^32 within 512 calls. */
static void counters_preset(struct rank *r, uint64_t to)
{
	struct ferry_group *g = r->group;
	struct control *control = (struct control *)own_device_window(&g->comm->windows);
	const uint64_t copy = ferry_copy_of(to);

	rank_meet(r);
	rank_sleep_ms(300);
	g->open.last_id = (uint32_t)to;
	for (uint32_t i = 0; i < CHANNELS; i++)
		stream_copy(r->stream, &control->channel[i].reduce_steps, &to, sizeof(to));
	for (uint32_t i = 0; i < g->comm->rails.count; i++) {
		stream_copy(r->stream, &control->posted[i], &to, sizeof(to));
		stream_copy(r->stream, &control->retired_copies[i], &copy, sizeof(copy));
		*g->health.ctrl->retired[i] = to;
		rail_preset(&g->proxy->rails[i], to);
		endpoint_preset(g->comm->net.endpoints[i], (uint32_t)to);
	}
	rank_meet(r);
}

static void many_steps(struct rank *r)
{
	struct round_trip t;
	uint32_t call;

	round_trip_plan(r, &t, *(const enum mode *)r->team->arg, (struct shape){.tokens = 1});
	round_trip_open(r, &t);
	steps_run(r, &t, getenv("TEST_LONG") && !r->stream ? 70000 : 1500);
	for (int bits = 31; bits <= 32; bits++) {
		counters_preset(r, (UINT64_C(1) << bits) - 5);
		for (int step = 0; step < 16; step++) {
			steps_run(r, &t, 1);
			DISPATCH(r, &t, &call);
			OK(r, ferry_complete(r->group, call, r->stream));
			DISPATCHED(r, &t);
		}
	}
	round_trip_close(r, &t);
}

Test(counters, steps_are_exact_across_2_to_the_31_and_2_to_the_32)
{
	each_mode (mode)
		team_run((struct team){.arg = &mode}, many_steps);
}
