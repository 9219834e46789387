/* SPDX-License-Identifier: MIT */
/* Builds json-c objects. If memory runs out, a value is left out, or is null. */
#ifndef FERRY_UTIL_JSON_H
#define FERRY_UTIL_JSON_H

#include <json.h>
#include <stdio.h>

/* A string of any bytes. Those that are no UTF-8 become U+FFFD, so that the JSON is valid. */
struct json_object *json_text(const char *text);

/* Gives `value` to an object, or with no key to an array. Returns it, or NULL if it is gone. */
struct json_object *json_add(struct json_object *parent, const char *key,
			     struct json_object *value);

/* Writes one line, and frees the value. Returns 0 or an errno. */
int json_write(FILE *to, struct json_object *value);

#endif
