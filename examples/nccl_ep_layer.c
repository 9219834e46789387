/* SPDX-License-Identifier: MIT */
/*
 * One layer through NCCL EP's interface, with high throughput and rows by expert. The experts
 * return their rows as they are, so each token comes back TOPK times as large.
 *
 *   mpicc nccl_ep_layer.c $(pkg-config --cflags --libs ferry-nccl-ep) -lnccl -lcudart
 *   mpirun -n 2 ./a.out
 */
#include <mpi.h>
#include <nccl_ep.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(call) ((call) ? fprintf(stderr, "%s failed\n", #call), exit(1) : (void)0)

enum {
	TOKENS = 64,
	HIDDEN = 512,
	TOPK = 2,
	LOCAL_EXPERTS = 4,
	BF16_ONE = 0x3f80,
	BF16_DOUBLING = 0x80, /* adds 1 to the exponent */
};

/*
 * A tensor of [rows, columns], or of [rows] if that is 0, with the host's values if there are any.
 */
static ncclEpTensor_t *tensor(ncclDataType_t type, size_t element_bytes, size_t rows,
			      size_t columns, const void *values)
{
	size_t sizes[] = {rows, columns}, bytes = rows * (columns ? columns : 1) * element_bytes;
	ncclEpTensor_t *t;

	MUST(ncclEpTensorAlloc(&t, columns ? 2 : 1, type, sizes, NULL));
	MUST(cudaMalloc(&t->data, bytes));
	if (values)
		MUST(cudaMemcpy(t->data, values, bytes, cudaMemcpyHostToDevice));
	return t;
}

static void layer_run(ncclEpGroup_t group, int rank, int experts)
{
	static uint16_t x[TOKENS][HIDDEN], y[TOKENS][HIDDEN];
	static int64_t ids[TOKENS][TOPK];
	static float weights[TOKENS][TOPK];
	ncclEpLayoutInfo_t info = NCCL_EP_LAYOUT_INFO_INIT;
	ncclEpDispatchInputs_t sent = NCCL_EP_DISPATCH_INPUTS_INIT;
	ncclEpDispatchOutputs_t received = NCCL_EP_DISPATCH_OUTPUTS_INIT;
	ncclEpCombineInputs_t answers = NCCL_EP_COMBINE_INPUTS_INIT;
	ncclEpCombineOutputs_t sums = NCCL_EP_COMBINE_OUTPUTS_INIT;
	ncclEpHandle_t handle;
	int32_t rows;

	for (int t = 0; t < TOKENS; t++) {
		for (int i = 0; i < HIDDEN; i++)
			x[t][i] = (uint16_t)(BF16_ONE + (rank + t + i) % 100);
		for (int k = 0; k < TOPK; k++) {
			ids[t][k] = (rank + t + 3 * k) % experts;
			weights[t][k] = 1;
		}
	}

	/* The count comes before any token moves, so the outputs can be made to fit. */
	info.recv_total_counter = tensor(ncclInt32, 4, 1, 0, NULL);
	MUST(ncclEpCreateHandle(&handle, group, NCCL_EP_LAYOUT_EXPERT_MAJOR,
				tensor(ncclInt64, 8, TOKENS, TOPK, ids), &info, NULL, 0));
	MUST(cudaMemcpy(&rows, info.recv_total_counter->data, 4, cudaMemcpyDeviceToHost));

	sent.tokens = tensor(ncclBfloat16, 2, TOKENS, HIDDEN, x);
	sent.topk_weights = tensor(ncclFloat32, 4, TOKENS, TOPK, weights);
	received.tokens = tensor(ncclBfloat16, 2, rows, HIDDEN, NULL);
	received.topk_weights = tensor(ncclFloat32, 4, rows, 0, NULL);
	MUST(ncclEpDispatch(handle, &sent, &received, NULL, NULL, 0));

	answers.tokens = received.tokens;
	sums.tokens = tensor(ncclBfloat16, 2, TOKENS, HIDDEN, NULL);
	MUST(ncclEpCombine(handle, &answers, &sums, NULL, 0));
	MUST(cudaMemcpy(y, sums.tokens->data, sizeof(y), cudaMemcpyDeviceToHost));
	for (int t = 0; t < TOKENS; t++)
		for (int i = 0; i < HIDDEN; i++)
			MUST(y[t][i] != x[t][i] + BF16_DOUBLING);
	printf("rank %d: its experts took %d rows, and its tokens came back right\n", rank, rows);
	MUST(ncclEpHandleDestroy(handle));
}

int main(int argc, char **argv)
{
	ncclEpGroupConfig_t config = NCCL_EP_GROUP_CONFIG_INIT;
	ncclUniqueId id = {{0}};
	ncclEpGroup_t group;
	ncclComm_t comm;
	int rank, ranks, gpus;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MUST(cudaGetDeviceCount(&gpus));
	MUST(cudaSetDevice(rank % gpus));
	if (!rank)
		MUST(ncclGetUniqueId(&id));
	MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
	MUST(ncclCommInitRank(&comm, ranks, id, rank));

	config.algorithm = NCCL_EP_ALGO_HIGH_THROUGHPUT;
	config.num_experts = LOCAL_EXPERTS * ranks;
	config.max_dispatch_tokens_per_rank = TOKENS;
	config.max_token_bytes = 2 * HIDDEN;
	config.num_topk = TOPK;
	MUST(ncclEpCreateGroup(&group, comm, &config));
	layer_run(group, rank, (int)config.num_experts);
	MUST(ncclEpGroupDestroy(group));
	MUST(ncclCommDestroy(comm));
	return MPI_Finalize();
}
