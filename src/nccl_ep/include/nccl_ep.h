/* SPDX-License-Identifier: MIT */
/*
 * NCCL EP's interface, as ferry provides it. nccl_ep.md, in ferry's manual, has the tensors of each
 * layout. Start a struct from its _INIT macro. A tensor or a configuration that is absent is NULL.
 */
#ifndef FERRY_NCCL_EP_H
#define FERRY_NCCL_EP_H

#include "nccl_ep/ep_enums.h"
#include <cuda.h>
#include <nccl.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define NCCL_EP_MAJOR 0
#define NCCL_EP_MINOR 2
#define NCCL_EP_PATCH 0
#define NCCL_EP_VERSION_CODE (10000 * NCCL_EP_MAJOR + 100 * NCCL_EP_MINOR + NCCL_EP_PATCH)
#define NCCL_EP_API_VERSION 3
#define NCCL_EP_MAGIC 0xC00FFFEEU
#define NCCL_EP_TENSOR_MAGIC 0xCAFECAFEU

#ifndef ncclFloat4x2
#define ncclFloat4x2 ((ncclDataType_t)12) /* two 4-bit values in a byte */
#endif

#define FERRY_EP_INIT(type) ((type){.size = sizeof(type), .magic = NCCL_EP_MAGIC})
#define NCCL_EP_TENSOR_INIT_INLINE .size = sizeof(ncclEpTensor_t), .magic = NCCL_EP_TENSOR_MAGIC
#define NCCL_EP_TENSOR_INIT ((ncclEpTensor_t){NCCL_EP_TENSOR_INIT_INLINE})
#define NCCL_EP_GROUP_CONFIG_INIT                                                                  \
	((ncclEpGroupConfig_t){.size = sizeof(ncclEpGroupConfig_t),                                \
			       .magic = NCCL_EP_MAGIC,                                             \
			       .version = NCCL_EP_API_VERSION})
#define NCCL_EP_TENSOR_ALLOC_CONFIG_INIT FERRY_EP_INIT(ncclEpTensorAllocConfig_t)
#define NCCL_EP_LAYOUT_INFO_INIT FERRY_EP_INIT(ncclEpLayoutInfo_t)
#define NCCL_EP_HANDLE_CONFIG_INIT FERRY_EP_INIT(ncclEpHandleConfig_t)
#define NCCL_EP_HANDLE_STATE_INIT FERRY_EP_INIT(ncclEpHandleState_t)
#define NCCL_EP_DISPATCH_INPUTS_INIT FERRY_EP_INIT(ncclEpDispatchInputs_t)
#define NCCL_EP_DISPATCH_OUTPUTS_INIT FERRY_EP_INIT(ncclEpDispatchOutputs_t)
#define NCCL_EP_DISPATCH_CONFIG_INIT FERRY_EP_INIT(ncclEpDispatchConfig_t)
#define NCCL_EP_COMBINE_INPUTS_INIT FERRY_EP_INIT(ncclEpCombineInputs_t)
#define NCCL_EP_COMBINE_OUTPUTS_INIT FERRY_EP_INIT(ncclEpCombineOutputs_t)
#define NCCL_EP_COMBINE_CONFIG_INIT FERRY_EP_INIT(ncclEpCombineConfig_t)
#define NCCL_EP_COMPLETE_CONFIG_INIT FERRY_EP_INIT(ncclEpCompleteConfig_t)

typedef struct ncclEpGroup *ncclEpGroup_t;
typedef struct ncclEpHandle *ncclEpHandle_t;

/* Dense, and in GPU memory: at `data`, or else at an offset of an NCCL window. */
typedef struct ncclEpTensor {
	unsigned int size, magic, ndim;
	ncclDataType_t datatype;
	void *data;
	ncclWindow_t win_hdl;
	uint64_t win_offset;
	size_t *sizes;
} ncclEpTensor_t;

typedef struct {
	unsigned int size, magic;
} ncclEpTensorAllocConfig_t;

typedef cudaError_t (*ncclEpAllocFn_t)(void **at, size_t bytes, void *context);
typedef cudaError_t (*ncclEpFreeFn_t)(void *at, void *context);

/* For handles' memory. Give both functions or neither. */
typedef struct {
	ncclEpAllocFn_t alloc_fn;
	ncclEpFreeFn_t free_fn;
	void *context;
} ncclEpAllocConfig_t;

typedef struct {
	unsigned int size, magic, version;
	ncclEpAlgorithm_t algorithm;
	unsigned int num_experts, max_dispatch_tokens_per_rank;
	unsigned int
		max_recv_tokens_per_rank; /* high throughput; with 0, each call's outputs say */
	unsigned int max_token_bytes;
	unsigned long rdma_buffer_size; /* this and the next two are ignored */
	unsigned int num_qp_per_rank, num_channels;
	unsigned int max_num_sms;
	ncclEpAllocConfig_t alloc;
	unsigned int enable_mask;
	uint64_t timeout_ns;
	ncclEpZeroCopyMode_t zero_copy; /* see ncclEpFerryMemAlloc() */
	ncclEpOverflowPolicy_t overflow_policy;
	unsigned int num_topk; /* optional bound */
	unsigned char padding_v2[4];
	unsigned int dispatch_num_sms, combine_num_sms; /* max_num_sms by default */
} ncclEpGroupConfig_t;

typedef struct {
	unsigned int size, magic;
	ncclEpTensor_t *expert_counters, *src_rank_counters, *expert_offsets, *recv_total_counter;
	ncclEpExpertIdKind_t recv_topk_idx_kind;
	unsigned char padding_v2[4];
} ncclEpLayoutInfo_t;

typedef struct {
	unsigned int size, magic;
	size_t dispatch_output_per_expert_alignment;
} ncclEpHandleConfig_t;

/* The topk_idx of a handle's last update. */
typedef struct {
	unsigned int size, magic;
	int num_tokens, num_topk;
	ncclDataType_t topk_idx_datatype;
} ncclEpHandleState_t;

typedef struct {
	unsigned int size, magic;
	ncclEpTensor_t *tokens, *topk_weights, *scales;
} ncclEpDispatchInputs_t;

typedef struct {
	unsigned int size, magic;
	ncclEpTensor_t *tokens, *topk_weights, *scales, *topk_idx;
} ncclEpDispatchOutputs_t;

typedef struct {
	unsigned int size, magic, send_only, round_scales;
	ncclEpPassDir_t pass_direction;
	ncclEpDispQuant_t quant_recipe;
} ncclEpDispatchConfig_t;

typedef struct {
	unsigned int size, magic;
	ncclEpTensor_t *tokens, *topk_weights, *scales;
} ncclEpCombineInputs_t;

typedef struct {
	unsigned int size, magic;
	ncclEpTensor_t *tokens, *topk_weights;
} ncclEpCombineOutputs_t;

typedef struct {
	unsigned int size, magic, send_only;
	ncclEpPassDir_t pass_direction;
	ncclEpCombQuant_t quant_recipe;
} ncclEpCombineConfig_t;

typedef struct ncclEpCompleteConfig {
	unsigned int size, magic;
} ncclEpCompleteConfig_t;

ncclResult_t ncclEpGetVersion(int *version);

/* Only the descriptor and a copy of `sizes` are allocated. */
ncclResult_t ncclEpTensorAlloc(ncclEpTensor_t **tensor, unsigned int ndim, ncclDataType_t datatype,
			       const size_t *sizes, const ncclEpTensorAllocConfig_t *config);
ncclResult_t ncclEpTensorDestroy(ncclEpTensor_t *tensor);

/* Create is collective, and is the only call that uses the communicator. */
ncclResult_t ncclEpCreateGroup(ncclEpGroup_t *group, ncclComm_t comm,
			       const ncclEpGroupConfig_t *config);
ncclResult_t ncclEpGroupDestroy(ncclEpGroup_t group);

/* The route lies in `handle_mem`, which may be copied. Create is Init and then Update. */
ncclResult_t ncclEpHandleMemSize(ncclEpGroup_t group, ncclEpLayout_t layout,
				 const ncclEpHandleConfig_t *config, size_t *bytes, int num_topk);
ncclResult_t ncclEpInitHandle(ncclEpHandle_t *handle, ncclEpGroup_t group, ncclEpLayout_t layout,
			      const ncclEpHandleConfig_t *config, int num_topk,
			      const ncclEpTensor_t *handle_mem);
ncclResult_t ncclEpUpdateHandle(ncclEpHandle_t handle, const ncclEpTensor_t *topk_idx,
				const ncclEpLayoutInfo_t *layout_info, cudaStream_t stream);
ncclResult_t ncclEpCreateHandle(ncclEpHandle_t *handle, ncclEpGroup_t group, ncclEpLayout_t layout,
				const ncclEpTensor_t *topk_idx,
				const ncclEpLayoutInfo_t *layout_info,
				const ncclEpHandleConfig_t *config, cudaStream_t stream);
ncclResult_t ncclEpHandleDestroy(ncclEpHandle_t handle);

/* Local, for high throughput: a handle over memory that another has updated, or over a copy. */
ncclResult_t ncclEpImportHandle(ncclEpHandle_t *handle, ncclEpGroup_t group, ncclEpLayout_t layout,
				const ncclEpHandleConfig_t *config,
				const ncclEpHandleState_t *state, const ncclEpTensor_t *handle_mem);

ncclResult_t ncclEpDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t *inputs,
			    const ncclEpDispatchOutputs_t *outputs,
			    const ncclEpLayoutInfo_t *layout_info,
			    const ncclEpDispatchConfig_t *config, cudaStream_t stream);
ncclResult_t ncclEpCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t *inputs,
			   const ncclEpCombineOutputs_t *outputs,
			   const ncclEpCombineConfig_t *config, cudaStream_t stream);

/* Ends a call with send_only, on that call's stream. Does nothing if there is none. */
ncclResult_t ncclEpComplete(ncclEpHandle_t handle, const ncclEpCompleteConfig_t *config,
			    cudaStream_t stream);

/* These need enable_mask. An active rank is 1. Query writes to the GPU; Update reads the host. */
ncclResult_t ncclEpMaskQuery(ncclEpGroup_t group, int *active, cudaStream_t stream);
ncclResult_t ncclEpMaskUpdate(ncclEpGroup_t group, const int *active, cudaStream_t stream);
ncclResult_t ncclEpMaskClean(ncclEpGroup_t group, cudaStream_t stream);
ncclResult_t ncclEpGetAsyncError(ncclEpGroup_t group, int *error);
ncclResult_t ncclEpErrorClear(ncclEpGroup_t group);

/*
 * ferry's own: they take the place of ncclMemAlloc and a window. Whatever zero_copy says, a
 * dispatch's outputs and a combine's input are used in place if they lie in this memory, and are
 * copied otherwise. Both calls are collective, as ferry_array_alloc() and ferry_array_free() are.
 */
#define NCCL_EP_HAS_FERRY_MEM 1
ncclResult_t ncclEpFerryMemAlloc(ncclEpGroup_t group, void **at, size_t bytes);
ncclResult_t ncclEpFerryMemFree(ncclEpGroup_t group, void *at);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
