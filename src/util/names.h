/* SPDX-License-Identifier: MIT */
/* Lists of names, as NCCL's variables have them. Nothing here minds case. */
#ifndef FERRY_UTIL_NAMES_H
#define FERRY_UTIL_NAMES_H

#include <stdbool.h>
#include <stddef.h>

/* Whether the first `length` characters of `word` are in a list that commas part and '|' ends. */
bool names_have(const char *list, const char *word, size_t length);

/* A filter is "[^][=]a,b": names that start with a or b; with =, those two; with ^, all others. */
bool names_valid(const char *filter);
bool names_match(const char *filter, const char *name);

/* How many characters must be added, dropped or changed to turn one name into the other. */
size_t names_distance(const char *a, size_t a_length, const char *b);

/* Appends to a list, or to any text, as much as fits. */
__attribute__((format(printf, 3, 4))) void text_add(char *text, size_t bytes, const char *format,
						    ...);

#endif
