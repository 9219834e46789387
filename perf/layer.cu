/* SPDX-License-Identifier: MIT */
/*
 * ferry_layer_perf: how much of a layer's transfers its experts hide, within one batch and between
 * two. It prints a line of JSON for each way, and checks that way's bits.
 */
#include "examples/called_layer.cuh"
#include "examples/fused_layer.cuh"
#include "perf/graphed.cuh"

enum {
	LAYERS = 116 /* of a graph: the 58 of DeepSeek-V3, for each of two batches in turn */
};

struct bench {
	struct called called[2];
	struct fused fused[2];
	uint64_t hashes[2];
	struct lane whole;
	cudaEvent_t answered[2];
	double transfers_us, experts_us; /* each alone, on all of the rank's SMs */
};

template <typename Work> static double layer_us(const struct bench &b, Work work)
{
	const auto all = [&] {
		for (uint32_t i = 0; i < LAYERS; i++)
			work(i);
	};

	return graphed_us(b.called->l.group, b.whole.stream, all) / LAYERS;
}

static double transfers_us(const struct bench &b, uint32_t sms)
{
	return layer_us(b, [&](uint32_t) {
		step_dispatch(b.called[0], {b.whole.stream, sms});
		step_combine(b.called[0], {b.whole.stream, sms});
	});
}

static double experts_us(const struct bench &b, uint32_t sms)
{
	return layer_us(b, [&](uint32_t) {
		step_up(b.called[0], {b.whole.stream, sms});
		step_down(b.called[0], {b.whole.stream, sms});
	});
}

/* ---- Two batches ---- */

/* Layer i's experts run beside the other batch's combine, and its next dispatch. */
static void two_streams_step(const struct bench &b, const struct lanes &on, uint32_t i)
{
	step_dispatch(b.called[i % 2], on.transfers);
	lane_follow(on.experts, on.transfers, on.event);
	step_up(b.called[i % 2], on.experts);
	step_down(b.called[i % 2], on.experts);
	CUDA(cudaEventRecord(b.answered[i % 2], on.experts.stream));
	for (uint32_t due = i ? i - 1 : 0; due < (i + 1 < LAYERS ? i : LAYERS); due++) {
		CUDA(cudaStreamWaitEvent(on.transfers.stream, b.answered[due % 2]));
		step_combine(b.called[due % 2], on.transfers);
	}
}

/* The same on one stream: a GEMM lies between the halves of each of those calls. */
static void halves_step(const struct bench &b, uint32_t i)
{
	const struct called &own = b.called[i % 2], &other = b.called[!(i % 2)];
	const bool is_last = i + 1 == LAYERS;
	uint32_t call;

	if (!i)
		step_dispatch(own, b.whole);
	else
		step_combine(other, b.whole, NULL, &call);
	step_up(own, b.whole);
	if (i)
		must(ferry_complete(own.l.group, call, b.whole.stream), NULL);
	if (!is_last)
		step_dispatch(other, b.whole, NULL, &call);
	step_down(own, b.whole);
	if (is_last)
		step_combine(own, b.whole);
	else
		must(ferry_complete(own.l.group, call, b.whole.stream), NULL);
}

/* The other batch ends, and begins again, between this one's GEMMs. */
static void fused_step(const struct bench &b, uint32_t i)
{
	const struct fused &own = b.fused[i % 2], &other = b.fused[!(i % 2)];
	const bool is_last = i + 1 == LAYERS;

	if (!i)
		fused_send(own);
	fused_receive(own);
	if (i)
		fused_finish(other);
	if (!is_last)
		fused_send(other);
	fused_answer(own);
	if (is_last)
		fused_finish(own);
}

/* ---- Measuring ---- */

struct way {
	const char *name;
	uint32_t batches;
	bool is_fused;
	uint32_t transfer_sms; /* if they have their own, and what each part alone takes then */
	double transfers_us, experts_us;
};

template <typename Work> static void measure(const struct bench &b, struct way way, Work work)
{
	const double us = layer_us(b, work);

	for (uint32_t i = 0; i < way.batches; i++) {
		const uint64_t hash = way.is_fused ? fused_hash(b.fused[i])
						   : called_hash(b.called[i], b.whole.stream);

		must(hash != b.hashes[i], "the bits have changed");
	}
	if (b.called->l.dev.rank)
		return;
	case_begin(b.called->l.group, "layer");
	print_text("way", "%s", way.name);
	print_number("batches", way.batches);
	print_number("sms", b.whole.sms);
	print_number("transfers_us", b.transfers_us);
	print_number("experts_us", b.experts_us);
	if (way.transfer_sms) {
		print_number("transfer_sms", way.transfer_sms);
		print_number("transfers_on_their_sms_us", way.transfers_us);
		print_number("experts_on_their_sms_us", way.experts_us);
	}
	print_number("together_us", us);
	print_number("hidden", (b.transfers_us + b.experts_us - us) / b.transfers_us);
	print_end();
}

static void lanes_measure(const struct bench &b, struct lanes on, int sms)
{
	must(sms < 1 || sms >= (int)b.whole.sms, "each argument must be some of a rank's SMs");
	on.transfers.sms = (uint32_t)sms;
	on.experts.sms = b.whole.sms - on.transfers.sms;
	struct way way = {"ready words", 1, false, on.transfers.sms};

	way.transfers_us = transfers_us(b, on.transfers.sms);
	way.experts_us = experts_us(b, on.experts.sms);
	measure(b, way, [&](uint32_t) { called_overlapped(b.called[0], on); });
	way.name = "two streams";
	way.batches = 2;
	measure(b, way, [&](uint32_t i) { two_streams_step(b, on, i); });
}

int main(int argc, char **argv)
{
	struct ferry_opts opts = {};
	struct ferry_group *group;
	struct bench b;

	MPI_Init(&argc, &argv);
	opts.device = FERRY_DEVICE_GPU(0);
	opts.signals = 2 * FUSED_SIGNALS;
	must(ferry_group_create_mpi(MPI_COMM_WORLD, &opts, &group), NULL);
	const struct lanes on = lanes_open(group, 1);

	b.whole = {on.transfers.stream, stats_of(group).sms};
	for (uint32_t i = 0; i < 2; i++) {
		b.called[i] = called_open(layer_open(group, i));
		b.fused[i] = fused_open(b.called[i].l, b.whole, i);
		CUDA(cudaEventCreateWithFlags(&b.answered[i], cudaEventDisableTiming));
		called_in_turn(b.called[i], b.whole);
		layer_check(b.called[i].l, b.whole.stream);
		b.hashes[i] = called_hash(b.called[i], b.whole.stream);
	}
	b.transfers_us = transfers_us(b, b.whole.sms);
	b.experts_us = experts_us(b, b.whole.sms);

	measure(b, {"in turn", 1}, [&](uint32_t) { called_in_turn(b.called[0], b.whole); });
	measure(b, {"halves", 2}, [&](uint32_t i) { halves_step(b, i); });
	measure(b, {"fused", 1, true}, [&](uint32_t) { fused_run(b.fused[0]); });
	measure(b, {"fused", 2, true}, [&](uint32_t i) { fused_step(b, i); });
	for (int i = 1; i < argc; i++)
		lanes_measure(b, on, atoi(argv[i]));
	ferry_group_destroy(group);
	return MPI_Finalize();
}
