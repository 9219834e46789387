/* SPDX-License-Identifier: MIT */
#include "tools/processes.h"
#include "check/job.h"
#include "tools/rendezvous.h"
#include "util/error.h"
#include "util/names.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MEET_WITHOUT_MPI "name process 0's host with --meet-host"

static struct rendezvous rendezvous;

#if HAVE_MPI
#include <mpi.h>

static int mpi_meet(void)
{
	int threads, processes;

	MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &threads);
	MPI_Comm_size(MPI_COMM_WORLD, &processes);
	if (processes == launcher.processes)
		return MPI_Comm_rank(MPI_COMM_WORLD, &launcher.process);
	return error_set(EINVAL,
			 "%s is %d, but MPI sees %d: use the launcher of the MPI that ferry was "
			 "built with, or " MEET_WITHOUT_MPI,
			 launcher.count_variable, launcher.processes, processes);
}

static int mpi_gather(void *all, size_t bytes)
{
	if (MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD))
		return error_set(ECOMM, "MPI_Allgather has failed");
	return 0;
}

static void mpi_part(void)
{
	MPI_Finalize();
}

const char *processes_mpi(void)
{
	static char text[MPI_MAX_LIBRARY_VERSION_STRING];
	int length;

	MPI_Get_library_version(text, &length);
	return text;
}
#else
static int mpi_meet(void)
{
	return error_set(ENOSYS,
			 "%s is %d, but this ferry was built without MPI: use srun or torchrun, "
			 "or " MEET_WITHOUT_MPI,
			 launcher.count_variable, launcher.processes);
}

static int mpi_gather(void *all, size_t bytes)
{
	(void)all, (void)bytes;
	return mpi_meet();
}

static void mpi_part(void)
{
}

const char *processes_mpi(void)
{
	return "none";
}
#endif

static bool by_mpi(void)
{
	return launcher.processes > 1 && !*launcher.venue.host;
}

int processes_gather(void *all, size_t bytes)
{
	if (launcher.processes == 1)
		return 0;
	if (by_mpi())
		return mpi_gather(all, bytes);
	return rendezvous_gather(&rendezvous, all, bytes);
}

static int locals_count(void)
{
	char(*hosts)[HOST_BYTES] = host_alloc(sizeof(*hosts) * (size_t)launcher.processes);
	int err;

	gethostname(hosts[launcher.process], sizeof(*hosts) - 1);
	err = processes_gather(hosts, sizeof(*hosts));
	launcher.locals = 0;
	for (int i = 0; i < launcher.processes; i++) {
		if (i == launcher.process)
			launcher.local = launcher.locals;
		if (!memcmp(hosts[i], hosts[launcher.process], sizeof(*hosts)))
			launcher.locals++;
	}
	free(hosts);
	return err;
}

int processes_meet(uint64_t timeout_ms, char *text, size_t bytes)
{
	int err = by_mpi() ? mpi_meet() : rendezvous_open(&rendezvous, timeout_ms);

	if (!err)
		err = locals_count();
	if (err)
		text_add(text, bytes, "%s", ferry_last_error());
	else
		text_add(text, bytes, "%d processes of %s met ", launcher.processes, launcher.name);
	if (!err && by_mpi())
		text_add(text, bytes, "through MPI");
	else if (!err)
		text_add(text, bytes, "at %s port %u", launcher.venue.host, launcher.venue.port);
	if (rendezvous.strangers)
		text_add(text, bytes, "; other callers turned away: %u, the last from %s",
			 rendezvous.strangers, rendezvous.stranger);
	return err;
}

int processes_part(void)
{
	char *all = host_alloc((size_t)launcher.processes);
	int err = processes_gather(all, 1);

	free(all);
	if (!err && by_mpi())
		mpi_part();
	return err;
}
