/* SPDX-License-Identifier: MIT */
/* Times what every rank of an MPI job enqueues. */
#ifndef FERRY_PERF_GRAPHED_CUH
#define FERRY_PERF_GRAPHED_CUH

#include "examples/must.cuh"

extern "C" {
#include "tools/print.h"
}

static inline int time_compare(const void *a, const void *b)
{
	return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* Captures `work` on the stream, and returns the slowest rank's median of its replays. */
template <typename Work>
static double graphed_us(struct ferry_group *group, cudaStream_t stream, Work work)
{
	float ms[9], slowest;
	cudaEvent_t began, ended;
	cudaGraphExec_t replay;
	cudaGraph_t graph;

	CUDA(cudaEventCreate(&began));
	CUDA(cudaEventCreate(&ended));
	CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
	work();
	CUDA(cudaStreamEndCapture(stream, &graph));
	CUDA(cudaGraphInstantiateWithFlags(&replay, graph, 0));
	for (float &each : ms) {
		/* It also starts an emulated NIC's kernel, which a graph could hold up. */
		must(ferry_barrier(group, stream), NULL);
		CUDA(cudaStreamSynchronize(stream));
		CUDA(cudaEventRecord(began, stream));
		CUDA(cudaGraphLaunch(replay, stream));
		CUDA(cudaEventRecord(ended, stream));
		CUDA(cudaEventSynchronize(ended));
		CUDA(cudaEventElapsedTime(&each, began, ended));
	}
	CUDA(cudaGraphExecDestroy(replay));
	CUDA(cudaGraphDestroy(graph));
	CUDA(cudaEventDestroy(began));
	CUDA(cudaEventDestroy(ended));
	qsort(ms, sizeof(ms) / sizeof(*ms), sizeof(*ms), time_compare);
	MPI_Allreduce(&ms[sizeof(ms) / sizeof(*ms) / 2], &slowest, 1, MPI_FLOAT, MPI_MAX,
		      MPI_COMM_WORLD);
	return 1e3 * slowest;
}

/* Begins rank 0's line of JSON. */
static inline void case_begin(struct ferry_group *group, const char *name)
{
	const struct ferry_stats stats = stats_of(group);
	const char *standin = getenv("STANDIN");

	print_begin(true);
	print_text("case", "%s", name);
	print_number("nodes", stats.nodes);
	print_text("provider", "%s", stats.provider);
	print_text("standin", "%s", standin ? standin : "");
}

#endif
