/* SPDX-License-Identifier: MIT */
#include "test/device/script.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

struct coop_thread {
	const struct program *program;
	uint32_t nth;
	pthread_t thread;
};

#if !HAVE_CUDA
int program_kernel_load(void)
{
	return -1;
}

int program_kernel_launch(const struct program *p, void *stream)
{
	(void)p, (void)stream;
	return -1;
}
#endif

static size_t lists_bytes(const struct program *p)
{
	return sizeof(struct step) * p->coops * p->steps;
}

void script_open(struct rank *r, struct script *s, enum ferry_coop coop, uint32_t coops,
		 uint32_t most_steps)
{
	struct program *p = &s->program;

	stream_wait(r->stream);
	rank_meet(r);
	*s = (struct script){r, r->stream ? stream_open(0) : NULL,
			     .program = {.coop = coop, .coops = coops, .steps = most_steps}};
	OK(r, ferry_device_get(r->group, &p->dev));
	CHECK(r, !r->stream || !program_kernel_load(), "the kernel did not load");
	p->lists = stream_alloc(s->stream, lists_bytes(p));
	p->outcomes = stream_alloc(s->stream, sizeof(*p->outcomes) * coops);
	s->lists = host_alloc(lists_bytes(p));
	s->lengths = host_alloc(sizeof(*s->lengths) * coops);
	s->threads = host_alloc(sizeof(*s->threads) * coops);
	rank_meet(r);
}

void script_close(struct script *s)
{
	stream_wait(s->rank->stream);
	rank_meet(s->rank);
	stream_free(s->stream, (void *)s->program.lists);
	stream_free(s->stream, s->program.outcomes);
	stream_close(s->stream);
	free(s->lists);
	free(s->lengths);
	free(s->threads);
	rank_meet(s->rank);
}

void script_add(struct script *s, uint32_t coop, struct step step)
{
	CHECK(s->rank, s->lengths[coop] < s->program.steps, "the script is too long");
	s->lists[(size_t)coop * s->program.steps + s->lengths[coop]++] = step;
}

void script_load(struct script *s)
{
	stream_copy(s->stream, (void *)s->program.lists, s->lists, lists_bytes(&s->program));
	memset(s->lists, 0, lists_bytes(&s->program));
	memset(s->lengths, 0, sizeof(*s->lengths) * s->program.coops);
}

static void *thread_run(void *arg)
{
	const struct coop_thread *t = arg;

	coop_run(t->program, t->nth);
	return NULL;
}

void script_start(struct script *s)
{
	if (s->stream) {
		CHECK(s->rank, !program_kernel_launch(&s->program, s->stream), "no launch");
		return;
	}
	for (uint32_t i = 0; i < s->program.coops; i++) {
		s->threads[i] = (struct coop_thread){&s->program, .nth = i};
		CHECK(s->rank,
		      !pthread_create(&s->threads[i].thread, NULL, thread_run, &s->threads[i]),
		      "no thread");
	}
}

struct outcome script_end(struct script *s)
{
	struct outcome *all = host_alloc(sizeof(*all) * s->program.coops), first = {0, 0};

	stream_wait(s->stream);
	for (uint32_t i = 0; !s->stream && i < s->program.coops; i++)
		pthread_join(s->threads[i].thread, NULL);
	stream_copy(s->stream, all, s->program.outcomes, sizeof(*all) * s->program.coops);
	for (uint32_t i = 0; i < s->program.coops && !first.failed_step && !first.wrong_step; i++)
		first = all[i];
	free(all);
	return first;
}

void script_check(struct script *s, struct outcome outcome)
{
	char text[64];

	OK(s->rank, ferry_group_error(s->rank->group));
	snprintf(text, sizeof(text), "step %u failed, step %u was wrong", outcome.failed_step,
		 outcome.wrong_step);
	CHECK(s->rank, !outcome.failed_step && !outcome.wrong_step, text);
}

void script_run(struct script *s)
{
	script_load(s);
	script_start(s);
	script_check(s, script_end(s));
}

char *array_of_zeros(struct rank *r, size_t bytes)
{
	void *array;

	OK(r, ferry_array_alloc(r->group, bytes, &array));
	stream_fill(r->stream, array, 0, bytes);
	stream_wait(r->stream);
	rank_meet(r);
	return array;
}
