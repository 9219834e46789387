/* SPDX-License-Identifier: MIT */
/* What ranks leave for each other in the caller's store. Only the secret's holders can use it. */
#ifndef FERRY_SETUP_RECORDS_H
#define FERRY_SETUP_RECORDS_H

#include "util/seal.h"
#include <ferry.h>

struct records {
	struct ferry_store store;
	struct seal seal;
};

int record_write(const struct records *r, const char *key, const void *data, size_t bytes);

/*
 * Reads up to `bytes`. Returns -ENOENT if there is none, -EACCES if it has another secret, -EINVAL
 * if it is another release's, and -ECOMM if the store fails.
 */
int record_read(const struct records *r, const char *key, void *data, size_t bytes);

#endif
