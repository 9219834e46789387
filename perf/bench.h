/* SPDX-License-Identifier: MIT */
/* What the files of ferry_perf share. Unless it says otherwise, all ranks call a function. */
#ifndef FERRY_PERF_BENCH_H
#define FERRY_PERF_BENCH_H

#include "check/exchange.h"
#include "perf/options.h"
#include "perf/trace.h"
#include <mpi.h>

enum phase {
	DISPATCH,
	COMBINE,
	ROUND_TRIP,
	PHASES,
};

/* A rank's own, until it is reduced to the slowest rank's times and all ranks' faults. */
struct timing {
	double us[PHASES];
	double wrong[ROUND_TRIP]; /* bytes; but for raw, ranks that got any */
	char how[80];		  /* of a rival: what it ran on */
};

struct result {
	struct timing of[MOVERS];
	double wrong;
	double route_us; /* the part of the dispatch that is ferry_route(), or NAN */

	/* A rank's mean. */
	double row_bytes[ROUND_TRIP]; /* of the rows that it receives, and returns */
	double wire_bytes[ROUND_TRIP], writes[ROUND_TRIP];
	double least_wire_bytes[ROUND_TRIP]; /* one row for each token and remote node */

	double busiest_wire_bytes[ROUND_TRIP]; /* the last, for the busiest rank and direction */
};

struct bench {
	const struct options *o;
	uint32_t rank, ranks; /* of MPI. With --mirror the job has more. */
	bool timed[MOVERS];
	struct stream *stream;
	struct ferry_group *group;
	struct comm *raw;   /* the same ranks, with no proxies */
	MPI_Comm raw_ranks; /* the context of its all-gather */
	double wrong;	    /* in all cases so far */

	/* The case at hand. */
	enum spread spread;
	enum mode mode;
	struct job job;
	struct exchange exchange;
	struct result result;
};

/* ferry_perf.c: any one rank. The first ends the whole job. */
_Noreturn void bench_abort(const char *problem);
void bench_wrong(enum mover mover, const char *problem);

/* routing.c */
void job_make(struct bench *b, const struct trace *t, uint32_t tokens);
size_t row_bytes(const struct job *job, enum phase phase);	/* with its scales */
size_t wire_row_bytes(const struct job *job, enum phase phase); /* as ferry sends it to a node */

/* Local: adds 1 to counts[part] for each part with an expert of a token. Parts default to ranks. */
void token_count(const struct job *job, uint32_t rank, uint32_t token, const uint32_t *part_of,
		 int *counts);

/* timing.c. Only the last two are collective. */
double median(double *values, size_t n);
union mark *marks_open(struct stream *s, size_t n);
void marks_close(struct stream *s, union mark *marks, size_t n);
double marks_median(struct stream *s, const union mark *marks, size_t n, size_t step,
		    size_t length);
void time_phases(struct bench *b, struct stream *s, void (*run)(struct bench *, enum phase),
		 double us[PHASES]);
void ranks_reduce(double *values, int n, MPI_Op op);

/* measure.c */
void measure(struct bench *b, struct timing *t);

/* wire.c. Opening returns why it could not, or NULL. */
void wire_count(struct bench *b);
const char *raw_open(struct bench *b);
void raw_time(struct bench *b, struct timing *t);

/* collective.c: one direction of a collective. Rows are counted for each peer. */
struct transfer {
	size_t row_bytes;
	char *from, *to;
	int sent[FERRY_MAX_RANKS], sent_at[FERRY_MAX_RANKS + 1];
	int got[FERRY_MAX_RANKS], got_at[FERRY_MAX_RANKS + 1];
};

void collective_time(struct bench *b, enum mover mover, struct timing *t);

/* nccl.c. Loading returns why this rank could not, or NULL. */
const char *nccl_load(const struct bench *b);
void nccl_open(const struct bench *b, struct timing *t);
void nccl_run(const struct bench *b, enum mover mover, enum phase phase, const struct transfer *t);
void nccl_close(void);

/* report.c: rank 0 alone. */
void report_case(const struct bench *b);
void report_end(const struct bench *b);

#endif
