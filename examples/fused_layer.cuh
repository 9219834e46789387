/* SPDX-License-Identifier: MIT */
/*
 * The layer by puts, with no dispatch or combine, and so with all SMs on the experts. Rows travel
 * by columns: the first GEMM adds up each slice as it arrives, and the second sends each slice as
 * it ends. A token goes once to each rank that wants it, and one sum comes back.
 */
#ifndef FUSED_LAYER_CUH
#define FUSED_LAYER_CUH

#include "fused_boxes.cuh"

enum : uint32_t {
	FUSED_THREADS = 512,
	MAKER_WARPS = 13, /* of a block of the second GEMM. The rest are couriers. */
};

#define FUSED_KERNEL(name)                                                                         \
	static __global__ void __launch_bounds__(FUSED_THREADS, 1)                                 \
		name(const __grid_constant__ struct fused f)

/* A warp adds up one slice of a sum, and rounds as a combine does. */
static __device__ inline void slice_add(bf16 *to, const struct terms &terms, const bf16 *from)
{
#pragma unroll 1
	for (uint32_t h = threadIdx.x % 32 * 8; h < SLICE; h += 256) {
		union eight rows[TOPK], out;
		float sums[8] = {};

		for (uint32_t k = 0; k < TOPK; k++)
			if (terms.at[k] != NO_ROW)
				rows[k].bits = *(const uint4 *)(from + terms.at[k] + h);
		for (uint32_t k = 0; k < TOPK; k++)
			for (uint32_t c = 0; terms.at[k] != NO_ROW && c < 8; c++)
				sums[c] += __fmul_rn(terms.weights[k], rows[k].values[c]);
		for (uint32_t c = 0; c < 8; c++)
			out.values[c] = sums[c];
		*(uint4 *)(to + h) = out.bits;
	}
}

/* ---- Out ---- */

/* A warp: how many of the first so many tokens a rank wants. */
static __device__ inline uint32_t tokens_wanted(const struct layer &l, uint32_t rank, uint32_t of)
{
	uint32_t wanted = 0;

#pragma unroll
	for (uint32_t first = 0; first < TOKENS; first += 32) {
		const uint32_t token = first + threadIdx.x % 32;
		bool wants = false;

		for (uint32_t id : l.batch->ids[token])
			wants |= id - rank * l.experts.count < l.experts.count;
		wanted += __popc(__ballot_sync(~0U, wants && token < of));
	}
	return wanted;
}

static __device__ inline void token_pack(const struct fused &f, uint32_t token, uint32_t rank)
{
	const struct batch *b = f.l.batch;
	const uint32_t lane = threadIdx.x % 32, place = tokens_wanted(f.l, rank, token);
	const uint32_t expert = b->ids[token][lane % TOPK] - rank * f.l.experts.count;
	const uint32_t slots = __ballot_sync(~0U, lane < TOPK && expert < f.l.experts.count);
	struct box *box = box_to(f, rank);

	if (token == TOKENS - 1 && !lane)
		box->list.tokens = place + !!slots;
	if (!slots)
		return;
	if (lane < TOPK) {
		box->list.terms[place].at[lane] = slots >> lane & 1 ? expert : NO_ROW;
		box->list.terms[place].weights[lane] = b->weights[token][lane];
	}
	/* A rank's sum is added at the last of its slots. */
	if (slots >> lane & 1) {
		f.homes[token].at[lane] =
			slots >> lane == 1 ? f.in[rank].sums[0][place] - f.in->sums[0][0] : NO_ROW;
		f.homes[token].weights[lane] = 1;
	}
	for (uint32_t first = 8 * lane; first < HIDDEN; first += HIDDEN / 2) {
		uint4 held[HIDDEN / 2 / 256];

		for (uint32_t i = 0; i < HIDDEN / 2 / 256; i++)
			held[i] = *(const uint4 *)&b->x[token][first + 256 * i];
		for (uint32_t i = 0, h = first; i < HIDDEN / 2 / 256; i++, h += 256)
			*(uint4 *)&box->rows[h / SLICE][place][h % SLICE] = held[i];
	}
}

/* One warp has all, so that the slices leave in their order. */
static __device__ inline void rows_put(const struct fused &f)
{
	const uint32_t ranks = f.l.dev.ranks;

	for (uint32_t nth = threadIdx.x % 32; nth < (1 + SLICES) * ranks; nth += 32) {
		const uint32_t rank = rank_after(f, nth), signal = nth / ranks;
		size_t offset = offsetof(struct box, list), bytes = sizeof(box::list);

		if (signal != LIST_SIGNAL) {
			offset = offsetof(struct box, rows) +
				 (signal - ROWS_SIGNALS) * sizeof(*box::rows);
			bytes = f.out[rank].list.tokens * sizeof(**box::rows);
		}
		box_put(f, rank, offset, bytes, signal);
	}
}

FUSED_KERNEL(fused_pack)
{
	for (uint32_t nth = warp_id(); nth < TOKENS * f.l.dev.ranks; nth += warp_count())
		token_pack(f, nth % TOKENS, nth / TOKENS);
	if (!warp_id() && !threadIdx.x)
		f.progress->runs++;
	if (warp_is_last(f.progress->packed, warp_count()))
		rows_put(f);
}

/* ---- The experts ---- */

/* One block gives each choice a row of its expert, in any order. */
FUSED_KERNEL(fused_list)
{
	const struct experts &e = f.l.experts;
	bool ok;

	for (uint32_t expert = threadIdx.x; expert < e.count; expert += blockDim.x)
		e.rows[expert] = 0;
	ok = __syncthreads_and(threadIdx.x >= 32 || all_wait(f, LIST_SIGNAL, f.progress->runs));
	/* After a failure no slice gets ready, so nobody follows the lists. */
	if (threadIdx.x < SLICES)
		f.progress->answered[threadIdx.x] = ok ? FERRY_READY - e.count * (SLICE / SIDE) : 0;
	if (!ok)
		return;
	for (uint32_t nth = threadIdx.x; nth < f.l.dev.ranks * TOKENS; nth += blockDim.x) {
		struct box *box = &f.in[nth / TOKENS];
		const uint32_t place = nth % TOKENS;
		struct terms terms = box->list.terms[place];

		if (place >= box->list.tokens)
			continue;
		for (uint32_t &at : terms.at)
			if (at != NO_ROW)
				at = at * e.stride + atomicAdd(&e.rows[at], 1);
		for (uint32_t &at : terms.at) {
			if (at == NO_ROW)
				continue;
			f.row_at[at] = box->rows[0][place] - f.in->rows[0][0];
			at *= HIDDEN;
		}
		box->list.terms[place] = terms;
	}
}

struct boxed_rows {
	const struct fused &f;
	uint64_t run;

	__device__ bool expert_wait(uint32_t) const
	{
		return true;
	}
	__device__ uint32_t row_at(uint32_t row) const
	{
		return f.row_at[row];
	}
	__device__ const bf16 *slice_wait(uint32_t slice) const
	{
		return all_wait(f, ROWS_SIGNALS + slice, run) ? f.in->rows[slice][0] : NULL;
	}
};

FUSED_KERNEL(fused_up)
{
	experts_up(f.l.experts, boxed_rows{f, f.progress->runs});
}

/* Warp `id` of so many adds up its share of a slice's answers. The last to end sends all. */
static __device__ inline bool slice_send(const struct fused &f, uint32_t slice, uint32_t id,
					 uint32_t warps)
{
	const size_t offset = offsetof(struct box, sums) + slice * sizeof(*box::sums);
	const uint32_t ranks = f.l.dev.ranks;

	if (!ferry_dev_expert_wait(FERRY_WARP, &f.l.dev, &f.progress->answered[slice]))
		return false;
	for (uint32_t nth = id; nth < ranks * TOKENS; nth += warps) {
		const uint32_t rank = nth % ranks, place = nth / ranks;
		const struct terms terms = f.in[rank].list.terms[place];
		bf16 *to = box_to(f, rank)->sums[slice][place];

		if (place < f.in[rank].list.tokens)
			slice_add(to, terms, f.l.experts.answers + slice * SLICE);
	}
	if (!warp_is_last(f.progress->summed[slice], warps))
		return true;
	for (uint32_t nth = threadIdx.x % 32; nth < ranks; nth += 32) {
		const uint32_t rank = rank_after(f, nth);

		box_put(f, rank, offset, f.in[rank].list.tokens * sizeof(**box::sums),
			SUMS_SIGNALS + slice);
	}
	return true;
}

/* Couriers send each slice while the makers are at the next. All help with the last. */
FUSED_KERNEL(fused_down)
{
	const struct experts &e = f.l.experts;
	const uint32_t makers = MAKER_WARPS * gridDim.x;

	for (uint32_t nth = warp_id(); warp_id() < makers && nth < e.count * STRIPS;
	     nth += makers) {
		const uint32_t strip = nth / e.count;

		strip_down(e, nth % e.count, strip);
		ferry_dev_answers_ready(FERRY_WARP, &f.progress->answered[strip * SIDE / SLICE]);
	}
	for (uint32_t slice = warp_id() < makers ? SLICES - 1 : 0; slice < SLICES; slice++) {
		const uint32_t first = slice == SLICES - 1 ? 0 : makers;

		if (!slice_send(f, slice, warp_id() - first, warp_count() - first))
			return;
	}
}

/* ---- Home ---- */

FUSED_KERNEL(fused_sum)
{
	for (uint32_t nth = warp_id(); nth < SLICES * TOKENS; nth += warp_count()) {
		const uint32_t slice = nth / TOKENS, token = nth % TOKENS;
		const struct terms terms = f.homes[token];

		if (!all_wait(f, SUMS_SIGNALS + slice, f.progress->runs))
			return;
		slice_add(&f.l.batch->y[token][slice * SLICE], terms, f.in->sums[slice][0]);
	}
}

/* ---- On the host. Another batch's steps may lie between these four. ---- */

static inline void fused_launch(void (*kernel)(struct fused), const struct fused &f,
				uint32_t blocks)
{
	kernel<<<blocks, FUSED_THREADS, 0, f.on.stream>>>(f);
	CUDA(cudaGetLastError());
}

static inline void fused_send(const struct fused &f)
{
	fused_launch(fused_pack, f, f.on.sms);
}

static inline void fused_receive(const struct fused &f)
{
	fused_launch(fused_list, f, 1);
	fused_launch(fused_up, f, f.on.sms);
}

static inline void fused_answer(const struct fused &f)
{
	fused_launch(fused_down, f, f.on.sms);
}

static inline void fused_finish(const struct fused &f)
{
	fused_launch(fused_sum, f, f.on.sms);
}

static inline void fused_run(const struct fused &f)
{
	fused_send(f);
	fused_receive(f);
	fused_answer(f);
	fused_finish(f);
}

/* Each batch takes FUSED_SIGNALS of the group's signals. The lane's SMs must be free for it. */
static inline struct fused fused_open(const struct layer &l, struct lane on, uint32_t nth_batch)
{
	struct fused f = {l, on, nth_batch * FUSED_SIGNALS};

	must(ferry_array_alloc(l.group, l.dev.ranks * sizeof(struct box), (void **)&f.in), NULL);
	must(ferry_array_alloc(l.group, l.dev.ranks * sizeof(struct box), (void **)&f.out), NULL);
	f.row_at = gpu_array<uint32_t>(ROWS);
	f.homes = gpu_array<struct terms>(TOKENS);
	f.progress = gpu_array<struct progress>(1);
	return f;
}

/* As layer_hash(), and it spoils the boxes' rows and sums too. No rank runs until all have. */
static inline uint64_t fused_hash(const struct fused &f)
{
	const cudaStream_t s = f.on.stream;
	const size_t offset = offsetof(struct box, rows);
	uint64_t hash;

	must(ferry_barrier(f.l.group, s), NULL);
	for (struct box *boxes : {f.in, f.out})
		CUDA(cudaMemset2DAsync((char *)boxes + offset, sizeof(struct box), 0xff,
				       sizeof(struct box) - offset, f.l.dev.ranks, s));
	hash = layer_hash(f.l, s);
	must(ferry_barrier(f.l.group, s), NULL);
	return hash;
}

#endif
