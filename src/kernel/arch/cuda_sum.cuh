/* SPDX-License-Identifier: MIT */
/*
 * The sums of kernel/rows.h on a GPU. No variant may spill a register: a reload queues behind the
 * rows in flight, and so takes as long as they do. Nor may it branch for each operand: a jump takes
 * as long as some twenty additions.
 */
#ifndef FERRY_KERNEL_ARCH_CUDA_SUM_CUH
#define FERRY_KERNEL_ARCH_CUDA_SUM_CUH

#include "kernel/arch/cuda_convert.cuh"

enum {
	SUM_LOADS = 16, /* in flight, for a thread */
	SHORT_OPERANDS = SUM_LOADS / SHORT_VECS,
	GROUPED_OPERANDS = SHORT_OPERANDS - (IS_SHORT_OF_REGISTERS && HAS_LONG_CHAIN),
	DIRECT_OPERANDS = HAS_LONG_CHAIN ? 4 : SHORT_OPERANDS, /* the larger builds would spill */
};

/* Two BF16 add up to what their FP32 sum rounds to. Adding 0 does what starting from 0 does. */
DEV_INLINE uint4 vec_add_bf16(uint4 a, uint4 b)
{
	uint32_t sum[] = {a.x, a.y, a.z, a.w}, other[] = {b.x, b.y, b.z, b.w};

	UNROLL
	for (uint32_t i = 0; i < 4; i++)
		asm("fma.rn.bf16x2 %0, %0, %1, %2;"
		    : "+r"(sum[i])
		    : "r"(0x3f803f80), "r"(other[i]));
	return make_uint4(sum[0], sum[1], sum[2], sum[3]);
}

/* The product is rounded before the sum, as on a CPU. */
DEV_INLINE void vec_add(float *sum, uint4 v, bool weighted, float weight)
{
	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		sum[i] = __fadd_rn(sum[i],
				   weighted ? __fmul_rn(weight, vec_value(v, i)) : vec_value(v, i));
}

/* Rounds a group and passes it on, if it `ends`. */
DEV_INLINE void group_end_if(bool ends, float *group, float *total)
{
	const uint32_t mask = -(uint32_t)ends;
	const uint4 v = vec_round(group);

	vec_add(total, make_uint4(v.x & mask, v.y & mask, v.z & mask, v.w & mask), false, 1);
	UNROLL
	for (uint32_t i = 0; i < 8; i++)
		group[i] = float_of(bits_of(group[i]) & ~mask);
}

/* A piece of one sum, as a thread sees it. */
struct run {
	const struct operand *operands;
	uint32_t count;
	char *to;
	bool passing; /* to the caller, and not to be cached */
	uint32_t bytes, nth;
	bool whole; /* a constant: the piece is not short, so no access needs a test */
};

DEV_INLINE int32_t run_left(struct run r, uint32_t at)
{
	return r.whole ? INT32_MAX : r.bytes - at;
}

DEV_INLINE uint32_t run_at(struct run r, enum access how, uint32_t vecs)
{
	return how == NARROW ? (r.nth * LANES + lane()) * access_bytes(how) : piece_at(r.nth, vecs);
}

DEV_INLINE void run_store(struct run r, enum access how, const uint4 *v, uint32_t vecs)
{
	const uint32_t at = run_at(r, how, vecs);

	if (how != PASSING || r.passing)
		vecs_store(how, v, vecs, r.to + at, run_left(r, at));
	else
		vecs_store(KEPT, v, vecs, r.to + at, run_left(r, at));
}

/* A plain sum of one operand or two. All but `r` are constants, here and below. */
DEV_INLINE void sum_of_pair(struct run r, uint32_t count, uint32_t vecs)
{
	const uint32_t at = piece_at(r.nth, vecs);
	uint4 v[PIECE_VECS];

	UNROLL
	for (uint32_t t = 0; t < count; t++)
		vecs_load(PASSING, v + t * vecs, vecs, r.operands[t].row + at, run_left(r, at));
	UNROLL
	for (uint32_t u = 0; u < vecs; u++) {
		v[u] = vec_add_bf16(v[u], {});
		if (count > 1)
			v[u] = vec_add_bf16(v[u], v[vecs + u]);
	}
	run_store(r, PASSING, v, vecs);
}

/* Operands in flight. Their table is read once, since that too queues behind the rows. */
struct flight {
	uint4 v[SUM_LOADS];
	float weight[SHORT_OPERANDS];
	uint32_t ends; /* two bits for each */
};

DEV_INLINE void flight_load(struct flight *f, struct run r, enum access how, uint32_t first,
			    uint32_t most, uint32_t vecs)
{
	const uint32_t at = run_at(r, how, vecs);

	f->ends = 0;
	UNROLL
	for (uint32_t t = 0; t < most; t++) {
		const struct operand operand = r.operands[first + t];

		vecs_load(how, f->v + t * vecs, vecs, operand.row + at,
			  first + t < r.count ? r.bytes - at : 0);
		f->weight[t] = t >= 2 || first + t < r.count ? operand.weight : 0;
		f->ends |= operand.ends << 2 * t;
	}
}

/* Up to `most` operands, of which none is rounded with others before the end. */
DEV_INLINE void sum_of_flat(struct run r, bool weighted, uint32_t most, uint32_t vecs)
{
	struct flight f;

	flight_load(&f, r, PASSING, 0, most, vecs);
	UNROLL
	for (uint32_t u = 0; u < vecs; u += SHORT_VECS) {
		const uint32_t at_once = MIN(vecs - u, (uint32_t)SHORT_VECS);
		float total[SHORT_VECS][8] = {};

		UNROLL
		for (uint32_t t = 0; t < most && (t < 2 || t < r.count); t++) {
			UNROLL
			for (uint32_t n = 0; n < at_once; n++)
				vec_add(total[n], f.v[t * vecs + u + n], weighted, f.weight[t]);
		}
		UNROLL
		for (uint32_t n = 0; n < at_once; n++) {
			const uint4 sum = vec_round(total[n]);

			f.v[u + n] = weighted ? vec_add_bf16(sum, {}) : sum;
		}
	}
	run_store(r, PASSING, f.v, vecs);
}

/* What a thread has added up of one vector. */
struct running {
	float inner[8], group[8], total[8];
};

/* Adds the u-th vector of each operand in flight, of which `left` may count. */
DEV_INLINE void groups_add(struct running *sums, const struct flight *f, uint32_t left,
			   uint32_t most, uint32_t vecs, uint32_t u, bool nested)
{
	UNROLL
	for (uint32_t t = 0; t < most && t < left; t++) {
		const uint32_t ends = f->ends >> 2 * t & (ENDS_GROUP | ENDS_INNER);

		vec_add(nested ? sums->inner : sums->group, f->v[t * vecs + u], true, f->weight[t]);
		if (nested)
			group_end_if(ends, sums->inner, sums->group);
		group_end_if(ends & ENDS_GROUP, sums->group, sums->total);
	}
}

/* Up to GROUPED_OPERANDS. It adds a vector at a time, so the sums take few registers. */
DEV_INLINE void sum_of_groups(struct run r)
{
	struct flight f;

	flight_load(&f, r, PASSING, 0, GROUPED_OPERANDS, SHORT_VECS);
	UNROLL
	for (uint32_t u = 0; u < SHORT_VECS; u++) {
		struct running sums = {};

		groups_add(&sums, &f, r.count, GROUPED_OPERANDS, SHORT_VECS, u, false);
		f.v[u] = vec_round(sums.total);
	}
	run_store(r, PASSING, f.v, SHORT_VECS);
}

/* A piece of one vector, of any operands, `most` at a time. */
DEV_INLINE void sum_of_any(struct run r, enum access how, uint32_t most, bool nested)
{
	struct running sums = {};

	ROLLED
	for (uint32_t first = 0; first < r.count; first += most) {
		struct flight f;

		flight_load(&f, r, how, first, most, 1);
		groups_add(&sums, &f, r.count - first, most, 1, 0, nested);
	}

	const uint4 sum = vec_round(sums.total);

	run_store(r, how, &sum, 1);
}

/* The fewer operands a row has, the longer its pieces are, so that as many loads are in flight. */
DEV_INLINE uint32_t sum_vecs(struct sum sum)
{
	uint32_t vecs = sum.count > 2 ? 4 : PIECE_VECS / 2;

	if (sum.count == 1 && sum.kind == SUM_PLAIN)
		vecs = PIECE_VECS;
	if (!sum.count | (sum.count > 4) | (sum.kind == SUM_GROUPED))
		vecs = SHORT_VECS;
	return vecs;
}

DEV_INLINE void short_run_sum(struct run r, enum sum_kind kind)
{
	if (RARELY(r.count > (kind == SUM_GROUPED ? GROUPED_OPERANDS : SHORT_OPERANDS))) {
		const uint32_t first = r.nth * SHORT_VECS;

		ROLLED
		for (r.nth = first; r.nth < first + SHORT_VECS; r.nth++)
			sum_of_any(r, PASSING, SHORT_OPERANDS, false);
	} else if (kind == SUM_GROUPED) {
		sum_of_groups(r);
	} else if (r.count <= 2) {
		sum_of_flat(r, true, 2, SHORT_VECS);
	} else if (kind == SUM_PLAIN) {
		sum_of_flat(r, false, SHORT_OPERANDS, SHORT_VECS);
	} else {
		sum_of_flat(r, true, SHORT_OPERANDS, SHORT_VECS);
	}
}

DEV_INLINE void run_sum(struct run r, enum sum_kind kind, uint32_t vecs, bool are_whole)
{
	struct run whole = r;

	whole.whole = true;
	if (vecs == SHORT_VECS)
		short_run_sum(r, kind);
	else if (vecs == PIECE_VECS && are_whole)
		sum_of_pair(whole, 1, PIECE_VECS);
	else if (vecs == PIECE_VECS / 2 && kind == SUM_PLAIN && are_whole)
		sum_of_pair(whole, 2, PIECE_VECS / 2);
	else if (vecs == PIECE_VECS)
		sum_of_pair(r, 1, PIECE_VECS);
	else if (vecs == PIECE_VECS / 2 && kind == SUM_PLAIN)
		sum_of_pair(r, 2, PIECE_VECS / 2);
	else if (vecs == PIECE_VECS / 2)
		sum_of_flat(r, true, 2, PIECE_VECS / 2);
	else if (kind == SUM_PLAIN)
		sum_of_flat(r, false, 4, 4);
	else
		sum_of_flat(r, true, 4, 4);
}

DEV_INLINE struct run run_of(struct flow f, const struct operand *operands, struct sum sum,
			     uint32_t nth)
{
	return {operands + sum.first,	       sum.count, sum.to,
		(f.uncached & TO_CALLER) != 0, f.bytes,	  nth};
}

/* What a lane knows of its row's sum. It is one word, which from_lane() can fetch. */
union lane_sum {
	struct {
		uint32_t operands_at : 18; /* in shared memory */
		uint32_t count : 6, kind : 2, vecs : 5, passing : 1;
	};
	uint32_t word;
};

/*
 * The warps take the pieces in turn. If rows are many their pieces differ, and a vote finds each.
 */
DEV_NOINLINE void rows_sum_aligned(struct flow f, uint32_t operands_at, uint32_t sums_at,
				   struct share share)
{
	const struct sum *sums = (struct sum *)__cvta_shared_to_generic(sums_at);
	const struct sum sum = sums[MIN(lane(), MAX(f.rows, 1) - 1)];
	const uint32_t vecs = rows_are_many(f) ? sum_vecs(sum) : SHORT_VECS;
	const union lane_sum own = {{operands_at + sum.first * (uint32_t)sizeof(struct operand),
				     sum.count, sum.kind, sum.to ? vecs : 0,
				     (f.uncached & TO_CALLER) != 0}};
	uint32_t end = (lane() + 1) * DIV_UP(f.bytes, SHORT_VECS * WARP_BYTES);

	if (RARELY(rows_are_many(f)))
		end = warp_sum_through(
			sum.to ? small_quotient(DIV_UP(f.bytes, WARP_BYTES) + vecs - 1, vecs) : 0);
	if (lane() >= f.rows)
		end = 0;
	ROLLED
	for (uint32_t unit = warp() * share.of + share.nth;; unit += WARPS * share.of) {
		const uint32_t pending = warp_bits(end > unit), i = lowest_bit(pending);
		union lane_sum its;

		if (!pending)
			return;
		its.word = from_lane(own.word, i);
		if (its.vecs)
			run_sum({(struct operand *)__cvta_shared_to_generic(its.operands_at),
				 its.count, sums[i].to, its.passing != 0, f.bytes,
				 unit - from_lane(end, i - 1)},
				(enum sum_kind)its.kind, its.vecs, pieces_are_whole(f));
	}
}

/* Sums of any kind, a vector at a time. */
DEV_INLINE void rows_sum_any(struct flow f, const struct operand *operands, const struct sum *sums,
			     struct share share, enum access how, uint32_t most, bool nested)
{
	thread_for (i, 0, f.rows) {
		ROLLED
		for (uint32_t nth = warp() * share.of + share.nth;
		     sums[i].to && nth * LANES * access_bytes(how) < f.bytes;
		     nth += WARPS * share.of)
			sum_of_any(run_of(f, operands, sums[i], nth), how, most, nested);
	}
}

DEV_INLINE void rows_sum(struct flow f, const struct operand *operands, const struct sum *sums,
			 struct share share)
{
	/*
	 * Only this shows the compiler that warps make the call in step. Without it, it gives every
	 * load and store there two more instructions, which wait for each other.
	 */
	coop_sync();
	if (IN_CONVERTING(needs_converting(f, sums)))
		rows_sum_converting(f, __cvta_generic_to_shared(operands),
				    __cvta_generic_to_shared(sums), share);
	else if (!HAS_LONG_CHAIN && f.is_urgent &&
		 f.bytes <= share.of * COOP_THREADS * access_bytes(NARROW))
		rows_sum_any(f, operands, sums, share, NARROW, DIRECT_OPERANDS, true);
	else if (BUILD != BUILD_CONVERTING && f.is_nested)
		rows_sum_any(f, operands, sums, share, PASSING, DIRECT_OPERANDS, true);
	else if (BUILD != BUILD_CONVERTING && f.is_urgent)
		rows_sum_any(f, operands, sums, share, PASSING, DIRECT_OPERANDS, false);
	else
		rows_sum_aligned(f, __cvta_generic_to_shared(operands),
				 __cvta_generic_to_shared(sums), share);
}

#endif
