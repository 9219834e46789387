/* SPDX-License-Identifier: MIT */
/* What proxies tell each other beside their writes: credits, heartbeats and a first error. */
#include "proxy/rail.h"
#include <string.h>

enum word_kind {
	WORD_CREDITS = 1,
	WORD_HEARTBEAT,
	WORD_ERROR,
};

union word {
	uint64_t credits[CHANNELS];
	struct heartbeat heartbeat;
	struct fault first_error;
};

static_assert(sizeof(union word) == CTRL_PAYLOAD_BYTES, "a word is the fabric's");

static void word_heard(void *rail, uint32_t link, uint32_t kind, const void *bytes)
{
	struct rail *r = rail;
	struct proxy *p = r->proxy;
	struct peer *peer = &r->peers[link];
	bool own = link == p->o.links;
	union word word;

	memcpy(&word, bytes, sizeof(word));
	for (uint32_t i = 0; kind == WORD_CREDITS && !own && !r->index && i < CHANNELS; i++)
		signal_raise(host_signal(&p->o.layout, p->window, link, i, SIGNAL_CREDIT),
			     word.credits[i]);
	if (kind == WORD_HEARTBEAT) {
		if (word.heartbeat.beat / HEARTBEAT_TICK >= peer->heard.beat / HEARTBEAT_TICK)
			heartbeat_store(&peer->heard, word.heartbeat);
		if (word.heartbeat.beat & HEARTBEAT_ASKS && !own)
			r->words_due = peer->answer_due = true;
	}
	peer->error_heard |= kind == WORD_ERROR;
	if (kind == WORD_ERROR && !r->told) {
		r->first_error = word.first_error;
		__atomic_store_n(&r->told, true, __ATOMIC_RELEASE);
	}
}

static void link_failed(void *rail, uint32_t link, int code)
{
	struct rail *r = rail;

	rail_note_trouble(r);
	__atomic_store_n(&r->peers[link].broken, code ? code : EIO, __ATOMIC_RELEASE);
}

void words_listen(struct rail *r)
{
	endpoint_listen(r->fabric, (struct endpoint_listener){word_heard, link_failed, r});
}

/*
 * Tells the peers how many rounds the whole node has consumed. A kernel could not: it may be gone
 * before its local peers finish. A credit may be lost if its peer has made its last call and left;
 * if that peer has not, its own deadline will pass.
 */
static int credits_send(struct rail *r)
{
	const struct proxy *p = r->proxy;
	union word word = {.heartbeat = {0}};
	bool refused = false;
	int sent = 0;

	for (uint32_t channel = 0; channel < CHANNELS; channel++) {
		word.credits[channel] = UINT64_MAX;
		for (uint32_t local = 0; local < p->o.locals; local++) {
			uint64_t progress = progress_of(p, local, channel);

			word.credits[channel] = MIN(word.credits[channel], progress);
		}
	}
	if (!memcmp(r->all_credited, word.credits, sizeof(word.credits)))
		return 0;
	for (uint32_t link = 0; link < p->o.links; link++) {
		uint64_t *credited = r->peers[link].credited;

		if (!memcmp(credited, word.credits, sizeof(word.credits)) ||
		    link_is_masked(p, link))
			continue;
		if (endpoint_ctrl_send(r->fabric, link, WORD_CREDITS, &word,
				       sizeof(word.credits))) {
			refused = true;
		} else {
			memcpy(credited, word.credits, sizeof(word.credits));
			sent++;
		}
	}
	if (!refused)
		memcpy(r->all_credited, word.credits, sizeof(word.credits));
	return sent;
}

/* At each beat of the watchdog. The rail also asks itself, at first to learn if its NIC allows
 * that.
 */
static void asks_renew(struct rail *r, struct heartbeat heartbeat)
{
	const struct proxy *p = r->proxy;

	r->beat = heartbeat.beat;
	for (uint32_t link = 0; link <= p->o.links; link++) {
		struct peer *peer = &r->peers[link];
		bool left_out = link_is_masked(p, link) && heartbeat.joining == heartbeat.joined;

		if (left_out)
			endpoint_drop(r->fabric, link);
		/* A late rank must learn of its mask, even if this one is gone by then. */
		if (!left_out)
			peer->left_out = false;
		peer->answer_due = left_out && !peer->left_out;
		peer->ask_due = (heartbeat.beat & HEARTBEAT_ASKS && !left_out) ||
				(link == p->o.links && !peer->heard.beat);
	}
	r->words_due = true;
}

static bool heartbeat_tell(struct rail *r, uint32_t link)
{
	const struct proxy *p = r->proxy;
	union word word = {.heartbeat = heartbeat_load(&p->ctrl->heartbeat)};

	if (link < p->o.links)
		word.heartbeat = heartbeat_for(p->ctrl, p->o.peers[link]);
	if (!r->peers[link].ask_due)
		word.heartbeat.beat &= ~(uint64_t)HEARTBEAT_ASKS;
	if (rail_has_sent(r, link) && endpoint_settled(r->fabric, link))
		word.heartbeat.beat |= HEARTBEAT_SETTLED;
	if (endpoint_ctrl_send(r->fabric, link, WORD_HEARTBEAT, &word, sizeof(word.heartbeat)))
		return false;
	r->peers[link].left_out = word.heartbeat.beat & HEARTBEAT_MASKED;
	return true;
}

static void dues_send(struct rail *r)
{
	const struct proxy *p = r->proxy;

	r->words_due = false;
	for (uint32_t link = 0; link <= p->o.links; link++) {
		struct peer *peer = &r->peers[link];

		if (peer->error_due)
			peer->error_due =
				endpoint_ctrl_send(r->fabric, link, WORD_ERROR,
						   &p->ctrl->first_error, sizeof(struct fault));
		if ((peer->ask_due || peer->answer_due) && heartbeat_tell(r, link))
			peer->ask_due = peer->answer_due = false;
		r->words_due |= peer->error_due || peer->ask_due || peer->answer_due;
	}
}

int words_send(struct rail *r)
{
	const struct proxy *p = r->proxy;
	int sent = r->index ? 0 : credits_send(r);

	/* Relaxed: it only says when to look. */
	if (__atomic_load_n(&p->ctrl->heartbeat.beat, __ATOMIC_RELAXED) != r->beat)
		asks_renew(r, heartbeat_load(&p->ctrl->heartbeat));
	/* Pairs with the release in fault_declare(). With masks, the others go on without it. */
	if (!r->has_error && !p->o.masks &&
	    __atomic_load_n(&p->ctrl->has_error, __ATOMIC_ACQUIRE)) {
		for (uint32_t link = 0; link < p->o.links; link++)
			r->peers[link].error_due = true;
		r->has_error = r->words_due = true;
	}
	if (r->words_due)
		dues_send(r);
	return sent;
}

int proxy_broken(struct proxy *p, uint32_t rail, uint32_t link)
{
	int *broken = &p->rails[rail].peers[link].broken;

	return __atomic_load_n(broken, __ATOMIC_RELAXED)
		       ? __atomic_exchange_n(broken, 0, __ATOMIC_ACQUIRE)
		       : 0;
}

struct heartbeat proxy_heartbeat(const struct proxy *p, uint32_t rail, uint32_t link)
{
	return heartbeat_load(&p->rails[rail].peers[link].heard);
}

const struct fault *proxy_error(const struct proxy *p)
{
	for (uint32_t rail = 0; rail < p->o.layout.rails; rail++)
		if (__atomic_load_n(&p->rails[rail].told, __ATOMIC_ACQUIRE))
			return &p->rails[rail].first_error;
	return NULL;
}
