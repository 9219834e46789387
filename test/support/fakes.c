/* SPDX-License-Identifier: MIT */
#include "test/support/fakes.h"
#include <criterion/criterion.h>
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *library;

/* libtool leaves the libraries in .libs, and with them any program that links a shared one. */
static const char *library_folder(void)
{
	static char folder[PATH_MAX + 8];
	char program[PATH_MAX] = "";

	cr_assert_gt(readlink("/proc/self/exe", program, sizeof(program) - 1), 0);
	snprintf(folder, sizeof(folder), "%s/.libs", dirname(program));
	return access(folder, F_OK) ? dirname(folder) : folder;
}

static void library_open(const char *name, int flags)
{
	char path[PATH_MAX + 32];

	snprintf(path, sizeof(path), "%s/%s", library_folder(), name);
	library = dlopen(path, RTLD_NOW | flags);
}

static void plan_set(const char *variable, const char *name, const char *fields)
{
	const char *family = *name == 'c' ? "cxi" : "efa", *asked = getenv("TEST_PROVIDER");
	char text[256];

	snprintf(text, sizeof(text), "%s %s", name, fields);
	setenv(variable, text, 1);
	/* One of that family's fabrics may have been asked for. */
	if (!asked || strncmp(asked, family, strlen(family)) != 0)
		setenv("TEST_PROVIDER", family, 1);
}

void fakes_start(const char *model, const char *fields)
{
	if (!model)
		model = getenv("FAKE_NIC");
	plan_set("FAKE_NIC", model ? model : "efa-unsolicited", fields);
	/* cxi's replaces calls of the C library, so it must have been loaded before that. */
	if (fakes_are("cxi"))
		library_open("libfake-cxi.so", RTLD_NOLOAD);
	else
		library_open("libfake-efa.so", RTLD_GLOBAL);
	if (!library && fakes_are("cxi"))
		cr_skip_test("it runs under test/providers/cxi.sh");
	cr_assert(library, "%s", dlerror());
	/* Only this keeps an older efa from joining the ranks of one machine by shared memory. */
	if (libfabric_release() < 119)
		setenv("FI_EFA_ENABLE_SHM_TRANSFER", "0", 1);
}

bool fakes_have_started(void)
{
	return library;
}

bool fakes_are(const char *model)
{
	const char *text = getenv("FAKE_NIC");

	return text && !strncmp(text, model, strlen(model));
}

struct fake_plan *fakes_plan(void)
{
	return ((__typeof__(fake_plan) *)dlsym(library, "fake_plan"))();
}

struct stall {
	struct fake_plan *plan;
	uint32_t ms;
};

static void *stall_end(void *arg)
{
	struct stall *stall = arg;

	usleep(stall->ms * 1000);
	stall->plan->stall = 0;
	free(stall);
	return NULL;
}

pthread_t fakes_stall(uint32_t nics, uint32_t ms)
{
	struct stall *stall = malloc(sizeof(*stall));
	pthread_t timer;

	if (!stall)
		abort();
	*stall = (struct stall){fakes_plan(), ms};
	stall->plan->stall = nics;
	if (pthread_create(&timer, NULL, stall_end, stall))
		abort();
	return timer;
}

void standin_start(const char *personality, const char *fields)
{
	plan_set("STANDIN", personality, fields);
	setenv("FI_PROVIDER_PATH", library_folder(), 1);
	library_open("libstandin-fi.so", 0);
	cr_assert(library, "%s", dlerror());
}

struct standin_plan *standin_own_plan(void)
{
	return ((__typeof__(standin_plan) *)dlsym(library, "standin_plan"))();
}

int libfabric_release(void)
{
	uint32_t (*version)(void);

	/* As ferry loads it. */
	setenv("IPATH_NO_BACKTRACE", "1", 0);
	version = dlsym(dlopen("libfabric.so.1", RTLD_NOW | RTLD_GLOBAL), "fi_version");
	return (int)((version() >> 16) * 100 + (version() & 0xffff));
}

void libfabric_needed(int release)
{
	if (libfabric_release() < release)
		cr_skip_test("it needs libfabric %d.%d", release / 100, release % 100);
}
