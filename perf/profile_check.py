"""Under torchrun, with FERRY_PROFILE and the plugin: an all-gather dispatcher beside ferry.

Experts are unevenly loaded, and one rank is late on purpose. Each rank compares the plugin's
all-gathers with CUDA's events, and prints a line of JSON.
"""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import ferry

STEPS, TOKENS, HIDDEN, EXPERTS, TOPK, LATE_S = 40, 1024, 2048, 64, 4, 0.002
SAVED_S = 4  # The plugin writes its file more often.


def gather_ns(x: torch.Tensor, ranks: int) -> float:
    everyones, back = x.new_empty(ranks * TOKENS, HIDDEN), torch.empty_like(x)
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(STEPS)]
    # The first call of each kind also connects, on the host.
    dist.all_gather_into_tensor(everyones[:ranks], x[:1])
    dist.reduce_scatter_tensor(back, everyones)
    for before, after in marks:
        before.record()
        dist.all_gather_into_tensor(everyones, x)
        after.record()
        dist.reduce_scatter_tensor(back, everyones)
    assert torch.equal(back, x * ranks)
    return 1e6 * sum(float(before.elapsed_time(after)) for before, after in marks)


def ferry_run(x: torch.Tensor, rank: int) -> None:
    scores = torch.rand(TOKENS, EXPERTS) + 0.25 * torch.arange(EXPERTS).mul(0.37).sin() ** 9
    ids = scores.topk(TOPK).indices.cuda()
    with ferry.Group(sms=16) as group:
        for _ in range(STEPS):
            torch.cuda.synchronize()
            time.sleep(LATE_S * (rank == 2))
            got = ferry.dispatch(group, x, ids, experts=EXPERTS, max_tokens=TOKENS)
            y = ferry.combine(got.x, got)
        assert torch.equal(y, x * TOPK)


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # NCCL takes ranks that share a GPU only as separate hosts.
    os.environ |= {"NCCL_HOSTID": f"ferry-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    x = torch.randint(-3, 4, (TOKENS, HIDDEN), device="cuda").bfloat16()
    events_ns = gather_ns(x, ranks)
    ferry_run(x, rank)
    time.sleep(SAVED_S)
    (path,) = Path(os.environ["FERRY_PROFILE"]).glob(f"nccl-{rank}-{os.getpid()}-*.json")
    (seen,) = (
        calls
        for calls in json.loads(path.read_text())["operations"]
        if (calls["name"], calls["from_bytes"]) == ("AllGather", x.nbytes)
    )
    assert (seen["calls"], seen["bytes"]) == (STEPS, STEPS * x.nbytes), seen
    times = {"plugin_us": seen["ns"] / STEPS / 1e3, "events_us": events_ns / STEPS / 1e3}
    print(json.dumps({"rank": rank, "bytes": x.nbytes} | times) + "\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
