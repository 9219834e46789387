/* SPDX-License-Identifier: MIT */
/* ferry_ring: times the ring and one proxy thread, with no NIC under them. */
#include "perf/ring.h"
#include "proxy/arrays.h"
#include "tools/print.h"
#include "util/clock.h"
#include "util/error.h"
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	RUNS = 7, /* of each case, for a median */
	TIMEOUT_MS = 5000,
	MOST_POSTS = 1 << 18, /* of a run */
};

static const char help[] =
	"Usage: ferry_ring [--device cpu|gpu] [--json]\n"
	"Times ferry's ring, one proxy thread and its fabric layer, over an endpoint that moves no\n"
	"bytes and echoes each write as an arrival. It checks every descriptor, and prints medians:\n"
	"\n"
	"  round trip   from a post to its poster's sight of the flag, one at a time\n"
	"  proxy's work for each write that it sends, and each that it receives, in a burst\n"
	"  rate         descriptors a second, each sent and received by the one thread, for several\n"
	"               numbers of posting warps and lanes. On a CPU, a warp is a thread.\n"
	"  puts         a caller's puts of 8 bytes with a signal, which the thread only sends\n"
	"\n"
	"  --device cpu|gpu  where the posters run; default: the GPU, if there is one\n"
	"  --json            print one line of JSON, not a table\n"
	"  --help\n"
	"\n"
	"The exit status is 0 if all is correct, 1 if not or if a call fails, and 2 for bad input.\n";

enum time_kind {
	TIME_ALL,
	TIME_SEND,
	TIME_RECEIVE,
	TIMES,
};

static alignas(4096) struct ring_window window;
static hwloc_bitmap_t proxy_cpus;
static bool on_gpu, json;

static void must(int err)
{
	if (!err)
		return;
	fprintf(stderr, "ferry_ring: %s\n", ferry_last_error());
	exit(EXIT_FAILURE);
}

/* The proxy gets the last CPU, and the posters the rest, if there are any. Returns their number. */
static uint32_t cpus_split(void)
{
	int last = CPU_SETSIZE - 1;
	cpu_set_t rest;

	must(sched_getaffinity(0, sizeof(rest), &rest) ? error_system("read the CPU mask") : 0);
	while (!CPU_ISSET(last, &rest))
		last--;
	proxy_cpus = hwloc_bitmap_alloc();
	must(!proxy_cpus || hwloc_bitmap_only(proxy_cpus, (unsigned)last));
	if (CPU_COUNT(&rest) > 1)
		CPU_CLR(last, &rest);
	sched_setaffinity(0, sizeof(rest), &rest);
	return (uint32_t)CPU_COUNT(&rest);
}

static struct echo_counts run(struct ring_load load, bool gated)
{
	const struct host_layout layout = {sizeof(window), offsetof(struct ring_window, signals),
					   offsetof(struct ring_window, descs),
					   .ring_bits = __builtin_ctz(RING_SLOTS), .rails = 1};
	struct transport transport = {.comm = {.local_ranks = 1,
					       .links = RING_LINKS,
					       .timeout_ns = TIMEOUT_MS * NS_PER_MS,
					       .host_windows = (char *)&window,
					       .host = layout}};
	uint16_t links[RING_LINKS];
	struct proxy_opts opts = {.rails = {{.cpus = proxy_cpus}},
				  .layout = layout,
				  .windows = (char *)&window,
				  .local_ranks = 1,
				  .links = RING_LINKS,
				  .stream_links = RING_LINKS,
				  .peers = links,
				  .back_links = links,
				  .timeout_ms = TIMEOUT_MS};
	struct proxy *proxy = NULL;

	memset(&window, 0, sizeof(window));
	for (uint32_t i = 0; i < RING_LINKS; i++)
		links[i] = (uint16_t)i;
	opts.rails->endpoint =
		echo_open(links, gated ? &window.descs[RING_SLOTS - 1].target : NULL);
	must(!opts.rails->endpoint);
	if (load.puts)
		opts.puts = (struct put_layout){.signals = 1,
						.cells_at = offsetof(struct ring_window, cells)};
	must(proxy_open(&opts, &proxy));
	if (load.puts)
		must(proxy_array_expose(proxy, (struct array_pages){0, ARRAY_PAGE_BYTES, -1, -1}));
	must(posters_run(&transport, load, on_gpu));
	must(*proxy_error_text(proxy, 0) ? error_set(EIO, "%s", proxy_error_text(proxy, 0)) : 0);
	proxy_close(proxy);
	return echo_close();
}

static int time_compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

/* Gives nanoseconds a descriptor. */
static void measure(struct ring_load load, bool gated, double medians[TIMES])
{
	const uint32_t posters = load.warps * load.lanes, posts = posters * load.posts;
	double ns[TIMES][RUNS];

	for (int i = 0; i < RUNS; i++) {
		struct echo_counts seen = run(load, gated);
		const bool timed_out = window.ctrl.faulted || window.ctrl.user_fault.is_set;
		uint64_t began_ns = UINT64_MAX, ended_ns = 0;

		if (seen.wrong || seen.writes != posts || timed_out)
			must(error_set(EIO,
				       "of %u descriptors from %u warps of %u lanes, %" PRIu64
				       " came, and %" PRIu64 " were torn or out of turn%s",
				       posts, load.warps, load.lanes, seen.writes, seen.wrong,
				       timed_out ? "; a poster's wait timed out" : ""));
		for (uint32_t p = 0; p < posters; p++) {
			began_ns = MIN(began_ns, window.began_ns[p]);
			ended_ns = MAX(ended_ns, window.ended_ns[p]);
		}
		ns[TIME_ALL][i] = (double)(ended_ns - began_ns) / posts;
		ns[TIME_SEND][i] = (double)seen.send_ns / posts;
		ns[TIME_RECEIVE][i] = (double)seen.receive_ns / posts;
	}
	for (int kind = 0; kind < TIMES; kind++) {
		qsort(ns[kind], RUNS, sizeof(double), time_compare);
		medians[kind] = ns[kind][RUNS / 2];
	}
}

static double rates_print(uint32_t most_warps, uint32_t most_lanes)
{
	double best = 0, ns[TIMES], put_ns[TIMES];

	for (uint32_t lanes = 1; lanes <= most_lanes; lanes *= lanes == 1 ? 8 : 4) {
		for (uint32_t warps = 1; warps <= most_warps && warps * lanes <= RING_SLOTS / 4;
		     warps *= warps < 16 ? 4 : 2) {
			uint32_t slots = RING_SLOTS / (warps * lanes);
			/* A lane of a GPU takes about a microsecond a post. */
			uint32_t posts =
				MIN(MOST_POSTS / (warps * lanes), on_gpu ? 8192 : MOST_POSTS);

			measure((struct ring_load){warps, lanes, slots, posts, false}, false, ns);
			measure((struct ring_load){warps, lanes, slots, posts, true}, false,
				put_ns);
			if (json) {
				print_record("rate");
				print_number("warps", warps);
				print_number("lanes", lanes);
				print_number("m_per_s", 1e3 / ns[TIME_ALL]);
				print_number("m_puts_per_s", 1e3 / put_ns[TIME_ALL]);
				print_close();
			} else {
				printf("%7u %7u %10.2f %10.2f\n", warps, lanes, 1e3 / ns[TIME_ALL],
				       1e3 / put_ns[TIME_ALL]);
			}
			best = MAX(best, 1e3 / ns[TIME_ALL]);
		}
	}
	return best;
}

/* Also begins the list of rates. */
static void times_print(double round_trip_us, double send_us, double receive_us)
{
	const char *device = on_gpu ? "gpu" : "cpu";

	if (!json) {
		printf("# device %s\n# Round trip   : %.3f us\n", device, round_trip_us);
		printf("# Proxy's work : %.4f us a write sent, %.4f us a write received\n", send_us,
		       receive_us);
		printf("#\n# warps   lanes        M/s   M puts/s\n");
		return;
	}
	print_begin(true);
	print_text("device", "%s", device);
	print_number("round_trip_us", round_trip_us);
	print_number("send_us", send_us);
	print_number("receive_us", receive_us);
	print_list("rates");
}

/* Returns the device that was asked for, or "". */
static const char *options_read(int argc, char **argv)
{
	static const struct option flags[] = {{"device", required_argument, NULL, 'd'},
					      {"json", no_argument, NULL, 'j'},
					      {"help", no_argument, NULL, 'h'},
					      {NULL, 0, NULL, 0}};
	const char *device = "";
	bool bad = false;

	for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
		if (flag == 'h')
			exit(fputs(help, stdout) < 0);
		device = flag == 'd' ? optarg : device;
		json |= flag == 'j';
		bad |= flag == '?' ||
		       (flag == 'd' && strcmp(device, "cpu") != 0 && strcmp(device, "gpu") != 0);
	}
	if (bad || optind < argc) {
		fprintf(stderr, "%.*s\n", (int)strcspn(help, "\n"), help);
		exit(2);
	}
	return device;
}

int main(int argc, char **argv)
{
	const char *device = options_read(argc, argv);
	uint32_t cpus = cpus_split();
	double trip[TIMES], work[TIMES], best;

	if (strcmp(device, "cpu") != 0) {
		int err = posters_open_gpu(&window);

		must(err == -ENODEV && !*device ? 0 : err);
		on_gpu = !err;
	}
	measure((struct ring_load){1, 1, 1, MAX_SEQ - 1, false}, false, trip);
	measure((struct ring_load){1, 1, RING_SLOTS, RING_SLOTS, false}, true, work);
	times_print(trip[TIME_ALL] / 1e3, work[TIME_SEND] / 1e3, work[TIME_RECEIVE] / 1e3);
	best = on_gpu ? rates_print(512, 32) : rates_print(MIN(cpus, 16), 1);
	if (json) {
		print_close();
		print_number("best_m_per_s", best);
		print_end();
	} else {
		printf("#\n# Best rate    : %.2f M/s, all checked\n", best);
	}
	return EXIT_SUCCESS;
}
