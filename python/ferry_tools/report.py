"""Merges the profiles that FERRY_PROFILE=DIR has left, and says where the time went."""

from __future__ import annotations

import argparse
import io
import sys
from pathlib import Path

from . import gaps, page, words
from .profiles import Job, load

MOST_GROUPS = 8
PAGE = Path("ferry_report.html")


def table(job: Job) -> str:
    rows = [words.HEADS, *map(words.cells, job.lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    out = [f"{words.title(job)}. {words.means(job)}", ""]
    for name, *rest in rows:
        out.append("  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
    if lacks := gaps.findings(job):
        out += ["", gaps.TITLE]
        out += [f"  {what}: {finding}" for what, finding in lacks]
    for group in job.groups[:MOST_GROUPS]:
        out += ["", words.group_name(group)]
        out += [f"  {what}: {finding}" for what, finding in words.findings(group)]
    if len(job.groups) > MOST_GROUPS:
        out += ["", f"{len(job.groups) - MOST_GROUPS} more groups took less time."]
    return "\n".join(out)


def main() -> None:
    parser = argparse.ArgumentParser("ferry_report", description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path, nargs="?")
    parser.add_argument(
        "--html",
        metavar="FILE",
        type=Path,
        nargs="?",
        const=PAGE,
        help=f"also write one page with charts ({PAGE})",
    )
    args = parser.parse_args()
    if args.folder is None and args.html in (None, PAGE):
        parser.error("DIR is missing")
    if args.folder is None:
        args.folder, args.html = args.html, PAGE
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        job = load(args.folder)
        for name, why in job.skipped:
            print(f"ferry_report: skipped {words.plain(name)}: {why}", file=sys.stderr)
        if not job.records:
            sys.exit(
                f"ferry_report: {args.folder} has no profile: run with FERRY_PROFILE set to it"
            )
        print(table(job))
        if args.html:
            args.html.write_text(page.page(job, MOST_GROUPS), "utf-8")
            print(f"\nWrote {args.html}")
    except OSError as problem:
        sys.exit(f"ferry_report: {problem.filename}: {problem.strerror}")


if __name__ == "__main__":
    main()
