/* SPDX-License-Identifier: MIT */
#include "util/cpus.h"
#include "util/error.h"
#include "util/thread.h"
#include <regex.h>

/* hwloc would also take octal numbers, open ranges, and ranges that fill the memory. */
#define NUMBER "(0|[1-9][0-9]{0,3})"
#define RANGE NUMBER "(-" NUMBER ")?"

enum {
	MASK_WORDS = 256 /* of the kernel's form, which has room for any such number */
};

/* To hwloc, a range that runs backwards is empty. */
static bool ranges_rise(const char *text)
{
	for (const char *dash = text; (dash = strchr(dash + 1, '-'));) {
		const char *first = dash;

		while (first > text && first[-1] != ',')
			first--;
		if (strtoul(first, NULL, 10) > strtoul(dash + 1, NULL, 10))
			return false;
	}
	return true;
}

bool cpus_parse(const char *text, hwloc_bitmap_t cpus)
{
	regex_t list;
	bool well_formed;

	if (regcomp(&list, "^" RANGE "(," RANGE ")*$", REG_EXTENDED | REG_NOSUB))
		return false;
	well_formed = !regexec(&list, text, 0, NULL, 0);
	regfree(&list);
	return well_formed && ranges_rise(text) && !hwloc_bitmap_list_sscanf(cpus, text);
}

int cpus_of_thread(hwloc_bitmap_t cpus)
{
	unsigned long mask[MASK_WORDS];

	if (sched_getaffinity(0, sizeof(mask), (cpu_set_t *)mask))
		return error_system(
			"read this thread's CPU mask (FERRY_PROXY_CPUS can replace it)");
	if (hwloc_bitmap_from_ulongs(cpus, MASK_WORDS, mask))
		return error_memory();
	return 0;
}

int thread_start_on(hwloc_const_bitmap_t cpus, pthread_t *thread, const char *name,
		    void *(*run)(void *), void *arg)
{
	unsigned long mask[MASK_WORDS];
	pthread_attr_t attr;
	int err;

	hwloc_bitmap_to_ulongs(cpus, MASK_WORDS, mask);
	pthread_attr_init(&attr);
	pthread_attr_setaffinity_np(&attr, sizeof(mask), (cpu_set_t *)mask);
	err = thread_start(thread, name, &attr, run, arg);
	pthread_attr_destroy(&attr);
	return err;
}

void thread_move_to(hwloc_const_bitmap_t cpus)
{
	unsigned long mask[MASK_WORDS];

	hwloc_bitmap_to_ulongs(cpus, MASK_WORDS, mask);
	sched_setaffinity(0, sizeof(mask), (cpu_set_t *)mask);
}
