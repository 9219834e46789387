/* SPDX-License-Identifier: MIT */
/* The FERRY_ variables. One table feeds their parsing, their help and the ranks' comparison. */
#ifndef FERRY_CONFIG_SETTINGS_H
#define FERRY_CONFIG_SETTINGS_H

#include "util/log.h"
#include <ferry.h>

enum setting_id {
	/* These must be the same on all ranks. */
	SET_PROVIDER,
	SET_SIGNAL,
	SET_GDR,
	SET_P2P_DISABLE,
	SET_RANKS_PER_NODE,
	SET_WINDOW_BYTES,
	SET_COMBINE,
	COMMON_SETTINGS,

	SET_NIC = COMMON_SETTINGS,
	SET_SOCKET_IFNAME,
	SET_GDR_FLUSH,
	SET_TOPO_FILE,
	SET_PROXY_CPUS,
	SET_TIMEOUT_MS,
	SET_SMS,
	SET_CHECK_POINTERS,
	SET_PROFILE,
	SET_DEBUG,
	SET_DEBUG_SUBSYS,
	SET_DEBUG_FILE,
	SETTINGS,
};

/* A word's number is its place among the setting's words. */
enum choice {
	CHOICE_OFF,
	CHOICE_ON,
	CHOICE_AUTO,
};

enum signal_way {
	SIGNAL_BY_BEST,
	SIGNAL_BY_IMMEDIATE,
	SIGNAL_BY_MESSAGE,
};

enum combine_way {
	COMBINE_BY_NODES,
	COMBINE_IN_FP8,
	COMBINE_AS_NCCL,
};

enum {
	WORD_BYTES = 32, /* holds the text of any common setting */
	SETTING_BYTES = 1024,
};

struct settings {
	uint64_t number[SETTINGS];	    /* 0 if the text is empty */
	char text[SETTINGS][SETTING_BYTES]; /* tidied, so that equal values have equal texts */
	uint32_t
		mirrored_nodes; /* no variable has it, and only a benchmark sets it: see mirror.h */
};

struct setting {
	const char *name, *fallback, *help;
	/* Tidies `text` and gives its number, or returns false. */
	bool (*parse)(const struct setting *setting, char *text, uint64_t *number);
	const char *expected;
	const char *words; /* '|' parts the values, and commas each value's spellings */
	uint64_t most;
};

extern const struct setting setting_table[SETTINGS];

/* Takes each setting from `opts`, which may be NULL, else from its variable, else the default. */
int settings_read(struct settings *s, const struct ferry_opts *opts);
int settings_put(struct settings *s, enum setting_id id, const char *text);

int settings_open_log(const struct settings *s, uint32_t rank, struct log *log);

/* Logs what was set, and warns of FERRY_ variables that are no settings. */
void settings_report(const struct settings *s, const struct log *log);

#endif
