/* SPDX-License-Identifier: MIT */
#include "api/sized.h"
#include "util/error.h"
#include <assert.h>
#include <ferry.h>
#include <string.h>

enum {
	MAX_STRUCT_BYTES = 4096
};

/* When a struct grows, its released sizes must still be taken, with zeros for the rest. */
static_assert(sizeof(struct ferry_opts) == 112 && sizeof(struct ferry_stats) == 88 &&
		      sizeof(struct ferry_route) == 128 && sizeof(struct ferry_counts) == 32 &&
		      sizeof(struct ferry_dispatch) == 208 && sizeof(struct ferry_combine) == 128 &&
		      sizeof(struct ferry_profile) == 176,
	      "a public struct has changed");

int sized_copy_from(void *to, size_t bytes, const void *from, size_t first_bytes, const char *name)
{
	uint32_t size;

	if (!from)
		return error_set(EINVAL, "the struct %s is NULL", name);
	size = *(const uint32_t *)from;
	if (size < first_bytes || size > MAX_STRUCT_BYTES)
		return error_set(EINVAL, "%s.size is %u: set it to sizeof(struct %s), %zu", name,
				 size, name, bytes);
	for (size_t i = bytes; i < size; i++)
		if (((const char *)from)[i])
			return error_set(EINVAL,
					 "struct %s sets a field that ferry %s does not have", name,
					 ferry_version());
	memset(to, 0, bytes);
	memcpy(to, from, size < bytes ? size : bytes);
	return 0;
}
