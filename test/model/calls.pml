/* SPDX-License-Identifier: MIT */
/* For protocol.pml: the programs of calls, and their channels, as src/api/calls.c chooses them. */

#define SEND 1
#define COMPLETE 2
#define WHOLE 3
#define COMBINES(what) (what == COMBINE || what == WEIGHTED)

typedef Program {
	byte calls, launches, open[CHANNELS];
	byte kind[8], channel[8], whole[8];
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
	ch = COMBINES(what);
	ch = (program.open[ch] -> 1 - ch : ch);
	assert(!program.open[ch]);
	program.open[ch] = (which == SEND);
	program.kind[id] = what;
	program.channel[id] = ch;
	program.whole[id] = (which == WHOLE);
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

/* A BARRIER also stands for a route. WEIGHTED has new weights in its header. */
inline in_a_row()
{
	start(DISPATCH, SMALL, WHOLE);
	start(BARRIER, 0, WHOLE);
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

/* For direct combines: one of each kind on the small route, and then another call on each channel. */
inline decodes()
{
	start(WEIGHTED, SMALL, SEND);
	start(COMBINE, SMALL, WHOLE);
	complete(0);
	start(DISPATCH, LARGE, WHOLE);
	start(COMBINE, LARGE, WHOLE)
}
