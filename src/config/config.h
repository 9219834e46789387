/* SPDX-License-Identifier: MIT */
/* All that a rank has been told: its options, its variables, and the log that those ask for. */
#ifndef FERRY_CONFIG_CONFIG_H
#define FERRY_CONFIG_CONFIG_H

#include "config/settings.h"

struct config {
	struct ferry_opts opts; /* variables have filled in only the timeout and the SMs */
	struct settings settings;
	struct log log;
};

#endif
