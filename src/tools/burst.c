/* SPDX-License-Identifier: MIT */
#include "tools/burst.h"
#include "check/job.h"
#include "util/clock.h"
#include "util/error.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	IMM_WRITE = 1 << ENDPOINT_LINK_BITS,
	CTRL_THANKS = 1, /* all writes have come */
	POLLS_PER_YIELD = 8,
};

/* A rail takes every n-th write of each flow, in a thread of its own as a proxy would. */
struct progress {
	const struct burst *burst;
	uint32_t rail, imm_sum, imm_bits;
	pthread_t thread;
	uint64_t ns;
	int err;
	char error[ERROR_BYTES];
	uint64_t writes_left; /* to post, or to arrive */
	uint32_t thanks_left; /* to give, or to get */
	struct {
		uint32_t sent, got;
		bool thanked;
	} links[FERRY_MAX_RANKS];
};

/* The other bits of the n-th write's imm_data. They take every value in turn. */
static uint32_t imm_data_of(uint32_t n)
{
	return IMM_WRITE | ~n * 0x9e3779b1 << (ENDPOINT_LINK_BITS + 1);
}

static uint32_t flow_room(const struct burst *b, struct flow f)
{
	return f.writes ? MIN(b->span_bytes, b->comm->windows.plan.host.buffer_bytes) / f.bytes : 1;
}

/* A flow's slots are shared out among these rails, so that no two write to the same. */
static uint32_t flow_rails(const struct burst *b, struct flow f)
{
	uint32_t rails = MIN(flow_room(b, f), b->comm->rails.count);

	return MAX(rails, 1);
}

static uint32_t flow_slots(const struct burst *b, struct flow f)
{
	return MIN(flow_room(b, f) / flow_rails(b, f) * flow_rails(b, f), f.writes);
}

static uint64_t buffer_at(const struct burst *b, uint32_t link, enum buffer_side side)
{
	return net_buffer_at(&b->comm->windows.plan.host, link, b->channel, side);
}

static void buffer_copy(const struct burst *b, void *to, const void *from, size_t bytes)
{
	stream_copy(b->comm->rails.direct ? b->stream : NULL, to, from, bytes);
}

/* What a flow carries. The caller frees it. */
static char *flow_pattern(const struct burst *b, struct flow f, uint32_t from, uint32_t to,
			  size_t *bytes)
{
	*bytes = (size_t)flow_slots(b, f) * f.bytes;
	return random_fill(host_alloc(*bytes), *bytes,
			   (uint64_t)(from * FERRY_MAX_RANKS + to) << 32 | (f.bytes + f.writes));
}

void burst_load(const struct burst *b)
{
	const struct comm *comm = b->comm;

	for (uint32_t link = 0; link < comm->map.links; link++) {
		size_t bytes;
		char *rows = flow_pattern(b, b->out[link], comm->map.rank, comm->map.peers[link],
					  &bytes);

		buffer_copy(b, own_net_buffers(&comm->windows) + buffer_at(b, link, SEND_BUFFER),
			    rows, bytes);
		free(rows);
		bytes = (size_t)flow_slots(b, b->in[link]) * b->in[link].bytes;
		rows = host_alloc(bytes);
		buffer_copy(b, own_net_buffers(&comm->windows) + buffer_at(b, link, RECV_BUFFER),
			    rows, bytes);
		free(rows);
	}
}

static uint32_t rail_writes(const struct progress *p, struct flow f)
{
	uint32_t rails = flow_rails(p->burst, f);

	return p->rail < rails ? (f.writes + rails - 1 - p->rail) / rails : 0;
}

/* This and the other pollers return how much they did, or an error. A refused link blocks none. */
static int link_send(const struct burst *b, struct progress *p, struct endpoint *f, uint32_t link)
{
	const struct flow out = b->out[link];
	uint32_t sent = p->links[link].sent * flow_rails(b, out) + p->rail,
		 due = rail_writes(p, b->in[link]);
	uint32_t slots = flow_slots(b, out);
	uint64_t at;
	int err;

	if (due && p->links[link].got == due && !p->links[link].thanked &&
	    !endpoint_ctrl_send(f, link, (struct ctrl_payload){CTRL_THANKS, .data = ""})) {
		p->links[link].thanked = true;
		p->thanks_left--;
	}
	if (p->links[link].sent == rail_writes(p, out) || !slots)
		return 0;
	at = (uint64_t)(sent % slots) * out.bytes;
	err = endpoint_write(f, imm_data_of(sent) | link, buffer_at(b, link, SEND_BUFFER) + at,
			     buffer_at(b, b->comm->map.back_links[link], RECV_BUFFER) + at,
			     out.bytes);
	if (err)
		return err == -EAGAIN ? 0 : err;
	p->links[link].sent++;
	p->writes_left--;
	return 1;
}

static int rail_poll(const struct burst *b, struct progress *p, struct endpoint *f)
{
	const struct rank_map *map = &b->comm->map;
	uint32_t imm_data[ENDPOINT_BATCH], n;
	int all = 0, done;

	/* The links take turns, and each node starts with the next, so no peer gets all at once. */
	for (uint32_t i = 0; map->links && (i < ENDPOINT_BATCH / MAX_RAILS || i % map->links);
	     i++) {
		done = link_send(b, p, f, (map->node + i) % map->links);
		if (done < 0)
			return done;
		all += done;
	}
	done = endpoint_poll(f, imm_data, &n);
	for (uint32_t i = 0; i < n; i++) {
		p->links[imm_data[i] % IMM_WRITE].got++;
		p->writes_left--;
		p->imm_sum += imm_data[i] & ~(IMM_WRITE - 1U);
		p->imm_bits |= imm_data[i];
	}
	return done < 0 ? done : all + done;
}

static int burst_late(const struct burst *b, const struct progress *p)
{
	const struct comm *comm = b->comm;
	uint32_t late = 0;

	for (uint32_t link = 0; link < comm->map.links; link++)
		if (b->in[link].writes && (!b->in[late].writes || !p->links[link].thanked))
			late = link;
	return error_set(ETIMEDOUT,
			 "rank %u got %u of rank %u's %u writes on %s in %u ms (FERRY_TIMEOUT_MS); "
			 "FERRY_NIC chooses other NICs",
			 comm->map.rank, p->links[late].got, comm->map.peers[late],
			 rail_writes(p, b->in[late]), comm->rails.nics,
			 comm->config.opts.timeout_ms);
}

static void thanks_received(void *progress, uint32_t link, uint32_t kind, const void *payload)
{
	(void)link, (void)kind, (void)payload;
	((struct progress *)progress)->thanks_left--;
}

static bool rail_is_busy(const struct comm *comm, const struct endpoint *f)
{
	for (uint32_t link = 0; link < comm->map.links; link++)
		if (endpoint_is_busy(f, link))
			return true;
	return false;
}

/* A provider may need its sender to poll until the data is in, so a sender waits to be thanked. */
static int rail_move(struct progress *p)
{
	const struct burst *b = p->burst;
	const struct comm *comm = b->comm;
	struct endpoint *f = comm->net.endpoints[p->rail];
	uint64_t began_ns = clock_ns(), idle = 0;

	for (uint32_t link = 0; link < comm->map.links; link++) {
		uint32_t out = rail_writes(p, b->out[link]), in = rail_writes(p, b->in[link]);

		p->writes_left += (uint64_t)out + in;
		if (out)
			p->thanks_left++;
		if (in)
			p->thanks_left++;
	}
	endpoint_listen(f, (struct endpoint_listener){.received = thanks_received, .context = p});
	do {
		int done = rail_poll(b, p, f);

		if (done < 0)
			return error_set(-done, "rank %u: %s", comm->map.rank, ferry_last_error());
		if (!p->writes_left && !p->ns)
			p->ns = clock_ns() - began_ns;
		if (clock_ns() - began_ns > comm->dev.timeout_ns)
			return burst_late(b, p);
		idle = done ? 0 : idle + 1;
		if (idle % POLLS_PER_YIELD == POLLS_PER_YIELD - 1)
			sched_yield();
	} while (p->thanks_left || rail_is_busy(comm, f));
	return 0;
}

static void *rail_run(void *arg)
{
	struct progress *p = arg;

	p->err = rail_move(p);
	snprintf(p->error, sizeof(p->error), "%s", p->err ? ferry_last_error() : "");
	return NULL;
}

int burst_move(struct burst *b)
{
	uint32_t rails = b->comm->rails.count, started = 0;
	struct progress *all = host_alloc(rails * sizeof(*all));
	int err = 0;

	for (uint32_t i = 0; i < rails; i++)
		all[i].burst = b, all[i].rail = i;
	while (started < rails &&
	       !thread_start_on(b->comm->rails.places[started].cpus, &all[started].thread,
				"ferry-burst", rail_run, &all[started]))
		started++;
	b->ns = b->imm_sum = b->imm_bits = 0;
	for (uint32_t i = 0; i < started; i++) {
		pthread_join(all[i].thread, NULL);
		if (!err && all[i].err)
			err = error_set(-all[i].err, "%s", all[i].error);
		b->ns = MAX(b->ns, all[i].ns);
		b->imm_sum += all[i].imm_sum;
		b->imm_bits |= all[i].imm_bits;
	}
	free(all);
	return started < rails ? error_set(EAGAIN, "cannot start a thread for each rail") : err;
}

static int link_check(const struct burst *b, uint32_t link)
{
	const struct comm *comm = b->comm;
	size_t bytes, at = 0;
	char *want = flow_pattern(b, b->in[link], comm->map.peers[link], comm->map.rank, &bytes);
	char *got = host_alloc(bytes);

	buffer_copy(b, got, own_net_buffers(&comm->windows) + buffer_at(b, link, RECV_BUFFER),
		    bytes);
	while (at < bytes && got[at] == want[at])
		at++;
	free(want);
	free(got);
	if (at == bytes)
		return 0;
	return error_set(EBADMSG,
			 "byte %zu of a write of %u from rank %u to rank %u on %s is wrong; %s",
			 at % b->in[link].bytes, b->in[link].bytes, comm->map.peers[link],
			 comm->map.rank, comm->rails.nics,
			 comm->net.on_gpu ? "try FERRY_GDR_FLUSH=on, then FERRY_GDR=off"
					  : "FERRY_NIC chooses other NICs");
}

int burst_check(const struct burst *b)
{
	const struct rank_map *map = &b->comm->map;
	uint32_t imm_sum = 0;
	int err = 0;

	for (uint32_t link = 0; link < map->links; link++)
		for (uint32_t i = 0; i < b->in[link].writes; i++)
			imm_sum += imm_data_of(i);
	if (imm_sum != b->imm_sum)
		return error_set(EBADMSG,
				 "signals reach rank %u changed, with no bit set above bit %d; "
				 "FERRY_SIGNAL=message uses no immediates",
				 map->rank, 31 - __builtin_clz(b->imm_bits));
	for (uint32_t link = 0; !err && link < map->links; link++)
		err = link_check(b, link);
	return err;
}
