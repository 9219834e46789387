/* SPDX-License-Identifier: MIT */
/* Prints a case's result, as lines of a table or as one of JSON. */
#include "perf/bench.h"
#include "tools/print.h"
#include <math.h>
#include <stdio.h>

static double value_of(const double values[ROUND_TRIP], enum phase phase)
{
	return phase == ROUND_TRIP ? values[DISPATCH] + values[COMBINE] : values[phase];
}

/* The time of `bytes` on a link, or NAN if no rate is given or nothing crosses. */
static double link_us(const struct bench *b, const double bytes[ROUND_TRIP], enum phase phase)
{
	double rate = b->o->link_gb_per_s;

	return rate > 0 && bytes[phase] > 0 ? bytes[phase] / rate / 1e3 : NAN;
}

static const char *limits_find(const struct bench *b, double us[ROUND_TRIP])
{
	bool raw = b->timed[RAW] && b->o->link_gb_per_s <= 0;

	for (enum phase p = DISPATCH; p <= COMBINE; p++)
		us[p] = raw ? b->result.of[RAW].us[p] : link_us(b, b->result.busiest_wire_bytes, p);
	return raw ? "raw" : (isnan(us[DISPATCH]) ? "none" : "link");
}

static void json_us(const char *key, double us)
{
	print_number(key, rint(100 * us) / 100);
}

static void json_times(const struct timing *t)
{
	json_us("dispatch_us", t->us[DISPATCH]);
	json_us("combine_us", t->us[COMBINE]);
	json_us("round_trip_us", t->us[ROUND_TRIP]);
}

static void json_phases(const char *key, const double values[ROUND_TRIP], double steps)
{
	static const char *const prefixes[] = {"dispatch_", "combine_", ""};

	for (enum phase p = DISPATCH; p < PHASES; p++) {
		char name[64];

		snprintf(name, sizeof(name), "%s%s", prefixes[p], key);
		print_number(name, rint(steps * value_of(values, p)) / steps);
	}
}

static void json_case(const struct bench *b, const struct ferry_stats *s)
{
	print_text("device", "%s", s->device == FERRY_DEVICE_CPU ? "cpu" : "gpu");
	print_text("provider", "%s", s->provider);
	print_text("nics", "%s", s->nics);
	print_text("signal", "%s", s->signal);
	print_bool("gpudirect", s->gpudirect);
	print_text("mode", "%s", mode_names[b->mode]);
	print_text("routing", "%s", spread_names[b->spread]);
	print_number("ranks", b->job.ranks);
	print_number("nodes", s->nodes);
	print_bool("mirrored", b->o->nodes);
	print_number("sms", s->sms);
	print_number("tokens", job_tokens(&b->job, b->rank));
	print_number("max_tokens", b->job.max_tokens);
	print_number("hidden", b->job.hidden);
	print_number("experts", b->job.experts);
	print_number("topk", b->job.topk);
	print_bool("fp8", b->o->fp8);
	print_text("combine", "%s", b->o->combine);
	print_bool("graph", b->o->graph);
	print_bool("in_place", b->o->in_place);
	print_bool("masks", b->o->masks);
	print_bool("late_weights", b->job.late_weights);
	print_number("iters", b->o->iters);
	print_number("window_bytes", (double)s->window_bytes);
}

static void report_json(const struct bench *b, const struct ferry_stats *s)
{
	const struct result *r = &b->result;
	const double means[] = {link_us(b, r->least_wire_bytes, DISPATCH),
				link_us(b, r->least_wire_bytes, COMBINE)};
	double limits[ROUND_TRIP];

	print_begin(true);
	print_bool("correct", r->wrong == 0);
	json_case(b, s);
	json_times(&r->of[FERRY]);
	json_us("route_us", r->route_us);
	json_phases("wire_bytes", r->wire_bytes, 1);
	json_phases("least_wire_bytes", r->least_wire_bytes, 1);
	json_phases("busiest_wire_bytes", r->busiest_wire_bytes, 1);
	json_phases("writes", r->writes, 1);
	print_text("wire_limit_from", "%s", limits_find(b, limits));
	json_phases("wire_limit_us", limits, 100);
	json_phases("mean_wire_limit_us", means, 100);
	print_number("link_gb_per_s", b->o->link_gb_per_s > 0 ? b->o->link_gb_per_s : NAN);
	print_number("link_latency_us", b->o->link_latency_us > 0 ? b->o->link_latency_us : NAN);
	print_list("against");
	for (enum mover m = 0; m < FERRY; m++) {
		if (!b->timed[m])
			continue;
		print_record("rival");
		print_text("name", "%s", mover_names[m]);
		print_text("how", "%s", r->of[m].how);
		print_bool("correct", value_of(r->of[m].wrong, ROUND_TRIP) == 0);
		json_times(&r->of[m]);
		print_close();
	}
	print_end();
}

static void table_head(const struct bench *b, const struct ferry_stats *s)
{
	const struct options *o = b->o;
	bool cpu = s->device == FERRY_DEVICE_CPU;

	printf("# ferry %s  ranks %u  nodes %u  device %s  %s %u  provider %s  window %.1f MiB\n",
	       ferry_version(), b->job.ranks, s->nodes, cpu ? "cpu" : "gpu",
	       cpu ? "threads" : "SMs", s->sms, s->provider, (double)s->window_bytes / (1 << 20));
	if (o->nodes)
		printf("# emulated: only the first node is real, and the others mirror it\n");
	if (o->masks)
		printf("# with masks\n");
	if (s->nodes > 1)
		printf("# rank 0's NICs %s  signal %s  GPUDirect %s\n", s->nics, s->signal,
		       s->gpudirect ? "yes" : "no");
	printf("# hidden %u  dispatch %s  combine %s  experts %u  topk %u  iters %u  graph %s  "
	       "in place %s\n",
	       o->hidden, o->fp8 ? "fp8" : "bf16", o->combine, b->job.experts, b->job.topk,
	       o->iters, o->graph ? "yes" : "no", o->in_place ? "yes" : "no");
	if (o->link_gb_per_s > 0)
		printf("# the limit is the busiest link's rows at %g GB/s\n", o->link_gb_per_s);
	else if (b->timed[RAW])
		printf("# the limit is raw's time\n");
	if (o->link_latency_us > 0)
		printf("# a link's latency is %g us, which the limit leaves out\n",
		       o->link_latency_us);
	for (enum mover m = 0; m < FERRY; m++)
		if (b->timed[m])
			printf("# %s: %s\n", mover_names[m], b->result.of[m].how);
	printf("#\n#%7s %-14s %-10s %10s %10s %8s %11s %11s %6s %6s\n", "tokens", "by", "call",
	       "time", "limit", "algbw", "wire", "least wire", "writes", "#wrong");
	printf("#%33s %10s %10s %8s %11s %11s\n", "", "(us)", "(us)", "(GB/s)", "(B)", "(B)");
}

static void cell(int width, int decimals, double value)
{
	if (isfinite(value))
		printf(" %*.*f", width, decimals, value);
	else
		printf(" %*s", width, "-");
}

static void table_lines(const struct bench *b, enum mover m)
{
	static const char *const names[] = {"dispatch", "combine", "round trip"};
	const struct result *r = &b->result;
	double limits[ROUND_TRIP], own = m == FERRY ? 1 : NAN;

	limits_find(b, limits);
	for (enum phase p = DISPATCH; p < PHASES; p++) {
		printf("%8u %-14s %-10s", job_tokens(&b->job, b->rank), mover_names[m], names[p]);
		cell(10, 1, r->of[m].us[p]);
		cell(10, 1, value_of(limits, p));
		cell(8, 2, own * value_of(r->row_bytes, p) / r->of[m].us[p] / 1e3);
		cell(11, 0, own * value_of(r->wire_bytes, p));
		cell(11, 0, value_of(r->least_wire_bytes, p));
		cell(6, 0, own * value_of(r->writes, p));
		cell(6, 0, value_of(r->of[m].wrong, p));
		putchar('\n');
		if (m == FERRY && p == DISPATCH && !isnan(r->route_us))
			printf("%23s %-10s %10.1f\n", "", " its route", r->route_us);
	}
}

void report_case(const struct bench *b)
{
	static int shown = -1; /* the mode and routing of the lines above */
	struct ferry_stats stats = {.size = sizeof(stats)};
	int kind = MODES * (int)b->spread + (int)b->mode;

	ferry_group_stats(b->group, &stats);
	if (b->o->json) {
		report_json(b, &stats);
		return;
	}
	if (shown < 0)
		table_head(b, &stats);
	if (shown != kind)
		printf("# %s%s, %s routing\n", mode_names[b->mode],
		       b->job.late_weights ? " with late weights" : "", spread_names[b->spread]);
	shown = kind;
	table_lines(b, FERRY);
	for (enum mover m = 0; m < FERRY; m++)
		if (b->timed[m])
			table_lines(b, m);
	fflush(stdout);
}

void report_end(const struct bench *b)
{
	if (!b->o->json)
		printf("#\n# Wrong bytes : %.0f %s\n", b->wrong, b->wrong > 0 ? "FAILED" : "OK");
}
