/* SPDX-License-Identifier: MIT */
/*
 * A program built on the header of release 0.1, which released/ferry.h is a copy of. Each of its
 * structs ends where unreadable memory begins, so the library may not touch a byte beyond one.
 */
#include "released/ferry.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define HOLDS(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) HOLDS((call) == 0)
#define GUARDED(kind, ...)                                                                         \
	guarded(&(struct kind){.size = sizeof(struct kind), __VA_ARGS__}, sizeof(struct kind))

enum {
	RANKS = 2,
	HIDDEN = 8,
	PAGE_BYTES = 1 << 16,
	BF16_ONE = 0x3f80,
	BF16_TWO = 0x4000,
	BF16_FIVE = 0x40a0,
};

static pthread_barrier_t meeting;
static const void *offers[RANKS];

static void fail(int line, const char *condition)
{
	fprintf(stderr, "released.c:%d: %s does not hold: %s\n", line, condition,
		ferry_last_error());
	exit(EXIT_FAILURE);
}

static void *guarded(const void *value, size_t bytes)
{
	char *pages =
		mmap(NULL, (size_t)2 * PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	HOLDS(pages != MAP_FAILED && !mprotect(pages, PAGE_BYTES, PROT_READ | PROT_WRITE));
	return memcpy(pages + PAGE_BYTES - bytes, value, bytes);
}

static int allgather(const void *mine, void *all, size_t bytes, void *rank)
{
	offers[*(uint32_t *)rank] = mine;
	pthread_barrier_wait(&meeting);
	for (int i = 0; i < RANKS; i++)
		memcpy((char *)all + i * bytes, offers[i], bytes);
	pthread_barrier_wait(&meeting);
	return 0;
}

/* Each rank's one token goes to both ranks' experts, with the weights 2 and 3. They answer 1. */
static void layer_run(struct ferry_group *group)
{
	static _Thread_local _Alignas(16) char parts[2][4096];
	const int64_t ids[] = {0, 1};
	const float weights[] = {2, 3};
	uint16_t x[HIDDEN], rows[RANKS][HIDDEN] = {{0}}, sums[HIDDEN] = {0};
	int32_t rank_tokens[RANKS], sources[RANKS][2], tally[3 * RANKS];
	uint8_t in_rank[RANKS];
	uint32_t call;
	size_t send_bytes, recv_bytes;
	struct ferry_route *route =
		GUARDED(ferry_route, .tokens = 1, .experts = RANKS, .topk = 2, .rows = RANKS,
			.layout = FERRY_PER_EXPERT, .send_part = parts[0], .recv_part = parts[1]);
	struct ferry_counts *counts = GUARDED(ferry_counts, .rank_tokens = rank_tokens);

	for (int i = 0; i < HIDDEN; i++)
		x[i] = BF16_TWO;
	OK(ferry_route_bytes(group, route, &send_bytes, &recv_bytes));
	HOLDS(send_bytes <= sizeof(*parts) && recv_bytes <= sizeof(*parts));
	OK(ferry_tally(group, route, ids, tally, in_rank, NULL));
	HOLDS(tally[0] == 1 && tally[1] == 1 && in_rank[0] && in_rank[1]);
	OK(ferry_route(group, route, ids, counts, NULL));
	HOLDS(counts->rows == RANKS && rank_tokens[0] == 1 && rank_tokens[1] == 1);
	OK(ferry_dispatch(group, route,
			  GUARDED(ferry_dispatch, .hidden = HIDDEN, .weights = weights, .x = x,
				  .out = rows, .out_sources = *sources),
			  NULL, &call));
	OK(ferry_complete(group, call, NULL));
	for (int rank = 0; rank < RANKS; rank++) {
		HOLDS(sources[rank][0] == rank && !memcmp(rows[rank], x, sizeof(x)));
		for (int i = 0; i < HIDDEN; i++)
			rows[rank][i] = BF16_ONE;
	}
	OK(ferry_combine(group, route,
			 GUARDED(ferry_combine, .flags = FERRY_WEIGHTED, .hidden = HIDDEN,
				 .x = rows, .out = sums),
			 NULL, NULL));
	HOLDS(sums[0] == BF16_FIVE && sums[HIDDEN - 1] == BF16_FIVE);
}

static void masks_run(struct ferry_group *group, uint32_t rank)
{
	int32_t masked[RANKS], live[RANKS];

	pthread_barrier_wait(&meeting);
	OK(ferry_mask_query(group, masked, live, NULL));
	HOLDS(!masked[!rank] && live[!rank]);
	OK(ferry_mask_clear(group, NULL));
	OK(ferry_barrier(group, NULL));
	pthread_barrier_wait(&meeting);
	OK(ferry_mask_set(group, !rank, NULL));
	OK(ferry_mask_peek(group, masked));
	HOLDS(masked[!rank]);
}

static void *rank_run(void *arg)
{
	const uint32_t rank = *(uint32_t *)arg;
	uint64_t peer_rows[RANKS], most_bytes;
	struct ferry_stats *stats = GUARDED(ferry_stats, .culprit = 7);
	struct ferry_profile *profile = GUARDED(ferry_profile, .peer_rows = peer_rows);
	struct ferry_group *group;

	OK(ferry_group_create(GUARDED(ferry_opts, .rank = rank, .ranks = RANKS,
				      .device = FERRY_DEVICE_CPU, .allgather = allgather,
				      .context = arg, .masks = 1, .profile = 1),
			      &group));
	layer_run(group);
	OK(ferry_group_stats(group, stats));
	OK(ferry_window_bytes(RANKS, &most_bytes));
	HOLDS(stats->nodes == 1 && stats->culprit == -1 && stats->window_bytes <= most_bytes);
	OK(ferry_group_profile(group, profile));
	HOLDS(peer_rows[0] == 1 && peer_rows[1] == 1);
	masks_run(group, rank);
	OK(ferry_group_abort(group));
	HOLDS(ferry_group_error(group) < 0);
	ferry_group_destroy(group);
	return NULL;
}

int main(void)
{
	uint32_t ranks[RANKS] = {0, 1};
	pthread_t other;

	setenv("FERRY_DEBUG", "none", 1);
	pthread_barrier_init(&meeting, NULL, RANKS);
	HOLDS(!pthread_create(&other, NULL, rank_run, &ranks[1]));
	rank_run(&ranks[0]);
	pthread_join(other, NULL);
	printf("A program of release 0.1 runs on %s.\n", ferry_version());
	return EXIT_SUCCESS;
}
