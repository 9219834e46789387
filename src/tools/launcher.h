/* SPDX-License-Identifier: MIT */
/* What started this process, as its variables tell. */
#ifndef FERRY_TOOLS_LAUNCHER_H
#define FERRY_TOOLS_LAUNCHER_H

#include <stdbool.h>
#include <stdint.h>

enum {
	HOST_BYTES = 256,
	JOB_BYTES = 256,
};

/* Where process 0 listens for the others. */
struct venue {
	char host[HOST_BYTES]; /* empty if they meet through MPI */
	uint16_t port;
};

extern struct launcher {
	const char *name, *count_variable; /* NULL if the process is alone */
	int process, processes;
	struct venue venue;
	char job[JOB_BYTES]; /* the same in all its processes, and in no other job's on that host */

	/* Known once they have met. */
	int local, locals; /* among the processes of this host */
	int gpus;	   /* 0 for CPU ranks */
} launcher;

/* The parts of `given` that are not zero replace the launcher's own. */
int launcher_read(const struct venue *given);

/* Reads decimal digits, and nothing else. Returns -1 if it cannot, or they exceed `most`. */
int whole_number(const char *text, int most);

#endif
