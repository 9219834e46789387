/* SPDX-License-Identifier: MIT */
/* ferry_perf: makes a group and a job from the command line, and measures it. */
#include "perf/measure.h"
#include "perf/trace.h"
#include <ferry_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int rank, ranks;

/* Collective: the lowest rank with a problem states it. Returns whether any has one. */
static bool refused(const char *problem)
{
	int lowest = problem ? rank : ranks;

	MPI_Allreduce(MPI_IN_PLACE, &lowest, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
	if (problem && lowest == rank)
		fprintf(stderr, "ferry_perf: %s\n", problem);
	return lowest < ranks;
}

/* Only rank 0 needs the file. */
static bool trace_share(struct trace *t, const char *path)
{
	uint32_t shape[3];
	bool ok = rank || trace_read(t, path);

	if (refused(ok ? NULL : t->problem))
		return false;
	shape[0] = t->tokens, shape[1] = t->topk, shape[2] = t->experts;
	MPI_Bcast(shape, 3, MPI_UINT32_T, 0, MPI_COMM_WORLD);
	t->tokens = shape[0], t->topk = shape[1], t->experts = shape[2];
	if (rank) {
		t->ids = host_alloc(sizeof(*t->ids) * t->tokens * t->topk);
		t->weights = host_alloc(sizeof(*t->weights) * t->tokens * t->topk);
	}
	MPI_Bcast(t->ids, (int)(t->tokens * t->topk), MPI_INT64_T, 0, MPI_COMM_WORLD);
	MPI_Bcast(t->weights, (int)(t->tokens * t->topk), MPI_FLOAT, 0, MPI_COMM_WORLD);
	return true;
}

/* A machine's ranks take its GPUs in turn. Returns FERRY_DEVICE_CPU if it has none. */
static int32_t device_choose(const struct options *o)
{
	int gpus = o->device && !strcmp(o->device, "cpu") ? 0 : stream_gpus(), local;
	MPI_Comm machine;

	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &machine);
	MPI_Comm_rank(machine, &local);
	MPI_Comm_free(&machine);
	return gpus ? FERRY_DEVICE_GPU(local % gpus) : FERRY_DEVICE_CPU;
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

static void job_make(struct job *job, const struct options *o, const struct trace *t,
		     struct ferry_group *group)
{
	struct ferry_stats stats = {.size = sizeof(stats)};
	uint32_t tokens[FERRY_MAX_RANKS];

	*job = (struct job){.ranks = (uint32_t)ranks, .experts = t->experts, .topk = t->topk};
	job->hidden = o->hidden;
	job->max_tokens = o->tokens;
	for (int i = 0; i < ranks; i++)
		tokens[i] = o->tokens;
	job_alloc(job, tokens);
	ferry_group_stats(group, &stats);
	MPI_Allgather(&stats.node, 1, MPI_UINT32_T, job->node_of, 1, MPI_UINT32_T, MPI_COMM_WORLD);
	if (!t->tokens)
		job_route_evenly(job, 1);
	for (size_t at = 0; t->tokens && at < job_slots(job, job->ranks, 0); at++) {
		job->ids[at] = t->ids[at % ((size_t)t->tokens * t->topk)];
		job->weights[at] = t->weights[at % ((size_t)t->tokens * t->topk)];
	}
	if (o->decode) {
		job->format = o->fp8 ? FERRY_FP8 : FERRY_BF16;
		job->layout = FERRY_PER_EXPERT;
		job->stride = stride_for(job);
		job->weighted = job->column_scales = job->bare = true;
	} else if (o->fp8) {
		job->format = FERRY_BYTES;
		job->scale_count = (o->hidden + 127) / 128;
	}
}

static int run(const struct options *o, const struct trace *t, struct ferry_group *group,
	       struct stream *stream)
{
	struct exchange x;
	struct result result;
	struct job job;
	int status = EXIT_USAGE;

	job_make(&job, o, t, group);
	if (!refused(exchange_open(&x, &job, (uint32_t)rank, group, stream) ? ferry_last_error()
									    : NULL)) {
		measure(o, &x, &result);
		if (!rank)
			report(o, &x, &result);
		status = result.wrong[DISPATCH] + result.wrong[COMBINE] > 0 ? EXIT_FAILURE
									    : EXIT_SUCCESS;
	}
	exchange_close(&x);
	job_free(&job);
	return status;
}

static const char *options_problem(const struct options *o, const struct trace *t, int32_t device)
{
	if (device == FERRY_DEVICE_CPU && o->device && !strcmp(o->device, "gpu"))
		return HAVE_CUDA ? "--device gpu: CUDA finds no GPU"
				 : "--device gpu: this ferry was built without CUDA";
	if (device == FERRY_DEVICE_CPU && o->graph)
		return "--graph needs a GPU, and these are CPU ranks";
	if (!t->tokens && t->topk > t->experts)
		return "--topk is larger than --experts";
	if ((uint64_t)o->tokens * (uint64_t)ranks *
		    (o->decode ? t->experts / (uint32_t)ranks + 1 : 1) >
	    INT32_MAX)
		return "--tokens is too large: a rank can receive 2147483647 rows at most";
	if (4.0 * o->tokens * o->hidden > (double)sysconf(_SC_PHYS_PAGES) * getpagesize())
		return "--tokens and --hidden are too large: the tokens and their sums, which the "
		       "check keeps on the host, exceed this machine's memory";
	return NULL;
}

static int set_up(const struct options *o, struct trace *t)
{
	struct ferry_opts opts = {.device = device_choose(o), .sms = o->sms, .hidden = o->hidden};
	struct ferry_group *group = NULL;
	struct stream *stream = NULL;
	int status = EXIT_FAILURE;

	if (o->routes && !trace_share(t, o->routes))
		return EXIT_USAGE;
	opts.max_tokens = o->tokens;
	opts.experts = t->experts = t->experts ? t->experts : 256;
	opts.topk = t->topk = t->topk ? t->topk : (t->experts < 8 ? t->experts : 8);
	if (refused(options_problem(o, t, opts.device)))
		return EXIT_USAGE;
	if (opts.device != FERRY_DEVICE_CPU)
		stream = stream_open(opts.device - FERRY_DEVICE_GPU(0));
	if (!refused(ferry_group_create_mpi(MPI_COMM_WORLD, &opts, &group) ? ferry_last_error()
									   : NULL))
		status = run(o, t, group, stream);
	ferry_group_destroy(group);
	stream_close(stream);
	return status;
}

int main(int argc, char **argv)
{
	struct options o;
	int status, threads;

	MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	status = options_read(&o, argc, argv, !rank);
	if (status == OPTIONS_RUN) {
		struct trace t = {.topk = o.topk, .experts = o.experts};

		status = set_up(&o, &t);
		trace_free(&t);
	}
	MPI_Finalize();
	return status;
}
