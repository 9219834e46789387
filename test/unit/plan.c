/* SPDX-License-Identifier: MIT */
/* The pure functions of src/plan, against tables worked out by hand. */
#include "test/unit/cluster.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>

TestSuite(rank_map, .timeout = 60);
TestSuite(plan, .timeout = 60);

static struct rank_map map, other;

static const char *digits(const uint16_t *numbers, uint32_t n)
{
	static char text[64];

	for (uint32_t i = 0; i < n; i++)
		text[i] = (char)(numbers[i] == NOBODY ? '-' : '0' + numbers[i]);
	text[n] = 0;
	return text;
}

Test(rank_map, domains_follow_machines_labels_and_the_limit)
{
	static const struct {
		const char *machines, *labels;
		uint32_t most;
		const char *domains;
	} cases[] = {
		{"aaaa", "0000", 8, "0000"},	{"aabb", "0000", 8, "0011"},
		{"baba", "0000", 8, "0101"},	{"aaaa", "7373", 8, "0101"},
		{"aaaaa", "00000", 2, "00112"}, {"ababab", "000000", 2, "010123"},
		{"aaa", "000", 1, "012"},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const uint32_t ranks = (uint32_t)strlen(cases[i].machines);
		struct rank_site sites[8];
		uint16_t domains[8];

		for (uint32_t rank = 0; rank < ranks; rank++)
			sites[rank] =
				(struct rank_site){cases[i].machines[rank], cases[i].labels[rank]};
		nodes_assign(sites, ranks, cases[i].most, domains);
		cr_assert_str_eq(digits(domains, ranks), cases[i].domains, "case %zu", i);
	}
}

Test(rank_map, nodes_split_where_a_rank_does_not_reach_another)
{
	static const struct {
		const char *before, *pairs, *after; /* the first of a pair has noted the second */
	} cases[] = {
		{"0011", "", "0011"},	      {"0011", "02", "0011"},
		{"00", "01", "01"},	      {"00", "10", "01"},
		{"0000", "02031213", "0011"}, {"0000", "01032123", "0101"},
		{"000", "02", "001"},	      {"0101", "20", "0121"},
		{"0011", "01", "0122"},	      {"000", "010212", "012"},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const uint32_t ranks = (uint32_t)strlen(cases[i].before);
		struct rank_set sets[4] = {0};
		const struct rank_set *unreached[] = {&sets[0], &sets[1], &sets[2], &sets[3]};
		uint16_t domains[4];

		for (uint32_t rank = 0; rank < ranks; rank++)
			domains[rank] = cases[i].before[rank] - '0';
		for (const char *pair = cases[i].pairs; *pair; pair += 2)
			rank_set_add(&sets[pair[0] - '0'], pair[1] - '0');
		nodes_split(unreached, ranks, domains);
		cr_assert_str_eq(digits(domains, ranks), cases[i].after, "case %zu", i);
	}
}

Test(rank_map, gives_a_rank_its_links_and_its_nodes_sources)
{
	static const struct {
		struct cluster cluster;
		uint32_t rank, links;
		const char *peers, *sources;
	} cases[] = {
		{{.nodes = "aaaa"}, 2, 0, "", "0123"},
		{{.nodes = "aabb"}, 1, 1, "3", "2031"},
		{{.nodes = "aabbcc"}, 2, 2, "04", "402513"}, /* each node starts after itself */
		{{.nodes = "aaab"}, 3, 3, "012", "0123"},
		{{.nodes = "aaab"}, 1, 1, "3", "30-1-2"},
		{{.nodes = "abab"}, 2, 1, "3", "1032"},
		{{"aabb", .masks = true}, 1, 2, "23", "2031"}, /* any rank may come to forward */
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		uint16_t sources[16];

		cluster_map(cases[i].cluster, cases[i].rank, &map);
		rank_map_sources(&map, sources);
		cr_assert_eq(map.links, cases[i].links, "case %zu", i);
		cr_assert_str_eq(digits(map.peers, map.links), cases[i].peers, "case %zu", i);
		cr_assert_str_eq(digits(sources, map.local_ranks * map.most_sources),
				 cases[i].sources, "case %zu", i);
	}
}

static void link_check(struct cluster cluster, uint32_t link)
{
	struct window_plan own, theirs;

	cluster_map(cluster, map.peers[link], &other);
	cr_assert_eq(other.peers[map.back_links[link]], map.rank);
	cr_assert_eq(other.back_links[map.back_links[link]], link);
	cr_assert(!cluster_window(cluster, &map, &own) &&
		  !cluster_window(cluster, &other, &theirs));
	cr_assert(!memcmp(&own.device, &theirs.device, offsetof(struct device_layout, ring_bytes)));
	cr_assert_eq(own.device.ring_bytes, theirs.device.ring_bytes);
	cr_assert(!memcmp(&own.host, &theirs.host, sizeof(own.host)));
}

Test(rank_map, both_ends_of_a_link_agree_on_it_and_on_their_windows)
{
	static const char *const layouts[] = {"ab",	 "aabb",      "aaab",
					      "abcabca", "aaaabbbcc", "abbcccdddd"};

	for (size_t i = 0; i < 2 * ARRAY_LENGTH(layouts); i++) {
		const struct cluster cluster = {layouts[i / 2], .masks = i % 2};

		for (uint32_t rank = 0; cluster.nodes[rank]; rank++) {
			cluster_map(cluster, rank, &map);
			cr_assert(map.links && map.links <= map.most_links);
			for (uint32_t link = 0; link < map.links; link++)
				link_check(cluster, link);
		}
	}
}

Test(plan, a_window_has_two_buffers_for_each_local_rank_and_four_for_each_net_link)
{
	static const struct {
		struct cluster cluster;
		uint32_t buffers, buffer_mib; /* rounded down */
	} cases[] = {
		{{.nodes = "a"}, 2, 16},
		{{.nodes = "aaaaaaaa"}, 16, 15},
		{{.nodes = "aabbccdd"}, 16, 15},
		{{.nodes = "aaaabbbbccccddddeeeeffffgggghhhh"}, 36, 7},
		{{"aaaabbbb", .masks = true}, 32, 7},
		{{"aabb", .window_bytes = 32 << 20}, 8, 3},
	};
	struct window_plan window;

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		cluster_map(cases[i].cluster, 0, &map);
		cr_assert_eq(cluster_window(cases[i].cluster, &map, &window), 0);
		cr_assert_eq(window.net_buffers + window.local_buffers, cases[i].buffers,
			     "case %zu", i);
		cr_assert_eq(window.host.buffer_bytes >> 20, cases[i].buffer_mib, "case %zu", i);
		cr_assert_leq(window_plan_bytes(&window), window.budget_bytes);
		cr_assert_leq(window_plan_bytes(&window),
			      window_most_bytes(map.ranks, window.budget_bytes));
	}
	cr_assert_eq(cluster_window((struct cluster){.window_bytes = 1 << 16}, &map, &window),
		     -ENOBUFS);
}

Test(plan, chunks_are_as_long_as_the_wire_the_node_and_the_buffer_allow)
{
	static const struct {
		struct cluster cluster;
		enum call_kind kind;
		uint32_t hidden, topk;
		uint32_t row_bytes, chunk_tokens, buf_slots;
	} cases[] = {
		/* Rows are padded to cache lines, and a token group is the limit. */
		{{.nodes = "a"}, CALL_DISPATCH, 7168, 8, 14464, 32, 36},
		{{.nodes = "a"}, CALL_DISPATCH, 128, 16, 448, 16, 128},
		/*
		 * Nine tenths of the tokens go to each node, and a write should stay under 160 KiB.
		 */
		{{.nodes = "aabbccdd"}, CALL_DISPATCH, 7168, 8, 14432, 8, 128},
		{{.nodes = "aabbccdd"}, CALL_DISPATCH, 7168, 1, 14368, 32, 36},
		/* A node sum reads at most 256 rows. */
		{{.nodes = "aaaaaaaa"}, CALL_COMBINE, 1024, 8, 2048, 32, 128},
		{{.nodes = "aaaaaaaaaaaaaaaa"}, CALL_COMBINE, 1024, 8, 2048, 16, 128},
		/* A larger node has more items for each chunk, so its sums may make 320 KiB. */
		{{.nodes = "aabb"}, CALL_COMBINE, 7168, 8, 14336, 8, 128},
		{{.nodes = "aaaabbbb"}, CALL_COMBINE, 7168, 8, 14336, 16, 72},
		/* A small buffer keeps eight slots with a wire. */
		{{"ab", .window_bytes = 1 << 20}, CALL_COMBINE, 1024, 2, 2048, 8, 8},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const struct paper_call call = {
			cases[i].kind,	 HALF_BOTH,	128,
			cases[i].hidden, cases[i].topk, .device = {1, 1, 1 << 20, PAPER_IN_PLACE}};
		struct kernel_args args;

		cluster_map(cases[i].cluster, 0, &map);
		args = cluster_call(cases[i].cluster, &map, call);
		cr_assert_eq(args.row.bytes, cases[i].row_bytes, "case %zu: %u", i, args.row.bytes);
		cr_assert_eq(args.chunk.tokens, cases[i].chunk_tokens, "case %zu: %u", i,
			     args.chunk.tokens);
		cr_assert_eq(args.chunk.buf_slots.n, cases[i].buf_slots, "case %zu: %u", i,
			     args.chunk.buf_slots.n);
	}
}

Test(plan, a_decode_gets_wide_coops_and_a_prefill_narrow_ones_that_spare_the_cache)
{
	static const struct {
		const char *nodes;
		uint32_t tokens, sms;
		uint32_t coops, pack_parts, pull_parts;
		bool uncached;
	} cases[] = {
		{"a", 1, 132, 132, 1, 1, false}, /* a part has at least a token */
		{"a", 128, 132, 132, 32, 32, false},
		{"aaaa", 128, 32, 32, 7, 2,
		 true}, /* packs leave coops for the header and the plan */
		{"aaaa", 4096, 24, 96, 1, 1, true},
		{"aabbccdd", 128, 16, 16, 3, 2, true}, /* all hurry to send the first chunks */
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const struct cluster cluster = {.nodes = cases[i].nodes};
		const struct paper_call call = {
			CALL_DISPATCH,
			HALF_BOTH,
			cases[i].tokens,
			7168,
			8,
			.device = {cases[i].sms, 4, 50 << 20, PAPER_IN_PLACE},
			.max_tokens = cases[i].tokens};
		struct schedule s;

		cluster_map(cluster, 0, &map);
		s = cluster_call(cluster, &map, call).schedule;
		cr_assert_eq(s.coops, cases[i].coops, "case %zu: %u", i, s.coops);
		cr_assert_eq(s.pack_parts.n, cases[i].pack_parts, "case %zu: %u", i,
			     s.pack_parts.n);
		cr_assert_eq(s.pull_parts.n, cases[i].pull_parts, "case %zu: %u", i,
			     s.pull_parts.n);
		cr_assert_eq(s.uncached != 0, cases[i].uncached, "case %zu", i);
	}
}
