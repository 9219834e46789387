/* SPDX-License-Identifier: MIT */
/* The text behind ferry_last_error(). */
#ifndef FERRY_UTIL_ERROR_H
#define FERRY_UTIL_ERROR_H

#include <errno.h>

enum {
	ERROR_BYTES = 508,
	MAX_ERRNO = 4095,
};

/* Sets this thread's text. The old text may be an argument. */
__attribute__((format(printf, 1, 2))) void error_text(const char *format, ...);

/* The same, and yields the negative of `code`. */
#define error_set(code, ...) (error_text(__VA_ARGS__), -(code))

/* Reports errno, after "cannot `what`". */
int error_system(const char *what);

static inline int error_memory(void)
{
	return error_set(ENOMEM, "out of host memory");
}

#endif
