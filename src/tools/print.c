/* SPDX-License-Identifier: MIT */
#include "tools/print.h"
#include "util/json.h"
#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>

enum {
	MAX_DEPTH = 8
};

/* Text goes out as it comes. JSON goes into a tree, which is written at the end. */
static struct {
	bool json;
	int depth;
	struct level {
		struct json_object *json;
		int indent;
	} open[MAX_DEPTH];
	const char *kind; /* of a record that has no field yet */
} out;

static struct level *innermost(void)
{
	return &out.open[out.depth - 1];
}

void print_begin(bool json)
{
	out.json = json;
	out.depth = 1;
	out.open[0] = (struct level){0};
	if (json)
		out.open[0].json = json_object_new_object();
}

static void level_open(const char *key, struct json_object *(*make)(void), int indent)
{
	struct level level = {.indent = innermost()->indent + indent};

	if (out.json)
		level.json = json_add(innermost()->json, key, make());
	out.open[out.depth++] = level;
}

void print_list(const char *key)
{
	level_open(key, json_object_new_array, 0);
}

void print_record(const char *kind)
{
	level_open(NULL, json_object_new_object, 1);
	out.kind = kind;
}

void print_close(void)
{
	out.depth--;
}

void print_end(void)
{
	if (out.json)
		json_write(stdout, out.open[0].json);
	fflush(stdout);
}

/* A control character could drive the terminal, so it is shown as JSON would have it. */
void print_line(FILE *to, const char *text)
{
	struct json_object *valid = json_text(text);
	const unsigned char *at = (const unsigned char *)json_object_get_string(valid);

	for (; at && *at; at++) {
		const bool high_control = at[0] == 0xc2 && at[1] < 0xa0;

		if (high_control)
			at++;
		if (high_control || iscntrl(*at))
			fprintf(to, "\\u%04x", *at);
		else
			fputc(*at, to);
	}
	fputc('\n', to);
	json_object_put(valid);
}

static void line_print(const char *key, const char *text)
{
	int indent = innermost()->indent;

	if (out.kind) {
		key = out.kind;
		indent--;
	}
	out.kind = NULL;
	printf("%*s%s: ", 4 * indent, "", key);
	print_line(stdout, text);
}

void print_text(const char *key, const char *format, ...)
{
	va_list args;
	char *text;
	int length;

	va_start(args, format);
	length = vasprintf(&text, format, args);
	va_end(args);
	if (length < 0)
		return;
	if (out.json)
		json_add(innermost()->json, key, json_text(text));
	else
		line_print(key, text);
	free(text);
}

void print_number(const char *key, double number)
{
	char text[32] = "-";

	if (isfinite(number))
		snprintf(text, sizeof(text), "%.15g", number);
	if (!out.json)
		line_print(key, text);
	else if (isfinite(number))
		json_add(innermost()->json, key, json_object_new_double_s(number, text));
	else
		json_add(innermost()->json, key, NULL);
}

void print_bool(const char *key, bool yes)
{
	if (out.json)
		json_add(innermost()->json, key, json_object_new_boolean(yes));
	else
		line_print(key, yes ? "yes" : "no");
}
