/* SPDX-License-Identifier: MIT */
#include "tools/launcher.h"
#include "util/arith.h"
#include "util/error.h"
#include "util/hash.h"
#include "util/names.h"
#include <ferry.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	MAX_PROCESSES = FERRY_MAX_RANKS / 2,
	/* Below torchrun's defaults, Kubernetes' node ports and those that Linux hands out. */
	FIRST_PORT = 20000,
	PORTS = 9000,
};

/* All but the name are variables. */
struct kind {
	const char *name;
	const char *mark; /* only this launcher sets it */
	const char *rank, *count;
	const char *hosts;	 /* process 0 is on the first; NULL for a launcher of MPI's */
	const char *local_count; /* equals `count` if the job has one machine */
	const char *job[2];
};

/*
 * The innermost comes first: torchrun may run under mpirun, and either under srun. srun sets PMI's
 * variables too, and job scripts set torchrun's for whatever they may start.
 */
/* clang-format off */
static const struct kind kinds[] = {
	{"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE",
	 "MASTER_ADDR", "LOCAL_WORLD_SIZE", {"MASTER_PORT", "TORCHELASTIC_RUN_ID"}},
	{"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
	 .job = {"PMIX_NAMESPACE"}},
	{"mpiexec", "MPI_LOCALNRANKS", "PMI_RANK", .count = "PMI_SIZE"},
	{"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
	 "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE", {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
	{"PMI", "PMI_SIZE", "PMI_RANK", .count = "PMI_SIZE"},
	{"RANK and WORLD_SIZE", "RANK", "RANK", "WORLD_SIZE",
	 "MASTER_ADDR", "LOCAL_WORLD_SIZE", {"MASTER_PORT"}},
};
/* clang-format on */

struct launcher launcher = {.processes = 1, .locals = 1};

static const char *variable(const char *name)
{
	const char *text = NULL;

	if (name)
		text = getenv(name);
	return OR_DEFAULT(text, "");
}

int whole_number(const char *text, int most)
{
	const unsigned long number = strtoul(text, NULL, 10);

	if (!*text || text[strspn(text, "0123456789")] || number > (unsigned long)most)
		return -1;
	return (int)number;
}

/* Of a list as Slurm writes it, in which "a[07-09,12]b,c" starts with a07b. */
static void first_host(const char *list, char host[HOST_BYTES])
{
	while (*list && *list != ',') {
		const size_t plain = strcspn(list, "[,");

		text_add(host, HOST_BYTES, "%.*s", (int)plain, list);
		list += plain;
		if (*list != '[')
			continue;
		text_add(host, HOST_BYTES, "%.*s", (int)strcspn(list + 1, "-,]"), list + 1);
		list += strcspn(list, "]");
		list += strspn(list, "]");
	}
}

/* MASTER_PORT is torchrun's own, and the next port is often another job's. */
static int venue_find(const struct kind *kind, const struct venue *given)
{
	struct venue *venue = &launcher.venue;

	snprintf(launcher.job, sizeof(launcher.job), "%s %.100s %.100s", kind->name,
		 variable(kind->job[0]), variable(kind->job[1]));
	*venue = *given;
	if (!venue->port)
		venue->port = (uint16_t)(FIRST_PORT + hash_text(1, launcher.job) % PORTS);
	if (*venue->host || !kind->hosts)
		return 0;
	if (!strcmp(variable(kind->local_count), variable(kind->count)))
		first_host("127.0.0.1", venue->host);
	else
		first_host(variable(kind->hosts), venue->host);
	if (*venue->host)
		return 0;
	return error_set(EINVAL, "%s is %d, but %s names no host: --meet-host names process 0's",
			 kind->count, launcher.processes, kind->hosts);
}

static int kind_take(const struct kind *kind, const struct venue *given)
{
	const int processes = whole_number(variable(kind->count), MAX_PROCESSES);
	int process;

	if (processes < 1)
		return error_set(EINVAL, "%s=%.40s: expected from 1 to %d processes", kind->count,
				 variable(kind->count), MAX_PROCESSES);
	process = whole_number(variable(kind->rank), processes - 1);
	if (process < 0)
		return error_set(EINVAL, "%s=%.40s: expected a number below %s, which is %d",
				 kind->rank, variable(kind->rank), kind->count, processes);
	launcher.name = kind->name;
	launcher.count_variable = kind->count;
	launcher.process = process;
	launcher.processes = processes;
	return venue_find(kind, given);
}

/* A process that has a number, under a launcher that is not known here, must not pass alone. */
static int alone_check(void)
{
	static const char *const ranks[] = {
		"RANK",	  "OMPI_COMM_WORLD_RANK", "PMIX_RANK",	 "PMI_RANK",
		"PMI_ID", "PALS_RANKID",	  "SLURM_PROCID"};

	for (size_t i = 0; i < ARRAY_LENGTH(ranks); i++)
		if (whole_number(variable(ranks[i]), INT_MAX) > 0)
			return error_set(
				EINVAL,
				"%s is %.40s, but no variable tells of other processes: set "
				"RANK, WORLD_SIZE and MASTER_ADDR, or unset it to run alone",
				ranks[i], variable(ranks[i]));
	return 0;
}

/* A launcher that has started one process may itself be one of several. */
int launcher_read(const struct venue *given)
{
	for (const struct kind *kind = kinds; kind < kinds + ARRAY_LENGTH(kinds); kind++) {
		const char *count = variable(kind->count);

		if (getenv(kind->mark) && *count && strcmp(count, "1") != 0)
			return kind_take(kind, given);
	}
	return alone_check();
}
