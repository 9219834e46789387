/* SPDX-License-Identifier: MIT */
/* Checks of whole calls, with every byte compared with the reference. */
#include "check/exchange.h"
#include "tools/check.h"
#include "util/clock.h"
#include <unistd.h>

enum {
	STRESS_MS = 1000,
	STRESS_BATCH = 8,
	LATE_US = 200,
};

struct layer {
	struct job job;
	struct exchange x;
};

/* Collective, since threads on one GPU must not allocate while another's kernel waits. */
static void layer_open(struct check *t, struct layer *l, struct job shape, uint32_t tokens)
{
	uint32_t each[FERRY_MAX_RANKS];

	l->job = shape;
	l->job.ranks = t->m->ranks;
	for (uint32_t rank = 0; rank < t->m->ranks; rank++)
		each[rank] = tokens;
	job_alloc(&l->job, each);
	for (uint32_t rank = 0; rank < t->m->ranks; rank++)
		l->job.node_of[rank] = t->group->comm->map.places[rank].node;
	job_route_evenly(&l->job, 1);
	if (exchange_open(&l->x, &l->job, t->m->rank, t->group, t->m->stream))
		check_say(t, FAIL, "%s", ferry_last_error());
	rank_most(t->m, 0);
}

static void layer_close(struct check *t, struct layer *l)
{
	rank_most(t->m, 0);
	exchange_close(&l->x);
	job_free(&l->job);
	rank_most(t->m, 0);
}

static const char *cure_of(const struct check *t)
{
	const struct comm *comm = t->group->comm;

	if (comm->rails.direct && !comm->rails.flush)
		return "try FERRY_GDR_FLUSH=on, then FERRY_GDR=off";
	if (comm->map.local_ranks > 1)
		return "try FERRY_P2P_DISABLE=1";
	if (comm->rails.direct)
		return "try FERRY_GDR=off";
	return comm->net.immediates ? "try FERRY_SIGNAL=message" : "FERRY_NIC chooses other NICs";
}

/* A rank that has seen a wrong byte goes on calling, so that the others need not wait for it. */
static void layer_run(struct check *t, struct layer *l, enum routing routing)
{
	int err = exchange_dispatch(&l->x, routing, NULL);
	size_t wrong = 0;

	if (!err)
		err = exchange_combine(&l->x, NULL);
	if (!err)
		wrong = exchange_check_dispatch(&l->x) + exchange_check_combine(&l->x);
	if (!err)
		err = ferry_group_error(t->group);
	if (err)
		check_fail(t, err, cure_of(t));
	else if (wrong)
		check_say(t, FAIL, "rank %u: %s; %s", t->m->rank, l->x.problem, cure_of(t));
}

/*
 * The real kernels are the readers. The sides are late in turn, so one side's kernels are polling
 * when the signals come, and read at once. Two payloads alternate, so a stale byte is a wrong one.
 */
static uint32_t stress_run(struct check *t)
{
	struct job shape = {.experts = t->m->ranks, .topk = 2, .hidden = 2048};
	struct layer layers[2];
	uint64_t end_ns;
	uint32_t steps = 0;

	for (; shape.seed < 2; shape.seed++)
		layer_open(t, &layers[shape.seed], shape, 96);
	end_ns = clock_ns() + STRESS_MS * NS_PER_MS;
	while (check_stands(t) && !rank_most(t->m, steps && clock_ns() > end_ns)) {
		for (int i = 0; i < STRESS_BATCH; i++, steps++) {
			if ((steps / 2 + t->m->side) % 2)
				usleep(LATE_US);
			layer_run(t, &layers[steps % 2], ROUTE_FUSED);
		}
	}
	for (int i = 0; i < 2; i++)
		layer_close(t, &layers[i]);
	return steps;
}

static bool group_open(struct check *t, bool machines)
{
	const struct ferry_opts opts = check_opts(t, machines);
	int err = group_create(&opts, &t->settings, 0, &t->group);

	return !err || check_fail(t, err, NULL);
}

void check_ordering(struct check *t)
{
	uint32_t steps = group_open(t, false) ? stress_run(t) : 0;

	if (steps)
		check_say(t, PASS, "%u round trips, read by %s as each %s came", steps,
			  t->m->stream ? "running kernels" : "CPU ranks",
			  t->group->comm->net.immediates ? "immediate" : "message");
}

void check_neighbour(struct check *t)
{
	uint32_t steps = 0;

	/* Two ranks share one's cores here, and the line before has given any other warning. */
	if (t->settings.number[SET_DEBUG] == LOG_WARN)
		settings_put(&t->settings, SET_DEBUG, "none");
	if (group_open(t, false) && t->group->comm->map.most_local_ranks > 1)
		steps = stress_run(t);
	if (t->group && t->group->comm->map.most_local_ranks == 1)
		check_say(
			t, SKIP,
			"no rank has a neighbour: see a warning above, FERRY_P2P_DISABLE or FERRY_RANKS_PER_NODE");
	else if (launcher.gpus == 1)
		check_say(t, SKIP,
			  "one GPU is visible, and a second rank on it read %u round trips right; "
			  "CUDA_VISIBLE_DEVICES or srun --gpu-bind=none can show more",
			  steps);
	else
		check_say(t, PASS, "%u round trips, read by a neighbouring %s", steps,
			  launcher.gpus ? "GPU" : "CPU rank");
}

void check_layer(struct check *t)
{
	const struct job decode = {.experts = 256,
				   .topk = 8,
				   .hidden = 7168,
				   .format = FERRY_FP8,
				   .layout = FERRY_PER_EXPERT,
				   .weighted = true};
	const struct job prefill = {.experts = 256, .topk = 8, .hidden = 1024};
	struct layer l;

	if (!group_open(t, launcher.locals < launcher.processes))
		return;
	for (int i = 0; i < 2; i++) {
		layer_open(t, &l, i ? prefill : decode, i ? 1024 : 64);
		if (check_stands(t))
			layer_run(t, &l, i ? ROUTE_FIRST : ROUTE_FUSED);
		layer_close(t, &l);
	}
	check_say(t, PASS, "decode and prefill are exact on %u ranks in %u nodes", t->m->ranks,
		  t->group->comm->map.nodes);
}
