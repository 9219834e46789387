/* SPDX-License-Identifier: MIT */
/* What proxies tell each other beside their writes: credits, pulses and a verdict. */
#include "proxy/rail.h"
#include <string.h>

enum word_kind {
	WORD_CREDITS = 1,
	WORD_PULSE,
	WORD_VERDICT,
};

union word {
	uint64_t credits[CHANNELS];
	struct pulse pulse;
	struct fault verdict;
};

static_assert(sizeof(union word) == FABRIC_WORD_BYTES, "a word is the fabric's");

static void word_heard(void *rail, uint32_t link, uint32_t kind, const void *bytes)
{
	struct rail *r = rail;
	struct proxy *p = r->proxy;
	struct peer *peer = &r->peers[link];
	bool own = link == p->o.links;
	union word word;

	memcpy(&word, bytes, sizeof(word));
	for (uint32_t i = 0; kind == WORD_CREDITS && !own && !r->index && i < CHANNELS; i++)
		flag_raise(far_flag(&p->o.layout, p->window, link, i, FLAG_CREDIT),
			   word.credits[i]);
	if (kind == WORD_PULSE) {
		if (word.pulse.beat / PULSE_BEAT >= peer->heard.beat / PULSE_BEAT)
			pulse_store(&peer->heard, word.pulse);
		if (word.pulse.beat & PULSE_ASKS && !own)
			r->words_due = peer->answer_due = true;
	}
	peer->verdict_heard |= kind == WORD_VERDICT;
	if (kind == WORD_VERDICT && !r->told) {
		r->verdict = word.verdict;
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
	fabric_listen(r->fabric, (struct fabric_listener){word_heard, link_failed, r});
}

/*
 * Tells the peers how many rounds the whole node has consumed. A kernel could not: it may be gone
 * before its neighbours finish. A credit may be lost if its peer has made its last call and left;
 * if that peer has not, its own deadline will pass.
 */
static int credits_send(struct rail *r)
{
	const struct proxy *p = r->proxy;
	union word word = {.pulse = {0}};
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
		if (fabric_tell(r->fabric, link, WORD_CREDITS, &word, sizeof(word.credits))) {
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

/* At each beat of the watch. The rail also asks itself, at first to learn if its NIC allows that.
 */
static void asks_renew(struct rail *r, struct pulse pulse)
{
	const struct proxy *p = r->proxy;

	r->beat = pulse.beat;
	for (uint32_t link = 0; link <= p->o.links; link++) {
		struct peer *peer = &r->peers[link];
		bool left_out = link_is_masked(p, link) && pulse.joining == pulse.joined;

		if (left_out)
			fabric_drop(r->fabric, link);
		/* A late rank must learn of its mask, even if this one is gone by then. */
		if (!left_out)
			peer->left_out = false;
		peer->answer_due = left_out && !peer->left_out;
		peer->ask_due = (pulse.beat & PULSE_ASKS && !left_out) ||
				(link == p->o.links && !peer->heard.beat);
	}
	r->words_due = true;
}

static bool pulse_tell(struct rail *r, uint32_t link)
{
	const struct proxy *p = r->proxy;
	union word word = {.pulse = pulse_load(&p->mail->pulse)};

	if (link < p->o.links)
		word.pulse = pulse_for(p->mail, p->o.peers[link]);
	if (!r->peers[link].ask_due)
		word.pulse.beat &= ~(uint64_t)PULSE_ASKS;
	if (rail_has_sent(r, link) && fabric_settled(r->fabric, link))
		word.pulse.beat |= PULSE_SETTLED;
	if (fabric_tell(r->fabric, link, WORD_PULSE, &word, sizeof(word.pulse)))
		return false;
	r->peers[link].left_out = word.pulse.beat & PULSE_MASKED;
	return true;
}

static void dues_send(struct rail *r)
{
	const struct proxy *p = r->proxy;

	r->words_due = false;
	for (uint32_t link = 0; link <= p->o.links; link++) {
		struct peer *peer = &r->peers[link];

		if (peer->verdict_due)
			peer->verdict_due = fabric_tell(r->fabric, link, WORD_VERDICT,
							&p->mail->verdict, sizeof(struct fault));
		if ((peer->ask_due || peer->answer_due) && pulse_tell(r, link))
			peer->ask_due = peer->answer_due = false;
		r->words_due |= peer->verdict_due || peer->ask_due || peer->answer_due;
	}
}

int words_send(struct rail *r)
{
	const struct proxy *p = r->proxy;
	int sent = r->index ? 0 : credits_send(r);

	/* Relaxed: it only says when to look. */
	if (__atomic_load_n(&p->mail->pulse.beat, __ATOMIC_RELAXED) != r->beat)
		asks_renew(r, pulse_load(&p->mail->pulse));
	/* Pairs with the release in fault_declare(). With masks, the others go on without it. */
	if (!r->judged && !p->o.masks && __atomic_load_n(&p->mail->judged, __ATOMIC_ACQUIRE)) {
		for (uint32_t link = 0; link < p->o.links; link++)
			r->peers[link].verdict_due = true;
		r->judged = r->words_due = true;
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

struct pulse proxy_pulse(const struct proxy *p, uint32_t rail, uint32_t link)
{
	return pulse_load(&p->rails[rail].peers[link].heard);
}

const struct fault *proxy_verdict(const struct proxy *p)
{
	for (uint32_t rail = 0; rail < p->o.layout.rails; rail++)
		if (__atomic_load_n(&p->rails[rail].told, __ATOMIC_ACQUIRE))
			return &p->rails[rail].verdict;
	return NULL;
}
