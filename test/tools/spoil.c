/* SPDX-License-Identifier: MIT */
/* Linked into ferry_perf, for CPU ranks: flips one bit of the results of whichever SPOIL names. */
#include "tools/burst.h"
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

/* The linker's names for a function and for what replaces it. */
#define WRAP(name)                                                                                 \
	__typeof__(name) real_##name __asm__("__real_" #name), wrap_##name __asm__("__wrap_" #name)

WRAP(ferry_combine);
WRAP(MPI_Alltoallv);
WRAP(burst_check);

static void spoil(const char *name, void *rows, size_t at)
{
	const char *chosen = getenv("SPOIL");

	if (chosen && !strcmp(chosen, name))
		((uint8_t *)rows)[at] ^= 1;
}

int wrap_ferry_combine(struct ferry_group *group, const struct ferry_route *route,
		       const struct ferry_combine *args, void *stream, uint32_t *call)
{
	int err = real_ferry_combine(group, route, args, stream, call);

	spoil("ferry", args->out, 2 * route->tokens * args->hidden - 2);
	return err;
}

int wrap_MPI_Alltoallv(const void *from, const int *sent, const int *sent_at,
		       MPI_Datatype sent_type, void *to, const int *got, const int *got_at,
		       MPI_Datatype got_type, MPI_Comm comm)
{
	int err =
		real_MPI_Alltoallv(from, sent, sent_at, sent_type, to, got, got_at, got_type, comm);

	spoil("mpi", to, 5);
	return err;
}

int wrap_burst_check(const struct burst *b)
{
	spoil("raw", own_net_buffers(&b->comm->windows),
	      net_buffer_at(&b->comm->windows.plan.host, 0, b->channel, RECV_BUFFER) + 7);
	return real_burst_check(b);
}
