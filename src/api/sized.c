/* SPDX-License-Identifier: MIT */
#include "api/sized.h"
#include "util/arith.h"
#include "util/error.h"
#include <ferry.h>
#include <string.h>

enum {
	MAX_STRUCT_BYTES = 4096
};

/* Each one's size in its first release, and now. */
static const struct layout {
	const char *name;
	size_t first_bytes, bytes;
} layouts[] = {
	[SIZED_OPTS] = {"ferry_opts", 88, sizeof(struct ferry_opts)},
	[SIZED_ROUTE] = {"ferry_route", 120, sizeof(struct ferry_route)},
	[SIZED_COUNTS] = {"ferry_counts", 24, sizeof(struct ferry_counts)},
	[SIZED_DISPATCH] = {"ferry_dispatch", 184, sizeof(struct ferry_dispatch)},
	[SIZED_COMBINE] = {"ferry_combine", 96, sizeof(struct ferry_combine)},
	[SIZED_WEIGH] = {"ferry_weigh", 48, sizeof(struct ferry_weigh)},
	[SIZED_PROFILE] = {"ferry_profile", 176, sizeof(struct ferry_profile)},
	[SIZED_STORE] = {"ferry_store", 32, sizeof(struct ferry_store)},
};

/* The library writes these two whole, so their first growth needs a copy the other way. */
_Static_assert(sizeof(struct ferry_stats) == 88 && sizeof(struct ferry_profile) == 176,
	       "an output struct has grown");

int sized_copy(void *to, const void *from, enum sized_struct which)
{
	const struct layout *layout = &layouts[which];
	uint32_t size;

	if (!from)
		return error_set(EINVAL, "the struct %s is NULL", layout->name);
	size = *(const uint32_t *)from;
	if (size < layout->first_bytes || size > MAX_STRUCT_BYTES)
		return error_set(EINVAL, "%s.size is %u: set it to sizeof(struct %s), %zu",
				 layout->name, size, layout->name, layout->bytes);
	for (size_t i = layout->bytes; i < size; i++)
		if (((const char *)from)[i])
			return error_set(EINVAL,
					 "struct %s sets a field that ferry %s does not have",
					 layout->name, ferry_version());
	memset(to, 0, layout->bytes);
	memcpy(to, from, MIN(size, layout->bytes));
	return 0;
}
