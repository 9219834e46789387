/* SPDX-License-Identifier: MIT */
/*
 * A SPIN model of the protocol between nodes: streams, credits, staging rings and two channels,
 * over a network that keeps no order. model.sh has the cases. The search checks that
 *
 *   - all ranks end their calls;
 *   - no slot or header is written until all its readers are done, the NIC among them, nor any part
 *     of a box that an earlier call still uses, since each call cuts the box anew;
 *   - each reader finds the call and the chunk that it expects, and nothing stays unread.
 *
 * No work list depends on timing. So init writes them out first, with inlines that are named after
 * the functions of src/steps, and the search then runs them against the wires.
 *
 * A step of a rank is some waits, and all that it does before its next wait. A write lands and
 * raises its flag in one step too. This hides no fault, because flags only rise, which is checked.
 *
 * Left out: memory ordering and the mirrors of flags; time, failures and masks; several crews on a
 * rank, and so a chunk's parts and the counters that join them; groups of one node; what rows and
 * headers hold; the descriptor ring, the fabric's quota of tags, and the widening of a tag's round.
 * With one crew the list's order alone protects a staging ring, so the waits for its slots are
 * shown to be free of deadlock, but not to be needed.
 *
 * Parameters, for -D:
 *   NODES         the nodes' sizes, a digit each: 21 is 2+1
 *   CALLS         one of the programs below
 *   LARGE, SMALL  each rank's chunks in the program's two routes, a digit each
 *   ROUNDS, EACH  the rounds of a box, and the chunks of a round
 *   EARLY_CREDITS credits also land while nobody awaits them: more states, and the same verdict
 *
 * Mutants, for -D:
 *   NO_CREDIT_WAIT     a rank does not wait for its peers' credits
 *   NO_NEIGHBOUR_WAIT  nor for its neighbours' progress
 *   LONE_CREDIT        a proxy credits what its own rank has consumed, not its whole node
 *   KERNEL_CREDIT      a kernel sends the credit when it reports, and the proxy sends none
 *   ONE_CHANNEL        two open calls queue on the same streams
 *   TRUSTED_ORDER      a chunk's tag also vouches for the header that was posted before it
 */
#ifndef NODES
#define NODES 11
#endif
#ifndef CALLS
#define CALLS layer
#endif
#ifndef LARGE
#define LARGE 62
#endif
#ifndef SMALL
#define SMALL 10
#endif
#ifndef ROUNDS
#define ROUNDS 4
#endif
#ifndef EACH
#define EACH 1
#endif

#define RANKS (NODES / 100 + NODES / 10 % 10 + NODES % 10)
#define CHANNELS 2
#define SLOTS (ROUNDS * EACH)
#define HEADER SLOTS /* its place in a box, and among the flags */
#define PLACES (SLOTS + 1)
#define PAIRS (CHANNELS * RANKS * RANKS)
#define NOBODY 255

#if SLOTS != 2 && SLOTS != 4 && SLOTS != 8 || NODES < 11 || RANKS > 4
#error "the model has 2, 4 or 8 slots a box, and up to four ranks in two or three nodes"
#endif

#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define each_in(i, from, end) for (i : (from) .. (end) - 1)

/* Nodes. Each is known by its first rank. */

typedef View {
	byte node[RANKS], size[RANKS]; /* of each rank's node */
	byte landed[RANKS], turns[RANKS], served[RANKS * RANKS]
}
hidden View view;

#define NEAR(a, b) (view.node[a] == view.node[b])
#define LANDING(a, b) (view.node[b] + ((a) - view.node[a]) % view.size[b]) /* a's, on b's node */
#define LINKED(a, b) (!NEAR(a, b) && (LANDING(a, b) == b || LANDING(b, a) == a))
#define SERVED(landing, nth) view.served[(landing) * RANKS + nth]
#define WHOLE_NODE(r) (((1 << view.size[r]) - 1) << view.node[r])
#define each_local(i, r) each_in (i, view.node[r], view.node[r] + view.size[r])

/* Memory. A box from a rank to itself is its node's stream, and one to a neighbour is a ring. */

#define PAIR(ch, a, b) (((ch) * RANKS + (a)) * RANKS + (b))
#define OUTBOX(ch, from, to) (PAIR(ch, from, to) * PLACES)
#define INBOX(ch, from, to) ((PAIRS + PAIR(ch, from, to)) * PLACES)
#define CELLS (2 * PAIRS * PLACES)

byte holds[CELLS];
byte readers[CELLS]; /* a bit a rank; in a link's outbox, those of a write that is on its way */

#define LABELS 32 /* of a call: its header, then its chunks or turns */
#define HEADER_OF(id) ((id) * LABELS)
#define CHUNK_OF(id, number) ((id) * LABELS + 1 + (number))

#define READY(ch, r, source, place) (PAIR(ch, r, source) * PLACES + (place))
#define ARRIVED(ch, r, from, place) ((PAIRS + PAIR(ch, r, from)) * PLACES + (place))
#define STAGED(ch, r, neighbour, slot) ARRIVED(ch, r, neighbour, slot)
#define FREED(ch, r, slot) ARRIVED(ch, r, r, slot)
#define CREDIT(ch, r, peer) (2 * PAIRS * PLACES + PAIR(ch, r, peer))
#define PROGRESS(ch, r) CREDIT(ch, r, r)

byte flags[2 * PAIRS * PLACES + PAIRS];

/* The work lists. They never change during the search, so they are not part of its states. */

#define STEPS 512
#define WAITS 4 /* in a step */
#define ACTS 2048

mtype = { WRITE, READ, RELEASE, RAISE, SEND_CREDIT, DISPATCH, COMBINE, WEIGHTED };

typedef Lists {
	short steps, acts, waits;
	short first_step[RANKS + 1], first_act[STEPS + 1];
	short flag[STEPS * WAITS], want[STEPS * WAITS];
	short verb[ACTS], object[ACTS], value[ACTS], ranks[ACTS];
	byte stamp[256] /* in the tag of each label's write */
}
hidden Lists lists;

inline step_end()
{
	lists.steps++;
	lists.first_act[lists.steps] = lists.acts;
	lists.waits = 0
}

/* These two are macros, since SPIN misreads a conditional in an inline's argument. */
#define wait_for(which, least) \
	if \
	:: lists.waits == WAITS || lists.acts > lists.first_act[lists.steps] -> step_end() \
	:: else \
	fi; \
	lists.flag[lists.steps * WAITS + lists.waits] = which; \
	lists.want[lists.steps * WAITS + lists.waits] = least; \
	lists.waits++

#define act(what, where, with, whom) \
	lists.verb[lists.acts] = what; \
	lists.object[lists.acts] = where; \
	lists.value[lists.acts] = with; \
	lists.ranks[lists.acts] = whom; \
	lists.acts++

/* Calls: src/api/calls.c. */

#define SEND 1
#define COMPLETE 2
#define WHOLE 3

typedef Program {
	byte calls, launches, open[CHANNELS];
	byte kind[8], channel[8];
	short route[8];
	byte id[16], halves[16]
}
hidden Program program;

inline launch(call, which)
{
	program.id[program.launches] = call;
	program.halves[program.launches] = which;
	program.launches++
}

inline start(what, chunks, which)
{
	id = program.calls;
	program.calls++;
	ch = (what != DISPATCH);
	ch = (program.open[ch] -> 1 - ch : ch);
	assert(!program.open[ch]);
	program.open[ch] = (which == SEND);
	program.kind[id] = what;
	program.channel[id] = ch;
	program.route[id] = chunks;
	launch(id, which)
}

/* Calls are numbered from 0, as they start. */
inline complete(call)
{
	program.open[program.channel[call]] = false;
	launch(call, COMPLETE)
}

inline layer()
{
	start(DISPATCH, LARGE, WHOLE);
	start(COMBINE, LARGE, WHOLE)
}

/* A dispatch of no chunks is a route or a barrier. WEIGHTED has new weights in its header. */
inline in_a_row()
{
	start(DISPATCH, SMALL, WHOLE);
	start(DISPATCH, 0, WHOLE);
	start(DISPATCH, LARGE, WHOLE);
	start(WEIGHTED, LARGE, WHOLE);
	start(COMBINE, SMALL, WHOLE)
}

/* Two batches overlap, so each channel carries both kinds. The last two end in reverse. */
inline overlapped()
{
	start(DISPATCH, LARGE, SEND);
	start(DISPATCH, SMALL, SEND);
	complete(0);
	start(COMBINE, LARGE, SEND);
	complete(1);
	start(COMBINE, SMALL, SEND);
	complete(3);
	complete(2)
}

/* The steps of rank `me` in call `id`: src/steps. */

#define TEN_TO(n) ((n) == 0 -> 1 : ((n) == 1 -> 10 : ((n) == 2 -> 100 : 1000)))
#define STAMP(chunk) (base[id] + 1 + (chunk) / EACH)
#define REUSED(chunk) ((chunk) - (chunk) % EACH + SLOTS < chunks)
#define SOURCE_BOX(source) \
	(NEAR(me, source) -> OUTBOX(ch, source, source) : INBOX(ch, source, LANDING(source, me)))
/* Some chunks have no token for some nodes. */
#define WANTED(source, chunk, r) \
	((chunk) < sent[source] && ((source) + (chunk) + 2 * view.node[r]) % 5 != 3)

inline await_room(chunk)
{
	rounds = MAX((chunk) / EACH + 1, ROUNDS) - ROUNDS;
	if
	:: room <= rounds && base[id] + rounds > 0 ->
		each_in (other, 0, RANKS) {
			if
#ifndef NO_NEIGHBOUR_WAIT
			:: NEAR(me, other) -> wait_for(PROGRESS(ch, other), base[id] + rounds)
#endif
#ifndef NO_CREDIT_WAIT
			:: LINKED(me, other) -> wait_for(CREDIT(ch, me, other), base[id] + rounds)
#endif
			:: else
			fi
		}
		room = rounds + 1
	:: else
	fi
}

inline report_progress(consumed)
{
	act(RAISE, PROGRESS(ch, me), consumed, 0);
#ifdef KERNEL_CREDIT
	act(SEND_CREDIT, ch, 0, 0)
#endif
}

inline consume_and_acknowledge(chunk)
{
	if
	:: REUSED(chunk) -> await_room(chunk)
	:: else
	fi;
	n = chunk - EACH / 2;
	if
	:: n >= 0 && (n + 1) % EACH == 0 && REUSED(n) -> report_progress(STAMP(n))
	:: else
	fi
}

inline announce(source, place, stamp)
{
	each_local (other, me) {
		act(RAISE, READY(ch, other, source, place), stamp, 0)
	}
}

/* send_header() and pack(): one write for each node. */
inline broadcast(chunk, place, label)
{
	await_room(chunk);
	each_in (other, 0, RANKS) {
		if
		:: LANDING(me, other) == other ->
			act(WRITE, OUTBOX(ch, me, other) + place, label, WHOLE_NODE(other))
		:: else
		fi
	}
	announce(me, place, STAMP(chunk))
}

inline relay(chunk, place)
{
	each_in (i, 0, view.landed[me]) {
		source = SERVED(me, i);
		if
		:: place == HEADER || chunk < sent[source] ->
			wait_for(ARRIVED(ch, me, source, place), STAMP(chunk));
			announce(source, place, STAMP(chunk))
		:: else
		fi
	}
}

/* Also plan(). A header stays in use until the call ends, as one with weights does. */
inline agree(all)
{
	each_in (source, 0, RANKS) {
		if
		:: all || NEAR(me, source) -> wait_for(READY(ch, me, source, HEADER), STAMP(0))
		:: else
		fi
	}
	each_in (source, 0, RANKS) {
		if
		:: all || NEAR(me, source) ->
			act(READ, SOURCE_BOX(source) + HEADER, HEADER_OF(id), 0)
		:: else
		fi
	}
}

inline pack(from, end)
{
	each_in (n, from, MIN(end, sent[me])) {
		broadcast(n, n % SLOTS, CHUNK_OF(id, n))
	}
}

inline pull(chunk)
{
	each_in (i, 0, RANKS) {
		source = (me + i) % RANKS;
		if
		:: chunk < sent[source] ->
			wait_for(READY(ch, me, source, chunk % SLOTS), STAMP(chunk));
			act(RELEASE, SOURCE_BOX(source) + chunk % SLOTS, CHUNK_OF(id, chunk), 0)
		:: else
		fi
	}
}

/* In a whole call each rank chooses between packing and planning first. Here odd ones plan. */
inline dispatch_run()
{
	each_in (j, 0, 2) {
		if
		:: j == me % 2 && halves & SEND -> pack(0, SLOTS)
		:: j != me % 2 && halves & COMPLETE -> relay(0, HEADER); agree(true)
		:: else
		fi
	}
	each_in (j, 0, (halves & COMPLETE -> chunks : 0)) {
		relay(j, j % SLOTS);
		pull(j);
		consume_and_acknowledge(j);
		if
		:: j + SLOTS / 2 >= SLOTS -> pack(j + SLOTS / 2, j + SLOTS / 2 + 1)
		:: else
		fi
	}
}

#define TURNS view.turns[me]
#define LAG (view.size[me] > 1 -> SLOTS / 4 : 0)
#define TURN_STAMP(number) (turn_base[id] + (number) + 1)

inline stage(number, landing)
{
	if
	:: number >= SLOTS ->
		wait_for(FREED(ch, landing, number % SLOTS), TURN_STAMP(number - SLOTS))
	:: number < SLOTS && base[id] > 0 -> wait_for(PROGRESS(ch, landing), base[id])
	:: else
	fi;
	act(WRITE, OUTBOX(ch, me, landing) + number % SLOTS, CHUNK_OF(id, number), 1 << landing);
	act(RAISE, STAGED(ch, landing, me, number % SLOTS), TURN_STAMP(number), 0)
}

/* An empty chunk is not sent: its source knows that it is empty. */
inline node_sum(number)
{
	each_local (other, me) {
		if
		:: other != me ->
			wait_for(STAGED(ch, me, other, number % SLOTS), TURN_STAMP(number));
			act(RELEASE, OUTBOX(ch, other, me) + number % SLOTS,
			    CHUNK_OF(id, number), 0)
		:: else
		fi
	}
	if
	:: source != NOBODY && WANTED(source, n, me) ->
		act(WRITE, OUTBOX(ch, me, source) + n % SLOTS, CHUNK_OF(id, n), 1 << source)
	:: else
	fi;
	if
	:: source == me -> act(RAISE, READY(ch, me, me, n % SLOTS), STAMP(n), 0)
	:: else
	fi;
	if
	:: number + SLOTS < chunks * TURNS ->
		act(RAISE, FREED(ch, me, number % SLOTS), TURN_STAMP(number), 0)
	:: else
	fi
}

/* Items `from` up to `to`, in a half that has the turns from `first` up to `end`. */
inline produce(from, to, first, end)
{
	each_in (i, (from) * view.size[me], (to) * view.size[me]) {
		at = view.node[me] + (me - view.node[me] + 1 + i) % view.size[me];
		turn = i / view.size[me] - (at == me -> LAG : 0);
		if
		:: turn >= first && turn < end ->
			n = turn / TURNS;
			source = SERVED(at, turn % TURNS);
			source = (source != NOBODY && n < sent[source] -> source : NOBODY);
			if
			:: source != NOBODY && at == me -> await_room(n)
			:: else
			fi;
			if
			:: source != NOBODY && source != me && kind == WEIGHTED ->
				wait_for(READY(ch, me, source, HEADER), STAMP(0));
				act(READ, SOURCE_BOX(source) + HEADER, HEADER_OF(id), 0)
			:: else
			fi;
			if
			:: at == me -> node_sum(turn)
			:: else -> stage(turn, at)
			fi
		:: else
		fi
	}
}

inline home(chunk)
{
	each_in (at, 0, RANKS) {
		if
		:: LANDING(me, at) == at && WANTED(me, chunk, at) ->
			wait_for((at == me -> READY(ch, me, me, chunk % SLOTS)
					    : ARRIVED(ch, me, at, chunk % SLOTS)), STAMP(chunk));
			act(RELEASE,
			    (at == me -> OUTBOX(ch, me, me) : INBOX(ch, at, me)) + chunk % SLOTS,
			    CHUNK_OF(id, chunk), 0)
		:: else
		fi
	}
}

inline combine_send()
{
	if
	:: kind == WEIGHTED -> relay(0, HEADER)
	:: else
	fi;
	agree(false);
	j = MIN(chunks, SLOTS) * TURNS;
	produce(0, j + SLOTS, 0, j) /* far enough for the sums that lag */
}

inline combine_complete()
{
	if
	:: kind != WEIGHTED -> relay(0, HEADER)
	:: else
	fi;
	agree(true);
	each_in (j, 0, chunks) {
		home(j);
		consume_and_acknowledge(j);
		produce((j + SLOTS / 2) * TURNS, (j + SLOTS / 2 + 1) * TURNS, SLOTS * TURNS,
			chunks * TURNS)
	}
}

/*
 * A call's rounds and turns follow those of the channel's call before it. The steps leave a gap
 * between calls' rounds, which changes no comparison.
 */
inline crew_begin(nth)
{
	id = program.id[nth];
	halves = program.halves[nth];
	kind = program.kind[id];
#ifdef ONE_CHANNEL
	ch = 0;
#else
	ch = program.channel[id];
#endif
	room = 0;
	chunks = 0;
	each_in (i, 0, RANKS) {
		sent[i] = program.route[id] / TEN_TO(RANKS - 1 - i) % 10;
		chunks = MAX(chunks, sent[i])
	}
	if
	:: halves & SEND ->
		base[id] = next_round[ch];
		turn_base[id] = next_turn[ch];
		next_round[ch] = STAMP(MAX(chunks, 1) - 1);
		next_turn[ch] = next_turn[ch] + (kind == DISPATCH -> 0 : chunks * TURNS);
		assert(chunks * TURNS < LABELS);
		each_in (i, 0, chunks + 1) {
			lists.stamp[HEADER_OF(id) + i] = STAMP(MAX(i, 1) - 1)
		}
		broadcast(0, HEADER, HEADER_OF(id))
	:: else
	fi
}

inline crew_end()
{
	each_in (source, 0, RANKS) {
		act(RELEASE, SOURCE_BOX(source) + HEADER, HEADER_OF(id), 0)
	}
	n = MAX(chunks, 1) - 1;
	report_progress(STAMP(n))
}

/* src/plan/rank_map.c */
inline nodes_derive()
{
	me = 0;
	each_in (j, 0, 3) {
		n = NODES / TEN_TO(2 - j) % 10;
		each_in (i, me, me + n) {
			view.node[i] = me;
			view.size[i] = n
		}
		me = me + n
	}
	each_in (me, 0, RANKS) {
		each_in (i, 0, RANKS) {
			source = (view.node[me] + i) % RANKS;
			SERVED(me, i) = NOBODY;
			if
			:: !NEAR(me, source) && LANDING(source, me) == me ->
				SERVED(me, view.landed[me]) = source;
				view.landed[me]++
			:: else
			fi
		}
		each_local (i, me) {
			view.turns[i] = MAX(view.turns[i], view.landed[me] + 1)
		}
	}
	each_in (me, 0, RANKS) {
		SERVED(me, TURNS - 1) = me
	}
}

/* What the search runs. The hidden words mean nothing between two steps. */

hidden short cell, other_cell, doing, overwrite, wrong_chunk;
short step[RANKS];
byte finished;

inline cell_write(to, label, who)
{
	overwrite = readers[to];
	each_in (other_cell, to - to % PLACES, to - to % PLACES + PLACES) {
		overwrite = overwrite ||
			    readers[other_cell] && holds[other_cell] / LABELS != label / LABELS
	}
	assert(!overwrite);
	holds[to] = label;
	readers[to] = who
}

inline flag_raise(which, to)
{
	assert(flags[which] <= to);
	flags[which] = to
}

/* What proxy_credit() finds: the least progress on a rank's node, which has up to three ranks. */
#define LOCAL_PROGRESS(ch, r, i) flags[PROGRESS(ch, view.node[r] + i % view.size[r])]
#define CONSUMED(ch, r, rounds) \
	(LOCAL_PROGRESS(ch, r, 0) >= rounds && LOCAL_PROGRESS(ch, r, 1) >= rounds && \
	 LOCAL_PROGRESS(ch, r, 2) >= rounds)

#if defined(KERNEL_CREDIT)
byte credited[CHANNELS * RANKS];
#define CREDITED(ch, r, rounds) (credited[ch * RANKS + r] >= rounds)
#elif defined(LONE_CREDIT)
#define CREDITED(ch, r, rounds) (flags[PROGRESS(ch, r)] >= rounds)
#else
#define CREDITED(ch, r, rounds) CONSUMED(ch, r, rounds)
#endif

#define FLAG(r, i) lists.flag[step[r] * WAITS + i]
#define MET(r, i) (flags[FLAG(r, i)] >= lists.want[step[r] * WAITS + i])
#define RUNS(r) (step[r] < lists.first_step[r + 1])

proctype rank(byte me)
{
end:	do
	:: d_step {
		RUNS(me) && MET(me, 0) && MET(me, 1) && MET(me, 2) && MET(me, 3) ->
		each_in (doing, lists.first_act[step[me]], lists.first_act[step[me] + 1]) {
			cell = lists.object[doing];
			if
			:: lists.verb[doing] == WRITE ->
				cell_write(cell, lists.value[doing], lists.ranks[doing])
			:: lists.verb[doing] == RAISE -> flag_raise(cell, lists.value[doing])
#ifdef KERNEL_CREDIT
			:: lists.verb[doing] == SEND_CREDIT ->
				do
				:: CONSUMED(cell, me, credited[cell * RANKS + me] + 1) ->
					credited[cell * RANKS + me]++
				:: else -> break
				od
#endif
			:: else ->
				wrong_chunk = holds[cell] != lists.value[doing] ||
					      !(readers[cell] >> me & 1);
				assert(!wrong_chunk);
				readers[cell] = readers[cell] &
						~((lists.verb[doing] == RELEASE) << me)
			fi
		}
		step[me]++;
		finished = finished + !RUNS(me)
	}
	od
}

/* The NIC reads the outbox as late as it can, when the write lands. Then proxy_raise(). */
inline land(place)
{
	d_step {
		readers[OUTBOX(ch, from, to) + place] ->
		cell = INBOX(ch, from, to) + place;
		doing = OUTBOX(ch, from, to) + place;
		cell_write(cell, holds[doing], readers[doing]);
		readers[doing] = 0;
		flag_raise(ARRIVED(ch, to, from, place), lists.stamp[holds[cell]]);
#ifdef TRUSTED_ORDER
		flags[ARRIVED(ch, to, from, HEADER)] = lists.stamp[holds[cell] / LABELS * LABELS]
#endif
	}
}

#define LACKS(i) (FLAG(to, i) == CREDIT(ch, to, from) && !MET(to, i))
#ifdef EARLY_CREDITS
#define AWAITED true
#else
#define AWAITED (LACKS(0) || LACKS(1) || LACKS(2) || LACKS(3))
#endif

/*
 * One way of a link, with the proxies at its ends. Any write may land next.
 *
 * A proxy may send a credit at any time, also after its rank's last call, and the flag keeps the
 * highest that has come. So in whatever order they come, it takes some of the values up to what the
 * node has consumed. Only a wait can tell when, so a credit lands only while it is awaited.
 */
proctype wire(byte ch, from, to)
{
end:	do
	:: d_step {
		AWAITED && CREDITED(ch, from, flags[CREDIT(ch, to, from)] + 1) ->
		flags[CREDIT(ch, to, from)]++
	}
	:: land(0)
	:: land(1)
	:: land(2)
#if SLOTS > 2
	:: land(3)
	:: land(4)
#endif
#if SLOTS > 4
	:: land(5)
	:: land(6)
	:: land(7)
	:: land(8)
#endif
	od
}

init
{
	byte me, nth, id, ch, kind, halves, chunks, room, rounds, source, other, at;
	byte sent[RANKS], base[8], turn_base[8], next_round[CHANNELS], next_turn[CHANNELS];
	short i, j, n, turn;

	atomic {
		d_step {
			nodes_derive();
			CALLS();
			skip
		}
		each_in (me, 0, RANKS) {
			each_in (nth, 0, program.launches) {
				d_step {
					crew_begin(nth);
					if
					:: kind == DISPATCH -> dispatch_run()
					:: kind != DISPATCH && halves & SEND -> combine_send()
					:: else
					fi;
					if
					:: kind != DISPATCH && halves & COMPLETE ->
						combine_complete()
					:: else
					fi;
					if
					:: halves & COMPLETE -> crew_end()
					:: else
					fi;
					skip
				}
			}
			skip; /* a loop may not end at the edge of a d_step */
			d_step {
				step_end();
				step[me] = lists.first_step[me];
				lists.first_step[me + 1] = lists.steps;
				each_in (ch, 0, CHANNELS) {
					next_round[ch] = 0;
					next_turn[ch] = 0
				}
				skip
			}
			run rank(me);
			each_in (ch, 0, CHANNELS) {
				each_in (other, 0, RANKS) {
					if
					:: LINKED(me, other) -> run wire(ch, me, other)
					:: else
					fi
				}
			}
		}
		skip
	}
	/* A deadlock leaves this waiting, which SPIN calls an invalid end state. */
	d_step {
		finished == RANKS ->
		each_in (cell, 0, CELLS) {
			assert(!readers[cell])
		}
		skip
	}
}
