/* SPDX-License-Identifier: MIT */
#include "test/support/crowd.h"
#include "test/support/fakes.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	PATH_BYTES = 128,
	JOIN_MS = 20000,
};

/* ---- The store. It has no lock, since its writers get killed. ---- */

static const char *path_of(const char *folder, const char *key, char path[PATH_BYTES])
{
	snprintf(path, PATH_BYTES, "%s/%s", folder, key);
	for (char *slash; (slash = strchr(path + strlen(folder) + 1, '/'));)
		*slash = '-';
	return path;
}

static int store_set(const char *key, const void *value, size_t bytes, void *folder)
{
	char path[PATH_BYTES], draft[PATH_BYTES];
	int file, err;

	snprintf(draft, sizeof(draft), "%s/%d", (const char *)folder, gettid());
	file = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
	err = write(file, value, bytes) != (ssize_t)bytes ||
	      rename(draft, path_of(folder, key, path));
	close(file);
	return err;
}

static int64_t store_get(const char *key, void *value, size_t bytes, void *folder)
{
	char path[PATH_BYTES];
	const int file = open(path_of(folder, key, path), O_RDONLY | O_CLOEXEC);
	int64_t length;

	if (file < 0)
		return errno == ENOENT ? 0 : -1;
	length = read(file, value, bytes) < 0 ? -1 : lseek(file, 0, SEEK_END);
	close(file);
	return length;
}

static void folder_remove(const char *path)
{
	DIR *folder = opendir(path);

	for (struct dirent *entry; folder && (entry = readdir(folder));)
		unlinkat(dirfd(folder), entry->d_name, 0);
	if (folder)
		closedir(folder);
	rmdir(path);
}

struct ferry_store crowd_store(const struct rank *r)
{
	struct crowd *c = crowd_of(r);

	return (struct ferry_store){sizeof(struct ferry_store), c->join_ms, store_set, store_get,
				    c->folder};
}

/* ---- Processes ---- */

static void nothing_do(struct rank *r)
{
	(void)r;
}

void crowd_run(struct team team, struct crowd crowd, size_t arg_bytes,
	       void (*keeper)(struct rank *r))
{
	struct crowd *c = team_shared(sizeof(*c) + arg_bytes);

	*c = crowd;
	c->founders = team.ranks;
	c->join_ms = c->join_ms ? c->join_ms : JOIN_MS;
	c->arg = crowd.arg ? memcpy(c + 1, crowd.arg, arg_bytes) : c + 1;
	strcpy(c->folder, "/tmp/ferry-store-XXXXXX"); /* NOLINT(*.strcpy) */
	cr_assert(mkdtemp(c->folder));
	setenv("FERRY_SOCKET_IFNAME", "lo", 1);
	/* libfabric keeps some files from its first use on. CUDA would not survive the forks. */
	if (!team_on_gpu())
		team_run((struct team){.ranks = 2, .per_node = 1}, nothing_do);
	team.ranks = 1;
	team.masks = team.processes = team.no_group = team.no_stream = true;
	team.arg = c;
	team_run(team, keeper);
	folder_remove(c->folder);
	munmap(c, sizeof(*c) + arg_bytes);
}

struct ferry_opts crowd_opts(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	opts.capacity = crowd_of(r)->capacity;
	opts.secret = CROWD_SECRET;
	return opts;
}

static void process_start(struct rank r, void (*body)(struct rank *r))
{
	struct crowd *c = crowd_of(&r);
	const pid_t pid = fork();
	int files;

	if (pid) {
		c->pids[r.id] = pid;
		return;
	}
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	r.stream = team_on_gpu() ? stream_open(0) : NULL;
	files = folder_entries("/proc/self/fd");
	if (!r.is_alone) {
		const struct ferry_opts opts = crowd_opts(&r);

		OK(&r, ferry_group_create(&opts, &r.group));
	}
	r.is_alone = true;
	r.ranks = c->capacity;
	body(&r);
	ferry_group_destroy(r.group);
	CHECK(&r, r.stream || folder_entries("/proc/self/fd") <= files, "a file is left open");
	CHECK(&r, !lines_count("/proc/self/maps", "memfd:ferry"), "a window is left mapped");
	_exit(0);
}

void crowd_found(struct rank *keeper, void (*body)(struct rank *r))
{
	struct rank r = *keeper;

	keeper->is_alone = true;
	r.ranks = crowd_of(keeper)->founders;
	for (r.id = 0; r.id < r.ranks; r.id++)
		process_start(r, body);
}

void crowd_start(struct rank *keeper, uint32_t rank, void (*body)(struct rank *r))
{
	struct rank r = *keeper;

	r.id = rank;
	r.ranks = crowd_of(keeper)->capacity;
	process_start(r, body);
}

static bool is_replaced(const struct crowd *c, pid_t pid)
{
	for (uint32_t rank = 0; rank < c->capacity; rank++)
		if (c->pids[rank] == pid)
			return false;
	return true;
}

void crowd_end(struct rank *keeper, pid_t pid, int signal)
{
	int status = -1;

	if (signal)
		kill(pid, signal);
	while (!waitpid(pid, &status, WNOHANG))
		rank_pause(keeper);
	/* cxi aborts at a peer that is closing, and nobody takes leave of a rank's earlier life. */
	if (fakes_are("cxi") && WTERMSIG(status) == SIGABRT && is_replaced(crowd_of(keeper), pid))
		return;
	CHECK(keeper, !status || status == signal, "a rank has crashed");
}

void crowd_pause(struct rank *keeper, uint32_t rank)
{
	siginfo_t end = {0};

	waitid(P_PID, (id_t)crowd_of(keeper)->pids[rank], &end, WEXITED | WNOHANG | WNOWAIT);
	rank_pause(keeper);
	CHECK(keeper, !end.si_status, "a rank has crashed");
}

int crowd_join(struct rank *r)
{
	const struct ferry_store store = crowd_store(r);
	struct ferry_opts opts = crowd_opts(r);

	return ferry_group_join(&opts, &store, &r->group);
}

int crowd_admit(struct rank *r, uint32_t rank_bits)
{
	const struct ferry_store store = crowd_store(r);
	uint32_t ranks[CROWD_PLACES], count = 0;

	for (uint32_t rank = 0; rank < CROWD_PLACES; rank++)
		if (rank_bits >> rank & 1)
			ranks[count++] = rank;
	return ferry_group_admit(r->group, &store, ranks, count);
}

uint32_t crowd_masked(struct rank *r)
{
	int32_t masked[CROWD_PLACES];
	uint32_t bits = 0;

	OK(r, ferry_mask_peek(r->group, masked));
	for (uint32_t rank = 0; rank < r->ranks; rank++)
		bits |= (uint32_t)masked[rank] << rank;
	return bits;
}
