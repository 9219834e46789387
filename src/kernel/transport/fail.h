/* SPDX-License-Identifier: MIT */
/* How a kernel fails its group, or halts. Any one thread may call these. */
#ifndef FERRY_KERNEL_TRANSPORT_FAIL_H
#define FERRY_KERNEL_TRANSPORT_FAIL_H

#include "kernel/transport/windows.h"

/* With masks: ends the launch's work as a failure would, and leaves the rest to kernel/mend.h. */
DEV_INLINE void halt(const struct dev_comm *comm)
{
	if (!load_acquire_sys(&own_control(comm)->failed))
		add_acq_rel_gpu(&own_control(comm)->failed, HALTED);
}

/* What an evicted rank has read may be anything. */
DEV_INLINE bool is_evicted(const struct dev_comm *comm)
{
	return IN_MASKED(comm->view) && load_acquire_sys(&own_control(comm)->evicted);
}

/* Only a rank's first failure is kept, and none after a halt. This and the rest return false. */
DEV_NOINLINE bool fail_with(const struct dev_comm *comm, enum fault_code code, uint32_t culprit,
			    union fault_detail detail)
{
	struct host_ctrl *ctrl = own_host_ctrl(comm);
	struct fault fault = {
		detail, (uint16_t)culprit, (uint16_t)comm->rank, (uint8_t)code, CAUSE_UNKNOWN, 0,
	};

	if (is_evicted(comm))
		halt(comm);
	if (add_acq_rel_gpu(&own_control(comm)->failed, 1))
		return false;
	/* This thread's coop has yet to exit, so the last one is sure to see it. */
	UNROLL
	for (uint32_t channel = 0; channel < CHANNELS; channel++)
		add_acq_rel_gpu(&own_control(comm)->channel[channel].exited, EXITED_FAILED);
	ctrl->fault = fault;
	/* Pairs with the acquire in own_fault(). */
	store_release_sys(&ctrl->faulted, 1);
	return false;
}

DEV_INLINE bool fail(const struct dev_comm *comm, enum fault_code code, uint32_t culprit)
{
	union fault_detail none = {{0, 0, 0}};

	return fail_with(comm, code, culprit, none);
}

DEV_INLINE bool fail_id(const struct dev_comm *comm, enum fault_code code, uint32_t token,
			int64_t id, uint32_t experts)
{
	union fault_detail detail = {{id, token, experts}};

	return fail_with(comm, code, comm->rank, detail);
}

DEV_INLINE bool fail_rows(const struct dev_comm *comm, enum fault_code code, uint64_t needed,
			  uint32_t room)
{
	union fault_detail detail = {{0, 0, 0}};

	detail.rows.needed = needed;
	detail.rows.room = room;
	return fail_with(comm, code, comm->rank, detail);
}

DEV_INLINE bool fail_shape(const struct dev_comm *comm, uint32_t culprit, uint32_t field,
			   uint32_t culprits, uint32_t ours)
{
	union fault_detail detail = {{0, 0, 0}};

	detail.shape.field = field;
	detail.shape.culprits = culprits;
	detail.shape.witnesses = ours;
	return fail_with(comm, FAULT_SHAPE, culprit, detail);
}

#endif
