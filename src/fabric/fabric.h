/* SPDX-License-Identifier: MIT */
/* One libfabric endpoint and one region: writes with an immediate, in no particular order. */
#ifndef FERRY_FABRIC_FABRIC_H
#define FERRY_FABRIC_FABRIC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	FABRIC_BATCH = 32 /* immediates that one poll can return */
};

struct fabric;

struct fabric_address {
	char provider[32];
	char name[256];
	uint64_t key, base;
};

struct fabric_write {
	uint32_t link;
	uint32_t immediate;
	uint64_t from, to, bytes; /* offsets in the two regions */
	bool vital;		  /* otherwise its failure is ignored */
};

/* An empty `provider` takes the best there is. With `loopback`, tcp stays on this machine. */
int fabric_open(const char *provider, bool loopback, char *region, uint64_t bytes,
		struct fabric_address *address, struct fabric **out);

/* Makes link i lead to all[peers[i]]. `peers` must outlive the fabric. */
int fabric_connect(struct fabric *f, const struct fabric_address *all, const uint16_t *peers,
		   uint32_t links);

const char *fabric_provider(const struct fabric *f);
void fabric_close(struct fabric *f);

/* One thread at a time for the rest. A write returns -EAGAIN until a poll has made room. */
int fabric_write(struct fabric *f, const struct fabric_write *write);

/* Drives the provider and collects immediates. Returns all completions, or an error. */
int fabric_poll(struct fabric *f, uint32_t immediates[FABRIC_BATCH], uint32_t *n);

/* Writes that have not completed: all, or only the vital ones. */
uint32_t fabric_pending(const struct fabric *f, bool vital);

#endif
