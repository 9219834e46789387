/* SPDX-License-Identifier: MIT */
/*
 * Tells the peers how many rounds the whole node has consumed. A kernel could not: it may be gone
 * before its local peers finish. The end of a call is held back, since the next call's headers
 * usually tell of it: see kernel/transport/credit.h.
 *
 * A credit may be lost if its peer has made its last call and left. If that peer has not, its own
 * deadline will pass.
 */
#include "proxy/rail.h"
#include <string.h>

void credits_received(struct rail *r, uint32_t link, struct credits credits)
{
	uint64_t *has_asked = r->peers[link].has_asked;

	for (uint32_t channel = 0; channel < CHANNELS; channel++) {
		signal_raise(
			signal_of(r->proxy, r->proxy->o.local_rank, link, channel, SIGNAL_CREDIT),
			credits.rounds[channel]);
		if (credits.asks >> channel & 1)
			has_asked[channel] = MAX(has_asked[channel], credits.rounds[channel]);
	}
	if (credits.asks)
		r->credits_done = (struct credit_state){0};
}

/* Relaxed: the kernels' words only say when to send. A closing rank needs all credits settled. */
static struct credit_state state_read(const struct proxy *p)
{
	const bool is_closing = __atomic_load_n(&p->closing_ns, __ATOMIC_RELAXED);
	struct credit_state state;

	for (uint32_t channel = 0; channel < CHANNELS; channel++) {
		const uint64_t progress = node_progress(p, channel);
		uint64_t due = __atomic_load_n(&p->ctrl->credit_due[channel], __ATOMIC_RELAXED);
		uint64_t asked = __atomic_load_n(&p->ctrl->credit_asked[channel], __ATOMIC_RELAXED);

		if (is_closing)
			asked = progress_of(p, p->o.local_rank, channel);
		if (progress % SEQ_PER_CALL)
			due = progress;
		state.of[channel].progress = progress;
		state.of[channel].due = due;
		state.of[channel].asked = asked;
	}
	return state;
}

/* Fills in a link's message, and says whether it needs one. */
static bool credits_make(const struct rail *r, uint32_t link, const struct credit_state *state,
			 struct credits *credits)
{
	const struct proxy *p = r->proxy;
	const struct peer *peer = &r->peers[link];
	bool is_owed = false;

	credits->asks = 0;
	for (uint32_t channel = 0; channel < CHANNELS; channel++) {
		const uint64_t progress = state->of[channel].progress,
			       asked = state->of[channel].asked;
		const uint64_t dues[] = {state->of[channel].due, asked, peer->has_asked[channel]};

		credits->rounds[channel] = progress;
		for (size_t i = 0; i < ARRAY_LENGTH(dues); i++)
			is_owed |= peer->credited[channel] < dues[i] && dues[i] <= progress;
		if (peer->asked[channel] < asked && asked <= progress &&
		    *signal_of(p, p->o.local_rank, link, channel, SIGNAL_CREDIT) < asked)
			credits->asks |= 1U << channel;
	}
	return is_owed || credits->asks;
}

int credits_send(struct rail *r)
{
	const struct credit_state state = state_read(r->proxy);
	struct credits credits;
	const struct ctrl_payload payload = {CTRL_CREDITS, &credits, sizeof(credits),
					     .is_traffic = true};
	bool refused = false;
	int sent = 0;

	if (!memcmp(&r->credits_done, &state, sizeof(state)))
		return 0;
	for (uint32_t link = 0; link < r->proxy->o.stream_links; link++) {
		struct peer *peer = &r->peers[link];

		if (!link_stands(r->proxy, link, STANDING_PARTNER) ||
		    !credits_make(r, link, &state, &credits))
			continue;
		if (endpoint_ctrl_send(r->endpoint, link, payload)) {
			refused = true;
			continue;
		}
		for (uint32_t channel = 0; channel < CHANNELS; channel++) {
			peer->credited[channel] = credits.rounds[channel];
			if (credits.asks >> channel & 1)
				peer->asked[channel] = credits.rounds[channel];
		}
		sent++;
	}
	if (!refused)
		r->credits_done = state;
	return sent;
}
