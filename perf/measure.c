/* SPDX-License-Identifier: MIT */
#include "perf/measure.h"
#include "check/reference.h"
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
	GRAPH_STEPS = 10,
	SETTLE_US = 5000,
};

static void must(const struct exchange *x, int err)
{
	if (!err)
		return;
	fprintf(stderr, "ferry_perf: rank %u: %s\n", x->rank,
		x->problem[0] ? x->problem : ferry_last_error());
	stream_wait(x->stream);
	MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static void phase_run(const struct options *o, struct exchange *x, enum phase phase)
{
	if (phase != COMBINE)
		must(x,
		     exchange_dispatch(x, o->decode || o->graph ? ROUTE_FUSED : ROUTE_FIRST, NULL));
	if (phase != DISPATCH)
		must(x, exchange_combine(x, NULL));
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

static void outputs_check(struct exchange *x, struct result *r)
{
	all_wait(x);
	r->wrong[DISPATCH] += (double)exchange_check_dispatch(x);
	r->wrong[COMBINE] += (double)exchange_check_combine(x);
}

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

/* The median of n intervals, each `length` marks long, one every `step` marks. */
static double median_us(struct stream *s, const union mark *marks, size_t n, size_t step,
			size_t length)
{
	double *us = host_alloc(n * sizeof(*us)), median;

	for (size_t i = 0; i < n; i++)
		us[i] = mark_us(s, marks[i * step], marks[i * step + length]);
	qsort(us, n, sizeof(*us), by_value);
	median = (us[(n - 1) / 2] + us[n / 2]) / 2;
	free(us);
	return median;
}

static void time_calls(const struct options *o, struct exchange *x, union mark *marks,
		       struct result *r)
{
	all_wait(x);
	phase_run(o, x, ROUND_TRIP);
	mark_set(x->stream, &marks[0]);
	for (size_t i = 0; i < 2 * (size_t)o->iters; i++) {
		phase_run(o, x, i % 2 ? COMBINE : DISPATCH);
		mark_set(x->stream, &marks[i + 1]);
	}
	all_wait(x);
	r->us[DISPATCH] = median_us(x->stream, marks, o->iters, 2, 1);
	r->us[COMBINE] = median_us(x->stream, marks + 1, o->iters, 2, 1);
	r->us[ROUND_TRIP] = median_us(x->stream, marks, o->iters, 2, 2);
}

/* A mark inside a graph would cost as much as it measures, so each phase has its own graph. */
static double time_graph(const struct options *o, struct exchange *x, union mark *marks,
			 enum phase phase)
{
	uint32_t steps = o->iters < GRAPH_STEPS ? o->iters : GRAPH_STEPS;
	uint32_t replays = (o->iters + steps - 1) / steps;
	void *graph;

	stream_capture(x->stream);
	for (uint32_t i = 0; i < steps; i++)
		phase_run(o, x, phase);
	graph = stream_capture_end(x->stream);
	all_wait(x);
	for (uint32_t i = 0; i <= replays; i++) {
		stream_replay(x->stream, graph);
		mark_set(x->stream, &marks[i]);
	}
	all_wait(x);
	stream_graph_free(graph);
	return median_us(x->stream, marks, replays, 1, 1) / steps;
}

static void time_all(const struct options *o, struct exchange *x, struct result *r)
{
	size_t n = 2 * (size_t)o->iters + 1;
	union mark *marks = host_alloc(n * sizeof(*marks));

	for (size_t i = 0; i < n; i++)
		mark_open(x->stream, &marks[i]);
	if (o->graph) {
		r->us[DISPATCH] = time_graph(o, x, marks, DISPATCH);
		r->us[COMBINE] = time_graph(o, x, marks, COMBINE);
		outputs_check(x, r);
		r->us[ROUND_TRIP] = time_graph(o, x, marks, ROUND_TRIP);
	} else {
		time_calls(o, x, marks, r);
	}
	for (size_t i = 0; i < n; i++)
		mark_close(x->stream, marks[i]);
	free(marks);
}

static void rows_count(const struct exchange *x, struct result *r)
{
	const struct job *job = x->job;
	const double row_bytes[] = {(double)reference_payload_bytes(job) +
					    4.0 * reference_scale_count(job),
				    2.0 * job->hidden};
	double rows = 0, remote = (double)reference_remote_copies(job, x->rank);

	for (uint32_t i = 0; i < x->sections; i++)
		rows += x->section_rows[i];
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++) {
		r->row_bytes[phase] = rows * row_bytes[phase];
		r->least_wire_bytes[phase] = remote * row_bytes[phase];
	}
}

static void ranks_mean(double *values, uint32_t ranks)
{
	MPI_Allreduce(MPI_IN_PLACE, values, ROUND_TRIP, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++)
		values[phase] /= ranks;
}

void measure(const struct options *o, struct exchange *x, struct result *r)
{
	struct ferry_stats before = stats_settled(x);

	*r = (struct result){0};
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++) {
		struct ferry_stats after;

		phase_run(o, x, phase);
		after = stats_settled(x);
		r->wire_bytes[phase] = (double)(after.wire_bytes - before.wire_bytes);
		r->writes[phase] = (double)(after.writes - before.writes);
		before = after;
	}
	outputs_check(x, r);
	time_all(o, x, r);
	outputs_check(x, r);
	if (x->problem[0])
		fprintf(stderr, "ferry_perf: rank %u: wrong result: %s\n", x->rank, x->problem);
	rows_count(x, r);
	MPI_Allreduce(MPI_IN_PLACE, r->us, PHASES, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	ranks_mean(r->wrong, 1);
	ranks_mean(r->row_bytes, x->job->ranks);
	ranks_mean(r->wire_bytes, x->job->ranks);
	ranks_mean(r->writes, x->job->ranks);
	ranks_mean(r->least_wire_bytes, x->job->ranks);
}
