/* SPDX-License-Identifier: MIT */
/*
 * An all-to-all in one kernel, with a block for each rank. docs/device.md shows how to build it.
 * Each rank takes the first GPU that it sees.
 */
#include "must.cuh"
#include <ferry_device.cuh>

enum {
	NUMBERS = 4096, /* from each rank to each */
	TURNS = 10,
};

enum signal {
	ARRIVED,
	READ,
	SIGNALS,
};

static __device__ int number(int turn, int from, int to, int i)
{
	return ((turn * 31 + from) * 31 + to) * NUMBERS + i;
}

static __device__ unsigned wrong;

static __global__ void all_to_all(const __grid_constant__ struct ferry_device dev, int *out,
				  int *in, int turn)
{
	const uint64_t bytes = NUMBERS * sizeof(int);
	const int peer = blockIdx.x;

	/* The peer has read the last turn's, so both its place and the source here are free. */
	if (!ferry_dev_wait(FERRY_BLOCK, &dev, peer, READ, turn))
		return;
	for (int i = threadIdx.x; i < NUMBERS; i += blockDim.x)
		out[peer * NUMBERS + i] = number(turn, dev.rank, peer, i);
	ferry_dev_put(FERRY_BLOCK, &dev, peer, in, dev.rank * bytes, out, peer * bytes, bytes,
		      ARRIVED);

	if (!ferry_dev_wait(FERRY_BLOCK, &dev, peer, ARRIVED, turn + 1))
		return;
	for (int i = threadIdx.x; i < NUMBERS; i += blockDim.x)
		if (in[peer * NUMBERS + i] != number(turn, peer, dev.rank, i))
			atomicAdd(&wrong, 1);
	ferry_dev_signal(FERRY_BLOCK, &dev, peer, READ);
}

int main(int argc, char **argv)
{
	struct ferry_opts opts = {};
	struct ferry_group *group;
	struct ferry_device dev;
	void *out, *in;
	unsigned errors;

	MPI_Init(&argc, &argv);
	opts.device = FERRY_DEVICE_GPU(0);
	opts.signals = SIGNALS;
	must(ferry_group_create_mpi(MPI_COMM_WORLD, &opts, &group), NULL);
	must(ferry_device_get(group, &dev), NULL);
	must(ferry_array_alloc(group, dev.ranks * sizeof(int[NUMBERS]), &out), NULL);
	must(ferry_array_alloc(group, dev.ranks * sizeof(int[NUMBERS]), &in), NULL);

	for (int turn = 0; turn < TURNS; turn++)
		all_to_all<<<dev.ranks, 256>>>(dev, (int *)out, (int *)in, turn);
	CUDA(cudaMemcpyFromSymbol(&errors, wrong, sizeof(errors)));
	must(ferry_group_error(group), NULL);
	must(errors, "a number is wrong");
	printf("rank %u: all numbers from %u ranks are right\n", dev.rank, dev.ranks);

	/* A free waits for all ranks' puts, the last signals among them. */
	must(ferry_array_free(group, in), NULL);
	ferry_group_destroy(group);
	return MPI_Finalize();
}
