"""The packages as other programs meet them."""

import importlib
import json
import os
import sys

import pytest

from commands import TOP, TORCHRUN, run
from ranks import ON_GPU

slow = pytest.mark.skipif(not (ON_GPU or os.environ.get("TEST_LONG")), reason="takes --long")


def test_every_import_path_that_callers_use():
    for module, names in {
        "deep_ep": "Buffer Config EventOverlap topk_idx_t ElasticBuffer EPHandle EventHandle "
        "__version__ get_physical_domain_size get_logical_domain_size EPBuffer HybridEPBuffer",
        "deep_ep_v25": "EPBuffer EPHandle EventOverlap __version__",
        "nixl_ep": "Buffer EventOverlap topk_idx_t",
        "hybrid_ep_cpp": "HybridEpConfigInstance",
        "deep_ep.hybrid_ep_buffer": "HybridEPBuffer indices_to_map",
        "deep_ep.buffers.ep": "EPBuffer EPHandle",
        "deep_ep_cpp": "Config EventHandle is_sm90_compiled get_low_latency_rdma_size_hint",
        "deep_ep._C": "Config EventHandle topk_idx_t",
        "deep_ep.buffer": "Buffer",
        "deep_ep.buffers.legacy": "Buffer",
        "deep_ep.buffers.elastic": "ElasticBuffer EPHandle",
        "deep_ep.utils": "EventHandle EventOverlap",
        "deep_ep.utils.event": "EventHandle EventOverlap",
    }.items():
        assert set(names.split()) <= set(vars(importlib.import_module(module)))


def test_the_hints_add_up_to_the_window(monkeypatch):
    import deep_ep

    monkeypatch.setenv("FERRY_WINDOW_BYTES", "64M")
    for ranks in 8, 9, 256:
        near = deep_ep.Config().get_nvl_buffer_size_hint(14336, ranks)
        far = deep_ep.Config().get_rdma_buffer_size_hint(14336, ranks)
        assert near + far == 64 << 20 and (far == 0) == (ranks <= 8)


def test_a_hint_stands_for_its_shape_and_covers_its_window():
    import deep_ep
    from deep_ep.buffers.hints import hinted

    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 256, 256)
    assert hinted(size) == (128, 7168) and size > 697 << 20
    assert hinted(size + 1) == (0, 0)


def test_an_events_hook_fires_once():
    from deep_ep import EventHandle, EventOverlap

    event, fired = EventOverlap(EventHandle()), []
    event.register_hook_after_wait(lambda: fired.append(True))
    event.current_stream_wait()
    with event(release_handle=True):
        pass
    assert fired == [True] and event.event is None
    with pytest.raises(RuntimeError, match="not asynchronous"):
        event.current_stream_wait()


MPI_PROGRAM = """
import torch, deep_ep, ferry
from mpi4py import MPI

rank = MPI.COMM_WORLD.Get_rank()
assert deep_ep.Buffer(None, comm=MPI.COMM_WORLD).rank == rank
group = ferry.Group(MPI.COMM_WORLD, "cpu", ranks_per_node=1)
got = ferry.dispatch(group, torch.full((1, 4), rank), torch.tensor([[1 - rank]]), experts=2)
print(got.x.tolist() == [[1 - rank] * 4], group.stats().provider)
"""


def test_a_group_may_come_from_mpi4py_and_be_left_to_the_exit():
    done = run(TOP / "scripts/launch", "2", sys.executable, "-c", MPI_PROGRAM)
    assert (done.stdout.count("True"), done.stdout.count("tcp")) == (2, 2)


@slow
def test_training_follows_the_allgather_dispatcher():
    ranks = 4 if ON_GPU else 2
    sizes = [] if ON_GPU else "--steps 25 --batch 8 --context 32 --hidden 64 --rate 0.01".split()
    nodes, losses = {"FERRY_RANKS_PER_NODE": str(ranks // 2)}, []
    for dispatcher in "ferry", "allgather":
        program = TOP / "examples/train_moe.py", "--json", "--dispatcher", dispatcher, *sizes
        done = run(*TORCHRUN, f"--nproc-per-node={ranks}", *program, **nodes)
        printed = done.stdout.splitlines()[-1]
        print(printed)
        losses.append(json.loads(printed)["losses"])
    assert losses[0][-1] < 0.65 * losses[0][0]
    assert max(abs(a - b) / b for a, b in zip(*losses, strict=True)) < 2**-6


@slow
def test_the_yardstick_times_each_case_and_notices_a_wrong_result(tmp_path):
    cases = ["quantising", "expert", "rank", "prefill"]
    sizes = "--tokens=3", "--hidden=128", "--sms=2"
    done = run(*TORCHRUN, "--nproc-per-node=2", TOP / "perf/step_time.py", *cases, *sizes)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["case"], line["ranks"]) for line in lines] == [(case, 2) for case in cases]
    assert all(line["round_trip_us"] > 0 for line in lines)

    spoilt = tmp_path / "spoilt.py"
    spoilt.write_text(
        f"import sys; sys.path.append({str(TOP / 'perf')!r}); import step_time as s\n"
        "s.Quantising.factors = s.Case.factors; s.main()"
    )
    with pytest.raises(AssertionError, match="wrong result"):
        run(*TORCHRUN, spoilt, "quantising", *sizes)
