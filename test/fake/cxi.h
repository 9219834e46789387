/* SPDX-License-Identifier: MIT */
/*
 * The fake Cassini: as much of libcxi as libfabric's cxi provider calls for puts, gets and eager
 * messages. It has no rendezvous, atomics, counters or software matching, and aborts if asked.
 */
#ifndef FERRY_FAKE_CXI_H
#define FERRY_FAKE_CXI_H

#include "test/fake/wire.h"
#include <libcxi/libcxi.h>

enum {
	PID_BITS = 9,
	PID_GRANULE = 256, /* portals that one endpoint can have */
};

/* What one libfabric domain has of a NIC. It has one endpoint here, whose address is the port's. */
struct interface {
	struct port port;
	struct cxil_lni lni;
	struct cxil_domain endpoint;
	struct fake_plan *plan;
	uint32_t nic, nid;
	bool has_endpoint;
	struct mapping *mappings;
	struct portal *portals[PID_GRANULE];
};

static inline struct interface *interface_of(struct cxil_lni *lni)
{
	return CONTAINER(lni, struct interface, lni);
}

/* All that follows needs the wire's lock. */

/* cxi_device.c: NULL unless the bytes are mapped with that flag. */
char *mapping_reach(const struct interface *i, uint64_t iova, uint64_t bytes, uint32_t flag);

/* cxi_events.c. Queue 0 is none. */
void event_add(uint32_t queue, union c_event event, enum c_event_type type,
	       enum c_return_code code);
bool events_show(void);

/* cxi_portals.c */
void target_command_run(const union c_cmdu *command);

#endif
