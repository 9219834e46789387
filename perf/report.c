/* SPDX-License-Identifier: MIT */
/* Prints a result, as a table or as JSON. */
#include "perf/measure.h"
#include <inttypes.h>
#include <stdio.h>

static double both(const double *values)
{
	return values[DISPATCH] + values[COMBINE];
}

static void json_string(const char *key, const char *text)
{
	printf(", \"%s\": \"", key);
	for (; *text; text++)
		printf(*text == '"' || *text == '\\' || (unsigned char)*text < ' ' ? "\\u%04x"
										   : "%c",
		       *text);
	putchar('"');
}

static void json_phases(const char *key, const double *values)
{
	printf(", \"%s\": %.0f, \"dispatch_%s\": %.0f, \"combine_%s\": %.0f", key, both(values),
	       key, values[DISPATCH], key, values[COMBINE]);
}

static void report_json(const struct options *o, const struct job *job, const struct ferry_stats *s,
			const struct result *r)
{
	printf("{\"correct\": %s", both(r->wrong) > 0 ? "false" : "true");
	json_string("device", s->device == FERRY_DEVICE_CPU ? "cpu" : "gpu");
	json_string("provider", s->provider);
	json_string("nics", s->nics);
	json_string("signal", s->signal);
	printf(", \"gpudirect\": %s", s->gpudirect ? "true" : "false");
	json_string("mode", o->decode ? "decode" : "prefill");
	printf(", \"ranks\": %u, \"nodes\": %u, \"sms\": %u, \"tokens\": %u, \"hidden\": %u, "
	       "\"experts\": %u, \"topk\": %u, \"fp8\": %s, \"graph\": %s, \"iters\": %u",
	       job->ranks, s->nodes, s->sms, o->tokens, job->hidden, job->experts, job->topk,
	       o->fp8 ? "true" : "false", o->graph ? "true" : "false", o->iters);
	printf(", \"dispatch_us\": %.1f, \"combine_us\": %.1f, \"round_trip_us\": %.1f",
	       r->us[DISPATCH], r->us[COMBINE], r->us[ROUND_TRIP]);
	json_phases("wire_bytes", r->wire_bytes);
	json_phases("least_wire_bytes", r->least_wire_bytes);
	json_phases("writes", r->writes);
	printf(", \"window_bytes\": %" PRIu64 "}\n", s->window_bytes);
}

static void report_table(const struct options *o, const struct job *job,
			 const struct ferry_stats *s, const struct result *r)
{
	static const char *const names[] = {"dispatch", "combine"};
	bool cpu = s->device == FERRY_DEVICE_CPU;

	printf("# ferry %s  ranks %u  nodes %u  device %s  %s %u  provider %s  window %.1f MiB\n",
	       ferry_version(), job->ranks, s->nodes, cpu ? "cpu" : "gpu", cpu ? "threads" : "SMs",
	       s->sms, s->provider, (double)s->window_bytes / (1 << 20));
	if (s->nodes > 1)
		printf("# rank 0's NICs %s  signal %s  GPUDirect %s\n", s->nics, s->signal,
		       s->gpudirect ? "yes" : "no");
	printf("# %s  experts %u  topk %u  iters %u  graph %s\n#\n",
	       o->decode ? "decode" : "prefill", job->experts, job->topk, o->iters,
	       o->graph ? "yes" : "no");
	printf("# %8s %8s %8s %6s %11s %8s %12s %12s %7s %7s\n", "call", "tokens", "hidden", "type",
	       "time", "algbw", "wire", "least wire", "writes", "#wrong");
	printf("# %8s %8s %8s %6s %11s %8s %12s %12s\n", "", "", "", "", "(us)", "(GB/s)", "(B)",
	       "(B)");
	for (enum phase p = DISPATCH; p <= COMBINE; p++)
		printf("  %8s %8u %8u %6s %11.1f %8.2f %12.0f %12.0f %7.0f %7.0f\n", names[p],
		       o->tokens, job->hidden, o->fp8 && p == DISPATCH ? "fp8" : "bf16", r->us[p],
		       r->us[p] > 0 ? r->row_bytes[p] / r->us[p] / 1e3 : 0, r->wire_bytes[p],
		       r->least_wire_bytes[p], r->writes[p], r->wrong[p]);
	printf("#\n# Round trip  : %.1f us\n# Wrong bytes : %.0f %s\n", r->us[ROUND_TRIP],
	       both(r->wrong), both(r->wrong) > 0 ? "FAILED" : "OK");
}

void report(const struct options *o, const struct exchange *x, const struct result *result)
{
	struct ferry_stats stats = {.size = sizeof(stats)};

	ferry_group_stats(x->group, &stats);
	(o->json ? report_json : report_table)(o, x->job, &stats, result);
	fflush(stdout);
}
