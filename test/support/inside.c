/* SPDX-License-Identifier: MIT */
#include "test/support/inside.h"
#include "api/group.h"

struct transport inside_transport(struct rank *r, uint32_t channel)
{
	struct transport t = {r->group->comm->dev, .channel = channel};

	stream_wait(r->stream);
	transport_aim(&t);
	return t;
}

uint64_t inside_word(struct rank *r, const uint64_t *at)
{
	uint64_t word;

	stream_copy(r->stream, &word, at, sizeof(word));
	return word;
}

void inside_set_in_place(struct rank *r, uint32_t bytes)
{
	r->group->comm->device->in_place = (struct in_place_bytes){bytes, bytes};
}
