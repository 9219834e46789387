/* SPDX-License-Identifier: MIT */
/* Finds out whether an endpoint has immediates, and how many it can hold unread. */
#include "fabric/state.h"
#include "proto/host_window.h"
#include "util/clock.h"
#include <stdlib.h>

/* Writes to this endpoint, and awaits both ends' entries. Returns libfabric's result. */
static ssize_t immediate_probe(struct endpoint *f)
{
	const uint32_t pattern = 0xc3a55a3c;
	uint64_t deadline_ns = clock_ns() + f->o.timeout_ms * NS_PER_MS, polls = 0;
	ssize_t posted = -FI_EAGAIN;

	for (int entries = 0; entries < 2; clock_idle(++polls)) {
		struct fi_cq_data_entry entry;
		struct failure failure = {0};
		ssize_t got;

		if (posted == -FI_EAGAIN)
			posted = fi_writedata(f->ep, f->o.region, MIN_WRITE_BYTES,
					      fi_mr_desc(f->mr[REGION_SEND]), pattern,
					      f->self.address, f->self.base + f->o.recv_buffers_at,
					      f->self.key, f->ops);
		if (posted && posted != -FI_EAGAIN)
			return posted;
		got = fi_cq_read(f->cq, &entry, 1);
		if (got == -FI_EAVAIL && fi_cq_readerr(f->cq, &failure.entry, 0) == 1)
			return failure.entry.err;
		if (got == 1 && !(entry.flags & FI_WRITE) && (uint32_t)entry.data != pattern)
			return FI_ETRUNC;
		entries += got == 1;
		if (clock_ns() > deadline_ns)
			return FI_ETIMEDOUT;
	}
	return 0;
}

/*
 * cxi claims immediates whether or not it has them. It keeps unread ones in a queue of
 * FI_UNIVERSE_SIZE entries, beside its own events, and aborts the process if that overflows.
 */
int immediates_count(struct endpoint *f, struct endpoint_address *address)
{
	const char *set = getenv("FI_UNIVERSE_SIZE");
	unsigned long universe = set && strtoul(set, NULL, 0) ? strtoul(set, NULL, 0) : 1024;
	ssize_t result;

	address->claimed_bits = 8 * (uint32_t)f->o.nic->info->domain_attr->cq_data_size;
	address->immediates = f->o.immediates ? MAX_UNREAD : 0;
	if (!f->o.immediates || !f->o.provider->rules->cassini)
		return 0;
	result = immediate_probe(f);
	address->immediates = result ? 0 : (uint32_t)MIN(universe - universe / 4, MAX_UNREAD);
	return endpoint_check(f, result == -FI_ENOSYS ? 0 : result,
			      "write to itself with an immediate",
			      "FERRY_SIGNAL=message does without");
}
