/* SPDX-License-Identifier: MIT */
/*
 * Runs a layer with its steps in turn, then overlapped in two ways, and compares the bits.
 * docs/device.md shows how to build it. Each rank takes the first GPU that it sees.
 */
#include "called_layer.cuh"
#include "fused_layer.cuh"

enum {
	TRANSFER_SMS = 6
};

int main(int argc, char **argv)
{
	struct ferry_opts opts = {};
	struct ferry_group *group;

	MPI_Init(&argc, &argv);
	opts.device = FERRY_DEVICE_GPU(0);
	opts.signals = FUSED_SIGNALS;
	must(ferry_group_create_mpi(MPI_COMM_WORLD, &opts, &group), NULL);
	const struct layer layer = layer_open(group, 0);
	const struct called called = called_open(layer);
	const struct lanes apart = lanes_open(group, TRANSFER_SMS);
	const struct lane whole = {apart.transfers.stream, stats_of(group).sms};
	const struct fused fused = fused_open(layer, whole, 0);

	called_in_turn(called, whole);
	layer_check(layer, whole.stream);
	const uint64_t in_turn = called_hash(called, whole.stream);

	called_overlapped(called, apart);
	must(called_hash(called, whole.stream) != in_turn, "ready words have changed the bits");
	for (int runs = 0; runs < 2; runs++) {
		fused_run(fused);
		must(fused_hash(fused) != in_turn, "fusing has changed the bits");
	}
	printf("rank %u: the overlapped layers have the same bits\n", layer.dev.rank);

	ferry_group_destroy(group);
	return MPI_Finalize();
}
