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

/* Checks all of the options that need no other rank. */
int opts_check(const struct ferry_opts *o);

static inline bool config_wants_profile(const struct config *config)
{
	return *config->settings.text[SET_PROFILE] || config->opts.profile;
}

#endif
