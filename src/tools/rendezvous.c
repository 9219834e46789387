/* SPDX-License-Identifier: MIT */
#include "tools/rendezvous.h"
#include "check/job.h"
#include "tools/tcp.h"
#include "util/arith.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/names.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#define WELCOME "ferry: welcome"
#define REFUSAL "ferry: refused"

enum {
	SPARE_PLACES = 64, /* in the lobby, beyond one for each process */
	RETRY_US = 50000,
	/*
	 * In timeouts. A process may be late by several of ferry's own waits. Process 0 gives up
	 * first, since it knows who is missing.
	 */
	HOST_PATIENCE = 4,
	GUEST_PATIENCE = 5,
};

struct hello {
	char job[JOB_BYTES + 64]; /* with the release and the number of processes */
	uint32_t process;
};

struct caller {
	struct hello hello;
	size_t bytes;
};

/* Process 0's connections until they have said all of a hello. They take the places in turn. */
struct lobby {
	struct pollfd *socks;	/* [places + 1] the last is the listener */
	struct caller *callers; /* [places] */
	size_t places, next;
	int missing;
};

static struct hello hello_make(void)
{
	struct hello hello = {.process = (uint32_t)launcher.process};

	snprintf(hello.job, sizeof(hello.job), "ferry %s %d %s", ferry_version(),
		 launcher.processes, launcher.job);
	return hello;
}

static uint64_t deadline_of(const struct rendezvous *r)
{
	return clock_ns() + r->patience_ms * NS_PER_MS;
}

static void caller_refuse(struct rendezvous *r, struct pollfd *caller)
{
	if (caller->fd < 0)
		return;
	r->strangers++;
	tcp_peer_name(caller->fd, r->stranger);
	close(caller->fd);
	caller->fd = -1;
}

static int caller_admit(struct rendezvous *r, struct lobby *lobby, struct pollfd *caller,
			const struct hello *hello)
{
	const struct hello own = hello_make();
	const bool ours = !memcmp(hello->job, own.job, sizeof(own.job)) && hello->process &&
			  hello->process < (uint32_t)launcher.processes;
	char first[HOST_BYTES];

	if (ours && r->socks[hello->process] < 0) {
		tcp_send(caller->fd, WELCOME, sizeof(WELCOME), 0);
		r->socks[hello->process] = caller->fd;
		caller->fd = -1;
		lobby->missing--;
		return 0;
	}
	tcp_send(caller->fd, REFUSAL, sizeof(REFUSAL), 0);
	caller_refuse(r, caller);
	if (!ours)
		return 0;
	tcp_peer_name(r->socks[hello->process], first);
	return error_set(EEXIST, "two processes say that they are process %u, from %.60s and %.60s",
			 hello->process, first, r->stranger);
}

/* Never waits, so that a silent caller holds nobody up. */
static int caller_hear(struct rendezvous *r, struct lobby *lobby, size_t i)
{
	struct caller *c = &lobby->callers[i];
	const ssize_t n = recv(lobby->socks[i].fd, (char *)&c->hello + c->bytes,
			       sizeof(c->hello) - c->bytes, 0);

	if (n > 0)
		c->bytes += (size_t)n;
	else if (!n || errno != EAGAIN)
		caller_refuse(r, &lobby->socks[i]);
	if (c->bytes < sizeof(c->hello))
		return 0;
	return caller_admit(r, lobby, &lobby->socks[i], &c->hello);
}

static int caller_accept(struct rendezvous *r, struct lobby *lobby)
{
	const int sock = tcp_accept(lobby->socks[lobby->places].fd);
	const size_t i = lobby->next;

	if (sock == -EMFILE)
		return error_set(EMFILE,
				 "process 0 needs a file for each process: raise ulimit -n");
	if (sock < 0)
		return 0;
	caller_refuse(r, &lobby->socks[i]);
	lobby->socks[i].fd = sock;
	lobby->callers[i].bytes = 0;
	if (++lobby->next == lobby->places)
		lobby->next = 0;
	return 0;
}

static int missing_name(const struct rendezvous *r, int missing)
{
	int first = 1;

	while (r->socks[first] >= 0)
		first++;
	return error_set(
		ETIMEDOUT,
		"%d of %d processes, the first being process %d, did not reach %.100s port "
		"%u in %" PRIu64 " ms: --meet-host names process 0's host; unset %s to run alone",
		missing, launcher.processes, first, launcher.venue.host, launcher.venue.port,
		r->patience_ms, launcher.count_variable);
}

static int lobby_run(struct rendezvous *r, struct lobby *lobby)
{
	const uint64_t deadline_ns = deadline_of(r);
	int err = 0;

	while (!err && lobby->missing) {
		err = tcp_wait(lobby->socks, lobby->places + 1, deadline_ns);
		if (err == -ETIMEDOUT)
			return missing_name(r, lobby->missing);
		if (err)
			return error_set(-err,
					 "process 0 cannot wait for the others: %s; see ulimit -n",
					 strerror(-err));
		for (size_t i = 0; !err && i < lobby->places; i++)
			if (lobby->socks[i].revents)
				err = caller_hear(r, lobby, i);
		if (!err && lobby->socks[lobby->places].revents)
			err = caller_accept(r, lobby);
	}
	return err;
}

static void files_allow(rlim_t more)
{
	struct rlimit files;

	if (getrlimit(RLIMIT_NOFILE, &files))
		return;
	files.rlim_cur += MIN(more, files.rlim_max - files.rlim_cur);
	setrlimit(RLIMIT_NOFILE, &files);
}

static int guests_await(struct rendezvous *r)
{
	struct lobby lobby = {.places = (size_t)launcher.processes + SPARE_PLACES,
			      .missing = launcher.processes - 1};
	const int listener = tcp_listen(&launcher.venue);
	int err;

	if (listener < 0)
		return error_set(
			-listener,
			"process 0 cannot listen on port %u: %s; --meet-port names another",
			launcher.venue.port, strerror(-listener));
	files_allow(launcher.processes + lobby.places);
	lobby.socks = host_alloc(sizeof(*lobby.socks) * (lobby.places + 1));
	lobby.callers = host_alloc(sizeof(*lobby.callers) * lobby.places);
	for (size_t i = 0; i <= lobby.places; i++)
		lobby.socks[i] = (struct pollfd){-1, POLLIN, 0};
	lobby.socks[lobby.places].fd = listener;
	err = lobby_run(r, &lobby);
	for (size_t i = 0; i < lobby.places; i++)
		caller_refuse(r, &lobby.socks[i]);
	close(listener);
	free(lobby.socks);
	free(lobby.callers);
	return err;
}

/* Returns -EAGAIN and why, if another try may go better. */
static int host_greet(int sock, uint64_t deadline_ns, const char **why)
{
	const struct hello hello = hello_make();
	char answer[sizeof(WELCOME)];

	if (tcp_send(sock, &hello, sizeof(hello), deadline_ns) ||
	    tcp_receive(sock, answer, sizeof(answer), deadline_ns)) {
		*why = "what listens there does not answer";
		return -EAGAIN;
	}
	if (!memcmp(answer, WELCOME, sizeof(answer)))
		return 0;
	return error_set(ECONNREFUSED,
			 "%.100s port %u has refused process %d: it serves another job or release, "
			 "or has that process already; --meet-port names another port",
			 launcher.venue.host, launcher.venue.port, launcher.process);
}

static int host_join(struct rendezvous *r)
{
	const uint64_t deadline_ns = deadline_of(r);
	const char *why = "";

	do {
		const int sock = tcp_connect(&launcher.venue, deadline_ns, &why);
		int err = -EAGAIN;

		if (sock >= 0)
			err = host_greet(sock, deadline_ns, &why);
		if (!err)
			r->socks[0] = sock;
		else if (sock >= 0)
			close(sock);
		if (err != -EAGAIN)
			return err;
		usleep(RETRY_US);
	} while (clock_ns() < deadline_ns);
	return error_set(ETIMEDOUT,
			 "process %d did not find process 0 at %.100s port %u in %" PRIu64
			 " ms (%s): --meet-host and --meet-port say where it is, and unsetting %s "
			 "runs this one alone",
			 launcher.process, launcher.venue.host, launcher.venue.port, r->patience_ms,
			 why, launcher.count_variable);
}

int rendezvous_open(struct rendezvous *r, uint64_t timeout_ms)
{
	r->socks = host_alloc(sizeof(*r->socks) * (size_t)launcher.processes);
	for (int i = 0; i < launcher.processes; i++)
		r->socks[i] = -1;
	if (launcher.process) {
		r->patience_ms = GUEST_PATIENCE * timeout_ms;
		return host_join(r);
	}
	r->patience_ms = HOST_PATIENCE * timeout_ms;
	return guests_await(r);
}

static int peer_blame(const struct rendezvous *r, int process, int err)
{
	if (err == -ETIMEDOUT)
		return error_set(ETIMEDOUT,
				 "process %d has been silent for %" PRIu64
				 " ms, which FERRY_TIMEOUT_MS sets",
				 process, r->patience_ms);
	if (err == -EPROTO)
		return error_set(EPROTO, "process %d is at another step: give all the same options",
				 process);
	if (err)
		return error_set(ECONNRESET, "process %d has left: its output may say why",
				 process);
	return 0;
}

static int part_receive(int sock, void *part, uint64_t bytes, uint64_t deadline_ns)
{
	uint64_t theirs;
	int err = tcp_receive(sock, &theirs, sizeof(theirs), deadline_ns);

	if (err)
		return err;
	if (theirs != bytes)
		return -EPROTO;
	return tcp_receive(sock, part, bytes, deadline_ns);
}

static int part_send(int sock, const void *part, uint64_t bytes, uint64_t deadline_ns)
{
	int err = tcp_send(sock, &bytes, sizeof(bytes), deadline_ns);

	if (!err)
		err = tcp_send(sock, part, bytes, deadline_ns);
	return err;
}

int rendezvous_gather(const struct rendezvous *r, void *all, size_t bytes)
{
	const uint64_t deadline_ns = deadline_of(r), all_bytes = bytes * launcher.processes;
	char *parts = all;
	int err = 0;

	if (launcher.process) {
		err = part_send(r->socks[0], parts + launcher.process * bytes, bytes, deadline_ns);
		if (!err)
			err = part_receive(r->socks[0], all, all_bytes, deadline_ns);
		return peer_blame(r, 0, err);
	}
	for (int i = 1; !err && i < launcher.processes; i++)
		err = peer_blame(r, i,
				 part_receive(r->socks[i], parts + i * bytes, bytes, deadline_ns));
	for (int i = 1; !err && i < launcher.processes; i++)
		err = peer_blame(r, i, part_send(r->socks[i], all, all_bytes, deadline_of(r)));
	return err;
}
