/* SPDX-License-Identifier: MIT */
/* An exchange's arrays as NCCL EP's tensors, and its calls through that interface. */
#ifndef FERRY_CHECK_EP_H
#define FERRY_CHECK_EP_H

#include "check/exchange.h"
#include <nccl_ep.h>

enum ep_mode {
	LL_EXPERTS,
	LL_RANKS,
	HT_FLAT,
	HT_EXPERTS,
	EP_MODES,
};

extern const char *const ep_mode_names[EP_MODES];

struct ep_tensor {
	ncclEpTensor_t t;
	size_t sizes[3];
};

/* It points into itself, so it must not move. A test may change any of it. */
struct ep {
	struct exchange *x;
	enum ep_mode mode;
	ncclEpLayout_t layout;
	ncclEpHandle_t handle;
	struct ep_tensor tensors[BUFFERS];

	ncclEpHandleConfig_t handle_config;
	ncclEpLayoutInfo_t at_update, at_dispatch;
	ncclEpDispatchInputs_t dispatch_in;
	ncclEpDispatchOutputs_t dispatch_out;
	ncclEpDispatchConfig_t dispatch;
	ncclEpCombineInputs_t combine_in;
	ncclEpCombineOutputs_t combine_out;
	ncclEpCombineConfig_t combine;
};

/* Gives a job with max_tokens the layout of a mode. `grads` makes its combine a backward one. */
void ep_job(struct job *job, enum ep_mode mode);
ncclEpGroupConfig_t ep_config(const struct job *job, enum ep_mode mode);

/*
 * From here on, the exchange ignores the outputs that the mode lacks. The handle is the caller's.
 */
void ep_describe(struct ep *e, struct exchange *x, enum ep_mode mode);
ncclEpTensor_t *ep_tensor(struct ep_tensor *to, ncclDataType_t type, void *at, unsigned ndim,
			  size_t a, size_t b, size_t c);

ncclResult_t ep_update(struct ep *e);
ncclResult_t ep_dispatch(struct ep *e);
ncclResult_t ep_combine(struct ep *e);

#endif
