/* SPDX-License-Identifier: MIT */
/* Makes a case's job: its shape, and where its tokens go. */
#include "check/reference.h"
#include "perf/bench.h"
#include <stdlib.h>
#include <string.h>

enum {
	CHOSEN_GROUPS = 4, /* as in DeepSeek-V3 */
	USUAL_GROUPS = 8,
};

static bool among(const int64_t *values, uint32_t n, int64_t value)
{
	while (n && values[n - 1] != value)
		n--;
	return n;
}

/* Groups are equal ranges of experts. A token takes more of them if it needs more experts. */
static void token_limit(const struct job *job, uint32_t groups, int64_t *ids, uint64_t *seed)
{
	int64_t chosen[FERRY_MAX_TOPK + CHOSEN_GROUPS];
	uint32_t n = 0, fewest = job->experts / groups;

	while (n < groups && (n < CHOSEN_GROUPS || n * fewest < job->topk)) {
		chosen[n] = random_below(seed, groups);
		n += !among(chosen, n, chosen[n]);
	}
	for (uint32_t slot = 0; slot < job->topk;) {
		int64_t id = ids[slot] = random_below(seed, job->experts);

		slot += among(chosen, n, id * groups / job->experts) && !among(ids, slot, id);
	}
}

static void token_skew(const struct job *job, int64_t *ids, uint64_t *seed)
{
	for (uint32_t slot = 0; slot < job->topk;) {
		double even = (double)(random_next(seed) >> 32) * 0x1p-32;

		ids[slot] = (int64_t)(even * even * job->experts);
		slot += !among(ids, slot, ids[slot]);
	}
}

static void job_route(struct job *job, enum spread spread, const struct trace *t, uint32_t nodes)
{
	size_t slots = job_slots(job, job->ranks, 0);
	uint32_t groups = nodes > CHOSEN_GROUPS ? nodes : USUAL_GROUPS;
	uint64_t seed = 2;

	if (spread != REPLAYED)
		job_route_evenly(job, 1);
	for (size_t at = 0; spread == NODE_LIMITED && at < slots; at += job->topk)
		token_limit(job, groups < job->experts ? groups : job->experts, job->ids + at,
			    &seed);
	for (size_t at = 0; spread == SKEWED && at < slots; at += job->topk)
		token_skew(job, job->ids + at, &seed);
	for (size_t at = 0; spread == REPLAYED && at < slots; at++) {
		job->ids[at] = t->ids[at % ((size_t)t->tokens * t->topk)];
		job->weights[at] = t->weights[at % ((size_t)t->tokens * t->topk)];
	}
}

/* Room for every token of every rank, as frameworks leave, or more if tokens repeat an expert. */
static uint32_t stride_for(const struct job *job)
{
	uint32_t *rows = host_alloc(sizeof(*rows) * job->experts), most = job->first[job->ranks];

	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++)
		if (job->ids[at] >= 0 && ++rows[job->ids[at]] > most)
			most++;
	free(rows);
	return most;
}

void job_make(struct bench *b, const struct trace *t, uint32_t tokens)
{
	struct ferry_stats stats = {.size = sizeof(stats)};
	const uint32_t ranks = b->ranks * (b->o->nodes ? b->o->nodes : 1);
	uint32_t each[FERRY_MAX_RANKS];
	struct job *job = &b->job;

	*job = (struct job){ranks, t->experts, t->topk, b->o->hidden, .max_tokens = tokens};
	for (uint32_t i = 0; i < ranks; i++)
		each[i] = tokens;
	job_alloc(job, each);
	ferry_group_stats(b->group, &stats);
	MPI_Allgather(&stats.node, 1, MPI_UINT32_T, job->node_of, 1, MPI_UINT32_T, MPI_COMM_WORLD);
	job_route(job, b->spread, t, stats.nodes);
	if (b->o->nodes)
		job_mirror(job, b->ranks);
	if (b->mode == MODE_DECODE) {
		job->format = b->o->fp8 ? FERRY_FP8 : FERRY_BF16;
		job->layout = FERRY_PER_EXPERT;
		job->stride = stride_for(job);
		job->weighted = job->column_scales = job->bare = true;
		job->late_weights = b->o->late_weights;
	} else if (b->o->fp8) {
		job->format = FERRY_BYTES;
		job->scale_count = (job->hidden + 127) / 128;
	}
	if (b->mode == MODE_SECTIONS)
		job->stride = job->max_tokens = tokens > DECODE_TOKENS ? tokens : DECODE_TOKENS;
	if (!strcmp(b->o->combine, "fp8"))
		job->sums = FERRY_FP8_SUMS;
	if (b->o->in_place)
		job->rows_in_place = job->scales_in_place = job->answers_in_place = JOB_ALL_RANKS;
}

size_t row_bytes(const struct job *job, enum phase phase)
{
	if (phase == COMBINE)
		return reference_sum_bytes(job);
	return reference_payload_bytes(job) + 4 * (size_t)reference_scale_count(job);
}

size_t wire_row_bytes(const struct job *job, enum phase phase)
{
	const struct job fp8 = {.hidden = job->hidden, .format = FERRY_FP8};

	return phase == COMBINE && job->sums == FERRY_FP8_SUMS ? row_bytes(&fp8, DISPATCH)
							       : row_bytes(job, phase);
}

void token_count(const struct job *job, uint32_t rank, uint32_t token, const uint32_t *part_of,
		 int *counts)
{
	const int64_t *ids = job->ids + job_slots(job, rank, token);
	int64_t parts[FERRY_MAX_TOPK];
	uint32_t n = 0;

	for (uint32_t slot = 0; slot < job->topk; slot++) {
		uint32_t owner = reference_owner(job, ids[slot]);

		if (ids[slot] < 0)
			continue;
		parts[n] = part_of ? part_of[owner] : owner;
		if (!among(parts, n, parts[n]))
			counts[parts[n++]]++;
	}
}
