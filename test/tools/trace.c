/* SPDX-License-Identifier: MIT */
/* Route files, as people save them. */
#include "perf/trace.h"
#include "test/support/team.h"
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

static void refusal_expect(const char *text, const char *words)
{
	struct trace t = {.experts = 64};

	cr_assert(!text_read(&t, text, strlen(text)), "%s", text);
	cr_assert(strstr(t.problem, words), "%s\n%s", text, t.problem);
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

Test(trace, skips_a_row_of_totals_but_not_a_token_of_that_name)
{
	static const char *const texts[] = {
		"token,e0,e1,w0,w1\n1,5,12,0.75,0.25\n2,0,-1,1,0\nTotal,5,11,1.75,0.25\n",
		"token,e0,e1,w0,w1\n1,5,12,0.75,0.25\n2,0,-1,1,0\nGrand Total,,,1.8,0.3\n",
		"word,e0,e1,w0,w1\nsum,5,12,0.75,0.25\ntotal,0,-1,1,0\n",
	};
	const char *last = "word,e0,w0\nthe,5,1\ngrand,7,1\ntotal,12,1\n";
	struct trace t = {0};

	for (size_t i = 0; i < LENGTH(texts); i++)
		text_expect(texts[i], strlen(texts[i]));
	cr_assert(text_read(&t, last, strlen(last)) && t.tokens == 3, "%s", t.problem);
	trace_free(&t);
}

Test(trace, reads_past_titles_and_any_spelling_of_the_names)
{
	static const char *const texts[] = {
		"experts,,weights,\n5,12,0.75,0.25\n0,-1,1,0\n",
		"topk_ids,topk_weights\n5,12,0.75,0.25\n0,-1,1,0\n",
		"# token: e0 e1 w0 w1\n5,12,0.75,0.25\n0,-1,1,0\n",
		"top_k,2,experts,64\n5,12,0.75,0.25\n0,-1,1,0\n",
		"best_expert,second_expert,w_a,w_b\n5,12,0.75,0.25\n0,-1,1,0\n",
		"rank1_expert,rank2_expert,w1,w2\n5,12,0.75,0.25\n0,-1,1,0\n",
		"expert0,expert1,gain0,gain1\n5,12,0.75,0.25\n0,-1,1,0\n",
		"expert0,expert1,foo,bar\n5,12,0.75,0.25\n0,-1,1,0\n",
		"expert0,expert1\n5,12,0.75,0.25\n0,-1,1,0\n",
		"1st expert,2nd expert,1st weight,2nd weight\n5,12,0.75,0.25\n0,-1,1,0\n",
		"first_expert,second_expert,weightA,weightB\n5,12,0.75,0.25\n0,-1,1,0\n",
		"expert,expert.1,weight,weight.1\n5,12,0.75,0.25\n0,-1,1,0\n",
		"expert,expert,weight,weight\n5,12,0.75,0.25\n0,-1,1,0\n",
		"e0_l3,e1_l3,w0_l3,w1_l3\n5,12,0.75,0.25\n0,-1,1,0\n",
		"# expert0 expert1 weight0 weight1\n5,12,0.75,0.25\n0,-1,1,0\n",
		"e0,e1,w0,w1,note\n5,12,0.75,0.25\n0,-1,1,0\n",
		"# expert ids, then weights\n5,12,0.75,0.25\n0,-1,1,0\n",
		"# model=olmoe, experts=64, weights=softmax\n5,12,0.75,0.25\n0,-1,1,0\n",
		"expert0,expert1,weight0,weight1\nid,id,share,share\n5,12,0.75,0.25\n0,-1,1,0\n",
		"# expert ids and weights\n5 12 0.75 0.25\n0 -1 1 0\n",
	};

	for (size_t i = 0; i < LENGTH(texts); i++)
		text_expect(texts[i], strlen(texts[i]));
}

Test(trace, takes_the_named_columns_among_any_others)
{
	static const char *const texts[] = {
		("num_experts,topk,expert0,expert1,weight0,weight1,weight_sum\n"
		 "64,2,5,12,0.75,0.25,1\n"
		 "64,2,0,-1,1,0,1\n"),
		("req,model,type,word,note,e0,e1,w0,w1\n"
		 "r0,olmoe,route,1 2 3 4 5 6,x,5,12,0.75,0.25\n"
		 "r0,olmoe,route,1 2 3 4 5 6,x,0,-1,1,0\n"),
		"token,layer,e0,e1,w0,w1\n# a remark\n7,3,5,12,0.75,0.25\n7,3,0,-1,1,0\n",
		("expert_rank0,expert_rank1,topk_ids_0,topk_ids_1,topk_weights_0,topk_weights_1\n"
		 "1,2,5,12,0.75,0.25\n"
		 "1,2,0,-1,1,0\n"),
		("prob0,prob1,it0,expert0,expert1,weight0,weight1\n"
		 "0.1,0.2,9,5,12,0.75,0.25\n"
		 "0.1,0.2,9,0,-1,1,0\n"),
		"token,expert0,expert1,gate0,gate1\n7,5,12,0.75,0.25\n7,0,-1,1,0\n",
		"token,e0,e1,w0,w1,note\n0,5,12,0.75,0.25,\n1,0,-1,1,0,last\n",
		"# token layer e0 e1 w0 w1\n0 3 5 12 0.75 0.25\n1 3 0 -1 1 0\n",
		"word,e0,e1,w0,w1\n#,5,12,0.75,0.25\n#old,1,2,0.5,0.5\n##ing,0,-1,1,0\n",
		",0,1,2,3\n0,5,12,0.75,0.25\n1,0,-1,1,0\n",
	};

	for (size_t i = 0; i < LENGTH(texts); i++)
		text_expect(texts[i], strlen(texts[i]));
}

Test(trace, reads_json_lines_among_lines_of_other_kinds)
{
	static const char *const texts[] = {
		("{\"topk_ids\": [5, 12], \"topk_weights\": [0.75, 0.25]}\n"
		 "{\"topk_ids\": [0, -1], \"topk_weights\": [1, 0]}"),
		("{\"type\": \"meta\", \"fields\": [\"topk_ids\"], \"loss\": NaN}\n"
		 "{\"topk_ids\": [5, 12], \"topk_weights\": [0.75, 0.25]}\n"
		 "\n"
		 "INFO 1, 2, 3\n"
		 "[1, 2]\n"
		 "{\"topk_ids\": [0, -1], \"topk_weights\": [1, 0]}\n"
		 "{\"type\": \"end\"}\n"),
		("{\"topk_ids\": [5, 12], \"topk_weights\": [0.75, 0.25]} \r\n"
		 " {\"topk_weights\":[1e0,0.0],\"layer\":3,\"topk_ids\":[0.0,-1]}\r\n"),
		("{\"topk_ids\": []}\n"
		 "{\"topk_ids\": [[5, 12], [0, -1]], \"topk_weights\": [[0.75, 0.25], [1, 0]]}\n"),
	};

	for (size_t i = 0; i < LENGTH(texts); i++)
		text_expect(texts[i], strlen(texts[i]));
}

Test(trace, takes_ids_alone_among_other_columns_with_or_without_topk)
{
	static const char *const texts[] = {
		"token,layer,expert0,expert1\n0,0,40,41\n1,0,42,43\n",
		"expert0,expert1,token,layer\n40,41,0,0\n42,43,1,0\n",
		"expert0,expert1,time,loss\n40,41,0.1,0.5\n42,43,0.2,0.5\n",
		"expert1,score,foo,expert0\n41,0.5,0.5,40\n43,0.5,0.5,42\n",
		"token\tnum_experts\te0\te1\n0\t64\t40\t41\n1\t64\t42\t43\n",
		"# token layer e0 e1\n0 0 40 41\n1 0 42 43\n",
		"{\"topk_ids\": [40, 41]}\n{\"topk_ids\": [42, 43], \"topk_weights\": null}\n",
	};

	for (size_t i = 0; i < LENGTH(texts); i++) {
		for (uint32_t topk = 0; topk <= 2; topk += 2) {
			struct trace t = {.topk = topk};

			cr_assert(text_read(&t, texts[i], strlen(texts[i])), "%s", t.problem);
			cr_assert(t.tokens == 2 && t.topk == 2 && t.experts == 44, "%s", texts[i]);
			for (int at = 0; at < 4; at++)
				cr_assert(t.ids[at] == 40 + at && t.weights[at] == 1, "%s",
					  texts[i]);
			trace_free(&t);
		}
	}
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
		{"1,2,0.5,0.5\n#N/A,2,0.5,0.5\n", "line 2: the id '#N/A' in column 1"},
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

	for (size_t i = 0; i < LENGTH(cases); i++)
		refusal_expect(cases[i][0], cases[i][1]);
}

Test(trace, names_what_is_ambiguous)
{
	static const char *const cases[][2] = {
		{"expert0,old_expert0\n1,2\n",
		 "line 2: cannot tell whether the header's 'expert0' or 'old_expert0' has the ids"},
		{"main_expert,expert2\n1,2\n", "'main_expert' or 'expert2'"},
		{"expert0,expert0\n1,2\n", "'expert0' or 'expert0'"},
		{"token,expert,true_expert\n0,1,2\n", "'expert' or 'true_expert'"},
		{"layer0_expert0,layer0_expert1,layer1_expert0\n1,2,3\n",
		 "'layer0_expert1' or 'layer1_expert0'"},
		{"e0,prob0,score0\n1,0.5,0.5\n", "'prob0' or 'score0' has the weights"},
		{"token,layer,x,y\n0,0,0.5,0.5\n",
		 "line 2: the header has 'token' but names no ids"},
		{"w0,w1,x,y\n1,1,2.0,3.0\n", "the header has 'w0' but names no ids"},
		{"0,3,5,12,0.75,0.25\n1,3,7,9,0.5,0.5\n",
		 "whole numbers of column 4 are ids or weights"},
		{"expert0,expert1\n0,40,41\n", "line 2: 3 columns, but the header has 2"},
		{"token,e0,e1,layer\n0,1,2,3\n4,5,6\n", "line 3: 3 columns, but the header has 4"},
		{"word,note,e0,e1\nthe,x,NA,2\nof,y,1,2\n", "line 2: the id 'NA' in column 3"},
	};

	for (size_t i = 0; i < LENGTH(cases); i++)
		refusal_expect(cases[i][0], cases[i][1]);
}

Test(trace, names_the_line_and_the_cause_in_json)
{
	static const char *const cases[][2] = {
		{"{\"a\": 1}\n{\"expert_ids\": [1, 2]}\n",
		 "no tokens: expected JSON lines with a list named topk_ids"},
		{"{\"topk_ids\": [1, 2]}\n{\"type\": \"rou",
		 "line 2: expected one JSON object a line"},
		{"{\"topk_ids\": [1, 2]}\nINFO {\"topk_ids\": [1, 2]}\n",
		 "line 2: expected one JSON object a line"},
		{"{\"topk_ids\": [1]}{\"topk_ids\": [2]}\n",
		 "line 1: expected one JSON object a line, and nothing else"},
		{"[{\"topk_ids\": [1]}]\n",
		 "line 1: expected one JSON object a line, and nothing else"},
		{"{\"topk_ids\": [1, 2]}\n\n{\"topk_ids\": [1]}\n",
		 "line 3: 1 ids, but the first token has 2"},
		{"{\"topk_ids\": [1]}\n{\"topk_weights\": [1]}\n",
		 "line 2: there is topk_weights, but no topk_ids"},
		{"{\"topk_ids\": [1, 2], \"topk_weights\": [1]}",
		 "topk_ids has 2 items, but topk_weights has 1"},
		{"{\"topk_ids\": null}", "line 1: topk_ids has null where a list belongs"},
		{"{\"topk_ids\": [1], \"topk_weights\": 1}",
		 "topk_weights has 1 where a list belongs"},
		{"{\"topk_ids\": [[]]}", "a token has no ids"},
		{"{\"topk_ids\": [1, true]}", "the id 'true' in slot 2 is not a whole number"},
		{"{\"topk_ids\": [1.5]}", "the id '1.5' in slot 1"},
		{"{\"topk_ids\": [64]}", "the id 64 is out of range"},
		{"{\"topk_ids\": [1], \"topk_weights\": [NaN]}",
		 "the weight 'NaN' in slot 1 is not a finite number"},
	};

	for (size_t i = 0; i < LENGTH(cases); i++)
		refusal_expect(cases[i][0], cases[i][1]);
}
