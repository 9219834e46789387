/* SPDX-License-Identifier: MIT */
/* Runs, checks and times ferry's own calls. */
#include "perf/bench.h"
#include <math.h>
#include <unistd.h>

enum {
	GRAPH_STEPS = 10,
	SETTLE_US = 5000,
};

static void must(const struct exchange *x, int err)
{
	if (!err)
		return;
	stream_wait(x->stream);
	bench_abort(x->problem[0] ? x->problem : ferry_last_error());
}

/* A host that waits for the counts cannot be in a graph. */
static bool route_apart(const struct bench *b)
{
	return b->mode == MODE_PREFILL && !b->o->graph;
}

static void phase_run(struct bench *b, enum phase phase)
{
	struct exchange *x = &b->exchange;

	if (phase != COMBINE)
		must(x, exchange_dispatch(x, route_apart(b) ? ROUTE_FIRST : ROUTE_FUSED, NULL));
	if (phase != DISPATCH)
		must(x, exchange_combine(x, NULL));
}

static void route_run(struct bench *b, enum phase phase)
{
	if (phase == DISPATCH)
		must(&b->exchange, exchange_route(&b->exchange));
}

static void all_wait(const struct exchange *x)
{
	stream_wait(x->stream);
	must(x, ferry_group_error(x->group));
	MPI_Barrier(MPI_COMM_WORLD);
}

static struct ferry_stats stats_settled(const struct exchange *x)
{
	struct ferry_stats stats = {.size = sizeof(stats)};

	/* The last credits follow the call. */
	all_wait(x);
	usleep(SETTLE_US);
	must(x, ferry_group_stats(x->group, &stats));
	MPI_Barrier(MPI_COMM_WORLD);
	return stats;
}

static void outputs_check(struct exchange *x, struct timing *r)
{
	all_wait(x);
	r->wrong[DISPATCH] += (double)exchange_check_dispatch(x);
	r->wrong[COMBINE] += (double)exchange_check_combine(x);
}

/* A mark inside a graph would cost as much as it measures, so each phase has its own graph. */
static double time_graph(struct bench *b, enum phase phase)
{
	uint32_t steps = b->o->iters < GRAPH_STEPS ? b->o->iters : GRAPH_STEPS;
	uint32_t replays = (b->o->iters + steps - 1) / steps;
	union mark *marks = marks_open(b->stream, replays + 1);
	void *graph;
	double us;

	stream_capture(b->stream);
	for (uint32_t i = 0; i < steps; i++)
		phase_run(b, phase);
	graph = stream_capture_end(b->stream);
	all_wait(&b->exchange);
	for (uint32_t i = 0; i <= replays; i++) {
		stream_replay(b->stream, graph);
		mark_set(b->stream, &marks[i]);
	}
	all_wait(&b->exchange);
	stream_graph_free(graph);
	us = marks_median(b->stream, marks, replays, 1, 1) / steps;
	marks_close(b->stream, marks, replays + 1);
	return us;
}

static void time_all(struct bench *b, struct timing *t)
{
	b->result.route_us = NAN;
	if (route_apart(b)) {
		time_phases(b, b->stream, route_run, t->us);
		b->result.route_us = t->us[DISPATCH];
		ranks_reduce(&b->result.route_us, 1, MPI_MAX);
	}
	if (!b->o->graph) {
		time_phases(b, b->stream, phase_run, t->us);
		return;
	}
	t->us[DISPATCH] = time_graph(b, DISPATCH);
	t->us[COMBINE] = time_graph(b, COMBINE);
	outputs_check(&b->exchange, t);
	t->us[ROUND_TRIP] = time_graph(b, ROUND_TRIP);
}

static void ranks_mean(const struct bench *b, double values[ROUND_TRIP])
{
	ranks_reduce(values, ROUND_TRIP, MPI_SUM);
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++)
		values[phase] /= b->ranks;
}

void measure(struct bench *b, struct timing *t)
{
	struct exchange *x = &b->exchange;
	struct result *r = &b->result;
	struct ferry_stats before = stats_settled(x);
	double rows = 0;

	for (uint32_t i = 0; i < x->sections; i++)
		rows += x->section_rows[i];
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++) {
		struct ferry_stats after;

		phase_run(b, phase);
		after = stats_settled(x);
		r->row_bytes[phase] = rows * (double)row_bytes(&b->job, phase);
		r->wire_bytes[phase] = (double)(after.wire_bytes - before.wire_bytes);
		r->writes[phase] = (double)(after.writes - before.writes);
		before = after;
	}
	outputs_check(x, t);
	time_all(b, t);
	outputs_check(x, t);
	if (x->problem[0])
		bench_wrong(FERRY, x->problem);
	ranks_mean(b, r->row_bytes);
	ranks_mean(b, r->wire_bytes);
	ranks_mean(b, r->writes);
}
