/* SPDX-License-Identifier: MIT */
#include "tools/print.h"
#include "profile/json.h"
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

static struct {
	bool json, first;
	int depth, indent;
	char closers[8];
	const char *kind; /* of a record that has no field yet */
} out;

static void key_print(const char *key)
{
	if (out.json)
		printf("%s%s%s%s", out.first ? "" : ", ", key ? "\"" : "", key ? key : "",
		       key ? "\": " : "");
	else
		printf("%*s%s: ", 4 * (out.indent - !!out.kind), "", out.kind ? out.kind : key);
	out.first = false;
	out.kind = NULL;
}

static void bracket_open(const char *key, const char *pair)
{
	if (out.json) {
		key_print(key);
		putchar(pair[0]);
	}
	out.closers[out.depth++] = pair[1];
	out.first = true;
}

void print_begin(bool json)
{
	out.json = json;
	out.first = true;
	out.indent = 0;
	bracket_open(NULL, "{}");
}

void print_list(const char *key)
{
	bracket_open(key, "[]");
}

void print_record(const char *kind)
{
	bracket_open(NULL, "{}");
	out.kind = kind;
	out.indent++;
}

void print_close(void)
{
	out.indent -= out.closers[--out.depth] == '}';
	out.first = false;
	if (out.json)
		putchar(out.closers[out.depth]);
}

void print_end(void)
{
	while (out.depth)
		print_close();
	if (out.json)
		putchar('\n');
	fflush(stdout);
}

void print_text(const char *key, const char *format, ...)
{
	char text[2048];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	key_print(key);
	json_text(stdout, text, out.json);
	fputs(out.json ? "" : "\n", stdout);
}

void print_number(const char *key, double number)
{
	key_print(key);
	if (isfinite(number))
		printf("%.15g%s", number, out.json ? "" : "\n");
	else
		fputs(out.json ? "null" : "-\n", stdout);
}

void print_bool(const char *key, bool yes)
{
	key_print(key);
	fputs(out.json ? (yes ? "true" : "false") : (yes ? "yes\n" : "no\n"), stdout);
}
