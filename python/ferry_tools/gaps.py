"""What a profile of NCCL lacks. That follows from the version of the interface that NCCL chose."""

from __future__ import annotations

from .profiles import Job

_SYMMETRIC = "symmetric-memory kernels"
_COPY_ENGINE = "copy-engine collectives"
_ONE_SIDED = "one-sided puts and signals"
_DEVICE = "kernels that use NCCL's device API"
_ALONE = "collectives of a single rank"
_REPLAYS = "a graph's replays of untimed kinds"

#: By version: the kinds that NCCL does not report, and those that it gives no time.
#: A file without a version is from a plugin that offered only version 4, to any NCCL.
_KINDS: dict[int | None, tuple[list[str], list[str]]] = {
    None: (
        [_SYMMETRIC, _COPY_ENGINE, "broadcasts (from NCCL 2.29)", _ONE_SIDED, _DEVICE, _ALONE],
        [],
    ),
    4: ([_SYMMETRIC, _ALONE], []),
    5: ([_COPY_ENGINE, _DEVICE, _ALONE, _REPLAYS], [_SYMMETRIC]),
    6: (
        [_ONE_SIDED, _DEVICE, _ALONE, _REPLAYS],
        [_SYMMETRIC, _COPY_ENGINE, "broadcasts (unless NCCL_ALLGATHERV_ENABLE=0)"],
    ),
    7: (
        [_ONE_SIDED, _DEVICE, _ALONE, _REPLAYS],
        [
            f"{_SYMMETRIC} in a graph or behind another in a launch",
            _COPY_ENGINE,
            "broadcasts (unless NCCL_ALLGATHERV_ENABLE=0)",
        ],
    ),
}
_DROPPED = (
    "after a broadcast that NCCL did not time, it gives calls the times of others, so those "
    "calls are untimed. NCCL_ALLGATHERV_ENABLE=0 on all ranks avoids that"
)
TITLE = "What NCCL's profile lacks"


def _kinds(version: int | None) -> tuple[list[str], list[str]]:
    if version is None or version in _KINDS:
        return _KINDS[version]
    return _KINDS[7]


def findings(job: Job) -> list[tuple[str, str]]:
    """Empty only for a job without NCCL's files."""
    records = [record for record in job.records if record["source"] == "nccl"]
    unseen: dict[str, None] = {}
    untimed: dict[str, None] = {}
    for record in records:
        not_reported, not_timed = _kinds(record.get("nccl_interface"))
        unseen |= dict.fromkeys(not_reported)
        untimed |= dict.fromkeys(not_timed)
    found = []
    if unseen:
        found.append(("Not seen", "; ".join(unseen)))
    if untimed:
        found.append(("Counted, but untimed", "; ".join(untimed)))
    if any(record.get("times_dropped") for record in records):
        found.append(("Times dropped", _DROPPED))
    return found
