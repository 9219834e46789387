"""Keeps torch.compile from moving, dropping or repeating a collective.

Each rank's compiler goes by that rank's sizes, so only what it cannot see past will hold on all:
data. Every operator takes the receipt of the one before it, as its last argument, and gives its
own last. torch's ordered effects are meant for this, but fail with checkpointing, a memory budget
or sizes that depend on data.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx


def _frame_hook_getter() -> Callable[[], Any]:
    """Before torch 2.8, its own gives away a reference that it does not have, also one to None."""
    borrow = torch._C._dynamo.eval_frame.get_eval_frame_callback
    if torch.__version__ >= "2.8":
        return borrow

    def get() -> Any:
        hook = borrow()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(hook))
        return hook

    torch._dynamo.eval_frame.skip_code(get.__code__)
    return get


#: Not None while torch.compile looks at each function that is called, even from one that it skips.
frame_hook = _frame_hook_getter()


class Anchors(NamedTuple):
    """Inputs of every compiled graph on a device. Their values mean nothing."""

    #: A call reads it and then writes it, so the graph's last call has an effect.
    receipt: Tensor
    #: Its gradient is made of the backward calls' receipts, so each of them has a use.
    tie: Tensor


@functools.cache
def anchors_on(device: torch.device) -> Anchors:
    with torch.inference_mode(False):
        receipt: Any = torch.zeros(1, dtype=torch.int32, device=device)
        tie = torch.zeros(1, dtype=torch.float32, device=device, requires_grad=True)
    # As mark_static_address() does, which is slow to import. CUDA graphs may then write to it.
    receipt._dynamo_static_input_type = "unguarded"
    return Anchors(receipt, tie)


def _calls_fix(joint: fx.Graph, saved: list[fx.Node]) -> None:
    """Saves all that the forward's calls give, and makes a chain of the backward's."""
    receipt = None
    for call in joint.nodes:
        if getattr(call.target, "namespace", None) != "ferry":
            continue
        if call.args[-1] is not None:
            saved += [output for output in call.users if output not in saved]
        else:
            call.update_arg(len(call.args) - 1, receipt)
            receipt = max(call.users, key=lambda output: output.args[1])


@functools.cache
def partitioner_extend() -> None:
    """torch has no hook between its choice of what to save and its split of the joint graph."""
    from torch._functorch import partitioners

    split = partitioners._extract_fwd_bwd_modules

    def fix_and_split(joint: fx.GraphModule, saved: list[fx.Node], *args: Any, **more: Any) -> Any:
        _calls_fix(joint.graph, saved)
        return split(joint, saved, *args, **more)

    vars(partitioners)[split.__name__] = fix_and_split
