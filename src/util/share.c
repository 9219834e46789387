/* SPDX-License-Identifier: MIT */
#include "util/share.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/interrupt.h"
#include <ferry.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <poll.h>
#include <stdalign.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum {
	MAX_NUMA_NODES = 1024
};

int share_create(uint64_t bytes, uint32_t locals, char **base, int *fd)
{
	void *at = mmap(NULL, bytes * locals, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (at == MAP_FAILED)
		return error_system("reserve addresses for the node's windows");
	*base = at;
	*fd = memfd_create("ferry", MFD_CLOEXEC);
	if (*fd < 0 || ftruncate(*fd, (off_t)bytes))
		return error_system("make a window in shared memory");
	return 0;
}

int share_attach(char *at, uint64_t bytes, int fd)
{
	if (mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
		return error_system("map shared memory");
	/* A child must not keep pages that a NIC or a GPU has pinned. */
	madvise(at, bytes, MADV_DONTFORK);
	return 0;
}

/* The policy stays with the file. hwloc would first have to read the whole machine. */
static bool node_prefer(char *at, uint64_t bytes, int32_t numa_node)
{
	unsigned long nodes[MAX_NUMA_NODES / LONG_BIT] = {0};

	if (numa_node < 0 || numa_node >= MAX_NUMA_NODES)
		return false;
	nodes[numa_node / LONG_BIT] = 1UL << numa_node % LONG_BIT;
	/* Linux reads one bit fewer than it is told. */
	return !syscall(SYS_mbind, at, bytes, (long)MPOL_PREFERRED, nodes, MAX_NUMA_NODES + 1L, 0L);
}

/* Containers often forbid a policy. The owner is then the best guess at where its GPU is. */
void share_place(char *at, uint64_t bytes, int32_t numa_node)
{
	if (!node_prefer(at, bytes, numa_node))
		memset(at, 0, bytes);
}

int share_listen(struct share_address *address, int *listener)
{
	struct sockaddr_un name = {.sun_family = AF_UNIX};
	socklen_t bytes = sizeof(name);

	/* Binding no name makes the kernel choose a short abstract one. */
	*listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (*listener < 0 || bind(*listener, (struct sockaddr *)&name, sizeof(sa_family_t)) ||
	    listen(*listener, FERRY_MAX_RANKS) ||
	    getsockname(*listener, (struct sockaddr *)&name, &bytes))
		return error_system("open a socket for the node's ranks");
	address->bytes = bytes;
	memcpy(address->name, name.sun_path, sizeof(address->name));
	return 0;
}

static bool socket_limit(int sock, uint32_t timeout_ms)
{
	struct timeval limit = {timeout_ms / 1000, (suseconds_t)(timeout_ms % 1000) * 1000};

	return !setsockopt(sock, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)) &&
	       !setsockopt(sock, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
}

static bool same_user(int sock)
{
	struct ucred peer;
	socklen_t bytes = sizeof(peer);

	if (getsockopt(sock, SOL_SOCKET, SO_PEERCRED, &peer, &bytes))
		return false;
	errno = EPERM;
	return peer.uid == geteuid();
}

/* Sends or receives a local rank's number, with its files. */
static bool files_pass(int sock, bool send, uint32_t *local, int *fds, uint32_t count)
{
	const size_t bytes = count * sizeof(int);
	alignas(struct cmsghdr) char room[CMSG_SPACE(SHARE_FILES * sizeof(int))] = {0};
	struct iovec body = {local, sizeof(*local)};
	struct msghdr message = {.msg_iov = &body,
				 .msg_iovlen = 1,
				 .msg_control = room,
				 .msg_controllen = CMSG_SPACE(bytes)};
	struct cmsghdr *files = (struct cmsghdr *)room;
	int taken[SHARE_FILES];
	ssize_t got;

	if (send) {
		files->cmsg_len = CMSG_LEN(bytes);
		files->cmsg_level = SOL_SOCKET;
		files->cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(files), fds, bytes);
		return TEMP_FAILURE_RETRY(sendmsg(sock, &message, MSG_NOSIGNAL)) > 0;
	}
	got = TEMP_FAILURE_RETRY(recvmsg(sock, &message, MSG_CMSG_CLOEXEC));
	if (got < 0)
		return false;
	memcpy(taken, CMSG_DATA(files), sizeof(taken));
	if (got == sizeof(*local) && files->cmsg_len == CMSG_LEN(bytes)) {
		memcpy(fds, taken, bytes);
		return true;
	}
	for (size_t i = 0; CMSG_LEN((i + 1) * sizeof(int)) <= files->cmsg_len; i++)
		close(taken[i]);
	errno = message.msg_flags & MSG_CTRUNC ? EMFILE : EPROTO;
	return false;
}

int share_send(const struct share_address *to, uint32_t local, const int *fds, uint32_t count,
	       uint32_t timeout_ms)
{
	struct sockaddr_un name = {.sun_family = AF_UNIX};
	int sock = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), copy[SHARE_FILES], err = 0;

	memcpy(name.sun_path, to->name, sizeof(to->name));
	memcpy(copy, fds, count * sizeof(*fds));
	if (sock < 0 || !socket_limit(sock, timeout_ms) ||
	    TEMP_FAILURE_RETRY(connect(sock, (struct sockaddr *)&name, to->bytes)) ||
	    !same_user(sock) || !files_pass(sock, true, &local, copy, count))
		err = error_system("give memory to a rank of this node");
	if (sock >= 0)
		close(sock);
	return err;
}

int share_receive(int listener, uint32_t *local, int *fds, uint32_t count, uint32_t timeout_ms)
{
	uint64_t deadline_ns = clock_ns() + timeout_ms * NS_PER_MS;

	if (!socket_limit(listener, timeout_ms))
		return error_system("set a socket's deadline");
	while (clock_ns() < deadline_ns) {
		int sock, err = 0;
		bool ours;

		if (poll(&(struct pollfd){listener, POLLIN, 0}, 1, INTERRUPT_MS) <= 0) {
			if (interrupt_poll())
				return error_set(ECOMM, "the call was interrupted");
			continue;
		}
		sock = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
		ours = sock >= 0 && same_user(sock);
		if (sock < 0 && errno != EAGAIN && errno != EINTR)
			return error_system("accept a rank of this node");
		if (ours &&
		    !(socket_limit(sock, timeout_ms) && files_pass(sock, false, local, fds, count)))
			err = error_system("take memory from a rank of this node");
		if (sock >= 0)
			close(sock);
		if (ours)
			return err;
	}
	return error_set(ETIMEDOUT, "a rank of this node did not share its memory within %u ms",
			 timeout_ms);
}
