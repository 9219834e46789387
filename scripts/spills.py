#!/usr/bin/env python3
"""Usage: scripts/spills.py REPORT...

Fails if a function spills registers, by the reports that ptxas has left beside the fatbins.
"""

import re
import sys
from pathlib import Path

ENTRY = re.compile(r"Compiling entry function '\w+' for '(\w+)'")
PROPERTIES = re.compile(
    r"Function properties for (\S+)\s+(\d+) bytes stack frame, "
    r"(\d+) bytes spill stores, (\d+) bytes spill loads"
)


def problems_of(report: Path) -> list[str]:
    # An entry function's line names the architecture of the functions that follow it.
    _, *parts = ENTRY.split(report.read_text())
    problems = []
    for arch, text in zip(parts[::2], parts[1::2], strict=True):
        functions = PROPERTIES.findall(text)
        if not functions or len(functions) != text.count("Function properties"):
            problems.append(f"{report}: cannot read what ptxas says of {arch}")
        # A stack without spills is an array in local memory, which is as slow.
        problems += [
            f"{report}: on {arch}, {name} has a stack of {stack} bytes, "
            f"and spills {stores} and reloads {loads}"
            for name, stack, stores, loads in functions
            if int(stack) or int(stores) or int(loads)
        ]
    if not parts:
        problems.append(f"{report}: ptxas reports no kernel")
    return problems


def main() -> int:
    if len(sys.argv) < 2:
        print(__doc__, file=sys.stderr)
        return 2
    problems = [problem for name in sys.argv[1:] for problem in problems_of(Path(name))]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
