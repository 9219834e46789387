/* SPDX-License-Identifier: MIT */
#include "util/seal.h"
#include "util/arith.h"
#include <string.h>

static uint64_t rotated(uint64_t n, unsigned bits)
{
	return n << bits | n >> (64 - bits);
}

static void rounds_run(uint64_t v[4], int rounds)
{
	while (rounds--) {
		v[0] += v[1];
		v[2] += v[3];
		v[1] = rotated(v[1], 13) ^ v[0];
		v[3] = rotated(v[3], 16) ^ v[2];
		v[0] = rotated(v[0], 32) + v[3];
		v[2] += v[1];
		v[1] = rotated(v[1], 17) ^ v[2];
		v[3] = rotated(v[3], 21) ^ v[0];
		v[2] = rotated(v[2], 32);
	}
}

uint64_t siphash(const uint64_t key[2], const void *data, size_t bytes)
{
	uint64_t v[4] = {key[0] ^ 0x736f6d6570736575, key[1] ^ 0x646f72616e646f6d,
			 key[0] ^ 0x6c7967656e657261, key[1] ^ 0x7465646279746573};

	for (size_t at = 0; at <= bytes; at += sizeof(uint64_t)) {
		uint64_t word = bytes - at < sizeof(word) ? (uint64_t)bytes << 56 : 0;

		memcpy(&word, (const char *)data + at, MIN(bytes - at, sizeof(word)));
		v[3] ^= word;
		rounds_run(v, 2);
		v[0] ^= word;
	}
	v[2] ^= 0xff;
	rounds_run(v, 4);
	return v[0] ^ v[1] ^ v[2] ^ v[3];
}

struct seal seal_from(const char *secret)
{
	struct seal seal;

	for (uint64_t i = 0; i < 2; i++) {
		seal.tag_key[i] = siphash((uint64_t[]){i, 0}, secret, strlen(secret));
		seal.pad_key[i] = siphash((uint64_t[]){i, 1}, secret, strlen(secret));
	}
	return seal;
}

static void pad_apply(const struct seal *seal, uint64_t tag, unsigned char *data, size_t bytes)
{
	for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
		const uint64_t block[] = {tag, at},
			       pad = siphash(seal->pad_key, block, sizeof(block));

		for (size_t i = 0; i < MIN(bytes - at, sizeof(pad)); i++)
			data[at + i] ^= (unsigned char)(pad >> 8 * i);
	}
}

uint64_t seal_close(const struct seal *seal, void *data, size_t bytes)
{
	const uint64_t tag = siphash(seal->tag_key, data, bytes);

	pad_apply(seal, tag, data, bytes);
	return tag;
}

bool seal_open(const struct seal *seal, uint64_t tag, void *data, size_t bytes)
{
	pad_apply(seal, tag, data, bytes);
	return siphash(seal->tag_key, data, bytes) == tag;
}
