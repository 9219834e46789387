"""DeepEP V1's Buffer, and its callers' sequences."""

import functools
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import deep_ep
from layer import EXPERTS, LOCAL, MOST, TOPK, Layer, bytes_of, same, to_fp8
from ranks import RANKS, needs_gpu, on_ranks


@functools.cache
def shared():
    return deep_ep.Buffer(dist.group.WORLD)


def normal_dispatch(buffer, layer, x=None, with_ids=True, **options):
    tail = {k: v for k, v in options.items() if k in ("previous_event", "async_finish")}
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        layer.ids, EXPERTS, **tail
    )
    return buffer.dispatch(
        layer.x if x is None else x,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        **({"topk_idx": layer.ids, "topk_weights": layer.weights} if with_ids else {}),
        **options | ({"previous_event": event} if event.event else {}),
    )


def answer_experts(layer, rows):
    return rows * layer.gain(torch.arange(LOCAL))[:, None, None]


def check_experts(layer, rows, counts, everyones):
    assert counts.tolist() == layer.counts
    for expert, (tokens, _) in enumerate(layer.by_expert):
        same(rows[expert, : len(tokens)], everyones[tokens])


@on_ranks()
def test_the_layout_counts_ranks_nodes_and_experts(rank):
    layer = Layer(rank, tokens=(3000, 0, 7, 513))
    per_rank, per_node, per_expert, in_rank, event = shared().get_dispatch_layout(
        layer.ids, EXPERTS
    )
    same(in_rank, layer.in_rank)
    same(per_rank, layer.in_rank.sum(0).int())
    same(per_node, layer.in_rank.unflatten(1, (2, 2)).any(2).sum(0).int())
    same(per_expert, layer.ids[layer.ids >= 0].bincount(minlength=EXPERTS).int())
    assert event.event is None


@on_ranks({}, {"num_worst_tokens": 100})
def test_a_normal_dispatch_and_combine(rank, **options):
    layer, buffer = Layer(rank), shared()
    n = len(layer.arrivals)
    x, ids, weights, counts, handle, _ = normal_dispatch(
        buffer, layer, expert_alignment=8, **options
    )
    assert len(x) == options.get("num_worst_tokens", n) and (ids[n:] == -1).all()
    assert counts == ([] if options else [(count + 7) // 8 * 8 for count in layer.counts])
    same(x[:n], layer.all_x[layer.arrivals])
    same(ids[:n], layer.local_ids)
    same(weights[:n], layer.local_weights)
    assert len(handle) == 10 and handle[0].shape == layer.in_rank.shape
    assert (
        handle[-4].tolist() == layer.source[layer.arrivals].bincount(minlength=4).cumsum(0).tolist()
    )

    bias = torch.ones_like(layer.x), layer.x
    y, sums, _ = buffer.combine(layer.answer_tokens(x, ids, weights), handle, weights + 1, bias)
    assert torch.equal(y, layer.result() + 1 + layer.x)
    assert torch.equal(sums, layer.weights * (layer.ids >= 0) + layer.in_rank.sum(1, keepdim=True))
    again = buffer.dispatch(-layer.x, handle)
    assert again[1:5] == (None,) * 4
    same(again[0][:n], -x[:n])


@on_ranks()
def test_a_dispatch_needs_no_ids(rank):
    layer = Layer(rank)
    x, ids, weights, counts, handle, _ = normal_dispatch(shared(), layer, with_ids=False)
    assert (ids, weights, counts) == (None, None, layer.counts)
    same(x, layer.all_x[layer.arrivals])
    assert torch.equal(shared().combine(x, handle)[0], layer.x * layer.in_rank.sum(1, keepdim=True))


@on_ranks()
def test_one_node_has_the_short_handle(rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FERRY_RANKS_PER_NODE")
        buffer, layer = deep_ep.Buffer(dist.group.WORLD), Layer(rank)
    assert buffer.get_dispatch_layout(layer.ids, EXPERTS)[1] is None
    prefix, _, _, tokens, in_rank, _ = normal_dispatch(buffer, layer)[4]
    assert prefix[-1, rank] == len(layer.arrivals)
    same(tokens, layer.index[layer.arrivals].int())
    same(in_rank, layer.in_rank)
    buffer.destroy()


@on_ranks(
    {"use_fp8": False},
    {"use_fp8": True, "async_finish": True},
    {"round_scale": True, "return_recv_hook": True},
    {"round_scale": True, "use_ue8m0": True},
)
def test_a_low_latency_dispatch(rank, **options):
    layer, stats = Layer(rank, hidden=512, real=True), torch.ones(LOCAL, dtype=torch.int32)
    got, counts, handle, event, hook = shared().low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, stats, **options
    )
    with event:
        assert (hook is None) != options.get("return_recv_hook", False)
        hook and (hook(), hook())
    assert (stats - 1).tolist() == layer.counts
    rows, scales = to_fp8(layer.all_x, options.get("round_scale"))
    if options.get("use_ue8m0"):
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)
    if options.get("use_fp8", True):
        assert got[1].stride()[1:] == (1, RANKS * MOST) and got[0].dtype == torch.float8_e4m3fn
        check_experts(layer, got[0].view(torch.uint8), counts, rows.view(torch.uint8))
        check_experts(layer, got[1], counts, scales)
    else:
        assert got.shape == (LOCAL, RANKS * MOST, 512)
        check_experts(layer, got, counts, layer.all_x)
    sources, spans, *shape = handle
    assert shape == [MOST, 512, EXPERTS]
    check_experts(layer, sources, counts, layer.index.int())
    for span, (tokens, _) in zip(spans, layer.by_expert, strict=True):
        each = layer.source[tokens].bincount(minlength=RANKS)
        same(span, (each.cumsum(0) - each) * 2**32 + each)


@on_ranks()
def test_a_low_latency_combine_may_send_its_own_buffer(rank):
    layer, buffer = Layer(rank), shared()
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, use_fp8=False
    )
    buffer.get_next_low_latency_combine_buffer(handle)[:] = answer_experts(layer, rows)
    y, _, _ = buffer.low_latency_combine(
        rows, layer.ids, layer.weights, handle, True, zero_copy=True
    )
    same(y, layer.result())


@on_ranks()
def test_the_wait_statistics_name_a_late_rank(rank):
    layer, buffer = Layer(rank), shared()
    costs = torch.zeros(RANKS, dtype=torch.int64), torch.zeros(RANKS, RANKS, dtype=torch.int64)
    dist.barrier()
    time.sleep(rank == 3)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, None, costs[0], use_fp8=False
    )
    assert rank == 3 or (costs[0].argmax() == 3 and costs[0][3] > 3e8)
    time.sleep(rank == 0)
    buffer.low_latency_combine(
        rows, layer.ids, layer.weights, handle, combine_wait_recv_cost_stats=costs[1]
    )
    assert rank == 0 or (costs[1].argmax() == rank * RANKS and costs[1][rank, 0] > 3e8)


@on_ranks()
def test_no_token_goes_to_or_from_a_masked_rank(rank):
    layer, status = Layer(rank), torch.empty(RANKS, dtype=torch.int32)
    buffer = deep_ep.Buffer(dist.group.WORLD, enable_shrink=True)
    buffer.low_latency_update_mask_buffer(2, True)
    buffer.low_latency_query_mask_buffer(status)
    assert status.tolist() == [0, 0, 1, 0]
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(
        layer.x, layer.ids, MOST, EXPERTS, use_fp8=False
    )
    y, _, _ = buffer.low_latency_combine(
        answer_experts(layer, rows), layer.ids, layer.weights, handle
    )
    assert counts.tolist() == [
        int((layer.source[t] != 2).sum()) * (rank != 2) for t, _ in layer.by_expert
    ]
    layer.ids[(layer.ids // LOCAL == 2) | (rank == 2)] = -1
    same(y, layer.result())
    buffer.destroy()


@on_ranks()
def test_megatrons_sequence(rank):
    from deep_ep.utils import EventHandle, EventOverlap

    def buffer_for(hidden_bytes):
        configs = (
            deep_ep.Buffer.get_dispatch_config(RANKS),
            deep_ep.Buffer.get_combine_config(RANKS),
        )
        near = max(config.get_nvl_buffer_size_hint(hidden_bytes, RANKS) for config in configs)
        far = max(config.get_rdma_buffer_size_hint(hidden_bytes, RANKS) for config in configs)
        buffer = deep_ep.Buffer(dist.group.WORLD, near, far)
        assert (buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (near, 0)
        assert buffer.group is dist.group.WORLD and buffer.core.stats().window_bytes <= near
        return buffer

    def tail():
        return {"previous_event": EventOverlap(EventHandle()), "async_finish": True}

    layer, buffer = Layer(rank), buffer_for(512)
    deep_ep.Buffer.set_num_sms(20)
    x, ids, weights, _, handle, event = normal_dispatch(
        buffer, layer, allocate_on_comm_stream=True, **tail()
    )
    event.current_stream_wait()
    y, _, event = buffer.combine(layer.answer_tokens(x, ids, weights), handle, **tail())
    event.current_stream_wait()
    same(y, layer.result())
    # The backward pass may find that the buffer has been replaced.
    buffer = buffer_for(1024)
    grad, _, _, _, _, event = buffer.dispatch(layer.x, handle=handle, **tail())
    event.current_stream_wait()
    _, grads, event = buffer.combine(grad, handle, topk_weights=layer.gain(ids).float(), **tail())
    event.current_stream_wait()
    same(grad, x)
    same(grads, layer.gains().float())


@on_ranks()
def test_vllms_high_throughput_sequence_on_two_threads(rank):
    buffer = deep_ep.Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=1 << 30,
        low_latency_mode=False,
        num_qps_per_rank=10,
        explicitly_destroy=True,
    )
    assert weakref.ref(buffer)() is buffer
    layers, turns, results = (
        [Layer(rank, 1), Layer(rank, 2)],
        [threading.Semaphore(1 - i) for i in (0, 1)],
        {},
    )

    def microbatch(i, layer):
        """The threads take turns, each leaving a call in flight for the other to overlap."""
        with torch.device(buffer.core.device):
            turns[i].acquire()
            x = (layer.x.view(torch.float8_e4m3fn), layer.weights) if i else layer.x
            options = {"previous_event": buffer.capture(), "async_finish": True, "config": None}
            x, ids, weights, _, handle, event = normal_dispatch(buffer, layer, x, **options)
            turns[1 - i].release()
            turns[i].acquire()
            event.event and event.current_stream_wait()
            answers = layer.answer_tokens(x[0].view(torch.bfloat16) if i else x, ids, weights)
            y, _, event = buffer.combine(
                x=answers,
                handle=handle,
                topk_weights=None,
                config=None,
                previous_event=buffer.capture(),
            )
            results[i] = y, event.event
            turns[1 - i].release()

    threads = [
        threading.Thread(target=microbatch, args=each, daemon=True) for each in enumerate(layers)
    ]
    for thread in threads:
        thread.start()
    for i, thread in enumerate(threads):
        thread.join(60)
        same(results[i][0], layers[i].result())
        assert results[i][1] is None
    buffer.destroy()


def vllm_low_latency_buffer():
    return deep_ep.Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=1 << 20,
        num_rdma_bytes=deep_ep.Buffer.get_low_latency_rdma_size_hint(
            num_max_dispatch_tokens_per_rank=MOST, hidden=512, num_ranks=RANKS, num_experts=EXPERTS
        ),
        low_latency_mode=True,
        num_qps_per_rank=LOCAL,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=True,
    )


def two_microbatches(buffer, layers, outs):
    """Two handles are alive, and two calls open."""
    options = {
        "round_scale": True,
        "use_ue8m0": True,
        "async_finish": False,
        "return_recv_hook": True,
    }
    sent = [
        buffer.low_latency_dispatch(each.x, each.ids, MOST, EXPERTS, use_fp8=True, **options)
        for each in layers
    ]
    hooks = []
    for layer, ((rows, scales), _, handle, _, hook), out in zip(layers, sent, outs, strict=True):
        hook()
        powers = bytes_of(scales).int() - 127
        rows = (rows.float() * (2.0**powers).repeat_interleave(128, 2)).bfloat16()
        y, _, hook = buffer.low_latency_combine(
            answer_experts(layer, rows),
            layer.ids,
            layer.weights,
            handle,
            async_finish=False,
            zero_copy=False,
            return_recv_hook=True,
            out=out,
        )
        assert y is out
        hooks.append(hook)
    for hook in hooks:
        hook()


@on_ranks()
def test_vllms_low_latency_sequence_and_recovery(rank):
    buffer, layers = vllm_low_latency_buffer(), [Layer(rank, seed, 512) for seed in (1, 2)]
    status = torch.ones(RANKS, dtype=torch.int32)
    for _ in range(2):
        outs = [torch.empty_like(layer.x) for layer in layers]
        two_microbatches(buffer, layers, outs)
        for layer, out in zip(layers, outs, strict=True):
            same(out, layer.result())
        buffer.low_latency_update_mask_buffer(1, True)
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_query_mask_buffer(status)
        assert not status.any()
    buffer.destroy()


@needs_gpu
@on_ranks()
def test_hooks_and_events_replay_in_a_graph(rank):
    buffer, layers = vllm_low_latency_buffer(), [Layer(rank, seed, 512) for seed in (1, 2)]
    outs, graph = [torch.empty_like(layer.x) for layer in layers], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        two_microbatches(buffer, layers, outs)
        x, ids, weights, _, handle, event = normal_dispatch(
            buffer, layers[0], num_worst_tokens=99, async_finish=True
        )
        event.current_stream_wait()
        y, _, _ = buffer.combine(layers[0].answer_tokens(x, ids, weights), handle)
    for seed in 3, 4:
        for i, layer in enumerate(layers):
            new = Layer(rank, 2 * seed + i, 512)
            layer.x.copy_(new.x), layer.ids.copy_(new.ids), layer.weights.copy_(new.weights)
        graph.replay()
        for layer, out in (*zip(layers, outs, strict=True), (layers[0], y)):
            same(out, layer.result())
        same(normal_dispatch(buffer, layers[0], async_finish=True)[0][:0], x[:0])
    buffer.destroy()


@on_ranks()
def test_sglangs_sequence_switches_modes_on_one_buffer(rank):
    from deep_ep import Buffer, Config

    config = Config(
        **{
            "num_sms": 24,
            "num_max_nvl_chunked_send_tokens": 16,
            "num_max_rdma_chunked_recv_tokens": 128,
        }
    )
    near = config.get_nvl_buffer_size_hint(1024, RANKS)
    far = max(
        config.get_rdma_buffer_size_hint(1024, RANKS),
        Buffer.get_low_latency_rdma_size_hint(1024, 512, RANKS, EXPERTS),
    )
    buffer = Buffer(
        dist.group.WORLD,
        near,
        far,
        low_latency_mode=True,
        num_qps_per_rank=Buffer.num_sms // 2,
        allow_mnnvl=True,
        use_fabric=False,
    )
    assert (buffer.group_size, buffer.low_latency_mode) == (RANKS, True)
    for seed in range(3):
        layer = Layer(rank, seed, 1024)
        rows, scales = to_fp8(layer.all_x, pow2=True)
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)
        packed = (
            layer.own(rows.view(torch.uint8)).view(rows.dtype),
            layer.own(scales).T.contiguous().T,
        )
        options = {"previous_event": Buffer.capture(), "async_finish": True, "config": config}
        x, ids, weights, counts, handle, event = normal_dispatch(
            buffer, layer, packed, expert_alignment=128, allocate_on_comm_stream=True, **options
        )
        event.current_stream_wait()
        assert counts == [128] * LOCAL and x[1].is_contiguous()
        same(x[0].view(torch.uint8), rows.view(torch.uint8)[layer.arrivals])
        same(x[1], scales[layer.arrivals])
        answers = layer.answer_tokens(layer.all_x[layer.arrivals], ids, weights)
        y, _, event = buffer.combine(
            answers,
            handle,
            allocate_on_comm_stream=True,
            **options | {"previous_event": Buffer.capture()},
        )
        event.current_stream_wait()
        same(y, layer.result())

        buffer.clean_low_latency_buffer(MOST, 1024, EXPERTS)
        x, _, handle, event, _ = buffer.low_latency_dispatch(
            layer.x, layer.ids, MOST, EXPERTS, use_fp8=False, async_finish=True
        )
        event.current_stream_wait()
        y, event, _ = buffer.low_latency_combine(
            x=answer_experts(layer, x),
            topk_idx=layer.ids,
            topk_weights=layer.weights,
            handle=handle,
            async_finish=True,
        )
        event.current_stream_wait()
        same(y, layer.result())


def check_refusals(call, good):
    """Spoils each tensor's dtype, shape, strides and device in turn."""
    for name, value in good.items():
        if not isinstance(value, torch.Tensor):
            continue
        spoilt = {"shape": value[None], "device": value.to("meta")}
        spoilt["strides"] = torch.stack([value, value], -1)[..., 0]
        spoilt["dtype"] = value.double()
        if name == "x" and call.__name__ == "dispatch":
            del spoilt["dtype"]  # Its bytes travel as they are.
        if name == "topk_idx" and call.__name__ == "low_latency_combine":
            del spoilt["strides"]  # It is not read.
        for fault, bad in spoilt.items():
            with pytest.raises((TypeError, ValueError), match=f"^{name} .*{fault}"):
                call(**good | {name: bad})
    return call(**good)


@on_ranks()
def test_a_wrong_argument_is_named_and_the_buffer_stays_usable(rank):
    layer, buffer = Layer(rank, tokens=(9, 9, 9, 9)), shared()
    routing = {"topk_idx": layer.ids, "topk_weights": layer.weights}
    per_rank, per_node, per_expert, in_rank, _ = check_refusals(
        buffer.get_dispatch_layout, {"topk_idx": layer.ids, "num_experts": EXPERTS}
    )
    layout = {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_node,
        "num_tokens_per_expert": per_expert,
        "is_token_in_rank": in_rank,
    }
    x, _, weights, _, normal, _ = check_refusals(buffer.dispatch, {"x": layer.x} | routing | layout)
    check_refusals(
        buffer.combine, {"x": x, "handle": normal, "topk_weights": weights, "bias": layer.x}
    )
    sizes = {"num_max_dispatch_tokens_per_rank": 9, "num_experts": EXPERTS, "use_fp8": False}
    stats = {"cumulative_local_expert_recv_stats": torch.zeros(LOCAL, dtype=torch.int32)}
    rows, _, handle, _, _ = check_refusals(
        buffer.low_latency_dispatch, {"x": layer.x, "topk_idx": layer.ids} | sizes | stats
    )
    good = {
        "x": answer_experts(layer, rows),
        "handle": handle,
        "out": torch.empty_like(layer.x),
    } | routing
    same(check_refusals(buffer.low_latency_combine, good)[0], layer.result())
    for words, call in {
        "handle is LowLatencyHandle": lambda: buffer.combine(x, handle),
        "num_experts is 18": lambda: buffer.get_dispatch_layout(layer.ids, 18),
        "previous_event is int": lambda: buffer.combine(x, normal, previous_event=1),
        r"x\[1\], the scales, has shape": lambda: buffer.dispatch(
            (layer.x, layer.weights[1:]), normal
        ),
        "num_max_dispatch_tokens_per_rank is 8": lambda: buffer.low_latency_dispatch(
            layer.x, layer.ids, 8, EXPERTS
        ),
        f"topk_weights .*{TOPK}": lambda: buffer.combine(x, normal, weights[:, :1].contiguous()),
        "enable_shrink": buffer.low_latency_clean_mask_buffer,
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()
