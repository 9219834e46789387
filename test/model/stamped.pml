/* SPDX-License-Identifier: MIT */
/*
 * A SPIN model of stamped calls on one channel: src/kernel/stamped.h. In each call any rank may try
 * or not, and its stores reach the others in any order, also after its credit. The search checks that
 *
 *   - all ranks end their calls, so none waits on one path for a rank that took the other;
 *   - a cell with the right stamp is of the right call, though stamps come round again;
 *   - no cell is written while an earlier call may still read it;
 *   - with LENDS, a row is read only during the launch that lends it;
 *   - with OFFERS, a row is written only during the launch that offers its place.
 *
 * A work list is here only its headers: protocol.pml has the rest. A row is its cells, or the tag
 * that follows it, and a rank may hold it back until all agree. Left out is a rank's box with itself.
 *
 * Parameters, for -D:
 *   RANKS, CALLS
 *   LENDS  1 if the calls are combines in place, whose cells lead to the rows
 *   OFFERS 1 if they are dispatches in place
 *   EPOCH  the calls after which stamps come round
 *
 * Mutants, as in protocol.pml:
 *   NO_CREDIT_WAIT  a rank does not wait for its peers' progress
 *   NO_SWEEP        it does not empty its boxes in a new epoch
 *   NO_INTENT       it sends no intent unless it tries
 *   NO_LOAN_WAIT    a lender does not wait for its peers to end the call
 *   NO_OFFER_WAIT   a rank writes rows in place before all agree
 */
#ifndef RANKS
#define RANKS 2
#endif
#ifndef CALLS
#define CALLS 5
#endif
#ifndef LENDS
#define LENDS 0
#endif
#ifndef OFFERS
#define OFFERS 0
#endif
#ifndef EPOCH
#define EPOCH 2
#endif

#define each_in(i, from, end) for (i : (from) .. (end) - 1)
#define MUTANT(name) c_expr { !!(getenv)(#name) }

#define PEERS (RANKS - 1)
#define ALL_PEERS ((1 << PEERS) - 1)
#define PEER(nth) ((me + 1 + (nth)) % RANKS)

/* What a rank has at a peer. The second and third are cells, and the others only rise. */
#define INTENT 0
#define SLOT 1
#define ROW 2
#define HEADER 3
#define PARTS 4
#define AT(holder, sender, part) (((holder) * RANKS + (sender)) * PARTS + (part))

#define STAMP(call) ((call) % EPOCH + 1)
#define STAMPED(call) (2 * (call) + 1)
#define UNSTAMPED(call) (2 * (call) + 2)

byte words[RANKS * RANKS * PARTS]; /* a cell has 1 + the call that wrote it, or 0 */
byte begun[RANKS];		   /* the calls that each has begun */
byte progress[RANKS];		   /* and ended */
byte left[RANKS];		   /* and whose launches it has left */
hidden byte no_credit_wait, no_sweep, no_intent, no_loan_wait, no_offer_wait;
hidden byte i, overwrite, wrong_chunk, stray;

#define HAS_STAMP(at) (words[at] && STAMP(words[at] - 1) == STAMP(call))
#define PEERS_HAVE(test) (test(0) && test(PEERS - 1))
#define CREDITED(nth) (progress[PEER(nth)] >= call)
#define RETURNED(nth) (progress[PEER(nth)] > call)
#define HEADER_CAME(nth) (words[AT(me, PEER(nth), HEADER)] > call)

inline stores_add(part)
{
	stores = stores | ALL_PEERS << (part) * PEERS
}

inline store(part, nth)
{
	d_step {
		stores >> (part) * PEERS + (nth) & 1 ->
		stores = stores & ~(1 << (part) * PEERS + (nth));
		overwrite = part != HEADER && progress[PEER(nth)] < call;
		assert(!overwrite);
		stray = OFFERS && part == ROW && (begun[PEER(nth)] <= call || left[PEER(nth)] > call);
		assert(!stray);
		words[AT(PEER(nth), me, part)] =
			(part == INTENT -> (tries -> STAMPED(call) : UNSTAMPED(call)) : call + 1)
	}
}

inline cell_check(at)
{
	wrong_chunk = words[at] != call + 1;
	assert(!wrong_chunk)
}

/* All that a rank's coops may do next about one peer. */
inline peer_step(nth)
{
	if
	:: store(INTENT, nth)
	:: store(SLOT, nth)
	:: store(ROW, nth)
	:: store(HEADER, nth)
	:: d_step {
		slots_due >> nth & 1 && words[AT(me, PEER(nth), INTENT)] >= UNSTAMPED(call) ->
		slots_due = slots_due & ~(1 << nth);
		agrees = false
	}
	:: d_step {
		slots_due >> nth & 1 && words[AT(me, PEER(nth), INTENT)] == STAMPED(call) &&
		HAS_STAMP(AT(me, PEER(nth), SLOT)) ->
		cell_check(AT(me, PEER(nth), SLOT));
		slots_due = slots_due & ~(1 << nth)
	}
	:: d_step {
		!slots_due && agrees && rows_due >> nth & 1 && HAS_STAMP(AT(me, PEER(nth), ROW)) ->
		cell_check(AT(me, PEER(nth), ROW));
		stray = LENDS && left[PEER(nth)] > call;
		assert(!stray);
		rows_due = rows_due & ~(1 << nth)
	}
	fi
}

/* stamped_begin(). A sweep ends with a fence, so it is one move. */
inline call_begin()
{
	if
	:: tries && swept / EPOCH != call / EPOCH && !no_sweep ->
		each_in (i, 0, PEERS) {
			words[AT(PEER(i), me, SLOT)] = 0;
			words[AT(PEER(i), me, ROW)] = 0
		}
		swept = call;
		tries = false
	:: else
	fi;
	begun[me]++;
	agrees = tries;
	holds_rows = tries && (holds_rows || OFFERS) && !no_offer_wait;
	if
	:: tries ->
		stores_add(INTENT);
		stores_add(SLOT);
		if
		:: !holds_rows -> stores_add(ROW)
		:: else
		fi;
		slots_due = ALL_PEERS;
		rows_due = ALL_PEERS
	:: !tries && !no_intent -> stores_add(INTENT)
	:: else
	fi
}

proctype rank(byte me)
{
	byte call, swept, stores, slots_due, rows_due;
	bool tries, agrees, holds_rows, has_list;

	each_in (call, 0, CALLS) {
		if
		:: tries = true
		:: d_step { tries = true; holds_rows = true }
		:: tries = false
		fi;
		d_step {
			no_credit_wait || PEERS_HAVE(CREDITED) -> call_begin()
		}
		do
		:: peer_step(0)
#if RANKS > 2
		:: peer_step(1)
#endif
		:: d_step {
			!slots_due && agrees && holds_rows ->
			stores_add(ROW);
			holds_rows = false
		}
		:: d_step {
			!slots_due && !agrees && !has_list ->
			stores_add(HEADER);
			has_list = true
		}
		:: d_step {
			progress[me] == call && !slots_due &&
			(agrees -> !rows_due && !holds_rows : has_list && PEERS_HAVE(HEADER_CAME)) ->
			progress[me]++
		}
		:: progress[me] > call && !stores && (!LENDS || no_loan_wait || PEERS_HAVE(RETURNED)) -> break
		od;
		left[me]++;
		rows_due = 0;
		holds_rows = false;
		has_list = false
	}
}

init
{
	atomic {
		no_credit_wait = MUTANT(NO_CREDIT_WAIT);
		no_sweep = MUTANT(NO_SWEEP);
		no_intent = MUTANT(NO_INTENT);
		no_loan_wait = MUTANT(NO_LOAN_WAIT);
		no_offer_wait = MUTANT(NO_OFFER_WAIT);
		run rank(0);
		run rank(1);
#if RANKS > 2
		run rank(2)
#endif
	}
}
