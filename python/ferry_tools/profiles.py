"""Reads a folder of profiles, and merges the ranks. docs/profile.md has the format."""

from __future__ import annotations

import json
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .ranks import Census, Record

FORMAT = 1
MOST_BYTES, MOST_RANKS, MOST_EXPERTS = 1 << 22, 2048, 16384
#: A straggler costs the others at least this share of their time in calls.
NOTABLE = 0.2

_OPERATION = {"name": str} | dict.fromkeys(("from_bytes", "calls", "bytes", "ns", "wait_ns"), int)
_NIC = {"name": str} | dict.fromkeys(("writes", "bytes", "retries", "busy_ns"), int)
_COMMON: dict[str, Any] = {"source": str, "host": str, "ended": bool, "operations": [_OPERATION]}
_COMMON |= dict.fromkeys(("began", "elapsed_ns", "pid", "rank", "ranks"), int)
_GROUP: dict[str, Any] = {"group": str, "first_expert": int, "nics": [_NIC]}
_GROUP |= {key: [int] for key in ("peer_rows", "peer_bytes", "expert_rows")}
_OPTIONAL: dict[str, Any] = {"job_rank": int, "local_ranks": int, "group": str}
_OPTIONAL |= {"nccl_interface": int, "times_dropped": bool, "untimed": [_OPERATION]}


def _check(value: Any, form: Any, name: str) -> None:
    """A form is a type, a list of one form, or a dict of the forms that must be there."""
    fits = type(value) is (form if isinstance(form, type) else type(form))
    if not fits or (form is int and not 0 <= value < 2**64):
        raise ValueError(f"{name} is missing or damaged")
    if isinstance(form, dict):
        for key, inner in form.items():
            _check(value.get(key), inner, key)
    elif isinstance(form, list):
        for item in value:
            _check(item, form[0], name)


def record_read(path: Path) -> Record:
    if not path.is_file():
        raise ValueError("it is not a file")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"it is larger than any profile: the limit is {MOST_BYTES >> 20} MiB")
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError("it is cut short, or is not JSON") from None
    if not isinstance(record, dict) or "ferry_profile" not in record:
        raise ValueError("it is not a ferry profile")
    if record["ferry_profile"] != FORMAT:
        raise ValueError(f"its format is not {FORMAT}: use the ferry_report of its release")
    _check(record, _COMMON, "the profile")
    _check(record, {key: form for key, form in _OPTIONAL.items() if key in record}, "the profile")
    if record.get("local_ranks") == 0:
        raise ValueError("its ranks are out of range")
    if record["source"] == "ferry":
        _check(record, _GROUP, "the profile")
        if not (
            record["rank"] < record["ranks"] <= MOST_RANKS
            and record["ranks"] == len(record["peer_rows"]) == len(record["peer_bytes"])
            and record["first_expert"] + len(record["expert_rows"]) <= MOST_EXPERTS
        ):
            raise ValueError("its ranks or experts are out of range")
    return record


def total(record: Record, key: str) -> int:
    return sum(operation[key] for operation in record["operations"])


@dataclass
class Line:
    """One operation and size range, summed over the ranks."""

    source: str
    name: str
    from_bytes: int
    untimed: bool
    sums: Counter[str] = field(default_factory=Counter)
    #: Those that made such calls, in any of their groups.
    ranks: int = 0

    def mean(self, key: str) -> float:
        return self.sums[key] / self.ranks


@dataclass
class Group:
    name: str
    size: int
    ranks: dict[int, Record] = field(default_factory=dict)

    def experts(self) -> Counter[int]:
        rows: Counter[int] = Counter()
        for record in self.ranks.values():
            rows.update(dict(enumerate(record["expert_rows"], record["first_expert"])))
        return rows

    def straggler(self) -> tuple[int, float] | None:
        """The rank that waits least, since the rest wait for it, and by how many ns a call."""
        ran = {rank: s for rank, s in self.ranks.items() if total(s, "calls")}
        waits = {rank: total(s, "wait_ns") / total(s, "calls") for rank, s in ran.items()}
        if len(waits) < 2:
            return None
        last = min(waits, key=waits.__getitem__)
        others = [rank for rank in ran if rank != last]
        lead = statistics.median(waits[rank] for rank in others) - waits[last]
        each = statistics.median(total(ran[r], "ns") / total(ran[r], "calls") for r in others)
        return (last, lead) if lead > NOTABLE * each else None


@dataclass
class Job:
    records: list[Record] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    #: The names of files, and why.
    skipped: list[tuple[str, str]] = field(default_factory=list)
    ranks_in_doubt: bool = False


def _lines(records: list[Record], census: Census) -> list[Line]:
    lines: dict[tuple[str, str, int, bool], Line] = {}
    makers = defaultdict(list)
    for record in records:
        entries = [(operation, False) for operation in record["operations"]]
        entries += [(operation, True) for operation in record.get("untimed", [])]
        for operation, untimed in entries:
            if not operation["calls"]:
                continue
            key = record["source"], operation["name"], operation["from_bytes"], untimed
            sums = lines.setdefault(key, Line(*key)).sums
            sums.update({k: operation[k] for k in ("calls", "bytes", "ns", "wait_ns")})
            makers[key].append(record)
    for key, line in lines.items():
        line.ranks = census.count(makers[key])
    return [lines[key] for key in sorted(lines)]


def load(folder: Path) -> Job:
    job = Job()
    groups: dict[tuple[str, int], Group] = {}
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") and path.name.endswith(".json.draft"):
            continue
        try:
            record = record_read(path)
            if record["source"] == "ferry":
                name = record["group"], record["ranks"]
                ranks = groups.setdefault(name, Group(*name)).ranks
                if ranks.setdefault(record["rank"], record) is not record:
                    raise ValueError(f"another file has rank {record['rank']} of its group")
        except (OSError, ValueError) as problem:
            job.skipped.append((path.name, getattr(problem, "strerror", None) or str(problem)))
            continue
        job.records.append(record)
    census = Census(job.records)
    job.lines = _lines(job.records, census)
    job.ranks_in_doubt = census.is_in_doubt()
    job.groups = sorted(
        groups.values(), key=lambda g: -sum(total(s, "ns") for s in g.ranks.values())
    )
    return job
