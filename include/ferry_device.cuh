/* SPDX-License-Identifier: MIT */
/*
 * ferry, from a kernel of your own: puts and signals on registered arrays. The same call goes by
 * NVLink, or by the ring and the proxy. This header is also valid C, in which it serves CPU ranks.
 *
 * Group    Create it with `signals`, and pass what ferry_device_get() fills to the kernel by value,
 *          best as `const __grid_constant__`. It is good until destroy, and graphs can capture it.
 * Coops    A call is made by one thread, by a whole warp or by a whole block. All of a coop's
 *          threads give the same arguments and get the same result, and the call begins and ends
 *          with their barrier. On a CPU every coop is the calling thread. Any number of coops and
 *          kernels may make calls at once, also beside a dispatch or a combine.
 * Places   A place is an address in one of this rank's registered arrays, and an offset from it.
 *          It names the same bytes of that array on any rank.
 * Signals  A rank has `signals` counters for each rank, itself included. They start at 0 and only
 *          rise, so a wait says whom it awaits and for what total.
 * Order    Call A is before call B if A happens before B in the language's memory model: in one
 *          thread, across a barrier, by a release and an acquire, or earlier in a stream.
 *          1. A put reads what was written to its source before it.
 *          2. A signal rises only once its own put, and every put and signal to the same rank that
 *             is before it, are in place. So are stores by ferry_dev_peer() that are before it.
 *          3. All that is visible to whatever is after a wait that has seen it rise. Read it by
 *             plain loads, and not by __ldg() or a `const __restrict__` pointer.
 *          4. A source may change after a flush that is after its put, or once the target has told
 *             of the put's arrival.
 *          Nothing else is ordered: not the bytes of a put, nor two puts to the same bytes, even
 *          with a signal between, nor puts to different ranks.
 * Errors   A call that returns false has failed the group, or has found it failed, and the failure
 *          is logged by then: leave the kernel, and see ferry_group_error(). With `traps` it traps
 *          instead. A bad rank, signal or place is such a failure, and writes nothing. So is a wait
 *          that passes the group's deadline, which names the rank at fault. After one such call,
 *          the rank's puts raise no signal.
 */
#ifndef FERRY_DEVICE_CUH
#define FERRY_DEVICE_CUH

#include <ferry.h>
#include <stdbool.h>
#include <string.h>

#ifdef __CUDACC__
#define FERRY_INLINE static __host__ __device__ __forceinline__
#else
#define FERRY_INLINE static inline
#endif
#define FERRY_CHECKED __attribute__((warn_unused_result)) FERRY_INLINE

enum ferry_coop {
	FERRY_THREAD,
	FERRY_WARP,
	FERRY_BLOCK,
};

struct ferry_device; /* defined below; read only its `rank`, `ranks` and `signals` */

/* Local, on the host. Fails with -EINVAL if the program was compiled for another layout of it. */
static inline int ferry_device_get(struct ferry_group *group, struct ferry_device *dev);

/*
 * Copies `bytes` from a place here to a place at `rank`, and changes no other byte. Then it adds 1
 * to that rank's `signal` for this one, unless that is FERRY_NO_SIGNAL. It waits only for room in
 * the ring. Within a node the coop itself copies, so a large put wants a block.
 */
FERRY_INLINE bool ferry_dev_put(enum ferry_coop coop, const struct ferry_device *dev, uint32_t rank,
				void *to, uint64_t to_offset, const void *from,
				uint64_t from_offset, uint64_t bytes, uint32_t signal);

/* A signal with no bytes. */
FERRY_INLINE bool ferry_dev_signal(enum ferry_coop coop, const struct ferry_device *dev,
				   uint32_t rank, uint32_t signal);

/* Waits until `rank` has raised `signal` here `total` times since create. */
FERRY_CHECKED bool ferry_dev_wait(enum ferry_coop coop, const struct ferry_device *dev,
				  uint32_t rank, uint32_t signal, uint64_t total);

/*
 * Waits for `count` more than this rank's earlier calls of it have waited for, from that rank and
 * on that signal. The device keeps that sum, so a graph's replay waits for its own.
 */
FERRY_CHECKED bool ferry_dev_wait_next(enum ferry_coop coop, const struct ferry_device *dev,
				       uint32_t rank, uint32_t signal, uint32_t count);

/* Waits until the sources of all puts before it may change. They need not have arrived. */
FERRY_CHECKED bool ferry_dev_flush(enum ferry_coop coop, const struct ferry_device *dev);

/*
 * One coop of each rank raises `signal` at all ranks, and waits for the next from each. So all puts
 * to this rank that were before any rank's barrier are in place. Use that signal for nothing else.
 */
FERRY_CHECKED bool ferry_dev_barrier(enum ferry_coop coop, const struct ferry_device *dev,
				     uint32_t signal);

/* Any one thread: that address of an array at a rank of this node. Otherwise NULL. */
FERRY_INLINE void *ferry_dev_peer(const struct ferry_device *dev, uint32_t rank, void *at);

/* These two serve any group. This waits for a word to be FERRY_READY, as in `out_ready`. */
FERRY_CHECKED bool ferry_dev_expert_wait(enum ferry_coop coop, const struct ferry_device *dev,
					 const uint32_t *ready);

/* Adds 1 to a word of a combine's `ready`, once the coop's answers are visible. */
FERRY_INLINE void ferry_dev_answers_ready(enum ferry_coop coop, uint32_t *ready);

/*
 * ==== The rest is not for callers. Up to "Puts", ferry's own kernels run on it too. ====
 */

#define FERRY_DEVICE_LAYOUT 1

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)
int ferry_device_fill(struct ferry_group *group, struct ferry_device *dev, uint32_t layout);
uint64_t ferry_cpu_clock_ns(void);
void ferry_cpu_idle(uint32_t spins);
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

/* ---- Primitives. `gpu` is among a rank's threads; `sys` also reaches ranks and hosts. ---- */

#ifdef __CUDA_ARCH__
#define FERRY_ON(gpu, cpu) gpu
#else
#define FERRY_ON(gpu, cpu) cpu
#endif

/* clang-format off */
#define FERRY_LOAD(name, how, order)                                                               \
	FERRY_INLINE uint64_t name(const uint64_t *at)                                             \
	{                                                                                          \
		uint64_t value;                                                                    \
		FERRY_ON(asm volatile(how ".global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory"), \
			 value = __atomic_load_n(at, order));                                      \
		return value;                                                                      \
	}
#define FERRY_STORE(name, how, order)                                                              \
	FERRY_INLINE void name(uint64_t *at, uint64_t value)                                       \
	{                                                                                          \
		FERRY_ON(asm volatile(how ".global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory"), \
			 __atomic_store_n(at, value, order));                                      \
	}
#define FERRY_ADD(name, how, order)                                                                \
	FERRY_INLINE uint64_t name(uint64_t *at, uint64_t n)                                       \
	{                                                                                          \
		uint64_t old;                                                                      \
		FERRY_ON(asm volatile(how ".global.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(at), "l"(n) : "memory"), \
			 old = __atomic_fetch_add(at, n, order));                                  \
		return old;                                                                        \
	}

FERRY_LOAD(ferry_load_acquire_sys, "ld.acquire.sys", __ATOMIC_ACQUIRE)
FERRY_LOAD(ferry_load_relaxed_gpu, "ld.relaxed.gpu", __ATOMIC_RELAXED)
FERRY_STORE(ferry_store_release_sys, "st.release.sys", __ATOMIC_RELEASE)
FERRY_STORE(ferry_store_release_gpu, "st.release.gpu", __ATOMIC_RELEASE)
FERRY_STORE(ferry_store_relaxed_sys, "st.relaxed.sys", __ATOMIC_RELAXED)
FERRY_ADD(ferry_add_relaxed_gpu, "atom.relaxed.gpu", __ATOMIC_RELAXED)
FERRY_ADD(ferry_add_release_sys, "atom.release.sys", __ATOMIC_RELEASE)

FERRY_INLINE uint32_t ferry_load32_acquire_gpu(const uint32_t *at)
{
	uint32_t value;

	FERRY_ON(asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory"),
		 value = __atomic_load_n(at, __ATOMIC_ACQUIRE));
	return value;
}

FERRY_INLINE void ferry_add32_release_gpu(uint32_t *at, uint32_t n)
{
	FERRY_ON(asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(at), "r"(n) : "memory"),
		 __atomic_fetch_add(at, n, __ATOMIC_RELEASE));
}

FERRY_INLINE bool ferry_cas_relaxed_gpu(uint64_t *at, uint64_t was, uint64_t value)
{
	return FERRY_ON(atomicCAS((unsigned long long *)at, was, value) == was,
			__atomic_compare_exchange_n(at, &was, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

FERRY_INLINE uint64_t ferry_clock_ns(void)
{
	uint64_t now;

	FERRY_ON(asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)), now = ferry_cpu_clock_ns());
	return now;
}

FERRY_INLINE void ferry_idle(uint32_t spins)
{
	FERRY_ON(if (spins > 64) __nanosleep(200), ferry_cpu_idle(spins));
}
/* clang-format on */

/* The driver can lose a trap that comes while it handles another process's, so they take turns. */
FERRY_INLINE void ferry_trap(uint32_t turn)
{
#ifdef __CUDA_ARCH__
	for (uint64_t began_ns = ferry_clock_ns();
	     ferry_clock_ns() - began_ns < turn * 500000000ULL;)
		__nanosleep(1000);
	__trap();
#else
	(void)turn; /* a CPU rank's call returns its failure instead */
#endif
}

/*
 * ---- Waits ----
 *
 * The rank's watchdog keeps the deadline, since only it can tell a silent rank from one that waits
 * too. So a wait that lasts shows itself in host memory, and ends when the watchdog says so. It
 * times out by itself only if the watchdog has stopped.
 */

enum {
	FERRY_SPINS_PER_CHECK = FERRY_ON(16384, 8), /* a GPU's check reads host memory */
	FERRY_SHOWN_WAIT_NS = 1000000,		    /* a shorter wait is not shown */
	FERRY_LONGEST_GAP_NS = 100000000, /* between checks; more means that the rank was stopped */
	FERRY_UNWATCHED_NS = 1000000000,
};

enum ferry_fault_code {
	FERRY_FAULT_ABORTED = 1, /* the host has failed the group first */
	FERRY_FAULT_RANK,
	FERRY_FAULT_SIGNAL,
	FERRY_FAULT_SOURCE,
	FERRY_FAULT_TARGET,
	FERRY_FAULT_WAIT_SIGNAL,
	FERRY_FAULT_WAIT_SELF,
};

struct ferry_peer_state {
	/* While a kernel awaits that rank: for how many ns << 8 | its fault's code. */
	uint64_t wait;
	uint64_t masked;
};

/* All in host memory. */
struct ferry_watch {
	struct ferry_peer_state *peers; /* [ranks] */
	const uint64_t *abort;		/* set once the group's failure has been logged */
	const uint64_t *beat;		/* changes while the watchdog runs */
	uint64_t timeout_ns;
};

struct ferry_waiting {
	uint32_t code, awaited, spins;
	uint64_t began_ns, waited_ns;
	uint64_t beat, unwatched_ns; /* the watchdog's last, and the time since it changed */
};

/* What a wait does now and then. Returns 0, or the code of the fault that ends it. */
FERRY_INLINE uint32_t ferry_waiting_check(struct ferry_watch watch, struct ferry_waiting *w)
{
	uint64_t gap_ns, beat;

	if (ferry_load_acquire_sys(watch.abort))
		return FERRY_FAULT_ABORTED;
	gap_ns = ferry_clock_ns() - w->began_ns - w->waited_ns;
	w->waited_ns += gap_ns;
	if (w->waited_ns >= FERRY_SHOWN_WAIT_NS)
		ferry_store_relaxed_sys(&watch.peers[w->awaited].wait, w->waited_ns << 8 | w->code);

	beat = ferry_load_acquire_sys(watch.beat);
	w->unwatched_ns += gap_ns < FERRY_LONGEST_GAP_NS ? gap_ns : (uint64_t)FERRY_LONGEST_GAP_NS;
	if (beat != w->beat)
		w->unwatched_ns = 0;
	w->beat = beat;
	return w->unwatched_ns > watch.timeout_ns + FERRY_UNWATCHED_NS ? w->code : 0;
}

FERRY_INLINE void ferry_waiting_end(struct ferry_watch watch, const struct ferry_waiting *w)
{
	if (w->waited_ns >= FERRY_SHOWN_WAIT_NS)
		ferry_store_relaxed_sys(&watch.peers[w->awaited].wait, 0);
}

/* Until the host has logged a failure, or has had five seconds to. */
FERRY_INLINE void ferry_abort_await(struct ferry_watch watch)
{
	const uint64_t began_ns = ferry_clock_ns();

	for (uint32_t spins = 1; !ferry_load_acquire_sys(watch.abort); spins++) {
		if (ferry_clock_ns() - began_ns >= 5000000000ULL)
			return;
		ferry_idle(spins);
	}
}

/*
 * ---- Copies of words that a proxy raises ----
 *
 * A GPU's reads of one host word take turns, and hold up its other traffic. So one thread at a time
 * polls the host, and the others poll a copy: the last value seen, above the poller's lock.
 */

FERRY_INLINE uint64_t ferry_copy_of(uint64_t value)
{
	return value << 1;
}

FERRY_INLINE uint64_t ferry_copy_value(uint64_t copy)
{
	return copy >> 1;
}

/* A thread's turn: it waits until `word` has risen to `want`. */
struct ferry_poll {
	const uint64_t *word;
	uint64_t want;
};

/* For a copy that was `seen`, and too low. */
FERRY_INLINE struct ferry_poll ferry_poll_begin(uint64_t *copy, uint64_t seen,
						const uint64_t *in_host)
{
	const uint64_t lock = 1;
	struct ferry_poll poll = {copy, seen + (seen & lock)};

	if (!(seen & lock) && ferry_cas_relaxed_gpu(copy, seen, seen | lock)) {
		poll.word = in_host;
		poll.want = ferry_copy_value(seen) + 1;
	}
	return poll;
}

/* Takes what the wait last read, even if it has failed. Returns the value that is now known. */
FERRY_INLINE uint64_t ferry_poll_end(uint64_t *copy, struct ferry_poll poll, uint64_t read)
{
	if (poll.word == copy)
		return ferry_copy_value(read);
	if (read < poll.want)
		read = poll.want - 1;
	ferry_store_release_gpu(copy, ferry_copy_of(read));
	return read;
}

/*
 * ---- The rings ----
 *
 * Each rail has a ring of descriptors in host memory, which its proxy turns into writes. A thread
 * draws a position, waits until the proxy has retired what was there, and fills it.
 */

enum {
	FERRY_LINE_WORDS = 16,
	FERRY_LAP_SHIFT = 62,	/* of both words, so that the two may land in any order */
	FERRY_OFFSET_BITS = 38, /* the lowest of both */
	FERRY_BYTES_BITS = 24,	/* above them, in `source` */
	/* In the `target` of a put, above its offset. A stream's has only its immediate data. */
	FERRY_RANK_SHIFT = FERRY_OFFSET_BITS,
	FERRY_SIGNAL_SHIFT = 49, /* 1 + the signal, or 0 */
	FERRY_IS_PUT_SHIFT = 61,
};

struct __attribute__((aligned(16))) ferry_desc {
	uint64_t source, target;
};

struct ferry_rings {
	uint64_t *posted, *retired_copies; /* [rails] in the rank's memory */
	const uint64_t *retired;  /* [rails][FERRY_LINE_WORDS] in the host's, as is the next */
	struct ferry_desc *descs; /* [rails][1 << bits] */
	uint32_t rails, bits;
};

/* Relaxed: a position vouches for nothing. */
FERRY_INLINE uint64_t ferry_ring_draw(struct ferry_rings rings, uint32_t rail)
{
	return ferry_add_relaxed_gpu(&rings.posted[rail], 1);
}

/* A GPU fences while its position is on the way. A CPU's stores release by themselves. */
FERRY_INLINE void ferry_ring_fence(void)
{
	FERRY_ON(asm volatile("fence.acq_rel.sys;" ::: "memory"), (void)0);
}

FERRY_INLINE uint64_t ferry_ring_lap(uint32_t bits, uint64_t position)
{
	return ((position >> bits) + 1) << FERRY_LAP_SHIFT;
}

FERRY_INLINE struct ferry_desc *ferry_ring_at(struct ferry_rings rings, uint32_t rail,
					      uint64_t position)
{
	return rings.descs + (rail << rings.bits | ((uint32_t)position & ((1U << rings.bits) - 1)));
}

/* After the fence. Pairs with the acquire in the proxy's ring_peek(): the source is complete. */
FERRY_INLINE void ferry_ring_fill(struct ferry_rings rings, uint32_t rail, uint64_t position,
				  uint64_t from, uint32_t bytes, uint64_t target)
{
	const uint64_t lap = ferry_ring_lap(rings.bits, position);
	const uint64_t source = lap | (uint64_t)bytes << FERRY_OFFSET_BITS | from;
	struct ferry_desc *to = ferry_ring_at(rings, rail, position);

#ifdef __CUDA_ARCH__
	asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(source),
		     "l"(lap | target)
		     : "memory");
#else
	ferry_store_release_sys(&to->source, source);
	ferry_store_release_sys(&to->target, lap | target);
#endif
}

/* ---- Puts ---- */

enum {
	FERRY_ARRAY_PAGE_BITS = 21,
	FERRY_PUTS_UNDER_WAY = 1024, /* on a rail; a ring has at least as many descriptors */
	FERRY_PIECE_BYTES = 1 << 20, /* the most of one */
	/* cxi would copy a smaller piece through the CPU, so that goes by a cell in host memory. */
	FERRY_SMALL_BYTES = 256,
	FERRY_CELL_BYTES = FERRY_SMALL_BYTES + 64,
	FERRY_SECTOR_WORDS = 4,
	FERRY_NOT_LOCAL = UINT16_MAX,
};

struct ferry_signal_state {
	uint64_t copy;	  /* which a rank of this node raises itself */
	uint64_t awaited; /* by ferry_dev_wait_next() */
};

struct ferry_fault {
	uint64_t value, bytes;
	uint32_t code, culprit;
	uint64_t is_set;
};

struct ferry_device {
	uint32_t rank, ranks, signals;
	uint32_t node_first, node_span; /* a run of ranks that has all of this node's */
	uint32_t local_rank, traps, trap_turn;
	struct ferry_rings rings;
	char *cells; /* [rails][FERRY_PUTS_UNDER_WAY][FERRY_CELL_BYTES] */

	/* This rank's. Local rank i's lie (i - local_rank) steps on. */
	char *arrays;
	struct ferry_signal_state *states; /* [ranks][signals] */
	uint64_t arrays_step, states_step;

	const uint64_t *ends;	     /* for each page of arrays, the offset at which its own ends */
	const uint16_t *local_ranks; /* [ranks] or FERRY_NOT_LOCAL */
	const uint64_t *host_signals; /* [ranks][signals][FERRY_SECTOR_WORDS] raised by proxies */
	struct ferry_watch watch;
	uint64_t *failures;
	struct ferry_fault *fault; /* the first, in host memory */
};

static inline int ferry_device_get(struct ferry_group *group, struct ferry_device *dev)
{
	return ferry_device_fill(group, dev, FERRY_DEVICE_LAYOUT);
}

/* A thread's number in its coop, and how many they are. */
struct ferry_lane {
	uint32_t id, of;
};

FERRY_INLINE struct ferry_lane ferry_lane_in(enum ferry_coop coop)
{
	struct ferry_lane lane = {0, 1};

#ifdef __CUDA_ARCH__
	if (coop != FERRY_THREAD) {
		lane.of = coop == FERRY_WARP ? 32 : blockDim.x * blockDim.y * blockDim.z;
		lane.id = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
	}
	if (coop == FERRY_WARP)
		lane.id %= 32;
#endif
	(void)coop;
	return lane;
}

/* A barrier, which tells whether something holds for all. */
FERRY_INLINE bool ferry_coop_all(enum ferry_coop coop, bool holds)
{
#ifdef __CUDA_ARCH__
	if (coop == FERRY_BLOCK)
		return __syncthreads_and(holds);
	if (coop == FERRY_WARP) {
		__syncwarp();
		return __all_sync(~0U, holds);
	}
#endif
	(void)coop;
	return holds;
}

/* Begins a call, and says whether this thread is the one that does its work. */
FERRY_INLINE bool ferry_coop_leads(enum ferry_coop coop)
{
	ferry_coop_all(coop, true);
	return ferry_lane_in(coop).id == 0;
}

/* Any one thread, as are the next. Once it has returned, all later launches see the failure. */
FERRY_INLINE bool ferry_fail(const struct ferry_device *dev, uint32_t code, uint32_t culprit,
			     uint64_t value, uint64_t bytes)
{
	if (!ferry_add_relaxed_gpu(dev->failures, 1) && code != FERRY_FAULT_ABORTED) {
		dev->fault->value = value;
		dev->fault->bytes = bytes;
		dev->fault->code = code;
		dev->fault->culprit = culprit;
		/* Pairs with the acquire in the host's user_fault(). */
		ferry_store_release_sys(&dev->fault->is_set, 1);
	}
	ferry_abort_await(dev->watch);
	if (dev->traps)
		ferry_trap(dev->trap_turn);
	return false;
}

/* After each fruitless poll of a wait. False once the group has failed. */
FERRY_INLINE bool ferry_spin(const struct ferry_device *dev, struct ferry_waiting *w)
{
	uint32_t code;

	ferry_idle(++w->spins);
	if (w->spins % FERRY_SPINS_PER_CHECK)
		return true;
	if (!w->began_ns)
		w->began_ns = ferry_clock_ns();
	code = ferry_waiting_check(dev->watch, w);
	return !code || ferry_fail(dev, code, w->awaited, 0, 0);
}

/* Waits until a copy has the value `want`. Without `in_host`, somebody else raises it. */
FERRY_INLINE bool ferry_copy_wait(const struct ferry_device *dev, uint64_t *copy,
				  const uint64_t *in_host, uint64_t want, uint32_t code,
				  uint32_t awaited)
{
	struct ferry_waiting w = {code, awaited, 0, 0, 0, 0, 0};
	bool ok = true;

	for (uint64_t known = 0; ok && known < want;) {
		uint64_t read = ferry_load_acquire_sys(copy);
		struct ferry_poll poll = {copy, read + 1};

		if (ferry_copy_value(read) >= want)
			break;
		if (in_host)
			poll = ferry_poll_begin(copy, read, in_host);
		while (ok && (read = ferry_load_acquire_sys(poll.word)) < poll.want)
			ok = ferry_spin(dev, &w);
		known = ferry_poll_end(copy, poll, read);
	}
	ferry_waiting_end(dev->watch, &w);
	return ok;
}

/* The watchdog sees for itself which rank holds the proxy up. */
FERRY_INLINE bool ferry_retired_wait(const struct ferry_device *dev, uint32_t rail, uint64_t want)
{
	return ferry_copy_wait(dev, &dev->rings.retired_copies[rail],
			       &dev->rings.retired[(size_t)rail * FERRY_LINE_WORDS], want,
			       FERRY_FAULT_WAIT_SELF, dev->rank);
}

FERRY_INLINE uint32_t ferry_local_rank(const struct ferry_device *dev, uint32_t rank)
{
	if (rank - dev->node_first >= dev->node_span)
		return FERRY_NOT_LOCAL;
	return dev->local_ranks[rank];
}

FERRY_INLINE char *ferry_steps_on(const struct ferry_device *dev, void *own, uint32_t local_rank,
				  uint64_t step)
{
	return (char *)own + ((int64_t)local_rank - dev->local_rank) * (int64_t)step;
}

FERRY_INLINE uint64_t ferry_array_offset(const struct ferry_device *dev, const void *at)
{
	return (uintptr_t)at - (uintptr_t)dev->arrays;
}

/* The bytes from an address to the end of its array, or 0 if it is in none. */
FERRY_INLINE uint64_t ferry_array_room(const struct ferry_device *dev, const void *at)
{
	const uint64_t offset = ferry_array_offset(dev, at);
	const uint64_t end =
		offset < dev->arrays_step ? dev->ends[offset >> FERRY_ARRAY_PAGE_BITS] : 0;

	return offset < end ? end - offset : 0;
}

FERRY_INLINE bool ferry_fits(uint64_t room, uint64_t offset, uint64_t bytes)
{
	return offset <= room && bytes <= room - offset;
}

FERRY_INLINE bool ferry_signal_check(const struct ferry_device *dev, uint32_t rank, uint32_t signal,
				     bool may_be_none)
{
	if (rank >= dev->ranks)
		return ferry_fail(dev, FERRY_FAULT_RANK, dev->rank, rank, 0);
	if (signal < dev->signals || (may_be_none && signal == FERRY_NO_SIGNAL && dev->signals))
		return true;
	return ferry_fail(dev, FERRY_FAULT_SIGNAL, dev->rank, signal, dev->signals);
}

#ifdef __CUDACC__
/* Shares out the whole units of `bytes`, with four loads in flight in each thread. */
template <typename Unit>
static __device__ __forceinline__ void ferry_units_copy(struct ferry_lane lane, char *to,
							const char *from, uint64_t bytes)
{
	for (uint64_t i = lane.id, n = bytes / sizeof(Unit); i < n; i += 4 * lane.of) {
		Unit held[4];

#pragma unroll
		for (uint32_t u = 0; u < 4; u++)
			if (i + u * lane.of < n)
				held[u] = ((const Unit *)from)[i + u * lane.of];
#pragma unroll
		for (uint32_t u = 0; u < 4; u++)
			if (i + u * lane.of < n)
				((Unit *)to)[i + u * lane.of] = held[u];
	}
}
#endif

/* By the widest unit in which both ends are aligned alike. */
FERRY_INLINE void ferry_bytes_copy(struct ferry_lane lane, char *to, const char *from,
				   uint64_t bytes)
{
#ifdef __CUDA_ARCH__
	while (bytes) {
		const uintptr_t skew = (uintptr_t)to ^ (uintptr_t)from;
		const uint64_t widest = skew % 16 == 0 ? 16 : skew % 4 == 0 ? 4 : 1;
		const uint64_t head = -(uintptr_t)to % widest;
		uint64_t run = head && head < bytes ? head : bytes;

		if (!head && widest == 16 && bytes >= 16) {
			run -= run % 16;
			ferry_units_copy<uint4>(lane, to, from, run);
		} else if (widest >= 4 && (uintptr_t)to % 4 == 0 && run >= 4) {
			run -= run % 4;
			ferry_units_copy<uint32_t>(lane, to, from, run);
		} else {
			ferry_units_copy<char>(lane, to, from, run);
		}
		to += run;
		from += run;
		bytes -= run;
	}
#else
	(void)lane;
	memmove(to, from, bytes);
#endif
}

/* A pair of ranks keeps to one rail, whose proxies then know the order of its puts. */
FERRY_INLINE uint32_t ferry_rail_between(uint32_t a, uint32_t b, uint32_t rails)
{
	return rails > 1 ? (a + b) % rails : 0;
}

/* Where a small piece lies among the cells: aligned as its source is. */
FERRY_INLINE uint64_t ferry_cell_at(uint32_t rail, uint64_t position, uint64_t from)
{
	const uint64_t cell =
		(uint64_t)rail * FERRY_PUTS_UNDER_WAY + position % FERRY_PUTS_UNDER_WAY;

	return cell * FERRY_CELL_BYTES + from % 16;
}

struct ferry_ticket {
	uint32_t rail;
	uint64_t position;
	uint64_t retired; /* at least */
};

/* A GPU's two trips to memory overlap. Its stores depend on this load, and so follow it. */
FERRY_INLINE struct ferry_ticket ferry_ticket_draw(struct ferry_rings rings, uint32_t rail)
{
	const uint64_t *copy = &rings.retired_copies[rail];
	struct ferry_ticket ticket = {rail, ferry_ring_draw(rings, rail), 0};

	ticket.retired = ferry_copy_value(
		FERRY_ON(ferry_load_relaxed_gpu(copy), ferry_load_acquire_sys(copy)));
	return ticket;
}

/* `to` and `from` are offsets among the arrays. */
FERRY_INLINE bool ferry_piece_post(const struct ferry_device *dev, struct ferry_ticket ticket,
				   uint32_t rank, uint64_t to, uint64_t from, uint32_t bytes,
				   uint32_t signal)
{
	if (ticket.position - ticket.retired >= FERRY_PUTS_UNDER_WAY &&
	    !ferry_retired_wait(dev, ticket.rail, ticket.position + 1 - FERRY_PUTS_UNDER_WAY))
		return false;
	if (bytes && bytes < FERRY_SMALL_BYTES)
		ferry_bytes_copy(ferry_lane_in(FERRY_THREAD),
				 dev->cells + ferry_cell_at(ticket.rail, ticket.position, from),
				 dev->arrays + from, bytes);
	ferry_ring_fence();
	ferry_ring_fill(dev->rings, ticket.rail, ticket.position, from, bytes,
			(uint64_t)1 << FERRY_IS_PUT_SHIFT |
				(uint64_t)(signal + 1) << FERRY_SIGNAL_SHIFT |
				(uint64_t)rank << FERRY_RANK_SHIFT | to);
	return true;
}

/* A put whose places have been turned into offsets among the arrays. */
struct ferry_transfer {
	uint32_t rank, signal;
	uint64_t to, from, bytes;
};

FERRY_INLINE bool ferry_put_by_proxy(const struct ferry_device *dev, struct ferry_ticket ticket,
				     struct ferry_transfer t)
{
	for (;; ticket = ferry_ticket_draw(dev->rings, ticket.rail)) {
		const bool is_last = t.bytes <= FERRY_PIECE_BYTES;

		if (!ferry_piece_post(dev, ticket, t.rank, t.to, t.from,
				      is_last ? (uint32_t)t.bytes : (uint32_t)FERRY_PIECE_BYTES,
				      is_last ? t.signal : FERRY_NO_SIGNAL))
			return false;
		if (is_last)
			return true;
		t.to += FERRY_PIECE_BYTES;
		t.from += FERRY_PIECE_BYTES;
		t.bytes -= FERRY_PIECE_BYTES;
	}
}

FERRY_INLINE void ferry_put_by_coop(enum ferry_coop coop, const struct ferry_device *dev,
				    uint32_t local_rank, struct ferry_transfer t)
{
	ferry_bytes_copy(ferry_lane_in(coop),
			 ferry_steps_on(dev, dev->arrays + t.to, local_rank, dev->arrays_step),
			 dev->arrays + t.from, t.bytes);
	/* Only this rank adds to that word, so the bus need have no atomics of its own. */
	if (ferry_coop_leads(coop) && t.signal != FERRY_NO_SIGNAL)
		ferry_add_release_sys(
			(uint64_t *)ferry_steps_on(
				dev, &dev->states[dev->rank * dev->signals + t.signal].copy,
				local_rank, dev->states_step),
			ferry_copy_of(1));
}

FERRY_INLINE bool ferry_dev_put(enum ferry_coop coop, const struct ferry_device *dev, uint32_t rank,
				void *to, uint64_t to_offset, const void *from,
				uint64_t from_offset, uint64_t bytes, uint32_t signal)
{
	const bool leads = ferry_coop_leads(coop);
	struct ferry_transfer t = {rank, signal, 0, 0, bytes};
	struct ferry_ticket ticket = {0, 0, 0};
	uint32_t local_rank;
	bool ok = true;

	if (!ferry_signal_check(dev, rank, signal, true))
		return false;
	local_rank = ferry_local_rank(dev, rank);
	/* The checks load beside it. If they fail, so does the group, and the gap does no harm. */
	if (local_rank == FERRY_NOT_LOCAL && leads)
		ticket = ferry_ticket_draw(dev->rings,
					   ferry_rail_between(dev->rank, rank, dev->rings.rails));
	/* After a call that has failed, a signal could vouch for what was never sent. */
	if (leads && ferry_load_relaxed_gpu(dev->failures))
		ok = false;
	if (bytes) {
		const uint64_t to_room = ferry_array_room(dev, to);
		const uint64_t from_room = ferry_array_room(dev, from);

		if (!ferry_fits(to_room, to_offset, bytes))
			return ferry_fail(dev, FERRY_FAULT_TARGET, dev->rank, to_offset, bytes);
		if (!ferry_fits(from_room, from_offset, bytes))
			return ferry_fail(dev, FERRY_FAULT_SOURCE, dev->rank, from_offset, bytes);
		t.to = ferry_array_offset(dev, to) + to_offset;
		t.from = ferry_array_offset(dev, from) + from_offset;
	}
	if (!ok)
		t.signal = FERRY_NO_SIGNAL;
	if (local_rank != FERRY_NOT_LOCAL)
		ferry_put_by_coop(coop, dev, local_rank, t);
	else if (leads && ok)
		ok = ferry_put_by_proxy(dev, ticket, t);
	return ferry_coop_all(coop, ok);
}

FERRY_INLINE bool ferry_dev_signal(enum ferry_coop coop, const struct ferry_device *dev,
				   uint32_t rank, uint32_t signal)
{
	return ferry_dev_put(coop, dev, rank, NULL, 0, NULL, 0, 0, signal);
}

FERRY_CHECKED bool ferry_dev_wait(enum ferry_coop coop, const struct ferry_device *dev,
				  uint32_t rank, uint32_t signal, uint64_t total)
{
	const size_t nth = (size_t)rank * dev->signals + signal;
	const uint64_t *in_host = NULL;

	if (!ferry_signal_check(dev, rank, signal, false))
		return false;
	if (ferry_local_rank(dev, rank) == FERRY_NOT_LOCAL)
		in_host = &dev->host_signals[nth * FERRY_SECTOR_WORDS];
	return ferry_coop_all(coop, !ferry_coop_leads(coop) ||
					    ferry_copy_wait(dev, &dev->states[nth].copy, in_host,
							    total, FERRY_FAULT_WAIT_SIGNAL, rank));
}

FERRY_CHECKED bool ferry_dev_wait_next(enum ferry_coop coop, const struct ferry_device *dev,
				       uint32_t rank, uint32_t signal, uint32_t count)
{
	uint64_t total = 0;

	if (!ferry_signal_check(dev, rank, signal, false))
		return false;
	if (ferry_coop_leads(coop))
		total = count + ferry_add_relaxed_gpu(
					&dev->states[rank * dev->signals + signal].awaited, count);
	return ferry_dev_wait(coop, dev, rank, signal, total);
}

FERRY_CHECKED bool ferry_dev_flush(enum ferry_coop coop, const struct ferry_device *dev)
{
	bool ok = true;

	if (ferry_coop_leads(coop))
		for (uint32_t rail = 0; ok && rail < dev->rings.rails; rail++)
			ok = ferry_retired_wait(dev, rail,
						ferry_load_relaxed_gpu(&dev->rings.posted[rail]));
	return ferry_coop_all(coop, ok);
}

FERRY_CHECKED bool ferry_dev_barrier(enum ferry_coop coop, const struct ferry_device *dev,
				     uint32_t signal)
{
	const struct ferry_lane lane = ferry_lane_in(coop);
	bool ok = ferry_coop_all(coop, true);

	for (uint32_t i = lane.id; ok && i < dev->ranks; i += lane.of)
		ok = ferry_dev_signal(FERRY_THREAD, dev, (dev->rank + 1 + i) % dev->ranks, signal);
	/* Only a warp polls, since more would clog the bus. */
	for (uint32_t i = lane.id; ok && lane.id < 32 && i < dev->ranks;
	     i += lane.of < 32 ? lane.of : 32)
		ok = ferry_dev_wait_next(FERRY_THREAD, dev, i, signal, 1);
	return ferry_coop_all(coop, ok);
}

FERRY_INLINE void *ferry_dev_peer(const struct ferry_device *dev, uint32_t rank, void *at)
{
	const uint32_t local_rank = ferry_local_rank(dev, rank);

	if (local_rank == FERRY_NOT_LOCAL || !ferry_array_room(dev, at))
		return NULL;
	return ferry_steps_on(dev, at, local_rank, dev->arrays_step);
}

/* ---- Overlap ---- */

FERRY_CHECKED bool ferry_dev_expert_wait(enum ferry_coop coop, const struct ferry_device *dev,
					 const uint32_t *ready)
{
	struct ferry_waiting w = {FERRY_FAULT_WAIT_SELF, dev->rank, 0, 0, 0, 0, 0};
	uint32_t word = FERRY_READY;
	bool ok = true;

	if (ferry_coop_leads(coop)) {
		while (ok && (word = ferry_load32_acquire_gpu(ready)) < FERRY_READY)
			ok = ferry_spin(dev, &w);
		ferry_waiting_end(dev->watch, &w);
	}
	return ferry_coop_all(coop, word == FERRY_READY);
}

FERRY_INLINE void ferry_dev_answers_ready(enum ferry_coop coop, uint32_t *ready)
{
	if (ferry_coop_leads(coop))
		ferry_add32_release_gpu(ready, 1);
}

#endif
