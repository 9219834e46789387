/* SPDX-License-Identifier: MIT */
#include "gpu/driver.h"
#include "util/error.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>

/* Two steps, so that cuda.h first maps each name to the symbol of its current version. */
#define QUOTE(symbol) #symbol
#define DRIVER_SYMBOL(name) {QUOTE(name), offsetof(struct driver, name)},

struct driver driver;
static void *library;
static const char *missing;

static void driver_find(void)
{
	static const struct {
		const char *name;
		size_t at;
	} symbols[] = {DRIVER_CALLS(DRIVER_SYMBOL)};

	library = dlopen("libcuda.so.1", RTLD_NOW);
	for (size_t i = 0; library && i < sizeof(symbols) / sizeof(*symbols); i++) {
		void *function = dlsym(library, symbols[i].name);

		memcpy((char *)&driver + symbols[i].at, &function, sizeof(function));
		if (!function)
			missing = symbols[i].name;
	}
}

int driver_load(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	CUresult result;

	pthread_once(&once, driver_find);
	if (!library)
		return error_set(ENODEV, "no GPU: libcuda.so.1 was not found");
	if (missing)
		return error_set(ENOSYS, "the CUDA driver is too old: it lacks %s", missing);
	result = driver.cuInit(0);
	if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY)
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
			 "cannot %s: %s (CUDA error %d)", what, text ? text : "unknown", result);
}
