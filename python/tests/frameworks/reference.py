"""A layer in which expert e multiplies its rows by 1 + e / 16, and what it must give."""

import contextlib
from unittest import mock

import torch

from layer import EXPERTS, LOCAL, to_fp8
from ranks import ON_GPU, RANKS

TOPK, HIDDEN, MOST = 4, 2048, 16
#: The tokens of each rank: full, uneven, and with idle ranks.
BATCHES = (MOST,) * RANKS, (1, 0, 7, 3), (0, 0, 0, 1)


class _OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


@contextlib.contextmanager
def any_device():
    """The frameworks name CUDA outright. For CPU ranks, that name leads to the CPU."""
    if ON_GPU:
        yield
        return
    cuda = {
        "get_device_properties": lambda *_, **__: mock.Mock(multi_processor_count=132),
        "is_current_stream_capturing": lambda: False,
    }
    with _OnCpu(), mock.patch.multiple(torch.cuda, **cuda):
        yield


def gain(ids):
    return torch.where(ids < 0, 0, 1 + ids / EXPERTS)


def own_gains(rank):
    return gain(rank * LOCAL + torch.arange(LOCAL))


def answers(rows, counts, rank):
    """For rows by expert. Spare ones get NaN, which nothing may read."""
    ends = counts.to(rows.device).cumsum(0)
    experts = torch.searchsorted(ends, torch.arange(len(rows)), right=True)
    gains = torch.cat([own_gains(rank), torch.full((1,), torch.nan)])
    return (rows * gains[experts, None]).to(rows.dtype)


def quantised(x, *_, **__):
    """In place of a framework's CUDA kernel."""
    return to_fp8(x)


def dequantised(rows, scales):
    if scales is None:
        return rows.float()
    if scales.dtype == torch.int32:
        scales = 2.0 ** (scales.contiguous().view(torch.uint8).float() - 127)
    return rows.float() * scales.repeat_interleave(128, -1)


class Batch:
    def __init__(self, rank, tokens, trains=False, dtype=torch.bfloat16):
        """A server marks its padding with ids of -1."""
        torch.manual_seed(100 * rank + tokens)
        self.x = torch.randn(tokens, HIDDEN).to(dtype).requires_grad_(trains)
        self.logits = torch.randn(tokens, EXPERTS).requires_grad_(trains)
        self.route()
        if tokens > 2 and not trains:
            self.ids[-1] = -1

    def route(self):
        scores, self.ids = self.logits.topk(TOPK)
        self.weights = scores.softmax(1)

    def wanted(self):
        return self.x.float() * (self.weights * gain(self.ids)).sum(1, keepdim=True)

    def check(self, y, fp8=False):
        torch.testing.assert_close(y.float(), self.wanted(), rtol=0.08 if fp8 else 0.02, atol=0.01)

    def check_gradients(self, y):
        self.check(y)
        given, inputs = torch.randn_like(y), (self.x, self.logits)
        wanted = torch.autograd.grad(self.wanted(), inputs, given.float(), retain_graph=True)
        for got, want in zip(torch.autograd.grad(y, inputs, given), wanted, strict=True):
            assert (got - want).float().norm() <= 2**-5 * want.float().norm()
