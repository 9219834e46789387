/* SPDX-License-Identifier: MIT */
#include "util/error.h"
#include <ferry.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[ERROR_BYTES];

const char *ferry_last_error(void)
{
	return last_error;
}

void error_text(const char *format, ...)
{
	char text[ERROR_BYTES] = "";
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	memcpy(last_error, text, sizeof(text));
}

int error_system(const char *what)
{
	int code = errno > 0 ? errno : EIO;

	return error_set(code, "cannot %s: %s", what, strerror(code));
}
