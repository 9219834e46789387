/* SPDX-License-Identifier: MIT */
/* A rank's log. A zeroed one is silent. Any thread may write to it. */
#ifndef FERRY_UTIL_LOG_H
#define FERRY_UTIL_LOG_H

#include <stdbool.h>
#include <stdint.h>

/* Both are in the order of their setting's words. */
enum log_level {
	LOG_NONE,
	LOG_VERSION,
	LOG_WARN,
	LOG_INFO,
	LOG_TRACE,
};

enum log_subject {
	LOG_ANY,
	LOG_INIT,
	LOG_ENV,
	LOG_NET,
	LOG_TOPO,
	LOG_CALL,
};

struct log {
	enum log_level level;
	uint64_t subjects;
	uint32_t rank;
	int fd;
	char host[65];
};

/* `subjects` has a bit for each, and `file` is a pattern as in FERRY_DEBUG_FILE. */
int log_open(struct log *log, uint32_t rank, enum log_level level, uint64_t subjects,
	     const char *file);
void log_close(struct log *log);

__attribute__((format(printf, 4, 5))) void log_line(const struct log *log, enum log_level level,
						    enum log_subject subject, const char *format,
						    ...);

/* A failure. It is shown wherever warnings are, or `always`, however often its words have been. */
void log_error(const struct log *log, bool always, const char *text);

/* A process gives each warning once, however many groups it makes. */
#define log_warn(log, ...) log_line(log, LOG_WARN, LOG_ANY, __VA_ARGS__)
#define log_info(log, subject, ...) log_line(log, LOG_INFO, subject, __VA_ARGS__)

#endif
