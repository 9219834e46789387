/* SPDX-License-Identifier: MIT */
#include "plan/unlisted.h"
#include "plan/items.h"

enum {
	COOP_PIECES = 4,	  /* of a stamped call, that are worth a coop */
	PIECE_CELLS_POSTED = 128, /* loans or weights, that take as long as one of those */
};

/* A token or a few for each of so many coops. A sum may share out its columns. */
static void tokens_share(const struct kernel_args *args, uint32_t workers, struct schedule *s)
{
	const struct route *route = &args->route;
	const uint32_t tokens = MAX(route->tokens, 1);
	const uint32_t shares =
		kind_of(args) == CALL_COMBINE ? shares_for(args, workers, tokens) : 1;

	s->slice_tokens = MIN(DIV_UP(tokens, workers), route->group_tokens.n);
	s->slice_shares = divisor_of(shares);
	s->slice_items = DIV_UP(route->tokens, s->slice_tokens) * shares;
	s->slice_workers = MIN(s->slice_items, workers);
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
	s.sms = s.coops = MIN(s.slice_workers + s.fills + 1, sms);
	return s;
}

/* Of the coops but those that are `busy`, as many as so many pieces are worth. */
static uint32_t coops_for_pieces(uint32_t pieces, uint32_t coops, uint32_t busy)
{
	return MIN(DIV_UP(pieces, COOP_PIECES), MAX(coops, busy + 1) - busy);
}

/* The last coop starts late, so it has none of the sends that all others wait for. */
static void stamped_combine_schedule(const struct kernel_args *args, struct schedule *s)
{
	const struct route *route = &args->route;
	const uint32_t peers = comm_of(args)->ranks - 1;
	const uint32_t weights = args->chunk.header_weights ? route->tokens * route->topk : 1;
	uint32_t pieces = DIV_UP(weights, PIECE_CELLS_POSTED);

	if (route->tokens <= args->chunk.box_tokens)
		pieces = (peers + 1) * MAX(route->tokens, 1) * args->chunk.box_pieces.n;
	else if (s->in_place)
		pieces = DIV_UP((peers + 1) * route->tokens * route->own_topk, PIECE_CELLS_POSTED);
	s->stamped_sends = s->boxed_sends = coops_for_pieces(pieces, s->coops, 1);
	tokens_share(args, s->coops, s);
	if (s->in_place)
		return;
	s->send_parts = divisor_of(MAX((MAX(s->coops, 2) - 2) / peers, 1));
	s->stamped_sends += peers * s->send_parts.n;
}

/* The first send of a few tokens is their slots alone. */
static void stamped_dispatch_schedule(const struct kernel_args *args, struct schedule *s)
{
	const uint32_t ranks = comm_of(args)->ranks, tokens = MAX(args->route.tokens, 1);
	const uint32_t pieces = tokens * args->chunk.box_pieces.n;

	s->send_parts = divisor_of(DIV_UP(tokens, DIV_UP(tokens, s->coops)));
	s->source_parts = divisor_of(MAX(s->coops / ranks, 1));
	if (args->route.tokens <= args->chunk.box_tokens) {
		s->boxed_sends = 1 + coops_for_pieces(pieces, s->coops, 2);
		s->stamped_workers = coops_for_pieces(ranks * pieces, s->coops, 2);
	}
	s->stamped_offer = !s->boxed_sends && can_offer_sections(args);
	s->stamped_sends = s->boxed_sends + s->send_parts.n;
}

void stamped_schedule(const struct kernel_args *args, struct schedule *s)
{
	if (kind_of(args) == CALL_COMBINE)
		stamped_combine_schedule(args, s);
	else
		stamped_dispatch_schedule(args, s);
}
