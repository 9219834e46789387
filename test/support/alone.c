/* SPDX-License-Identifier: MIT */
/*
 * Runs one test's body, named as in "soak_calls_are_exact", without Criterion's runner. That maps
 * memory where ThreadSanitizer allows none.
 */
#include <criterion/criterion.h>
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

/* Takes the place of Criterion's, which would tell the runner. It is called only for a failure. */
void criterion_send_assert(struct criterion_assert_stats *stats)
{
	fprintf(stderr, "%s:%u: %s\n", stats->file, stats->line, stats->message);
	_exit(1);
}

int main(int argc, char **argv)
{
	void (*body)(void);
	char name[256];

	snprintf(name, sizeof(name), "%s_impl", argc == 2 ? argv[1] : "");
	body = dlsym(RTLD_DEFAULT, name);
	if (!body) {
		fprintf(stderr, "usage: ferry_alone SUITE_TEST; there is no %s\n", name);
		return 2;
	}
	body();
	return 0;
}
