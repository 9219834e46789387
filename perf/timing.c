/* SPDX-License-Identifier: MIT */
/* How everything is timed: marks in a stream, a median, and the slowest rank. */
#include "perf/bench.h"
#include <stdlib.h>

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

double median(double *values, size_t n)
{
	qsort(values, n, sizeof(*values), by_value);
	return (values[(n - 1) / 2] + values[n / 2]) / 2;
}

union mark *marks_open(struct stream *s, size_t n)
{
	union mark *marks = host_alloc(n * sizeof(*marks));

	for (size_t i = 0; i < n; i++)
		mark_open(s, &marks[i]);
	return marks;
}

void marks_close(struct stream *s, union mark *marks, size_t n)
{
	for (size_t i = 0; i < n; i++)
		mark_close(s, marks[i]);
	free(marks);
}

/* Of n intervals, each `length` marks long, one every `step` marks. */
double marks_median(struct stream *s, const union mark *marks, size_t n, size_t step, size_t length)
{
	double *us = host_alloc(n * sizeof(*us)), middle;

	for (size_t i = 0; i < n; i++)
		us[i] = mark_us(s, marks[i * step], marks[i * step + length]);
	middle = median(us, n);
	free(us);
	return middle;
}

/* Round trips follow each other with no barrier, after one that is not timed. */
void time_phases(struct bench *b, struct stream *s, void (*run)(struct bench *, enum phase),
		 double us[PHASES])
{
	size_t iters = b->o->iters;
	union mark *marks = marks_open(s, 2 * iters + 1);

	stream_wait(s);
	MPI_Barrier(MPI_COMM_WORLD);
	run(b, DISPATCH);
	run(b, COMBINE);
	mark_set(s, &marks[0]);
	for (size_t i = 0; i < 2 * iters; i++) {
		run(b, i % 2 ? COMBINE : DISPATCH);
		mark_set(s, &marks[i + 1]);
	}
	stream_wait(s);
	us[DISPATCH] = marks_median(s, marks, iters, 2, 1);
	us[COMBINE] = marks_median(s, marks + 1, iters, 2, 1);
	us[ROUND_TRIP] = marks_median(s, marks, iters, 2, 2);
	marks_close(s, marks, 2 * iters + 1);
}

void ranks_reduce(double *values, int n, MPI_Op op)
{
	MPI_Allreduce(MPI_IN_PLACE, values, n, MPI_DOUBLE, op, MPI_COMM_WORLD);
}
