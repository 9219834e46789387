/* SPDX-License-Identifier: MIT */
#include "config/settings.h"
#include "util/arith.h"
#include "util/cpus.h"
#include "util/error.h"
#include "util/names.h"
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SWITCH "off,0,no,false|on,1,yes,true"

static bool parse_path(const struct setting *setting, char *text, uint64_t *number)
{
	(void)setting, (void)text, (void)number;
	return true;
}

static bool parse_name(const struct setting *setting, char *text, uint64_t *number)
{
	(void)setting, (void)number;
	return strlen(text) < WORD_BYTES;
}

static bool parse_filter(const struct setting *setting, char *text, uint64_t *number)
{
	(void)setting, (void)number;
	return names_valid(text);
}

static bool parse_cpus(const struct setting *setting, char *text, uint64_t *number)
{
	hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
	bool valid = cpus && cpus_parse(text, cpus);

	(void)setting, (void)number;
	hwloc_bitmap_free(cpus);
	return valid;
}

/*
 * The bits by which a unit such as "k", "mb" or "gib" shifts a number, or -1. A setting's `words`
 * are the letters of its units, each 1024 of the one before.
 */
static int unit_shift(const char *letters, const char *unit)
{
	const char *letter;

	if (!*unit)
		return 0;
	if (*unit == ' ')
		unit++;
	letter = letters && *unit ? strchr(letters, *unit) : NULL;
	if (!letter || !names_have(",b,ib", unit + 1, strlen(unit + 1)))
		return -1;
	return 10 * (int)(letter - letters + 1);
}

static bool parse_number(const struct setting *setting, char *text, uint64_t *number)
{
	char *unit;
	uint64_t count = strtoull(text, &unit, 10);
	int shift = unit_shift(setting->words, unit);

	if (!isdigit((unsigned char)*text) || shift < 0 || !count || count > setting->most >> shift)
		return false;
	*number = count << shift;
	snprintf(text, SETTING_BYTES, "%" PRIu64, *number);
	return true;
}

/* The value that has this spelling, or NULL. */
static const char *word_find(const char *words, const char *word, size_t length, uint64_t *place)
{
	for (*place = 0; !names_have(words, word, length); ++*place) {
		words = strchr(words, '|');
		if (!words)
			return NULL;
		words++;
	}
	return words;
}

static bool parse_word(const struct setting *setting, char *text, uint64_t *number)
{
	const char *value = word_find(setting->words, text, strlen(text), number);

	if (value)
		snprintf(text, SETTING_BYTES, "%.*s", (int)strcspn(value, ",|"), value);
	return value;
}

/* Gives a bit for each word of a list. The first word stands for all, and ^ for the others. */
static bool parse_words(const struct setting *setting, char *text, uint64_t *number)
{
	const bool others = *text == '^';
	const char *word = others ? text + 1 : text;
	uint64_t place;

	for (size_t n;; word += n + 1) {
		n = strcspn(word, ",");
		if (!word_find(setting->words, word, n, &place))
			return false;
		*number |= place ? UINT64_C(1) << place : UINT64_MAX;
		if (!word[n])
			break;
	}
	if (others)
		*number = ~*number;
	return true;
}

/* clang-format off */
const struct setting setting_table[SETTINGS] = {
	[SET_PROVIDER] = {"FERRY_PROVIDER", "",
		"The libfabric provider between nodes. Unset: cxi, efa or verbs, else tcp.",
		parse_name, "a provider's name, such as cxi, efa, verbs or tcp", NULL, 0},
	[SET_SIGNAL] = {"FERRY_SIGNAL", "auto",
		"How a write is announced: by its immediate, or by a message once it is delivered.",
		parse_word, "auto, immediate or message",
		"auto|immediate,writedata|message,delivery", 0},
	[SET_GDR] = {"FERRY_GDR", "auto",
		"Whether NICs read and write GPU memory. With on, create fails if they cannot.",
		parse_word, "auto, on or off", SWITCH "|auto", 0},
	[SET_P2P_DISABLE] = {"FERRY_P2P_DISABLE", "off",
		"Makes each rank a node, so that no rank maps another's memory.",
		parse_word, "on or off", SWITCH, 0},
	[SET_RANKS_PER_NODE] = {"FERRY_RANKS_PER_NODE", "",
		"Splits a machine into nodes of this many ranks. Unset: a machine is a node.",
		parse_number, "a whole number from 1 to 2048", NULL, FERRY_MAX_RANKS},
	[SET_WINDOW_BYTES] = {"FERRY_WINDOW_BYTES", "",
		"A rank's memory budget. Unset: 256M, or what the announced shape needs.",
		parse_number, "a whole number of bytes, which may end in K, M or G, up to 1024G",
		"kmg", UINT64_C(1) << 40},
	[SET_COMBINE] = {"FERRY_COMBINE", "nodes",
		"How sums travel if a combine does not say: fp8 loses bits, and nccl gives NCCL EP's.",
		parse_word, "nodes, fp8 or nccl", "nodes|fp8|nccl", 0},
	[SET_NIC] = {"FERRY_NIC", "",
		"The NICs that may be used. Unset: all.",
		parse_filter, "names parted by commas, which ^, = or ^= may precede", NULL, 0},
	[SET_SOCKET_IFNAME] = {"FERRY_SOCKET_IFNAME", "",
		"The interfaces that tcp may use. Unset: the first that leads to other machines.",
		parse_filter, "names parted by commas, which ^, = or ^= may precede", NULL, 0},
	[SET_GDR_FLUSH] = {"FERRY_GDR_FLUSH", "auto",
		"Whether the proxy reads from the GPU before it tells a kernel of a write.",
		parse_word, "auto, on or off", SWITCH "|auto", 0},
	[SET_TOPO_FILE] = {"FERRY_TOPO_FILE", "",
		"An hwloc XML file that describes the machine. Unset: hwloc looks for itself.",
		parse_path, "a path", NULL, 0},
	[SET_PROXY_CPUS] = {"FERRY_PROXY_CPUS", "",
		"The CPUs for proxy threads. Unset: those of the thread that creates the group.",
		parse_cpus, "CPU numbers up to 9999, as in 0-3,8", NULL, 0},
	[SET_TIMEOUT_MS] = {"FERRY_TIMEOUT_MS", "100000",
		"The deadline of each wait.",
		parse_number, "a whole number from 1 to 4294967295", NULL, UINT32_MAX},
	[SET_SMS] = {"FERRY_SMS", "",
		"The SMs that a call may hold, or a CPU rank's threads. Unset: up to half, or one thread.",
		parse_number, "a whole number from 1 to 4294967295", NULL, UINT32_MAX},
	[SET_CHECK_POINTERS] = {"FERRY_CHECK_POINTERS", "off",
		"Refuses a call whose arrays are not in memory that the rank can reach. Slower.",
		parse_word, "on or off", SWITCH, 0},
	[SET_PROFILE] = {"FERRY_PROFILE", "",
		"A folder for each rank's profile, which ferry_report reads. Unset: none is kept.",
		parse_path, "a path", NULL, 0},
	[SET_DEBUG] = {"FERRY_DEBUG", "warn",
		"How much to log: info adds what create chose, and trace each call.",
		parse_word, "none, version, warn, info or trace",
		"none,off,0|version|warn|info|trace", 0},
	[SET_DEBUG_SUBSYS] = {"FERRY_DEBUG_SUBSYS", "all",
		"The subjects of info and trace lines.",
		parse_words, "a list of all, init, env, net, topo or call, which ^ may precede",
		"all|init|env|net|topo,graph|call,coll", 0},
	[SET_DEBUG_FILE] = {"FERRY_DEBUG_FILE", "",
		"The log's file, with %h for the host, %p the process, %r the rank. Unset: stderr.",
		parse_path, "a path", NULL, 0},
};
/* clang-format on */

/* Drops spaces at the ends. Other than in a path, also those beside punctuation, and case. */
static void text_tidy(char *to, const char *from, bool path)
{
	size_t n = 0;

	for (; *from; from++) {
		bool space = isspace((unsigned char)*from);

		if (space && (!n || (!path && !(isalnum((unsigned char)to[n - 1]) &&
						isalnum((unsigned char)from[1])))))
			continue;
		to[n++] = (char)(path ? *from : tolower((unsigned char)*from));
	}
	while (n && isspace((unsigned char)to[n - 1]))
		n--;
	to[n] = 0;
}

int settings_put(struct settings *s, enum setting_id id, const char *text)
{
	const struct setting *setting = &setting_table[id];
	char *tidy = s->text[id];

	if (strlen(text) >= SETTING_BYTES)
		return error_set(EINVAL, "%s is too long: the limit is %d characters",
				 setting->name, SETTING_BYTES - 1);
	text_tidy(tidy, text, setting->parse == parse_path);
	if (!*tidy)
		text_tidy(tidy, setting->fallback, false);
	s->number[id] = 0;
	if (*tidy && !setting->parse(setting, tidy, &s->number[id]))
		return error_set(EINVAL, "%s=%.200s: expected %s", setting->name, text,
				 setting->expected);
	return 0;
}

int settings_read(struct settings *s, const struct ferry_opts *opts)
{
	const struct ferry_opts o = opts ? *opts : (struct ferry_opts){0};
	const uint64_t given[SETTINGS] = {[SET_RANKS_PER_NODE] = o.ranks_per_node,
					  [SET_WINDOW_BYTES] = o.window_bytes,
					  [SET_TIMEOUT_MS] = o.timeout_ms,
					  [SET_SMS] = o.sms};
	int err = 0;

	s->mirrored_nodes = 0;
	for (enum setting_id id = 0; !err && id < SETTINGS; id++) {
		const char *text = getenv(setting_table[id].name);
		char number[24];

		snprintf(number, sizeof(number), "%" PRIu64, given[id]);
		if (given[id])
			text = number;
		if (id == SET_PROVIDER && o.provider)
			text = o.provider;
		err = settings_put(s, id, OR_DEFAULT(text, ""));
	}
	return err;
}

/* Logs a variable whose name is the first `length` characters of `entry`. */
static void variable_report(const struct settings *s, const struct log *log, const char *entry,
			    size_t length)
{
	enum setting_id nearest = 0;
	size_t least = SIZE_MAX;
	const char *name;

	for (enum setting_id id = 0; id < SETTINGS; id++) {
		size_t distance = names_distance(entry, length, setting_table[id].name);

		if (distance < least) {
			least = distance;
			nearest = id;
		}
	}
	name = setting_table[nearest].name;
	if (!least && !strncmp(entry, name, length))
		log_info(log, LOG_ENV, "%s is %s", name, s->text[nearest]);
	else if (least <= 4)
		log_warn(log, "%.*s is no setting, and is ignored: did you mean %s?", (int)length,
			 entry, name);
	else
		log_warn(log, "%.*s is no setting, and is ignored: ferry_info --env lists them",
			 (int)length, entry);
}

void settings_report(const struct settings *s, const struct log *log)
{
	for (char **entry = environ; entry && *entry; entry++)
		if (!strncasecmp(*entry, "FERRY_", 6))
			variable_report(s, log, *entry, strcspn(*entry, "="));
}

int settings_open_log(const struct settings *s, uint32_t rank, struct log *log)
{
	return log_open(log, rank, (enum log_level)s->number[SET_DEBUG],
			s->number[SET_DEBUG_SUBSYS], s->text[SET_DEBUG_FILE]);
}
