/* SPDX-License-Identifier: MIT */
/* The fabric layer alone: an endpoint whose links all lead to itself, and lists of NICs. */
#include "fabric/state.h"
#include "test/support/fakes.h"
#include "util/clock.h"
#include <criterion/criterion.h>
#include <stdalign.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(fabric, .timeout = 60);

enum {
	MOST_LINKS = 128,
	WRITE_BYTES = 256,
	EFA_QUEUE_PAIR_AT = 16, /* in an address */
	EFA_QKEY_AT = 20,	/* what tells two users of a queue pair apart */
};

static struct settings settings;
static struct provider provider;
static struct endpoint_address own; /* of the latest endpoint */

static void poll_until(struct endpoint *ep, uint32_t arrivals)
{
	uint32_t imm_data[ENDPOINT_BATCH], n;

	for (uint64_t polls = 0; arrivals || endpoint_awaited(ep) >= 0; arrivals -= n) {
		cr_assert_geq(endpoint_poll(ep, imm_data, &n), 0, "%s", ferry_last_error());
		clock_idle(++polls);
	}
}

/* Unless its rank is `present`, the links stay vacant. */
static struct endpoint *loop_open(uint32_t links, bool present)
{
	static alignas(1 << 16) char pages[1 << 16];
	static uint16_t ranks[MOST_LINKS], back_links[MOST_LINKS];
	const struct endpoint_opts opts = {.provider = &provider,
					   .nic = provider.nic,
					   .region = pages,
					   .bytes = sizeof(pages),
					   .recv_buffers_at = sizeof(pages) / 2,
					   .smallest_write = WRITE_BYTES,
					   .links = links,
					   .gpu = -1,
					   .dmabuf = -1,
					   .immediates = true,
					   .timeout_ms = 10000};
	struct endpoint_peers peers = {
		&own, present, 0, links, ranks, back_links, .most_links = links};
	struct endpoint *ep;

	for (uint32_t link = 0; link < links; link++)
		back_links[link] = link;
	cr_assert(!settings_read(&settings,
				 &(struct ferry_opts){.provider = getenv("TEST_PROVIDER")}) &&
			  !provider_choose(&provider, &settings, true) &&
			  !endpoint_open(&opts, &own, &ep),
		  "%s", ferry_last_error());
	peers.immediates = own.immediate_room;
	peers.room = OR_DEFAULT(own.immediate_room, own.message_room);
	cr_assert(!endpoint_connect(ep, &peers), "%s", ferry_last_error());
	poll_until(ep, 0);
	return ep;
}

static int link_write(struct endpoint *ep, uint32_t link)
{
	return endpoint_write(ep, link, 0, ep->o.recv_buffers_at, WRITE_BYTES);
}

Test(fabric, a_batch_of_writes_and_messages_rings_one_doorbell)
{
	const struct ctrl_payload payload = {1, "", 0, false};
	uint64_t operations, doorbells;
	struct fake_plan *plan;
	struct endpoint *ep;

	fakes_start(NULL, "");
	ep = loop_open(8, true);
	if (!provider.rules->doorbells)
		cr_skip_test("%s has no batches", provider.name);
	plan = fakes_plan();
	operations = plan->operations;
	doorbells = plan->doorbells;
	plan->stall = 1;
	for (uint32_t link = 0; link < 8; link++)
		cr_assert(!link_write(ep, link) && !endpoint_ctrl_send(ep, link, payload));
	usleep(50000);
	cr_assert_eq(plan->operations, operations, "the NIC has heard of them already");
	cr_assert_geq(endpoint_poll(ep, (uint32_t[ENDPOINT_BATCH]){0}, &(uint32_t){0}), 0);
	while (plan->operations < operations + 16)
		usleep(1000);
	cr_assert_eq(plan->doorbells, doorbells + 1);
	plan->stall = 0;
	poll_until(ep, 8);
	endpoint_close(ep);
}

Test(fabric, each_of_many_links_can_have_several_writes_under_way)
{
	const uint32_t links = 100, each = 5;
	struct endpoint *ep;

	fakes_start(NULL, "depth=4096 receives=32768");
	ep = loop_open(links, true);
	for (uint32_t i = 0; i < links * each; i++)
		cr_assert_eq(link_write(ep, i % links), 0, "write %u was refused", i);
	poll_until(ep, links * each);
	endpoint_close(ep);
}

static uint32_t blocked_posts;

static ssize_t send_blocks(struct fid_ep *fid, const struct fi_msg *message, uint64_t flags)
{
	(void)fid, (void)message, (void)flags;
	blocked_posts++;
	usleep(200000);
	return -FI_ETIMEDOUT;
}

static void heard(void *count, uint32_t link, uint32_t kind, const void *payload)
{
	(void)link, (void)kind, (void)payload;
	++*(uint32_t *)count;
}

/* tcp plays verbs here. Its two links lead to each other. */
Test(fabric, a_post_that_blocked_and_failed_is_not_tried_again_until_its_peer_is_heard)
{
	const struct ctrl_payload payload = {1, "", 0, false};
	struct fi_ops_msg *real, blocking;
	uint32_t payloads = 0;
	struct endpoint *ep;

	setenv("TEST_PROVIDER", "tcp", 1);
	ep = loop_open(2, true);
	provider.rules = &(struct rules){.rxm = true, .sockets = true};
	ep->peers.back_links = (uint16_t[]){1, 0};
	endpoint_listen(ep, (struct endpoint_listener){heard, .context = &payloads});
	real = ep->fid->msg;
	blocking = (struct fi_ops_msg){.sendmsg = send_blocks};
	ep->fid->msg = &blocking;
	for (int i = 0; i < 10; i++)
		cr_assert_eq(endpoint_ctrl_send(ep, 0, payload), 0);
	cr_assert_eq(blocked_posts, 1);
	ep->fid->msg = real;
	for (uint32_t link = 2; link--;) {
		cr_assert_eq(endpoint_ctrl_send(ep, link, payload), 0);
		while (payloads < 2 - link)
			endpoint_poll(ep, (uint32_t[ENDPOINT_BATCH]){0}, &(uint32_t){0});
	}
	endpoint_close(ep);
}

/* Has `to` hear one more message that `from` sends on that link. */
static void message_pass(struct endpoint *from, uint32_t link, struct endpoint *to)
{
	const uint64_t deadline_ns = clock_ns() + 10000 * NS_PER_MS;
	uint32_t payloads = 0;

	endpoint_listen(to, (struct endpoint_listener){heard, .context = &payloads});
	cr_assert_eq(endpoint_ctrl_send(from, link, (struct ctrl_payload){1, "", 0, false}), 0);
	for (uint64_t polls = 0; !payloads && clock_ns() < deadline_ns; clock_idle(++polls)) {
		endpoint_poll(from, (uint32_t[ENDPOINT_BATCH]){0}, &(uint32_t){0});
		endpoint_poll(to, (uint32_t[ENDPOINT_BATCH]){0}, &(uint32_t){0});
	}
	endpoint_listen(to, (struct endpoint_listener){0});
	cr_assert_eq(payloads, 1, "a message has not come");
}

/* Until its handshake has come back, efa puts the sender's address in each message. */
static void efa_handshake_pass(struct endpoint *from, uint32_t link, struct endpoint *to)
{
	for (int i = 0; i < 3; i++)
		message_pass(from, link, to);
}

static struct endpoint *vacant_efa_open(uint32_t links)
{
	struct endpoint *ep = loop_open(links, false);

	if (!provider.rules->reuses_queues)
		cr_skip_test("%s has no queue pairs in its addresses", provider.name);
	return ep;
}

static struct endpoint_address forerunner_of(struct endpoint_address address)
{
	address.life++;
	address.name[EFA_QKEY_AT]++;
	return address;
}

static void relink(struct endpoint *ep, uint32_t link, struct endpoint_address address)
{
	cr_assert(!endpoint_relink(ep, link, &address), "%s", ferry_last_error());
}

static void relink_elsewhere(struct endpoint *ep, uint32_t link)
{
	struct endpoint_address address = forerunner_of(own);

	address.name[EFA_QUEUE_PAIR_AT] += 100;
	relink(ep, link, address);
}

/* A newcomer may read a dead process's card, and have got that one's queue pair. */
Test(fabric, an_endpoint_still_hears_itself_after_the_address_of_its_forerunner)
{
	struct endpoint *ep;

	fakes_start(NULL, "");
	ep = vacant_efa_open(1);
	efa_handshake_pass(ep, ep->peers.links, ep);
	relink(ep, 0, forerunner_of(own));
	relink_elsewhere(ep, 0);
	message_pass(ep, ep->peers.links, ep);
	endpoint_close(ep);
}

Test(fabric, a_peer_is_still_heard_after_its_forerunner_has_lost_another_link)
{
	struct endpoint_address address;
	struct endpoint *ep, *peer;

	fakes_start(NULL, "");
	ep = vacant_efa_open(2);
	address = own;
	peer = vacant_efa_open(2);
	relink(ep, 0, forerunner_of(own));
	relink(ep, 1, own);
	relink(peer, 1, address);
	efa_handshake_pass(peer, 1, ep);
	relink_elsewhere(ep, 0);
	message_pass(peer, 1, ep);
	endpoint_close(peer);
	endpoint_close(ep);
}

/* ---- Lists as verbs gives them ---- */

static const struct rules *rules_named(const char *name)
{
	const struct rules *rules = rules_table;

	while (strcmp(rules->name, name) != 0)
		rules++;
	return rules;
}

#define ENTRY(nic, format, rest)                                                                   \
	&(struct fi_info)                                                                          \
	{                                                                                          \
		.next = (rest), .addr_format = (format),                                           \
		.domain_attr = &(struct fi_domain_attr){.name = (nic)},                            \
		.fabric_attr = &(struct fi_fabric_attr){.name = "IB"},                             \
	}

static void verbs_list(struct fi_info *infos, const char *filter)
{
	provider = (struct provider){.rules = rules_named("verbs"), .infos = infos};
	cr_assert(!settings_read(&settings, NULL) && !settings_put(&settings, SET_NIC, filter));
	provider_list_nics(&provider, &settings, false);
}

Test(fabric, nics_keep_to_one_kind_of_address_and_xrc_is_no_nic)
{
	struct fi_info *last = ENTRY("mlx5_1-xrc", FI_SOCKADDR_IN, NULL);
	struct fi_info *rest =
		ENTRY("mlx5_1", FI_SOCKADDR_IB, ENTRY("mlx5_1", FI_SOCKADDR_IN, last));
	struct fi_info *infos = ENTRY("mlx5_0", FI_SOCKADDR_IB, rest);

	verbs_list(infos, "");
	cr_assert(provider.nics == 2 && provider.usable == 1);
	cr_assert_str_eq(provider.nic[0].name, "mlx5_1");
	cr_assert_eq(provider.nic[0].info->addr_format, FI_SOCKADDR_IN);
	cr_assert(strstr(provider.nic[1].left_out, "IPv4"));

	verbs_list(infos, "mlx5_0");
	cr_assert(provider.usable == 1 && !provider.nic[0].left_out);
	cr_assert_str_eq(provider.nic[0].name, "mlx5_0");
}

Test(fabric, libfabrics_variables_are_read_as_it_reads_them)
{
	cr_assert(!library_load());
	library.api = FI_VERSION(1, 20);
	cr_assert(rules_take_dmabuf(rules_named("efa-direct")));
	setenv("FI_HMEM_CUDA_USE_DMABUF", "No", 1);
	cr_assert(!rules_take_dmabuf(rules_named("efa-direct")));

	setenv("FI_OFI_RXM_USE_SRX", "0", 1);
	cr_assert(!rules_lose_immediates(rules_named("verbs")));
	setenv("FI_OFI_RXM_USE_SRX", "yes", 1);
	cr_assert(rules_lose_immediates(rules_named("verbs")));
	cr_assert(!rules_lose_immediates(rules_named("tcp")));

	setenv("FI_CXI_RX_MATCH_MODE", "hardware", 1);
	cr_assert(!rules_match_in_software(rules_named("cxi")));
	setenv("FI_CXI_RX_MATCH_MODE", "Hybrid", 1);
	cr_assert(rules_match_in_software(rules_named("cxi")));

	setenv("FI_CXI_DISABLE_HOST_REGISTER", "0", 1);
	cr_assert(rules_pin_through_cuda(rules_named("cxi")));
}
