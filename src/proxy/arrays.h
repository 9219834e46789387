/* SPDX-License-Identifier: MIT */
/*
 * Makes registered arrays known to the NICs, and to the remote ranks. The caller's all-gather
 * serves only create, so each allocation and each free is a round of notes between the proxies. One
 * thread at a time may call these.
 */
#ifndef FERRY_PROXY_ARRAYS_H
#define FERRY_PROXY_ARRAYS_H

#include "proxy/proxy.h"

struct array_note {
	uint64_t offset, bytes;
	bool frees; /* then it leaves only once all puts on its link are in place */
	int error;  /* its sender's errno so far */
};

/* The array's whole pages, and where they are, as in struct endpoint_opts. */
struct array_pages {
	uint64_t offset, bytes;
	int gpu, dmabuf;
};

/* These two pause each rail while they call its provider, and so perhaps CUDA. */
int proxy_array_expose(struct proxy *p, struct array_pages pages);
void proxy_array_withdraw(struct proxy *p, uint64_t offset);

/* Begins a round, once the last has ended. */
void proxy_note_send(struct proxy *p, struct array_note note);
bool proxy_note_has_left(const struct proxy *p);

/*
 * False until a link's note of this round has come. Only a free's has its offset. If this rank's
 * own is of an array that it has exposed, puts to that link can use the array from now on.
 */
bool proxy_note_take(struct proxy *p, uint32_t link, struct array_note *note);

#endif
