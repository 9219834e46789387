/* SPDX-License-Identifier: MIT */
#include "tools/ranks.h"
#include "check/job.h"
#include "tools/processes.h"
#include "tools/results.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	MAX_THREADS = 4
};

/* The threads of one process. The first is the main one, and alone talks to other processes. */
struct meeting {
	pthread_barrier_t barrier;
	uint32_t threads;
	void *gathered;
	void (*body)(struct rank *m, void *arg);
	void *arg;
};

int rank_gather(const void *mine, void *all, size_t bytes, void *rank)
{
	const struct rank *m = rank;
	struct meeting *meeting = m->meeting;

	if (m->first)
		meeting->gathered = all;
	pthread_barrier_wait(&meeting->barrier);
	memcpy((char *)meeting->gathered + m->rank * bytes, mine, bytes);
	pthread_barrier_wait(&meeting->barrier);
	if (m->first && processes_gather(all, bytes * meeting->threads))
		results_abandon(ferry_last_error());
	pthread_barrier_wait(&meeting->barrier);
	if (!m->first)
		memcpy(all, meeting->gathered, bytes * m->ranks);
	pthread_barrier_wait(&meeting->barrier);
	return 0;
}

double rank_most(struct rank *m, double mine)
{
	double *all = host_alloc(sizeof(*all) * m->ranks);

	rank_gather(&mine, all, sizeof(mine), m);
	for (uint32_t rank = 0; rank < m->ranks; rank++)
		mine = all[rank] > mine ? all[rank] : mine;
	free(all);
	return mine;
}

static void *rank_run(void *arg)
{
	struct rank *m = arg;

	m->stream = launcher.gpus ? stream_open(m->device - FERRY_DEVICE_GPU(0)) : NULL;
	m->meeting->body(m, m->meeting->arg);
	stream_close(m->stream);
	return NULL;
}

void ranks_run(uint32_t side_ranks, void (*body)(struct rank *m, void *arg), void *arg)
{
	uint32_t n = launcher.processes > 1 ? side_ranks : 2 * side_ranks;
	struct meeting meeting = {.threads = n, .body = body, .arg = arg};
	struct rank members[MAX_THREADS];
	pthread_t threads[MAX_THREADS];

	pthread_barrier_init(&meeting.barrier, NULL, n);
	for (uint32_t i = n; i--;) {
		uint32_t rank = (uint32_t)launcher.process * n + i;

		members[i] = (struct rank){rank,
					   (uint32_t)launcher.processes * n,
					   rank / side_ranks,
					   FERRY_DEVICE_CPU,
					   !i,
					   .meeting = &meeting};
		if (launcher.gpus)
			members[i].device =
				FERRY_DEVICE_GPU((launcher.local + (int)i) % launcher.gpus);
		if (i && pthread_create(&threads[i], NULL, rank_run, &members[i])) {
			fputs("ferry_info: cannot start a thread\n", stderr);
			exit(EXIT_FAILURE);
		}
		if (!i)
			rank_run(members);
	}
	for (uint32_t i = 1; i < n; i++)
		pthread_join(threads[i], NULL);
	pthread_barrier_destroy(&meeting.barrier);
}
