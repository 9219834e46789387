/* SPDX-License-Identifier: MIT */
/* A caller's kernel, for the tests: each coop runs its own steps. Valid as C and as CUDA. */
#ifndef FERRY_TEST_DEVICE_PROGRAM_H
#define FERRY_TEST_DEVICE_PROGRAM_H

#include <ferry_device.cuh>

enum action {
	DO_NOTHING,
	/* ferry's calls, with the step's arguments. */
	DO_PUT,
	DO_WAIT,
	DO_WAIT_NEXT,
	DO_FLUSH,
	DO_BARRIER,
	DO_EXPERT_WAIT,	  /* on the word at `to` */
	DO_ANSWERS_READY, /* the same */
	/* On `bytes` at the place `to`, of the pattern that `value` names. */
	DO_FILL,
	DO_CHECK,
	DO_PEER_FILL, /* by ferry_dev_peer() */
	DO_COPY,      /* from the place `from`, both in this rank's memory */
	DO_SLEEP,     /* for `value` ns */
};

struct step {
	uint32_t action, rank, signal;
	uint32_t again; /* so many more times */
	void *to;
	const void *from;
	uint64_t to_offset, from_offset, bytes, value;
};

/* How a coop's list has ended. Steps count from 1. */
struct outcome {
	uint32_t failed_step, wrong_step;
};

struct program {
	struct ferry_device dev;
	enum ferry_coop coop;
	uint32_t coops, steps;
	const struct step *lists; /* [coops][steps] */
	struct outcome *outcomes; /* [coops] */
};

/* Pattern 0 is zeros. Any other has none, so that a byte which has not come shows. */
FERRY_INLINE uint8_t pattern_byte(uint64_t pattern, uint64_t at)
{
	const uint64_t mixed = (pattern * 0x9e3779b97f4a7c15 + at) * 0xbf58476d1ce4e5b9;

	return pattern ? (uint8_t)(1 + (mixed >> 40) % 255) : 0;
}

FERRY_INLINE bool bytes_step_run(const struct program *p, const struct step *s, uint8_t *to)
{
	const struct ferry_lane lane = ferry_lane_in(p->coop);
	bool is_right = to;

	for (uint64_t i = lane.id; is_right && i < s->bytes; i += lane.of) {
		if (s->action == DO_CHECK)
			is_right = to[s->to_offset + i] == pattern_byte(s->value, i);
		else if (s->action == DO_COPY)
			to[s->to_offset + i] = ((const uint8_t *)s->from)[s->from_offset + i];
		else
			to[s->to_offset + i] = pattern_byte(s->value, i);
	}
	return ferry_coop_all(p->coop, is_right);
}

FERRY_INLINE bool step_run(const struct program *p, const struct step *s, bool *is_right)
{
	const struct ferry_device *dev = &p->dev;

	switch (s->action) {
	case DO_NOTHING:
		return true;
	case DO_PUT:
		return ferry_dev_put(p->coop, dev, s->rank, s->to, s->to_offset, s->from,
				     s->from_offset, s->bytes, s->signal);
	case DO_WAIT:
		return ferry_dev_wait(p->coop, dev, s->rank, s->signal, s->value);
	case DO_WAIT_NEXT:
		return ferry_dev_wait_next(p->coop, dev, s->rank, s->signal, (uint32_t)s->value);
	case DO_FLUSH:
		return ferry_dev_flush(p->coop, dev);
	case DO_BARRIER:
		return ferry_dev_barrier(p->coop, dev, s->signal);
	case DO_EXPERT_WAIT:
		return ferry_dev_expert_wait(p->coop, dev, (uint32_t *)s->to);
	case DO_ANSWERS_READY:
		ferry_dev_answers_ready(p->coop, (uint32_t *)s->to);
		return true;
	case DO_SLEEP:
		for (uint64_t began_ns = ferry_clock_ns(); ferry_clock_ns() - began_ns < s->value;)
			ferry_idle(2000);
		return true;
	case DO_PEER_FILL:
		*is_right = bytes_step_run(p, s, (uint8_t *)ferry_dev_peer(dev, s->rank, s->to));
		return true;
	default:
		*is_right = bytes_step_run(p, s, (uint8_t *)s->to);
		return true;
	}
}

/* It goes on after a wrong byte, so that nobody waits for it in vain. */
FERRY_INLINE void coop_run(const struct program *p, uint32_t nth)
{
	struct outcome outcome = {0, 0};

	for (uint32_t i = 0; i < p->steps && !outcome.failed_step; i++) {
		const struct step s = p->lists[(size_t)nth * p->steps + i];
		bool is_right = true;

		for (uint32_t turn = 0; turn <= s.again && !outcome.failed_step; turn++)
			if (!step_run(p, &s, &is_right))
				outcome.failed_step = i + 1;
		if (!is_right && !outcome.wrong_step)
			outcome.wrong_step = i + 1;
	}
	if (ferry_coop_leads(p->coop))
		p->outcomes[nth] = outcome;
}

#ifdef __cplusplus
extern "C" {
#endif

/* program.cu. Loading the kernel at its first launch could wait for kernels that wait for it. */
int program_kernel_load(void);
int program_kernel_launch(const struct program *p, void *stream);

#ifdef __cplusplus
}
#endif
#endif
