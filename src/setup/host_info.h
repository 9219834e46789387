/* SPDX-License-Identifier: MIT */
/* Finds where this rank runs, for the messages of all ranks. */
#ifndef FERRY_SETUP_HOST_INFO_H
#define FERRY_SETUP_HOST_INFO_H

#include "proto/host_info.h"
#include "setup/rails.h"

struct host_info host_info_find(const struct config *config, const struct device *device,
				const struct rails *rails);

#endif
