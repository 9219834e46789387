/* SPDX-License-Identifier: MIT */
/* Ends an MPI job whose call has failed. Without a reason, it gives ferry's. */
#ifndef MUST_CUH
#define MUST_CUH

#include <ferry_mpi.h>
#include <stdio.h>
#include <stdlib.h>

static inline void must(int failed, const char *why)
{
	if (failed) {
		fprintf(stderr, "%s\n", why ? why : ferry_last_error());
		MPI_Abort(MPI_COMM_WORLD, 1);
		exit(1);
	}
}

static inline void cuda_must(cudaError_t err, const char *call)
{
	if (err)
		fprintf(stderr, "%s: ", call);
	must(err, cudaGetErrorString(err));
}

#define CUDA(call) cuda_must(call, #call)

static inline struct ferry_stats stats_of(struct ferry_group *group)
{
	struct ferry_stats stats = {sizeof(stats)};

	must(ferry_group_stats(group, &stats), NULL);
	return stats;
}

#endif
