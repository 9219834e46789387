/* SPDX-License-Identifier: MIT */
/*
 * A SPIN model of a loss and a rejoin: src/kernel/mend.h, src/health/agreement.c and
 * src/fabric/links.c. Ranks 0 and 1 are a node, at which 0 forwards for rank 2. In a call each rank
 * gets a row from every other of its view. The victim dies at any moment of the first calls, while
 * its writes may still land at any later one. Then a new process takes its place, and all make one
 * more call. The search checks that
 *
 *   - all ranks end, and the last call has all three;
 *   - a rank reads only rows of its own call and view, and none of an earlier life.
 *
 * Left out: a second loss, and so pledges that change; delays of heartbeats; a call's chunks.
 *
 * Its one parameter, for -D, is VICTIM.
 *
 * Mutants, as in protocol.pml:
 *   NO_HEIR        rank 2 keeps its forwarder
 *   NO_SETTLING    a rank counts as come while its old writes are under way
 *   NO_LOSS        a rank waits for the vote of one that has passed it
 *   ONE_KEY        a link takes the writes of any life
 */
#define MUTANT(name) c_expr { !!(getenv)(#name) }

#define RANKS 3
#define ALL 7
#define CALLS 2 /* before the join */
#define AFTER_LOSS 4 /* the first calls of the two later views */
#define AFTER_JOIN 7
#define HAS(set, n) (((set) >> (n) & 1) == 1)
#define AT(to, from) ((to) * RANKS + (from))
#define IS_LOCAL(a, b) (((a) == 2) == ((b) == 2))
#define FOR_BOTH(test) (test((me + 1) % RANKS) && test((me + 2) % RANKS))

byte view[RANKS], seq[RANKS], position[RANKS], forwarder[RANKS];
byte vote[RANKS], pledge[RANKS]; /* the first call of the view that it is for, or 0 */
byte row[RANKS * RANKS], signal[RANKS * RANKS], flying[RANKS * RANKS];
bool has_died, has_admitted[RANKS];

bool wrong_chunk;

#define IS_GONE(rank) ((rank) == VICTIM && has_died && seq[me] < AFTER_JOIN)
#define IS_MEMBER(rank) HAS(view[me], rank)
/* Where a rank finds another's row. */
#define PLACE(from) ((from) == 2 -> AT(forwarder[me], 2) : AT(me, from))

#define HAS_ROOM(rank) (!IS_MEMBER(rank) || seq[rank] >= seq[me])
#define HAS_SENT(rank) (!IS_MEMBER(rank) || signal[PLACE(rank)] >= seq[me])
#define IS_RIGHT(rank) (!IS_MEMBER(rank) || row[PLACE(rank)] == seq[me])
#define IS_STALE (IS_MEMBER(VICTIM) && IS_GONE(VICTIM))

#define IS_CANDIDATE(rank) ((rank) != VICTIM || vote[me] == AFTER_JOIN)
#define IS_SETTLED(rank) (flying[AT(me, rank)] == 0 || (rank) == VICTIM || skips_settling)
#define VOTES_ALIKE(rank) (vote[rank] == vote[me] && position[rank] == position[me])
#define HAS_PLEDGED(rank) (!IS_CANDIDATE(rank) || pledge[rank] >= vote[me])
#define HAS_COME(rank) \
	(!IS_CANDIDATE(rank) || (IS_SETTLED(rank) && (VOTES_ALIKE(rank) || HAS_PLEDGED(rank))))
#define IS_NOT_AHEAD(rank) \
	((rank) == VICTIM || position[rank] <= position[me] || pledge[rank] >= vote[me] || skips_losing)

bool keeps_forwarder, skips_settling, skips_losing, keeps_key;

inline land(to, from, call) {
	row[AT(to, from)] = call;
	signal[AT(to, from)] = (signal[AT(to, from)] < call -> call : signal[AT(to, from)])
}

/* One for each pair of ranks on different nodes. Its set has a bit for each call's write. */
proctype wire(byte to, from) {
	byte call;
end:
	do
	:: atomic { flying[AT(to, from)] != 0 ->
		if
		:: HAS(flying[AT(to, from)], 1) -> call = 1
		:: HAS(flying[AT(to, from)], 2) -> call = 2
		:: HAS(flying[AT(to, from)], AFTER_LOSS) -> call = AFTER_LOSS
		:: HAS(flying[AT(to, from)], AFTER_LOSS + 1) -> call = AFTER_LOSS + 1
		:: HAS(flying[AT(to, from)], AFTER_JOIN) -> call = AFTER_JOIN
		fi;
		if
		:: from == VICTIM && call < AFTER_JOIN && has_admitted[to] && !keeps_key
		:: to == VICTIM && call < AFTER_JOIN && has_died
		:: else -> land(to, from, call)
		fi;
		flying[AT(to, from)] = flying[AT(to, from)] - (1 << call);
		call = 0
	}
	od
}

inline send_to(to) {
	if
	:: !IS_MEMBER(to) || (me == 2 && to != forwarder[me])
	:: else ->
		if
		:: IS_LOCAL(me, to) -> land(to, me, seq[me])
		:: else -> flying[AT(to, me)] = flying[AT(to, me)] + (1 << seq[me])
		fi
	fi
}

inline view_mend(first_call) {
	vote[me] = first_call;
	if
	:: atomic { first_call == AFTER_LOSS && !FOR_BOTH(IS_NOT_AHEAD) ->
		vote[me] = 0;
		position[me]++
	}
	:: atomic { FOR_BOTH(HAS_COME) -> pledge[me] = first_call };
	   atomic { FOR_BOTH(HAS_PLEDGED) ->
		view[me] = (first_call == AFTER_JOIN -> ALL : ALL - (1 << VICTIM));
		forwarder[me] = (IS_MEMBER(0) || keeps_forwarder -> 0 : 1);
		seq[me] = first_call;
		vote[me] = 0
	}
	fi
}

/* A kernel looks at the view only now and then, so a call may end though that is stale. */
inline call_make() {
	do
	:: atomic { !is_halted && !has_sent && FOR_BOTH(HAS_ROOM) ->
		send_to((me + 1) % RANKS);
		send_to((me + 2) % RANKS);
		has_sent = true
	}
	:: atomic { has_sent && FOR_BOTH(HAS_SENT) ->
		wrong_chunk = !FOR_BOTH(IS_RIGHT);
		assert(!wrong_chunk);
		has_sent = false;
		seq[me]++;
		position[me]++;
		break
	}
	:: atomic { IS_STALE -> has_sent = false };
	   view_mend(AFTER_LOSS);
	   is_halted = IS_STALE;
	   break
	od
}

proctype rank(byte me; bool is_new) {
	bool has_sent, is_halted;

	if
	:: is_new
	:: else ->
		do
		:: position[me] < CALLS -> call_make()
		:: else -> break
		od;
		has_died
	fi;
	has_admitted[me] = true;
	has_admitted[0] && has_admitted[1] && has_admitted[2];
	view_mend(AFTER_JOIN);
	is_halted = false;
	call_make();
	assert(view[me] == ALL && seq[me] == AFTER_JOIN + 1)
}

/* Its first life never hears of a loss. */
proctype victim(byte me) {
	bool has_sent;

	do
	:: atomic { position[me] < CALLS && !has_sent && FOR_BOTH(HAS_ROOM) ->
		send_to((me + 1) % RANKS);
		send_to((me + 2) % RANKS);
		has_sent = true
	}
	:: atomic { has_sent && FOR_BOTH(HAS_SENT) -> has_sent = false; seq[me]++; position[me]++ }
	:: atomic { has_died = true; position[me] = CALLS; run rank(me, true); break }
	od
}

init {
	atomic {
		keeps_forwarder = MUTANT(NO_HEIR);
		skips_settling = MUTANT(NO_SETTLING);
		skips_losing = MUTANT(NO_LOSS);
		keeps_key = MUTANT(ONE_KEY);
		view[0] = ALL; view[1] = ALL; view[2] = ALL;
		seq[0] = 1; seq[1] = 1; seq[2] = 1;
		run wire(0, 2); run wire(1, 2); run wire(2, 0); run wire(2, 1);
		run victim(VICTIM);
		run rank((VICTIM + 1) % RANKS, false);
		run rank((VICTIM + 2) % RANKS, false)
	}
}
