"""Python's nccl.ep, which has a libnccl_ep of its own. It needs a wheel's ferry-run."""

import os

import torch
from nccl import ep
from nccl.ep.interop.torch import get_nccl_comm_from_group

from ferry_tools import HOME
from layer import EXPERTS, LOCAL
from ranks import RANKS, needs_gpu, on_ranks
from reference import HIDDEN, MOST, TOPK, Batch, answers, own_gains


def test_the_library_is_ferrys():
    assert ep.get_lib_path().parent.samefile(HOME / "lib")


def struct(kind, **tensors):
    return kind(**{name: ep.Tensor(tensor) for name, tensor in tensors.items()})


def low_latency(group, rank, batch, y, stream):
    rows = batch.x.new_zeros(LOCAL, RANKS * MOST, HIDDEN)
    handle = group.create_handle(ep.Layout.EXPERT_MAJOR, ep.Tensor(batch.ids), stream=stream)
    counts = struct(ep.LayoutInfo, expert_counters=torch.zeros(LOCAL, dtype=torch.int32))
    arrays = struct(ep.DispatchInputs, tokens=batch.x), struct(ep.DispatchOutputs, tokens=rows)
    handle.dispatch(*arrays, layout_info=counts, stream=stream)
    rows.copy_(rows * own_gains(rank)[:, None, None])
    sums = struct(ep.CombineOutputs, tokens=y, topk_weights=batch.weights)
    handle.combine(struct(ep.CombineInputs, tokens=rows), sums, stream=stream)
    return handle


def high_throughput(group, rank, batch, y, stream):
    counts = torch.zeros(LOCAL, dtype=torch.int32)
    layout, info = ep.Layout.EXPERT_MAJOR, struct(ep.LayoutInfo, expert_counters=counts)
    handle = group.create_handle(layout, ep.Tensor(batch.ids), layout_info=info, stream=stream)
    rows, weights = batch.x.new_zeros(RANKS * MOST * TOPK, HIDDEN), torch.zeros(RANKS * MOST * TOPK)
    sent = struct(ep.DispatchInputs, tokens=batch.x, topk_weights=batch.weights)
    received = struct(ep.DispatchOutputs, tokens=rows, topk_weights=weights)
    handle.dispatch(sent, received, stream=stream)
    rows = (answers(rows, counts, rank) * weights[:, None]).bfloat16()
    arrays = struct(ep.CombineInputs, tokens=rows), struct(ep.CombineOutputs, tokens=y)
    handle.combine(*arrays, stream=stream)
    return handle


@needs_gpu
@on_ranks({"layer": low_latency}, {"layer": high_throughput})
def test_a_round_trip(rank, layer):
    # NCCL takes ranks that share a GPU only as separate hosts.
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    config = ep.GroupConfig(
        algorithm=ep.Algorithm[layer.__name__.upper()],
        num_experts=EXPERTS,
        max_dispatch_tokens_per_rank=MOST,
        max_recv_tokens_per_rank=RANKS * MOST * (TOPK if layer is high_throughput else 1),
        max_token_bytes=2 * HIDDEN,
        num_topk=TOPK,
    )
    comm = get_nccl_comm_from_group()
    group, batch = ep.Group.create(comm, config), Batch(rank, MOST - rank)
    y = torch.empty_like(batch.x)
    handle = layer(group, rank, batch, y, torch.cuda.current_stream().cuda_stream)
    batch.check(y)
    for made in handle, group, comm:
        made.destroy()
