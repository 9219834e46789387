/* SPDX-License-Identifier: MIT */
/*
 * The network between fake NICs: reliable, in no order, and as bad as the plan says. One thread in
 * each process does the NICs' work, also while nobody polls. Packets pass through local sockets, so
 * processes share nothing, and one that is stopped or killed holds up no other.
 */
#ifndef FERRY_FAKE_WIRE_H
#define FERRY_FAKE_WIRE_H

#include "test/fake/common.h"
#include "test/fake/plan.h"
#include <sys/uio.h>

enum {
	FRAGMENT_BYTES = 32 << 10,
	COMMAND_BYTES = 64,
};

/* 0 is success, and a device's own codes are positive. */
enum wire_status {
	WIRE_GONE = -1,	  /* the target's NIC has no such port */
	WIRE_SILENT = -2, /* no answer came */
};

enum flight_kind {
	FLIGHT_MESSAGE, /* never cut into fragments */
	FLIGHT_WRITE,
	FLIGHT_READ,
};

/* One operation, from its doorbell to its completion. A device allocates it, first in its own. */
struct flight {
	enum flight_kind kind;
	uint64_t to;
	struct iovec local[2];	     /* only a message has a second piece */
	char command[COMMAND_BYTES]; /* for the target's device */
	int status;

	/* The wire's own. */
	struct flight *next;
	struct route *route;
	uint64_t id, due_ns;
	uint32_t unsent, unanswered; /* fragments */
};

/* A fragment of a flight, or the answer to one. Its bytes follow it. */
struct packet {
	char command[COMMAND_BYTES];
	uint64_t from, flight;
	uint64_t offset, bytes, total;
	enum flight_kind kind;
	int status;
	bool is_answer, is_spoilt;
	bool is_last; /* all other fragments are in place */
};

/* An address on a NIC. A device has one first in each of its endpoints. */
struct port {
	struct fake_plan *plan;
	uint32_t nic;
	uint64_t address;

	/* The wire's own. */
	struct port *next;
	int socket;
	uint64_t random, flights_made;
	struct route *routes;
	struct flight *flights;
	struct datagram *leaving, *posted;
};

/* A fake NIC cannot reach a real GPU. Refusing its memory makes ferry use the host's. */
bool wire_reaches(void *memory);

/* It covers all state of the devices too. The calls below need it, and the device's have it. */
void wire_lock(void);
void wire_unlock(void);

/* Takes an address from `first` to `first + count - 1` that is free in all processes. */
void port_open(struct port *port, uint32_t nic, uint64_t first, uint32_t count);

/* This one takes the lock itself. It frees the flights. */
void port_close(struct port *port);

/* The source is read some time later. */
void port_send(struct port *port, struct flight *flight);

/* Moves a fragment's bytes to or from its place in the transfer that starts at `memory`. */
void port_move(struct port *port, const struct packet *packet, char *bytes, char *memory);

/* ---- What a device provides ---- */

/* Returns the status. */
int device_receive(struct port *port, const struct packet *packet, char *bytes);

/* Frees the flight, or sends it again. */
void device_complete(struct port *port, struct flight *flight);

/* Any other work. True if there was some. */
bool device_turn(void);

#endif
