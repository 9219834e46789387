/* SPDX-License-Identifier: MIT */
#include "gpu/driver.h"
#include "util/arith.h"
#include "util/error.h"
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>

#if CUDA_VERSION >= 12080
static_assert(ATTRIBUTE_HOST_NUMA_ID == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, "as in cuda.h");
static_assert(DMABUF_MAPPED_BY_PCIE == CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE, "as in cuda.h");
#endif

enum need {
	NEEDED,
	OPTIONAL,
};

#define DRIVER_SYMBOL(name, version, need) {#name, version, need, (void **)&driver.name},

struct driver driver;

static const struct symbol {
	const char *name;
	int version;
	enum need need;
	void **function;
} symbols[] = {DRIVER_CALLS(DRIVER_SYMBOL)};

static void *library;
static const char *missing;
static bool is_stub; /* the toolkit's, which is only for linking */

static void driver_find(void)
{
	/* Its first form, which every driver from CUDA 11.3 on exports under this name. */
	CUresult (*find)(const char *name, void **function, int version, cuuint64_t flags);

	library = dlopen("libcuda.so.1", RTLD_NOW);
	if (!library)
		return;
	find = dlsym(library, "cuGetProcAddress");
	if (!find) {
		missing = "cuGetProcAddress";
		return;
	}
	for (const struct symbol *s = symbols; s < symbols + ARRAY_LENGTH(symbols); s++) {
		CUresult result =
			find(s->name, s->function, s->version, CU_GET_PROC_ADDRESS_LEGACY_STREAM);

		if (result == CUDA_ERROR_STUB_LIBRARY)
			is_stub = true;
		if (!*s->function && s->need == NEEDED)
			missing = s->name;
	}
}

int driver_load(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	CUresult result;

	pthread_once(&once, driver_find);
	if (!library)
		return error_set(ENODEV, "no GPU: libcuda.so.1 was not found");
	if (is_stub)
		return error_set(ENODEV, "no GPU: libcuda.so.1 is only the toolkit's stub");
	if (missing)
		return error_set(
			ENOSYS,
			"the CUDA driver is too old: it lacks %s. Install one for CUDA %d or later",
			missing, CUDA_VERSION / 1000);
	result = driver.cuInit(0);
	if (result == CUDA_ERROR_NO_DEVICE)
		return error_set(ENODEV, "no GPU: the CUDA driver finds none");
	return driver_check(result, "start CUDA");
}

int driver_check(CUresult result, const char *what)
{
	const char *text = NULL;

	if (result == CUDA_SUCCESS)
		return 0;
	driver.cuGetErrorString(result, &text);
	return error_set(result == CUDA_ERROR_OUT_OF_MEMORY ? ENOMEM : EIO,
			 "cannot %s: %s (CUDA error %d)", what, OR_DEFAULT(text, "unknown"),
			 result);
}
