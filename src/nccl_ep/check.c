/* SPDX-License-Identifier: MIT */
/* Errors, structs and tensors. */
#include "nccl_ep/layer.h"
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ALLOCATED_MAGIC 0xBEEFBEEFU

_Thread_local struct ferry_ep_state ferry_ep_state;

/* By ncclDataType_t. */
static const uint8_t element_bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1, 1};

bool ferry_ep_holds(bool holds, ncclResult_t result, const char *format, ...)
{
	char text[1024];
	va_list args;

	if (holds || RESULT)
		return !RESULT;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	fprintf(stderr, "FERRY WARN %s: %s\n", ferry_ep_state.call, text);
	RESULT = result;
	return false;
}

ncclResult_t ferry_ep_note(int err)
{
	ncclResult_t result = ncclSystemError;

	if (err == -EINVAL || err == -EOVERFLOW)
		result = ncclInvalidArgument;
	if (err == -EBUSY || err == -ENOTSUP || err == -EMSGSIZE)
		result = ncclInvalidUsage;
	if (err == -ETIMEDOUT || err == -EIO || err == -EPROTO || err == -ENOTCONN)
		result = ncclRemoteError;
	if (err)
		ferry_ep_holds(false, result, "%s", ferry_last_error());
	return RESULT;
}

void ferry_ep_read(const char *name, void *to, size_t bytes, const void *from, size_t first_bytes)
{
	const ncclEpCompleteConfig_t *head = from;

	if (head && ARGUMENT(head->size >= first_bytes && head->magic == NCCL_EP_MAGIC,
			     "%s has size %u and magic %#x: start it from its _INIT macro", name,
			     head->size, head->magic))
		memcpy(to, from, head->size < bytes ? head->size : bytes);
}

void *ferry_ep_tensor(const char *name, const ncclEpTensor_t *t, struct form *f)
{
	bool empty = false;

	if (!ARGUMENT(t, "%s is NULL", name) || !t ||
	    !ARGUMENT(t->size >= sizeof(*t) && t->sizes &&
			      (t->magic == NCCL_EP_TENSOR_MAGIC || t->magic == ALLOCATED_MAGIC),
		      "%s lacks its sizes, or did not start from NCCL_EP_TENSOR_INIT", name) ||
	    !ARGUMENT(t->datatype < sizeof(element_bytes) && f->types & TYPE(t->datatype),
		      "%s cannot have datatype %d here", name, t->datatype) ||
	    !ARGUMENT(t->ndim == f->ndim, "%s has %u dimensions: expected %u", name, t->ndim,
		      f->ndim))
		return NULL;
	for (unsigned i = 0; t->sizes && i < f->ndim; i++) {
		size_t most = i ? 1 << 28 : INT32_MAX;
		bool slack = f->slack && !i;

		ARGUMENT(t->sizes[i] <= most || slack, "%s is too large: the limit is %zu", name,
			 most);
		f->sizes[i] = f->sizes[i] == ANY ? t->sizes[i] : f->sizes[i];
		ARGUMENT(slack ? t->sizes[i] >= f->sizes[i] : t->sizes[i] == f->sizes[i],
			 "%s has size %zu in dimension %u: expected %s%zu", name, t->sizes[i], i,
			 slack ? "at least " : "", f->sizes[i]);
		empty |= !t->sizes[i];
	}
	f->types = TYPE(t->datatype);
	f->element_bytes = element_bytes[t->datatype];
	if (t->data || empty || !ARGUMENT(t->win_hdl, "%s has neither data nor a window", name))
		return t->data;
	return ferry_ep_window(name, t);
}

ncclResult_t ncclEpTensorAlloc(ncclEpTensor_t **tensor, unsigned int ndim, ncclDataType_t datatype,
			       const size_t *sizes, const ncclEpTensorAllocConfig_t *config)
{
	ncclEpTensorAllocConfig_t unused;
	ncclEpTensor_t *t;

	ENTER;
	READ(unused, config, 8);
	if (!GIVEN(tensor) || !GIVEN(sizes) || !ARGUMENT(ndim, "ndim is 0"))
		return RESULT;
	if (!(t = malloc(sizeof(*t) + ndim * sizeof(*sizes))))
		return ncclSystemError;
	*t = (ncclEpTensor_t){sizeof(*t), ALLOCATED_MAGIC, ndim, datatype,
			      .sizes = memcpy(t + 1, sizes, ndim * sizeof(*sizes))};
	*tensor = t;
	return ncclSuccess;
}

ncclResult_t ncclEpTensorDestroy(ncclEpTensor_t *tensor)
{
	ENTER;
	if (ARGUMENT(!tensor || tensor->magic == ALLOCATED_MAGIC,
		     "the tensor is not from ncclEpTensorAlloc"))
		free(tensor);
	return RESULT;
}
