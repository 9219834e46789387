/* SPDX-License-Identifier: MIT */
/* Sets of CPUs, which are hwloc's bitmaps. */
#ifndef FERRY_UTIL_CPUS_H
#define FERRY_UTIL_CPUS_H

#include <hwloc.h>
#include <pthread.h>
#include <stdbool.h>

/* Reads a list such as "0-3,8", of numbers up to 9999. */
bool cpus_parse(const char *text, hwloc_bitmap_t cpus);

/* Those that the calling thread may use. */
int cpus_of_thread(hwloc_bitmap_t cpus);

/* As thread_start(), for a thread that runs only on these. -EINVAL if it may use none of them. */
int thread_start_on(hwloc_const_bitmap_t cpus, pthread_t *thread, const char *name,
		    void *(*run)(void *), void *arg);

/* Lets the calling thread run on these, or leaves it as it is if it may use none of them. */
void thread_move_to(hwloc_const_bitmap_t cpus);

#endif
