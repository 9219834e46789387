/* SPDX-License-Identifier: MIT */
#include "util/environment.h"
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* None is ever freed, since nothing tells when its last reader has left. */
struct list {
	struct list *earlier;
	char added[128];
	char *entries[];
};

static struct list *latest;

void environment_add(const char *name, const char *value)
{
	struct list *list;
	size_t n = 0;

	if (getenv(name))
		return;
	while (environ && environ[n])
		n++;
	list = calloc(1, sizeof(*list) + (n + 2) * sizeof(*list->entries));
	if (!list)
		return;
	for (size_t i = 0; i < n; i++)
		list->entries[i] = environ[i];
	snprintf(list->added, sizeof(list->added), "%s=%s", name, value);
	list->entries[n] = list->added;
	list->earlier = latest;
	latest = list;
	__atomic_store_n(&environ, list->entries, __ATOMIC_RELEASE);
}
