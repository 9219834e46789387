/* SPDX-License-Identifier: MIT */
/* The rows that must cross between nodes: how many they are, and how fast bare writes move them. */
#include "api/group.h"
#include "perf/bench.h"
#include "tools/burst.h"
#include <ferry_mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* A rank's tokens for each node: the rows, and how many of its chunks have any. */
struct load {
	int rows[FERRY_MAX_RANKS], chunks[FERRY_MAX_RANKS];
};

static void load_count(const struct bench *b, uint32_t chunk_tokens, struct load *l)
{
	uint32_t tokens = job_tokens(&b->job, b->rank);
	int before[FERRY_MAX_RANKS] = {0};

	*l = (struct load){0};
	for (uint32_t first = 0; first < tokens; first += chunk_tokens) {
		for (uint32_t token = first; token < MIN(first + chunk_tokens, tokens); token++)
			token_count(&b->job, b->rank, token, b->job.node_of, l->rows);
		for (uint32_t node = 0; node < b->group->comm->map.nodes; node++) {
			l->chunks[node] += l->rows[node] > before[node];
			before[node] = l->rows[node];
		}
	}
	l->rows[b->group->comm->map.node] = l->chunks[b->group->comm->map.node] = 0;
}

/*
 * A combine's rows retrace the dispatch's, so the same rank is the busiest in both. A mirrored rank
 * forwards what it sends.
 */
void wire_count(struct bench *b)
{
	const struct comm *g = b->group->comm;
	double forwarded[FERRY_MAX_RANKS] = {0}, sent = 0, busiest;
	struct load l;

	load_count(b, FERRY_MAX_TOKENS, &l);
	for (uint32_t node = 0; node < g->map.nodes; node++)
		sent += forwarded[g->map.node_infos[node].forwarder] = l.rows[node];
	ranks_reduce(forwarded, (int)b->ranks, MPI_SUM);
	busiest = MAX(sent, forwarded[b->rank]);
	ranks_reduce(&busiest, 1, MPI_MAX);
	ranks_reduce(&sent, 1, MPI_SUM);
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++) {
		double bytes = (double)wire_row_bytes(&b->job, phase);

		b->result.least_wire_bytes[phase] = sent * bytes / b->ranks;
		b->result.busiest_wire_bytes[phase] = busiest * bytes;
	}
}

const char *raw_open(struct bench *b)
{
	struct ferry_opts opts = b->group->comm->config.opts;
	struct settings settings = b->group->comm->config.settings;

	if (b->group->comm->map.nodes == 1)
		return "one node has no wire; FERRY_RANKS_PER_NODE splits a machine";
	b->raw_ranks = MPI_COMM_WORLD;
	opts.context = &b->raw_ranks;
	return comm_open(&opts, &settings, 0, &b->raw) ? ferry_last_error() : NULL;
}

/* The tokens in one of ferry's writes. A call shows them while it is open. */
static uint32_t chunk_tokens(struct bench *b, enum phase phase)
{
	struct exchange *x = &b->exchange;
	uint32_t call = 0, tokens;
	int err = phase == DISPATCH ? exchange_dispatch(x, ROUTE_FUSED, &call)
				    : exchange_combine(x, &call);

	tokens = b->group->open.args[b->group->open.ids[1] == call].chunk.tokens;
	if (!err)
		err = ferry_complete(b->group, call, b->stream);
	stream_wait(b->stream);
	if (err || ferry_group_error(b->group))
		bench_abort(ferry_last_error());
	return tokens;
}

/* As many writes as ferry has chunks with rows, and the bytes of those rows alone. */
static void burst_plan(struct bench *b, enum phase phase, struct burst *burst)
{
	struct flow own[FERRY_MAX_RANKS] = {0}, forwarded[FERRY_MAX_RANKS];
	const struct comm *g = b->raw;
	struct load l;

	load_count(b, chunk_tokens(b, phase), &l);
	for (uint32_t node = 0; node < g->map.nodes; node++) {
		uint64_t writes = (uint64_t)l.chunks[node], bytes;

		if (!writes)
			continue;
		bytes = ROUND_UP(DIV_UP(l.rows[node] * wire_row_bytes(&b->job, phase), writes), 64);
		own[g->map.node_infos[node].forwarder] =
			(struct flow){(uint32_t)MAX(bytes, MIN_WRITE_BYTES), (uint32_t)writes};
	}
	MPI_Alltoall(own, sizeof(*own), MPI_BYTE, forwarded, sizeof(*own), MPI_BYTE,
		     MPI_COMM_WORLD);
	*burst = (struct burst){g, b->stream, .channel = phase, .span_bytes = UINT32_MAX};
	for (uint32_t link = 0; link < g->map.links; link++) {
		burst->out[link] = (phase == DISPATCH ? own : forwarded)[g->map.peers[link]];
		burst->in[link] = (phase == DISPATCH ? forwarded : own)[g->map.peers[link]];
	}
}

/* The two directions take turns, as ferry's do, so that neither finds its buffers warmer. */
void raw_time(struct bench *b, struct timing *t)
{
	size_t n = (size_t)b->o->iters + 1;
	double *us = host_alloc(ROUND_TRIP * n * sizeof(*us));
	struct burst bursts[ROUND_TRIP];

	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++) {
		burst_plan(b, phase, &bursts[phase]);
		burst_load(&bursts[phase]);
	}
	for (size_t i = 0; i < ROUND_TRIP * n; i++) {
		MPI_Barrier(MPI_COMM_WORLD);
		if (burst_move(&bursts[i % 2]))
			bench_abort(ferry_last_error());
		us[i % 2 * n + i / 2] = (double)bursts[i % 2].ns / 1e3;
	}
	/* A rank that leaves the barrier late finds its rows waiting: the slowest counts. */
	ranks_reduce(us, (int)(ROUND_TRIP * n), MPI_MAX);
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++) {
		t->us[phase] = median(us + phase * n + 1, n - 1);
		t->wrong[phase] = !!burst_check(&bursts[phase]);
		if (t->wrong[phase] > 0)
			bench_wrong(RAW, ferry_last_error());
	}
	t->us[ROUND_TRIP] = t->us[DISPATCH] + t->us[COMBINE];
	snprintf(t->how, sizeof(t->how), "%s memory, %s", b->raw->net.on_gpu ? "GPU" : "host",
		 b->raw->net.immediates ? "fi_writedata" : "a write and then a message");
	free(us);
}
