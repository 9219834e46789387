/* SPDX-License-Identifier: MIT */
/* FNV-1a over words. It tells honest mistakes apart, and no more. */
#ifndef FERRY_UTIL_HASH_H
#define FERRY_UTIL_HASH_H

#include <stdint.h>

static inline uint32_t hash_add(uint32_t key, uint32_t word)
{
	key = (key ^ word) * 16777619;
	return key ^ key >> 15;
}

/* Spreads a number over 64 bits, so that sums of these tell sets apart. */
static inline uint64_t hash_mix(uint64_t n)
{
	n = (n ^ n >> 30) * 0xbf58476d1ce4e5b9;
	n = (n ^ n >> 27) * 0x94d049bb133111eb;
	return n ^ n >> 31;
}

static inline uint32_t hash_text(uint32_t key, const char *text)
{
	do
		key = hash_add(key, (unsigned char)*text);
	while (*text++);
	return key;
}

#endif
