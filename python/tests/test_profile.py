"""The profile, from Python."""

import errno

import pytest
import torch

import ferry
from layer import EXPERTS, LOCAL, Layer
from ranks import ON_GPU, RANKS, on_ranks


@on_ranks()
def test_a_profile_has_exact_calls_bytes_and_rows(rank):
    layer = Layer(rank)
    with ferry.Group(profile=True) as group:
        for _ in range(3):
            got = ferry.dispatch(group, layer.x, layer.ids, layer.weights, experts=EXPERTS)
            ferry.combine(got.x, got)
        if ON_GPU:
            torch.cuda.synchronize()
        profile = group.profile()
    moved = {c.name: (c.calls, c.bytes) for c in profile.operations}
    assert moved == {"route": (3, 0)} | dict.fromkeys(
        ("dispatch", "combine"), (3, 3 * layer.x.nbytes)
    )
    assert (
        profile.peer_rows == (3 * layer.source[layer.arrivals].bincount(minlength=RANKS)).tolist()
    )
    assert profile.expert_rows == {rank * LOCAL + e: 3 * n for e, n in enumerate(layer.counts)}
    assert profile.nics[0].name == "lo" and profile.nics[0].writes > 0


@on_ranks()
def test_a_group_keeps_none_unasked(rank):
    with ferry.Group() as group, pytest.raises(ferry.Error, match="keeps no profile") as raised:
        group.profile()
    assert raised.value.errno == errno.ENOTSUP
