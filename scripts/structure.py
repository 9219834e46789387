#!/usr/bin/env python3
"""Checks that src/ includes only downwards, and that it keeps to plain statements."""

import re
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"
MOST_CONDITIONALS = 20  # in 1,000 lines

# What each layer may include, besides itself, util/ and ferry.h. CONTRIBUTING.md has the reasons.
BELOW_API = "config proto fabric topo plan proxy setup health profile"
LAYERS = {
    "util": "",
    "config": "",
    "proto": "",
    "topo": "",
    "fabric": "config",
    "plan": "proto",
    "kernel": "proto",
    "cpu": "proto kernel",
    "gpu": "proto kernel",
    "proxy": "proto fabric",
    "setup": "config proto fabric topo plan",
    "health": "proto plan proxy",
    "profile": "config proto fabric",
    "api": BELOW_API,
    "tools": f"{BELOW_API} api check",
}
ON_THE_PUBLIC_HEADER_ALONE = "nccl_ep"


def may_include(layer: str) -> set[str]:
    if layer == ON_THE_PUBLIC_HEADER_ALONE:
        return {layer}
    return {layer, "util", *LAYERS[layer].split()}


def upward_includes(path: Path) -> list[str]:
    layer = path.relative_to(SOURCE).parts[0]
    if layer not in {*LAYERS, ON_THE_PUBLIC_HEADER_ALONE}:
        return [f"{path}: src/{layer} is no layer"]
    folders = {folder.name for folder in [*SOURCE.iterdir(), *SOURCE.parent.iterdir()]} | {".."}
    included = re.findall(r'^\s*#\s*include\s*["<]([^/">]+)/', path.read_text(), re.MULTILINE)
    return [
        f"{path}: {layer} may not include {folder}/"
        for folder in included
        if folder in folders - may_include(layer)
    ]


def conditionals(text: str) -> int:
    comment_or_literal = r"""/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'"""
    return re.sub(comment_or_literal, "", text, flags=re.DOTALL).count("?")


def main() -> int:
    paths = sorted(p for p in SOURCE.rglob("*") if p.suffix in {".c", ".h", ".cu", ".cuh"})
    problems = [problem for path in paths for problem in upward_includes(path)]
    text = "".join(path.read_text() for path in paths)
    density = 1000 * conditionals(text) / text.count("\n")
    print(f"src/ has {density:.1f} conditional expressions in 1,000 lines.")
    if density >= MOST_CONDITIONALS:
        problems.append(f"That must be under {MOST_CONDITIONALS}.")
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
