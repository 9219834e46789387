/* SPDX-License-Identifier: MIT */
/*
 * A SPIN model of the protocol: streams, credits, staging rings, rows in place, direct combines and
 * two channels, over a network that keeps no order. model.sh has the cases. The search checks that
 *
 *   - all ranks end their calls;
 *   - no slot or header is written until all its readers are done, the NIC among them, nor any part
 *     of a buffer that an earlier call still uses, since each call cuts the buffer anew;
 *   - each reader finds the call and the chunk that it expects, and nothing stays unread;
 *   - no write lands once the progress that its proxy goes by has passed it;
 *   - nobody writes a rank's offered arrays, or reads its lent rows, outside the launch that has them.
 *
 * No work list depends on timing. So init writes them out first, for the programs of calls.pml and
 * with the inlines of work.pml, and the search then runs them against the links.
 *
 * A move of a rank is some waits, and all that it does before its next wait. A write lands and
 * raises its signal in one move too. This hides no fault, because signals only rise, which is checked.
 *
 * Left out: memory ordering and the copies of signals; time, failures and masks; steps of several
 * sources; several coops on a rank, and so a chunk's parts and the counters that join them; a group of one rank; what rows and
 * headers hold; the descriptor ring, which ring.pml has; the quota of immediates, and the arithmetic that widens
 * their sequence numbers.
 * With one coop the list's order alone protects a staging ring, so the waits for its slots are
 * shown to be free of deadlock, but not to be needed.
 *
 * Parameters, for -D:
 *   NODES         the nodes' sizes, a digit each: 21 is 2+1, and 3 is one node
 *   CALLS         one of the programs of calls.pml
 *   LARGE, SMALL  each rank's chunks in the program's two routes, a digit each
 *   ROUNDS, EACH  the rounds of a buffer, and the chunks of a round
 *   DIRECT        the most chunks of a direct combine
 *   EARLY_CREDITS credits also land unasked, as those in headers do: more states, and the same verdict
 *
 * Each rank's own choices. These have a digit for each rank, which is 1 if it
 *   SHORT         takes the short chain in a dispatch that fits the buffers
 *   FIXED         has a fixed section for each source in such a dispatch, so that rows need no plan
 *   IN_PLACE      offers its arrays and lends its rows, where the call allows it
 *   RIDING        sends other nodes their headers with its first chunk; in equal nodes only
 *   SPLIT         runs the program's whole calls as a send half and a complete half
 *
 * Mutants. A variable of that name in the search's environment selects one, so they share its build:
 *   NO_CREDIT_WAIT  a rank does not wait for its peers' credits
 *   NO_LOCAL_WAIT   nor for its local peers' progress
 *   LONE_CREDIT     a proxy credits what its own rank has consumed, not its whole node
 *   KERNEL_CREDIT   a kernel sends the credit when it reports, and the proxy sends none
 *   ONE_CHANNEL     two open calls queue on the same streams
 *   TRUSTED_ORDER   a chunk's signal also vouches for the header that was posted before it
 *   NO_EMPTY_CHUNK  a rank without tokens sends no chunk
 *   NO_OFFER_WAIT   a pack in place does not wait for the offers
 *   NO_GRANT_WAIT   nor for the grants
 *   LATE_GRANT      a rank that offers may pack before it plans
 *   NO_PULL_WAIT    it does not wait for the chunks whose rows come in place
 *   NO_LOAN_WAIT    a lender does not wait for its loans' return
 *   NO_LOAN_RETURN  a send half returns no loans: only the end of the call does
 *   LOAN_IN_ROUNDS  a send half lends, though it leaves steps to the complete half
 *   NO_LATER_PULL   a pull of the short chain does not go on to later chunks
 *   NO_SOURCE_WAIT  with fixed sections, it does not wait for its source's header
 *   EARLY_PLAN      a rank whose headers ride plans before it packs
 *   NO_ASKING       a rank does not ask for a credit that is held back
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
#ifndef DIRECT
#define DIRECT 0
#endif
#ifndef SHORT
#define SHORT 0
#endif
#ifndef FIXED
#define FIXED 0
#endif
#ifndef IN_PLACE
#define IN_PLACE 0
#endif
#ifndef RIDING
#define RIDING 0
#endif
#ifndef SPLIT
#define SPLIT 0
#endif

#define RANKS (NODES / 100 + NODES / 10 % 10 + NODES % 10)
#define ONE_NODE (NODES < 10)
#define CHANNELS 2
#define SLOTS (ROUNDS * EACH)
#define HEADER SLOTS /* its place in a buffer, and among the signals */
#define PLACES (SLOTS + 1)
#define PAIRS (CHANNELS * RANKS * RANKS)
#define NOBODY 255

#if SLOTS != 2 && SLOTS != 4 && SLOTS != 8 || RANKS < 2 || RANKS > 4
#error "the model has 2, 4 or 8 slots a buffer, and two to four ranks in up to three nodes"
#endif

#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define TEN_TO(n) ((n) == 0 -> 1 : ((n) == 1 -> 10 : ((n) == 2 -> 100 : 1000)))
#define OF_RANK(digits, r) ((digits) / TEN_TO(RANKS - 1 - (r)) % 10)
#define each_in(i, from, end) for (i : (from) .. (end) - 1)

/* Without the parentheses, SPIN takes any call for a side effect. */
#define MUTANT(name) c_expr { !!(getenv)(#name) }

/* These act during the search, so init looks them up once. */
hidden byte kernel_credit, lone_credit, trusted_order, no_asking;

/* Nodes. Each is known by its first rank. */

typedef RankMap {
	byte node[RANKS], size[RANKS]; /* of each rank's node */
	byte num_sources[RANKS], most_sources[RANKS], sources[RANKS * RANKS]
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

/* A source's signals lie at its forwarder, where the whole node reads them. A local one is its own. */
#define ARRIVED(ch, r, from, place) (PAIR(ch, r, from) * PLACES + (place))
#define SENT(ch, r, source, place) ARRIVED(ch, FORWARDER(source, r), source, place)
#define STAGED(ch, r, peer, slot) ARRIVED(ch, r, peer, slot)
#define CREDIT(ch, r, peer) (PAIRS * PLACES + PAIR(ch, r, peer))
#define CONSUMED_BY(ch, r) CREDIT(ch, r, r) /* what it has told the proxies */
#define OWN_SIGNALS(ch, r) (PAIRS * (PLACES + 1) + ((ch) * RANKS + (r)) * (SLOTS + 2))
#define FREED(ch, r, slot) (OWN_SIGNALS(ch, r) + (slot))
#define GRANT(ch, r) (OWN_SIGNALS(ch, r) + SLOTS)
#define PROGRESS(ch, r) (OWN_SIGNALS(ch, r) + SLOTS + 1) /* what it has told its local peers */

/* Progress counts in half rounds, so that a return of loans has a value just below the call's end. */
#define AFTER(round) (2 * (round))
#define JUST_BEFORE(round) (2 * (round) - 1)

byte signals[OWN_SIGNALS(CHANNELS, 0)];

/* The call in which a rank's local peers may use its caller's arrays, counted from 1; or 0. */
byte shared_in[RANKS];

/* The work lists. They never change during the search, so they are not part of its states. */

#define MOVES 512
#define WAITS 4 /* in a move */
#define ACTS 2048
#define MOST_ROUNDS 32 /* of a channel */

mtype = { WRITE, READ, RELEASE, RAISE, SEND_CREDIT, SHARE, USE, BARRIER, DISPATCH, COMBINE, WEIGHTED };

typedef Lists {
	short moves, acts, waits;
	short first_move[RANKS + 1], first_act[MOVES + 1];
	short signal[MOVES * WAITS], want[MOVES * WAITS];
	short verb[ACTS], object[ACTS], value[ACTS], ranks[ACTS];
	byte is_held[CHANNELS * MOST_ROUNDS]; /* its credit: it ends a call that fits the buffers */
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

#include "calls.pml"
#include "work.pml"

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
			map.most_sources[i] = MAX(map.most_sources[i], map.num_sources[me] + 1)
		}
	}
	each_in (me, 0, RANKS) {
		SOURCE(me, CHUNK_STEPS - 1) = me
	}
}

/* What the search runs. The hidden words mean nothing between two moves. */

hidden short cell, other_cell, doing, overwrite, wrong_chunk, stray, late_write;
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

/* What node_progress() finds: the least progress on a rank's node, which with links has up to three. */
#define LOCAL_PROGRESS(ch, r, i) signals[CONSUMED_BY(ch, map.node[r] + i % map.size[r])]
#define CONSUMED(ch, r, rounds) \
	(LOCAL_PROGRESS(ch, r, 0) >= rounds && LOCAL_PROGRESS(ch, r, 1) >= rounds && \
	 LOCAL_PROGRESS(ch, r, 2) >= rounds)

byte credited[CHANNELS * RANKS]; /* by a kernel, in that mutant */

#define CREDITED(ch, r, rounds) \
	(kernel_credit -> credited[ch * RANKS + r] >= rounds \
		       : (lone_credit -> signals[CONSUMED_BY(ch, r)] >= rounds : CONSUMED(ch, r, rounds)))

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
			:: lists.verb[doing] == SHARE -> shared_in[cell] = lists.value[doing]
			:: lists.verb[doing] == USE ->
				stray = shared_in[cell] != lists.value[doing];
				assert(!stray)
			:: lists.verb[doing] == SEND_CREDIT ->
				do
				:: CONSUMED(cell, me, credited[cell * RANKS + me] + 1) ->
					credited[cell * RANKS + me]++
				:: else -> break
				od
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
		late_write = CONSUMED(ch, to, lists.seq[holds[cell]]);
		assert(!late_write);
		signal_raise(ARRIVED(ch, to, from, place), lists.seq[holds[cell]]);
		if
		:: trusted_order ->
			signals[ARRIVED(ch, to, from, HEADER)] = lists.seq[holds[cell] / LABELS * LABELS]
		:: else
		fi
	}
}

#define LACKS(i) (SIGNAL(to, i) == CREDIT(ch, to, from) && !MET(to, i))
#ifdef EARLY_CREDITS
#define AWAITED true
#else
#define NEXT_CREDIT (signals[CREDIT(ch, to, from)] + 1)
#define ASKED (!no_asking && CONSUMED(ch, to, NEXT_CREDIT))
#define AWAITED \
	((LACKS(0) || LACKS(1) || LACKS(2) || LACKS(3)) && \
	 (!lists.is_held[ch * MOST_ROUNDS + NEXT_CREDIT] || ASKED))
#endif

/*
 * One way of a link, with the proxies at its ends. Any write may land next.
 *
 * A proxy may send a credit at any time, also after its rank's last call, and the signal keeps the
 * highest that has come. So in whatever order they come, it takes some of the values up to what the
 * node has consumed. Only a wait can tell when, so a credit lands only while it is awaited. At worst
 * no header carries one that is held back, and a proxy asks for that once its own node is as far.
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
			kernel_credit = MUTANT(KERNEL_CREDIT);
			lone_credit = MUTANT(LONE_CREDIT);
			trusted_order = MUTANT(TRUSTED_ORDER);
			no_asking = MUTANT(NO_ASKING);
			rank_map_make();
			CALLS();
			skip
		}
		each_in (me, 0, RANKS) {
			each_in (nth, 0, program.launches) {
				id = program.id[nth];
				each_in (halves, SEND, WHOLE + 1) {
					if
					:: (program.whole[id] -> (halves == WHOLE) == RUNS_WHOLE(me)
							      : halves == program.halves[nth]) ->
						d_step {
							launch_run();
							skip
						}
					:: else
					fi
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
