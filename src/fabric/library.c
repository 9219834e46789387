/* SPDX-License-Identifier: MIT */
#include "fabric/library.h"
#include "util/environment.h"
#include "util/error.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define LIBRARY_NAME "libfabric.so.1"
#define LIBRARY_FIND(name) found = found && (library.name = dlsym(handle, #name));

/* 1.18 lets older EFA devices use RDMA, and 1.20 brings dmabuf. Later ones would grow structs. */
#define NEWEST_API FI_VERSION(1, 20)

struct library library;
pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;
static char problem[256];

/* Each symbol's newest version will do: libfabric allocates its structs, and only appends. */
static void library_find(void)
{
	const bool hushes = !getenv("IPATH_NO_BACKTRACE");
	Dl_info file = {0};
	void *handle;
	int found;

	/* Distributions link libfabric to PSM, which takes over SIGINT and SIGTERM as it loads. */
	environment_add("IPATH_NO_BACKTRACE", "1");
	handle = dlopen(LIBRARY_NAME, RTLD_NOW | RTLD_GLOBAL);
	if (hushes)
		unsetenv("IPATH_NO_BACKTRACE");
	found = handle != NULL;
	LIBRARY_CALLS(LIBRARY_FIND)
	if (!found) {
		snprintf(problem, sizeof(problem), "%s", dlerror());
		return;
	}
	dladdr((void *)library.fi_version, &file);
	library.path = file.dli_fname ? file.dli_fname : LIBRARY_NAME;
	library.api = library.fi_version() < NEWEST_API ? library.fi_version() : NEWEST_API;
}

int library_load(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, library_find);
	if (library.api)
		return 0;
	return error_set(ENODEV,
			 "cannot load " LIBRARY_NAME ", which several nodes need: install "
			 "libfabric, or add its folder to LD_LIBRARY_PATH (%s)",
			 problem);
}

/* Starting defines the variable "provider". Asking for it starts nothing. */
bool library_has_started(void)
{
	void *handle = dlopen(LIBRARY_NAME, RTLD_LAZY | RTLD_NOLOAD);
	int (*param_get)(void *provider, const char *name, void *value);
	bool started;
	char *value;

	if (!handle)
		return false;
	param_get = dlsym(handle, "fi_param_get");
	started = param_get && param_get(NULL, "provider", &value) != -FI_ENOENT;
	dlclose(handle);
	return started;
}
