/* SPDX-License-Identifier: MIT */
#include "check/job.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *host_alloc(size_t bytes)
{
	void *at = calloc(1, bytes ? bytes : 1);

	if (!at) {
		fprintf(stderr, "cannot allocate %zu bytes of host memory for this shape\n", bytes);
		exit(EXIT_FAILURE);
	}
	return at;
}

void *random_fill(void *to, size_t bytes, uint64_t seed)
{
	uint64_t state = random_next(&seed);

	for (size_t at = 0; at < bytes; at += 8) {
		uint64_t word = random_next(&state);

		if (bytes - at >= 8)
			memcpy((char *)to + at, &word, 8);
		else
			memcpy((char *)to + at, &word, bytes - at);
	}
	return to;
}

void job_alloc(struct job *job, const uint32_t *tokens)
{
	size_t slots;

	job->node_of = host_alloc(sizeof(uint32_t) * job->ranks);
	job->first = host_alloc(sizeof(uint32_t) * (job->ranks + 1));
	for (uint32_t rank = 0; rank < job->ranks; rank++)
		job->first[rank + 1] = job->first[rank] + tokens[rank];
	slots = job_slots(job, job->ranks, 0);
	job->ids = host_alloc(slots * sizeof(*job->ids));
	job->weights = host_alloc(slots * sizeof(*job->weights));
	for (size_t at = 0; at < slots; at++) {
		job->ids[at] = -1;
		job->weights[at] = 1;
	}
}

void job_free(struct job *job)
{
	free(job->node_of);
	free(job->first);
	free(job->ids);
	free(job->weights);
}

void job_route_evenly(struct job *job, uint64_t seed)
{
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++) {
		bool taken = true;

		while (taken) {
			job->ids[at] = random_below(&seed, job->experts);
			taken = false;
			for (size_t back = 1; job->topk <= job->experts && back <= at % job->topk;
			     back++)
				taken |= job->ids[at - back] == job->ids[at];
		}
		job->weights[at] = (float)(1 + random_below(&seed, 0xffffff)) * 0x1p-24F;
	}
}

void job_mirror(struct job *job, uint32_t node_ranks)
{
	const size_t node_slots = job_slots(job, node_ranks, 0);
	const int64_t node_experts = job->experts / (job->ranks / node_ranks);

	job->mirrored_ranks = node_ranks;
	for (uint32_t rank = 0; rank < job->ranks; rank++)
		job->node_of[rank] = rank / node_ranks;
	for (size_t at = node_slots; at < job_slots(job, job->ranks, 0); at++) {
		const int64_t id = job->ids[at - node_slots];

		job->ids[at] = id < 0 ? id : (id + node_experts) % job->experts;
		job->weights[at] = job->weights[at - node_slots];
	}
}
