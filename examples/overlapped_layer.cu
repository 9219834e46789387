/* SPDX-License-Identifier: MIT */
/*
 * Runs a layer with its steps in turn and then overlapped, and compares the bits. docs/device.md
 * shows how to build it. Each rank takes the first GPU that it sees.
 */
#include "overlapped_layer.cuh"

enum {
	DEPTH = 256,
	TRANSFER_SMS = 8,
};

int main(int argc, char **argv)
{
	struct ferry_opts opts = {};
	struct ferry_group *group;

	MPI_Init(&argc, &argv);
	opts.device = FERRY_DEVICE_GPU(0);
	must(ferry_group_create_mpi(MPI_COMM_WORLD, &opts, &group), NULL);
	struct layer *layer = layer_open(group, 0, DEPTH);
	const struct lanes on = lanes_open(group, TRANSFER_SMS);

	layer_in_turn(layer, on);
	const uint64_t in_turn = layer_check(layer, on);

	layer_overlapped(layer, on);
	must(layer_check(layer, on) != in_turn, "the overlap has changed the bits");
	printf("rank %u: the overlapped layer has the same bits\n", layer->dev.rank);

	ferry_group_destroy(group);
	return MPI_Finalize();
}
