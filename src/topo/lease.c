/* SPDX-License-Identifier: MIT */
#include "topo/lease.h"
#include "util/error.h"
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct lease {
	int sock; /* -1 in a forked child */
	LIST_ENTRY(lease) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, lease) held;

static void held_lock(void)
{
	pthread_mutex_lock(&lock);
}

static void held_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

/* A child, such as a data loader, would otherwise keep the names for as long as it lives. */
static void held_disown(void)
{
	for (struct lease *lease = LIST_FIRST(&held); lease; lease = LIST_NEXT(lease, link)) {
		close(lease->sock);
		lease->sock = -1;
	}
	held_unlock();
}

static void forks_watch(void)
{
	pthread_atfork(held_lock, held_unlock, held_disown);
}

static int name_bind(int sock, const char *pool, unsigned n)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	char *name = address.sun_path + 1;
	size_t bytes;

	snprintf(name, sizeof(address.sun_path) - 1, "%s-%u", pool, n);
	bytes = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name);
	if (sock >= 0 && !bind(sock, (struct sockaddr *)&address, (socklen_t)bytes))
		return 0;
	if (errno == EADDRINUSE)
		return -EADDRINUSE;
	return error_system("open the socket that reserves a proxy's core");
}

int lease_take(const char *pool, unsigned n, struct lease **out)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct lease *lease = malloc(sizeof(*lease));
	int err;

	if (!lease)
		return error_memory();
	pthread_once(&once, forks_watch);
	held_lock();
	lease->sock = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	err = name_bind(lease->sock, pool, n);
	LIST_INSERT_HEAD(&held, lease, link);
	held_unlock();
	if (err)
		lease_drop(lease);
	else
		*out = lease;
	return err;
}

void lease_drop(struct lease *lease)
{
	if (!lease)
		return;
	held_lock();
	LIST_REMOVE(lease, link);
	if (lease->sock >= 0)
		close(lease->sock);
	held_unlock();
	free(lease);
}
