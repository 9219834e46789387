/* SPDX-License-Identifier: MIT */
/* What other threads do to a running proxy's links, as ranks come and go. */
#include "proxy/rail.h"

#define for_each_rail(r, p)                                                                        \
	for (struct rail * (r) = (p)->rails; (r) < (p)->rails + (p)->o.layout.rails; (r)++)

void proxy_standing_set(struct proxy *p, uint32_t rank, enum standing standing)
{
	__atomic_store_n(&p->standings[rank], standing, __ATOMIC_RELEASE);
}

/* Its parked writes are still counted, and are dropped at the next pass. */
int proxy_relink(struct proxy *p, uint32_t rank, const struct endpoint_address *addresses)
{
	const uint32_t link = p->link_of[rank];
	int err = 0;

	for_each_rail (r, p) {
		rail_pause(r);
		r->peers[link] = (struct peer){.parked = r->peers[link].parked};
		if (!err)
			err = endpoint_relink(r->endpoint, link, &addresses[r->index]);
		rail_resume(r);
	}
	return err;
}

bool proxy_greet(struct proxy *p, uint32_t rank)
{
	bool is_up = true;

	for_each_rail (r, p) {
		rail_pause(r);
		endpoint_greet(r->endpoint, p->link_of[rank]);
		is_up &= endpoint_is_up(r->endpoint, p->link_of[rank]);
		rail_resume(r);
	}
	return is_up;
}
