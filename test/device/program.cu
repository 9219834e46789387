/* SPDX-License-Identifier: MIT */
#include "test/device/program.h"

enum {
	THREADS = 256
};

static __host__ __device__ uint32_t coop_threads(enum ferry_coop coop)
{
	return coop == FERRY_THREAD ? 1 : coop == FERRY_WARP ? 32 : THREADS;
}

static __global__ void program_kernel(const __grid_constant__ struct program p)
{
	const uint32_t thread = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;

	if (thread / coop_threads(p.coop) < p.coops)
		coop_run(&p, thread / coop_threads(p.coop));
}

int program_kernel_load(void)
{
	cudaFuncAttributes attributes;

	return cudaFuncGetAttributes(&attributes, program_kernel);
}

/* Its blocks have two dimensions, as a caller's may. */
int program_kernel_launch(const struct program *p, void *stream)
{
	const uint32_t blocks = (p->coops * coop_threads(p->coop) + THREADS - 1) / THREADS;

	program_kernel<<<blocks, dim3(16, THREADS / 16), 0, (cudaStream_t)stream>>>(*p);
	return cudaGetLastError();
}
