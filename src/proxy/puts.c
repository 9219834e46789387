/* SPDX-License-Identifier: MIT */
/*
 * Carries the callers' puts. Each is a write whose immediate data has its number on the link, so
 * the target's proxy can raise their signals in order, whatever order they arrive in. It tells the
 * sender now and then how many it has applied, which keeps those numbers short.
 */
#include "proxy/rail.h"

enum {
	CREDIT_STEP = PUT_NUMBERS / 4
};

/* ---- Sending ---- */

static const struct put_array *array_holding(const struct proxy *p, uint64_t offset, uint32_t bytes)
{
	const struct put_array *array = array_at(p, offset);

	if (array && offset + bytes - array->offset <= array->bytes)
		return array;
	return NULL;
}

/* A put with no bytes writes a word of its cell to where nobody reads. */
static bool write_make(const struct rail *r, struct ferry_desc d, uint32_t link, struct write *w)
{
	const struct proxy *p = r->proxy;
	const uint32_t bytes = desc_bytes(d);
	const struct put_array *source = array_holding(p, desc_from(d), bytes);
	const struct put_array *target = array_holding(p, desc_to(d), bytes);

	w->cookie = r->head % FERRY_PUTS_UNDER_WAY;
	w->from = p->window + p->o.puts.cells_at + ferry_cell_at(r->index, r->head, desc_from(d));
	w->source = r->cells;
	if (!bytes) {
		w->to = endpoint_spare_word(r->endpoint, link);
		return true;
	}
	if (!source || !target)
		return false;
	w->to = target->peers[r->index * p->o.links + link];
	w->to.address += desc_to(d) - target->offset;
	if (bytes >= FERRY_SMALL_BYTES) {
		w->from = p->o.arrays + desc_from(d);
		w->source = source->exposed[r->index];
	}
	return true;
}

int put_post(struct rail *r, struct ferry_desc d)
{
	const uint32_t link = r->proxy->link_of[desc_rank(d)];
	struct put_link *l = &r->put_links[link];
	struct write write;

	if (l->posted - l->credited >= PUT_NUMBERS)
		return -EAGAIN;
	if (!write_make(r, d, link, &write))
		return error_set(EINVAL, "a put to rank %u names an array that has been freed",
				 desc_rank(d));
	if (endpoint_put(r->endpoint, put_imm_make(link, l->posted, desc_signal_from_1(d)), &write,
			 OR_DEFAULT(desc_bytes(d), sizeof(uint32_t))))
		return -EAGAIN;
	l->posted++;
	r->is_under_way[write.cookie] = true;
	return 0;
}

void put_sent(void *rail, uint32_t cookie)
{
	((struct rail *)rail)->is_under_way[cookie] = false;
}

/* ---- Receiving ---- */

/* Only the rail of that pair writes the word. Pairs with the acquire in ferry_copy_wait(). */
static void put_signal_raise(const struct proxy *p, uint32_t link, uint32_t signal)
{
	const size_t nth = (size_t)p->o.peers[link] * p->o.puts.signals + signal;
	uint64_t *word = (uint64_t *)(p->window + p->o.puts.host_signals_at + nth * SECTOR_BYTES);

	__atomic_store_n(word, __atomic_load_n(word, __ATOMIC_RELAXED) + 1, __ATOMIC_RELEASE);
}

static bool credit_is_owed(const struct put_link *l)
{
	return l->applied - l->told >= CREDIT_STEP ||
	       (l->told < l->wanted && l->wanted <= l->applied);
}

int put_arrived(struct rail *r, uint32_t imm_data)
{
	const struct proxy *p = r->proxy;
	const uint32_t link = imm_link(imm_data), signal_from_1 = put_imm_signal_from_1(imm_data);
	struct put_link *l;

	if (!p->o.puts.signals || signal_from_1 > p->o.puts.signals)
		return arrival_refuse(p, imm_data);
	l = &r->put_links[link];
	l->early[put_imm_number(imm_data)] = (uint16_t)(1 + signal_from_1);
	for (uint16_t *next; *(next = &l->early[l->applied % PUT_NUMBERS]); l->applied++) {
		if (*next > 1)
			put_signal_raise(p, link, *next - 2U);
		*next = 0;
	}
	r->put_credits_due |= credit_is_owed(l);
	return 0;
}

/* ---- Credits ---- */

/* A rail that `settles` tells of all that it has applied, and asks for the same. */
void put_credits_send(struct rail *r, bool settles)
{
	if (!r->put_credits_due && !settles)
		return;
	r->put_credits_due = false;
	for (uint32_t link = 0; link < r->proxy->o.links; link++) {
		struct put_link *l = &r->put_links[link];
		const struct put_credits credits = {l->applied, settles ? l->posted : l->asked};
		const struct ctrl_payload payload = {CTRL_PUT_CREDITS, &credits, sizeof(credits),
						     .is_traffic = true};
		const bool asks = credits.wanted > MAX(l->asked, l->credited);

		if (!credit_is_owed(l) && !asks && !(settles && l->told < l->applied))
			continue;
		if (endpoint_ctrl_send(r->endpoint, link, payload)) {
			r->put_credits_due = true;
			continue;
		}
		l->told = credits.applied;
		l->asked = credits.wanted;
	}
}

/* They may overtake each other. */
void put_credits_received(struct rail *r, uint32_t link, struct put_credits credits)
{
	struct put_link *l = &r->put_links[link];

	l->credited = MAX(l->credited, MIN(credits.applied, l->posted));
	l->wanted = MAX(l->wanted, credits.wanted);
	r->put_credits_due |= credit_is_owed(l);
}

/* Whether all of this rail's are in place, and its peers know that theirs are. */
bool puts_are_settled(const struct rail *r)
{
	for (uint32_t link = 0; r->put_links && link < r->proxy->o.links; link++) {
		const struct put_link *l = &r->put_links[link];

		if (l->credited != l->posted || l->told != l->applied || !rail_has_sent(r, link))
			return false;
	}
	return r->retired == r->head;
}

struct oldest proxy_oldest(const struct proxy *p, uint32_t rail)
{
	struct oldest oldest = {__atomic_load_n(p->ctrl->retired[rail], __ATOMIC_RELAXED), -1};
	struct ferry_desc d;

	if (ring_peek(p->rings, rail, oldest.position, &d) && desc_is_put(d))
		oldest.put_to = (int32_t)desc_rank(d);
	return oldest;
}
