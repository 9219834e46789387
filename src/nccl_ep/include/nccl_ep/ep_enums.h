/* SPDX-License-Identifier: MIT */
/* The constants of NCCL EP's interface. */
#ifndef FERRY_NCCL_EP_ENUMS_H
#define FERRY_NCCL_EP_ENUMS_H

#define NCCL_EP_AUTO 0

/* clang-format off */
typedef enum { NCCL_EP_ALGO_LOW_LATENCY, NCCL_EP_ALGO_HIGH_THROUGHPUT } ncclEpAlgorithm_t;
typedef enum {
	NCCL_EP_LAYOUT_UNSET, NCCL_EP_LAYOUT_EXPERT_MAJOR, NCCL_EP_LAYOUT_RANK_MAJOR,
	NCCL_EP_LAYOUT_FLAT
} ncclEpLayout_t;
typedef enum { NCCL_EP_FWD_PASS, NCCL_EP_BWD_PASS } ncclEpPassDir_t;
typedef enum {
	NCCL_EP_OVERFLOW_AUTO, NCCL_EP_OVERFLOW_TRAP, NCCL_EP_OVERFLOW_DROP
} ncclEpOverflowPolicy_t;
typedef enum {
	NCCL_EP_ZERO_COPY_AUTO, NCCL_EP_ZERO_COPY_OFF, NCCL_EP_ZERO_COPY_ON
} ncclEpZeroCopyMode_t;
typedef enum {
	NCCL_EP_EXPERT_ID_AUTO, NCCL_EP_EXPERT_ID_LOCAL, NCCL_EP_EXPERT_ID_GLOBAL
} ncclEpExpertIdKind_t;
typedef enum {
	NCCL_EP_DISP_QUANT_NONE, NCCL_EP_DISP_QUANT_FWD, NCCL_EP_DISP_QUANT_DS_FP8E3M4
} ncclEpDispQuant_t;
typedef enum {
	NCCL_EP_COMB_QUANT_NONE, NCCL_EP_COMB_QUANT_NVFP4, NCCL_EP_COMB_QUANT_MXFP8
} ncclEpCombQuant_t;
/* clang-format on */

#endif
