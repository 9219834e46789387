/* SPDX-License-Identifier: MIT */
/* Whom a watchdog blames, given what it knows. The deadline is 1000 ms, and the rank is 0. */
#include "health/blame.h"
#include "util/clock.h"
#include <criterion/criterion.h>
#include <errno.h>

TestSuite(blame, .timeout = 60);

enum {
	NOW_MS = 100000,
	NONE = -1,
};

struct peer {
	uint32_t waited_ms, silent_ms, depth;
	uint32_t excused_ms; /* ago; 0 for never */
	bool local, ended;
};

/* Ranks 1 and 2 are its peers. A rank whose NIC does not return its heartbeat has `self.local`. */
struct scene {
	struct peer self, peers[2];
	uint32_t nodes;
	bool masks;
};

static struct peer_health peer_make(uint32_t rank, struct peer p)
{
	static const struct host_ctrl window;
	struct peer_health peer = {
		.rank = rank,
		.ctrl = p.local ? &window : NULL,
		.heartbeat.beat = HEARTBEAT_TICK | p.depth,
		.rails[0].silent_ns = p.silent_ms * NS_PER_MS,
		.excused_ns = p.excused_ms ? (NOW_MS - p.excused_ms) * NS_PER_MS : 0,
		.waited_ns = p.waited_ms * NS_PER_MS,
		.waited_for = rank ? FAULT_WAIT_ROWS : FAULT_WAIT_SELF,
		.ended = p.ended,
		.vain_ticks = p.ended && p.waited_ms ? 3 : 0,
	};

	if (!p.local)
		peer.rails[0].heartbeat = peer.heartbeat;
	return peer;
}

static struct snapshot snapshot_make(const struct scene *scene)
{
	static struct peer_health peers[2];

	for (uint32_t i = 0; i < 2; i++)
		peers[i] = peer_make(i + 1, scene->peers[i]);
	return (struct snapshot){
		.nodes = OR_DEFAULT(scene->nodes, 3),
		.masks = scene->masks,
		.now_ns = NOW_MS * NS_PER_MS,
		.timeout_ns = 1000 * NS_PER_MS,
		.self = peer_make(0, scene->self),
		.peers = peers,
		.peer_count = 2,
	};
}

Test(blame, falls_on_the_end_of_a_chain_of_waits)
{
	static const struct {
		const char *name;
		struct scene scene;
		uint32_t depth;
		int culprit;
		enum fault_cause cause;
	} cases[] = {
		{"nobody is awaited", {.peers = {{.silent_ms = 5000}}}, 0, NONE, 0},
		{"too soon", {.peers = {{.waited_ms = 999}}}, 1, NONE, 0},
		{"late", {.peers = {{.waited_ms = 1000}}}, 1, 1, CAUSE_LATE},
		{"it waits too", {.peers = {{3000, .depth = 2, .excused_ms = 20}}}, 3, NONE, 0},
		{"it has stopped waiting",
		 {.peers = {{3000, .excused_ms = 1000}}},
		 1,
		 1,
		 CAUSE_LATE},
		{"a cycle",
		 {.peers = {{1000, .depth = 15, .excused_ms = 500}}},
		 15,
		 1,
		 CAUSE_CYCLE},
		{"silent", {.peers = {{1000, 900, .depth = 4}}}, 1, 1, CAUSE_SILENT},
		{"long silent, and just awaited",
		 {.peers = {{1, .silent_ms = 1125}}},
		 1,
		 1,
		 CAUSE_SILENT},
		{"silent before late",
		 {.peers = {{.waited_ms = 2000}, {1000, .silent_ms = 900}}},
		 1,
		 2,
		 CAUSE_SILENT},
		{"ended", {.peers = {{5, .local = true, .ended = true}}}, 1, 1, CAUSE_ENDED},
		{"ended, and not needed", {.peers = {{.local = true, .ended = true}}}, 0, NONE, 0},
		{"its own heartbeat is lost",
		 {{.silent_ms = 900}, .peers = {{1000, .silent_ms = 900}}},
		 1,
		 0,
		 CAUSE_DEAF},
		{"two nodes are silent",
		 {{.local = true}, .peers = {{1000, .silent_ms = 900}, {.silent_ms = 900}}},
		 1,
		 0,
		 CAUSE_DEAF},
		{"the only other node is",
		 {{.local = true}, {{1000, .silent_ms = 900}, {.local = true}}, .nodes = 2},
		 1,
		 1,
		 CAUSE_SILENT},
		{"with masks both may be dead",
		 {{.local = true}, {{1000, .silent_ms = 900}, {.silent_ms = 900}}, .masks = true},
		 1,
		 1,
		 CAUSE_SILENT},
		{"a local peer needs no NIC",
		 {{.silent_ms = 900}, .peers = {{1000, 900, .local = true}}},
		 1,
		 1,
		 CAUSE_SILENT},
		{"its own work, too soon", {.self = {.waited_ms = 1999}}, 0, NONE, 0},
		{"its own work", {.self = {.waited_ms = 2000}}, 0, 0, CAUSE_LATE},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const struct snapshot s = snapshot_make(&cases[i].scene);
		const struct fault fault = blame_waits(&s);

		cr_assert_eq(blame_own_depth(&s), cases[i].depth, "%s", cases[i].name);
		cr_assert_eq(fault.code == FAULT_NONE ? NONE : fault.culprit, cases[i].culprit,
			     "%s", cases[i].name);
		cr_assert_eq(fault.cause, cases[i].cause, "%s", cases[i].name);
	}
}

Test(blame, for_a_failed_write_falls_on_the_end_that_does_not_answer)
{
	static const struct {
		uint32_t since_ms, answers;
		struct peer self;
		int culprit;
	} cases[] = {
		{100, 2, {0}, NONE},
		{100, 3, {0}, 0},
		{750, 2, {0}, 2},
		{750, 0, {.silent_ms = 400}, 0},
		{750, 0, {.silent_ms = 400, .local = true}, 2},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const struct snapshot s = snapshot_make(&(struct scene){.self = cases[i].self});
		const struct failed_write write = {
			.fault = {.detail.net = {EIO, 2}, .code = FAULT_WRITE},
			.since_ns = (NOW_MS - cases[i].since_ms) * NS_PER_MS,
			.answers = cases[i].answers,
		};
		const struct fault fault = blame_write(&s, &write);

		cr_assert_eq(fault.code == FAULT_NONE ? NONE : fault.culprit, cases[i].culprit,
			     "case %zu", i);
	}
}

Test(blame, masks_spare_the_group_only_if_one_end_is_at_fault)
{
	static const struct {
		struct fault fault;
		bool masks;
		enum remedy remedy;
	} cases[] = {
		{{.culprit = 1, .code = FAULT_WAIT_ROWS, .cause = CAUSE_SILENT},
		 false,
		 REMEDY_FAIL_GROUP},
		{{.culprit = 1, .code = FAULT_WAIT_ROWS, .cause = CAUSE_SILENT},
		 true,
		 REMEDY_MASK_PEER},
		{{.culprit = 1, .code = FAULT_WAIT_ROWS, .cause = CAUSE_CYCLE},
		 true,
		 REMEDY_FAIL_GROUP},
		{{.culprit = 0, .code = FAULT_WAIT_ROWS, .cause = CAUSE_DEAF},
		 true,
		 REMEDY_EXCLUDE_SELF},
		{{.culprit = 0, .code = FAULT_WAIT_SELF, .cause = CAUSE_LATE},
		 true,
		 REMEDY_FAIL_GROUP},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		const struct snapshot s = snapshot_make(&(struct scene){.masks = cases[i].masks});

		cr_assert_eq(blame_remedy(&s, &cases[i].fault), cases[i].remedy, "case %zu", i);
	}
}

static struct heartbeat pledge_of(uint16_t members, uint64_t digest, uint64_t doubts)
{
	return (struct heartbeat){HEARTBEAT_PLEDGES | doubts, .digest = digest, .members = members};
}

static int loser_of(struct heartbeat own, struct heartbeat first, struct heartbeat second)
{
	const struct snapshot s = snapshot_make(&(struct scene){.masks = true});
	const struct peer_health *loser;

	s.peers[0].heartbeat = first;
	s.peers[1].heartbeat = second;
	s.peers[0].has_come = s.peers[1].has_come = true;
	loser = blame_discord(&s, own);
	return loser ? (int)loser->rank : NONE;
}

Test(blame, of_ranks_that_pledge_different_views_the_one_with_the_least_claim_goes)
{
	const struct heartbeat own = pledge_of(5, 1, 0), fewer = pledge_of(4, 2, 0);

	cr_assert_eq(loser_of(own, own, own), NONE);
	cr_assert_eq(loser_of(own, pledge_of(3, 3, 0), fewer), 1);
	cr_assert_eq(loser_of(own, pledge_of(4, 3, 0), fewer), 2);
	cr_assert_eq(loser_of(own, pledge_of(4, 3, HEARTBEAT_SHUNNED), fewer), 1);
	cr_assert_eq(loser_of(own, pledge_of(4, 3, HEARTBEAT_YIELDS),
			      pledge_of(4, 2, HEARTBEAT_SHUNNED)),
		     1);
	cr_assert_eq(loser_of(fewer, own, own), NONE, "it is for the others to drop this one");
	cr_assert_eq(loser_of(own, (struct heartbeat){.beat = HEARTBEAT_VOTES}, fewer), NONE);
}
