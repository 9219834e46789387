"""Draws the results of scripts/bench, a plot for each part that has run, and prints its tables."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

Line = dict[str, Any]
Points = dict[str, list[tuple[float, float]]]

CALLS = ("dispatch", "combine")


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


def curves(axes: Axes, points: Points, x_label: str, y_label: str) -> None:
    """A curve whose name is another's and "wire limit" is dashed, in the colour of the other."""
    colours: dict[str, str] = {}
    for name, pairs in points.items():
        stem = name.removesuffix(", wire limit")
        colour = colours.setdefault(stem, f"C{len(colours)}")
        xs, ys = zip(*sorted(pairs), strict=True)
        axes.plot(xs, ys, ".-" if stem == name else "--", color=colour, label=name, linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)


def bars(axes: Axes, values: dict[str, float], label: str) -> None:
    drawn = axes.barh(list(values), list(values.values()))
    axes.bar_label(drawn, fmt="{:,.0f}", padding=2)
    axes.invert_yaxis()
    axes.margins(x=0.4)
    axes.locator_params(axis="x", nbins=3)
    axes.set_xlabel(label)


def sweep(figure: Figure, lines: list[Line]) -> None:
    points: Points = defaultdict(list)
    for x in lines:
        points[f"{x['routing']}, hidden {x['hidden']}"].append((x["tokens"], x["round_trip_us"]))
    figure.suptitle(f"{lines[0]['ranks']} ranks of one node, {lines[0]['sms']} SMs each")
    curves(figure.add_subplot(), points, "tokens of a rank", "round trip, µs")
    for name, pairs in points.items():
        us = dict(pairs)
        for n in (n for n in us if n and 10 * n in us):
            print(f"{name}: {10 * n} tokens take {us[10 * n] / us[n]:.2f} times as long as {n}")


def paced(figure: Figure, lines: list[Line]) -> None:
    points: Points = defaultdict(list)
    for x in lines:
        if not x["wire_limit_us"] or x["late_weights"] or x["against"]:
            continue
        if x["nodes"] != lines[0]["nodes"] or x["combine"] != "bf16":
            continue
        for call in CALLS:
            points[call].append((x["tokens"], x[f"{call}_us"]))
            points[f"{call}, wire limit"].append((x["tokens"], x[f"{call}_wire_limit_us"]))
    x = lines[0]
    figure.suptitle(
        f"Emulated: {x['ranks']} ranks on {x['nodes']} nodes, {x['link_gb_per_s']} GB/s"
    )
    curves(figure.add_subplot(), points, "tokens of a rank", "µs")


def wire(figure: Figure, lines: list[Line]) -> None:
    shares = {
        f"{x['provider']}, {x['ranks']} ranks, {x['tokens']} tokens": 100
        * x["wire_limit_us"]
        / x["round_trip_us"]
        for x in lines
    }
    figure.suptitle("2 nodes, over loopback")
    bars(figure.add_subplot(), shares, "ferry's speed, in % of bare writes'")


def rivals(figure: Figure, lines: list[Line]) -> None:
    figure.suptitle(f"{lines[0]['nodes']} nodes of one rank, over loopback sockets")
    for i, x in enumerate(lines):
        times = {r["name"]: r["round_trip_us"] for r in [{**x, "name": "ferry"}, *x["against"]]}
        bars(figure.add_subplot(1, len(lines), i + 1), times, f"{x['tokens']} tokens, µs")


def scaling(figure: Figure, lines: list[Line]) -> None:
    points: Points = defaultdict(list)
    for x in lines:
        nodes = "one node" if x["nodes"] == 1 else f"nodes of {x['ranks'] // x['nodes']}"
        thousands = sum(x[f"{call}_instructions"] for call in CALLS) / 1e3
        for name, experts in ("256 experts", 256), ("32 experts a rank", 32 * x["ranks"]):
            if x["experts"] == experts:
                points[f"{nodes}, {name}"].append((x["ranks"], thousands))
    figure.suptitle(f"A CPU rank's round trip: {x['tokens']} tokens of hidden {x['hidden']}")
    axes = figure.add_subplot()
    curves(axes, points, "ranks", "thousands of instructions, without waits")
    axes.set(yscale="linear", ylim=(0, 1.1 * max(y for p in points.values() for _, y in p)))


def cluster_rows(lines: list[Line]) -> None:
    """Markdown: a row for each cluster, with its decodes and the prefill's share of the link."""
    rows: dict[str, list[str]] = defaultdict(list)
    for x in lines:
        us, limit = x["round_trip_us"], x["wire_limit_us"]
        cluster = f"{x['nodes']} nodes of {x['ranks'] // x['nodes']}, {x['link_gb_per_s']:g} GB/s"
        if x["combine"] == "fp8":
            cluster += ", FP8 sums"
        decodes = x["mode"] == "decode"
        rows[cluster].append(f"{us:,.0f} ({limit:,.0f})" if decodes else f"{limit / us:.1%}")
    for cluster, cells in rows.items():
        print(f"| {cluster} | {' | '.join(cells)} |")


PLOTS: list[Callable[[Figure, list[Line]], None]] = [sweep, paced, wire, rivals, scaling]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a folder that scripts/bench has written")
    parser.add_argument("--out", type=Path, help="a folder for the plots; default: the same")
    parser.add_argument("--format", choices=["svg", "png"], default="svg")
    args = parser.parse_args()
    if not any(args.results.glob("*.jsonl")):
        parser.error(f"{args.results} has no results")
    out = args.out or args.results
    out.mkdir(parents=True, exist_ok=True)
    # Text stays text, and the same results give the same file.
    matplotlib.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "ferry"})
    for draw in PLOTS:
        if lines := load(args.results, draw.__name__):
            figure = Figure(figsize=(6, 3), layout="constrained")
            draw(figure, lines)
            figure.savefig(out / f"{draw.__name__}.{args.format}", metadata={"Date": None})
    cluster_rows(load(args.results, "cluster"))
    cluster_rows(load(args.results, "sharing"))


if __name__ == "__main__":
    main()
