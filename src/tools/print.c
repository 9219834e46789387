/* SPDX-License-Identifier: MIT */
#include "tools/print.h"
#include "util/json.h"
#include <ctype.h>
#include <math.h>
#include <stdarg.h>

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
static void line_print(const char *key, const char *text)
{
	int indent = innermost()->indent;

	if (out.kind) {
		key = out.kind;
		indent--;
	}
	out.kind = NULL;
	printf("%*s%s: ", 4 * indent, "", key);
	for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
		if (iscntrl(*at))
			printf("\\u%04x", *at);
		else
			putchar(*at);
	}
	putchar('\n');
}

void print_text(const char *key, const char *format, ...)
{
	struct json_object *string;
	char text[2048];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	string = json_text(text);
	if (out.json) {
		json_add(innermost()->json, key, string);
	} else if (string) {
		line_print(key, json_object_get_string(string));
		json_object_put(string);
	}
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
