/* SPDX-License-Identifier: MIT */
/*
 * ferry_put_perf: a kernel's puts between two ranks. It prints a line of JSON for each size: half
 * of a round trip, and the rate from one warp. Each put has its own bytes, and all are checked.
 */
#include "perf/graphed.cuh"
#include <ferry_device.cuh>

enum {
	PUTS = 2048, /* of a launch */
	MOST_BYTES = 64 << 10,
	ARRAY_BYTES = PUTS * MOST_BYTES,
};

struct puts {
	struct ferry_device dev;
	char *in, *out;
	uint64_t bytes;
};

static __device__ void put_nth(const struct puts &p, uint64_t i)
{
	ferry_dev_put(FERRY_THREAD, &p.dev, !p.dev.rank, p.in, i * p.bytes, p.out, i * p.bytes,
		      p.bytes, 0);
}

static __global__ void ping_pong(const __grid_constant__ struct puts p)
{
	for (uint32_t i = 0; i < PUTS; i++) {
		if (p.dev.rank == 0)
			put_nth(p, i);
		if (!ferry_dev_wait_next(FERRY_THREAD, &p.dev, !p.dev.rank, 0, 1))
			return;
		if (p.dev.rank == 1)
			put_nth(p, i);
	}
}

/* Both ways at once. It ends when the other rank has all. */
static __global__ void stream_all(const __grid_constant__ struct puts p)
{
	for (uint32_t i = threadIdx.x; i < PUTS; i += blockDim.x)
		put_nth(p, i);
	if (ferry_dev_wait_next(FERRY_WARP, &p.dev, !p.dev.rank, 0, PUTS))
		(void)!ferry_dev_barrier(FERRY_WARP, &p.dev, 1);
}

static __device__ char byte_of(uint32_t rank, uint64_t at)
{
	return (char)(1 + (at + at / 4093 + 100 * rank) % 251);
}

static __global__ void out_fill(const __grid_constant__ struct puts p)
{
	for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < ARRAY_BYTES;
	     i += gridDim.x * blockDim.x) {
		p.out[i] = byte_of(p.dev.rank, i);
		p.in[i] = 0;
	}
}

static __device__ unsigned wrong;

static __global__ void in_check(const __grid_constant__ struct puts p)
{
	for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < ARRAY_BYTES;
	     i += gridDim.x * blockDim.x)
		if (p.in[i] != (i < PUTS * p.bytes ? byte_of(!p.dev.rank, i) : 0))
			wrong = 1;
}

static double checked_us(struct ferry_group *group, const struct puts &p,
			 void (*kernel)(struct puts), uint32_t threads, cudaStream_t stream)
{
	unsigned is_wrong;
	double us;

	out_fill<<<64, 512, 0, stream>>>(p);
	CUDA(cudaStreamSynchronize(stream));
	us = graphed_us(group, stream, [&] { kernel<<<1, threads, 0, stream>>>(p); });
	must(ferry_group_error(group), NULL);
	in_check<<<64, 512, 0, stream>>>(p);
	CUDA(cudaStreamSynchronize(stream));
	CUDA(cudaMemcpyFromSymbol(&is_wrong, wrong, sizeof(is_wrong)));
	must(is_wrong, "a byte is wrong");
	return us / PUTS;
}

int main(int argc, char **argv)
{
	const uint64_t sizes[] = {0, 8, 256, 4096, MOST_BYTES};
	struct ferry_opts opts = {};
	struct ferry_group *group;
	cudaStream_t stream;
	struct puts p;

	MPI_Init(&argc, &argv);
	opts.device = FERRY_DEVICE_GPU(0);
	opts.signals = 2;
	must(ferry_group_create_mpi(MPI_COMM_WORLD, &opts, &group), NULL);
	must(ferry_device_get(group, &p.dev), NULL);
	must(p.dev.ranks != 2 || argc > 1, "ferry_put_perf takes two ranks, and no arguments");
	must(ferry_array_alloc(group, ARRAY_BYTES, (void **)&p.in), NULL);
	must(ferry_array_alloc(group, ARRAY_BYTES, (void **)&p.out), NULL);
	CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
	for (uint64_t bytes : sizes) {
		p.bytes = bytes;
		const double round_trip_us = checked_us(group, p, ping_pong, 1, stream);
		const double each_us = checked_us(group, p, stream_all, 32, stream);

		if (p.dev.rank)
			continue;
		case_begin(group, "put");
		print_number("bytes", (double)bytes);
		print_number("one_way_us", round_trip_us / 2);
		print_number("gb_per_s", (double)bytes / each_us / 1e3);
		print_end();
	}
	ferry_group_destroy(group);
	return MPI_Finalize();
}
