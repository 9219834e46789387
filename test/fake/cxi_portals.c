/* SPDX-License-Identifier: MIT */
/* The fake Cassini's target side: portals, their lists of buffers, and matching. */
#include "test/fake/cxi.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	PORTALS = 2048,
	/* A NIC has 16K entries in all. Past its share, cxi would need software matching. */
	LIST_ENTRIES = 4096,
};

struct buffer {
	struct buffer *next;
	struct c_target_cmd c;
};

/* A message that came before its receive, and lies in a buffer of the overflow list. */
struct early {
	struct early *next;
	union c_event event;
};

struct portal {
	struct cxil_pte pte;
	uint32_t queue, entries;
	enum c_ptlte_state state;
	bool matches;
	struct buffer *lists[C_PTL_LIST_REQUEST + 1];
	struct early *earlies;
};

static struct portal *portals[PORTALS];

static bool buffer_matches(const struct c_target_cmd *c, uint64_t bits)
{
	return !((c->match_bits ^ bits) & ~c->ignore_bits);
}

static void entry_take(struct portal *p)
{
	RULE(p->entries++ < LIST_ENTRIES, "out of list entries, at which cxi aborts");
}

static void buffer_unlink(struct portal *p, struct buffer **at)
{
	struct buffer *b = *at;

	*at = b->next;
	p->entries--;
	free(b);
}

/* ---- Commands ---- */

static bool early_claim(struct portal *p, const struct c_target_cmd *c)
{
	struct early **at = &p->earlies, *e;

	while (*at && !buffer_matches(c, (*at)->event.tgt_long.match_bits))
		at = &(*at)->next;
	e = *at;
	if (!e)
		return false;
	e->event.tgt_long.buffer_id = c->buffer_id;
	e->event.tgt_long.auto_unlinked = 1;
	event_add(p->queue, e->event, C_EVENT_PUT_OVERFLOW, C_RC_OK);
	*at = e->next;
	p->entries--;
	free(e);
	return true;
}

static void buffer_append(struct portal *p, const struct c_target_cmd *c, union c_event event)
{
	struct buffer **at = &p->lists[c->ptl_list];

	if (c->ptl_list == C_PTL_LIST_PRIORITY && early_claim(p, c))
		return;
	entry_take(p);
	while (*at)
		at = &(*at)->next;
	*at = zeroed(sizeof(**at));
	(*at)->c = *c;
	if (!c->event_link_disable)
		event_add(p->queue, event, C_EVENT_LINK, C_RC_OK);
}

static enum c_return_code buffer_remove(struct portal *p, const struct c_target_cmd *c)
{
	for (struct buffer **at = &p->lists[c->ptl_list]; *at; at = &(*at)->next) {
		if ((*at)->c.buffer_id == c->buffer_id) {
			buffer_unlink(p, at);
			return C_RC_OK;
		}
	}
	return C_RC_ENTRY_NOT_FOUND;
}

void target_command_run(const union c_cmdu *u)
{
	const struct c_target_cmd *c = &u->target;
	struct portal *p = portals[c->ptlte_index];
	union c_event event = {.tgt_long = {.ptlte_index = c->ptlte_index}};

	if (c->command.opcode == C_CMD_NOOP || !p)
		return;
	if (c->command.opcode == C_CMD_TGT_SETSTATE) {
		p->state = u->set_state.ptlte_state;
		RULE(p->state != C_PTLTE_SOFTWARE_MANAGED, "software matching is not modelled");
		event.tgt_long.initiator.state_change.ptlte_state = p->state;
		event_add(p->queue, event, C_EVENT_STATE_CHANGE, C_RC_OK);
		return;
	}
	event.tgt_long.buffer_id = c->buffer_id;
	event.tgt_long.ptl_list = c->ptl_list;
	if (c->command.opcode == C_CMD_TGT_APPEND)
		buffer_append(p, c, event);
	else if (c->command.opcode == C_CMD_TGT_UNLINK)
		event_add(p->queue, event, C_EVENT_UNLINK, buffer_remove(p, c));
	else /* The provider searches only to see that its appends are done. */
		event_add(p->queue, event, C_EVENT_SEARCH, C_RC_NO_MATCH);
}

/* ---- Arrivals ---- */

static struct buffer **buffer_find(struct portal *p, uint64_t bits)
{
	for (int list = C_PTL_LIST_PRIORITY; list <= C_PTL_LIST_OVERFLOW; list++)
		for (struct buffer **at = &p->lists[list]; *at; at = &(*at)->next)
			if (!p->matches || buffer_matches(&(*at)->c, bits))
				return at;
	return NULL;
}

/* After a transfer's last fragment. */
static void buffer_use(struct interface *i, struct portal *p, struct buffer **at,
		       union c_event event, enum c_event_type type)
{
	struct c_target_cmd *c = &(*at)->c;
	struct c_event_target_long *e = &event.tgt_long;
	struct early **last = &p->earlies;

	if (c->manage_local) {
		c->start += e->mlength;
		c->length -= e->mlength;
	}
	e->ptlte_index = p->pte.ptn;
	e->vni = i->endpoint.vni;
	e->buffer_id = c->buffer_id;
	e->ptl_list = c->ptl_list;
	e->auto_unlinked = c->use_once || (c->manage_local && c->length < c->min_free);
	if (c->ptl_list == C_PTL_LIST_OVERFLOW) {
		entry_take(p);
		while (*last)
			last = &(*last)->next;
		*last = zeroed(sizeof(**last));
		(*last)->event = event;
		i->plan->unexpected++;
	}
	if (!c->event_success_disable && !c->event_comm_disable)
		event_add(p->queue, event, type, C_RC_OK);
	if (e->auto_unlinked)
		buffer_unlink(p, at);
}

static struct portal *portal_find(const struct interface *i, const struct c_full_dma_cmd *command)
{
	const uint32_t high_bits = command->dfa.unicast.endpoint_defined >> PID_BITS;

	return i->portals[high_bits << C_DFA_INDEX_EXT_BITS | command->index_ext];
}

int device_receive(struct port *port, const struct packet *packet, char *bytes)
{
	struct interface *i = (struct interface *)port;
	const bool is_get = packet->kind == FLIGHT_READ;
	struct c_full_dma_cmd command;
	const struct c_target_cmd *c;
	struct buffer **at;
	struct portal *p;
	uint64_t offset;
	char *memory;

	memcpy(&command, packet->command, sizeof(command));
	p = portal_find(i, &command);
	if (!p)
		return C_RC_PTLTE_NOT_FOUND;
	if (p->state != C_PTLTE_ENABLED) {
		i->plan->refused++;
		return C_RC_PT_DISABLED;
	}
	at = buffer_find(p, command.match_bits);
	if (!at)
		return C_RC_ENTRY_NOT_FOUND;
	c = &(*at)->c;
	if (is_get ? !c->op_get : !c->op_put)
		return C_RC_OP_VIOLATION;
	offset = c->manage_local ? 0 : command.remote_offset;
	RULE(offset + packet->total <= c->length, "a transfer goes beyond its buffer");
	memory = mapping_reach(i, c->start + offset, packet->total,
			       is_get ? CXI_MAP_READ : CXI_MAP_WRITE);
	if (packet->total && !memory)
		return C_RC_NO_TRANSLATION;
	if (packet->total)
		port_move(port, packet, bytes, memory);
	if (packet->is_last)
		buffer_use(
			i, p, at,
			(union c_event){
				.tgt_long =
					{
						.start = c->start + offset,
						.remote_offset = command.remote_offset,
						.rlength = packet->total,
						.mlength = packet->total,
						.match_bits = command.match_bits,
						.header_data = command.header_data &
							       ((UINT64_C(1) << i->plan->bits) - 1),
						.initiator.initiator.process = command.initiator,
					}},
			is_get ? C_EVENT_GET : C_EVENT_PUT);
	return 0;
}

/* ---- A portal's life ---- */

int cxil_alloc_pte(struct cxil_lni *lni, struct cxi_eq *eq, struct cxi_pt_alloc_opts *opts,
		   struct cxil_pte **out)
{
	struct portal *p = zeroed(sizeof(*p));

	(void)lni;
	p->queue = eq ? eq->eqn : 0;
	p->state = C_PTLTE_DISABLED;
	p->matches = opts->is_matching;
	wire_lock();
	for (; portals[p->pte.ptn]; p->pte.ptn++)
		RULE(p->pte.ptn + 1 < PORTALS, "out of portals");
	portals[p->pte.ptn] = p;
	wire_unlock();
	*out = &p->pte;
	return 0;
}

int cxil_destroy_pte(struct cxil_pte *pte)
{
	struct portal *p = (struct portal *)pte;

	wire_lock();
	portals[pte->ptn] = NULL;
	wire_unlock();
	for (int list = 0; list <= C_PTL_LIST_REQUEST; list++)
		while (p->lists[list])
			buffer_unlink(p, &p->lists[list]);
	for (struct early *e; (e = p->earlies); free(e))
		p->earlies = e->next;
	free(p);
	return 0;
}

int cxil_map_pte(struct cxil_pte *pte, struct cxil_domain *endpoint, unsigned index, bool multicast,
		 struct cxil_pte_map **out)
{
	struct portal **place = &CONTAINER(endpoint, struct interface, endpoint)->portals[index];

	RULE(index < PID_GRANULE && !multicast && !*place, "portal %u cannot be mapped", index);
	wire_lock();
	*place = (struct portal *)pte;
	wire_unlock();
	*out = (struct cxil_pte_map *)place;
	return 0;
}

int cxil_unmap_pte(struct cxil_pte_map *map)
{
	usleep(fake_plan()->closing_ms * 1000);
	wire_lock();
	*(struct portal **)map = NULL;
	wire_unlock();
	return 0;
}

int cxil_invalidate_pte_le(struct cxil_pte *pte, unsigned buffer, enum c_ptl_list list)
{
	(void)pte, (void)buffer, (void)list;
	return 0;
}

int cxil_pte_status(struct cxil_pte *pte, struct cxi_pte_status *status)
{
	wire_lock();
	status->state = ((struct portal *)pte)->state;
	wire_unlock();
	status->drop_count = status->ule_count = 0;
	return 0;
}
