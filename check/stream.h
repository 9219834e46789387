/* SPDX-License-Identifier: MIT */
/* A rank's memory and stream, on a GPU or on the host. A failing CUDA call ends the program. */
#ifndef FERRY_CHECK_STREAM_H
#define FERRY_CHECK_STREAM_H

#include <stdbool.h>
#include <stddef.h>

/* A cudaStream_t, or NULL on a CPU rank. */
struct stream;

int stream_gpus(void);
struct stream *stream_open(int gpu); /* also makes that GPU the thread's own */
void stream_close(struct stream *s);
void stream_wait(struct stream *s);
bool stream_has_trapped(struct stream *s); /* waits too */

/* These two may wait for the whole GPU, and so for other ranks that are threads on it. */
void *stream_alloc(struct stream *s, size_t bytes);
void stream_free(struct stream *s, void *at);

size_t stream_used_bytes(struct stream *s); /* of the whole GPU */

void stream_fill(struct stream *s, void *at, int byte, size_t bytes);
void stream_copy(struct stream *s, void *to, const void *from, size_t bytes); /* waits */

/* GPUs only. Ending a capture returns a graph, or NULL if the capture was spoilt. */
void stream_capture(struct stream *s);
void *stream_capture_end(struct stream *s);
void stream_replay(struct stream *s, void *graph);
void stream_graph_free(void *graph);

/* A point in a stream's time. */
union mark {
	void *event;
	double us;
};

void mark_open(struct stream *s, union mark *m);
void mark_set(struct stream *s, union mark *m);
double mark_us(struct stream *s, union mark from, union mark to); /* after stream_wait() */
void mark_close(struct stream *s, union mark m);

#endif
