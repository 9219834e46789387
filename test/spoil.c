/* SPDX-License-Identifier: MIT */
/* Preloaded into ferry_perf on CPU ranks: flips one bit of each combine's result. */
#include <dlfcn.h>
#include <ferry.h>

int ferry_combine(struct ferry_group *group, const struct ferry_route *route,
		  const struct ferry_combine *args, void *stream, uint32_t *call)
{
	__typeof__(ferry_combine) *real = dlsym(RTLD_NEXT, "ferry_combine");
	int err = real(group, route, args, stream, call);

	((char *)args->out)[2 * route->tokens * args->hidden - 2] ^= 1;
	return err;
}
