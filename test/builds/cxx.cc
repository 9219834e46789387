/* SPDX-License-Identifier: MIT */
/* The headers from C++, where three functions hide the structs of the same names. */
#include <ferry_device.cuh>

#include <cstdio>
#include <cstring>
#include <vector>

static int allgather(const void *mine, void *all, size_t bytes, void *)
{
	std::memcpy(all, mine, bytes);
	return 0;
}

int main()
{
	const int64_t ids[] = {0, 1};
	const uint16_t one = 0x3f80, two = 0x4000;
	std::vector<uint16_t> x(8, one), rows(2 * x.size()), sums(x.size());
	alignas(16) static char parts[2][4096];
	ferry_opts opts{};
	ferry_route_t route{};
	ferry_dispatch_t dispatch{};
	ferry_combine_t combine{};
	ferry_group *group = nullptr;

	opts.size = sizeof(opts);
	opts.ranks = 1;
	opts.device = FERRY_DEVICE_CPU;
	opts.allgather = allgather;
	route.size = sizeof(route);
	route.tokens = 1;
	route.experts = route.topk = route.rows = 2;
	route.layout = FERRY_PER_EXPERT;
	route.send_part = parts[0];
	route.recv_part = parts[1];
	dispatch.size = sizeof(dispatch);
	dispatch.flags = FERRY_NEW_ROUTE | FERRY_ZERO_PAD;
	dispatch.ids = ids;
	dispatch.x = x.data();
	combine.size = sizeof(combine);
	combine.hidden = dispatch.hidden = static_cast<uint32_t>(x.size());
	combine.x = dispatch.out = rows.data();
	combine.out = sums.data();
	if (ferry_group_create(&opts, &group) ||
	    ferry_dispatch(group, &route, &dispatch, nullptr, nullptr) ||
	    ferry_combine(group, &route, &combine, nullptr, nullptr)) {
		std::fprintf(stderr, "cxx.cc: %s\n", ferry_last_error());
		return 1;
	}
	ferry_group_destroy(group);
	return sums == std::vector<uint16_t>(x.size(), two) ? 0 : 1;
}
