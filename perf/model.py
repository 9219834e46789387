"""Projects decode and prefill to real clusters, from the paced run of scripts/bench.

    python3 perf/model.py RESULTS

Prints Markdown. The figures are a model: none of them was measured on such a cluster.
"""

import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

Line = dict[str, Any]

CALLS = ("dispatch", "combine")
ROW_BYTES = {"dispatch": 7392, "combine": 14336}  # hidden 7168: FP8 with its scales, and BF16
EXPERTS, TOPK, DECODE_TOKENS, PREFILL_TOKENS = 256, 8, 128, 4096
NVLINK_GB_PER_S = 300
CLUSTERS = {"Slingshot": (4, 25), "EFA": (8, 50)}  # GPUs of a node, and GB/s of each GPU's NICs


def load(results: Path, part: str) -> list[Line]:
    """A part's cases, less those whose results were wrong. A part that has not run has none."""
    path = results / f"{part}.jsonl"
    try:
        lines = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as problem:
        sys.exit(f"cannot read {path} as lines of JSON: {problem}")
    return [line for line in lines if line.get("correct", True)]


def hit(parts: int) -> float:
    """The chance that a token has an expert in a given one of so many equal parts."""
    return 1 - math.comb(EXPERTS - EXPERTS // parts, TOPK) / math.comb(EXPERTS, TOPK)


def wire_us(cluster: str, ranks: int, tokens: int, call: str) -> float:
    """For the busiest NIC. What a rank receives is binomial, and this is the expected largest."""
    gpus, gb_per_s = CLUSTERS[cluster]
    nodes = ranks // gpus
    mean = tokens * (nodes - 1) * hit(nodes)
    deviations = statistics.NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))
    rows = mean + deviations * math.sqrt(mean * (1 - hit(nodes)))
    return rows * ROW_BYTES[call] / gb_per_s / 1e3


def links_us(cluster: str, ranks: int, tokens: int, call: str) -> float:
    """The wire or NVLink, whichever is slower. A rank's rows come from its local peers' buffers."""
    rows = tokens * ranks * hit(ranks) * (1 - 1 / CLUSTERS[cluster][0])
    nvlink_us = rows * ROW_BYTES[call] / NVLINK_GB_PER_S / 1e3
    return max(wire_us(cluster, ranks, tokens, call), nvlink_us)


def largest(lines: list[Line], mode: str) -> Line | None:
    usable = [x for x in lines if x["mode"] == mode and x["wire_limit_from"] == "link"]
    return max(usable, key=lambda x: (x["tokens"], x["graph"], -x["late_weights"]), default=None)


def pair(values: dict[str, float], form: str = ",.0f") -> str:
    return "/".join(format(values[call], form) for call in CALLS)


def project(results: Path) -> str:
    lines = load(results, "paced")
    decode, prefill = largest(lines, "decode"), largest(lines, "prefill")
    if not decode or not prefill:
        return f"No model: it needs a decode and a prefill in {results / 'paced.jsonl'}."
    extra = {c: decode[f"{c}_us"] - decode[f"{c}_wire_limit_us"] for c in CALLS}
    route = {"dispatch": prefill["route_us"] or 0.0, "combine": 0.0}
    moving = {c: max(prefill[f"{c}_us"] - route[c], prefill[f"{c}_wire_limit_us"]) for c in CALLS}
    share = {c: prefill[f"{c}_wire_limit_us"] / moving[c] for c in CALLS if moving[c]}
    if min(share.get(c, 0) for c in CALLS) <= 0:
        return "No model: the paced prefill is too small to have a wire limit."
    text = [
        "**A model, not a measurement.** Hidden 7168, top-8 of 256 experts chosen evenly, FP8 out "
        "and BF16 back. Cells are dispatch/combine.",
        "",
        f"- Measured on {decode['ranks']} {decode['device'].upper()} ranks and an emulated link of "
        f"{decode['link_gb_per_s']} GB/s: a decode takes {pair(extra, '.1f')} µs more than the "
        f"wire limit, latency included. A prefill on {prefill['sms']} SMs takes "
        f"{route['dispatch']:.0f} µs for its route, and then {pair(share, '.0%')} of the link.",
        f"- Assumed: those hold at any size and rate, NVLink carries {NVLINK_GB_PER_S} GB/s a GPU "
        "while the NICs work, and the network has no congestion.",
        "",
        "| Cluster | Ranks | Decode's wire limit, µs | Decode, 128 tokens, µs | "
        "Prefill, 4096 tokens, ms |",
        "|-|-|-|-|-|",
    ]
    for cluster, (gpus, gb_per_s) in CLUSTERS.items():
        for ranks in (16, 32, 64, 128, 256):
            small = {c: links_us(cluster, ranks, DECODE_TOKENS, c) for c in CALLS}
            large = {c: links_us(cluster, ranks, PREFILL_TOKENS, c) for c in CALLS}
            cells = [
                f"{cluster}: {gpus} GPUs a node, {gb_per_s} GB/s each" if ranks == 16 else "",
                str(ranks),
                pair({c: wire_us(cluster, ranks, DECODE_TOKENS, c) for c in CALLS}),
                pair({c: small[c] + extra[c] for c in CALLS}),
                pair({c: (route[c] + large[c] / share[c]) / 1e3 for c in CALLS}, ".1f"),
            ]
            text.append(f"| {' | '.join(cells)} |")
    return "\n".join(text)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit("usage: model.py RESULTS, a folder that scripts/bench has written")
    print(project(Path(sys.argv[1])))
