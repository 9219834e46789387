/* SPDX-License-Identifier: MIT */
/* Reads a route file. It is refused with a cause, or all its ids and weights can be dispatched. */
#include "perf/trace.h"
#include "test/fuzz/fuzz.h"
#include <ferry.h>
#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

static void file_check(const char *path, uint32_t topk, uint32_t experts)
{
	struct trace t = {.topk = topk, .experts = experts};

	if (trace_read(&t, path)) {
		HOLDS(t.tokens && t.topk && t.topk <= FERRY_MAX_TOPK);
		HOLDS(t.experts && t.experts <= FERRY_MAX_EXPERTS);
		for (size_t i = 0; i < (size_t)t.tokens * t.topk; i++)
			HOLDS(t.ids[i] == -1 ||
			      (t.ids[i] >= 0 && t.ids[i] < t.experts && isfinite(t.weights[i])));
	} else {
		HOLDS(*t.problem);
	}
	trace_free(&t);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	int file = memfd_create("routes", 0);
	char path[32];

	HOLDS(write(file, data, bytes) == (ssize_t)bytes);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
	file_check(path, 0, 0);
	file_check(path, 2, 64);
	close(file);
	return 0;
}
