/* SPDX-License-Identifier: MIT */
/*
 * Runs a test's body once for each rank, as threads or as processes. The ranks are CPU ranks, or
 * share GPU 0 if TEST_DEVICE=gpu. TEST_HOSTS may name a folder of network namespaces, 0 and 1,
 * which the nodes then take in turn.
 */
#ifndef FERRY_TEST_SUPPORT_TEAM_H
#define FERRY_TEST_SUPPORT_TEAM_H

#include "check/exchange.h"
#include <criterion/criterion.h>

#define LENGTH(array) (sizeof(array) / sizeof(*(array)))

/* Zero gives 4 ranks, in nodes of 2, over TEST_PROVIDER or else tcp. */
struct team {
	uint32_t ranks, per_node;
	const uint32_t *nodes; /* [ranks] labels, instead of `per_node` */
	const char *provider;
	uint64_t window_bytes;
	uint32_t timeout_ms, sms, signals;
	bool masks, traps;
	bool processes;
	bool mortal;	/* one of them may be killed */
	bool no_group;	/* the body creates its own */
	bool no_stream; /* nor has it a GPU, which its children could then not use */
	const void *arg;
};

struct rank {
	uint32_t id, ranks;
	const struct team *team;
	struct board *board;
	struct ferry_group *group;
	struct stream *stream;
	bool shrunk;
	bool is_alone; /* it meets nobody, since ranks come and go: see crowd.h */
	void (*body)(struct rank *r);
	char note[96]; /* goes into the message of a failure */
};

bool team_on_gpu(void);
uint64_t team_number(const char *variable, uint64_t fallback);
void *team_shared(size_t bytes); /* zeros, which ranks share even if they are processes */
const char *team_provider(void);
void team_run(struct team team, void (*body)(struct rank *r));

/* Create fails on every rank, with -code and these words. */
void team_refused(struct team team, int code, const char *words);

/* Drops the FERRY_ variables and the provider that the tests were started with. */
void settings_clear(void);

int folder_entries(const char *path);
int lines_count(const char *path, const char *words); /* those that have these words */

/* Sends ferry's log to a file, and counts its lines that have these words. */
void log_capture(void);
int log_count(const char *words);
const char *log_find(const char *words); /* the last such line, or "" */

struct ferry_opts rank_opts(struct rank *r);
struct ferry_stats rank_stats(struct rank *r);
void rank_gather(struct rank *r, const void *mine, void *all, size_t bytes);
void rank_meet(struct rank *r);
void rank_sleep_ms(uint32_t ms);

/* What is allocated, not what is resident: providers take long to touch all of their pools. */
size_t rank_memory_used(struct rank *r);
size_t heap_used(void);

/* One turn of a wait for other ranks. It ends this one if any has failed. */
void rank_pause(struct rank *r);

/* Waits until a word that the ranks share has reached a value, unless a rank has failed. */
void rank_await(struct rank *r, const uint32_t *word, uint32_t value);

/* The rest go on as a smaller team, and the one that they drop ends here. */
void rank_drop(struct rank *r, uint32_t dropped);

/* Collective: destroys the rank's group, and creates another. */
void rank_regroup(struct rank *r);

/* How a call that returned `err` ended, on either device. */
int rank_outcome(struct rank *r, int err);

/* Criterion's assertions are for the test's own thread. These fail the test from any rank. */
_Noreturn void rank_fail(struct rank *r, const char *file, int line, const char *what,
			 const char *detail);
void rank_refused(struct rank *r, const char *file, int line, int err, int code, const char *words);

#define CHECK(r, holds, detail)                                                                    \
	((holds) ? (void)0 : rank_fail(r, __FILE__, __LINE__, #holds, detail))
#define OK(r, call) CHECK(r, (call) == 0, ferry_last_error())

/* The call returns -code, and its message has these words. */
#define REFUSED(r, call, code, words) rank_refused(r, __FILE__, __LINE__, call, code, words)

/* Creates with one option changed on rank 2, or on all ranks. */
#define BAD_CREATE(everyone, field, value, code, words)                                            \
	do {                                                                                       \
		struct ferry_opts bad = opts;                                                      \
                                                                                                   \
		if ((everyone) || r->id == 2)                                                      \
			bad.field = (value);                                                       \
		REFUSED(r, ferry_group_create(&bad, &r->group), code, words);                      \
	} while (0)

#endif
