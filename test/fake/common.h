/* SPDX-License-Identifier: MIT */
/* What the fake devices and the stand-in share. */
#ifndef FERRY_FAKE_COMMON_H
#define FERRY_FAKE_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define CONTAINER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* Aborts: the program has done what a device forbids, or what is not modelled. */
__attribute__((format(printf, 1, 2))) _Noreturn void breach(const char *format, ...);
#define RULE(holds, ...) ((holds) ? (void)0 : breach(__VA_ARGS__))

void *zeroed(size_t bytes);

/* Whether a countdown ends now. One at 0 never does. */
bool countdown(_Atomic uint32_t *left);

struct field {
	const char *name;
	_Atomic uint32_t *value;
	uint32_t fallback;
};

/* A variable holds a name and then fields, as in "cxi nics=8 seed=3". The last of a field wins. */
bool variable_names(const char *variable, const char *name);
void fields_read(const char *variable, const struct field *fields, size_t n);

struct pci_address {
	unsigned domain, bus, device;
};

/* The n-th of those that NIC_BUSES lists, parted by commas; or one that no machine has. */
struct pci_address nic_address(uint32_t nic);

#endif
