/* SPDX-License-Identifier: MIT */
/* Where a rank runs, as messages give it. Create gathers every rank's. */
#ifndef FERRY_SETUP_HOST_INFO_H
#define FERRY_SETUP_HOST_INFO_H

#include "fabric/provider.h"
#include "proto/host_window.h"

enum {
	HOME_BYTES = 224
};

struct host_info {
	uint64_t birth;	  /* a random number; rank 0's names the group */
	int32_t job_rank; /* -1 if it is not known */
	int32_t pid, device;
	char bus_id[16];
	char host[65];
	char nics[MAX_RAILS][sizeof(((struct nic *)0)->name)];
};

struct ferry_group;

struct host_info home_find(const struct ferry_group *g);

/* As in "rank 1 (host nid17, job rank 9, process 4711, GPU 1 at 0000:41:00.0, NIC cxi2)". */
const char *home_text(const struct ferry_group *g, uint32_t rank, uint32_t rail,
		      char text[HOME_BYTES]);

#endif
