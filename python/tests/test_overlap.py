"""V1's calls that overlap: on threads, by hooks and events, and in a graph."""

import threading
import weakref

import torch
import torch.distributed as dist

import deep_ep
from buffers import answer_experts, normal_dispatch
from layer import EXPERTS, LOCAL, MOST, Layer, bytes_of, same
from ranks import RANKS, needs_gpu, on_ranks


@on_ranks()
def test_a_backward_pass_may_find_its_buffer_replaced(rank):
    layer = Layer(rank)
    x, ids, _, _, handle, _ = normal_dispatch(deep_ep.Buffer(dist.group.WORLD), layer)
    buffer = deep_ep.Buffer(dist.group.WORLD)
    tail = {"previous_event": buffer.capture(), "async_finish": True}
    grad, _, _, _, _, event = buffer.dispatch(layer.x, handle=handle, **tail)
    event.current_stream_wait()
    same(grad, x)
    same(buffer.combine(grad, handle, layer.gain(ids).float())[1], layer.gains().float())


@on_ranks()
def test_two_threads_take_turns(rank):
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


def masking_buffer():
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
def test_two_calls_are_open_before_and_after_a_recovery(rank):
    buffer, layers = masking_buffer(), [Layer(rank, seed, 512) for seed in (1, 2)]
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
    dist.barrier()  # A rank that has left would stay masked.
    buffer.destroy()


@needs_gpu
@on_ranks()
def test_hooks_and_events_replay_in_a_graph(rank):
    buffer, layers = masking_buffer(), [Layer(rank, seed, 512) for seed in (1, 2)]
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
        eager, *_, event = normal_dispatch(buffer, layers[0], async_finish=True)
        event.current_stream_wait()
        assert len(eager) > 0
        same(x[: len(eager)], eager)
    buffer.destroy()
