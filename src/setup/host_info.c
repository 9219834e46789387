/* SPDX-License-Identifier: MIT */
#include "setup/host_info.h"
#include "api/group.h"
#include "util/clock.h"
#include "util/names.h"
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

/* The innermost launcher comes first: torchrun may run under mpirun, and either under srun. */
static int32_t launcher_rank(void)
{
	static const char *const variables[] = {"RANK",	    "OMPI_COMM_WORLD_RANK", "PMIX_RANK",
						"PMI_RANK", "PALS_RANKID",	    "SLURM_PROCID"};

	for (size_t i = 0; i < sizeof(variables) / sizeof(*variables); i++) {
		const char *text = getenv(variables[i]);

		if (text && *text && !text[strspn(text, "0123456789")])
			return (int32_t)MIN(strtoul(text, NULL, 10), INT32_MAX);
	}
	return -1;
}

struct host_info home_find(const struct ferry_group *g)
{
	struct host_info h;

	memset(&h, 0, sizeof(h));
	h.birth = clock_ns();
	(void)!getrandom(&h.birth, sizeof(h.birth), GRND_NONBLOCK);
	h.job_rank = g->opts.job_rank ? (int32_t)(g->opts.job_rank - 1) : launcher_rank();
	h.pid = getpid();
	h.device = g->device->id;
	memcpy(h.bus_id, g->device->bus_id, sizeof(h.bus_id));
	memcpy(h.host, g->log.host, sizeof(h.host));
	for (uint32_t i = 0; i < g->wire.rails; i++)
		memcpy(h.nics[i], g->wire.provider.nic[g->wire.places[i].nic].name,
		       sizeof(h.nics[i]));
	return h;
}

/* Other ranks wrote these names, so they may lack an end. */
const char *home_text(const struct ferry_group *g, uint32_t rank, uint32_t rail,
		      char text[HOME_BYTES])
{
	const struct host_info *h = &g->homes[rank];

	*text = 0;
	text_add(text, HOME_BYTES, "rank %u (host %.64s, ", rank, h->host);
	if (h->job_rank >= 0)
		text_add(text, HOME_BYTES, "job rank %d, ", h->job_rank);
	text_add(text, HOME_BYTES, "process %d, ", h->pid);
	if (h->device >= FERRY_DEVICE_GPU(0))
		text_add(text, HOME_BYTES, "GPU %d at %.15s, ", h->device - FERRY_DEVICE_GPU(0),
			 h->bus_id);
	else
		text_add(text, HOME_BYTES, "no GPU, ");
	if (g->wire.rails)
		text_add(text, HOME_BYTES, "NIC %.63s)", h->nics[rail]);
	else
		text_add(text, HOME_BYTES, "no NIC)");
	return text;
}
