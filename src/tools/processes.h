/* SPDX-License-Identifier: MIT */
/* The self-test's processes meet at the launcher's venue, or through MPI if it has none. */
#ifndef FERRY_TOOLS_PROCESSES_H
#define FERRY_TOOLS_PROCESSES_H

#include "tools/launcher.h"
#include <stddef.h>

/* Adds to `text` who has come, and who was turned away. */
int processes_meet(uint64_t timeout_ms, char *text, size_t bytes);

/* `all` has `bytes` for each process, and this one's are filled in. Only for the main thread. */
int processes_gather(void *all, size_t bytes);

/* Waits for all: a launcher may kill process 0, which prints, as soon as another has failed. */
int processes_part(void);

/* The MPI that ferry was built with, or "none". */
const char *processes_mpi(void);

#endif
