/* SPDX-License-Identifier: MIT */
/* Writes a rank's program, and runs it: as a kernel, or on a CPU with a thread for each coop. */
#ifndef FERRY_TEST_DEVICE_SCRIPT_H
#define FERRY_TEST_DEVICE_SCRIPT_H

#include "test/device/program.h"
#include "test/support/team.h"

struct script {
	struct rank *rank;
	struct stream *stream; /* its own, so that it can run beside the rank's calls */
	struct program program;
	struct step *lists; /* on the host */
	uint32_t *lengths;
	struct coop_thread *threads;
};

/* These two are collective: on a shared GPU, nobody may launch while another allocates or frees. */
void script_open(struct rank *r, struct script *s, enum ferry_coop coop, uint32_t coops,
		 uint32_t most_steps);
void script_close(struct script *s);

void script_add(struct script *s, uint32_t coop, struct step step);
#define STEP(s, coop, ...) script_add(s, coop, (struct step){.action = __VA_ARGS__})

void script_load(struct script *s);	     /* and empties the lists, for the next */
void script_start(struct script *s);	     /* what was loaded */
struct outcome script_end(struct script *s); /* waits, and gives the first coop's that is bad */

/* Loads, starts, ends, and checks that all went well. */
void script_run(struct script *s);
void script_check(struct script *s, struct outcome outcome);

/* Collective: a registered array, which is zeros on all ranks when it returns. */
char *array_of_zeros(struct rank *r, size_t bytes);

#endif
