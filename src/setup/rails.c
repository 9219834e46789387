/* SPDX-License-Identifier: MIT */
#include "setup/rails.h"
#include "setup/bootstrap.h"
#include "util/error.h"
#include "util/names.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int proxy_cpus_allowed(const struct settings *s, hwloc_bitmap_t cpus)
{
	if (!*s->text[SET_PROXY_CPUS])
		return cpus_of_thread(cpus);
	/* The setting has been checked already. */
	return cpus_parse(s->text[SET_PROXY_CPUS], cpus) ? 0 : error_memory();
}

int provider_claim(hwloc_topology_t topo, const struct settings *s, const struct provider *provider,
		   const char *gpu, hwloc_bitmap_t cpus, struct claim *claim)
{
	struct topo_nics nics = {.count = provider->nics, .sockets = provider->rules->sockets};
	int err;

	static_assert(ARRAY_LENGTH(nics.nic) == MAX_NICS, "a claim can name any NIC");
	for (uint32_t i = 0; i < provider->nics; i++) {
		nics.nic[i].name = provider->nic[i].name;
		nics.nic[i].bus_id = provider->nic[i].bus_id;
		nics.nic[i].usable = !provider->nic[i].left_out;
	}
	err = topo_claim(topo, gpu, &nics, cpus, claim);
	if (*s->text[SET_PROXY_CPUS])
		claim->flags |= CLAIM_NAMED;
	return err;
}

static const char *shortage_cure(const struct claim *claim)
{
	if (!(claim->flags & CLAIM_BOUND))
		return "its machine has no more near its NICs";
	if (claim->flags & CLAIM_NAMED)
		return "name more in FERRY_PROXY_CPUS";
	return "give it more, as with mpirun --bind-to none or srun --cpus-per-task, or name others "
	       "in FERRY_PROXY_CPUS";
}

bool shortage_describe(struct claims claims, uint32_t rails, char text[SHORTAGE_BYTES])
{
	*text = 0;
	for (uint32_t rank = 0; rank < claims.ranks; rank++) {
		const struct core_budget budget = topo_core_budget(claims, rank, rails);
		const bool bound = claims.all[rank].flags & CLAIM_BOUND;

		if (budget.has >= budget.needs || (*text && !bound))
			continue;
		snprintf(text, SHORTAGE_BYTES, "rank %u has %u of the %u cores that its rails need",
			 rank, budget.has, budget.needs);
		if (budget.ranks > 1)
			text_add(text, SHORTAGE_BYTES, ", with %u ranks on them", budget.ranks);
		text_add(text, SHORTAGE_BYTES, ": %s", shortage_cure(&claims.all[rank]));
		if (bound)
			return true;
	}
	return false;
}

void warn_no_gpudirect(const struct config *config)
{
	if (config->opts.rank == 0)
		log_warn(&config->log,
			 "no GPUDirect, so rows between nodes pass through host memory: %s; "
			 "FERRY_GDR=off silences this",
			 ferry_last_error());
}

static int provider_find(struct rails *rails, const struct config *config, bool one_machine)
{
	struct provider *p = &rails->provider;
	int err = provider_choose(p, &config->settings, one_machine);

	if (err)
		return err;
	if (p->rules->sockets && !*config->settings.text[SET_PROVIDER] && config->opts.rank == 0)
		log_warn(&config->log,
			 "using tcp between nodes, which is slow (%s); FERRY_PROVIDER=tcp "
			 "silences this",
			 p->passed_over);
	rules_report(p->rules, &config->log);
	return 0;
}

/* Where the provider's name rules GPUDirect out, all ranks know it, and need not start again. */
static int gpu_reach(struct rails *rails, const struct config *config)
{
	int err = provider_reach_gpu(&rails->provider, &config->settings);

	if (err != -ENOGPUNICS || config->settings.number[SET_GDR] == CHOICE_ON)
		return err;
	rails->direct = false;
	warn_no_gpudirect(config);
	return 0;
}

int rails_survey(struct rails *rails, const struct config *config, const struct device *device,
		 const struct placement *placement)
{
	const struct settings *s = &config->settings;
	int err;

	rails->direct = s->number[SET_GDR] != CHOICE_OFF;
	rails->claim.machine = placement->machine;
	rails->cpus = hwloc_bitmap_alloc();
	if (!rails->cpus)
		return error_memory();
	err = provider_find(rails, config, placement->machines == 1);
	if (!err && rails->direct && device_is_gpu(device))
		err = gpu_reach(rails, config);
	if (!err)
		err = proxy_cpus_allowed(s, rails->cpus);
	if (!err)
		err = topo_open(s->text[SET_TOPO_FILE], &rails->topo);
	if (!err)
		err = provider_claim(rails->topo, s, &rails->provider, device->bus_id, rails->cpus,
				     &rails->claim);
	return err;
}

static int providers_compare(char (*names)[WORD_BYTES], uint32_t ranks)
{
	for (uint32_t rank = 1; rank < ranks; rank++)
		if (strncmp(names[rank], names[0], WORD_BYTES) != 0)
			return error_set(EINVAL,
					 "rank %u chose provider %.32s, but rank 0 chose %.32s: "
					 "ferry_info says why, and FERRY_PROVIDER chooses for both",
					 rank, names[rank], names[0]);
	return 0;
}

static void rails_report(struct rails *rails, const struct log *log)
{
	uint64_t named = 0;

	for (uint32_t i = 0; i < rails->count; i++) {
		const uint64_t bit = UINT64_C(1) << rails->places[i].nic;
		const char *name = rail_nic(rails, i)->name;
		char cpus[256];

		if (!(named & bit))
			text_add(rails->nics, sizeof(rails->nics), "%s%s", named ? "," : "", name);
		named |= bit;
		hwloc_bitmap_list_snprintf(cpus, sizeof(cpus), rails->places[i].cpus);
		log_info(log, LOG_TOPO, "rail %u is %s, %s, with its proxy on CPUs %s", i, name,
			 topo_nearness(&rails->claim), cpus);
	}
}

static int rails_deal(struct rails *rails, const struct config *config, struct claims claims)
{
	const uint32_t rank = config->opts.rank;
	int err;

	err = topo_deal(claims, rank, rails->cpus, rails->count, rails->places);
	if (!err)
		err = topo_lease_cores(rails->topo, CORE_POOL, claims, rank, rails->count,
				       rails->places);
	topo_close(rails->topo);
	rails->topo = NULL;
	if (err)
		return err;
	rails_report(rails, &config->log);
	if (shortage_describe(claims, rails->count, rails->shortage) && rank == 0)
		log_warn(&config->log, "proxies will be slow, since %s", rails->shortage);
	else if (*rails->shortage && rank == 0)
		log_info(&config->log, LOG_TOPO, "%s", rails->shortage);
	return 0;
}

int rails_gather(const struct rails *rails, const struct config *config, struct claim **claims)
{
	const struct ferry_opts *opts = &config->opts;
	char(*names)[WORD_BYTES] = NULL;
	int err = bootstrap_gather(opts, rails->provider.name, WORD_BYTES, (void **)&names);

	if (!err)
		err = bootstrap_gather(opts, &rails->claim, sizeof(**claims), (void **)claims);
	if (!err)
		err = providers_compare(names, opts->ranks);
	free(names);
	return err;
}

int rails_choose(struct rails *rails, const struct config *config, const struct device *device,
		 const struct placement *placement, struct claims claims)
{
	rails->flush =
		rails->direct && rails_need_flush(config->settings.number[SET_GDR_FLUSH], device,
						  &rails->claim, placement->node_has_other_gpus);
	return rails_deal(rails, config, claims);
}

void rails_close(struct rails *rails)
{
	provider_close(&rails->provider);
	topo_places_free(rails->places, rails->count);
	topo_close(rails->topo);
	hwloc_bitmap_free(rails->cpus);
}
