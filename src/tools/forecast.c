/* SPDX-License-Identifier: MIT */
#include "tools/forecast.h"
#include "plan/chunking.h"
#include "plan/formats.h"
#include "plan/route_layout.h"
#include "plan/schedule.h"
#include "proto/format.h"
#include "tools/print.h"
#include "util/error.h"

/* Rank 0's plans. */
struct paper {
	struct rank_map map;
	struct window_plan window;
	struct route route;
};

static int paper_make(const struct question *q, struct paper *p)
{
	const struct window_request request = {q->budget_bytes, q->tokens,  q->hidden,
					       q->topk,		.rails = 1, .direct = true};
	const struct ferry_route route = {.tokens = q->tokens,
					  .max_tokens = q->tokens,
					  .experts = q->experts,
					  .topk = q->topk};
	const uint32_t ranks = q->nodes * q->node_ranks;
	uint16_t node_of[FERRY_MAX_RANKS];

	if (ranks > FERRY_MAX_RANKS)
		return error_set(EINVAL, "%u nodes of %u ranks: the limit is %d ranks", q->nodes,
				 q->node_ranks, FERRY_MAX_RANKS);
	for (uint32_t rank = 0; rank < ranks; rank++)
		node_of[rank] = (uint16_t)(rank / q->node_ranks);
	rank_map_make(&p->map, 0, ranks, node_of, q->masks);
	route_layout(&p->map, 0, &route, &p->route);
	return window_plan_make(&p->map, request, &p->window);
}

/* A header, and each chunk that does not ride with it. A combine leaves out empty ones. */
static double link_writes(const struct kernel_args *args)
{
	const uint32_t each = args->chunk.tokens, topk = args->route.topk;
	const uint32_t nodes = comm_of(args)->nodes, tokens = args->route.tokens;
	const uint32_t later = tokens - (args->schedule.headers_ride ? MIN(tokens, each) : 0);
	const uint32_t whole = later / each;

	if (kind_of(args) != CALL_COMBINE)
		return (uint32_t)(1 + DIV_UP(later, each));
	if (tokens <= args->chunk.direct_tokens)
		return 1;
	return 1 + whole * even_share(nodes, each * topk) + even_share(nodes, later % each * topk);
}

static int call_forecast(const struct question *q, const struct paper *p,
			 struct chunk_request request, struct call_forecast *f)
{
	const uint32_t links = p->map.nodes - 1;
	struct kernel_args args = {
		.call.shape = {[SHAPE_KIND] = request.combines ? CALL_COMBINE : CALL_DISPATCH},
		.call.halves = HALF_BOTH,
		.call.moves = true,
		.route = p->route,
	};
	const struct chunk_layout *chunk = &args.chunk;
	int err = chunking_make(&p->map, &p->window, &p->route, request, &args.row, &args.chunk);

	if (err)
		return err;
	rank_map_counts(&p->map, &args.transport.comm);
	/* No write depends on the device. */
	args.schedule = schedule_make(&args, (struct device_share){1, 1, .cache_bytes = 1 << 20});
	f->chunk_tokens = chunk->tokens;
	f->rounds = MAX(DIV_UP(q->tokens, chunk->tokens * chunk->round_chunks.n), ROUNDS) - ROUNDS;
	f->writes = links * link_writes(&args);
	f->credit_messages = links * (f->rounds + (f->rounds ? 1.0 : 0));
	f->wire_bytes = links * even_share(p->map.nodes, q->topk) * q->tokens *
			(args.row.payload_bytes + args.row.scale_count * args.row.scale_bytes);
	return 0;
}

int forecast_make(const struct question *q, struct forecast *f)
{
	static struct paper p;
	const uint32_t format = q->fp8 ? FERRY_FP8 : FERRY_BF16;
	const struct chunk_request out = {q->tokens, format_row_bytes(format, q->hidden),
					  format_scale_words(format, q->hidden),
					  .scale_bytes = sizeof(float)};
	const struct chunk_request back = {q->tokens, (uint64_t)q->hidden * BF16_BYTES,
					   .combines = true, .allows_direct = true};
	int err = paper_make(q, &p);

	if (!err)
		err = call_forecast(q, &p, out, &f->dispatch);
	if (!err)
		err = call_forecast(q, &p, back, &f->combine);
	f->window_bytes = window_plan_bytes(&p.window);
	return err;
}

static double rounded(double value)
{
	return value >= 0 ? (double)(uint64_t)(value + 0.5) : value;
}

static void call_print(const struct question *q, const char *name, const struct call_forecast *f)
{
	print_record("call");
	print_text("name", "%s", name);
	print_number("chunk_tokens", f->chunk_tokens);
	print_bool("fits_send_half", !f->rounds);
	print_number("rounds_after_credit", f->rounds);
	print_number("writes", rounded(f->writes));
	print_number("credit_messages", f->credit_messages);
	print_number("wire_bytes", rounded(f->wire_bytes));
	print_number("wire_limit_us", rounded(f->wire_bytes / q->gb_per_s / 1e2) / 10);
	print_close();
}

void forecast_print(const struct question *q, const struct forecast *f)
{
	print_number("ranks", q->nodes * q->node_ranks);
	print_number("window_bytes", (double)f->window_bytes);
	print_list("calls");
	call_print(q, "dispatch", &f->dispatch);
	call_print(q, "combine", &f->combine);
	print_close();
}
