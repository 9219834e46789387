"""A job in words and table cells, for the terminal and the page alike."""

from __future__ import annotations

from .profiles import Group, Job, Line, total

HEADS = "Operation", "Size", "Ranks", "Calls", "Bytes", "Time", "Each", "Waiting"
HOTTEST = 5


def plain(text: str) -> str:
    """Leaves nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _scaled(n: float, step: int, *units: str) -> str:
    if n >= step and len(units) > 1:
        return _scaled(n / step, step, *units[1:])
    return f"{n:.{0 if n >= 100 or n == int(n) else 1}f} {units[0]}"


def size(n: float) -> str:
    return _scaled(n, 1024, "B", "KiB", "MiB", "GiB", "TiB")


def count(n: float) -> str:
    return _scaled(n, 1000, "", "k", "M", "G", "T").strip()


def duration(ns: float) -> str:
    return _scaled(ns / 1000, 1000, "us", "ms", "s")


def cells(line: Line) -> tuple[str, ...]:
    sums = line.sums
    calls = f"{line.mean('calls'):,.0f}"
    if line.mean("calls") < 1:
        calls = f"{line.mean('calls'):.1g}"
    times = duration(line.mean("ns")), duration(sums["ns"] / sums["calls"])
    if line.untimed:
        times = "untimed", "-"
    return (
        plain(f"{line.source} {line.name}"),
        f"{size(line.from_bytes)}+" if line.from_bytes else "0",
        f"{line.ranks:,}",
        calls,
        size(line.mean("bytes")),
        *times,
        f"{sums['wait_ns'] / max(sums['ns'], 1):.0%}" if line.source == "ferry" else "-",
    )


def title(job: Job) -> str:
    hosts = len({record["host"] for record in job.records})
    running = sum(not record["ended"] for record in job.records)
    return (
        f"{len(job.records)} profile{'s' * (len(job.records) != 1)} from {hosts} "
        f"host{'s' * (hosts != 1)}, over {duration(max(s['elapsed_ns'] for s in job.records))}"
        + (f"; {running} still running, or killed" if running else "")
    )


def means(job: Job) -> str:
    text = "Calls, bytes and time are a rank's mean."
    if job.ranks_in_doubt:
        text += " Threads have no job_rank here, so a process's groups are taken to share ranks."
    return text


def rank_name(group: Group, rank: int) -> str:
    record = group.ranks[rank]
    place = plain(record["host"])
    if record.get("job_rank", rank) != rank:
        place += f", rank {record['job_rank']} of the job"
    return f"rank {rank} ({place})"


def group_name(group: Group) -> str:
    return f"Group {plain(group.name)}, of {group.size} rank{'s' * (group.size != 1)}"


def findings(group: Group) -> list[tuple[str, str]]:
    found = []
    if missing := [str(rank) for rank in range(group.size) if rank not in group.ranks]:
        found.append(("No profile", f"rank {', '.join(missing[:8])}" + "..." * (len(missing) > 8)))
    if late := group.straggler():
        cost = f"the others wait {duration(late[1])} a call longer than it does"
        found.append(("Straggler", f"{rank_name(group, late[0])}: {cost}"))
    elif any(total(record, "calls") for record in group.ranks.values()):
        found.append(("Straggler", "none stands out"))
    if experts := +group.experts():
        mean = sum(experts.values()) / (max(experts) + 1)
        hot = ", ".join(f"{e} ({n / mean:.1f}x)" for e, n in experts.most_common(HOTTEST))
        found.append(("Hottest experts", f"{hot}; the mean is {mean:,.0f} rows"))
    nics = [
        (nic["busy_ns"] / max(record["elapsed_ns"], 1), rank, nic)
        for rank, record in group.ranks.items()
        for nic in record["nics"]
    ]
    if nics:
        busy, rank, nic = max(nics, key=lambda n: n[0])
        use = f"busy {busy:.1%}, {nic['writes']:,} writes, {nic['retries']:,} retries"
        found.append(("Busiest NIC", f"{plain(nic['name'])} of {rank_name(group, rank)}: {use}"))
    return found
