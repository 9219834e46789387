/* SPDX-License-Identifier: MIT */
/*
 * One mixture-of-experts layer on CPU ranks. On a GPU the calls are the same, with arrays from
 * cudaMalloc() and a stream in place of NULL.
 *
 *   cc moe_layer.c $(pkg-config --cflags --libs ferry ompi-c) -o moe_layer
 *   FERRY_RANKS_PER_NODE=2 mpirun -n 4 ./moe_layer
 */
#include <ferry_mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	TOKENS = 64,
	HIDDEN = 256,
	TOPK = 2,
	LOCAL_EXPERTS = 2
};

static void must(int failed, const char *why)
{
	if (failed) {
		fprintf(stderr, "moe_layer: %s\n", why ? why : ferry_last_error());
		MPI_Abort(MPI_COMM_WORLD, 1);
		exit(1);
	}
}

int main(int argc, char **argv)
{
	static uint16_t x[TOKENS][HIDDEN], y[TOKENS][HIDDEN]; /* BF16 */
	static int64_t ids[TOKENS][TOPK];
	static float weights[TOKENS][TOPK];
	int32_t expert_rows[LOCAL_EXPERTS];
	struct ferry_opts opts = {.device = FERRY_DEVICE_CPU};
	struct ferry_route route = {sizeof(route), .tokens = TOKENS, .topk = TOPK};
	struct ferry_counts counts = {sizeof(counts), .expert_rows = expert_rows};
	struct ferry_dispatch dispatch = {sizeof(dispatch), .hidden = HIDDEN, .x = x};
	struct ferry_combine combine = {sizeof(combine), FERRY_WEIGHTED, HIDDEN, .out = y};
	struct ferry_group *group;
	size_t bytes;
	uint16_t *rows;
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	must(ferry_group_create_mpi(MPI_COMM_WORLD, &opts, &group), NULL);

	/* The gate: an even expert with weight 1/2, and an odd one with weight 1/4. */
	for (int t = 0; t < TOKENS; t++) {
		for (int k = 0; k < TOPK; k++) {
			ids[t][k] = (t + k * rank) % ranks * LOCAL_EXPERTS + k;
			weights[t][k] = k ? 0.25F : 0.5F;
		}
		for (int h = 0; h < HIDDEN; h++)
			x[t][h] = (uint16_t)(0x3f80 + (rank + t + h) % 128);
	}

	/* Learn how many rows are coming, and make room for them. */
	route.experts = (uint32_t)ranks * LOCAL_EXPERTS;
	route.layout = FERRY_PER_EXPERT;
	must(ferry_route_bytes(group, &route, &bytes, NULL), NULL);
	must(!(route.send_part = malloc(bytes)), "out of memory");
	must(ferry_route(group, &route, ids, &counts, NULL), NULL);
	route.rows = counts.rows;
	must(ferry_route_bytes(group, &route, NULL, &bytes), NULL);
	must(!(route.recv_part = malloc(bytes + 1)), "out of memory");
	must(!(rows = calloc(counts.rows + 1, sizeof(*x))), "out of memory");

	dispatch.weights = *weights;
	dispatch.out = rows;
	must(ferry_dispatch(group, &route, &dispatch, NULL, NULL), NULL);

	/* The experts: the first keeps its rows, and the second doubles them. */
	for (size_t i = (size_t)expert_rows[0] * HIDDEN; i < (size_t)counts.rows * HIDDEN; i++)
		rows[i] += 1 << 7;

	combine.x = rows;
	must(ferry_combine(group, &route, &combine, NULL, NULL), NULL);
	must(memcmp(x, y, sizeof(x)), "x / 2 + 2 x / 4 did not come back as x");
	printf("rank %d: its experts served %u rows, and its tokens came back\n", rank,
	       counts.rows);

	ferry_group_destroy(group);
	free(rows);
	free(route.recv_part);
	free(route.send_part);
	return MPI_Finalize();
}
