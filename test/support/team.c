/* SPDX-License-Identifier: MIT */
#include "test/support/team.h"
#include <assert.h>
#include <dirent.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	MAX_RANKS = 128,
	NOTE_BYTES = 1024,
	/* Only tests of deadlines should reach one, however busy the machine is. */
	TIMEOUT_MS = 20000,
};

/* Shared by all ranks, even if they are processes. */
struct board {
	uint32_t arrivals[2], failed; /* before and after a drop */
	char failure[1024];
	char notes[MAX_RANKS][NOTE_BYTES];
};

bool team_on_gpu(void)
{
	const char *device = getenv("TEST_DEVICE");

	return device && !strcmp(device, "gpu");
}

uint64_t team_number(const char *variable, uint64_t fallback)
{
	const char *text = getenv(variable);

	return text && *text ? strtoull(text, NULL, 10) : fallback;
}

void *team_shared(size_t bytes)
{
	void *at = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	cr_assert(at != MAP_FAILED);
	return at;
}

const char *team_provider(void)
{
	const char *provider = getenv("TEST_PROVIDER");

	return provider ? provider : "tcp";
}

static _Noreturn void rank_leave(const struct rank *r)
{
	if (r->team->processes)
		_exit(0);
	pthread_exit(NULL);
}

void rank_fail(struct rank *r, const char *file, int line, const char *what, const char *detail)
{
	if (!__atomic_exchange_n(&r->board->failed, 1, __ATOMIC_ACQ_REL))
		snprintf(r->board->failure, sizeof(r->board->failure),
			 "%s:%d: rank %u of %u%s: %s: %s", file, line, r->id, r->ranks, r->note,
			 what, detail);
	rank_leave(r);
}

void rank_refused(struct rank *r, const char *file, int line, int err, int code, const char *words)
{
	char what[256];

	snprintf(what, sizeof(what), "expected %d and '%s', got %d", -code, words, err);
	if (err != -code || !strstr(ferry_last_error(), words))
		rank_fail(r, file, line, what, err ? ferry_last_error() : "success");
}

void rank_sleep_ms(uint32_t ms)
{
	usleep(ms * 1000);
}

void rank_meet(struct rank *r)
{
	uint32_t *arrivals = &r->board->arrivals[r->shrunk];

	assert(r->ranks);
	if (r->is_alone)
		return;
	rank_await(r, arrivals,
		   (__atomic_fetch_add(arrivals, 1, __ATOMIC_ACQ_REL) / r->ranks + 1) * r->ranks);
}

void rank_drop(struct rank *r, uint32_t dropped)
{
	if (r->id == dropped)
		rank_leave(r);
	r->id -= r->id > dropped;
	r->ranks--;
	r->shrunk = true;
}

int rank_outcome(struct rank *r, int err)
{
	stream_wait(r->stream);
	return err ? err : ferry_group_error(r->group);
}

void rank_pause(struct rank *r)
{
	if (__atomic_load_n(&r->board->failed, __ATOMIC_RELAXED))
		rank_leave(r);
	usleep(r->is_alone ? 1000 : 20 * r->ranks);
}

void rank_await(struct rank *r, const uint32_t *word, uint32_t value)
{
	while (__atomic_load_n(word, __ATOMIC_ACQUIRE) < value)
		rank_pause(r);
}

void rank_gather(struct rank *r, const void *mine, void *all, size_t bytes)
{
	CHECK(r, bytes <= NOTE_BYTES, "the board is too small");
	memcpy(r->board->notes[r->id], mine, bytes);
	rank_meet(r);
	for (uint32_t i = 0; i < r->ranks; i++)
		memcpy((char *)all + i * bytes, r->board->notes[i], bytes);
	rank_meet(r);
}

static int allgather(const void *mine, void *all, size_t bytes, void *r)
{
	rank_gather(r, mine, all, bytes);
	return 0;
}

struct ferry_opts rank_opts(struct rank *r)
{
	const struct team *t = r->team;

	return (struct ferry_opts){
		.size = sizeof(struct ferry_opts),
		.rank = r->id,
		.ranks = r->ranks,
		.device = r->stream ? FERRY_DEVICE_GPU(0) : FERRY_DEVICE_CPU,
		.allgather = allgather,
		.context = r,
		.provider = t->provider ? t->provider : team_provider(),
		.window_bytes = t->window_bytes,
		.timeout_ms =
			t->timeout_ms || getenv("FERRY_TIMEOUT_MS") ? t->timeout_ms : TIMEOUT_MS,
		.ranks_per_node = t->nodes ? MAX_RANKS : (t->per_node ? t->per_node : 2),
		.node = t->nodes ? t->nodes[r->id] : 0,
		.sms = t->sms,
		.masks = t->masks,
		.traps = t->traps,
		.signals = t->signals,
	};
}

void rank_regroup(struct rank *r)
{
	struct ferry_opts opts = rank_opts(r);

	ferry_group_destroy(r->group);
	OK(r, ferry_group_create(&opts, &r->group));
}

struct ferry_stats rank_stats(struct rank *r)
{
	struct ferry_stats stats = {.size = sizeof(stats)};

	OK(r, ferry_group_stats(r->group, &stats));
	return stats;
}

size_t heap_used(void)
{
#ifdef __SANITIZE_ADDRESS__ /* beside which this can crash */
	return 0;
#else
	const struct mallinfo2 heap = mallinfo2();

	return heap.uordblks + heap.hblkhd;
#endif
}

size_t rank_memory_used(struct rank *r)
{
	FILE *f = fopen("/proc/self/statm", "re");
	char line[256];

	CHECK(r, f && fgets(line, sizeof(line), f), "no statm");
	fclose(f);
	return strtoull(line, NULL, 10) * (size_t)getpagesize() + heap_used() +
	       stream_used_bytes(r->stream);
}

static void host_enter(struct rank *r, const char *hosts)
{
	struct ferry_opts opts = rank_opts(r);
	char path[256];
	int host;

	snprintf(path, sizeof(path), "%s/%u", hosts, (opts.node + r->id / opts.ranks_per_node) % 2);
	host = open(path, O_RDONLY | O_CLOEXEC);
	CHECK(r, host >= 0 && !setns(host, CLONE_NEWNET), path);
	close(host);
}

static void *rank_run(void *arg)
{
	struct rank *r = arg;
	struct ferry_opts opts;

	if (getenv("TEST_HOSTS"))
		host_enter(r, getenv("TEST_HOSTS"));
	r->stream = team_on_gpu() && !r->team->no_stream ? stream_open(0) : NULL;
	opts = rank_opts(r);
	if (!r->team->no_group)
		OK(r, ferry_group_create(&opts, &r->group));
	r->body(r);
	stream_wait(r->stream);
	rank_meet(r);
	ferry_group_destroy(r->group);
	stream_close(r->stream);
	return NULL;
}

static void process_prepare(void)
{
	struct rlimit files;

	/* Many ranks in one process need many sockets, and on a GPU a hardware queue each. */
	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
	setenv("FI_OFI_RXM_BUFFER_SIZE", "1024", 0);
}

void team_run(struct team team, void (*body)(struct rank *r))
{
	struct board *board = team_shared(sizeof(*board));
	uint32_t n = team.ranks ? team.ranks : 4;
	struct rank ranks[MAX_RANKS];
	pthread_t threads[MAX_RANKS] = {0};

	cr_assert(n <= MAX_RANKS);
	process_prepare();
	for (uint32_t i = 0; i < n; i++) {
		ranks[i] = (struct rank){
			.id = i, .ranks = n, .team = &team, .board = board, .body = body};
		if (!team.processes) {
			cr_assert_eq(pthread_create(&threads[i], NULL, rank_run, &ranks[i]), 0);
		} else if (!fork()) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			rank_run(&ranks[i]);
			_exit(0);
		}
	}
	for (uint32_t i = 0; i < n; i++) {
		int status = -1;

		if (team.processes)
			waitpid(-1, &status, 0);
		else
			status = pthread_join(threads[i], NULL);
		/* A failure may have left a rank stopped. */
		cr_assert(!team.mortal || !board->failed, "%s", board->failure);
		cr_assert(!status || (team.mortal && status == SIGKILL),
			  "a rank ended with status %#x %s", status, board->failure);
	}
	cr_assert(!board->failed, "%s", board->failure);
	munmap(board, sizeof(*board));
}

struct refusal {
	int code;
	const char *words;
};

static void create_refused(struct rank *r)
{
	const struct refusal *refusal = r->team->arg;
	struct ferry_opts opts = rank_opts(r);

	REFUSED(r, ferry_group_create(&opts, &r->group), refusal->code, refusal->words);
}

void team_refused(struct team team, int code, const char *words)
{
	team.no_group = true;
	team.arg = &(struct refusal){code, words};
	team_run(team, create_refused);
}

void settings_clear(void)
{
	for (char **entry = environ; *entry;) {
		char name[256];

		snprintf(name, sizeof(name), "%.*s", (int)strcspn(*entry, "="), *entry);
		entry = !strncmp(name, "FERRY_", 6) && !unsetenv(name) ? environ : entry + 1;
	}
	unsetenv("TEST_PROVIDER");
}

int folder_entries(const char *path)
{
	DIR *folder = opendir(path);
	int n = 0;

	cr_assert(folder);
	while (readdir(folder))
		n++;
	closedir(folder);
	return n;
}

int lines_count(const char *path, const char *words)
{
	FILE *file = path ? fopen(path, "re") : NULL;
	char line[2048];
	int n = 0;

	cr_assert(file);
	while (fgets(line, sizeof(line), file))
		n += !!strstr(line, words);
	fclose(file);
	return n;
}

void log_capture(void)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", memfd_create("log", 0));
	setenv("FERRY_DEBUG_FILE", path, 1);
}

const char *log_find(const char *words)
{
	static _Thread_local char found[1024];
	FILE *file = fopen(getenv("FERRY_DEBUG_FILE"), "re");
	char line[sizeof(found)];

	*found = 0;
	while (file && fgets(line, sizeof(line), file))
		if (strstr(line, words))
			memcpy(found, line, sizeof(found));
	if (file)
		fclose(file);
	return found;
}

int log_count(const char *words)
{
	return lines_count(getenv("FERRY_DEBUG_FILE"), words);
}
