/* SPDX-License-Identifier: MIT */
#include "test/fake/wire.h"
#include "check/job.h"
#include "util/arith.h"
#include "util/clock.h"
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum {
	RESEND_MS = 1,
	PROBE_MS = 20, /* between looks at whether a silent target still exists */
	SPOIL_BYTES = 4096,
};

/* A socket for each target, or a stopped one would fill the buffer that the others need. */
struct route {
	struct route *next;
	uint64_t to, full_in_turn;
	int socket;
};

struct datagram {
	struct datagram *next;
	struct route *route;
	struct flight *flight; /* or NULL, and then it has its bytes with it */
	char *memory;	       /* where a posted write is to land */
	uint64_t due_ns;
	struct packet packet;
	char bytes[];
};

static struct {
	pthread_mutex_t lock;
	struct port *ports;
	pthread_t thread; /* it runs while there are ports */
	int ready;	  /* its epoll of their sockets */
	uint64_t turn, ports_made;
} wire = {.lock = PTHREAD_MUTEX_INITIALIZER};

void wire_lock(void)
{
	pthread_mutex_lock(&wire.lock);
}

void wire_unlock(void)
{
	pthread_mutex_unlock(&wire.lock);
}

bool wire_reaches(void *memory)
{
	const struct iovec to = {&(char){0}, 1}, from = {memory, 1};

	return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1 || errno != EFAULT;
}

static bool nic_is_in(const struct port *port, uint32_t mask)
{
	return mask >> port->nic & 1;
}

/* ---- Sockets ---- */

static struct sockaddr_un socket_name(uint64_t address)
{
	struct sockaddr_un name = {.sun_family = AF_UNIX};

	snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "ferry-fake-%" PRIx64, address);
	return name;
}

static int socket_open(void)
{
	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	RULE(fd >= 0, "a fake NIC has no socket: %s", strerror(errno));
	return fd;
}

static struct route *route_find(struct port *port, uint64_t to)
{
	struct route *route = port->routes;

	while (route && route->to != to)
		route = route->next;
	if (route)
		return route;
	route = zeroed(sizeof(*route));
	*route = (struct route){port->routes, to, .socket = socket_open()};
	port->routes = route;
	return route;
}

/* Returns 0, WIRE_GONE, or EAGAIN while the target's queue is full. */
static int route_send(struct route *route, struct iovec *pieces, size_t n)
{
	struct sockaddr_un name = socket_name(route->to);
	/* By name, since another process may have taken a dead one's address. */
	const struct msghdr message = {&name, sizeof(name), pieces, .msg_iovlen = n};

	if (route->full_in_turn == wire.turn)
		return EAGAIN;
	if (sendmsg(route->socket, &message, 0) >= 0)
		return 0;
	RULE(errno != EFAULT, "a source was unmapped before its operation completed");
	if (errno != EAGAIN)
		return WIRE_GONE;
	route->full_in_turn = wire.turn;
	return EAGAIN;
}

/* ---- Sending ---- */

/* Keeps a list in the order of its due times. True if the datagram has passed another. */
static bool datagram_queue(struct datagram **at, struct datagram *d)
{
	while (*at && (*at)->due_ns <= d->due_ns)
		at = &(*at)->next;
	d->next = *at;
	*at = d;
	return d->next;
}

static uint64_t fragment_due(struct port *port, const struct packet *packet)
{
	struct fake_plan *plan = port->plan;
	const uint32_t most_ns = plan->delay_us * (packet->total <= 1024 ? 100 : 1000);
	uint64_t due_ns = clock_ns() + random_below(&port->random, most_ns);

	if (packet->kind == FLIGHT_MESSAGE && packet->total < FAKE_LARGE_BYTES)
		due_ns += plan->message_ms * NS_PER_MS;
	if (plan->drop && !random_below(&port->random, plan->drop)) {
		plan->dropped++;
		due_ns += RESEND_MS * NS_PER_MS;
	}
	return due_ns;
}

static void fragments_queue(struct port *port, struct flight *f, struct packet packet)
{
	RULE(f->kind != FLIGHT_MESSAGE || packet.total <= FRAGMENT_BYTES, "too large a message");
	do {
		struct datagram *d = zeroed(sizeof(*d));

		packet.bytes = MIN(packet.total - packet.offset, FRAGMENT_BYTES);
		*d = (struct datagram){.route = f->route, .flight = f, .packet = packet};
		d->due_ns = fragment_due(port, &packet);
		if (datagram_queue(&port->leaving, d))
			port->plan->overtaken++;
		f->unsent++;
		packet.offset += packet.bytes;
		packet.is_spoilt = false;
	} while (packet.offset < packet.total);
}

void port_send(struct port *port, struct flight *f)
{
	struct fake_plan *plan = port->plan;
	struct packet packet = {.from = port->address,
				.flight = ++port->flights_made,
				.total = f->local[0].iov_len + f->local[1].iov_len,
				.kind = f->kind};
	const bool is_large = f->kind != FLIGHT_READ && packet.total >= FAKE_LARGE_BYTES;

	f->id = packet.flight;
	f->route = route_find(port, f->to);
	f->due_ns = 0;
	f->next = port->flights;
	port->flights = f;
	if (is_large && countdown(&plan->bad_entry))
		f->status = WIRE_SILENT;
	if (f->status || (is_large && plan->lose))
		return;
	packet.is_spoilt = packet.total > SPOIL_BYTES && countdown(&plan->spoil);
	memcpy(packet.command, f->command, sizeof(f->command));
	fragments_queue(port, f, packet);
}

static void flight_fail(const struct port *port, struct flight *f, int status)
{
	if (f->status || !status)
		return;
	f->status = status;
	f->due_ns = clock_ns();
	if (status == WIRE_SILENT)
		f->due_ns += port->plan->patience_ms * NS_PER_MS;
}

/* This and the next return false if the datagram must stay. */
static bool fragment_send(struct port *port, struct datagram *d)
{
	struct flight *f = d->flight;
	struct packet *p = &d->packet;
	struct iovec pieces[] = {{p, sizeof(*p)}, f->local[0], f->local[1]};
	int status = f->status;

	p->is_last = f->unsent == 1;
	if (!status && nic_is_in(port, port->plan->dead))
		status = WIRE_SILENT;
	if (!status && (nic_is_in(port, port->plan->stall) || (p->is_last && f->unanswered)))
		return false;
	if (f->kind == FLIGHT_WRITE)
		pieces[1] = (struct iovec){(char *)f->local[0].iov_base + p->offset, p->bytes};
	if (!status)
		status = route_send(d->route, pieces, f->kind == FLIGHT_READ ? 1 : 3);
	if (status == EAGAIN && !f->status)
		return false;
	flight_fail(port, f, status);
	f->unsent--;
	if (!status) {
		f->unanswered++;
		f->due_ns = clock_ns() + PROBE_MS * NS_PER_MS;
		port->plan->nic_bytes[port->nic] += p->bytes;
	}
	return true;
}

static bool answer_send(struct datagram *d)
{
	struct iovec pieces[] = {{&d->packet, sizeof(d->packet)}, {d->bytes, d->packet.bytes}};

	return route_send(d->route, pieces, ARRAY_LENGTH(pieces)) != EAGAIN;
}

static bool leaving_send(struct port *port, uint64_t now_ns)
{
	bool sent = false;

	for (struct datagram **at = &port->leaving, *d; (d = *at) && d->due_ns <= now_ns;) {
		if (d->flight ? fragment_send(port, d) : answer_send(d)) {
			*at = d->next;
			free(d);
			sent = true;
		} else {
			at = &d->next;
		}
	}
	return sent;
}

/* A target that dies takes the fragments in its queue with it. */
static void flight_probe(const struct port *port, struct flight *f, uint64_t now_ns)
{
	f->due_ns = now_ns + PROBE_MS * NS_PER_MS;
	if (route_send(f->route, NULL, 0) == WIRE_GONE) {
		f->unanswered = 0;
		flight_fail(port, f, WIRE_GONE);
	}
}

static void flights_end(struct port *port, uint64_t now_ns)
{
	struct flight *ended = NULL;

	for (struct flight **at = &port->flights, *f; (f = *at);) {
		if (f->unanswered && f->due_ns <= now_ns)
			flight_probe(port, f, now_ns);
		if (f->unsent || f->unanswered || (f->status && f->due_ns > now_ns)) {
			at = &f->next;
		} else {
			*at = f->next;
			f->next = ended;
			ended = f;
		}
	}
	for (struct flight *f; (f = ended); device_complete(port, f))
		ended = f->next;
}

/* ---- Receiving ---- */

/* In order, as PCIe keeps them. */
static void posted_land(struct port *port, uint64_t until_ns)
{
	for (struct datagram *d; (d = port->posted) && d->due_ns <= until_ns; free(d)) {
		memcpy(d->memory, d->bytes, d->packet.bytes);
		port->posted = d->next;
	}
}

void port_move(struct port *port, const struct packet *packet, char *bytes, char *memory)
{
	struct datagram *d;

	memory += packet->offset;
	if (packet->kind == FLIGHT_READ) {
		posted_land(port, UINT64_MAX);
		memcpy(bytes, memory, packet->bytes);
	} else if (packet->kind == FLIGHT_MESSAGE || !port->plan->posted_ms) {
		memcpy(memory, bytes, packet->bytes);
	} else {
		d = zeroed(sizeof(*d) + packet->bytes);
		d->packet = *packet;
		d->memory = memory;
		d->due_ns = clock_ns() + port->plan->posted_ms * NS_PER_MS;
		memcpy(d->bytes, bytes, packet->bytes);
		datagram_queue(&port->posted, d);
	}
}

static void fragment_take(struct port *port, const struct packet *packet, char *bytes)
{
	const uint64_t answer_bytes = packet->kind == FLIGHT_READ ? packet->bytes : 0;
	struct datagram *answer = zeroed(sizeof(*answer) + answer_bytes);

	answer->route = route_find(port, packet->from);
	answer->packet = *packet;
	answer->packet.is_answer = true;
	answer->packet.bytes = answer_bytes;
	answer->packet.status = WIRE_SILENT;
	if (answer_bytes)
		bytes = answer->bytes;
	if (!nic_is_in(port, port->plan->dead))
		answer->packet.status = device_receive(port, packet, bytes);
	datagram_queue(&port->leaving, answer);
}

static void answer_take(struct port *port, const struct packet *answer, const char *bytes)
{
	struct flight *f = port->flights;

	while (f && f->id != answer->flight)
		f = f->next;
	if (!f || !f->unanswered)
		return;
	f->unanswered--;
	flight_fail(port, f, answer->status);
	if (!f->status && answer->bytes)
		memcpy((char *)f->local[0].iov_base + answer->offset, bytes, answer->bytes);
}

static void arrivals_take(struct port *port)
{
	static struct {
		struct packet packet;
		char bytes[FRAGMENT_BYTES];
	} in;

	/* An empty one is a probe. */
	for (ssize_t got; (got = recv(port->socket, &in, sizeof(in), 0)) >= 0;) {
		if (got && in.packet.is_spoilt)
			in.bytes[in.packet.bytes / 2] ^= 1;
		if (got && in.packet.is_answer)
			answer_take(port, &in.packet, in.bytes);
		else if (got)
			fragment_take(port, &in.packet, in.bytes);
	}
}

/* ---- The thread ---- */

static bool turn_take(void)
{
	struct epoll_event events[64];
	int n = epoll_wait(wire.ready, events, ARRAY_LENGTH(events), 0);
	bool worked = device_turn() || n > 0;
	uint64_t now_ns = clock_ns();

	wire.turn++;
	for (int i = 0; i < n; i++)
		arrivals_take(events[i].data.ptr);
	for (struct port *port = wire.ports; port; port = port->next) {
		worked |= leaving_send(port, now_ns);
		flights_end(port, now_ns);
		posted_land(port, now_ns);
	}
	return worked;
}

/* A doorbell is only a store, so it is polled: less often as the silence grows. */
static void *wire_run(void *unused)
{
	uint64_t worked_ns = clock_ns();

	for (wire_lock(); wire.ports && pthread_equal(wire.thread, pthread_self()); wire_lock()) {
		struct pollfd ready = {wire.ready, POLLIN, 0};
		uint64_t nap_ns;

		if (turn_take())
			worked_ns = clock_ns();
		wire_unlock();
		nap_ns = MIN((clock_ns() - worked_ns) / 8, 2 * NS_PER_MS);
		ppoll(&ready, 1, &(struct timespec){.tv_nsec = (long)nap_ns + 1000}, NULL);
	}
	wire_unlock();
	return unused;
}

/* The program's signals are not for its NICs. */
static void wire_start(void)
{
	sigset_t all, before;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	wire.ready = epoll_create1(EPOLL_CLOEXEC);
	RULE(wire.ready >= 0 && !pthread_create(&wire.thread, NULL, wire_run, NULL),
	     "the fake NICs have no thread");
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A child has none of its parent's ports, and must not keep them alive. */
static void fork_child(void)
{
	if (wire.ports)
		close(wire.ready);
	for (; wire.ports; wire.ports = wire.ports->next)
		close(wire.ports->socket);
	wire_unlock();
}

__attribute__((constructor)) static void fork_prepare(void)
{
	pthread_atfork(wire_lock, wire_unlock, fork_child);
}

/* ---- Ports ---- */

void port_open(struct port *port, uint32_t nic, uint64_t first, uint32_t count)
{
	struct sockaddr_un name;
	uint32_t tries = 0;

	*port = (struct port){fake_plan(), nic, .next = wire.ports, .socket = socket_open()};
	port->random = (uint64_t)port->plan->seed << 32 | wire.ports_made;
	/* Going round keeps an address from being used again soon. */
	do {
		RULE(tries++ < count, "a fake NIC is out of addresses");
		port->address = first + wire.ports_made++ % count;
		name = socket_name(port->address);
	} while (bind(port->socket, (const struct sockaddr *)&name, sizeof(name)));
	if (!wire.ports)
		wire_start();
	epoll_ctl(wire.ready, EPOLL_CTL_ADD, port->socket, &(struct epoll_event){EPOLLIN, {port}});
	wire.ports = port;
}

static void datagrams_free(struct datagram *list)
{
	for (struct datagram *d; (d = list); free(d))
		list = d->next;
}

static void port_free(struct port *port)
{
	struct port **at = &wire.ports;

	while (*at != port)
		at = &(*at)->next;
	*at = port->next;
	epoll_ctl(wire.ready, EPOLL_CTL_DEL, port->socket, NULL);
	close(port->socket);
	datagrams_free(port->leaving);
	datagrams_free(port->posted);
	for (struct flight *f; (f = port->flights); free(f))
		port->flights = f->next;
	for (struct route *route; (route = port->routes); free(route)) {
		port->routes = route->next;
		close(route->socket);
	}
}

/* A thread that ended later could be in munmap() just as libfabric takes its hooks out of that. */
void port_close(struct port *port)
{
	pthread_t thread;
	bool was_last;
	int ready;

	wire_lock();
	port_free(port);
	was_last = !wire.ports;
	thread = wire.thread;
	ready = wire.ready;
	wire_unlock();
	if (was_last) {
		pthread_join(thread, NULL);
		close(ready);
	}
}
