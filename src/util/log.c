/* SPDX-License-Identifier: MIT */
#include "util/log.h"
#include "util/error.h"
#include "util/hash.h"
#include <fcntl.h>
#include <ferry.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
	TEXT_BYTES = 1024
};

static int path_expand(const struct log *log, const char *pattern, char path[PATH_MAX])
{
	int n = 0;

	for (const char *at = pattern; *at && n < PATH_MAX; at++) {
		size_t room = PATH_MAX - (size_t)n;

		if (*at != '%' || *++at == '%')
			n += snprintf(path + n, room, "%c", *at);
		else if (*at == 'h')
			n += snprintf(path + n, room, "%s", log->host);
		else if (*at == 'p')
			n += snprintf(path + n, room, "%d", getpid());
		else if (*at == 'r')
			n += snprintf(path + n, room, "%u", log->rank);
		else
			return error_set(EINVAL,
					 "FERRY_DEBUG_FILE=%.200s: expected h, p, r or %% after %%",
					 pattern);
	}
	return n < PATH_MAX ? 0 : error_set(EINVAL, "FERRY_DEBUG_FILE makes too long a path");
}

int log_open(struct log *log, uint32_t rank, enum log_level level, uint64_t subjects,
	     const char *file)
{
	char path[PATH_MAX] = "";
	int err;

	*log = (struct log){.subjects = subjects, .rank = rank};
	gethostname(log->host, sizeof(log->host) - 1);
	err = path_expand(log, file, path);
	if (err)
		return err;
	/* Ranks and groups may share a file, so each line is one appending write. */
	log->fd =
		*path ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666) : STDERR_FILENO;
	if (log->fd < 0)
		return error_set(EINVAL, "cannot open %.300s (FERRY_DEBUG_FILE): %s", path,
				 strerror(errno));
	log->level = level;
	if (log->level >= LOG_INFO || (log->level == LOG_VERSION && !rank))
		log_line(log, LOG_VERSION, LOG_ANY, "ferry %s", ferry_version());
	return 0;
}

void log_close(struct log *log)
{
	if (log->fd > STDERR_FILENO)
		close(log->fd);
	*log = (struct log){0};
}

static bool warned_before(const char *text)
{
	static uint32_t keys[64];
	uint32_t key = hash_text(1, text) | 1;

	for (size_t i = 0; i < sizeof(keys) / sizeof(*keys); i++) {
		uint32_t seen = 0;

		/* Relaxed: a key vouches for nothing else. */
		if (__atomic_compare_exchange_n(&keys[i], &seen, key, false, __ATOMIC_RELAXED,
						__ATOMIC_RELAXED) ||
		    seen == key)
			return seen;
	}
	return false;
}

static void line_write(const struct log *log, const char *label, const char *text)
{
	char line[TEXT_BYTES + 128];
	int n = snprintf(line, sizeof(line), "%s:%d [%u] FERRY %s %.*s\n", log->host, getpid(),
			 log->rank, label, TEXT_BYTES, text);

	/* A log that cannot be written has nowhere to say so. */
	(void)!TEMP_FAILURE_RETRY(write(log->fd, line, (size_t)n));
}

void log_line(const struct log *log, enum log_level level, enum log_subject subject,
	      const char *format, ...)
{
	static const char *const levels[] = {"", "VERSION", "WARN", "INFO", "TRACE"};
	char text[TEXT_BYTES];
	va_list args;

	if (level > log->level || (subject && !(log->subjects >> subject & 1)))
		return;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	if (level != LOG_WARN || !warned_before(text))
		line_write(log, levels[level], text);
}

void log_error(const struct log *log, bool always, const char *text)
{
	if (always || log->level >= LOG_WARN)
		line_write(log, "ERROR", text);
}
