/* SPDX-License-Identifier: MIT */
/* Holds back the rows of a combine that the experts have yet to write. Any one thread. */
#ifndef FERRY_KERNEL_COMBINE_GATE_H
#define FERRY_KERNEL_COMBINE_GATE_H

#include "kernel/transport/wait.h"
#include "proto/kernel_args.h"

DEV_INLINE bool is_gated(const struct kernel_args *args)
{
	return IN_FULL(RARELY(args->combine.gate.words));
}

/*
 * A wait that fails lets its row through, and the work item goes on. So whoever would pass the
 * item's sums to another rank asks this first.
 */
DEV_INLINE bool gate_has_failed(const struct kernel_args *args)
{
	return is_gated(args) && load_acquire_sys(&own_control(comm_of(args))->failed);
}

DEV_NOINLINE void gate_wait(const struct kernel_args *args, uint32_t row)
{
	const struct dev_comm *comm = comm_of(args);
	const struct gate *gate = &args->combine.gate;
	const uint32_t *word = gate->words + (row / gate->section_rows * gate->section_words +
					      row % gate->section_rows / gate->word_rows);
	struct ferry_waiting w = {FAULT_WAIT_SELF, comm->rank, 0, 0, 0, 0, 0};

	ROLLED
	while (ferry_load32_acquire_gpu(word) < gate->value) {
		if (!w.spins) {
			if (gate_has_failed(args))
				return;
			w.began_ns = clock_ns();
		}
		spin_idle(++w.spins);
		if (w.spins % FERRY_SPINS_PER_CHECK == 0 && wait_check(comm, &w) == WAIT_FAILED)
			return;
	}
	ferry_waiting_end(own_watch(comm), &w);
}

/* Before a row is listed. The barrier that follows a listing passes it on to those who read it. */
DEV_INLINE void answer_await(const struct kernel_args *args, uint32_t row)
{
	if (is_gated(args) && row < args->route.rows)
		gate_wait(args, row);
}

#endif
