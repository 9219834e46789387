/* SPDX-License-Identifier: MIT */
#ifndef FERRY_PROFILE_JSON_H
#define FERRY_PROFILE_JSON_H

#include <stdbool.h>
#include <stdio.h>

/* Escapes control characters and bytes that are no UTF-8. With `quoted`, it is a JSON string. */
void json_text(FILE *to, const char *text, bool quoted);

#endif
