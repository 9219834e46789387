/* SPDX-License-Identifier: MIT */
/*
 * For protocol.pml: writes out the work of rank `me` in the `halves` of call `id`. Most inlines are
 * named after the functions of src/kernel.
 */

#define SEQ(chunk) (base[id] + 1 + (chunk) / EACH)
#define REUSED(chunk) ((chunk) - (chunk) % EACH + SLOTS < chunks)
#define SOURCE_BUFFER(source) \
	(LOCAL(me, source) -> SEND_BUFFER(ch, source, source) : RECV_BUFFER(ch, source, FORWARDER(source, me)))
/* Some chunks have no token for some nodes. */
#define WANTED(source, chunk, r) \
	((chunk) < sent[source] && ((source) + (chunk) + 2 * map.node[r]) % 5 != 3)
#define LAST_SEQ SEQ(MAX(chunks, 1) - 1)

/* src/plan/chain.c and chunking.c. A combine's list is the same in both chains. */
#define FITS (chunks <= SLOTS)
#define IS_SHORT (OF_RANK(SHORT, me) && kind == DISPATCH && FITS)
#define IS_DIRECT (COMBINES(kind) && chunks > 0 && chunks <= DIRECT)
#define CAN_RIDE (kind == DISPATCH || kind == COMBINE && chunks > 0 && !IS_DIRECT)
#define RIDES (OF_RANK(RIDING, me) && !ONE_NODE && CAN_RIDE)
#define IS_FIXED(r) (OF_RANK(FIXED, r) && FITS)
#define RUNS_WHOLE(r) (program.whole[id] && !OF_RANK(SPLIT, r))
#define OFFERS(r) (OF_RANK(IN_PLACE, r) && kind == DISPATCH && ONE_NODE && RUNS_WHOLE(r))
#define SENDS_ALL_STEPS (ONE_NODE || FITS)
#define HAS_ALL_STEPS(r) (RUNS_WHOLE(r) || SENDS_ALL_STEPS || MUTANT(LOAN_IN_ROUNDS))
#define LENDS(r) (OF_RANK(IN_PLACE, r) && COMBINES(kind) && map.size[r] > 1 && HAS_ALL_STEPS(r))

inline await_room(chunk)
{
	rounds = MAX((chunk) / EACH + 1, ROUNDS) - ROUNDS;
	if
	:: room <= rounds && base[id] + rounds > 0 ->
		each_in (other, 0, RANKS) {
			if
			:: LOCAL(me, other) && !MUTANT(NO_LOCAL_WAIT) ->
				wait_for(PROGRESS(ch, other), AFTER(base[id] + rounds))
			:: LINKED(me, other) && !MUTANT(NO_CREDIT_WAIT) ->
				wait_for(CREDIT(ch, me, other), base[id] + rounds)
			:: else
			fi
		}
		room = rounds + 1
	:: else
	fi
}

inline credit_report(consumed)
{
	act(RAISE, PROGRESS(ch, me), AFTER(consumed), 0);
	act(RAISE, CONSUMED_BY(ch, me), consumed, 0);
	if
	:: kernel_credit -> act(SEND_CREDIT, ch, 0, 0)
	:: else
	fi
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

inline header_ride(to)
{
	act(WRITE, SEND_BUFFER(ch, me, to) + HEADER, HEADER_OF(id), WHOLE_NODE(to))
}

/* A header or a chunk: one write for each node, but for headers that ride. */
inline broadcast(chunk, place, label)
{
	each_in (other, 0, RANKS) {
		if
		:: FORWARDER(me, other) == other && RIDES && label == CHUNK_OF(id, 0) && other != me ->
			header_ride(other)
		:: else
		fi;
		if
		:: FORWARDER(me, other) == other && !(RIDES && place == HEADER && other != me) ->
			act(WRITE, SEND_BUFFER(ch, me, other) + place, label, WHOLE_NODE(other))
		:: else
		fi
	}
	act(RAISE, SENT(ch, me, me, place), SEQ(chunk), 0)
}

/* A header stays in use until the call ends, as one with weights does. */
inline headers_agree(all)
{
	each_in (source, 0, RANKS) {
		if
		:: all || LOCAL(me, source) -> wait_for(SENT(ch, me, source, HEADER), SEQ(0))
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

/* Unless its sections are fixed, a rank's arrays have no places for rows before it has planned. */
inline plan()
{
	headers_agree(true);
	if
	:: OFFERS(me) && !IS_FIXED(me) ->
		act(SHARE, me, id + 1, 0);
		act(RAISE, GRANT(ch, me), SEQ(0), 0)
	:: else
	fi
}

/* await_offers(), and the rows' way to those that have made one. */
inline pack_in_place()
{
	if
	:: !MUTANT(NO_OFFER_WAIT) -> headers_agree(true)
	:: else
	fi;
	each_in (other, 0, RANKS) {
		if
		:: OFFERS(other) && !IS_FIXED(other) && !MUTANT(NO_GRANT_WAIT) ->
			wait_for(GRANT(ch, other), SEQ(0))
		:: else
		fi;
		if
		:: OFFERS(other) -> act(USE, other, id + 1, 0)
		:: else
		fi
	}
}

/* Even a rank without tokens has a chunk 0. */
#define HAS_CHUNK(r, chunk) ((chunk) < MAX(sent[r], kind == DISPATCH))
#define PACKS(chunk) (HAS_CHUNK(me, chunk) && !(MUTANT(NO_EMPTY_CHUNK) && !sent[me]))

inline pack(chunk)
{
	await_room(chunk);
	if
	:: OFFERS(me) -> pack_in_place()
	:: else
	fi;
	broadcast(chunk, chunk % SLOTS, CHUNK_OF(id, chunk))
}

/* The short chain's list has pulls for as many chunks as the rank has itself, if it has any. */
#define PULL_CHUNKS (IS_SHORT && sent[me] -> sent[me] : MAX(chunks, 1))
#define PULL_STEP (MUTANT(NO_LATER_PULL) -> MAX(chunks, 1) : PULL_CHUNKS)

inline pull(chunk)
{
	each_in (i, 0, RANKS) {
		source = (me + i) % RANKS;
		if
		:: IS_SHORT && IS_FIXED(me) && chunk == 0 && !MUTANT(NO_SOURCE_WAIT) ->
			wait_for(SENT(ch, me, source, HEADER), SEQ(0))
		:: else
		fi;
		if
		:: IS_SHORT && IS_FIXED(me) && chunk == 0 ->
			act(READ, SOURCE_BUFFER(source) + HEADER, HEADER_OF(id), 0)
		:: else
		fi;
		each_in (n, chunk, MAX(sent[source], kind == DISPATCH)) {
			if
			:: chunk < PULL_CHUNKS && (n - chunk) % PULL_STEP == 0 &&
			   !(MUTANT(NO_PULL_WAIT) && OFFERS(me) && OFFERS(source)) ->
				wait_for(SENT(ch, me, source, n % SLOTS), SEQ(n));
				act(RELEASE, SOURCE_BUFFER(source) + n % SLOTS, CHUNK_OF(id, n), 0)
			:: else
			fi
		}
	}
}

#define PACK_LEAD (SLOTS / 2)
#define EARLY_CHUNKS (ONE_NODE && halves == WHOLE && !IS_SHORT -> PACK_LEAD : SLOTS)

/*
 * Where a rank's plan comes. One that offers plans first, and of the others the odd ones choose to,
 * unless their headers ride.
 * In the short chain with fixed sections no pull waits for it, so there it comes as late as if a
 * second, slow coop had the item.
 */
#define BEFORE_PACKS 0
#define AFTER_PACKS 1
#define AFTER_PULLS (MAX(chunks, 1) + 1)
#define MAY_PLAN_FIRST (!RIDES && (me % 2 || OFFERS(me)) || MUTANT(EARLY_PLAN))
#define PLANS_FIRST (MAY_PLAN_FIRST && !MUTANT(LATE_GRANT))
#define PLAN_COMES \
	(IS_SHORT && IS_FIXED(me) -> AFTER_PULLS : (PLANS_FIRST -> BEFORE_PACKS : AFTER_PACKS))

/* Turn 0 has the early packs, and turn j the items of chunk j - 1. A plan opens its turn. */
inline dispatch_run()
{
	each_in (j, 0, MAX(chunks, 1) + 2) {
		if
		:: halves & COMPLETE && j == PLAN_COMES -> plan()
		:: else
		fi;
		if
		:: halves & COMPLETE && j > 0 -> pull((j - 1)); round_credit((j - 1))
		:: else
		fi;
		each_in (n, 0, MAX(chunks, 1)) {
			if
			:: PACKS(n) && (n < EARLY_CHUNKS -> halves & SEND && j == 0
							 : halves & COMPLETE && n == j - 1 + PACK_LEAD) ->
				pack(n)
			:: else
			fi
		}
	}
}

#define CHUNK_STEPS map.most_sources[me]
#define NODE_LAG (map.size[me] > 1 -> SLOTS / (ONE_NODE -> 2 : 4) : 0)
#define STEP_SEQ(number) (step_base[id] + (number) + 1)

inline reduce_rank(number, forwarder)
{
	if
	:: number >= SLOTS ->
		wait_for(FREED(ch, forwarder, number % SLOTS), STEP_SEQ(number - SLOTS))
	:: number < SLOTS && base[id] > 0 -> wait_for(PROGRESS(ch, forwarder), AFTER(base[id]))
	:: else
	fi;
	act(WRITE, SEND_BUFFER(ch, me, forwarder) + number % SLOTS, CHUNK_OF(id, number), 1 << forwarder);
	act(RAISE, STAGED(ch, forwarder, me, number % SLOTS), STEP_SEQ(number), 0)
}

/* An empty chunk is not sent: its source knows that it is empty. On one node, none is. */
inline reduce_node(number)
{
	each_local (other, me) {
		if
		:: other != me ->
			wait_for(STAGED(ch, me, other, number % SLOTS), STEP_SEQ(number));
			act(RELEASE, SEND_BUFFER(ch, other, me) + number % SLOTS,
			    CHUNK_OF(id, number), 0)
		:: else
		fi;
		if
		:: other != me && source != NOBODY && LENDS(other) -> act(USE, other, id + 1, 0)
		:: else
		fi
	}
	at = SOURCE(me, number % CHUNK_STEPS);
	if
	:: RIDES && n == 0 && at != me -> header_ride(at)
	:: else
	fi;
	if
	:: !ONE_NODE && source != NOBODY && WANTED(source, n, me) ->
		act(WRITE, SEND_BUFFER(ch, me, source) + n % SLOTS, CHUNK_OF(id, n), 1 << source)
	:: else
	fi;
	if
	:: !ONE_NODE && source == me -> act(RAISE, ARRIVED(ch, me, me, n % SLOTS), SEQ(n), 0)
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
			:: !ONE_NODE && source != NOBODY && at == me -> await_room(n)
			:: else
			fi;
			if
			:: source != NOBODY && source != me && kind == WEIGHTED ->
				wait_for(SENT(ch, me, source, HEADER), SEQ(0));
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
			wait_for(ARRIVED(ch, me, at, chunk % SLOTS), SEQ(chunk));
			act(RELEASE,
			    (at == me -> SEND_BUFFER(ch, me, me) : RECV_BUFFER(ch, at, me)) + chunk % SLOTS,
			    CHUNK_OF(id, chunk), 0)
		:: else
		fi
	}
}

inline combine_send()
{
	headers_agree(false);
	j = (SENDS_ALL_STEPS -> chunks : SLOTS) * CHUNK_STEPS;
	reduce(0, j + SLOTS, 0, j) /* far enough for the sums that lag */
}

inline combine_complete()
{
	headers_agree(true);
	each_in (j, 0, chunks) {
		reduce_final(j);
		round_credit(j);
		reduce((j + SLOTS / 2) * CHUNK_STEPS, (j + SLOTS / 2 + 1) * CHUNK_STEPS, SLOTS * CHUNK_STEPS,
			chunks * CHUNK_STEPS)
	}
}

/* A direct combine's rows are in its headers' writes, and are read until the call ends. */
inline direct_run()
{
	if
	:: halves & COMPLETE || kind == WEIGHTED -> headers_agree(true)
	:: else
	fi
}

/*
 * A call's rounds and reduce steps follow those of the channel's call before it. The kernels leave a gap
 * between calls' rounds, which changes no comparison.
 */
inline coop_begin()
{
	kind = program.kind[id];
	ch = (MUTANT(ONE_CHANNEL) -> 0 : program.channel[id]);
	room = 0;
	chunks = 0;
	each_in (i, 0, RANKS) {
		sent[i] = OF_RANK(program.route[id], i);
		chunks = MAX(chunks, sent[i])
	}
	if
	:: halves & SEND ->
		base[id] = next_round[ch];
		step_base[id] = next_step[ch];
		next_round[ch] = LAST_SEQ;
		next_step[ch] = next_step[ch] + (COMBINES(kind) && !IS_DIRECT -> chunks * CHUNK_STEPS : 0);
		assert(chunks * CHUNK_STEPS < LABELS);
		each_in (i, 0, MAX(chunks, 1) + 1) {
			lists.seq[HEADER_OF(id) + i] = SEQ(MAX(i, 1) - 1)
		}
		lists.is_held[ch * MOST_ROUNDS + LAST_SEQ] = FITS;
		await_room(0);
		if
		:: LENDS(me) || OFFERS(me) && IS_FIXED(me) -> act(SHARE, me, id + 1, 0)
		:: else
		fi;
		broadcast(0, HEADER, HEADER_OF(id))
	:: else
	fi
}

inline call_end()
{
	each_in (source, 0, RANKS) {
		act(RELEASE, SOURCE_BUFFER(source) + HEADER, HEADER_OF(id), 0)
	}
	n = LAST_SEQ;
	credit_report(n)
}

/* Once a launch has ended, its caller may do anything with the arrays. */
inline launch_end()
{
	if
	:: halves & COMPLETE -> call_end()
	:: halves == SEND && COMBINES(kind) && SENDS_ALL_STEPS && !MUTANT(NO_LOAN_RETURN) ->
		act(RAISE, PROGRESS(ch, me), JUST_BEFORE(LAST_SEQ), 0)
	:: else
	fi;
	each_local (other, me) {
		if
		:: other != me && halves & SEND && LENDS(me) && !MUTANT(NO_LOAN_WAIT) ->
			wait_for(PROGRESS(ch, other), JUST_BEFORE(LAST_SEQ))
		:: else
		fi
	}
	act(SHARE, me, 0, 0)
}

inline launch_run()
{
	coop_begin();
	if
	:: !COMBINES(kind) -> dispatch_run()
#if DIRECT
	:: IS_DIRECT -> direct_run()
#endif
	:: COMBINES(kind) && !IS_DIRECT && halves & SEND -> combine_send()
	:: else
	fi;
	if
	:: COMBINES(kind) && !IS_DIRECT && halves & COMPLETE && !ONE_NODE -> combine_complete()
	:: else
	fi;
	launch_end()
}
