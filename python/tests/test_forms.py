"""A call that repeats a signature skips its checks, and must be none the worse for that."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep
import ferry
from buffers import check_refusals, decode, prefill
from layer import EXPERTS, MOST, Layer, same
from ranks import on_ranks


@on_ranks()
def test_a_call_that_differs_from_a_known_one_is_checked(rank):
    buffer, layer = deep_ep.Buffer(dist.group.WORLD), Layer(rank, tokens=(9, 9, 9, 9))
    good = {"x": layer.x, "topk_idx": layer.ids, "use_fp8": False}
    good |= {"num_max_dispatch_tokens_per_rank": MOST, "num_experts": EXPERTS}
    rows, counts, *_ = buffer.low_latency_dispatch(**good)
    check_refusals(buffer.low_latency_dispatch, good)
    assert len(buffer.core.forms) == 1
    for name, bad in ("num_experts", 16.0), ("num_experts", [16]), ("x", [1]), ("topk_idx", 3):
        with pytest.raises(TypeError, match=f"^{name} is"):
            buffer.low_latency_dispatch(**good | {name: bad})

    most = torch.tensor(9)
    for _ in range(2):
        wide = torch.cat([layer.x] * int(most), 1)[:, :256]
        again = buffer.low_latency_dispatch(wide, layer.ids, most, EXPERTS, use_fp8=False)[0]
        assert again.shape[1] == 4 * most
        same(again[0, : counts[0]], rows[0, : counts[0]])
        most += 1
    for copies in 2, 3:
        wide = torch.cat([layer.x] * copies, 1)[:, :256]
        again = buffer.low_latency_dispatch(**good | {"x": wide})[0]
        same(again[0, : counts[0]], rows[0, : counts[0]])
    buffer.destroy()


@on_ranks()
def test_forms_are_few_and_keep_neither_tensors_nor_groups(rank):
    buffer = deep_ep.Buffer(dist.group.WORLD)
    with mock.patch("ferry._forms.MOST_FORMS", 6):
        for tokens in range(1, 6):
            layer = Layer(rank, tokens=(tokens,) * 4)
            for step in decode, prefill:
                same(step(buffer, layer)[1], layer.result())
                assert 0 < len(buffer.core.forms) <= 6
    ferry.dispatch(buffer.core, layer.x, layer.ids, experts=EXPERTS, rows=99)
    tensors, finalizer = [*map(weakref.ref, (layer.x, layer.ids))], buffer.core._finalize
    gc.disable()
    try:
        del layer
        assert [tensor() for tensor in tensors] == [None, None]
        del buffer
        assert not finalizer.alive
    finally:
        gc.enable()


@on_ranks()
def test_a_call_is_an_operator_only_to_those_who_watch(rank):
    layer, seen = Layer(rank), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.name())
            return operator(*args, **kwargs or {})

    def step():
        got = ferry.dispatch(group, layer.x, layer.ids, layer.weights, experts=EXPERTS)
        return ferry.combine(got.x * layer.gain(got.ids)[:, None], got, weighted=True)

    with ferry.Group() as group, torch.no_grad():
        with mock.patch.multiple("ferry._operators", dispatch=None, combine=None):
            same(step(), layer.result())
        with Watch():
            y = step()
        same(y, layer.result())
    assert [name for name in seen if "ferry" in name] == ["ferry::dispatch", "ferry::combine"]


@on_ranks()
def test_a_compiled_function_may_be_the_first_to_read_a_handles_sums(rank):
    buffer, layer = deep_ep.ElasticBuffer(dist.group.WORLD), Layer(rank)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def read(handle):
        return handle.psum_num_recv_tokens_per_expert + 0, handle.topk_idx + 0

    for _ in range(2):
        ends, ids = read(buffer.dispatch(layer.x, layer.ids, None, None, EXPERTS, MOST)[3])
        assert ends.tolist() == torch.tensor(layer.counts).cumsum(0).tolist()
        same(ids, layer.ids)
    buffer.destroy()
