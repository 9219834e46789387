/* SPDX-License-Identifier: MIT */
/* ferry_perf's command line. */
#ifndef FERRY_PERF_OPTIONS_H
#define FERRY_PERF_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

enum spread {
	UNIFORM,
	NODE_LIMITED,
	SKEWED,
	REPLAYED,
	SPREADS,
};

enum mode {
	MODE_DECODE,
	MODE_PREFILL,
	MODE_SECTIONS,
	MODES,
};

/* Whatever is timed. All but the last are what --against can name. */
enum mover {
	NCCL_ALLGATHER,
	NCCL_ALLTOALL,
	MPI_ALLTOALL,
	RAW,
	FERRY,
	MOVERS,
};

extern const char *const spread_names[], *const mover_names[], *const mode_names[];

enum {
	DECODE_TOKENS = 128,
	MAX_SWEEP = 64,
	OPTIONS_RUN = -1,
	EXIT_USAGE = 2,
};

struct options {
	const char *device, *routes; /* NULL if not given */
	const char *combine;
	enum mode mode; /* MODES if not given */
	uint32_t tokens[MAX_SWEEP], sweep, most_tokens;
	uint32_t hidden, iters;
	uint32_t experts, topk, sms, nodes;    /* 0 if not given */
	double link_gb_per_s, link_latency_us; /* the same */
	uint32_t spreads, against;	       /* a bit for each that is named */
	bool against_all, late_weights, fp8, graph, in_place, masks, json;
};

/* Returns OPTIONS_RUN, or the status to exit with. Prints only if `speak` is set. */
int options_read(struct options *o, int argc, char **argv, bool speak);

/* How so many tokens run. */
enum mode options_mode(const struct options *o, uint32_t tokens);

#endif
