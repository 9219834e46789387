/* SPDX-License-Identifier: MIT */
/*
 * Times and checks NCCL's and MPI's collectives on a job's rows. They are given rows that are
 * packed and counted already, and do not place or weigh them: that work is timed for ferry alone.
 */
#include "check/numbers.h"
#include "perf/bench.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

enum {
	POISON = 0xa5,
	ADDENDS = 32, /* of up to 7 each: BF16 holds every partial sum, so their order is free */
};

static struct {
	enum mover mover;
	struct stream *stream; /* NULL if the rows are on the host */
	struct transfer transfers[ROUND_TRIP];
	MPI_Datatype rows[ROUND_TRIP];
} run;

static bool mpi_reaches_gpus(void)
{
#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT
	return MPIX_Query_cuda_support();
#else
	return false;
#endif
}

static bool reduces(enum phase phase)
{
	return run.mover == NCCL_ALLGATHER && phase == COMBINE;
}

/* The sum of what ranks `first` to `end` - 1 give a reduction for rank `to`. */
static void addends_fill(uint16_t *sums, size_t n, uint32_t first, uint32_t end, uint32_t to,
			 uint32_t ranks)
{
	uint32_t step = (ranks + ADDENDS - 1) / ADDENDS;

	memset(sums, 0, n * sizeof(*sums));
	for (uint32_t from = first; from < end; from++) {
		uint32_t salt = (from * FERRY_MAX_RANKS + to) * 0x85ebca6b,
			 odd = 0x9e3779b1 + salt * 2;

		for (size_t i = from % step; i < n; i += step)
			sums[i] += ((uint32_t)i * odd + salt) >> 29;
	}
	for (size_t i = 0; i < n; i++)
		sums[i] = bf16_nearest(sums[i]);
}

/* What one rank sends to another. An all-gather sends all the same. */
static void *piece_make(const struct bench *b, enum phase phase, uint32_t from, uint32_t to,
			size_t bytes, bool arrived)
{
	void *piece = host_alloc(bytes);

	if (reduces(phase))
		addends_fill(piece, bytes / 2, from, arrived ? b->ranks : from + 1, to, b->ranks);
	else
		random_fill(piece, bytes,
			    (from * FERRY_MAX_RANKS + (run.mover == NCCL_ALLGATHER ? 0 : to)) * 2 +
				    phase);
	return piece;
}

static void transfer_count(const struct bench *b, enum phase phase, struct transfer *t)
{
	int *own = phase == DISPATCH ? t->sent : t->got,
	    *others = phase == DISPATCH ? t->got : t->sent;
	uint32_t tokens = job_tokens(&b->job, b->rank);

	if (run.mover == NCCL_ALLGATHER) {
		own[0] = (int)tokens;
		for (uint32_t peer = 0; peer < b->ranks; peer++)
			others[peer] = (int)tokens;
	} else {
		for (uint32_t token = 0; token < tokens; token++)
			token_count(&b->job, b->rank, token, NULL, own);
		MPI_Alltoall(own, 1, MPI_INT, others, 1, MPI_INT, MPI_COMM_WORLD);
	}
	for (uint32_t peer = 0; peer < b->ranks; peer++) {
		t->sent_at[peer + 1] = t->sent_at[peer] + t->sent[peer];
		t->got_at[peer + 1] = t->got_at[peer] + t->got[peer];
	}
}

static void transfer_open(const struct bench *b, enum phase phase, struct transfer *t)
{
	size_t row = row_bytes(&b->job, run.mover == NCCL_ALLGATHER ? COMBINE : phase);

	*t = (struct transfer){.row_bytes = row};
	transfer_count(b, phase, t);
	/* MPI and NCCL may refuse NULL, even for no rows. */
	t->from = stream_alloc(run.stream, t->sent_at[b->ranks] * row + 1);
	t->to = stream_alloc(run.stream, t->got_at[b->ranks] * row + 1);
	stream_fill(run.stream, t->to, POISON, t->got_at[b->ranks] * row);
	for (uint32_t peer = 0; peer < b->ranks; peer++) {
		void *piece = piece_make(b, phase, b->rank, peer, t->sent[peer] * row, false);

		stream_copy(run.stream, t->from + t->sent_at[peer] * row, piece,
			    t->sent[peer] * row);
		free(piece);
	}
	MPI_Type_contiguous((int)row, MPI_BYTE, &run.rows[phase]);
	MPI_Type_commit(&run.rows[phase]);
}

static double transfer_check(const struct bench *b, enum phase phase, const struct transfer *t)
{
	size_t wrong = 0;

	for (uint32_t peer = 0; peer < b->ranks; peer++) {
		size_t bytes = t->got[peer] * t->row_bytes;
		char *want = piece_make(b, phase, peer, b->rank, bytes, true),
		     *got = host_alloc(bytes);

		stream_copy(run.stream, got, t->to + t->got_at[peer] * t->row_bytes, bytes);
		for (size_t i = memcmp(got, want, bytes) ? 0 : bytes; i < bytes; i++) {
			char text[80];

			if (got[i] == want[i] || wrong++)
				continue;
			snprintf(text, sizeof(text), "byte %zu of row %zu differs",
				 i % t->row_bytes, t->got_at[peer] + i / t->row_bytes);
			bench_wrong(run.mover, text);
		}
		free(want);
		free(got);
	}
	return (double)wrong;
}

static void transfer_run(struct bench *b, enum phase phase)
{
	const struct transfer *t = &run.transfers[phase];

	if (run.mover == MPI_ALLTOALL)
		MPI_Alltoallv(t->from, t->sent, t->sent_at, run.rows[phase], t->to, t->got,
			      t->got_at, run.rows[phase], MPI_COMM_WORLD);
	else
		nccl_run(b, run.mover, phase, t);
}

void collective_time(struct bench *b, enum mover mover, struct timing *t)
{
	bool mpi = mover == MPI_ALLTOALL;

	run.mover = mover;
	run.stream = mpi && !mpi_reaches_gpus() ? NULL : b->stream;
	snprintf(t->how, sizeof(t->how), "%s memory", run.stream ? "GPU" : "host");
	if (!mpi)
		nccl_open(b, t);
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++)
		transfer_open(b, phase, &run.transfers[phase]);
	stream_wait(run.stream);
	time_phases(b, mpi ? NULL : b->stream, transfer_run, t->us);
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++)
		t->wrong[phase] = transfer_check(b, phase, &run.transfers[phase]);
	MPI_Barrier(MPI_COMM_WORLD);
	for (enum phase phase = DISPATCH; phase <= COMBINE; phase++) {
		stream_free(run.stream, run.transfers[phase].from);
		stream_free(run.stream, run.transfers[phase].to);
		MPI_Type_free(&run.rows[phase]);
	}
}
