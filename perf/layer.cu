/* SPDX-License-Identifier: MIT */
/*
 * ferry_layer_perf: how much of a layer's transfers its GEMM hides, within one batch and between
 * two. It prints a line of JSON for each way of sharing a rank's SMs, and checks every run's bits.
 */
#include "examples/overlapped_layer.cuh"
#include "perf/graphed.cuh"

enum {
	LAYERS = 32, /* of a graph */
	TRIAL_DEPTH = 256,
};

struct bench {
	struct layer *batches[2];
	uint64_t hashes[2];
	struct lanes on;
	cudaEvent_t answered[2];
};

template <typename Work> static double layer_us(const struct bench &b, Work work)
{
	const auto all = [&] {
		for (uint32_t i = 0; i < LAYERS; i++)
			work(i);
	};

	return graphed_us(b.on.transfers, all) / LAYERS;
}

static double transfers_us(const struct bench &b, uint32_t sms)
{
	return layer_us(b, [&](uint32_t) {
		layer_dispatch(b.batches[0], sms, false, b.on.transfers);
		layer_combine(b.batches[0], sms, false, b.on.transfers);
	});
}

static double experts_us(const struct bench &b, uint32_t sms)
{
	return layer_us(b,
			[&](uint32_t) { layer_experts(b.batches[0], sms, false, b.on.transfers); });
}

/* Step i's GEMM runs beside the other batch's combine, and its next dispatch. */
static void two_batches_step(const struct bench &b, uint32_t i)
{
	const struct lanes &on = b.on;

	layer_dispatch(b.batches[i % 2], on.transfer_sms, false, on.transfers);
	stream_follow(on.experts, on.transfers, on.event);
	layer_experts(b.batches[i % 2], on.expert_sms, false, on.experts);
	CUDA(cudaEventRecord(b.answered[i % 2], on.experts));
	for (uint32_t due = i ? i - 1 : 0; due < (i + 1 < LAYERS ? i : LAYERS); due++) {
		CUDA(cudaStreamWaitEvent(on.transfers, b.answered[due % 2]));
		layer_combine(b.batches[due % 2], on.transfer_sms, false, on.transfers);
	}
}

static void experts_half(const struct layer *l, uint32_t half, uint32_t sms, cudaStream_t s)
{
	struct gemm g = l->gemm;
	const size_t first = half * (g.experts /= 2);

	g.rows += first * g.stride * HIDDEN;
	g.answers += first * g.stride * HIDDEN;
	g.weights += first * g.depth * HIDDEN;
	g.counts += first;
	g.arrived = g.answered = NULL;
	expert_gemm<<<sms, 32 * GEMM_WARPS, 0, s>>>(l->dev, g);
}

/* The same on one stream: half of the GEMM lies between the halves of each of those calls. */
static void two_batches_by_halves(const struct bench &b, uint32_t i)
{
	const struct layer *own = b.batches[i % 2], *other = b.batches[!(i % 2)];
	const uint32_t sms = b.on.transfer_sms + b.on.expert_sms;
	const cudaStream_t s = b.on.transfers;
	const bool is_last = i + 1 == LAYERS;
	uint32_t call;

	if (!i)
		layer_dispatch(own, sms, false, s);
	else
		layer_combine(other, sms, false, s, &call);
	experts_half(own, 0, sms, s);
	if (i)
		must(ferry_complete(own->group, call, s), NULL);
	if (!is_last)
		layer_dispatch(other, sms, false, s, &call);
	experts_half(own, 1, sms, s);
	if (is_last)
		layer_combine(own, sms, false, s);
	else
		must(ferry_complete(own->group, call, s), NULL);
}

static void bits_check(const struct bench &b, uint32_t batches)
{
	for (uint32_t i = 0; i < batches; i++)
		must(layer_check(b.batches[i], b.on) != b.hashes[i], "the bits have changed");
}

/* Makes the GEMM take about as long as the transfers. */
static void depth_choose(struct bench &b, double wanted_us)
{
	const uint32_t sms = b.on.transfer_sms + b.on.expert_sms;
	uint32_t depth = TRIAL_DEPTH;

	for (int tries = 0; tries < 3; tries++) {
		layer_deepen(b.batches[0], depth);
		depth = (uint32_t)(depth * wanted_us / experts_us(b, sms) / SIDE + 0.5);
		depth = min(max(depth, 1U) * SIDE, (uint32_t)MOST_DEPTH);
	}
	for (uint32_t i = 0; i < 2; i++) {
		layer_deepen(b.batches[i], depth);
		layer_in_turn(b.batches[i], b.on);
		b.hashes[i] = layer_check(b.batches[i], b.on);
	}
}

static void measure(struct bench &b)
{
	const struct layer *first = b.batches[0];
	const uint32_t sms = b.on.transfer_sms + b.on.expert_sms;
	const double transfers = transfers_us(b, sms), narrow = transfers_us(b, b.on.transfer_sms);

	depth_choose(b, transfers);
	const double in_turn = layer_us(b, [&](uint32_t) { layer_in_turn(first, b.on); });
	const double experts = experts_us(b, b.on.expert_sms), wide = experts_us(b, sms);
	bits_check(b, 1);
	const double one = layer_us(b, [&](uint32_t) { layer_overlapped(first, b.on); });
	bits_check(b, 1);
	const double two = layer_us(b, [&](uint32_t i) { two_batches_step(b, i); });
	bits_check(b, 2);
	const double halves = layer_us(b, [&](uint32_t i) { two_batches_by_halves(b, i); });
	bits_check(b, 2);

	if (first->dev.rank)
		return;
	case_begin(first->group, "layer");
	print_number("ranks", first->dev.ranks);
	print_number("transfer_sms", b.on.transfer_sms);
	print_number("expert_sms", b.on.expert_sms);
	print_number("depth", first->gemm.depth);
	print_number("transfers_us", transfers);
	print_number("transfers_on_their_sms_us", narrow);
	print_number("experts_us", wide);
	print_number("experts_on_their_sms_us", experts);
	print_number("in_turn_us", in_turn);
	print_number("one_batch_us", one);
	print_number("two_batches_us", two);
	print_number("by_halves_us", halves);
	/* Each part alone has all of the rank's SMs. */
	print_number("one_batch_hidden", (transfers + wide - one) / transfers);
	print_number("two_batches_hidden", (transfers + wide - two) / transfers);
	print_number("by_halves_hidden", (transfers + wide - halves) / transfers);
	print_end();
}

int main(int argc, char **argv)
{
	struct ferry_opts opts = {};
	struct ferry_group *group;
	struct bench b;

	MPI_Init(&argc, &argv);
	must(argc < 2, "Usage: ferry_layer_perf SMS_OF_THE_TRANSFERS...");
	opts.device = FERRY_DEVICE_GPU(0);
	must(ferry_group_create_mpi(MPI_COMM_WORLD, &opts, &group), NULL);
	for (uint32_t i = 0; i < 2; i++) {
		b.batches[i] = layer_open(group, i, TRIAL_DEPTH);
		CUDA(cudaEventCreateWithFlags(&b.answered[i], cudaEventDisableTiming));
	}
	b.on = lanes_open(group, 1);
	for (int i = 1, sms = (int)b.on.expert_sms + 1; i < argc; i++) {
		const int taken = atoi(argv[i]);

		must(taken < 1 || taken >= sms, "each argument must be some of a rank's SMs");
		b.on.transfer_sms = (uint32_t)taken;
		b.on.expert_sms = (uint32_t)(sms - taken);
		layer_in_turn(b.batches[0], b.on);
		measure(b);
	}
	ferry_group_destroy(group);
	return MPI_Finalize();
}
