/* SPDX-License-Identifier: MIT */
/* A group's first failure: that of its steps, its proxy, its watchdog, its caller or another rank.
 */
#include "api/group.h"
#include "proxy/proxy.h"
#include "util/error.h"

/* What the kernels or the proxy have met. Its code is FAULT_NONE if they are well. */
static struct fault fault_own(const struct ferry_group *g)
{
	const struct host_ctrl *ctrl = group_ctrl(g);
	struct fault f = {.by = (uint16_t)g->view.rank};

	/* Pairs with the release in fail(). */
	if (__atomic_load_n(&ctrl->faulted, __ATOMIC_ACQUIRE) && ctrl->fault.code != FAULT_ABORTED)
		return ctrl->fault;
	for (uint32_t rail = 0; g->proxy && !f.code && rail < g->wire.rails; rail++) {
		f.got = proxy_stopped(g->proxy, rail);
		f.code = f.got ? FAULT_NIC : FAULT_NONE;
		f.rail = (uint8_t)rail;
	}
	return f;
}

void fault_declare(struct ferry_group *g, struct fault f)
{
	struct host_ctrl *ctrl = group_ctrl(g);
	struct fault own = fault_own(g);

	pthread_mutex_lock(&g->error_lock);
	if (!ctrl->has_error) {
		ctrl->first_error = own.code ? own : f;
		fault_describe(g, &ctrl->first_error);
		/* A trap says nothing of its cause, so no setting may hide this line then. */
		log_error(&g->log, g->opts.traps, ferry_last_error());
		__atomic_store_n(&ctrl->has_error, 1, __ATOMIC_RELEASE);
	}
	pthread_mutex_unlock(&g->error_lock);
	/* Pairs with wait_long(), whose failure then shows the first error to fault_find(). */
	__atomic_store_n(&ctrl->abort, 1, __ATOMIC_RELEASE);
}

const struct fault *fault_find(struct ferry_group *g)
{
	const struct host_ctrl *ctrl = group_ctrl(g);
	struct fault own = fault_own(g);

	if (own.code)
		fault_declare(g, own);
	return __atomic_load_n(&ctrl->has_error, __ATOMIC_ACQUIRE) ? &ctrl->first_error : NULL;
}

int fault_check(struct ferry_group *g)
{
	const struct fault *f = fault_find(g);

	if (f)
		return fault_describe(g, f);
	if (g->proxy && proxy_exited(g->proxy))
		return error_set(ESHUTDOWN, "rank %u's process is exiting", g->view.rank);
	return 0;
}

bool fault_is_valid(const struct ferry_group *g, const struct fault *f)
{
	if (f->code <= FAULT_ABORTED || f->code >= FAULT_CODES || f->cause >= CAUSES ||
	    f->by >= g->view.ranks || fault_culprit(f) >= g->view.ranks ||
	    f->rail >= MAX(g->wire.rails, 1))
		return false;
	if (f->code == FAULT_SHAPE)
		return f->field <= SHAPE_ROW_BYTES &&
		       (f->field != SHAPE_KIND || f->want <= CALL_COMBINE);
	return f->code < FAULT_WRITE || (g->proxy && f->got > 0 && f->got <= MAX_ERRNO);
}

int ferry_group_error(struct ferry_group *g)
{
	int err = group_check(g);

	return err ? err : health_check(g);
}

int ferry_group_abort(struct ferry_group *g)
{
	int err = group_check(g);

	if (!err)
		fault_declare(g,
			      (struct fault){.by = (uint16_t)g->view.rank, .code = FAULT_CANCELED});
	return err;
}
