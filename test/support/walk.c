/* SPDX-License-Identifier: MIT */
#include "test/support/walk.h"
#include <errno.h>
#include <stdio.h>
#include <sys/param.h>

enum {
	MOST_MASKED_VALUES = 250000 /* in the answers to a rank's tokens */
};

static void ids_draw(uint64_t *state, struct job *job)
{
	uint32_t empty = one_in(state, 2) ? 1000 : 1 + random_below(state, 4);
	uint32_t favoured = one_in(state, 3) ? 1 + random_below(state, job->experts) : job->experts;

	job_route_evenly(job, random_next(state));
	for (size_t at = 0; at < job_slots(job, job->ranks, 0); at++)
		job->ids[at] = one_in(state, empty) ? -1 : job->ids[at] % favoured;
}

static void layout_draw(uint64_t *state, struct job *job)
{
	job->layout = random_below(state, 2);
	job->stride = 0;
	if (one_in(state, 3) && job->first[job->ranks] * job->topk < 2000)
		job->stride = job->first[job->ranks] * (job->layout ? job->topk : 1) + 1;
	else if (one_in(state, 2))
		job->align = 1 + random_below(state, 20);
	job->zero_pad = !job->stride && one_in(state, 2);
	job->spare_rows = one_in(state, 2) ? random_below(state, 9) : 0;
	job->id_bytes = 4 * random_below(state, 3);
	job->column_scales = one_in(state, 2);
	job->gap_bytes = one_in(state, 3) ? 2 << random_below(state, 5) : 0;
	job->bare = one_in(state, 5);
	job->out_id_bytes = 4 * random_below(state, 3);
	job->global_ids = one_in(state, 3);
	job->all_weights = one_in(state, 3);
	job->sorted = job->layout == FERRY_PER_RANK && one_in(state, 3);
}

static uint64_t ranks_draw(uint64_t *state)
{
	return one_in(state, 4) ? random_next(state) : JOB_ALL_RANKS;
}

/* Mostly on all ranks, since a dispatch is in place only if its whole node is. */
static void arrays_draw(uint64_t state, struct job *job)
{
	if (one_in(&state, 2)) {
		job->rows_in_place = ranks_draw(&state);
		job->scales_in_place = ranks_draw(&state);
	}
	if (one_in(&state, 2))
		job->answers_in_place = ranks_draw(&state);
	job->array_shift_bytes = random_below(&state, 100) * (one_in(&state, 4) ? 4 : 16);
}

/* Some jobs trade the formats that they have drawn for those that only the full build holds. */
static void formats_draw(uint64_t state, struct job *job)
{
	if (one_in(&state, 3))
		job->sum_format = one_in(&state, 2) ? FERRY_FP16 : FERRY_FP32;
	if (!job->sums && one_in(&state, 3))
		job->sums = FERRY_FP8_SUMS;
	if (job->format == FERRY_BF16 && one_in(&state, 2))
		job->format = job->sum_format;
	if (job->sum_format == FERRY_FP32) {
		job->hidden = (job->hidden + 1) / 2;
		job->gap_bytes *= 2;
	}
	if (ferry_format_info(job->format)->block && one_in(&state, 2)) {
		job->format = one_in(&state, 2) ? FERRY_MXFP8 : FERRY_NVFP4;
		job->hidden = (job->hidden + 31) / 32 * 32;
		job->gap_bytes *= 8;
		job->array_shift_bytes *= 4;
	}
	if (job->format == FERRY_NVFP4 && one_in(&state, 2))
		job->global_scale = (float)(1 + random_below(&state, 100000)) / 97;
	job->tiled_scales = job->column_scales && job->scale_bytes % 4 == 0 && one_in(&state, 2);
	job->column_scales &= !job->tiled_scales;
}

/* Every rank draws the same job. With the default window, most are such as may be stamped. */
static void round_trip_draw(struct rank *r, uint64_t *state, struct round_trip *t, bool small)
{
	uint32_t large = r->team->masks ? 200 : 700;
	const bool for_boxes = !r->team->window_bytes && !one_in(state, 4);
	uint32_t each[MOST_WALKERS],
		most = for_boxes ? 8 : (small || one_in(state, 3) ? 10 : large);
	struct shape shape = {.each = each, .experts = 1 + random_below(state, 300)};
	uint32_t sums = one_in(state, 3) ? FERRY_NO_NODE_SUM << random_below(state, 2) : 0;
	struct job *job = &t->job;

	shape.topk = 1 + random_below(state, one_in(state, 4) ? FERRY_MAX_TOPK : 8);
	shape.hidden = 1 + random_below(state, 600);
	if (!one_in(state, 3) || for_boxes)
		shape.hidden = (shape.hidden + 15) / 16 * 16;
	/* Without node sums a token has a row for each slot, and those must fit these windows. */
	if ((sums || small) && !for_boxes) {
		shape.topk = 1 + (shape.topk - 1) % 8;
		shape.hidden = 1 + (shape.hidden - 1) % 96;
	}
	/* With masks a rank works each sum out twice, and must still keep the deadline. */
	if (r->team->masks)
		most = MIN(most, MOST_MASKED_VALUES / (shape.topk * shape.hidden));
	for (uint32_t i = 0; i < r->ranks; i++)
		each[i] = one_in(state, 5) ? 0 : random_below(state, most + 1);
	round_trip_plan(r, t, random_below(state, 2), shape);
	ids_draw(state, job);
	layout_draw(state, job);
	job->seed = random_next(state);
	job->plain = false;
	job->sums = sums;
	job->max_tokens = one_in(state, 2) ? most : 0;
	job->format = random_below(state, FERRY_FP8_UE8M0 + 1);
	if (job->format < FERRY_FP8 && one_in(state, 2)) {
		job->scale_count = 1 + random_below(state, 40);
		job->scale_bytes = 1 << random_below(state, 3);
	}
	job->weighted = one_in(state, 2);
	job->late_weights = job->weighted && one_in(state, 2);
	job->grads = one_in(state, 2);
	job->column_scales &= !r->team->masks;
	job->biases = random_below(state, 3);
	if (for_boxes) {
		job->max_tokens = most;
		job->sums = job->biases = job->gap_bytes = 0;
		job->grads = job->sorted = false;
	}
	arrays_draw(job->seed, job);
	if (!for_boxes && one_in(state, 2))
		formats_draw(~job->seed, job);
}

struct team team_draw(uint64_t *state, uint32_t least_ranks, bool masks, uint32_t nodes[MOST_RANKS])
{
	uint64_t most = MAX(MIN(team_number("TEST_RANKS", MOST_RANKS), MOST_RANKS), least_ranks);
	uint32_t ranks = least_ranks + random_below(state, (uint32_t)most + 1 - least_ranks);
	uint32_t labels = 1 + random_below(state, ranks);
	struct team team = {.ranks = ranks, .nodes = nodes, .masks = masks};

	for (uint32_t i = 0; i < ranks; i++)
		nodes[i] = random_below(state, labels);
	/* At worst a rank has 4 buffers of 12 KiB for each other rank, and more to stand in with.
	 */
	team.window_bytes = (300 + 52 * ranks * (1 + 2 * masks + random_below(state, 3))) << 10;
	/* Only the default has boxes. */
	if (labels == 1 && one_in(state, 2))
		team.window_bytes = 0;
	team.sms = team_on_gpu() && one_in(state, 2) ? 0 : 1 + random_below(state, 4);
#ifdef __SANITIZE_THREAD__ /* which cannot see the order that another rank's signals give */
	for (uint32_t i = 0; (team.sms > 1 || masks) && i < ranks; i++)
		nodes[i] = i;
#endif
	return team;
}

void walk_open(struct rank *r, struct walk *w, uint64_t seed, bool brisk)
{
	*w = (struct walk){.state = seed, .own = seed + r->id, .brisk = brisk};
	snprintf(r->note, sizeof(r->note), ", seed %llu", (unsigned long long)seed);
	for (struct leg *l = w->legs; l < w->legs + TRIPS; l++) {
		round_trip_draw(r, &w->state, &l->round_trip, brisk);
		survivors_open(r, &l->survivors);
		round_trip_open(r, &l->round_trip);
		/* Ranks need not spread their work alike. */
		l->round_trip.x.dispatch.sms = random_below(&w->own, 4);
		l->round_trip.x.combine.sms = random_below(&w->own, 4);
		/* With masks such a call cannot run again, and so is lost with a rank. */
		l->round_trip.x.dispatch.send_all = r->team->masks && one_in(&w->state, 4);
		l->round_trip.x.combine.send_all = r->team->masks && one_in(&w->state, 4);
	}
}

void walk_close(struct rank *r, struct walk *w)
{
	for (struct leg *l = w->legs; l < w->legs + TRIPS; l++) {
		round_trip_close(r, &l->round_trip);
		survivors_close(r, &l->survivors);
	}
	rank_meet(r);
}

void walk_restart(struct walk *w, uint64_t seed)
{
	w->state = seed;
	w->moves = 0;
	for (struct leg *l = w->legs; l < w->legs + TRIPS; l++) {
		l->call = 0;
		l->combines = false;
		l->round_trip.routing = ROUTE_FUSED;
		l->round_trip.job.seed = random_next(&w->state);
		round_trip_renew(&l->round_trip);
	}
}

/* Completes the leg's open call, or starts its next one: whole, or only the send half. */
static int leg_call(struct rank *r, struct walk *w, struct leg *l, bool half)
{
	uint32_t open = l->call, *call = half ? &l->call : NULL;
	struct exchange *x = &l->round_trip.x;
	int err;

	l->call = 0;
	if (open)
		return ferry_complete(r->group, open, r->stream);
	if (r->team->masks)
		survivors_begin(r, &l->survivors, &l->round_trip);
	if (l->combines)
		return exchange_combine(x, call);
	/* Each rank's own choice. With masks, the counts need not be the reference's. */
	if (l->round_trip.routing == ROUTE_FUSED && !half && !r->team->masks &&
	    one_in(&w->own, r->team->window_bytes ? 2 : 4 * r->ranks))
		return exchange_dispatch(x, ROUTE_ANNOUNCED, NULL);
	if (!r->team->masks || l->round_trip.routing != ROUTE_FIRST)
		return exchange_dispatch(x, l->round_trip.routing, call);
	err = ferry_route(r->group, &x->route, x->dispatch.ids, NULL, r->stream);
	return err ? err : exchange_dispatch(x, ROUTE_KEPT, call);
}

static void leg_check(struct rank *r, struct leg *l)
{
	if (r->team->masks && l->combines)
		survivors_combined(r, &l->survivors, &l->round_trip);
	else if (r->team->masks)
		survivors_dispatched(r, &l->survivors, &l->round_trip);
	else if (l->combines)
		COMBINED(r, &l->round_trip);
	else
		DISPATCHED(r, &l->round_trip);
}

static int leg_move(struct rank *r, struct walk *w, struct leg *l, bool half)
{
	int err = leg_call(r, w, l, half);

	/* A CPU rank's result stands, whatever has happened to the group since. */
	if (!err && !l->call && r->stream)
		err = rank_outcome(r, 0);
	if (err || l->call)
		return err;
	leg_check(r, l);
	if (l->combines) {
		l->round_trip.routing = (l->round_trip.routing + 1) % 3;
		round_trip_renew(&l->round_trip);
		w->trips++;
	}
	l->combines = !l->combines;
	return 0;
}

int walk_move(struct rank *r, struct walk *w)
{
	struct leg *l = &w->legs[random_below(&w->state, TRIPS)];
	uint32_t open = 0;

	for (int i = 0; i < TRIPS; i++)
		open += w->legs[i].call != 0;
	w->moves++;
	if (one_in(&w->own, 8) && !w->brisk)
		rank_sleep_ms(1);
	return l->call || open < 2 ? leg_move(r, w, l, one_in(&w->state, 2)) : 0;
}

void walk_give_up(struct rank *r, struct walk *w)
{
	for (struct leg *l = w->legs; l < w->legs + TRIPS; l++) {
		if (l->call)
			REFUSED(r, ferry_complete(r->group, l->call, r->stream), ENOTCONN,
				"readmits");
		l->call = 0;
	}
}

int walk_finish(struct rank *r, struct walk *w)
{
	int err = 0;

	for (struct leg *l = w->legs; !err && l < w->legs + TRIPS; l++)
		err = l->call ? leg_move(r, w, l, false) : 0;
	for (struct leg *l = w->legs; !err && l < w->legs + TRIPS; l++)
		err = l->combines ? leg_move(r, w, l, false) : 0;
	return err;
}
