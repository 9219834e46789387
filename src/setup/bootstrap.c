/* SPDX-License-Identifier: MIT */
#include "setup/bootstrap.h"
#include "util/error.h"
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first thing that ranks gather, so it is the same in every release. */
struct outcome {
	char version[16];
	int32_t err;
	char text[ERROR_BYTES];
};

int bootstrap_gather(const struct ferry_opts *opts, const void *mine, size_t bytes, void **all)
{
	int result;

	*all = calloc(opts->ranks, bytes);
	if (!*all)
		return error_set(ECOMM, "out of host memory for an all-gather");
	result = opts->allgather(mine, *all, bytes, opts->context);
	if (result)
		return error_set(ECOMM, "the caller's all-gather failed with %d", result);
	return 0;
}

static int outcome_check(const struct outcome *all, uint32_t rank)
{
	if (memcmp(all[rank].version, all->version, sizeof(all->version)) != 0)
		return error_set(EINVAL, "rank %u runs ferry %.16s, but rank 0 runs %.16s", rank,
				 all[rank].version, all->version);
	if (all[rank].err > 0 || all[rank].err < -MAX_ERRNO)
		return error_set(EPROTO, "the all-gather garbled what rank %u sent", rank);
	return 0;
}

/* A timeout says less than another error, since it may be a wait for a rank that failed. */
static bool says_more(int err, int than)
{
	return err && (!than || (than == -ETIMEDOUT && err != -ETIMEDOUT));
}

static int outcome_choose(const struct outcome *all, uint32_t ranks)
{
	const struct outcome *chosen = all;

	for (const struct outcome *o = all; o < all + ranks; o++)
		if (says_more(o->err, chosen->err))
			chosen = o;
	if (!chosen->err)
		return 0;
	/* An error that the first and last ranks both have is nobody's in particular. */
	if (chosen == all && !memcmp(all, &all[ranks - 1], sizeof(*all)))
		error_text("%.*s", ERROR_BYTES, chosen->text);
	else
		error_text("rank %td: %.*s", chosen - all, ERROR_BYTES, chosen->text);
	return chosen->err;
}

int bootstrap_agree(const struct ferry_opts *opts, int err)
{
	struct outcome mine = {PACKAGE_VERSION, .err = err}, *all = NULL;

	if (err == -ECOMM)
		return err;
	if (err)
		snprintf(mine.text, sizeof(mine.text), "%s", ferry_last_error());
	err = bootstrap_gather(opts, &mine, sizeof(mine), (void **)&all);
	for (uint32_t rank = 0; !err && rank < opts->ranks; rank++)
		err = outcome_check(all, rank);
	if (!err)
		err = outcome_choose(all, opts->ranks);
	free(all);
	return err;
}
