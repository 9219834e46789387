/* SPDX-License-Identifier: MIT */
/* Hides and authenticates short records under a shared secret, with SipHash-2-4 alone. */
#ifndef FERRY_UTIL_SEAL_H
#define FERRY_UTIL_SEAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct seal {
	uint64_t tag_key[2], pad_key[2];
};

uint64_t siphash(const uint64_t key[2], const void *data, size_t bytes);

struct seal seal_from(const char *secret);

/* Both work in place. The tag of the plain text is also the pad's nonce, as in SIV. */
uint64_t seal_close(const struct seal *seal, void *data, size_t bytes);
bool seal_open(const struct seal *seal, uint64_t tag, void *data, size_t bytes);

#endif
