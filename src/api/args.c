/* SPDX-License-Identifier: MIT */
#include "api/args.h"
#include "api/arrays.h"
#include "util/error.h"
#include <inttypes.h>
#include <string.h>

int pointers_check(const struct comm *comm, const struct pointer *pointers, size_t n)
{
	struct device *device = comm->device;

	for (const struct pointer *p = pointers; p < pointers + n; p++) {
		if (p->needed && !p->at)
			return error_set(EINVAL, "%s is NULL", p->name);
		if (!p->at)
			continue;
		if ((uintptr_t)p->at % p->align)
			return error_set(EINVAL, "%s is not aligned to %u bytes", p->name,
					 p->align);
		if (comm->config.settings.number[SET_CHECK_POINTERS] &&
		    !device->ops->reaches(device, p->at))
			return error_set(EINVAL,
					 "%s is %p, which is not in memory that this rank's %s",
					 p->name, p->at,
					 device_is_gpu(device) ? "GPU reaches" : "CPUs reach");
	}
	return 0;
}

int flags_check(uint32_t flags, uint32_t known, const char *call)
{
	if (flags & ~known)
		return error_set(EINVAL, "flags has %#x, which a %s does not take", flags & ~known,
				 call);
	return 0;
}

int width_check(const char *name, uint32_t bytes)
{
	if (bytes && bytes != 4 && bytes != 8)
		return error_set(EINVAL, "%s is %u: expected 4 or 8", name, bytes);
	return 0;
}

int summed_rows_check(uint32_t format, uint32_t hidden)
{
	const struct ferry_format_info *info = ferry_format_info(format);

	if (!hidden)
		return error_set(EINVAL, "hidden is 0");
	if (!info || !info->combines)
		return error_set(EINVAL,
				 "format is %u: expected FERRY_BF16, FERRY_FP16 or FERRY_FP32",
				 format);
	return 0;
}

int rows_describe(struct rows rows, struct array *array, struct call *call)
{
	const uint64_t bytes = (uint64_t)rows.hidden * rows.element_bytes;

	array->rows = (char *)rows.at;
	array->row_step = OR_DEFAULT(rows.stride_bytes, bytes);
	if (array->row_step < bytes || array->row_step % rows.element_bytes)
		return error_set(EINVAL,
				 "%s_stride_bytes is %" PRIu64 ", but rows have %" PRIu64
				 " bytes, in elements of %u",
				 rows.name, rows.stride_bytes, bytes, rows.element_bytes);
	if (((uintptr_t)rows.at | array->row_step | bytes) % 16)
		call->aligned = false;
	return 0;
}

void args_begin(const struct comm *comm, enum call_kind kind, struct kernel_args *args)
{
	static_assert(offsetof(struct dev_comm, arrays) + sizeof(char *) == sizeof(struct dev_comm),
		      "the one field that another thread may change is the last");

	*args = (struct kernel_args){.call.shape[SHAPE_KIND] = kind};
	memcpy(&args->transport.comm, &comm->dev, offsetof(struct dev_comm, arrays));
	args->transport.comm.arrays = arrays_base(comm);
}

void local_schedule(const struct comm *comm, uint32_t coops, struct kernel_args *args)
{
	const struct device *device = comm->device;

	args->schedule.sms = device_is_gpu(device) ? MIN(coops, device->sms) : 1;
	args->schedule.coops = args->schedule.sms;
}

int args_end(const struct comm *comm, struct chunk_request request, struct kernel_args *args)
{
	const struct route *r = &args->route;
	const bool receives = args->call.moves && r->recv_room;
	const uint32_t extent_bytes = MAX(r->extent_bytes, 4);
	const struct pointer pointers[] = {
		{"send_part", r->head, 16, kind_of(args) != CALL_BARRIER},
		{"recv_part", receives ? r->recv_tokens : NULL, 16, receives},
		{"rank_tokens", r->out_rank_tokens, 4, false},
		{"expert_rows", r->out_expert_rows, 4, false},
		{"source_rows", r->out_source_rows, 4, false},
		{"starts", r->out_starts, 4, false},
		{"section_firsts", r->out_firsts, extent_bytes, false},
		{"section_sizes", r->out_sizes, extent_bytes, false},
		{"rows_needed", r->out_needed, extent_bytes, false},
		{"rank_sums", r->out_rank_sums, 4, false},
		{"expert_ends", r->out_expert_ends, 4, false},
		{"expert_totals", r->out_expert_totals, 4, false},
		{"ids_copy", r->out_ids_copy, MAX(r->id_bytes, 4), false},
	};
	int err = pointers_check(comm, pointers, ARRAY_LENGTH(pointers));

	if (err)
		return err;
	request.max_tokens = args->call.shape[SHAPE_MAX_TOKENS];
	return chunking_make(&comm->map, &comm->windows.plan, r, request, &args->row, &args->chunk);
}
