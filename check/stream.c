/* SPDX-License-Identifier: MIT */
#include "check/stream.h"
#include "check/job.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if HAVE_CUDA
#include <cuda_runtime_api.h>

#define CUDA(call) cuda_check(call, #call)

static void cuda_check(cudaError_t result, const char *call)
{
	if (result) {
		fprintf(stderr, "%s: %s\n", call, cudaGetErrorString(result));
		exit(EXIT_FAILURE);
	}
}

int stream_gpus(void)
{
	int gpus = 0;

	return cudaGetDeviceCount(&gpus) ? 0 : gpus;
}

void *stream_capture_end(struct stream *s)
{
	cudaGraphExec_t ready;
	cudaGraph_t graph;

	if (cudaStreamEndCapture((void *)s, &graph))
		return NULL;
	CUDA(cudaGraphInstantiateWithFlags(&ready, graph, 0));
	CUDA(cudaGraphDestroy(graph));
	CUDA(cudaGraphUpload(ready, (void *)s));
	return ready;
}

bool stream_has_trapped(struct stream *s)
{
	return cudaStreamSynchronize((void *)s) == cudaErrorLaunchFailure;
}
#else
/* There is no GPU, so no stream is opened and none of these calls is reached. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define CUDA(call) abort()

int stream_gpus(void)
{
	return 0;
}

void *stream_capture_end(struct stream *s)
{
	abort();
}

bool stream_has_trapped(struct stream *s)
{
	abort();
}
#endif

struct stream *stream_open(int gpu)
{
	struct stream *s = NULL;

	CUDA(cudaSetDevice(gpu));
	CUDA(cudaStreamCreateWithFlags((cudaStream_t *)&s, cudaStreamNonBlocking));
	return s;
}

void stream_close(struct stream *s)
{
	if (s)
		CUDA(cudaStreamDestroy((void *)s));
}

void stream_wait(struct stream *s)
{
	if (s)
		CUDA(cudaStreamSynchronize((void *)s));
}

void *stream_alloc(struct stream *s, size_t bytes)
{
	void *at = NULL;

	if (bytes && s)
		CUDA(cudaMalloc(&at, bytes));
	return bytes && !s ? host_alloc(bytes) : at;
}

void stream_free(struct stream *s, void *at)
{
	if (s)
		CUDA(cudaFree(at));
	else
		free(at);
}

size_t stream_used_bytes(struct stream *s)
{
	size_t unused = 0, all = 0;

	if (s)
		CUDA(cudaMemGetInfo(&unused, &all));
	return all - unused;
}

void stream_fill(struct stream *s, void *at, int byte, size_t bytes)
{
	if (bytes && s)
		CUDA(cudaMemsetAsync(at, byte, bytes, (void *)s));
	else if (bytes)
		memset(at, byte, bytes);
}

void stream_copy(struct stream *s, void *to, const void *from, size_t bytes)
{
	/* Waiting inside a copy could hold up the launches of other threads. */
	stream_wait(s);
	if (bytes && s)
		CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, (void *)s));
	else if (bytes)
		memcpy(to, from, bytes);
	stream_wait(s);
}

void stream_capture(struct stream *s)
{
	CUDA(cudaStreamBeginCapture((void *)s, cudaStreamCaptureModeThreadLocal));
}

void stream_replay(struct stream *s, void *graph)
{
	CUDA(cudaGraphLaunch(graph, (void *)s));
}

void stream_graph_free(void *graph)
{
	CUDA(cudaGraphExecDestroy(graph));
}

void mark_open(struct stream *s, union mark *m)
{
	if (s)
		CUDA(cudaEventCreate((cudaEvent_t *)&m->event));
}

void mark_set(struct stream *s, union mark *m)
{
	struct timespec now;

	if (s) {
		CUDA(cudaEventRecord(m->event, (void *)s));
		return;
	}
	clock_gettime(CLOCK_MONOTONIC, &now);
	m->us = (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

double mark_us(struct stream *s, union mark from, union mark to)
{
	float ms = 0;

	if (s)
		CUDA(cudaEventElapsedTime(&ms, from.event, to.event));
	return s ? ms * 1e3 : to.us - from.us;
}

void mark_close(struct stream *s, union mark m)
{
	if (s)
		CUDA(cudaEventDestroy(m.event));
}
