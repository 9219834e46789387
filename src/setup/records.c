/* SPDX-License-Identifier: MIT */
#include "setup/records.h"
#include "util/arith.h"
#include "util/error.h"
#include <stdlib.h>
#include <string.h>

/* It is the same in every release. All but the tag is sealed. */
struct record {
	uint64_t tag;
	char version[16];
	char key[32]; /* so that it cannot be moved to another */
	char data[];
};

static int store_failure(const char *verb, const char *key, int64_t result)
{
	return error_set(ECOMM, "the caller's store failed to %s %s, with %lld", verb, key,
			 (long long)result);
}

int record_write(const struct records *r, const char *key, const void *data, size_t bytes)
{
	const size_t all = sizeof(struct record) + bytes;
	struct record *record = calloc(1, all);
	int result;

	if (!record)
		return error_memory();
	strncpy(record->version, PACKAGE_VERSION, sizeof(record->version) - 1);
	strncpy(record->key, key, sizeof(record->key) - 1);
	memcpy(record->data, data, bytes);
	record->tag = seal_close(&r->seal, &record->tag + 1, all - sizeof(record->tag));
	result = r->store.set(key, record, all, r->store.context);
	free(record);
	return result ? store_failure("set", key, result) : 0;
}

static int record_open(const struct records *r, const char *key, struct record *record, size_t all,
		       size_t room)
{
	if (all < sizeof(*record) || all > room ||
	    !seal_open(&r->seal, record->tag, &record->tag + 1, all - sizeof(record->tag)) ||
	    strncmp(record->key, key, sizeof(record->key)) != 0)
		return error_set(EACCES, "the store's %s was not written with this rank's secret",
				 key);
	if (strncmp(record->version, PACKAGE_VERSION, sizeof(record->version)) != 0)
		return error_set(EINVAL, "the store's %s is of ferry %.16s, but this rank runs %s",
				 key, record->version, PACKAGE_VERSION);
	return 0;
}

int record_read(const struct records *r, const char *key, void *data, size_t bytes)
{
	const size_t room = sizeof(struct record) + bytes;
	struct record *record = calloc(1, room);
	int64_t all;
	int err;

	if (!record)
		return error_memory();
	all = r->store.get(key, record, room, r->store.context);
	if (all < 0)
		err = store_failure("get", key, all);
	else if (!all)
		err = -ENOENT;
	else
		err = record_open(r, key, record, (size_t)all, room);
	if (!err)
		memcpy(data, record->data, bytes);
	free(record);
	return err;
}
