/* SPDX-License-Identifier: MIT */
#include "topo/deal.h"
#include "util/arith.h"
#include "util/error.h"

/* The ranks that make one claim, and one's turn among them. */
struct rivals {
	uint32_t count, turn;
};

static bool same_nics(const struct claim *a, const struct claim *b)
{
	return a->machine == b->machine && a->nics_hash == b->nics_hash;
}

static bool same_cpus(const struct claim *a, const struct claim *b)
{
	return a->machine == b->machine && a->cpus_hash == b->cpus_hash;
}

static struct rivals rivals_of(struct claims claims, uint32_t rank,
			       bool (*same)(const struct claim *, const struct claim *))
{
	struct rivals rivals = {.count = 1};

	for (uint32_t other = 0; other < claims.ranks; other++) {
		if (other == rank || !same(&claims.all[other], &claims.all[rank]))
			continue;
		rivals.count++;
		if (other < rank)
			rivals.turn++;
	}
	return rivals;
}

static uint32_t nics_count(const struct claim *claim)
{
	return (uint32_t)__builtin_popcountll(claim->nics);
}

uint32_t topo_rails(struct claims claims, uint32_t most)
{
	for (uint32_t rank = 0; rank < claims.ranks && most > 1; rank++) {
		const struct claim *claim = &claims.all[rank];
		uint32_t share = nics_count(claim) / rivals_of(claims, rank, same_nics).count;
		uint32_t cores = claim->cores / rivals_of(claims, rank, same_cpus).count;

		if (claim->flags & CLAIM_SOCKETS)
			share = MAX(share, cores / 2);
		most = MIN(most, MAX(share, 1));
	}
	return most;
}

/* The n-th of a claim's NICs, counting on around them. */
static uint32_t nic_pick(const struct claim *claim, uint32_t n)
{
	uint64_t nics = claim->nics;

	for (n %= nics_count(claim); n; n--)
		nics &= nics - 1;
	return (uint32_t)__builtin_ctzll(nics);
}

struct core_budget topo_core_budget(struct claims claims, uint32_t rank, uint32_t rails)
{
	const struct claim *claim = &claims.all[rank];
	const uint32_t ranks = rivals_of(claims, rank, same_cpus).count;
	struct core_budget budget = {.has = claim->cores, .needs = ranks * rails, .ranks = ranks};

	if (!(claim->flags & CLAIM_NAMED))
		budget.needs += ranks;
	return budget;
}

int topo_deal(struct claims claims, uint32_t rank, hwloc_const_bitmap_t cpus, uint32_t rails,
	      struct rail_place *places)
{
	const struct claim *claim = &claims.all[rank];
	const struct rivals rivals = rivals_of(claims, rank, same_nics);
	const uint32_t first_nic = rivals.turn * nics_count(claim) / rivals.count;

	for (uint32_t rail = 0; rail < rails; rail++) {
		places[rail] = (struct rail_place){.nic = nic_pick(claim, first_nic + rail),
						   .cpus = hwloc_bitmap_dup(cpus)};
		if (!places[rail].cpus)
			return error_memory();
	}
	return 0;
}

/* Takes the last free one of the last `cores`, if any is. A core goes by its first CPU. */
static int core_lease(hwloc_topology_t topo, const char *pool, uint32_t cores,
		      struct rail_place *place)
{
	for (uint32_t n = 0; n < cores; n++) {
		hwloc_obj_t core = topo_core_from_end(topo, place->cpus, n);
		int err;

		if (!core)
			break;
		err = lease_take(pool, (unsigned)hwloc_bitmap_first(core->cpuset), &place->core);
		if (!err)
			hwloc_bitmap_and(place->cpus, place->cpus, core->cpuset);
		if (err != -EADDRINUSE)
			return err;
	}
	return 0;
}

int topo_lease_cores(hwloc_topology_t topo, const char *pool, struct claims claims, uint32_t rank,
		     uint32_t rails, struct rail_place *places)
{
	const struct core_budget budget = topo_core_budget(claims, rank, rails);
	/* Programs fill cores from the first, so those are left for the ranks' own threads. */
	const uint32_t left = budget.needs - budget.ranks * rails;
	int err = 0;

	/* Where cores are scarce, the scheduler does better. */
	if (budget.has < budget.needs)
		return 0;
	for (uint32_t rail = 0; !err && rail < rails; rail++)
		err = core_lease(topo, pool, budget.has - left, &places[rail]);
	return err;
}

void topo_places_free(struct rail_place *places, uint32_t rails)
{
	for (uint32_t rail = 0; rail < rails; rail++) {
		lease_drop(places[rail].core);
		hwloc_bitmap_free(places[rail].cpus);
	}
}
