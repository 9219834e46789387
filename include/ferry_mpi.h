/* SPDX-License-Identifier: MIT */
/* Makes a group from an MPI communicator. Inline, so that libferry itself needs no MPI. */
#ifndef FERRY_MPI_H
#define FERRY_MPI_H

#include <ferry.h>
#include <mpi.h>
#include <string.h>

static inline int ferry_mpi_allgather(const void *mine, void *all, size_t bytes, void *comm)
{
	return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE,
			     *(MPI_Comm *)comm) != MPI_SUCCESS;
}

/* ferry_group_create() with the rank, size and all-gather of `comm`. `opts` may be NULL. */
static inline int ferry_group_create_mpi(MPI_Comm comm, const struct ferry_opts *opts,
					 struct ferry_group **group)
{
	struct ferry_opts filled;
	int rank = 0, ranks = 0;

	memset(&filled, 0, sizeof(filled));
	if (opts)
		filled = *opts;
	MPI_Comm_rank(comm, &rank);
	MPI_Comm_size(comm, &ranks);
	filled.size = sizeof(filled);
	filled.rank = (uint32_t)rank;
	filled.ranks = (uint32_t)ranks;
	filled.allgather = ferry_mpi_allgather;
	filled.context = &comm;
	return ferry_group_create(&filled, group);
}

#endif
