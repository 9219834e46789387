/* SPDX-License-Identifier: MIT */
/* Memory that a node's ranks share. It has no name, so it vanishes with its last user. */
#ifndef FERRY_UTIL_SHARE_H
#define FERRY_UTIL_SHARE_H

#include <stdint.h>

enum {
	SHARE_FILES = 2 /* the most that pass at once: a device window and a host window */
};

struct share_address {
	uint32_t bytes;
	char name[12];
};

/* Reserves addresses for `locals` host segments, and makes this rank's as a file. */
int share_create(uint64_t bytes, uint32_t locals, char **base, int *fd);
int share_attach(char *at, uint64_t bytes, int fd);

/*
 * For a new segment that is about to be pinned: puts its pages on that NUMA node, whoever touches
 * them. If the node is -1, or Linux refuses, it touches them all on this thread.
 */
void share_place(char *at, uint64_t bytes, int32_t numa_node);

/* Files pass between ranks over abstract Unix sockets, and only between processes of one user. */
int share_listen(struct share_address *address, int *listener);
int share_send(const struct share_address *to, uint32_t local, const int *fds, uint32_t count,
	       uint32_t timeout_ms);
int share_receive(int listener, uint32_t *local, int *fds, uint32_t count, uint32_t timeout_ms);

#endif
