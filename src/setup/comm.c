/* SPDX-License-Identifier: MIT */
#include "setup/steps.h"
#include "util/clock.h"
#include "util/error.h"
#include <stdlib.h>

struct comm *comm_new(const struct ferry_opts *opts, const struct settings *settings)
{
	struct comm *c = calloc(1, sizeof(*c));

	if (!c)
		return NULL;
	c->files = NO_WINDOW_FILES;
	c->config.opts = *opts;
	c->config.opts.capacity = OR_DEFAULT(opts->capacity, opts->ranks);
	c->config.opts.timeout_ms = (uint32_t)settings->number[SET_TIMEOUT_MS];
	c->config.opts.sms = (uint32_t)settings->number[SET_SMS];
	c->config.settings = *settings;
	if (!opts->secret)
		return c;
	c->seal = seal_from(opts->secret);
	c->charter = calloc(1, sizeof(*c->charter));
	if (c->charter)
		return c;
	free(c);
	return NULL;
}

static int device_open(const struct config *config, struct device **out)
{
	const struct ferry_opts *o = &config->opts;
	enum build least = BUILD_PLAIN;
	int err;

	if (o->device == FERRY_DEVICE_CPU)
		return cpu_open(o->sms, out);
	if (o->masks)
		least = BUILD_MASKED;
	else if (config_wants_profile(config))
		least = BUILD_PROFILED;
	err = gpu_open(o->device, least, out);
	if (err == -ENODEV && o->device == FERRY_DEVICE_AUTO)
		return cpu_open(o->sms, out);
	return err;
}

int comm_device_open(struct comm *c)
{
	int err = settings_open_log(&c->config.settings, c->config.opts.rank, &c->config.log);

	if (err)
		return err;
	settings_report(&c->config.settings, &c->config.log);
	err = opts_check(&c->config.opts);
	if (!err)
		err = device_open(&c->config, &c->device);
	if (!err)
		peer_info_fill(&c->config, c->device, &c->info);
	return err;
}

int comm_rails_survey(struct comm *c)
{
	const int err =
		c->map.links ? rails_survey(&c->rails, &c->config, c->device, &c->placement) : 0;

	c->device->nics_on_switch = c->rails.claim.nearness == NEAR_SWITCH;
	return err;
}

int comm_windows_plan(struct comm *c)
{
	const struct window_request request = {
		.budget_bytes = c->config.settings.number[SET_WINDOW_BYTES],
		.max_tokens = c->config.opts.max_tokens,
		.hidden = c->config.opts.hidden,
		.topk = c->config.opts.topk,
		.granule_bytes = c->device->granule_bytes,
		.rails = c->rails.count,
		.direct = c->rails.direct,
		.signals = c->config.opts.signals,
	};

	return window_plan_make(&c->map, request, &c->windows.plan);
}

static bool arrays_lie_on_host(const struct comm *c)
{
	const bool nics_need_them = c->config.opts.signals && c->rails.count;

	return !device_is_gpu(c->device) || (nics_need_them && !c->rails.direct);
}

int comm_publish(struct comm *c)
{
	const struct ferry_opts *o = &c->config.opts;
	int err = 0;

	c->dev.timeout_ns = o->timeout_ms * NS_PER_MS;
	c->dev.signals = o->signals;
	c->dev.traps = (uint16_t)o->traps;
	c->dev.trap_turn = (uint16_t)c->placement.gpu_turn;
	heap_init(&c->heap, c->device, &c->map, arrays_lie_on_host(c));
	c->dev.arrays_step = c->heap.step;
	/* A caller may take its struct ferry_device before it has any array. */
	if (o->signals)
		err = heap_reserve(&c->heap);
	if (err)
		return err;
	return windows_publish(&c->windows, &c->map, &c->present, c->device, &c->dev);
}

int comm_net_open(struct comm *c)
{
	return net_open(&c->net, &c->config, &c->map, &c->rails, &c->windows, c->device,
			c->hosts[c->map.rank].life);
}

int comm_error_for_user(int err)
{
	if (err == -ENODIRECT || err == -ENOGPUNICS)
		return error_set(ENODEV, "FERRY_GDR is on, but %s", ferry_last_error());
	if (err == -ENOIMMEDIATES)
		return error_set(ENOSYS, "FERRY_SIGNAL is immediate, but %s", ferry_last_error());
	return err;
}

void comm_close(struct comm *c)
{
	if (!c)
		return;
	net_close(&c->net, c->device);
	rails_close(&c->rails);
	heap_release(&c->heap);
	window_files_close(&c->files);
	windows_close(&c->windows, c->device);
	free(c->charter);
	free(c->hosts);
	log_close(&c->config.log);
	free(c);
}
