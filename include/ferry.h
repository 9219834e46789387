/* SPDX-License-Identifier: MIT */
/*
 * ferry: expert-parallel dispatch and combine.
 *
 * A dispatch sends each token to the ranks that hold its experts. A combine sums their answers
 * back at the token's own rank. Both follow a route, which the caller keeps.
 *
 * Order    Route, dispatch, combine, complete and barrier are collective: all ranks issue the same
 *          calls, and the same halves, in the same order. A rank's calls must also run in that
 *          order, so use one stream or order the streams by events. Any thread may make a call.
 * Memory   Arrays are in the rank's memory (the GPU's, or the host's for CPU ranks) unless marked
 *          "host". They belong to the caller, and must stay until the call has completed on its
 *          stream. An array with no elements may be NULL. Structs are copied by the call.
 * Streams  `stream` is a cudaStream_t. GPU calls enqueue and return, and graphs can capture them.
 *          CPU ranks ignore the stream and return when the work is done.
 * Errors   Calls return 0 or a negative errno, and ferry_last_error() gives the cause. A bad
 *          argument is refused before anything is sent, and the group stays usable. A failure
 *          under way (a deadline, ranks that disagree, too many rows, a bad id in GPU memory)
 *          sticks, is logged, and reaches all ranks: see ferry_group_error().
 * Failures The call that fails, and every later call or replay, delivers nothing that could pass
 *          for a result. Its counts are 0. Every bit of its rows, scales, weights, sums and
 *          gradients is 1, which is NaN in any float, and its ids and sources are -1.
 * Structs  Zero a struct and set `size` to its sizeof. Zero means default in every other field.
 */
#ifndef FERRY_H
#define FERRY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define FERRY_MAX_RANKS 2048
#define FERRY_MAX_EXPERTS 16384
#define FERRY_MAX_TOPK 32
#define FERRY_MAX_TOKENS 4194304 /* of one rank in one call */
#define FERRY_MAX_SIGNALS 256

/* The release, as "major.minor.patch". */
const char *ferry_version(void);

/* Why this thread's last failed call failed. Valid until its next ferry call. */
const char *ferry_last_error(void);

/* ---- Groups ---- */

struct ferry_group;

#define FERRY_DEVICE_AUTO 0 /* the thread's current GPU, else GPU 0, else the CPU */
#define FERRY_DEVICE_CPU (-1)
#define FERRY_DEVICE_GPU(ordinal) ((ordinal) + 1)

/* Gathers `bytes` of host memory from every rank into `all`, by rank. Returns 0 on success. */
typedef int ferry_allgather_fn(const void *mine, void *all, size_t bytes, void *context);

/* Runs on the caller's thread, ten times a second while a call blocks. Nonzero aborts. */
typedef int ferry_poll_fn(void *context);

#define FERRY_JOB_RANK(rank) ((rank) + 1)

struct ferry_opts {
	uint32_t size;
	uint32_t rank, ranks;
	int32_t device;
	ferry_allgather_fn *allgather; /* called during create only */
	void *context;

	/* Where these are zero, the variable beside each decides. ferry_info --env lists all. */
	const char *provider;	 /* FERRY_PROVIDER: a libfabric provider */
	uint64_t window_bytes;	 /* FERRY_WINDOW_BYTES: the rank's memory budget; see below */
	uint32_t timeout_ms;	 /* FERRY_TIMEOUT_MS: the deadline of each wait; 100 s */
	uint32_t ranks_per_node; /* FERRY_RANKS_PER_NODE: splits a machine into nodes */

	uint32_t node; /* ranks of one machine with different values are different nodes */
	uint32_t sms;  /* FERRY_SMS: SMs of a call; up to half. A CPU rank's threads; 1. */

	/*
	 * A group serves calls of any shape. Give the one you expect, and create checks that all
	 * ranks expect the same and that a BF16 row of it fits the window. Without a budget, the
	 * window is 256 MiB at most, unless a larger one lets that shape fit its send half.
	 */
	uint32_t max_tokens, hidden, experts, topk;

	uint32_t masks;	  /* 1 on all ranks: go on without a rank that fails; see "Masks" */
	uint32_t profile; /* 1: keep a profile, even if FERRY_PROFILE names no folder for it */

	/* 1: a failed group's kernel traps once the failure is logged, and ends its context. */
	uint32_t traps;
	/* FERRY_JOB_RANK(n), for messages. By default, what the launcher's variables say. */
	uint32_t job_rank;
	/* Optional, for signals. It may read this group's error or statistics, or abort it. */
	ferry_poll_fn *poll;
	void *poll_context;

	/* The same on all ranks: how many signals their puts have. Not with masks. */
	uint32_t signals;

	/*
	 * With masks, and the same on all ranks: see "Joining". The group has places for `capacity`
	 * ranks, and all calls count those as its ranks. The places from `ranks` on start free.
	 */
	uint32_t capacity;
	const char *secret; /* 16 bytes or more, which nobody could guess */
};

/*
 * Collective and blocking: succeeds on all ranks or fails on all. Allocates all that the group's
 * transfers need, so it cannot run inside a stream capture. In a child that is forked later, the
 * group's calls return -EPERM, and destroy does nothing.
 */
int ferry_group_create(const struct ferry_opts *opts, struct ferry_group **group);

/* Local. The most that a rank allocates with no shape or signals, as variables stand. */
int ferry_window_bytes(uint32_t ranks, uint64_t *bytes);

/* Waits for the GPU and for this rank's last writes, then frees the group. Accepts NULL. */
void ferry_group_destroy(struct ferry_group *group);

/*
 * The group's first failure under way, or 0. Never blocks: on a GPU, synchronise the stream first
 * to learn how its calls ended. Every later call returns the same error. Its text names the rank at
 * fault, and so does `culprit` in the statistics.
 */
int ferry_group_error(struct ferry_group *group);

/*
 * Never blocks. Ends this rank's waits, and fails the group with -ECANCELED unless it has failed
 * already. Any thread of any one rank may call it, also during a call, until destroy begins.
 */
int ferry_group_abort(struct ferry_group *group);

struct ferry_stats {
	uint32_t size;
	int32_t device; /* FERRY_DEVICE_CPU or FERRY_DEVICE_GPU(n) */
	uint32_t node, nodes;
	uint32_t sms;	      /* the most that a call holds, as things stand */
	uint32_t lost_calls;  /* with masks: those that have had no results, for a loss */
	const char *provider; /* lives as long as the group; "none" with one node */
	uint64_t window_bytes;
	uint64_t wire_bytes, writes; /* what this rank has given to libfabric since create */
	const char *nics;	     /* this rank's, parted by commas; lives as long as the group */
	const char *signal;	     /* "immediate" or "message", as FERRY_SIGNAL; or "none" */
	uint32_t gpudirect;	     /* 1 if the NICs read and write GPU memory */
	uint32_t flush;		     /* 1 if the proxy reads back before it announces a write */
	int32_t culprit;	     /* the rank at fault in a failure or an exclusion; else -1 */
	uint32_t lapses;	     /* how often this rank has masked another unasked */
};

/* Local; never blocks. */
int ferry_group_stats(struct ferry_group *group, struct ferry_stats *stats);

/* Local. Fills host nodes[ranks] with each rank's node. */
int ferry_group_nodes(struct ferry_group *group, uint32_t *nodes);

/* ---- Routes ---- */

/*
 * Ranks hold consecutive experts, the first (experts % ranks) ranks one more than the rest.
 * Received rows lie in sections, and within a section by source rank, then token, then slot.
 */
enum ferry_layout {
	FERRY_PER_RANK,	  /* a row for each token; a section for each source rank */
	FERRY_PER_EXPERT, /* a row for each (token, slot); a section for each local expert */
};

enum ferry_route_flag {
	/*
	 * What would lie beyond `rows` is dropped, and adds nothing to a combine. The counts still
	 * include it. Needs max_tokens, packed sections and node sums, and `rows` from the start.
	 */
	FERRY_DROP = 1,
	/* FERRY_PER_RANK: a row's ids, weights and gradients go by rising expert, and then -1. */
	FERRY_SORT_SLOTS = 2,
};

/*
 * Describes a route. The route itself is in the two parts, which hold no pointers: keep them to
 * dispatch or combine again, or copy them elsewhere. It is made by ferry_route(), or by a dispatch
 * with FERRY_NEW_ROUTE. `rows` and `recv_part` are not needed until the dispatch.
 */
struct ferry_route {
	uint32_t size;
	uint32_t tokens;     /* this rank's; may be 0 */
	uint32_t max_tokens; /* optional bound on any rank's tokens; the same on all ranks */
	uint32_t experts;    /* of all ranks together; the same on all ranks */
	uint32_t topk;	     /* slots of a token; the same on all ranks */
	uint32_t id_bytes;   /* 8 (int64_t, the default) or 4, for ids in and out */
	uint32_t layout;     /* enum ferry_layout */
	uint32_t align;	     /* packed sections: each is padded to a multiple of this many rows */
	uint32_t stride;     /* if set, section i starts at row i * stride instead */
	uint32_t rows;	     /* how many rows the received arrays can hold */
	void *send_part;     /* both 16-byte aligned, and sized by ferry_route_bytes() */
	void *recv_part;

	/* Optional counts, without padding. Written when the route is made. */
	int32_t *rank_tokens; /* [ranks] tokens received from each rank */
	int32_t *expert_rows; /* [local experts] slots that name each expert */
	int32_t *source_rows; /* [local experts][ranks] the same, by source rank */
	int32_t *starts;      /* [sections + 1] each section's first row, then the rows needed */

	uint32_t flags; /* enum ferry_route_flag */

	/* Optional too, with padding. With FERRY_DROP, the first two stop at `rows`. */
	uint32_t extent_bytes; /* of each number in them: 4, the default, or 8 */
	void *section_firsts;  /* [sections] */
	void *section_sizes;   /* [sections] */
	void *rows_needed;     /* [1] */

	/* Columns of this rank's own ids and weights, if fewer than topk. The rest count as -1. */
	uint32_t own_topk;
	uint32_t reserved;

	/*
	 * Optional, and written when the route is made. rank_sums[i] has the tokens received from
	 * the ranks r with r % rank_period <= i. expert_ends has the end of each expert's rows,
	 * before its padding; with FERRY_PER_RANK, the running sum of expert_rows, each rounded up
	 * to a multiple of expert_align.
	 */
	uint32_t rank_period; /* divides the ranks, and is all of them by default */
	uint32_t expert_align;
	int32_t *rank_sums;	/* [rank_period] */
	int32_t *expert_ends;	/* [local experts] */
	int32_t *expert_totals; /* [local experts] adds expert_rows, once the call has ended well */
	void *ids_copy;		/* this rank's own ids, as they were read */
};

/* Local. The send part grows with `tokens`, the receive part with `rows`. Either may be NULL. */
int ferry_route_bytes(struct ferry_group *group, const struct ferry_route *route,
		      size_t *send_bytes, size_t *recv_bytes);

struct ferry_counts {
	uint32_t size;
	uint32_t rows;	      /* out: the rows needed, with padding */
	int32_t *rank_tokens; /* host, optional; as in struct ferry_route */
	int32_t *expert_rows;

	/* Optional: the group's next call. Its arrays are not read yet. */
	const struct ferry_dispatch *dispatch;
};

/*
 * Makes a route from ids[tokens][topk], where -1 is no expert, and moves no token. With `counts`
 * it waits for them, so that the caller can size its outputs; that cannot be captured.
 *
 * If `counts` names the dispatch that follows on this route, the two are one call to the other
 * ranks: a whole dispatch with FERRY_NEW_ROUTE. Each rank may then choose for itself whether to
 * wait.
 */
int ferry_route(struct ferry_group *group, const struct ferry_route *route, const void *ids,
		struct ferry_counts *counts, void *stream);

/*
 * Local: says where this rank's tokens would go. Of the route it reads only the shape. It fills
 * counts[ranks + nodes + experts] with the tokens for each rank and node and the slots for each
 * expert, and in_rank[tokens][ranks] with 0 or 1. An id that is out of range counts nowhere.
 */
int ferry_tally(struct ferry_group *group, const struct ferry_route *route, const void *ids,
		int32_t *counts, uint8_t *in_rank, void *stream);

/* ---- Transfers ---- */

/*
 * A dispatch delivers rows as they are, or takes BF16 and quantises it. Each block of columns then
 * has a scale, by which its codes are to be multiplied. Below, a is a block's largest magnitude.
 * Scales of one byte go four to a uint32_t, lowest byte first. docs/formats.md has the errors.
 */
enum ferry_format {
	FERRY_BF16,
	FERRY_BYTES, /* `hidden` opaque bytes */

	/* E4M3 in blocks of 128, of which the last may be shorter. a counts as at least 1e-4. */
	FERRY_FP8,	 /* the scale is a / 448, as a float */
	FERRY_FP8_POW2,	 /* that, rounded up to a power of two */
	FERRY_FP8_UE8M0, /* the same as a biased exponent */

	FERRY_FP16,
	FERRY_FP32,

	/*
	 * These need a `hidden` that is a multiple of 32, and rows on 16-byte boundaries. A block
	 * that has a NaN or an infinity gets a NaN as its scale.
	 */
	FERRY_MXFP8, /* E4M3 in blocks of 32; scales as in FERRY_FP8_UE8M0, for any a */
	FERRY_NVFP4, /* E2M1 in blocks of 16, low half first; the scale is a / 6, as E4M3 */
};

struct ferry_format_info {
	const char *name;
	uint32_t given_bits, bits;  /* of a value, as a dispatch takes it and as it delivers it */
	uint32_t block, scale_bits; /* 0, unless a dispatch quantises to it */
	uint32_t combines;	    /* 1 if a combine can add up such rows */
};

/* The table of formats. NULL if there is no such format, as after the last. */
const struct ferry_format_info *ferry_format_info(uint32_t format);

/* An expert's word in a dispatch's `out_ready`, once its rows are in place. */
#define FERRY_READY 0x80000000U

/* Steps between scales, in scales. All zero is row-major. */
struct ferry_strides {
	uint64_t row, column;
	uint64_t section; /* optional, with a route's stride; `row` is then within a section */
};

enum ferry_flag {
	FERRY_NEW_ROUTE = 1,	 /* dispatch: make the route from `ids` in the same kernel */
	FERRY_ZERO_PAD = 2,	 /* dispatch: clear a section's padding: rows, scales and weights */
	FERRY_WEIGHTED = 4,	 /* combine: multiply each slot's row by its weight */
	FERRY_GRADS = 8,	 /* combine: also return one float for each slot */
	FERRY_NEW_WEIGHTS = 16,	 /* combine: first send `weights`, to replace the route's */
	FERRY_SUM_GRADS = 32,	 /* combine: each is the sum over the ranks that hold the token */
	FERRY_NO_NODE_SUM = 64,	 /* combine: the ranks' sums go home as they are */
	FERRY_SUM_AT_HOME = 128, /* combine: so does each slot's row */
	FERRY_GLOBAL_IDS = 256,	 /* dispatch: out_ids count from expert 0 */
	FERRY_ALL_WEIGHTS = 512, /* dispatch: out_weights has those of other ranks' slots too */
	FERRY_ROW_WEIGHTS = 1024, /* combine: apply `weights` of the rows, not those of the route */
	FERRY_FP8_SUMS = 2048,	  /* combine: node sums cross the network as FP8, and lose bits */
	FERRY_TILED_SCALES = 4096, /* dispatch: out_scales lie in the tiles of a GEMM */
};

/*
 * `format`, `hidden`, the scales' count and width, and the dtypes are the same on all ranks.
 *
 * FERRY_TILED_SCALES takes the place of out_scale_strides, for scales of 4 bytes or words of four
 * scales. Word w of row r then lies at [r / 128][w][r % 32][r % 128 / 32], so out_scales must hold
 * a multiple of 128 rows. With a route's stride, each section has such an array.
 */
struct ferry_dispatch {
	uint32_t size;
	uint32_t flags;
	uint32_t format; /* enum ferry_format */
	uint32_t hidden;
	uint32_t scale_count;  /* opaque scales of a row, for the formats that do not quantise */
	uint32_t scale_bytes;  /* of each: 1, 2 or 4, the default */
	uint32_t sms;	       /* lowers the group's budget for this call */
	uint32_t out_id_bytes; /* 4 or 8; the route's id_bytes by default */

	const void *ids;	 /* [tokens][topk], with FERRY_NEW_ROUTE */
	const float *weights;	 /* [tokens][topk], optional; the route keeps them, at first 1 */
	const void *x;		 /* [tokens][hidden] */
	const void *scales;	 /* [tokens][scale_count] */
	uint64_t x_stride_bytes; /* between rows; dense by default */
	struct ferry_strides scale_strides;

	void *out;	  /* [rows][hidden]; rows that receive nothing are left alone */
	void *out_scales; /* [rows][scales of a row] */
	uint64_t out_stride_bytes;
	struct ferry_strides out_scale_strides;

	/*
	 * Optional. Ids and weights are [rows][topk] for FERRY_PER_RANK, where another rank's slot
	 * reads -1 and 0, and [rows] for FERRY_PER_EXPERT. Ids count from this rank's first expert,
	 * and are -1 in every row that receives nothing.
	 */
	void *out_ids;
	float *out_weights;
	int32_t *out_sources; /* [rows][2] the source rank and token */
	int32_t *out_places;  /* [tokens received][topk] each slot's row, or -1; by source, token */
	uint64_t *wait_ns;    /* [ranks] adds each wait for a rank; waits that overlap all count */

	/* Optional names for what opaque rows and scales hold, such as "bf16". */
	char dtype[4], scale_dtype[4];

	/*
	 * 1: the send half finishes with `x`. If `max_tokens` are more than the window holds, or
	 * the route has no such bound, the whole call then runs in the send half.
	 */
	uint32_t send_all;

	/* One bit of the caller's rides along. The optional output is 1 if any rank's was. */
	uint32_t vote;
	int32_t *out_vote;

	/*
	 * FERRY_NVFP4: optional [1]. It multiplies the scales before they are rounded, so a reader
	 * divides by it. Outside of 2^-100 to 2^100 it makes them all NaN.
	 */
	const float *global_scale;

	/*
	 * Optional [local experts], which the caller has zeroed. An expert's word becomes
	 * FERRY_READY once its rows, their other outputs and the route's counts are in place, so
	 * that a kernel on another stream can begin: see ferry_dev_expert_wait(). A failure sets
	 * all bits. With masks or FERRY_ZERO_PAD, that is only as the call ends.
	 */
	uint32_t *out_ready;
};

/*
 * Sums are FP32. A rank adds its rows of a token in slot order and rounds to their format. With
 * several nodes, a node adds its ranks' sums and rounds. The token's rank adds the biases, then
 * those parts, and rounds. Parts are added in the order of their last slots, so the bits depend on
 * the token and the node layout alone.
 *
 * With FERRY_FP8_SUMS, every node but the token's own quantises its sum instead of rounding it: as
 * FERRY_FP8 does, except that a counts as at least 2^-100, and that an infinity becomes a NaN.
 *
 * FERRY_NO_NODE_SUM leaves out the node's sum. FERRY_SUM_AT_HOME leaves out the rank's too: the
 * token's rank adds the biases and each slot's row, in slot order, and rounds once, never to -0.
 * Both give the same bits on any node layout, and send more rows.
 *
 * `format`, `hidden` and `flags` are the same on all ranks.
 */
struct ferry_combine {
	uint32_t size;
	uint32_t flags;
	uint32_t hidden; /* need not be the dispatch's */
	uint32_t sms;

	const void *x; /* [rows][hidden], in the places where the dispatch put the tokens */
	uint64_t x_stride_bytes;
	const void *bias[2];  /* [tokens][hidden], dense, optional */
	const float *grads;   /* with FERRY_GRADS: shaped like out_weights of the dispatch */
	const float *weights; /* FERRY_NEW_WEIGHTS: [tokens][topk]; FERRY_ROW_WEIGHTS: as grads */

	void *out; /* [tokens][hidden] */
	uint64_t out_stride_bytes;
	float *out_grads; /* with FERRY_GRADS: [tokens][topk], 0 where the id is -1 */

	uint64_t *wait_ns; /* these four are as in a dispatch */
	uint32_t send_all, vote;
	int32_t *out_vote;

	/*
	 * Optional, with FERRY_NEW_WEIGHTS and node sums: the experts that those weights are for,
	 * as [tokens][topk]. A token may have its route's in any order, and adds only those that it
	 * has.
	 */
	const void *ids;

	/* `x` and its like end this many rows before the route's `rows`, after the last token's. */
	uint32_t missing_rows;
	uint32_t format; /* of x, the biases and out: FERRY_BF16, FERRY_FP16 or FERRY_FP32 */

	/*
	 * Optional, where another stream still writes `x`: a row is read once its word has risen to
	 * ready_value, by a release such as ferry_dev_answers_ready(). Each word is for ready_rows
	 * rows. With a route's stride each section begins a new word, and by default has only one.
	 */
	const uint32_t *ready;
	uint32_t ready_rows, ready_value;

	/* With masks: optional [tokens]. Bit k is 1 if the sum lacks the answer for slot k. */
	uint32_t *out_lost;
};

/* What is left of a weighted combine's backward, once a dispatch has brought the sums' gradients.
 */
struct ferry_weigh {
	uint32_t size;
	uint32_t format; /* of x and grads, as in a combine */
	uint32_t rows, hidden;
	const void *x;	      /* [rows][hidden], dense: what the combine added up */
	const float *weights; /* [rows] */
	void *grads;	      /* like x. Each row is multiplied by its weight, and rounded. */
	float *weight_grads; /* [rows] out: the dot product of x's row and that of grads as given */
};

/* For C++, where the functions of these names hide the structs. */
typedef struct ferry_route ferry_route_t;
typedef struct ferry_dispatch ferry_dispatch_t;
typedef struct ferry_combine ferry_combine_t;
typedef struct ferry_weigh ferry_weigh_t;

/*
 * With `call` NULL these run a whole transfer. Otherwise they stop after the send half and set
 * *call for ferry_complete(). Two calls may be open; a third, of any kind, gets -EBUSY.
 */
int ferry_dispatch(struct ferry_group *group, const struct ferry_route *route,
		   const struct ferry_dispatch *args, void *stream, uint32_t *call);
int ferry_combine(struct ferry_group *group, const struct ferry_route *route,
		  const struct ferry_combine *args, void *stream, uint32_t *call);
int ferry_complete(struct ferry_group *group, uint32_t call, void *stream);

/* Local, on all SMs. The dot products' last bits differ between a GPU and a CPU. */
int ferry_weigh(struct ferry_group *group, const struct ferry_weigh *args, void *stream);

/* Ends on each rank's stream once every rank's stream has reached it. */
int ferry_barrier(struct ferry_group *group, void *stream);

/* ---- Registered arrays ---- */

/*
 * A registered array is in the rank's memory, and the other ranks of its node map it too. It serves
 * wherever ordinary memory does, and can spare all but small calls a copy, with no flag:
 *
 * - In a group of one node, a dispatch whose `out` and `out_scales` lie in such arrays on all ranks
 *   is written there by the senders.
 * - A combine whose `x` lies in one is read there by the node's ranks.
 *
 * Each may be any part of one array, and ranks may use different parts. The results are the same,
 * and nothing touches an array before the rank's call begins on its stream, or after it has ended.
 * Once the group has failed, though, another rank may still write there: rely on no array then.
 *
 * Both calls are collective and blocking: all ranks make them in the same order, for the same sizes
 * and arrays. Only a node's ranks wait for each other, up to the deadline; with masks none does.
 * They succeed on all ranks of a node or fail on all, and a refusal leaves the group usable.
 */

/*
 * The contents are undefined. It may run inside a stream capture, and enqueues nothing. An array
 * takes a multiple of 2 MiB. A rank's arrays may take 64 GiB together, or 8 GiB on CPUs; where
 * nodes have over 8 ranks half of that, over 16 a quarter, and so on. Beyond that it is -ENOMEM.
 */
int ferry_array_alloc(struct ferry_group *group, size_t bytes, void **array);

/*
 * Waits for the rank's GPU, so it cannot run during a stream capture. No call may be open, and no
 * graph that used the array on any rank may be replayed later. Destroy frees the arrays that are
 * left, also those of a failed group.
 */
int ferry_array_free(struct ferry_group *group, void *array);

/* ---- Puts ---- */

/*
 * In a group with `signals`, a rank can write into any rank's registered arrays, and tell it so.
 * ferry_device.cuh has the same calls for kernels, and says what places and signals are, and how
 * they are ordered. For its arrays such a group differs in three ways:
 *
 * - Allocating and freeing are collective among all its ranks, and succeed or fail on all. Both
 * wait for the GPU, so neither can run in a capture. A rank that does not come fails the group.
 * - No other thread may put while an array is freed. All earlier puts are in place afterwards.
 * - If the group has several nodes and no `gpudirect`, they lie in pinned host memory.
 *
 * A put can arrive as soon as its sender has allocated the array, whatever its target is doing.
 */

#define FERRY_NO_SIGNAL UINT32_MAX

/* Local, in stream order: as ferry_dev_put(). Later work in the stream may change the source. */
int ferry_put(struct ferry_group *group, uint32_t rank, void *to, uint64_t to_offset,
	      const void *from, uint64_t from_offset, uint64_t bytes, uint32_t signal,
	      void *stream);

/*
 * Local: holds the stream as ferry_dev_wait_next() does. It has no outputs to spoil, so check
 * ferry_group_error() before trusting what it waited for, or create the group with `traps`.
 */
int ferry_wait(struct ferry_group *group, uint32_t rank, uint32_t signal, uint32_t count,
	       void *stream);

/* ---- Masks ---- */

/*
 * In a group with `masks`, a rank that dies, leaves, fails or is late for a deadline is masked by
 * all the others, and another rank of its node forwards in its place. Its tokens count as none, and
 * its experts' slots as -1. A dispatch on a route from before fills the rows of its tokens with
 * zeros, and their ids and sources with -1.
 *
 * The call that meets a loss runs again among the rest, and is exact. It is lost instead if another
 * rank has ended it already, if any has let go of its inputs by `send_all`, or if any has had its
 * counts from ferry_route(). A lost dispatch has no rows, and a lost combine only its biases. Later
 * calls on its route are lost too. A combine's `out_lost` tells which answers each token lacks, and
 * the statistics count `lost_calls`.
 *
 * A rank is excluded once more ranks have masked it than are left to it, or once it hears nothing
 * on its own NIC. Its calls and replays then fail as under "Failures", with -ENOTCONN, until a
 * clear or a reset readmits it. A rank that has only outlived the others goes on.
 */

/* Local, on any stream and during any call. Fills either or both arrays of [ranks] with 0 and 1. */
int ferry_mask_query(struct ferry_group *group, int32_t *masked, int32_t *live, void *stream);

/* Local; never blocks. Fills host masked[ranks] with the masks that have been set so far. */
int ferry_mask_peek(struct ferry_group *group, int32_t *masked);

/* Local, in stream order: masks a rank without waiting for it. Of two that part, one must go. */
int ferry_mask_set(struct ferry_group *group, uint32_t rank, void *stream);

/*
 * Collective and blocking, with no call open: admits exactly the ranks that call it within a
 * deadline, whatever calls they have missed. Routes from before are refused; graphs stay good.
 */
int ferry_mask_clear(struct ferry_group *group, void *stream);

/*
 * The same in two steps, so that ranks may come at any time. This one is local, waits only for the
 * stream, and lifts all masks. The next call or replay then admits the ranks that have made it too.
 * That waits a deadline for a rank that was not masked, or two if that is itself waiting, 2 s for
 * one that was, and not at all for one that ferry_mask_set() has masked since.
 */
int ferry_mask_reset(struct ferry_group *group, void *stream);

/* ---- Joining ---- */

/*
 * In a group with a `secret`, a new process can take a free place, or that of a rank which is gone.
 * It calls ferry_group_join() while each of the others calls ferry_group_admit(). Those then clear
 * or reset their masks between the same two calls, and its first call is their next. Their buffers
 * and graphs stay good. A rank leaves by destroying its group.
 *
 * The places of a node are for one machine. Free ones fill up the last rank's node, and then make
 * new nodes: of FERRY_RANKS_PER_NODE, or else of as many as the largest has. If the first ranks are
 * one node, that is at least the GPUs which rank 0 sees.
 */

/* Any key-value store that the ranks share, with no other group's keys. All in it is sealed. */
struct ferry_store {
	uint32_t size;
	uint32_t timeout_ms; /* for a join or an admission; 5 minutes */
	/* Replaces a key's value in one step. Returns 0 on success. */
	int (*set)(const char *key, const void *value, size_t bytes, void *context);
	/* Copies up to `bytes`, and never waits for a key. Returns its length, 0 if none, or -1. */
	int64_t (*get)(const char *key, void *value, size_t bytes, void *context);
	void *context;
};

/*
 * Blocks until the group's ranks have admitted opts->rank. Whatever must be
 * the same on all ranks is taken from them, and it fills in `ranks`, `capacity`, `max_tokens` and
 * `hidden`. It needs no all-gather, and ends with a reset.
 */
int ferry_group_join(struct ferry_opts *opts, const struct ferry_store *store,
		     struct ferry_group **group);

/*
 * Blocks until a new process has joined in each of these host ranks[count].
 * They stay masked, and whatever had their places is shut out for good; on this rank's node it must
 * have ended. Calls and replays may go on in other threads, but no capture. After an error the
 * group is usable, and those that did join stay admitted.
 */
int ferry_group_admit(struct ferry_group *group, const struct ferry_store *store,
		      const uint32_t *ranks, uint32_t count);

/* ---- Profiles ---- */

#define FERRY_SIZE_RANGES 48 /* range i has the calls of 2^(i - 1) up to 2^i - 1 bytes */
#define FERRY_MAX_NICS 4

enum ferry_operation {
	FERRY_OP_BARRIER,
	FERRY_OP_ROUTE,
	FERRY_OP_DISPATCH,
	FERRY_OP_COMBINE,
	FERRY_OPERATIONS,
};

/* Calls that have ended. Times are the device's, and leave out the gap between a call's halves. */
struct ferry_calls {
	uint64_t calls;
	uint64_t bytes; /* of the rank's own tokens, with their scales, once each */
	uint64_t ns;
	uint64_t wait_ns; /* the part of that which was a launch's longest wait for another rank */
};

struct ferry_nic {
	uint64_t writes, bytes; /* messages included */
	uint64_t retries;	/* writes that found no room at first */
	uint64_t busy_ns;	/* with a write under way */
};

/* All since create. The arrays are the caller's, on the host, and optional. */
struct ferry_profile {
	uint32_t size;
	uint32_t nics;	     /* out: in the order of the statistics' `nics` */
	uint64_t elapsed_ns; /* out */
	struct ferry_nic nic[FERRY_MAX_NICS];
	struct ferry_calls (*operations)[FERRY_SIZE_RANGES]; /* [FERRY_OPERATIONS] */
	uint64_t *peer_rows,
		*peer_bytes;   /* [ranks] tokens that dispatches have brought from each */
	uint64_t *expert_rows; /* [FERRY_MAX_EXPERTS] slots; 0 for other ranks' experts */
};

/* Local. Waits for no call, so synchronise first. -ENOTSUP if the group keeps no profile. */
int ferry_group_profile(struct ferry_group *group, struct ferry_profile *profile);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
