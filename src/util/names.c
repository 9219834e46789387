/* SPDX-License-Identifier: MIT */
#include "util/names.h"
#include "util/arith.h"
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool names_have(const char *list, const char *word, size_t length)
{
	for (size_t n;; list += n + 1) {
		n = strcspn(list, ",|");
		if (n == length && !strncasecmp(list, word, n))
			return true;
		if (list[n] != ',')
			return false;
	}
}

bool names_valid(const char *filter)
{
	filter += *filter == '^';
	filter += *filter == '=';
	return isalnum((unsigned char)*filter) && !strpbrk(filter, "^=| \t;") &&
	       !strstr(filter, ",,");
}

bool names_match(const char *filter, const char *name)
{
	bool others = *filter == '^', exact = filter[others] == '=';

	if (!*filter)
		return true;
	for (filter += others + exact; *filter; filter += *filter == ',') {
		/* NCCL_IB_HCA gives a port, as in mlx5_0:1, and libfabric's names have none. */
		size_t n = strcspn(filter, strchr(name, ':') ? "," : ",:");

		if (!strncasecmp(filter, name, n) && !(exact && name[n]))
			return !others;
		filter += strcspn(filter, ",");
	}
	return others;
}

size_t names_distance(const char *a, size_t a_length, const char *b)
{
	size_t row[64], b_length = strnlen(b, sizeof(row) / sizeof(*row) - 1);

	for (size_t j = 0; j <= b_length; j++)
		row[j] = j;
	for (size_t i = 0; i < a_length; i++) {
		size_t corner = row[0]++;

		for (size_t j = 0; j < b_length; j++) {
			size_t changed = corner + (strncasecmp(a + i, b + j, 1) != 0);

			corner = row[j + 1];
			row[j + 1] = MIN(changed, MIN(corner, row[j]) + 1);
		}
	}
	return row[b_length];
}

void text_add(char *text, size_t bytes, const char *format, ...)
{
	size_t used = strlen(text);
	va_list args;

	va_start(args, format);
	vsnprintf(text + used, bytes - used, format, args);
	va_end(args);
}
