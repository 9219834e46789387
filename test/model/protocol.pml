/* SPDX-License-Identifier: MIT */
/*
 * A SPIN model of the protocol between nodes: streams, credits, staging rings and two channels,
 * over a network that keeps no order. model.sh has the cases. The search checks that
 *
 *   - all ranks end their calls;
 *   - no slot or header is written until all its readers are done, the NIC among them, nor any part
 *     of a buffer that an earlier call still uses, since each call cuts the buffer anew;
 *   - each reader finds the call and the chunk that it expects, and nothing stays unread.
 *
 * No work list depends on timing. So init writes them out first, with inlines that are named after
 * the functions of src/kernel, and the search then runs them against the links.
 *
 * A move of a rank is some waits, and all that it does before its next wait. A write lands and
 * raises its signal in one move too. This hides no fault, because signals only rise, which is checked.
 *
 * Left out: memory ordering and the signal cache; time, failures and masks; several coops on a
 * rank, and so a chunk's parts and the counters that join them; groups of one node; what rows and
 * headers hold; the descriptor ring, the quota of immediates, and the widening of their
 * sequence numbers.
 * With one coop the list's order alone protects a staging ring, so the waits for its slots are
 * shown to be free of deadlock, but not to be needed.
 *
 * Parameters, for -D:
 *   NODES         the nodes' sizes, a digit each: 21 is 2+1
 *   CALLS         one of the programs below
 *   LARGE, SMALL  each rank's chunks in the program's two routes, a digit each
 *   ROUNDS, EACH  the rounds of a buffer, and the chunks of a round
 *   EARLY_CREDITS credits also land while nobody awaits them: more states, and the same verdict
 *
 * Mutants, for -D:
 *   NO_CREDIT_WAIT     a rank does not wait for its peers' credits
 *   NO_LOCAL_WAIT  nor for its local peers' progress
 *   LONE_CREDIT        a proxy credits what its own rank has consumed, not its whole node
 *   KERNEL_CREDIT      a kernel sends the credit when it reports, and the proxy sends none
 *   ONE_CHANNEL        two open calls queue on the same streams
 *   TRUSTED_ORDER      a chunk's signal also vouches for the header that was posted before it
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
#define HEADER SLOTS /* its place in a buffer, and among the signals */
#define PLACES (SLOTS + 1)
#define PAIRS (CHANNELS * RANKS * RANKS)
#define NOBODY 255

#if SLOTS != 2 && SLOTS != 4 && SLOTS != 8 || NODES < 11 || RANKS > 4
#error "the model has 2, 4 or 8 slots a buffer, and up to four ranks in two or three nodes"
#endif

#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define each_in(i, from, end) for (i : (from) .. (end) - 1)

/* Nodes. Each is known by its first rank. */

typedef RankMap {
	byte node[RANKS], size[RANKS]; /* of each rank's node */
	byte num_sources[RANKS], steps_per_chunk[RANKS], sources[RANKS * RANKS]
}
hidden RankMap map;

#define LOCAL(a, b) (map.node[a] == map.node[b])
#define FORWARDER(a, b) (map.node[b] + ((a) - map.node[a]) % map.size[b]) /* a's, on b's node */
#define LINKED(a, b) (!LOCAL(a, b) && (FORWARDER(a, b) == b || FORWARDER(b, a) == a))
#define SOURCE(forwarder, nth) map.sources[(forwarder) * RANKS + nth]
#define WHOLE_NODE(r) (((1 << map.size[r]) - 1) << map.node[r])
#define each_local(i, r) each_in (i, map.node[r], map.node[r] + map.size[r])

/* Memory. A buffer from a rank to itself is its node's stream, and one to a local peer is a ring. */

#define PAIR(ch, a, b) (((ch) * RANKS + (a)) * RANKS + (b))
#define SEND_BUFFER(ch, from, to) (PAIR(ch, from, to) * PLACES)
#define RECV_BUFFER(ch, from, to) ((PAIRS + PAIR(ch, from, to)) * PLACES)
#define CELLS (2 * PAIRS * PLACES)

byte holds[CELLS];
byte readers[CELLS]; /* a bit a rank; in a link's send buffer, those of a write that is on its way */

#define LABELS 32 /* of a call: its header, then its chunks or reduce steps */
#define HEADER_OF(id) ((id) * LABELS)
#define CHUNK_OF(id, number) ((id) * LABELS + 1 + (number))

#define READY(ch, r, source, place) (PAIR(ch, r, source) * PLACES + (place))
#define ARRIVED(ch, r, from, place) ((PAIRS + PAIR(ch, r, from)) * PLACES + (place))
#define STAGED(ch, r, peer, slot) ARRIVED(ch, r, peer, slot)
#define FREED(ch, r, slot) ARRIVED(ch, r, r, slot)
#define CREDIT(ch, r, peer) (2 * PAIRS * PLACES + PAIR(ch, r, peer))
#define PROGRESS(ch, r) CREDIT(ch, r, r)

byte signals[2 * PAIRS * PLACES + PAIRS];

/* The work lists. They never change during the search, so they are not part of its states. */

#define MOVES 512
#define WAITS 4 /* in a move */
#define ACTS 2048

mtype = { WRITE, READ, RELEASE, RAISE, SEND_CREDIT, DISPATCH, COMBINE, WEIGHTED };

typedef Lists {
	short moves, acts, waits;
	short first_move[RANKS + 1], first_act[MOVES + 1];
	short signal[MOVES * WAITS], want[MOVES * WAITS];
	short verb[ACTS], object[ACTS], value[ACTS], ranks[ACTS];
	byte seq[256] /* in the imm_data of each label's write */
}
hidden Lists lists;

inline move_end()
{
	lists.moves++;
	lists.first_act[lists.moves] = lists.acts;
	lists.waits = 0
}

/* These two are macros, since SPIN misreads a conditional in an inline's argument. */
#define wait_for(which, least) \
	if \
	:: lists.waits == WAITS || lists.acts > lists.first_act[lists.moves] -> move_end() \
	:: else \
	fi; \
	lists.signal[lists.moves * WAITS + lists.waits] = which; \
	lists.want[lists.moves * WAITS + lists.waits] = least; \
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

/* The work of rank `me` in call `id`: src/kernel. */

#define TEN_TO(n) ((n) == 0 -> 1 : ((n) == 1 -> 10 : ((n) == 2 -> 100 : 1000)))
#define SEQ(chunk) (base[id] + 1 + (chunk) / EACH)
#define REUSED(chunk) ((chunk) - (chunk) % EACH + SLOTS < chunks)
#define SOURCE_BUFFER(source) \
	(LOCAL(me, source) -> SEND_BUFFER(ch, source, source) : RECV_BUFFER(ch, source, FORWARDER(source, me)))
/* Some chunks have no token for some nodes. */
#define WANTED(source, chunk, r) \
	((chunk) < sent[source] && ((source) + (chunk) + 2 * map.node[r]) % 5 != 3)

inline await_room(chunk)
{
	rounds = MAX((chunk) / EACH + 1, ROUNDS) - ROUNDS;
	if
	:: room <= rounds && base[id] + rounds > 0 ->
		each_in (other, 0, RANKS) {
			if
#ifndef NO_LOCAL_WAIT
			:: LOCAL(me, other) -> wait_for(PROGRESS(ch, other), base[id] + rounds)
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

inline credit_report(consumed)
{
	act(RAISE, PROGRESS(ch, me), consumed, 0);
#ifdef KERNEL_CREDIT
	act(SEND_CREDIT, ch, 0, 0)
#endif
}

inline round_credit(chunk)
{
	if
	:: REUSED(chunk) -> await_room(chunk)
	:: else
	fi;
	n = chunk - EACH / 2;
	if
	:: n >= 0 && (n + 1) % EACH == 0 && REUSED(n) -> credit_report(SEQ(n))
	:: else
	fi
}

inline signal_local(source, place, seq)
{
	each_local (other, me) {
		act(RAISE, READY(ch, other, source, place), seq, 0)
	}
}

/* header_send() and pack(): one write for each node. */
inline broadcast(chunk, place, label)
{
	await_room(chunk);
	each_in (other, 0, RANKS) {
		if
		:: FORWARDER(me, other) == other ->
			act(WRITE, SEND_BUFFER(ch, me, other) + place, label, WHOLE_NODE(other))
		:: else
		fi
	}
	signal_local(me, place, SEQ(chunk))
}

inline relay(chunk, place)
{
	each_in (i, 0, map.num_sources[me]) {
		source = SOURCE(me, i);
		if
		:: place == HEADER || chunk < sent[source] ->
			wait_for(ARRIVED(ch, me, source, place), SEQ(chunk));
			signal_local(source, place, SEQ(chunk))
		:: else
		fi
	}
}

/* Also plan(). A header stays in use until the call ends, as one with weights does. */
inline headers_agree(all)
{
	each_in (source, 0, RANKS) {
		if
		:: all || LOCAL(me, source) -> wait_for(READY(ch, me, source, HEADER), SEQ(0))
		:: else
		fi
	}
	each_in (source, 0, RANKS) {
		if
		:: all || LOCAL(me, source) ->
			act(READ, SOURCE_BUFFER(source) + HEADER, HEADER_OF(id), 0)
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
			wait_for(READY(ch, me, source, chunk % SLOTS), SEQ(chunk));
			act(RELEASE, SOURCE_BUFFER(source) + chunk % SLOTS, CHUNK_OF(id, chunk), 0)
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
		:: j != me % 2 && halves & COMPLETE -> relay(0, HEADER); headers_agree(true)
		:: else
		fi
	}
	each_in (j, 0, (halves & COMPLETE -> chunks : 0)) {
		relay(j, j % SLOTS);
		pull(j);
		round_credit(j);
		if
		:: j + SLOTS / 2 >= SLOTS -> pack(j + SLOTS / 2, j + SLOTS / 2 + 1)
		:: else
		fi
	}
}

#define CHUNK_STEPS map.steps_per_chunk[me]
#define NODE_LAG (map.size[me] > 1 -> SLOTS / 4 : 0)
#define STEP_SEQ(number) (step_base[id] + (number) + 1)

inline reduce_rank(number, forwarder)
{
	if
	:: number >= SLOTS ->
		wait_for(FREED(ch, forwarder, number % SLOTS), STEP_SEQ(number - SLOTS))
	:: number < SLOTS && base[id] > 0 -> wait_for(PROGRESS(ch, forwarder), base[id])
	:: else
	fi;
	act(WRITE, SEND_BUFFER(ch, me, forwarder) + number % SLOTS, CHUNK_OF(id, number), 1 << forwarder);
	act(RAISE, STAGED(ch, forwarder, me, number % SLOTS), STEP_SEQ(number), 0)
}

/* An empty chunk is not sent: its source knows that it is empty. */
inline reduce_node(number)
{
	each_local (other, me) {
		if
		:: other != me ->
			wait_for(STAGED(ch, me, other, number % SLOTS), STEP_SEQ(number));
			act(RELEASE, SEND_BUFFER(ch, other, me) + number % SLOTS,
			    CHUNK_OF(id, number), 0)
		:: else
		fi
	}
	if
	:: source != NOBODY && WANTED(source, n, me) ->
		act(WRITE, SEND_BUFFER(ch, me, source) + n % SLOTS, CHUNK_OF(id, n), 1 << source)
	:: else
	fi;
	if
	:: source == me -> act(RAISE, READY(ch, me, me, n % SLOTS), SEQ(n), 0)
	:: else
	fi;
	if
	:: number + SLOTS < chunks * CHUNK_STEPS ->
		act(RAISE, FREED(ch, me, number % SLOTS), STEP_SEQ(number), 0)
	:: else
	fi
}

/* Items `from` up to `to`, in a half that has the reduce steps from `first` up to `end`. */
inline reduce(from, to, first, end)
{
	each_in (i, (from) * map.size[me], (to) * map.size[me]) {
		at = map.node[me] + (me - map.node[me] + 1 + i) % map.size[me];
		step = i / map.size[me] - (at == me -> NODE_LAG : 0);
		if
		:: step >= first && step < end ->
			n = step / CHUNK_STEPS;
			source = SOURCE(at, step % CHUNK_STEPS);
			source = (source != NOBODY && n < sent[source] -> source : NOBODY);
			if
			:: source != NOBODY && at == me -> await_room(n)
			:: else
			fi;
			if
			:: source != NOBODY && source != me && kind == WEIGHTED ->
				wait_for(READY(ch, me, source, HEADER), SEQ(0));
				act(READ, SOURCE_BUFFER(source) + HEADER, HEADER_OF(id), 0)
			:: else
			fi;
			if
			:: at == me -> reduce_node(step)
			:: else -> reduce_rank(step, at)
			fi
		:: else
		fi
	}
}

inline reduce_final(chunk)
{
	each_in (at, 0, RANKS) {
		if
		:: FORWARDER(me, at) == at && WANTED(me, chunk, at) ->
			wait_for((at == me -> READY(ch, me, me, chunk % SLOTS)
					    : ARRIVED(ch, me, at, chunk % SLOTS)), SEQ(chunk));
			act(RELEASE,
			    (at == me -> SEND_BUFFER(ch, me, me) : RECV_BUFFER(ch, at, me)) + chunk % SLOTS,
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
	headers_agree(false);
	j = MIN(chunks, SLOTS) * CHUNK_STEPS;
	reduce(0, j + SLOTS, 0, j) /* far enough for the sums that lag */
}

inline combine_complete()
{
	if
	:: kind != WEIGHTED -> relay(0, HEADER)
	:: else
	fi;
	headers_agree(true);
	each_in (j, 0, chunks) {
		reduce_final(j);
		round_credit(j);
		reduce((j + SLOTS / 2) * CHUNK_STEPS, (j + SLOTS / 2 + 1) * CHUNK_STEPS, SLOTS * CHUNK_STEPS,
			chunks * CHUNK_STEPS)
	}
}

/*
 * A call's rounds and reduce steps follow those of the channel's call before it. The kernels leave a gap
 * between calls' rounds, which changes no comparison.
 */
inline coop_begin(nth)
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
		step_base[id] = next_step[ch];
		next_round[ch] = SEQ(MAX(chunks, 1) - 1);
		next_step[ch] = next_step[ch] + (kind == DISPATCH -> 0 : chunks * CHUNK_STEPS);
		assert(chunks * CHUNK_STEPS < LABELS);
		each_in (i, 0, chunks + 1) {
			lists.seq[HEADER_OF(id) + i] = SEQ(MAX(i, 1) - 1)
		}
		broadcast(0, HEADER, HEADER_OF(id))
	:: else
	fi
}

inline coop_end()
{
	each_in (source, 0, RANKS) {
		act(RELEASE, SOURCE_BUFFER(source) + HEADER, HEADER_OF(id), 0)
	}
	n = MAX(chunks, 1) - 1;
	credit_report(SEQ(n))
}

/* src/plan/rank_map.c */
inline rank_map_make()
{
	me = 0;
	each_in (j, 0, 3) {
		n = NODES / TEN_TO(2 - j) % 10;
		each_in (i, me, me + n) {
			map.node[i] = me;
			map.size[i] = n
		}
		me = me + n
	}
	each_in (me, 0, RANKS) {
		each_in (i, 0, RANKS) {
			source = (map.node[me] + i) % RANKS;
			SOURCE(me, i) = NOBODY;
			if
			:: !LOCAL(me, source) && FORWARDER(source, me) == me ->
				SOURCE(me, map.num_sources[me]) = source;
				map.num_sources[me]++
			:: else
			fi
		}
		each_local (i, me) {
			map.steps_per_chunk[i] = MAX(map.steps_per_chunk[i], map.num_sources[me] + 1)
		}
	}
	each_in (me, 0, RANKS) {
		SOURCE(me, CHUNK_STEPS - 1) = me
	}
}

/* What the search runs. The hidden words mean nothing between two moves. */

hidden short cell, other_cell, doing, overwrite, wrong_chunk;
short move[RANKS];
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

inline signal_raise(which, to)
{
	assert(signals[which] <= to);
	signals[which] = to
}

/* What node_progress() finds: the least progress on a rank's node, which has up to three ranks. */
#define LOCAL_PROGRESS(ch, r, i) signals[PROGRESS(ch, map.node[r] + i % map.size[r])]
#define CONSUMED(ch, r, rounds) \
	(LOCAL_PROGRESS(ch, r, 0) >= rounds && LOCAL_PROGRESS(ch, r, 1) >= rounds && \
	 LOCAL_PROGRESS(ch, r, 2) >= rounds)

#if defined(KERNEL_CREDIT)
byte credited[CHANNELS * RANKS];
#define CREDITED(ch, r, rounds) (credited[ch * RANKS + r] >= rounds)
#elif defined(LONE_CREDIT)
#define CREDITED(ch, r, rounds) (signals[PROGRESS(ch, r)] >= rounds)
#else
#define CREDITED(ch, r, rounds) CONSUMED(ch, r, rounds)
#endif

#define SIGNAL(r, i) lists.signal[move[r] * WAITS + i]
#define MET(r, i) (signals[SIGNAL(r, i)] >= lists.want[move[r] * WAITS + i])
#define RUNS(r) (move[r] < lists.first_move[r + 1])

proctype rank(byte me)
{
end:	do
	:: d_step {
		RUNS(me) && MET(me, 0) && MET(me, 1) && MET(me, 2) && MET(me, 3) ->
		each_in (doing, lists.first_act[move[me]], lists.first_act[move[me] + 1]) {
			cell = lists.object[doing];
			if
			:: lists.verb[doing] == WRITE ->
				cell_write(cell, lists.value[doing], lists.ranks[doing])
			:: lists.verb[doing] == RAISE -> signal_raise(cell, lists.value[doing])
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
		move[me]++;
		finished = finished + !RUNS(me)
	}
	od
}

/* The NIC reads the send buffer as late as it can, when the write lands. Then arrival_signal(). */
inline land(place)
{
	d_step {
		readers[SEND_BUFFER(ch, from, to) + place] ->
		cell = RECV_BUFFER(ch, from, to) + place;
		doing = SEND_BUFFER(ch, from, to) + place;
		cell_write(cell, holds[doing], readers[doing]);
		readers[doing] = 0;
		signal_raise(ARRIVED(ch, to, from, place), lists.seq[holds[cell]]);
#ifdef TRUSTED_ORDER
		signals[ARRIVED(ch, to, from, HEADER)] = lists.seq[holds[cell] / LABELS * LABELS]
#endif
	}
}

#define LACKS(i) (SIGNAL(to, i) == CREDIT(ch, to, from) && !MET(to, i))
#ifdef EARLY_CREDITS
#define AWAITED true
#else
#define AWAITED (LACKS(0) || LACKS(1) || LACKS(2) || LACKS(3))
#endif

/*
 * One way of a link, with the proxies at its ends. Any write may land next.
 *
 * A proxy may send a credit at any time, also after its rank's last call, and the signal keeps the
 * highest that has come. So in whatever order they come, it takes some of the values up to what the
 * node has consumed. Only a wait can tell when, so a credit lands only while it is awaited.
 */
proctype net_link(byte ch, from, to)
{
end:	do
	:: d_step {
		AWAITED && CREDITED(ch, from, signals[CREDIT(ch, to, from)] + 1) ->
		signals[CREDIT(ch, to, from)]++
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
	byte sent[RANKS], base[8], step_base[8], next_round[CHANNELS], next_step[CHANNELS];
	short i, j, n, step;

	atomic {
		d_step {
			rank_map_make();
			CALLS();
			skip
		}
		each_in (me, 0, RANKS) {
			each_in (nth, 0, program.launches) {
				d_step {
					coop_begin(nth);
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
					:: halves & COMPLETE -> coop_end()
					:: else
					fi;
					skip
				}
			}
			skip; /* a loop may not end at the edge of a d_step */
			d_step {
				move_end();
				move[me] = lists.first_move[me];
				lists.first_move[me + 1] = lists.moves;
				each_in (ch, 0, CHANNELS) {
					next_round[ch] = 0;
					next_step[ch] = 0
				}
				skip
			}
			run rank(me);
			each_in (ch, 0, CHANNELS) {
				each_in (other, 0, RANKS) {
					if
					:: LINKED(me, other) -> run net_link(ch, me, other)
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
