/* SPDX-License-Identifier: MIT */
#include "util/json.h"
#include <errno.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>

#define REPLACEMENT "\xef\xbf\xbd"

/* Unlike glibc's converter to UTF-8, this one refuses what lies beyond Unicode. */
static size_t utf8_prefix_bytes(const char *text)
{
	size_t left = strlen(text), room = sizeof(uint32_t) * left;
	iconv_t to_utf32 = iconv_open("UTF-32LE", "UTF-8");
	char *in = (char *)text, *scratch = malloc(room + 1), *out = scratch;

	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	if (to_utf32 != (iconv_t)-1) {
		if (scratch)
			iconv(to_utf32, &in, &left, &out, &room);
		iconv_close(to_utf32);
	}
	free(scratch);
	return (size_t)(in - text);
}

struct json_object *json_text(const char *text)
{
	char *valid = calloc(strlen(text) + 1, strlen(REPLACEMENT)), *end = valid;
	struct json_object *string;

	if (!valid)
		return NULL;
	while (*text) {
		size_t bytes = utf8_prefix_bytes(text);

		end = mempcpy(end, text, bytes);
		text += bytes;
		if (*text) {
			end = stpcpy(end, REPLACEMENT);
			text++;
		}
	}
	string = json_object_new_string(valid);
	free(valid);
	return string;
}

struct json_object *json_add(struct json_object *parent, const char *key, struct json_object *value)
{
	int failed = -1;

	if (parent && key)
		failed = json_object_object_add(parent, key, value);
	else if (parent)
		failed = json_object_array_add(parent, value);
	if (!failed)
		return value;
	json_object_put(value);
	return NULL;
}

int json_write(FILE *to, struct json_object *value)
{
	const char *line = json_object_to_json_string_ext(
		value, JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);
	int err = 0;

	if (!value || !line)
		err = ENOMEM;
	else if (fprintf(to, "%s\n", line) < 0)
		err = errno;
	json_object_put(value);
	return err;
}
