/* SPDX-License-Identifier: MIT */
/*
 * Spoils what rank 0 gathers from the others at create: outcomes, peer infos and claims to NICs. It
 * stops before their addresses are used, since a spoilt address could be anybody's.
 */
#include "setup/peer_info.h"
#include "test/fuzz/fuzz.h"
#include <string.h>

enum {
	MOST_RANKS = 16
};

struct input {
	uint32_t ranks;
	const uint8_t *data;
	size_t bytes;
	int gathers;
};

static void records_make(const struct input *in, const void *mine, void *all, size_t bytes)
{
	for (uint32_t rank = 0; rank < in->ranks; rank++)
		memcpy((char *)all + rank * bytes, mine, bytes);
	spoil((char *)all + bytes, (in->ranks - 1) * bytes, in->data, in->bytes);
}

static int gather_once(const void *mine, void *all, size_t bytes, void *context)
{
	struct input *in = context;

	records_make(in, mine, all, bytes);
	return in->gathers++;
}

static void outcomes_try(struct input *in)
{
	struct ferry_opts opts = {
		sizeof(opts), 0, in->ranks, FERRY_DEVICE_CPU, .allgather = gather_once,
		.context = in};
	struct ferry_group *group = NULL;
	int err = ferry_group_create(&opts, &group);

	HOLDS(err < 0 && err > -4096 && !group);
}

static void links_check(const struct ferry_group *g)
{
	const struct dev_comm *v = &g->view;

	HOLDS(v->local < v->locals && v->node < v->nodes && v->wires <= g->nodes.most_wires);
	for (uint32_t link = 0; link < v->wires; link++)
		HOLDS(g->nodes.places[g->nodes.peers[link]].node != v->node &&
		      g->nodes.back_links[link] < g->nodes.most_wires);
}

static void peer_infos_try(const struct input *in, uint32_t bits)
{
	struct device device = {.id = FERRY_DEVICE_CPU, .sms = 1};
	struct ferry_group *g = calloc(1, sizeof(*g));
	struct peer_info mine = {0}, all[MOST_RANKS];

	g->opts = (struct ferry_opts){
		.ranks = in->ranks, .ranks_per_node = bits / 2, .masks = bits % 2};
	g->view.ranks = in->ranks;
	g->device = &device;
	g->wire.rails = 1;
	HOLDS(!settings_read(&g->settings, &g->opts));
	peer_info_fill(g, &mine);
	records_make(in, &mine, all, sizeof(mine));
	for (uint32_t rank = 0; rank < in->ranks; rank++)
		all[rank].rank ^= rank;
	if (!peer_info_read(g, all)) {
		HOLDS(!nodes_derive(&g->nodes, &g->view, g->opts.masks) && !window_plan(g));
		HOLDS(g->view.near_bytes + g->view.host_layout.bytes <=
		      g->settings.number[SET_WINDOW_BYTES]);
		links_check(g);
	}
	free(g->nodes.sources);
	free(g);
}

static void claims_try(const struct input *in)
{
	static struct topo *topo;
	struct claim mine = {.nics = 0x5a}, all[MOST_RANKS];
	struct rail_place places[MAX_RAILS];
	uint32_t rails;

	HOLDS(topo || !topo_open("", &topo));
	topo_cpus(topo, &mine.cpus);
	records_make(in, &mine, all, sizeof(mine));
	rails = topo_rails(all, in->ranks, MAX_RAILS);
	HOLDS(rails && rails <= MAX_RAILS);
	topo_deal(topo, all, in->ranks, 0, rails, places);
	for (uint32_t rail = 0; rail < rails; rail++)
		HOLDS(mine.nics >> places[rail].nic & 1 && CPU_COUNT(&places[rail].cpus));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	struct input in;

	if (!bytes)
		return 0;
	in = (struct input){2 + *data % 16 % (MOST_RANKS - 1), data + 1, bytes - 1, 0};
	outcomes_try(&in);
	peer_infos_try(&in, *data / 16);
	claims_try(&in);
	return 0;
}
