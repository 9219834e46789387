/* SPDX-License-Identifier: MIT */
#include "setup/host_info.h"
#include "util/clock.h"
#include "util/hash.h"
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

static_assert(NIC_NAME_BYTES == sizeof(((struct nic *)0)->name), "a NIC's name fits");

/* The innermost launcher comes first: torchrun may run under mpirun, and either under srun. */
static int32_t job_rank_find(const struct ferry_opts *opts)
{
	static const char *const variables[] = {"RANK",	    "OMPI_COMM_WORLD_RANK", "PMIX_RANK",
						"PMI_RANK", "PALS_RANKID",	    "SLURM_PROCID"};

	if (opts->job_rank)
		return (int32_t)(opts->job_rank - FERRY_JOB_RANK(0));
	for (size_t i = 0; i < ARRAY_LENGTH(variables); i++) {
		const char *text = getenv(variables[i]);

		if (text && *text && !text[strspn(text, "0123456789")])
			return (int32_t)MIN(strtoul(text, NULL, 10), INT32_MAX);
	}
	return -1;
}

struct host_info host_info_find(const struct config *config, const struct device *device,
				const struct rails *rails)
{
	struct host_info info;

	/* Its padding travels too. */
	memset(&info, 0, sizeof(info));
	info.nonce = clock_ns();
	(void)!getrandom(&info.nonce, sizeof(info.nonce), GRND_NONBLOCK);
	if (config->opts.secret)
		info.life = OR_DEFAULT((uint32_t)hash_mix(info.nonce), 1);
	info.job_rank = job_rank_find(&config->opts);
	info.pid = getpid();
	info.device = device->id;
	memcpy(info.bus_id, device->bus_id, sizeof(info.bus_id));
	memcpy(info.host, config->log.host, sizeof(info.host));
	for (uint32_t i = 0; i < rails->count; i++)
		memcpy(info.nics[i], rail_nic(rails, i)->name, NIC_NAME_BYTES);
	return info;
}
