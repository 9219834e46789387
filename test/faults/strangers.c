/* SPDX-License-Identifier: MIT */
/* A libfabric client that can reach a group's endpoints on loopback, but is no rank of it. */
#include "proto/host_window.h"
#include "test/support/fakes.h"
#include "test/support/round_trip.h"
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <string.h>

TestSuite(strangers, .timeout = 120, .init = settings_clear);

#define FOUND(name) ((__typeof__(name) *)dlsym(dlopen("libfabric.so.1", RTLD_NOW), #name))

enum {
	PATIENCE_MS = 300,
	LARGE_BYTES = 1 << 20,
};

struct stranger {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	fi_addr_t target;
	char *bytes;
};

/* This process's listeners, which are its ranks' while no stranger is open. */
static int listeners_find(struct sockaddr_in found[], int most)
{
	int n = 0;

	for (int fd = 0; fd < 1024 && n < most; fd++) {
		socklen_t flag_bytes = sizeof(int), name_bytes = sizeof(*found);
		int listens = 0;

		found[n] = (struct sockaddr_in){0};
		if (!getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_bytes) && listens &&
		    !getsockname(fd, (struct sockaddr *)&found[n], &name_bytes) &&
		    found[n].sin_family == AF_INET &&
		    found[n].sin_addr.s_addr == htonl(INADDR_LOOPBACK))
			n++;
	}
	return n;
}

static void stranger_open(struct rank *r, struct stranger *s, const struct sockaddr_in *target)
{
	struct fi_info *hints = FOUND(fi_dupinfo)(NULL);

	hints->caps = FI_MSG | FI_RMA;
	hints->addr_format = FI_SOCKADDR_IN;
	hints->ep_attr->type = FI_EP_RDM;
	hints->fabric_attr->prov_name = strdup("tcp");
	CHECK(r,
	      !FOUND(fi_getinfo)(FI_VERSION(1, 14), "127.0.0.1", NULL, FI_SOURCE, hints,
				 &s->info) &&
		      !FOUND(fi_fabric)(s->info->fabric_attr, &s->fabric, NULL) &&
		      !fi_domain(s->fabric, s->info, &s->domain, NULL) &&
		      !fi_av_open(s->domain, &(struct fi_av_attr){0}, &s->av, NULL) &&
		      !fi_cq_open(s->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_DATA},
				  &s->cq, NULL) &&
		      !fi_endpoint(s->domain, s->info, &s->ep, NULL) &&
		      !fi_ep_bind(s->ep, &s->av->fid, 0) &&
		      !fi_ep_bind(s->ep, &s->cq->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(s->ep) &&
		      fi_av_insert(s->av, target, 1, &s->target, 0, NULL) == 1,
	      "cannot open the stranger's endpoint");
	FOUND(fi_freeinfo)(hints);
	s->bytes = host_alloc(LARGE_BYTES);
}

static void stranger_close(struct stranger *s)
{
	void *const objects[] = {s->ep, s->cq, s->av, s->domain, s->fabric};

	for (size_t i = 0; i < LENGTH(objects); i++)
		fi_close(objects[i]);
	FOUND(fi_freeinfo)(s->info);
	free(s->bytes);
}

/* Posts until it is taken, and says whether it then completed well. */
static bool attempt(struct rank *r, struct stranger *s, ssize_t (*post)(struct stranger *s))
{
	struct fi_cq_data_entry entry;
	ssize_t result;

	for (int ms = 0; (result = post(s)) == -FI_EAGAIN; ms++) {
		CHECK(r, ms < 10000, "the stranger did not get through");
		fi_cq_read(s->cq, &entry, 0);
		rank_sleep_ms(1);
	}
	CHECK(r, !result, "the stranger's own provider refused it");
	for (int ms = 0; (result = fi_cq_read(s->cq, &entry, 1)) == -FI_EAGAIN && ms < PATIENCE_MS;
	     ms++)
		rank_sleep_ms(1);
	return result == 1;
}

/* The access flags, which a careless registration might take for its key. */
#define LIKELY_KEY (FI_WRITE | FI_REMOTE_WRITE | FI_REMOTE_READ)

static ssize_t read_rows(struct stranger *s)
{
	return fi_read(s->ep, s->bytes, 4096, NULL, s->target, 0, LIKELY_KEY, NULL);
}

static ssize_t write_rows(struct stranger *s)
{
	return fi_writedata(s->ep, s->bytes, 4096, NULL, UINT32_MAX, s->target, 0, LIKELY_KEY,
			    NULL);
}

/* No memory is named, so no key is asked for. The imm_data is a good one, for the next header. */
static ssize_t write_imm(struct stranger *s)
{
	const struct fi_msg_rma write = {.addr = s->target,
					 .rma_iov = &(struct fi_rma_iov){0},
					 .data = imm_make(0, 0, SIGNAL_HEADER, 1)};

	return fi_writemsg(s->ep, &write, FI_REMOTE_CQ_DATA | FI_COMPLETION);
}

static ssize_t send_imm(struct stranger *s)
{
	return fi_senddata(s->ep, s->bytes, 0, NULL, UINT32_MAX, s->target, NULL);
}

static ssize_t send_nothing(struct stranger *s)
{
	return fi_send(s->ep, s->bytes, 0, NULL, s->target, NULL);
}

static ssize_t send_nonsense(struct stranger *s)
{
	return fi_send(s->ep, memset(s->bytes, 0xff, 32), 32, NULL, s->target, NULL);
}

/* A control message that is right in all but its secret, and says that rank 0 has aborted. */
static ssize_t send_error(struct stranger *s)
{
	const struct fault aborted = {.code = FAULT_CANCELED};

	s->bytes[11] = 3;
	memcpy(s->bytes + 16, &aborted, sizeof(aborted));
	return fi_send(s->ep, s->bytes, 16 + sizeof(aborted), NULL, s->target, NULL);
}

static ssize_t send_much(struct stranger *s)
{
	return fi_send(s->ep, s->bytes, LARGE_BYTES, NULL, s->target, NULL);
}

static void strangers_come(struct rank *r)
{
	static ssize_t (*const posts[])(struct stranger *) = {
		read_rows,    write_rows,    write_imm,	 send_imm,
		send_nothing, send_nonsense, send_error, send_much,
	};
	struct sockaddr_in targets[8];
	int n = listeners_find(targets, LENGTH(targets));

	CHECK(r, n >= 2, "the ranks' ports were not found");
	for (size_t i = 0; i < n * LENGTH(posts); i++) {
		struct stranger s;
		bool done;

		stranger_open(r, &s, &targets[i % n]);
		done = attempt(r, &s, posts[i / n]);
		CHECK(r, !done || posts[i / n] != read_rows, "a stranger read the window");
		rank_sleep_ms(20);
		stranger_close(&s);
	}
}

static void group_is_visited(struct rank *r)
{
	struct round_trip t;

	round_trip_plan(r, &t, DECODE, (struct shape){0});
	round_trip_open(r, &t);
	round_trip_run(r, &t);
	rank_meet(r);
	if (!r->id)
		strangers_come(r);
	rank_meet(r);
	/* A flag that had moved would let rank 0 go ahead, with the last call's header and rows. */
	round_trip_renew(&t);
	rank_sleep_ms(r->id * 300);
	round_trip_run(r, &t);
	round_trip_close(r, &t);
}

Test(strangers, cannot_read_a_window_fail_the_group_or_move_its_flags)
{
	setenv("FERRY_GDR", "off", 1);
	team_run((struct team){.ranks = 2, .per_node = 1}, group_is_visited);
	setenv("FERRY_SIGNAL", "message", 1);
	team_run((struct team){.ranks = 2, .per_node = 1}, group_is_visited);
}

static void rights_are(struct rank *r)
{
	round_trip_default(r);
	CHECK(r, standin_own_plan()->readable_bytes == (rank_stats(r).flush ? sizeof(uint32_t) : 0),
	      "others can read more than a flush needs");
	CHECK(r, !standin_own_plan()->writable_sources, "others can write to the outboxes");
}

Test(strangers, even_a_key_reads_no_row_and_writes_only_to_the_recv_buffers)
{
	standin_start("cxi-2.5", "");
	team_run((struct team){.sms = STANDIN_SMS}, rights_are);
	setenv("FERRY_GDR_FLUSH", "on", 1);
	team_run((struct team){.sms = STANDIN_SMS}, rights_are);
}
