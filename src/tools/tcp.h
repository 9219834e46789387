/* SPDX-License-Identifier: MIT */
/* TCP sockets on which every wait ends by a time of clock_ns(). Errors have no text. */
#ifndef FERRY_TOOLS_TCP_H
#define FERRY_TOOLS_TCP_H

#include "tools/launcher.h"
#include <poll.h>
#include <stddef.h>

/* Both return a socket or a negative errno. Only a loopback address limits who can connect. */
int tcp_listen(const struct venue *venue);
int tcp_accept(int listener);

/* Tries each of the host's addresses once. Returns a socket, or -1 and why. */
int tcp_connect(const struct venue *venue, uint64_t deadline_ns, const char **why);

/* These return 0, -ETIMEDOUT, or another negative errno if the peer has gone. */
int tcp_send(int sock, const void *data, size_t bytes, uint64_t deadline_ns);
int tcp_receive(int sock, void *data, size_t bytes, uint64_t deadline_ns);
int tcp_wait(struct pollfd *socks, size_t count, uint64_t deadline_ns);

void tcp_peer_name(int sock, char name[HOST_BYTES]);

#endif
