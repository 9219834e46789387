/* SPDX-License-Identifier: MIT */
/* ferry_perf: makes a group from the command line, and measures each case on it. */
#include "api/group.h"
#include "perf/bench.h"
#include <ferry_mpi.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

static int rank, ranks;

void bench_abort(const char *problem)
{
	fprintf(stderr, "ferry_perf: rank %d: %s\n", rank, problem);
	MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
	abort();
}

void bench_wrong(enum mover mover, const char *problem)
{
	fprintf(stderr, "ferry_perf: rank %d: wrong result from %s: %s\n", rank, mover_names[mover],
		problem);
}

/* Collective: gives all ranks the problem of the lowest that has one, or NULL. */
static const char *problem_share(const char *problem)
{
	static char text[1024];
	int lowest = problem ? rank : ranks;

	MPI_Allreduce(MPI_IN_PLACE, &lowest, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
	if (lowest == ranks)
		return NULL;
	snprintf(text, sizeof(text), "%s", problem ? problem : "");
	MPI_Bcast(text, sizeof(text), MPI_CHAR, lowest, MPI_COMM_WORLD);
	return text;
}

/* Collective: returns whether any rank has a problem, and states it. */
static bool refused(const char *problem)
{
	problem = problem_share(problem);
	if (problem && !rank)
		fprintf(stderr, "ferry_perf: %s\n", problem);
	return problem;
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

/* One that cannot run is an error if it was named, and otherwise left out. */
static bool rivals_open(struct bench *b)
{
	for (enum mover m = 0; m < FERRY; m++) {
		bool named = b->o->against >> m & 1;
		const char *problem = NULL;

		if (!named && !b->o->against_all)
			continue;
		if (m != MPI_ALLTOALL)
			problem = problem_share(m == RAW ? raw_open(b) : nccl_load(b));
		if (problem && !rank)
			fprintf(stderr, "ferry_perf: %s %s: %s\n",
				named ? "cannot time" : "skipping", mover_names[m], problem);
		if (problem && named)
			return false;
		b->timed[m] = !problem;
	}
	b->timed[FERRY] = true;
	return true;
}

static void movers_time(struct bench *b)
{
	struct result *r = &b->result;

	measure(b, &r->of[FERRY]);
	wire_count(b);
	if (b->timed[RAW])
		raw_time(b, &r->of[RAW]);
	for (enum mover m = 0; m < RAW; m++)
		if (b->timed[m])
			collective_time(b, m, &r->of[m]);
	for (enum mover m = 0; m < MOVERS; m++) {
		ranks_reduce(r->of[m].us, PHASES, MPI_MAX);
		ranks_reduce(r->of[m].wrong, ROUND_TRIP, MPI_SUM);
		r->wrong += r->of[m].wrong[DISPATCH] + r->of[m].wrong[COMBINE];
	}
	b->wrong += r->wrong;
}

static bool case_run(struct bench *b, const struct trace *t, uint32_t tokens)
{
	bool ok;

	b->mode = options_mode(b->o, tokens);
	b->result = (struct result){0};
	job_make(b, t, tokens);
	ok = !refused(exchange_open(&b->exchange, &b->job, b->rank, b->group, b->stream)
			      ? ferry_last_error()
			      : NULL);
	if (ok)
		movers_time(b);
	if (ok && !rank)
		report_case(b);
	if (exchange_close(&b->exchange) && ok)
		bench_abort(ferry_last_error());
	job_free(&b->job);
	return ok;
}

static int cases_run(struct bench *b, const struct trace *t)
{
	for (b->spread = 0; b->spread < SPREADS; b->spread++)
		for (uint32_t i = 0; b->o->spreads >> b->spread & 1 && i < b->o->sweep; i++)
			if (!case_run(b, t, b->o->tokens[i]))
				return EXIT_USAGE;
	if (!rank)
		report_end(b);
	return b->wrong > 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}

static const char *options_problem(const struct options *o, const struct trace *t, int32_t device)
{
	const uint32_t all_ranks = (uint32_t)ranks * MAX(o->nodes, 1);

	if (o->nodes && o->masks)
		return "--masks needs real ranks on all nodes, and --mirror has none";
	if (o->nodes && t->experts % all_ranks)
		return "with --mirror, --experts must be a multiple of all nodes' ranks";
	if (device == FERRY_DEVICE_CPU && o->device && !strcmp(o->device, "gpu"))
		return HAVE_CUDA ? "--device gpu: CUDA finds no GPU"
				 : "--device gpu: this ferry was built without CUDA";
	if (device == FERRY_DEVICE_CPU && o->graph)
		return "--graph needs a GPU, and these are CPU ranks";
	if (o->spreads != 1U << REPLAYED && t->topk > t->experts)
		return "--topk is larger than --experts";
	if ((uint64_t)o->most_tokens * all_ranks *
		    (options_mode(o, o->most_tokens) == MODE_DECODE ? t->experts / all_ranks + 1
								    : 1) >
	    INT32_MAX)
		return "--tokens is too large: a rank can receive 2147483647 rows at most";
	if (4.0 * o->most_tokens * o->hidden > (double)sysconf(_SC_PHYS_PAGES) * getpagesize())
		return "--tokens and --hidden are too large: the tokens and their sums, which the "
		       "check keeps on the host, exceed this machine's memory";
	return NULL;
}

/* Collective. A group that ranks may join pays for its leases, so that is the one to time. */
static const char *secret_share(void)
{
	static char secret[33];
	uint64_t bits[2];

	if (getentropy(bits, sizeof(bits)))
		bench_abort("the system has no random numbers for the group's secret");
	MPI_Bcast(bits, sizeof(bits), MPI_BYTE, 0, MPI_COMM_WORLD);
	snprintf(secret, sizeof(secret), "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
	return secret;
}

static int group_open(struct bench *b, struct ferry_opts opts)
{
	MPI_Comm world = MPI_COMM_WORLD;
	struct settings settings = {0};
	int err;

	opts.rank = b->rank;
	opts.ranks = b->ranks;
	opts.allgather = ferry_mpi_allgather;
	opts.context = &world;
	err = settings_read(&settings, &opts);
	settings.mirrored_nodes = b->o->nodes;
	return group_create(&opts, &settings, err, &b->group);
}

static int set_up(const struct options *o, struct trace *t)
{
	struct bench b = {.o = o, .rank = (uint32_t)rank, .ranks = (uint32_t)ranks};
	struct ferry_opts opts = {.device = device_choose(o), .sms = o->sms, .hidden = o->hidden};
	int status = EXIT_FAILURE;

	if (o->routes && !trace_share(t, o->routes))
		return EXIT_USAGE;
	opts.masks = o->masks;
	opts.secret = o->masks ? secret_share() : NULL;
	opts.max_tokens = o->most_tokens;
	opts.experts = t->experts = t->experts ? t->experts : 256;
	opts.topk = t->topk = t->topk ? t->topk : (t->experts < 8 ? t->experts : 8);
	if (refused(options_problem(o, t, opts.device)))
		return EXIT_USAGE;
	if (opts.device != FERRY_DEVICE_CPU)
		b.stream = stream_open(opts.device - FERRY_DEVICE_GPU(0));
	if (!refused(group_open(&b, opts) ? ferry_last_error() : NULL))
		status = rivals_open(&b) ? cases_run(&b, t) : EXIT_USAGE;
	nccl_close();
	comm_close(b.raw);
	ferry_group_destroy(b.group);
	stream_close(b.stream);
	return status;
}

int main(int argc, char **argv)
{
	struct settings settings;
	struct options o;
	int status, threads;

	/* MPI may start libfabric, which then reads its variables. Create names a bad one. */
	if (!settings_read(&settings, NULL))
		rules_prepare(&settings);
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
