/* SPDX-License-Identifier: MIT */
#include "plan/unlisted.h"
#include "plan/items.h"

enum {
	COOP_PIECES = 4,   /* of a stamped call, that are worth a coop */
	PIECE_LOANS = 128, /* that take as long as one of those */
};

/* A token or a few for each of so many coops. A sum may share out its columns. */
static void tokens_share(const struct kernel_args *args, uint32_t workers, struct schedule *s)
{
	const struct route *route = &args->route;
	const uint32_t tokens = MAX(route->tokens, 1);
	const uint32_t shares =
		kind_of(args) == CALL_COMBINE ? shares_for(args, workers, tokens) : 1;

	s->lone_tokens = MIN(DIV_UP(tokens, workers), route->group_tokens.n);
	s->lone_shares = divisor_of(shares);
	s->lone_items = DIV_UP(route->tokens, s->lone_tokens) * shares;
	s->lone_workers = MIN(s->lone_items, workers);
}

/* One coop has the route. */
struct schedule lone_schedule(const struct kernel_args *args, uint32_t sms)
{
	struct schedule s = {.chain = CHAIN_LONE, .plan_words = plan_words_for(args, CHAIN_LONE)};

	tokens_share(args, MAX(sms - 1, 1), &s);
	if (kind_of(args) != CALL_COMBINE) {
		s.fills = fills_for(args, sms);
		s.fixed_sections = sections_are_fixed(args);
	}
	s.sms = s.coops = MIN(s.lone_workers + MAX(s.fills, 1), sms);
	return s;
}

/* Of the coops but those that are `busy`, as many as so many pieces are worth. */
static uint32_t coops_for_pieces(uint32_t pieces, uint32_t coops, uint32_t busy)
{
	return MIN(DIV_UP(pieces, COOP_PIECES), MAX(coops, busy + 1) - busy);
}

/* The last coop starts late, so it sends nothing. A dispatch's first send is its slots alone. */
void stamped_schedule(const struct kernel_args *args, struct schedule *s)
{
	const uint32_t own = MAX(args->route.tokens, 1) * args->chunk.box_pieces.n;
	const uint32_t all = comm_of(args)->ranks * own;

	if (s->in_place) {
		const uint32_t loans =
			comm_of(args)->ranks * args->route.tokens * args->route.own_topk;

		s->stamped_sends = coops_for_pieces(DIV_UP(loans, PIECE_LOANS), s->coops, 1);
		tokens_share(args, s->coops, s);
	} else if (kind_of(args) == CALL_COMBINE) {
		s->stamped_sends = coops_for_pieces(all, s->coops, 1);
	} else {
		s->stamped_sends = 1 + coops_for_pieces(own, s->coops, 2);
		s->stamped_workers = coops_for_pieces(all, s->coops, 2);
	}
}
