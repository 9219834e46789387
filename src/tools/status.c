/* SPDX-License-Identifier: MIT */
/* ferry_info --status: reads what this user's ranks show of themselves. */
#include "proto/status.h"
#include "health/describe.h"
#include "tools/info.h"
#include "tools/print.h"
#include "util/clock.h"
#include "util/names.h"
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	SILENT_MS = 1000 /* ten of the longest ticks */
};

struct sighting {
	struct status s;
	long pid;
};

/* A read may meet a write, so it counts once it can be repeated. */
static bool status_read(const char *path, struct status *s)
{
	static const char wanted[] = "/memfd:" STATUS_NAME " (deleted)";
	char target[sizeof(wanted) + 1] = "";
	struct stat about;
	struct status again;
	bool same = false;
	int file;

	if (readlink(path, target, sizeof(wanted)) < 0 || strcmp(target, wanted) != 0 ||
	    (file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0)
		return false;
	for (int tries = 0; !same && tries < 9 && !fstat(file, &about) && about.st_uid == geteuid();
	     tries++)
		same = pread(file, s, sizeof(*s), 0) == sizeof(*s) &&
		       pread(file, &again, sizeof(*s), 0) == sizeof(*s) &&
		       !memcmp((char *)s, (char *)&again, sizeof(*s));
	close(file);
	return same && s->format == STATUS_FORMAT &&
	       (s->code == FAULT_NONE || fault_is_wait(s->code));
}

static int by_group_and_rank(const void *left, const void *right)
{
	const struct sighting *a = left, *b = right;

	if (a->s.group != b->s.group)
		return a->s.group < b->s.group ? -1 : 1;
	return a->s.rank != b->s.rank ? (int)a->s.rank - (int)b->s.rank : (int)(a->pid - b->pid);
}

static bool is_stopped(const struct status *s)
{
	return (int64_t)(clock_ns() - s->tick_ns) > (int64_t)(SILENT_MS * NS_PER_MS);
}

static void masks_print(const struct status *s)
{
	char ranks[FERRY_MAX_RANKS * sizeof(" 2047")] = "";
	uint32_t count = 0;

	for (uint32_t rank = 0; rank < FERRY_MAX_RANKS; rank++)
		if (s->masked[rank / 64] >> rank % 64 & 1)
			text_add(ranks, sizeof(ranks), "%s%u", count++ ? " " : "", rank);
	if (count) {
		print_number("ranks_masked", count);
		print_text("masked", "%s", ranks);
	}
	if (s->lapses)
		print_number("lapses", (double)s->lapses);
}

static void rank_print(const struct sighting *at)
{
	const struct status *s = &at->s;

	print_record("rank");
	print_number("rank", s->rank);
	print_number("pid", (double)at->pid);
	print_number("step", (double)s->step);
	print_text("state", "%s",
		   is_stopped(s)
			   ? "stopped"
			   : (*s->failure ? "failed" : (s->code ? "waiting" : "not waiting")));
	if (*s->failure)
		print_text("error", "%.*s", ERROR_BYTES, s->failure);
	if (s->code) {
		print_number("for_rank", s->awaited);
		print_text("to", "%s", wait_names[s->code]);
		print_number("seconds", round((double)s->waited_ns / NS_PER_MS) / 1000);
	}
	if (s->code && s->others)
		print_number("other_ranks_awaited", s->others);
	masks_print(s);
	if (s->writes) {
		print_number("writes", (double)s->writes);
		print_number("wire_bytes", (double)s->wire_bytes);
	}
	print_close();
}

/* The wait that is nearest to its cause speaks for the group. */
static void result_print(const struct sighting *first, const struct sighting *end)
{
	const struct status *best = NULL;

	for (const struct sighting *at = first; at < end; at++) {
		const struct status *s = &at->s;

		if (s->code && !is_stopped(s) &&
		    (!best || s->depth < best->depth ||
		     (s->depth == best->depth && s->waited_ns > best->waited_ns)))
			best = s;
	}
	if (!best)
		return;
	if (best->depth == HEARTBEAT_DEPTH)
		print_text("cause",
			   "the ranks wait for each other, as when they make different calls");
	else if (best->depth && best->silent_ns < SILENT_MS * NS_PER_MS)
		print_text("cause", "rank %u waits too: ask on host %.64s", best->awaited,
			   best->host);
	else
		print_text("cause", "rank %u on host %.64s %s", best->awaited, best->host,
			   best->silent_ns < SILENT_MS * NS_PER_MS ? "is late" : "does not answer");
}

static void group_print(const struct sighting *first, const struct sighting *end)
{
	print_record("group");
	print_text("group", "%016" PRIx64, first->s.group);
	print_number("size", first->s.ranks);
	result_print(first, end);
	print_list("ranks");
	/* A child that was forked has its parent's file too. */
	for (const struct sighting *at = first; at < end; at++)
		if (at == first || at->s.rank != at[-1].s.rank)
			rank_print(at);
	print_close();
	print_close();
}

int status_show(void)
{
	struct sighting *all = NULL, one;
	glob_t files = {0};
	size_t n = 0;

	glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &files);
	for (size_t i = 0; i < files.gl_pathc; i++) {
		struct sighting *more;

		if (!status_read(files.gl_pathv[i], &one.s) ||
		    !(more = realloc(all, (n + 1) * sizeof(*all))))
			continue;
		one.pid = strtol(files.gl_pathv[i] + strlen("/proc/"), NULL, 10);
		all = more;
		all[n++] = one;
	}
	globfree(&files);
	if (n)
		qsort(all, n, sizeof(*all), by_group_and_rank);
	else
		print_text("note", "this user has no live group on this machine");
	print_list("groups");
	for (size_t first = 0, end = 0; first < n; first = end) {
		while (end < n && all[end].s.group == all[first].s.group)
			end++;
		group_print(all + first, all + end);
	}
	free(all);
	return 0;
}
