/* SPDX-License-Identifier: MIT */
/*
 * Criterion's runner, but a filter must select something: Criterion itself succeeds if no test has
 * failed. Each alternative of an @(a|b) counts as a filter of its own.
 */
#include <criterion/criterion.h>
#include <criterion/internal/ordered-set.h>
#include <criterion/options.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool suite_matches(const struct criterion_suite_set *suite, const char *pattern)
{
	struct criterion_test *test;
	char name[256];

	if (!suite->tests)
		return false;
	FOREACH_SET (test, suite->tests) {
		snprintf(name, sizeof(name), "%s/%s", suite->suite.name, test->name);
		if (!fnmatch(pattern, name, FNM_EXTMATCH))
			return true;
	}
	return false;
}

static bool any_matches(const struct criterion_test_set *tests, const char *pattern)
{
	struct criterion_suite_set *suite;

	FOREACH_SET (suite, tests->suites)
		if (suite_matches(suite, pattern))
			return true;
	fprintf(stderr, "No test matches %s\n", pattern);
	return false;
}

/* The '|' or ')' that ends the alternative which starts here, or the end of the text. */
static const char *alternative_end(const char *at)
{
	for (int depth = 0; *at && (depth || !strchr("|)", *at)); at++) {
		if (*at == '(')
			depth++;
		if (*at == ')')
			depth--;
	}
	return at;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static bool all_match(const struct criterion_test_set *tests, const char *pattern)
{
	const char *group = strstr(pattern, "@("), *close;
	bool all = true;

	if (!group)
		return any_matches(tests, pattern);
	close = alternative_end(group + 2);
	while (*close == '|')
		close = alternative_end(close + 1);
	if (!*close)
		return any_matches(tests, pattern);
	for (const char *start = group + 2; start <= close; start = alternative_end(start) + 1) {
		char *one;

		if (asprintf(&one, "%.*s%.*s%s", (int)(group - pattern), pattern,
			     (int)(alternative_end(start) - start), start, close + 1) < 0)
			return false;
		all &= all_match(tests, one);
		free(one);
	}
	return all;
}

int main(int argc, char **argv)
{
	struct criterion_test_set *tests = criterion_initialize();
	bool passed = true;

	if (criterion_handle_args(argc, argv, true)) {
		passed = !criterion_options.pattern || all_match(tests, criterion_options.pattern);
		passed = passed && criterion_run_all_tests(tests);
	}
	criterion_finalize(tests);
	return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
