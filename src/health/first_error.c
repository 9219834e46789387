/* SPDX-License-Identifier: MIT */
/* A group's first failure: that of its steps, its proxy, its watch, its caller or another rank. */
#include "api/group.h"
#include "proxy/proxy.h"
#include "util/error.h"

/* What the steps or the proxy have met. Its code is FAULT_NONE if they are well. */
static struct fault fault_own(const struct ferry_group *g)
{
	const struct mail *mail = group_mail(g);
	struct fault f = {.by = (uint16_t)g->view.rank};

	/* Pairs with the release in fail(). */
	if (__atomic_load_n(&mail->faulted, __ATOMIC_ACQUIRE) && mail->fault.code != FAULT_ABORTED)
		return mail->fault;
	for (uint32_t rail = 0; g->proxy && !f.code && rail < g->wire.rails; rail++) {
		f.got = proxy_stopped(g->proxy, rail);
		f.code = f.got ? FAULT_NIC : FAULT_NONE;
		f.rail = (uint8_t)rail;
	}
	return f;
}

void fault_declare(struct ferry_group *g, struct fault f)
{
	struct mail *mail = group_mail(g);
	struct fault own = fault_own(g);

	pthread_mutex_lock(&g->verdict_lock);
	if (!mail->judged) {
		mail->verdict = own.code ? own : f;
		fault_describe(g, &mail->verdict);
		/* A trap says nothing of its cause, so no setting may hide this line then. */
		log_error(&g->log, g->opts.traps, ferry_last_error());
		__atomic_store_n(&mail->judged, 1, __ATOMIC_RELEASE);
	}
	pthread_mutex_unlock(&g->verdict_lock);
	/* Pairs with wait_long(), whose failure then shows the verdict to fault_find(). */
	__atomic_store_n(&mail->abort, 1, __ATOMIC_RELEASE);
}

const struct fault *fault_find(struct ferry_group *g)
{
	const struct mail *mail = group_mail(g);
	struct fault own = fault_own(g);

	if (own.code)
		fault_declare(g, own);
	return __atomic_load_n(&mail->judged, __ATOMIC_ACQUIRE) ? &mail->verdict : NULL;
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
