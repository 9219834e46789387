/* SPDX-License-Identifier: MIT */
#include "tools/ranks.h"
#include "check/job.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#if HAVE_MPI
#include <mpi.h>
#endif

enum {
	MAX_THREADS = 4
};

/* The threads of one process. The first is the main one, and alone calls MPI. */
struct meeting {
	pthread_barrier_t barrier;
	uint32_t threads;
	void *gathered;
	void (*body)(struct rank *m, void *arg);
	void *arg;
};

struct launcher launcher = {.processes = 1, .locals = 1};
static bool mpi_started;

static bool launched(void)
{
	static const char *const counts[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
					     "SLURM_STEP_NUM_TASKS"};

	for (size_t i = 0; i < sizeof(counts) / sizeof(*counts); i++) {
		const char *count = getenv(counts[i]);

		if (count)
			return strtol(count, NULL, 10) > 1;
	}
	return false;
}

#if HAVE_MPI
static const char *processes_meet(void)
{
	MPI_Comm machine;
	int threads;

	MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &threads);
	mpi_started = true;
	MPI_Comm_rank(MPI_COMM_WORLD, &launcher.process);
	MPI_Comm_size(MPI_COMM_WORLD, &launcher.processes);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
	MPI_Comm_rank(machine, &launcher.local);
	MPI_Comm_size(machine, &launcher.locals);
	MPI_Comm_free(&machine);
	if (launcher.processes > FERRY_MAX_RANKS / 2)
		return "the limit is 1024 processes";
	return launcher.processes > 1 ? NULL
				      : "MPI sees each process alone: use srun --mpi=pmix, or the "
					"mpirun of the MPI that ferry was built with";
}

static int processes_gather(void *all, size_t bytes)
{
	return mpi_started &&
	       MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
}

void ranks_stop(void)
{
	if (mpi_started)
		MPI_Finalize();
}
#else
static const char *processes_meet(void)
{
	return "this ferry was built without MPI, so its processes cannot meet: configure "
	       "--with-mpi, or run one alone";
}

static int processes_gather(void *all, size_t bytes)
{
	(void)all, (void)bytes;
	return mpi_started;
}

void ranks_stop(void)
{
}
#endif

const char *ranks_start(bool on_cpu)
{
	launcher.gpus = on_cpu ? 0 : stream_gpus();
	return launched() ? processes_meet() : NULL;
}

int rank_gather(const void *mine, void *all, size_t bytes, void *rank)
{
	const struct rank *m = rank;
	struct meeting *meeting = m->meeting;
	int err = 0;

	if (m->first)
		meeting->gathered = all;
	pthread_barrier_wait(&meeting->barrier);
	memcpy((char *)meeting->gathered + m->rank * bytes, mine, bytes);
	pthread_barrier_wait(&meeting->barrier);
	if (m->first)
		err = processes_gather(all, bytes * meeting->threads);
	pthread_barrier_wait(&meeting->barrier);
	if (!m->first)
		memcpy(all, meeting->gathered, bytes * m->ranks);
	pthread_barrier_wait(&meeting->barrier);
	return err;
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
