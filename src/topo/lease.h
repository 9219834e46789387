/* SPDX-License-Identifier: MIT */
/*
 * A name that only one holder on the machine can have, whatever its process or user. It is an
 * abstract Unix socket that never listens, so the kernel frees it however its process ends.
 */
#ifndef FERRY_TOPO_LEASE_H
#define FERRY_TOPO_LEASE_H

struct lease;

/* Takes number `n` of a pool. Returns -EADDRINUSE, with no text, if another holder has it. */
int lease_take(const char *pool, unsigned n, struct lease **out);

/* Accepts NULL. */
void lease_drop(struct lease *lease);

#endif
