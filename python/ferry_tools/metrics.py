"""Prints this user's live ranks on this machine, in Prometheus's text format.

It reads what `ferry_info --status` does, so the job needs no setting. Run it in its container.
The exit status is 0 if all is well, 1 if a probe fails, and 2 for bad input.
"""

import argparse
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from . import Refusal, info_of
from .profiles import record_read
from .ranks import Record

#: A name after `ferry_`, labels and a value.
Sample = tuple[str, dict[str, Any], float]

#: A name that ends in `_total` is a counter's, and any other a gauge's.
MEANINGS = {
    "ranks": "The live ranks on this machine.",
    "failed": "1 once the group has failed, or has excluded this rank.",
    "stopped": "1 if the process has shown no sign of life for a second.",
    "wait_seconds": "How long the rank's present wait for another has lasted, or 0.",
    "masked_ranks": "How many ranks this one has masked.",
    "masked": "1 for each peer that this rank has masked.",
    "lapses_total": "How often this rank has masked another unasked.",
    "steps_total": "Calls that have ended on the device.",
    "writes_total": "Writes and messages given to libfabric.",
    "wire_bytes_total": "Their bytes.",
    "calls_total": "Calls, by the profile.",
    "call_bytes_total": "The bytes of the rank's own tokens in them.",
    "call_seconds_total": "Their time on the device.",
    "call_wait_seconds_total": "The part of it spent waiting for another rank.",
    "peer_rows_total": "Tokens that dispatches have brought from a peer.",
    "expert_rows_total": "Slots that have named an expert.",
    "nic_bytes_total": "Bytes given to a NIC.",
    "nic_retries_total": "Writes that found no room at first.",
    "nic_busy_seconds_total": "Time with a write under way.",
}


def _ranks() -> list[Record]:
    groups = info_of("--status")["groups"]
    return [rank | {"group": group["group"]} for group in groups for rank in group["ranks"]]


def _status_samples(rank: Record) -> Iterator[Sample]:
    masked = rank.get("masked", "").split()
    yield "failed", {}, int("error" in rank)
    yield "stopped", {}, int(rank["state"] == "stopped")
    yield "wait_seconds", {}, rank.get("seconds", 0)
    yield "masked_ranks", {}, len(masked)
    yield from (("masked", {"peer": peer}, 1) for peer in masked)
    yield "steps_total", {}, rank["step"]
    for name in "lapses", "writes", "wire_bytes":
        yield f"{name}_total", {}, rank.get(name, 0)


def _profile_samples(profile: Record) -> Iterator[Sample]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for calls in profile["operations"]:
        totals[calls["name"]].update(
            {key: calls[key] for key in ("calls", "bytes", "ns", "wait_ns")}
        )
    for name, total in totals.items():
        labels = {"operation": name}
        yield "calls_total", labels, total["calls"]
        yield "call_bytes_total", labels, total["bytes"]
        yield "call_seconds_total", labels, total["ns"] / 1e9
        yield "call_wait_seconds_total", labels, total["wait_ns"] / 1e9
    for peer, rows in enumerate(profile["peer_rows"]):
        yield "peer_rows_total", {"peer": peer}, rows
    for expert, rows in enumerate(profile["expert_rows"], profile["first_expert"]):
        yield "expert_rows_total", {"expert": expert}, rows
    for rail, nic in enumerate(profile["nics"]):
        labels = {"nic": nic["name"], "rail": str(rail)}
        yield "nic_bytes_total", labels, nic["bytes"]
        yield "nic_retries_total", labels, nic["retries"]
        yield "nic_busy_seconds_total", labels, nic["busy_ns"] / 1e9


def _samples(profiles: Path | None) -> Iterator[Sample]:
    ranks = _ranks()
    yield "ranks", {}, len(ranks)
    for rank in ranks:
        samples = list(_status_samples(rank))
        if profiles and (path := profiles / f"ferry-{rank['group']}-{rank['rank']}.json").exists():
            try:
                samples += _profile_samples(record_read(path))
            except (OSError, ValueError, KeyError) as problem:
                print(f"ferry-metrics: skipped {path}: {problem}", file=sys.stderr)
        own = {"group": rank["group"], "rank": rank["rank"]}
        yield from ((name, own | labels, value) for name, labels, value in samples)


def _label(key: str, value: Any) -> str:
    escaped = str(value).translate({ord("\\"): r"\\", ord('"'): r"\"", ord("\n"): r"\n"})
    return f'{key}="{escaped}"'


def exposition(profiles: Path | None) -> str:
    families = defaultdict(list)
    for name, labels, value in _samples(profiles):
        pairs = ",".join(_label(*pair) for pair in labels.items())
        families[name].append(f"ferry_{name}{{{pairs}}} {value}\n")
    return "".join(
        f"# HELP ferry_{name} {MEANINGS[name]}\n"
        f"# TYPE ferry_{name} {'counter' if name.endswith('_total') else 'gauge'}\n{''.join(lines)}"
        for name, lines in families.items()
    )


def troubles(least_ranks: int) -> list[str]:
    """A long wait is none: it ends by its deadline, in a failure or a mask."""
    ranks, found = _ranks(), []
    for rank in ranks:
        if rank["state"] in ("failed", "stopped"):
            words = rank.get("error", "it shows no sign of life")
            found.append(f"rank {rank['rank']}, process {rank['pid']}: {words}")
    if len(ranks) < least_ranks:
        found.append(f"there are {len(ranks)} live ranks here, and not {least_ranks}")
    return found


def _serve(host: str, port: int, profiles: Path | None, least_ranks: int) -> None:
    def answer(path: str) -> tuple[HTTPStatus, str]:
        if path == "/metrics":
            return HTTPStatus.OK, exposition(profiles)
        if path != "/health":
            return HTTPStatus.NOT_FOUND, "there are /metrics and /health\n"
        found = troubles(least_ranks)
        return HTTPStatus.SERVICE_UNAVAILABLE if found else HTTPStatus.OK, "\n".join([*found, ""])

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, text = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(text.encode(errors="replace"))

        def log_request(self, *_: Any, **__: Any) -> None:
            """A line for each scrape would bury the job's own."""

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except (OSError, OverflowError) as problem:
        raise Refusal(f"cannot listen on {host}:{port}: {problem}") from None
    print(f"ferry-metrics: http://{host}:{server.server_port}/metrics", flush=True)
    with server, suppress(KeyboardInterrupt):
        server.serve_forever()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("ferry-metrics", description=__doc__)
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--probe", action="store_true", help="fail if a rank has failed or stopped")
    job.add_argument("--port", type=int, help="serve /metrics, and the probe as /health")
    parser.add_argument("--host", default="127.0.0.1", help="the address to serve on (127.0.0.1)")
    parser.add_argument("--ranks", type=int, default=0, help="the fewest that a probe accepts (0)")
    parser.add_argument(
        "--profiles",
        type=Path,
        default=os.environ.get("FERRY_PROFILE") or None,
        help="the job's FERRY_PROFILE, for more counters (that variable)",
    )
    options = parser.parse_args(arguments)
    try:
        if options.probe:
            found = troubles(options.ranks)
            print(*found, sep="\n", end="\n" if found else "")
            return 1 if found else 0
        if options.port is None:
            print(exposition(options.profiles), end="")
        else:
            _serve(options.host, options.port, options.profiles, options.ranks)
    except Refusal as refusal:
        print(f"ferry-metrics: {refusal}", file=sys.stderr)
        return 2
    return 0
