/* SPDX-License-Identifier: MIT */
/* Times each layout's round trip through NCCL EP's interface and through ferry.h, in turns. */
#include "check/ep.h"
#include "tools/print.h"
#include <ferry_nccl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	TURNS = 31,
	TRIPS = 10, /* back to back in a turn */
};

static void must(bool holds, const char *what)
{
	if (holds)
		return;
	fprintf(stderr, "ferry_ep_perf: %s\n", what);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static void trip_run(struct ep *e, bool layer)
{
	struct exchange *x = e->x;
	bool fused = e->mode < HT_FLAT;

	if (layer)
		must(!ep_update(e) && !ep_dispatch(e) && !ep_combine(e), "the layer failed");
	else
		must((fused ||
		      !ferry_route(x->group, &x->route, x->dispatch.ids, NULL, x->stream)) &&
			     !exchange_dispatch(x, fused ? ROUTE_FUSED : ROUTE_KEPT, NULL) &&
			     !exchange_combine(x, NULL),
		     ferry_last_error());
}

static int ascending(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

/* The slowest rank's medians. The first and last turns of each way are checked. */
static void turns_time(struct ep *e, double medians[2])
{
	struct stream *s = e->x->stream;
	double us[2][TURNS];
	union mark marks[2];

	for (int i = 0; i < 2; i++)
		mark_open(s, &marks[i]);
	for (int turn = 0; turn < 2 * TURNS; turn++) {
		MPI_Barrier(MPI_COMM_WORLD);
		trip_run(e, turn % 2);
		mark_set(s, &marks[0]);
		for (int i = 0; i < TRIPS; i++)
			trip_run(e, turn % 2);
		mark_set(s, &marks[1]);
		stream_wait(s);
		us[turn % 2][turn / 2] = mark_us(s, marks[0], marks[1]) / TRIPS;
		if (turn < 2 || turn >= 2 * TURNS - 2)
			must(!exchange_check_dispatch(e->x) && !exchange_check_combine(e->x),
			     e->x->problem);
	}
	for (int i = 0; i < 2; i++) {
		mark_close(s, marks[i]);
		qsort(us[i], TURNS, sizeof(**us), ascending);
		MPI_Allreduce(&us[i][TURNS / 2], &medians[i], 1, MPI_DOUBLE, MPI_MAX,
			      MPI_COMM_WORLD);
	}
}

static void job_make(struct job *job, uint32_t ranks, enum ep_mode mode)
{
	uint32_t tokens[FERRY_MAX_RANKS], most = mode < HT_FLAT ? 128 : 2048;

	*job = (struct job){ranks, 256, 8, 7168, most, .align = 16};
	job->format = mode == LL_EXPERTS ? FERRY_FP8 : FERRY_BF16;
	job->rows = mode == HT_FLAT ? ranks * most : 10 * most;
	for (uint32_t rank = 0; rank < ranks; rank++)
		tokens[rank] = most;
	job_alloc(job, tokens);
	job_route_evenly(job, 1);
	ep_job(job, mode);
}

/* ferry.h is asked for no more than the layer gives. */
static void outputs_match(struct exchange *x)
{
	x->route.rank_tokens = x->buffers[OUT_RANK_TOKENS].rows ? x->route.rank_tokens : NULL;
	x->route.expert_rows = x->buffers[OUT_EXPERT_ROWS].rows ? x->route.expert_rows : NULL;
	x->route.source_rows = x->route.starts = x->dispatch.out_sources = NULL;
	x->dispatch.out_ids = x->buffers[OUT_IDS].rows ? x->dispatch.out_ids : NULL;
	x->dispatch.weights = x->job->late_weights ? NULL : x->dispatch.weights;
}

static void mode_run(ncclComm_t comm, struct stream *s, int rank, int ranks, enum ep_mode mode)
{
	struct ferry_stats stats = {.size = sizeof(stats)};
	struct ferry_group *core = NULL;
	ncclEpGroupConfig_t config;
	ncclEpGroup_t group = NULL;
	struct exchange x;
	struct job job;
	struct ep e;
	double us[2];

	job_make(&job, (uint32_t)ranks, mode);
	config = ep_config(&job, mode);
	must(!ferry_group_create_nccl(comm, NULL, &core) && !ferry_group_stats(core, &stats),
	     ferry_last_error());
	MPI_Allgather(&stats.node, 1, MPI_UINT32_T, job.node_of, 1, MPI_UINT32_T, MPI_COMM_WORLD);
	must(!exchange_open(&x, &job, (uint32_t)rank, core, s), ferry_last_error());
	ep_describe(&e, &x, mode);
	outputs_match(&x);
	must(!ncclEpCreateGroup(&group, comm, &config) &&
		     !ncclEpInitHandle(&e.handle, group, e.layout, &e.handle_config, (int)job.topk,
				       NULL),
	     "the layer failed");
	turns_time(&e, us);
	if (!rank) {
		print_begin(true);
		print_text("layout", "%s", ep_mode_names[mode]);
		print_number("ranks", ranks);
		print_number("nodes", stats.nodes);
		print_number("tokens", job.max_tokens);
		print_number("ferry_us", us[0]);
		print_number("nccl_ep_us", us[1]);
		print_end();
	}
	ncclEpHandleDestroy(e.handle);
	ncclEpGroupDestroy(group);
	exchange_close(&x);
	ferry_group_destroy(core);
	job_free(&job);
}

int main(int argc, char **argv)
{
	ncclUniqueId id = {{0}};
	ncclComm_t comm = NULL;
	struct stream *s;
	int rank, ranks;
	char host[32];

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	must(argc == 1 && stream_gpus() && 256 % ranks == 0,
	     "it takes no arguments, and needs a GPU and 1, 2, 4... ranks on one machine");
	s = stream_open(rank % stream_gpus());
	/* NCCL takes ranks that share a GPU only as separate hosts. */
	snprintf(host, sizeof(host), "ferry_ep_perf-%d", rank);
	setenv("NCCL_HOSTID", host, 1);
	setenv("NCCL_SOCKET_IFNAME", "lo", 0);
	must(rank || !ncclGetUniqueId(&id), "NCCL did not start");
	MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
	must(!ncclCommInitRank(&comm, ranks, id, rank), "NCCL made no communicator");
	for (enum ep_mode mode = 0; mode < EP_MODES; mode++)
		mode_run(comm, s, rank, ranks, mode);
	ncclCommDestroy(comm);
	stream_close(s);
	return MPI_Finalize();
}
