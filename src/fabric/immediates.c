/* SPDX-License-Identifier: MIT */
/* Finds out whether an endpoint has immediates, and how many it can hold unread. */
#include "fabric/state.h"
#include "util/clock.h"
#include <stdlib.h>

/* Writes to this endpoint, and awaits both ends' entries. Returns libfabric's result. */
static ssize_t immediate_probe(struct endpoint *ep)
{
	const uint32_t pattern = 0xc3a55a3c;
	uint64_t deadline_ns = clock_ns() + ep->o.timeout_ms * NS_PER_MS, polls = 0;
	ssize_t posted = -FI_EAGAIN;

	for (int entries = 0; entries < 2; clock_idle(++polls)) {
		struct fi_cq_data_entry entry;
		struct cq_error error = {0};
		ssize_t got;

		if (posted == -FI_EAGAIN)
			posted = fi_writedata(
				ep->fid, ep->o.region, ep->o.smallest_write,
				fi_mr_desc(ep->mr[REGION_SEND]), pattern, ep->self.address,
				ep->self.base + ep->o.recv_buffers_at, ep->self.key, ep->ops);
		if (posted && posted != -FI_EAGAIN)
			return posted;
		got = fi_cq_read(ep->cq, &entry, 1);
		if (got == -FI_EAVAIL && fi_cq_readerr(ep->cq, &error.entry, 0) == 1)
			return error.entry.err;
		if (got == 1 && !(entry.flags & FI_WRITE) && (uint32_t)entry.data != pattern)
			return FI_ETRUNC;
		if (got == 1)
			entries++;
		if (clock_ns() > deadline_ns)
			return FI_ETIMEDOUT;
	}
	return 0;
}

/*
 * cxi claims immediates whether or not it has them. It keeps unread ones in a queue of
 * FI_UNIVERSE_SIZE entries, beside its own events, and aborts the process if that overflows.
 */
int immediates_count(struct endpoint *ep, struct endpoint_address *address)
{
	const struct rules *rules = ep->o.provider->rules;
	const char *set = getenv("FI_UNIVERSE_SIZE");
	unsigned long universe = set && strtoul(set, NULL, 0) ? strtoul(set, NULL, 0) : 1024;
	ssize_t result;

	address->claimed_bits = 8 * (uint32_t)ep->o.nic->info->domain_attr->cq_data_size;
	if (!ep->o.immediates || rules_lose_immediates(rules))
		return 0;
	if (!rules->cassini) {
		address->immediate_room = MAX_UNREAD;
		if (ep->o.nic->info->mode & FI_RX_CQ_DATA)
			address->immediate_room = receive_room(ep);
		return 0;
	}
	result = immediate_probe(ep);
	if (result == -FI_ENOSYS)
		return 0;
	address->immediate_room = (uint32_t)MIN(universe - universe / 4, MAX_UNREAD);
	return endpoint_check(ep, result, "write to itself with an immediate",
			      "FERRY_SIGNAL=message does without");
}
