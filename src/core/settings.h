/* SPDX-License-Identifier: MIT */
/* What the caller gives: sized structs, and the FERRY_ variables behind the options. */
#ifndef FERRY_CORE_SETTINGS_H
#define FERRY_CORE_SETTINGS_H

#include <ferry.h>

enum {
	PROVIDER_BYTES = 32
};

/* Copies a struct that starts with its size. A newer caller's extra fields must be zero. */
int settings_copy(void *to, size_t bytes, const void *from, const char *name);

/* Fills the options that are zero. The provider's name goes to `provider`; "" if there is none. */
int settings_fill(struct ferry_opts *opts, char provider[PROVIDER_BYTES]);

#endif
