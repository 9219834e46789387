/* SPDX-License-Identifier: MIT */
/*
 * Spoils what rank 1 has sent, before rank 0 reads it: a header and chunks, or a first error. A
 * changed row cannot be noticed, but no count or offset may lead outside the caller's arrays. Only
 * between nodes is a combine's send half done without the other rank, so there those are tried.
 */
#include "api/group.h"
#include "check/exchange.h"
#include "health/describe.h"
#include "health/watchdog.h"
#include "proxy/rail.h"
#include "test/fuzz/fuzz.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	RANKS = 2,
	MASKS = 64, /* in the first byte; job_make() has its other bits */
	COMBINES = 128,
};

static pthread_barrier_t meeting;
static uint8_t choices;
static const void *offers[RANKS];
static struct ferry_group *groups[RANKS];

static int allgather(const void *mine, void *all, size_t bytes, void *group)
{
	offers[(struct ferry_group **)group - groups] = mine;
	pthread_barrier_wait(&meeting);
	for (int rank = 0; rank < RANKS; rank++)
		memcpy((char *)all + rank * bytes, offers[rank], bytes);
	pthread_barrier_wait(&meeting);
	return 0;
}

static void *create(void *group)
{
	struct ferry_opts opts = {
		.size = sizeof(opts),
		.rank = (uint32_t)((struct ferry_group **)group - groups),
		.ranks = RANKS,
		.device = FERRY_DEVICE_CPU,
		.allgather = allgather,
		.context = group,
		.window_bytes = 1 << 20,
		.masks = !!(choices & MASKS),
		.provider = "tcp",
		.ranks_per_node = choices & COMBINES ? 1 : RANKS,
	};

	HOLDS(!ferry_group_create(&opts, group));
	return NULL;
}

/* One thread plays both ranks, so what has not come never will. */
static void deadline_shorten(struct watchdog *w)
{
	pthread_mutex_lock(&w->lock);
	w->seen.timeout_ns = 1000000;
	pthread_cond_broadcast(&w->changed);
	pthread_mutex_unlock(&w->lock);
}

static void groups_create(void)
{
	pthread_t other;

	setenv("FERRY_SOCKET_IFNAME", "lo", 1);
	pthread_barrier_init(&meeting, NULL, RANKS);
	HOLDS(!pthread_create(&other, NULL, create, &groups[1]));
	create(&groups[0]);
	pthread_join(other, NULL);
	pthread_barrier_destroy(&meeting);
}

static void job_make(struct job *job, uint8_t bits)
{
	const uint32_t tokens[RANKS] = {3, bits & 1 ? 40 : 5};

	*job = (struct job){.ranks = RANKS, .experts = 6, .topk = 2, .hidden = 8};
	job->layout = bits & 2 ? FERRY_PER_EXPERT : FERRY_PER_RANK;
	job->max_tokens = bits & 4 ? 40 : 0;
	job->stride = bits & 8 ? 80 : 0;
	job->align = bits & 16 && !job->stride ? 4 : 0;
	job->zero_pad = job->align;
	job->format = bits & 32 ? FERRY_FP8 : FERRY_BF16;
	job_alloc(job, tokens);
	job->node_of[1] = !!(bits & COMBINES);
	job_route_evenly(job, bits);
}

static void tokens_spoil(const uint8_t *data, size_t bytes)
{
	const struct windows *w = &groups[0]->comm->windows;
	const struct chunk_layout *chunk = &groups[1]->open.args[0].chunk;
	char *window = w->device + w->plan.device.bytes;

	spoil(window + w->plan.device.buffers_at + (size_t)CHANNELS * w->plan.device.ring_bytes,
	      chunk->header_bytes + 2 * chunk->slot_bytes, data, bytes);
}

static void sums_spoil(struct exchange x[RANKS], uint32_t calls[RANKS], const uint8_t *data,
		       size_t bytes)
{
	const uint32_t channel = 1;
	const struct windows *w = &groups[0]->comm->windows;
	const struct chunk_layout *chunk = &groups[1]->open.args[channel].chunk;
	const uint64_t *header = signal_of(groups[0]->proxy, 0, 0, channel, SIGNAL_HEADER);

	for (uint32_t rank = 0; rank < RANKS; rank++)
		HOLDS(!ferry_complete(groups[rank], calls[rank], NULL) &&
		      !exchange_combine(&x[rank], &calls[rank]));
	while (!__atomic_load_n(header, __ATOMIC_ACQUIRE))
		usleep(100);
	spoil(own_net_buffers(w) + net_buffer_at(&w->plan.host, 0, channel, RECV_BUFFER),
	      chunk->header_bytes + chunk->slot_bytes, data, bytes);
}

static void error_try(const uint8_t *data, size_t bytes)
{
	struct fault f = {0};

	memcpy(&f, data, MIN(bytes, sizeof(f)));
	HOLDS(!fault_is_valid(&groups[0]->health.o, &f) ||
	      (fault_describe(&groups[0]->health.o, &f) < 0 &&
	       strstr(ferry_last_error(), "rank ")));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	struct exchange x[RANKS];
	uint32_t calls[RANKS];
	struct job job;
	int err;

	if (!bytes)
		return 0;
	choices = *data;
	job_make(&job, choices);
	groups_create();
	error_try(data + 1, bytes - 1);
	for (uint32_t rank = 0; rank < RANKS; rank++)
		HOLDS(!exchange_open(&x[rank], &job, rank, groups[rank], NULL));
	for (uint32_t rank = 0; rank < RANKS; rank++)
		HOLDS(!exchange_dispatch(&x[rank], ROUTE_FUSED, &calls[rank]));
	if (choices & COMBINES)
		sums_spoil(x, calls, data + 1, bytes - 1);
	else
		tokens_spoil(data + 1, bytes - 1);
	if (bytes > 3)
		deadline_shorten(groups[0]->health.watchdog);
	err = ferry_complete(groups[0], calls[0], NULL);
	HOLDS(!err || err == -EINVAL || err == -EPROTO || err == -EOVERFLOW || err == -ETIMEDOUT);
	HOLDS(bytes > 3 || (!err && !exchange_check_dispatch(&x[0])));
	/* Else rank 0's destroy would wait for its credit. */
	if (choices & COMBINES)
		ferry_complete(groups[1], calls[1], NULL);
	for (uint32_t rank = 0; rank < RANKS; rank++) {
		exchange_close(&x[rank]);
		ferry_group_destroy(groups[rank]);
	}
	job_free(&job);
	return 0;
}
