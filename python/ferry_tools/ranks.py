"""Counts the ranks behind files. A rank has a file for each group, and a process one for NCCL."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

Sheet = dict[str, Any]
Process = tuple[str, int]


def _by_process(sheets: Iterable[Sheet]) -> dict[Process, list[Sheet]]:
    processes = defaultdict(list)
    for sheet in sheets:
        processes[sheet["host"], sheet["pid"]].append(sheet)
    return processes


def _job_ranks(sheets: Iterable[Sheet]) -> set[int]:
    return {sheet["job_rank"] for sheet in sheets if "job_rank" in sheet}


def _by_group(sheets: Iterable[Sheet]) -> Counter[str]:
    """The ranks that one process has in each group. They differ, so they are threads."""
    ranks: Counter[str] = Counter()
    for sheet in sheets:
        ranks[sheet.get("group", "")] += sheet.get("local_ranks", 1)
    return ranks


class Census:
    def __init__(self, sheets: Iterable[Sheet]) -> None:
        self._processes = _by_process(sheets)

    def count(self, sheets: Iterable[Sheet]) -> int:
        """Of files from one source. A rank of the job is one rank, even if it was restarted."""
        named: set[int] = set()
        unnamed = 0
        for process, own in _by_process(sheets).items():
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
        for sheets in self._processes.values():
            own = [sheet for sheet in sheets if sheet["source"] == "ferry"]
            groups = _by_group(own)
            threads = max(groups.values(), default=0)
            if len(groups) > 1 and threads > max(len(_job_ranks(own)), 1):
                return True
        return False
