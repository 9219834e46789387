/* SPDX-License-Identifier: MIT */
/* One rank's share of a job: its arrays, its calls, and a check of every byte that they write. */
#ifndef FERRY_CHECK_EXCHANGE_H
#define FERRY_CHECK_EXCHANGE_H

#include "check/job.h"
#include "check/stream.h"

enum buffer_id {
	/* Inputs. With the experts' answers among them, a round trip needs no host work. */
	IN_IDS,
	IN_WEIGHTS,
	IN_LATE_WEIGHTS,
	IN_X,
	IN_SCALES,
	IN_GLOBAL_SCALE,
	IN_ANSWERS,
	IN_GRADS,
	IN_BIAS_0,
	IN_BIAS_1,
	/* Outputs of a route, a dispatch and a combine. */
	OUT_RANK_TOKENS,
	OUT_EXPERT_ROWS,
	OUT_SOURCE_ROWS,
	OUT_STARTS,
	OUT_ROWS,
	OUT_SCALES,
	OUT_IDS,
	OUT_WEIGHTS,
	OUT_SOURCES,
	OUT_SUMS,
	OUT_GRADS,
	BUFFERS,
};

struct buffer {
	char *at;   /* in the rank's memory; NULL if it is empty */
	char *want; /* on the host: an input, or what an output must be */
	size_t rows, row_bytes;
	char *array; /* the registered array that the ranks have for this buffer, or NULL */
};

struct exchange {
	const struct job *job;
	uint32_t rank;
	struct ferry_group *group;
	struct stream *stream;
	struct buffer buffers[BUFFERS];
	uint32_t first_expert, local_experts, sections;
	uint32_t *section_rows, *starts;
	size_t send_bytes, recv_bytes;

	/* Ready to use; a test may change them. */
	struct ferry_route route;
	struct ferry_dispatch dispatch;
	struct ferry_combine combine;

	char problem[200]; /* the first wrong byte that a check found */
};

enum routing {
	ROUTE_FUSED, /* inside the dispatch */
	ROUTE_FIRST, /* by ferry_route(), with the counts read on the host */
	ROUTE_KEPT,
	ROUTE_ANNOUNCED, /* as ROUTE_FIRST here, and as ROUTE_FUSED to the other ranks */
};

/* Allocates, and loads the job. Returns ferry's error if the shape is refused; close it anyway. */
int exchange_open(struct exchange *x, const struct job *job, uint32_t rank,
		  struct ferry_group *group, struct stream *stream);

/* Returns ferry's error if it could not free a registered array, as in a failed group. */
int exchange_close(struct exchange *x);

/* Leaves an output unchecked. */
static inline void exchange_ignore(struct exchange *x, enum buffer_id id)
{
	x->buffers[id].rows = 0;
}

/* Gives the route FERRY_DROP, and ignores the counts, which then include what was dropped. */
void exchange_drop(struct exchange *x);

/* Refills the arrays after the job's seed or ids changed. The rows must still fit. */
void exchange_load(struct exchange *x);

/* As ferry's calls. */
int exchange_route(struct exchange *x); /* and checks the counts on the host */
int exchange_dispatch(struct exchange *x, enum routing routing, uint32_t *call);
int exchange_combine(struct exchange *x, uint32_t *call);

/* These wait for the stream, return how many bytes are wrong, and spoil the outputs again. */
size_t exchange_check_dispatch(struct exchange *x);
size_t exchange_check_combine(struct exchange *x);

/* The rows that an array of received scales has room for. */
size_t exchange_scale_rows(const struct job *job, size_t rows);

/* expect.c: fills `section_rows` and `starts`, and then every buffer's `want`. */
void expect_sections(struct exchange *x);
void expect_buffers(struct exchange *x);

#endif
