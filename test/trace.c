/* SPDX-License-Identifier: MIT */
/* Route files, as people save them. */
#include "perf/trace.h"
#include "test/team.h"
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

TestSuite(trace, .timeout = 10);

static bool text_read(struct trace *t, const char *text, size_t bytes)
{
	int fd = memfd_create("routes", 0);
	char path[32];
	bool ok;

	cr_assert_eq(write(fd, text, bytes), (ssize_t)bytes);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	ok = trace_read(t, path);
	close(fd);
	return ok;
}

static void text_expect(const char *text, size_t bytes)
{
	static const int64_t ids[] = {5, 12, 0, -1};
	static const float weights[] = {0.75F, 0.25F, 1, 0};
	struct trace t = {0};

	cr_assert(text_read(&t, text, bytes), "%s\n%s", text, t.problem);
	cr_assert(t.tokens == 2 && t.topk == 2 && t.experts == 13, "%s", text);
	for (size_t i = 0; i < LENGTH(ids); i++)
		cr_assert(t.ids[i] == ids[i] && t.weights[i] == weights[i], "%s", text);
	trace_free(&t);
}

Test(trace, reads_the_same_tokens_however_they_were_saved)
{
	static const char *const texts[] = {
		"expert0,expert1,weight0,weight1\n5,12,0.75,0.25\n0,-1,1,0\n",
		"5,12,0.75,0.25\n0,-1,1,0",
		"\357\273\2775,12,0.75,0.25\r\n0,-1,1,0\r\n",
		"5,12,0.75,0.25\r0,-1,1,0\r",
		"sep=;\nexpert0;expert1;weight0;weight1\n5;12;0,75;0,25\n0;-1;1;0\n",
		"5\t12\t0.75\t0.25\t\n0\t-1\t1\t0\t\n",
		"  5   12  0.75  0.25\n  0   -1  1     0  \n",
		"Layer 0, saved 2026\n\nfirst,second,third,fourth\n\n5, 12, .75, 2.5e-1\n,,,\n0, -1, 1, 0\n\n",
		"\"5\",\"12\",\"0,75\",\"0,25\"\n# the last\n\"0.0\",\"-1\",\"1\",\"0\"\n",
		",weight1,expert1,weight0,expert0,word\n0,0.25,12,0.75,5,the\n1,0,-1,1,0,cat\n",
		"0,1,2,3\n5,12,0.75,0.25\n0,-1,1,0\n",
		"e0 e1 w0 w1\n5 12 0.75 0.25\ne0 e1 w0 w1\n0 -1 1 0\n",
	};
	char wide[64] = "\xff\xfe";

	for (size_t i = 0; i < LENGTH(texts); i++)
		text_expect(texts[i], strlen(texts[i]));
	for (size_t i = 0; texts[1][i]; i++)
		wide[2 + 2 * i] = texts[1][i];
	text_expect(wide, 2 + 2 * strlen(texts[1]));
}

Test(trace, gives_ids_without_weights_the_weight_1)
{
	struct trace named = {0}, counted = {.topk = 4};

	cr_assert(text_read(&named, "expert0,expert1\n1,2\n", 20), "%s", named.problem);
	cr_assert(named.topk == 2 && named.ids[1] == 2 && named.weights[1] == 1);
	cr_assert(text_read(&counted, "0,1,2,3\n", 8), "%s", counted.problem);
	cr_assert(counted.tokens == 1 && counted.ids[3] == 3 && counted.weights[3] == 1);
	trace_free(&named);
	trace_free(&counted);
}

Test(trace, names_the_line_and_the_cause)
{
	static const char *const cases[][2] = {
		{"", "no tokens"},
		{"expert0,weight0\n", "no tokens"},
		{"1,2,0.5,0.5\n\n1,2,0.5\n", "line 3: 3 columns, but the first token has 4"},
		{"1,x,0.5,0.5\n1,2,0.5,0.5\n",
		 "line 1: the id 'x' in column 2 is not a whole number"},
		{"1,2.5,0.5,0.5\n", "line 1: the id '2.5'"},
		{"1,,0.5,0.5\n", "line 1: the id ''"},
		{"1,2,0.5,0.5\r\n1,64,0.5,0.5\r\n",
		 "line 2: the id 64 is out of range: with 64 experts"},
		{"1,-2,0.5,0.5\n", "line 1: the id -2 is out of range"},
		{"1,2,0.5,nan\n", "line 1: the weight 'nan' in column 4 is not a finite number"},
		{"1,2,3,0.5,0.5\n", "line 1: 5 columns: expected 2 ids"},
		{"1,2,1,1\n", "line 1: cannot tell which"},
		{"expert0,expert1,weight0\n1,2,0.5\n",
		 "line 2: the header names 2 ids but 1 weights"},
	};

	for (size_t i = 0; i < LENGTH(cases); i++) {
		struct trace t = {.experts = 64};

		cr_assert(!text_read(&t, cases[i][0], strlen(cases[i][0])), "%s", cases[i][0]);
		cr_assert(strstr(t.problem, cases[i][1]), "%s", t.problem);
		trace_free(&t);
	}
}
