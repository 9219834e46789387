/* SPDX-License-Identifier: MIT */
/* Makes a group from an NCCL communicator. Inline, so that libferry itself needs no NCCL. */
#ifndef FERRY_NCCL_H
#define FERRY_NCCL_H

#include <ferry.h>
#include <nccl.h>
#include <string.h>

struct ferry_nccl_context {
	ncclComm_t comm;
	int rank, ranks, device;
};

/* Returns NCCL's error, or minus CUDA's. */
static inline int ferry_nccl_gather_on(const struct ferry_nccl_context *c, const void *mine,
				       void *all, size_t bytes, char *room, cudaStream_t stream)
{
	char *own = room + (size_t)c->rank * bytes;
	cudaError_t err = cudaMemcpyAsync(own, mine, bytes, cudaMemcpyHostToDevice, stream);
	ncclResult_t result;

	if (err)
		return -(int)err;
	result = ncclAllGather(own, room, bytes, ncclUint8, c->comm, stream);
	while (result == ncclInProgress)
		if (ncclCommGetAsyncError(c->comm, &result))
			return ncclInternalError;
	if (result)
		return (int)result;
	err = cudaMemcpyAsync(all, room, (size_t)c->ranks * bytes, cudaMemcpyDeviceToHost, stream);
	return -(int)(err ? err : cudaStreamSynchronize(stream));
}

static inline int ferry_nccl_allgather(const void *mine, void *all, size_t bytes, void *context)
{
	const struct ferry_nccl_context *c = (const struct ferry_nccl_context *)context;
	cudaStream_t stream = NULL;
	void *room = NULL;
	int callers = c->device, err = -(int)cudaGetDevice(&callers);

	if (!err)
		err = -(int)cudaSetDevice(c->device);
	if (!err)
		err = -(int)cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
	if (!err)
		err = -(int)cudaMalloc(&room, (size_t)c->ranks * bytes);
	if (!err)
		err = ferry_nccl_gather_on(c, mine, all, bytes, (char *)room, stream);
	cudaFree(room);
	if (stream)
		cudaStreamDestroy(stream);
	cudaSetDevice(callers);
	return err;
}

/*
 * ferry_group_create() with the rank, size, GPU and all-gather of `comm`, which is not used
 * afterwards. `opts` may be NULL.
 */
static inline int ferry_group_create_nccl(ncclComm_t comm, const struct ferry_opts *opts,
					  struct ferry_group **group)
{
	struct ferry_nccl_context c = {comm, 0, 0, 0};
	struct ferry_opts filled;

	memset(&filled, 0, sizeof(filled));
	if (opts)
		filled = *opts;
	/* A bad communicator leaves no ranks, which create refuses. */
	if (ncclCommUserRank(comm, &c.rank) || ncclCommCuDevice(comm, &c.device) ||
	    ncclCommCount(comm, &c.ranks))
		c.ranks = 0;
	filled.size = sizeof(filled);
	filled.rank = (uint32_t)c.rank;
	filled.ranks = (uint32_t)c.ranks;
	filled.device = FERRY_DEVICE_GPU(c.device);
	filled.allgather = ferry_nccl_allgather;
	filled.context = &c;
	return ferry_group_create(&filled, group);
}

#endif
