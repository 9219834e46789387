/* SPDX-License-Identifier: MIT */
/* Where a rank runs, as messages give it. Create gathers every rank's. */
#ifndef FERRY_PROTO_HOST_INFO_H
#define FERRY_PROTO_HOST_INFO_H

#include "proto/base.h"

enum {
	NIC_NAME_BYTES = 64
};

/* Other ranks wrote these names, so they may lack an end. */
struct host_info {
	uint64_t nonce;	  /* a random number; rank 0's names the group */
	uint32_t life;	  /* another, if ranks may be replaced; else 0 */
	int32_t job_rank; /* -1 if it is not known */
	int32_t pid, device;
	char bus_id[16];
	char host[65];
	char nics[MAX_RAILS][NIC_NAME_BYTES];
};

#endif
