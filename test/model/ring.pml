/* SPDX-License-Identifier: MIT */
/*
 * A SPIN model of one rail's ring and one link: include/ferry_device.cuh, and src/proxy/puts.c.
 * Threads post small puts, and one may post a stream's chunks. The NIC reads, completes and delivers
 * the writes in any order. The search checks that
 *
 *   - all threads end and all puts are applied, however full the ring is;
 *   - no descriptor is overwritten before it is taken, and no cell before the NIC has read it;
 *   - the proxy takes no descriptor of which only one word has landed;
 *   - a flush ends only once the NIC has read its thread's puts;
 *   - a put's signal rises only after all earlier puts are in place, though their numbers wrap.
 *
 * Left out: the lock on the copy of `retired`, which only spares the bus; several links; failures.
 *
 * Parameters, for -D:
 *   THREADS, PUTS  of each
 *   CHUNKS         of one more thread
 *
 * Mutants, as in protocol.pml:
 *   NO_ROOM_WAIT   a chunk does not wait for room
 *   NO_CELL_WAIT   a put waits for room in the ring, but not for its cell
 *   ONE_LAP        the proxy looks at the lap of one word
 *   EARLY_RETIRE   it retires a put once it has taken it
 *   NO_PUT_CREDIT  it runs ahead of what the target has applied
 *   TRUSTED_ORDER  the target raises a signal as its put comes
 */
#define MUTANT(name) c_expr { !!(getenv)(#name) }

#define RING 4
#define UNDER_WAY 2
#define NUMBERS 2
#define LAPS 2
#define ALL_PUTS (THREADS * PUTS)
#define ALL (ALL_PUTS + CHUNKS)
#define LAP(position) (((position) / RING + 1) % LAPS)
#define HAS(set, n) (((set) >> (n) & 1) == 1)

/* A word holds its lap and, for the checks alone, 1 + the position that it was written for. */
byte source_lap[RING], source_of[RING], target_lap[RING], target_of[RING];
bool is_put[RING];
byte cell[UNDER_WAY];
byte posted, head, retired, retired_copy;
bool is_under_way[UNDER_WAY];

/* The link. Its sets have a bit for each put, by its whole number. */
byte sent, credited, applied, position_of[ALL_PUTS];
short unread, placed, read_positions;
bool early[NUMBERS];

bool overwrite, wrong_chunk, stray;

inline retired_await(want)
{
	if
	:: retired_copy >= want
	:: atomic { retired_copy < want && retired >= want -> retired_copy = retired }
	fi
}

inline source_store()
{
	atomic {
		overwrite = source_of[at % RING] > head;
		assert(!overwrite);
		source_lap[at % RING] = LAP(at);
		source_of[at % RING] = at + 1
	}
}

inline target_store()
{
	atomic {
		target_lap[at % RING] = LAP(at);
		target_of[at % RING] = at + 1;
		is_put[at % RING] = puts
	}
}

proctype poster(bool puts; byte left)
{
	byte at, room;
	short own;

	do
	:: atomic {
		left > 0 ->
		left--;
		at = posted;
		posted++;
		if
		:: puts && !MUTANT(NO_CELL_WAIT) -> room = UNDER_WAY
		:: !puts && MUTANT(NO_ROOM_WAIT) -> room = ALL
		:: else -> room = RING
		fi
	   };
	   retired_await(at + 1 - room);
	   if
	   :: atomic { puts -> cell[at % UNDER_WAY] = at + 1; own = own | 1 << at }
	   :: !puts
	   fi;
	   if
	   :: source_store(); target_store()
	   :: target_store(); source_store()
	   fi
	:: atomic { left == 0 -> at = posted; break }
	od;
	retired_await(at);
	atomic {
		stray = (own & ~read_positions) != 0;
		assert(!stray)
	}
}

#define HEAD_IS_FILLED \
	(target_lap[head % RING] == LAP(head) && \
	 (source_lap[head % RING] == LAP(head) || MUTANT(ONE_LAP)))
#define MAY_SEND (!is_put[head % RING] || sent - credited < NUMBERS || MUTANT(NO_PUT_CREDIT))

proctype proxy()
{
	do
	:: atomic {
		HEAD_IS_FILLED && MAY_SEND ->
		wrong_chunk = source_of[head % RING] != head + 1 || target_of[head % RING] != head + 1;
		assert(!wrong_chunk);
		if
		:: is_put[head % RING] ->
			is_under_way[head % UNDER_WAY] = !MUTANT(EARLY_RETIRE);
			position_of[sent] = head;
			unread = unread | 1 << sent;
			sent++
		:: else
		fi;
		head++
	   }
	:: atomic { retired < head && !is_under_way[retired % UNDER_WAY] -> retired++ }
	:: atomic { credited < applied -> credited = applied }
	:: retired == ALL && credited == ALL_PUTS -> break
	od
}

/* The target's proxy knows only the number's remainder. */
inline arrive()
{
	placed = placed | 1 << n;
	if
	:: MUTANT(TRUSTED_ORDER) -> early[applied % NUMBERS] = true
	:: else -> early[n % NUMBERS] = true
	fi;
	do
	:: early[applied % NUMBERS] ->
		wrong_chunk = !HAS(placed, applied);
		assert(!wrong_chunk);
		early[applied % NUMBERS] = false;
		applied++
	:: else -> break
	od
}

/* The n-th put's way. Its completion says only that it has been read. */
proctype write(byte n)
{
	atomic {
		HAS(unread, n) ->
		overwrite = cell[position_of[n] % UNDER_WAY] != position_of[n] + 1;
		assert(!overwrite);
		read_positions = read_positions | 1 << position_of[n]
	};
	if
	:: is_under_way[position_of[n] % UNDER_WAY] = false; atomic { arrive() }
	:: atomic { arrive() }; is_under_way[position_of[n] % UNDER_WAY] = false
	fi
}

init {
	byte i;

	atomic {
		run proxy();
		for (i : 0 .. ALL_PUTS - 1) { run write(i) };
		for (i : 1 .. THREADS) { run poster(true, PUTS) };
		run poster(false, CHUNKS)
	}
}
