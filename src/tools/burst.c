/* SPDX-License-Identifier: MIT */
#include "tools/burst.h"
#include "check/job.h"
#include "setup/bootstrap.h"
#include "util/clock.h"
#include "util/error.h"
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	IMM_WRITE = 1 << ENDPOINT_OWN_BITS,
	POLLS_PER_YIELD = 8,
};

/* A provider may need both ends to poll until a write is in. So all poll until all are done. */
struct finish {
	sem_t rails_done;
	atomic_bool all_done;
};

/* A rail takes every n-th write of each flow, in a thread of its own as a proxy would. */
struct progress {
	const struct burst *burst;
	struct finish *finish;
	uint32_t rail, imm_sum, imm_bits;
	pthread_t thread;
	uint64_t ns, idle_polls;
	int err;
	char error[ERROR_BYTES];
	uint64_t writes_left; /* to post, or to arrive */
	struct {
		uint32_t sent, got;
	} links[FERRY_MAX_RANKS];
};

/* The other bits of the n-th write's imm_data. They take every value in turn. */
static uint32_t imm_data_of(uint32_t n)
{
	return IMM_WRITE | ~n * 0x9e3779b1 << (ENDPOINT_OWN_BITS + 1);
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
	uint32_t sent = p->links[link].sent * flow_rails(b, out) + p->rail;
	uint32_t slots = flow_slots(b, out);
	uint64_t at;
	int err;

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

/* A write that never came says more than one that could not leave. */
static int burst_late(const struct burst *b, const struct progress *p)
{
	const struct comm *comm = b->comm;
	const struct rank_map *map = &comm->map;

	for (uint32_t link = 0; link < map->links; link++)
		if (p->links[link].sent != rail_writes(p, b->out[link]))
			error_text("rank %u could post %u of its %u writes to rank %u", map->rank,
				   p->links[link].sent, rail_writes(p, b->out[link]),
				   map->peers[link]);
	for (uint32_t link = 0; link < map->links; link++)
		if (p->links[link].got != rail_writes(p, b->in[link]))
			error_text("rank %u got %u of rank %u's %u writes", map->rank,
				   p->links[link].got, map->peers[link],
				   rail_writes(p, b->in[link]));
	return error_set(ETIMEDOUT,
			 "%s on %s in %u ms (FERRY_TIMEOUT_MS); FERRY_NIC chooses other NICs",
			 ferry_last_error(), comm->rails.nics, comm->config.opts.timeout_ms);
}

static int rail_step(struct progress *p)
{
	const struct comm *comm = p->burst->comm;
	int done = rail_poll(p->burst, p, comm->net.endpoints[p->rail]);

	if (done < 0)
		return error_set(-done, "rank %u: %s", comm->map.rank, ferry_last_error());
	p->idle_polls = done ? 0 : p->idle_polls + 1;
	if (p->idle_polls % POLLS_PER_YIELD == POLLS_PER_YIELD - 1)
		sched_yield();
	return 0;
}

static int rail_move(struct progress *p)
{
	const struct burst *b = p->burst;
	const uint64_t began_ns = clock_ns();
	int err = 0;

	for (uint32_t link = 0; link < b->comm->map.links; link++)
		p->writes_left +=
			(uint64_t)rail_writes(p, b->out[link]) + rail_writes(p, b->in[link]);
	while (!err && p->writes_left) {
		err = rail_step(p);
		p->ns = clock_ns() - began_ns;
		if (!err && p->writes_left && p->ns > b->comm->dev.timeout_ns)
			err = burst_late(b, p);
	}
	return err;
}

static void *rail_run(void *arg)
{
	struct progress *p = arg;

	p->err = rail_move(p);
	sem_post(&p->finish->rails_done);
	while (!p->err && !p->finish->all_done)
		p->err = rail_step(p);
	snprintf(p->error, sizeof(p->error), "%s", p->err ? ferry_last_error() : "");
	return NULL;
}

static int finish_await(struct finish *finish, const struct comm *comm, uint32_t rails)
{
	int err;

	while (rails)
		rails -= !sem_wait(&finish->rails_done);
	err = bootstrap_agree(&comm->config.opts, 0);
	finish->all_done = true;
	return err;
}

int burst_move(struct burst *b)
{
	uint32_t rails = b->comm->rails.count, started = 0;
	struct progress *all = host_alloc(rails * sizeof(*all));
	struct finish finish = {.all_done = false};
	int err;

	sem_init(&finish.rails_done, 0, 0);
	for (uint32_t i = 0; i < rails; i++)
		all[i] = (struct progress){b, &finish, .rail = i};
	while (started < rails &&
	       !thread_start_on(b->comm->rails.places[started].cpus, &all[started].thread,
				"ferry-burst", rail_run, &all[started]))
		started++;
	err = finish_await(&finish, b->comm, started);
	b->ns = b->imm_sum = b->imm_bits = 0;
	for (uint32_t i = 0; i < started; i++) {
		pthread_join(all[i].thread, NULL);
		if (!err && all[i].err)
			err = error_set(-all[i].err, "%s", all[i].error);
		b->ns = MAX(b->ns, all[i].ns);
		b->imm_sum += all[i].imm_sum;
		b->imm_bits |= all[i].imm_bits;
	}
	sem_destroy(&finish.rails_done);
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
