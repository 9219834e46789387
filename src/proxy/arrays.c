/* SPDX-License-Identifier: MIT */
#include "proxy/rail.h"
#include <stdlib.h>

/* ---- The caller's thread ---- */

/* A proxy reads an array's pages only for a descriptor that names it, which comes later. */
static void pages_set(struct proxy *p, const struct put_array *array, struct put_array *to)
{
	for (uint64_t at = 0; at < array->bytes; at += ARRAY_PAGE_BYTES)
		p->array_at[(array->offset + at) / ARRAY_PAGE_BYTES] = to;
}

int proxy_array_expose(struct proxy *p, struct array_pages pages)
{
	const struct exposure exposure = {p->o.arrays + pages.offset, pages.bytes, pages.gpu,
					  pages.dmabuf, .is_target = true};
	const size_t places = (size_t)p->o.layout.rails * p->o.links;
	struct put_array *array = calloc(1, sizeof(*array) + places * sizeof(*array->peers));
	int err = 0;

	if (!array)
		return error_memory();
	array->offset = pages.offset;
	array->bytes = pages.bytes;
	pages_set(p, array, array);
	for (struct rail *r = p->rails; !err && r < p->rails + p->o.layout.rails; r++) {
		rail_pause(r);
		err = endpoint_expose(r->endpoint, exposure, &array->exposed[r->index],
				      &array->own[r->index]);
		rail_resume(r);
	}
	if (err) /* NOLINT(clang-analyzer-unix.Malloc): its pages hold it */
		proxy_array_withdraw(p, pages.offset);
	return err;
}

void proxy_array_withdraw(struct proxy *p, uint64_t offset)
{
	struct put_array *array = array_at(p, offset);

	for (struct rail *r = p->rails; r < p->rails + p->o.layout.rails; r++) {
		rail_pause(r);
		if (array->exposed[r->index])
			endpoint_withdraw(r->endpoint, array->exposed[r->index]);
	}
	pages_set(p, array, NULL);
	for (struct rail *r = p->rails; r < p->rails + p->o.layout.rails; r++)
		rail_resume(r);
	free(array);
}

/* Once the threads have ended. The endpoints withdraw the regions as they close. */
void arrays_forget(struct proxy *p)
{
	for (uint64_t at = 0; p->array_at && at < MOST_ARRAYS_BYTES; at += ARRAY_PAGE_BYTES) {
		struct put_array *array = array_at(p, at);

		if (array)
			pages_set(p, array, NULL);
		free(array);
	}
	free(p->array_at);
}

static bool note_has_array(struct array_note note)
{
	return !note.frees && !note.error;
}

void proxy_note_send(struct proxy *p, struct array_note note)
{
	p->note = note;
	for (uint32_t rail = 0; rail < p->o.layout.rails; rail++) {
		p->rails[rail].note_place = (struct remote_place){.address = note.offset};
		if (note_has_array(note))
			p->rails[rail].note_place = array_at(p, note.offset)->own[rail];
	}
	/* Pairs with the acquire in notes_send(). */
	__atomic_store_n(&p->round, p->round + 1, __ATOMIC_RELEASE);
}

bool proxy_note_has_left(const struct proxy *p)
{
	for (uint32_t rail = 0; rail < p->o.layout.rails; rail++)
		if (__atomic_load_n(&p->rails[rail].noted, __ATOMIC_ACQUIRE) != p->round)
			return false;
	return true;
}

bool proxy_note_take(struct proxy *p, uint32_t link, struct array_note *note)
{
	for (uint32_t rail = 0; rail < p->o.layout.rails; rail++) {
		const struct note_msg *msg = &p->rails[rail].put_links[link].notes[p->round % 2];
		/* Pairs with the release in note_received(). */
		const union note_word last = {__atomic_load_n(&msg->last.word, __ATOMIC_ACQUIRE)};

		if (last.round != (uint16_t)p->round)
			return false;
		*note = (struct array_note){msg->place.address, last.bytes, last.frees, last.error};
		if (note_has_array(p->note))
			array_at(p, p->note.offset)->peers[rail * p->o.links + link] = msg->place;
	}
	return true;
}

/* ---- A rail's ---- */

void notes_send(struct rail *r)
{
	const struct proxy *p = r->proxy;
	const uint64_t round = __atomic_load_n(&p->round, __ATOMIC_ACQUIRE);
	struct note_msg msg;
	const struct ctrl_payload payload = {CTRL_NOTE, &msg, .bytes = sizeof(msg)};
	bool has_left = true;

	if (r->noted == round)
		return;
	if (p->note.frees && !p->note.error) {
		put_credits_send(r, true);
		if (!puts_are_settled(r))
			return;
	}
	msg = (struct note_msg){.place = r->note_place};
	msg.last.bytes = p->note.bytes;
	msg.last.frees = p->note.frees;
	msg.last.error = (uint32_t)p->note.error;
	msg.last.round = (uint16_t)round;
	for (uint32_t link = 0; link < p->o.links; link++) {
		struct put_link *l = &r->put_links[link];

		if (l->noted != round && !endpoint_ctrl_send(r->endpoint, link, payload))
			l->noted = round;
		has_left &= l->noted == round;
	}
	if (has_left)
		__atomic_store_n(&r->noted, round, __ATOMIC_RELEASE);
}

void note_received(struct rail *r, uint32_t link, struct note_msg note)
{
	struct note_msg *kept = &r->put_links[link].notes[note.last.round % 2];

	kept->place = note.place;
	__atomic_store_n(&kept->last.word, note.last.word, __ATOMIC_RELEASE);
}
