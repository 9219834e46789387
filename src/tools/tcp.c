/* SPDX-License-Identifier: MIT */
#include "tools/tcp.h"
#include "util/arith.h"
#include "util/clock.h"
#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
	SOCKET_FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK,
	ADDRESS_MS = 3000, /* so that one that drops packets leaves time for the host's others */
};

int tcp_wait(struct pollfd *socks, size_t count, uint64_t deadline_ns)
{
	for (uint64_t now_ns; (now_ns = clock_ns()) < deadline_ns;) {
		const uint64_t ms = DIV_UP(deadline_ns - now_ns, NS_PER_MS);
		const int ready = poll(socks, count, (int)MIN(ms, INT_MAX));

		if (ready > 0)
			return 0;
		if (ready < 0 && errno != EINTR)
			return -errno;
	}
	return -ETIMEDOUT;
}

static int addresses_find(const char *host, uint16_t port, struct addrinfo **found)
{
	char service[8];

	snprintf(service, sizeof(service), "%u", port);
	return getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, found);
}

static void option_set(int sock, int level, int option, int value)
{
	setsockopt(sock, level, option, &value, sizeof(value));
}

static int listen_at(const char *address, uint16_t port)
{
	struct addrinfo *at;
	int sock, err = 0;

	if (addresses_find(address, port, &at))
		return -EADDRNOTAVAIL;
	sock = socket(at->ai_family, SOCK_STREAM | SOCKET_FLAGS, 0);
	if (sock < 0) {
		err = -errno;
	} else {
		option_set(sock, SOL_SOCKET, SO_REUSEADDR, 1);
		option_set(sock, IPPROTO_IPV6, IPV6_V6ONLY, 0);
		/* Accepted sockets inherit it. */
		option_set(sock, IPPROTO_TCP, TCP_NODELAY, 1);
		if (bind(sock, at->ai_addr, at->ai_addrlen) || listen(sock, SOMAXCONN)) {
			err = -errno;
			close(sock);
		}
	}
	freeaddrinfo(at);
	return OR_DEFAULT(err, sock);
}

static bool is_loopback(const char *host)
{
	struct in_addr address;

	if (inet_pton(AF_INET, host, &address) == 1)
		return ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
	return !strcmp(host, "::1") || !strcmp(host, "localhost");
}

/* A machine's own name may mean another address to it than to the others. */
int tcp_listen(const struct venue *venue)
{
	int sock;

	if (is_loopback(venue->host))
		return listen_at(venue->host, venue->port);
	sock = listen_at("::", venue->port);
	if (sock == -EAFNOSUPPORT)
		sock = listen_at("0.0.0.0", venue->port);
	return sock;
}

int tcp_accept(int listener)
{
	const int sock = accept4(listener, NULL, NULL, SOCKET_FLAGS);

	return sock < 0 ? -errno : sock;
}

static int connect_to(int sock, const struct addrinfo *at, uint64_t deadline_ns)
{
	const uint64_t give_up_ns = clock_ns() + ADDRESS_MS * NS_PER_MS;
	int err;

	option_set(sock, IPPROTO_TCP, TCP_NODELAY, 1);
	if (connect(sock, at->ai_addr, at->ai_addrlen) && errno != EINPROGRESS)
		return -errno;
	err = tcp_wait(&(struct pollfd){sock, POLLOUT, 0}, 1, MIN(deadline_ns, give_up_ns));
	if (err)
		return err;
	if (getsockopt(sock, SOL_SOCKET, SO_ERROR, &err, &(socklen_t){sizeof(err)}))
		return -errno;
	return -err;
}

int tcp_connect(const struct venue *venue, uint64_t deadline_ns, const char **why)
{
	struct addrinfo *found;
	int sock = -1, err = addresses_find(venue->host, venue->port, &found);

	if (err) {
		*why = gai_strerror(err);
		return -1;
	}
	for (const struct addrinfo *at = found; at && sock < 0; at = at->ai_next) {
		sock = socket(at->ai_family, SOCK_STREAM | SOCKET_FLAGS, 0);
		if (sock < 0) {
			*why = strerror(errno);
		} else if ((err = connect_to(sock, at, deadline_ns))) {
			*why = strerror(-err);
			close(sock);
			sock = -1;
		}
	}
	freeaddrinfo(found);
	return sock;
}

int tcp_send(int sock, const void *data, size_t bytes, uint64_t deadline_ns)
{
	int err = 0;

	for (size_t done = 0; !err && done < bytes;) {
		const ssize_t n = send(sock, (const char *)data + done, bytes - done, MSG_NOSIGNAL);

		if (n >= 0)
			done += (size_t)n;
		else if (errno == EAGAIN)
			err = tcp_wait(&(struct pollfd){sock, POLLOUT, 0}, 1, deadline_ns);
		else
			err = -errno;
	}
	return err;
}

int tcp_receive(int sock, void *data, size_t bytes, uint64_t deadline_ns)
{
	int err = 0;

	for (size_t done = 0; !err && done < bytes;) {
		const ssize_t n = recv(sock, (char *)data + done, bytes - done, 0);

		if (n > 0)
			done += (size_t)n;
		else if (!n)
			err = -ECONNRESET;
		else if (errno == EAGAIN)
			err = tcp_wait(&(struct pollfd){sock, POLLIN, 0}, 1, deadline_ns);
		else
			err = -errno;
	}
	return err;
}

void tcp_peer_name(int sock, char name[HOST_BYTES])
{
	struct sockaddr_storage address;
	socklen_t bytes = sizeof(address);

	if (getpeername(sock, (struct sockaddr *)&address, &bytes) ||
	    getnameinfo((struct sockaddr *)&address, bytes, name, HOST_BYTES, NULL, 0,
			NI_NUMERICHOST))
		snprintf(name, HOST_BYTES, "an unknown address");
}
