"""Counts the ranks behind files. A rank has a file for each group, and a process one for NCCL."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

Record = dict[str, Any]
Process = tuple[str, int]


def _by_process(records: Iterable[Record]) -> dict[Process, list[Record]]:
    processes = defaultdict(list)
    for record in records:
        processes[record["host"], record["pid"]].append(record)
    return processes


def _job_ranks(records: Iterable[Record]) -> set[int]:
    return {record["job_rank"] for record in records if "job_rank" in record}


def _by_group(records: Iterable[Record]) -> Counter[str]:
    """The ranks that one process has in each group. They differ, so they are threads."""
    ranks: Counter[str] = Counter()
    for record in records:
        ranks[record.get("group", "")] += record.get("local_ranks", 1)
    return ranks


class Census:
    def __init__(self, records: Iterable[Record]) -> None:
        self._processes = _by_process(records)

    def count(self, records: Iterable[Record]) -> int:
        """Of files from one source. A rank of the job is one rank, even if it was restarted."""
        named: set[int] = set()
        unnamed = 0
        for process, own in _by_process(records).items():
            least = max(_by_group(own).values())
            names = _job_ranks(own)
            in_process = _job_ranks(self._processes[process])
            if len(in_process) == least:
                names = in_process
            named |= names
            unnamed += max(least - len(names), 0)
        return len(named) + unnamed

    def is_in_doubt(self) -> bool:
        """Two groups of a process's threads may have the same ranks, or others."""
        for records in self._processes.values():
            own = [record for record in records if record["source"] == "ferry"]
            groups = _by_group(own)
            threads = max(groups.values(), default=0)
            if len(groups) > 1 and threads > max(len(_job_ranks(own)), 1):
                return True
        return False
