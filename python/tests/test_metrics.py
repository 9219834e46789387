"""ferry-metrics, on live groups, as Prometheus's own parser reads it."""

import http.client
import os
import subprocess
import tempfile
import time

import pytest
import torch
import torch.distributed as dist
from prometheus_client.parser import text_string_to_metric_families

import ferry
from commands import run, tool
from ferry_tools import metrics
from layer import EXPERTS, LOCAL, Layer
from ranks import ON_GPU, on_ranks

METRICS = tool("metrics")


def samples_in(text, **labels):
    """By name, and then by the values of any other labels."""
    found = {}
    for family in text_string_to_metric_families(text):
        assert family.documentation and family.type in ("counter", "gauge")
        for sample in family.samples:
            if labels.items() <= sample.labels.items():
                rest = [value for key, value in sample.labels.items() if key not in labels]
                assert (key := (sample.name.removeprefix("ferry_"), *rest)) not in found
                found[key] = sample.value
    return found


def soon(read):
    for _ in range(100):
        if found := read():
            return found
        time.sleep(0.1)
    raise AssertionError("it did not show")


def own_status(**wanted):
    def read():
        own = [each for each in metrics._ranks() if each["pid"] == os.getpid()]
        return next((each for each in own if wanted.items() <= each.items()), None)

    return soon(read)


@on_ranks()
def test_counters_and_masks_are_the_groups_own(rank):
    layer = Layer(rank)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRY_PROFILE", folder)
        with ferry.Group(masks=True) as group:
            got = ferry.dispatch(group, layer.x, layer.ids, experts=EXPERTS)
            ferry.combine(got.x, got)
            if ON_GPU:
                torch.cuda.synchronize()
            dist.barrier()
            group.mask(rank ^ 1)
            own = {"group": own_status(masked=str(rank ^ 1))["group"], "rank": str(rank)}

            def read():
                found = samples_in(run(*METRICS).stdout, **own)
                return ("calls_total", "combine") in found and found

            found = soon(read)
            assert found["masked", str(rank ^ 1)] == found["masked_ranks",] == 1
            assert found["failed",] == 0 and found["calls_total", "combine"] == 1
            assert 0 < found["wire_bytes_total",] <= group.stats().wire_bytes
            experts = range(rank * LOCAL, (rank + 1) * LOCAL)
            assert [found["expert_rows_total", str(e)] for e in experts] == layer.counts
            dist.barrier()


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


@on_ranks()
def test_the_probe_names_a_rank_once_its_group_has_failed(rank):
    me = f"process {os.getpid()}: "
    with subprocess.Popen([*METRICS, "--port=0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().split(":")[-1].partition("/")[0])
            with ferry.Group() as group:
                assert me not in get(port, "/health")[1]
                dist.barrier()
                group.abort()
                own = {"group": own_status(state="failed")["group"], "rank": str(rank)}
                status, text = get(port, "/health")
                assert status == 503 and me in text and "abort" in text
                assert me in run(*METRICS, "--probe", status=1).stdout
                assert samples_in(get(port, "/metrics")[1], **own)["failed",] == 1
                assert get(port, "/")[0] == 404
                assert "cannot listen" in run(*METRICS, f"--port={port}", status=2).stderr
        finally:
            server.terminate()


def test_the_probe_passes_healthy_ranks_and_misses_none(monkeypatch, capsys):
    ranks = [
        {"rank": 0, "pid": 5, "state": "waiting"},
        {"rank": 1, "pid": 6, "state": "not waiting"},
    ]
    monkeypatch.setattr(metrics, "_ranks", lambda: ranks)
    assert [metrics.main(["--probe", f"--ranks={n}"]) for n in (2, 3)] == [0, 1]
    ranks[1]["state"] = "stopped"
    assert metrics.main(["--probe"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "there are 2 live ranks here, and not 3",
        "rank 1, process 6: it shows no sign of life",
    ]


def test_a_nics_name_stays_text(monkeypatch):
    name = 'a"} 1\n\\n'
    monkeypatch.setattr(metrics, "_samples", lambda _: [("nic_bytes_total", {"nic": name}, 2)])
    assert samples_in(metrics.exposition(None)) == {("nic_bytes_total", name): 2}
