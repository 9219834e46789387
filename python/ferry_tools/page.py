"""A job as one page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

from . import gaps, words
from .profiles import Group, Job, total

MOST_CELLS, MOST_BARS = 64, 256
STYLE = """
:root { color-scheme: light dark; --move: #2f6fb7; --wait: #e08a1e; --rule: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em;
  overflow-wrap: anywhere }
h1 { margin: 0 } h2 { margin: 1.6em 0 .4em } h3 { margin: 0; font-size: 1em }
p { margin: .2em 0 .6em; opacity: .75 }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2em .6em; text-align: right; white-space: nowrap;
  border-bottom: 1px solid var(--rule) }
th:first-child, td:first-child, th:last-child { text-align: left }
td:last-child { width: 30%; min-width: 8em }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1em 1em; margin: 0 0 1.2em }
dt { font-weight: 600 } dd { margin: 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); gap: 1.5em }
svg { display: block; width: 100% } td svg { height: .9em }
text { font-size: 12px; fill: currentColor }
.move { fill: var(--move) } .wait { fill: var(--wait) } .frame { fill: none; stroke: var(--rule) }
"""
# The plot's area, within a chart of 340 by 270.
LEFT, TOP, WIDTH, HEIGHT = 62, 8, 270, 225


def tag(name: str, *content: Element | str | int, **attributes: object) -> Element:
    """An element of children, or of one text."""
    spelt = {key.rstrip("_").replace("_", "-"): _short(value) for key, value in attributes.items()}
    element = Element(name, spelt)
    for part in content:
        if isinstance(part, Element):
            element.append(part)
        else:
            element.text = str(part)
    return element


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _box(kind: str, hint: str, x: float, y: float, w: float, h: float, **more: object) -> Element:
    return tag("rect", tag("title", hint), class_=kind, x=x, y=y, width=w, height=h, **more)


def _label(text: str | int, x: float, y: float, anchor: str = "middle") -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor)


def _ticks(n: int) -> range:
    return range(0, n, 1 << max((n - 1).bit_length() - 3, 0))


def _chart(title: str, note: str, axis: str, n: int, marks: Iterable[Element]) -> Element:
    bottom = TOP + HEIGHT
    return tag(
        "section",
        tag("h3", title),
        tag("p", note),
        tag(
            "svg",
            tag("rect", class_="frame", x=LEFT, y=TOP, width=WIDTH, height=HEIGHT),
            *marks,
            *(_label(i, LEFT + (i + 0.5) * WIDTH / n, bottom + 15) for i in _ticks(n)),
            _label(axis, LEFT + WIDTH / 2, bottom + 32),
            viewBox="0 0 340 270",
            role="img",
            aria_label=title,
        ),
    )


def _bars(bars: Sequence[tuple[float, float, str]], top: str) -> Iterable[Element]:
    """A bar is its lower and upper parts and a hint. Where they are many, the odd one shows."""
    most = max(low + high for low, high, _ in bars) or 1
    run = -(-len(bars) // MOST_BARS)
    for first in range(0, len(bars), run):
        some = bars[first : first + run]
        low, high, hint = max(some, key=lambda bar: (-bar[1], bar[0]))
        width = WIDTH * len(some) / len(bars)
        x, y = LEFT + WIDTH * first / len(bars), float(TOP + HEIGHT)
        gap = width * 0.1 * (width > 4)
        for kind, part in ("move", low), ("wait", high):
            y -= HEIGHT * part / most
            if part:
                yield _box(kind, hint, x + gap, y, width - 2 * gap, HEIGHT * part / most)
    yield _label(top, LEFT - 5, TOP + 9, "end")
    yield _label(0, LEFT - 5, TOP + HEIGHT, "end")


def _traffic(group: Group) -> Element:
    n, run = group.size, -(-group.size // MOST_CELLS)
    cells = [[0] * -(-n // run) for _ in range(0, n, run)]
    for to, record in group.ranks.items():
        for source, sent in enumerate(record["peer_bytes"]):
            cells[source // run][to // run] += sent
    most, width, height = max(map(max, cells)), WIDTH / len(cells), HEIGHT / len(cells)
    marks = [_label(i, LEFT - 5, TOP + (i + 0.5) * HEIGHT / n + 4, "end") for i in _ticks(n)]
    marks.append(tag("text", "from rank", transform="translate(18 150) rotate(-90)"))
    for i, row in enumerate(cells):
        for j, sent in enumerate(row):
            hint = f"{i * run} to {j * run}: {words.size(sent)}"
            place = LEFT + j * width, TOP + i * height, width, height
            marks += [_box("move", hint, *place, opacity=sent / most)] if sent else []
    each = f", in blocks of {run} ranks" if run > 1 else ""
    note = f"Dispatched{each}: {words.size(min(map(min, cells)))} to {words.size(most)}"
    return _chart("Traffic", note, "to rank", n, marks)


def _experts(group: Group) -> Element:
    rows = group.experts()
    bars = [(rows[e], 0, f"expert {e}: {rows[e]:,}") for e in range(max(rows, default=0) + 1)]
    top = words.count(max(rows.values(), default=0))
    return _chart("Expert load", "Rows that each expert got", "expert", len(bars), _bars(bars, top))


def _waits(group: Group) -> Element:
    bars = [(0, 0, "")] * group.size
    for rank, record in group.ranks.items():
        ns, wait = total(record, "ns"), min(total(record, "wait_ns"), total(record, "ns"))
        hint = f"waited {words.duration(wait)} of {words.duration(ns)}"
        bars[rank] = ns - wait, wait, f"{words.rank_name(group, rank)} {hint}"
    top = words.duration(max(low + high for low, high, _ in bars))
    note = "Moving is blue, and waiting orange"
    return _chart("Wait by rank", note, "rank", group.size, _bars(bars, top))


def _times(job: Job) -> Element:
    most = max((line.mean("ns") for line in job.lines), default=0) or 1
    rows = [tag("tr", *(tag("th", head) for head in (*words.HEADS, "Moving and waiting")))]
    for line in job.lines:
        whole, wait = (100 * line.mean(k) / most for k in ("ns", "wait_ns"))
        move = max(whole - wait, 0.0)
        parts = _box("move", "moving", 0, 0, move, 1), _box("wait", "waiting", move, 0, wait, 1)
        bar = tag("svg", *parts, viewBox="0 0 100 1", preserveAspectRatio="none")
        rows.append(tag("tr", *(tag("td", cell) for cell in words.cells(line)), tag("td", bar)))
    return tag("div", tag("table", *rows), class_="wide")


def _findings(findings: Iterable[tuple[str, str]]) -> Element:
    parts = []
    for what, finding in findings:
        parts += [tag("dt", what), tag("dd", finding)]
    return tag("dl", *parts)


def page(job: Job, most_groups: int) -> str:
    body = [tag("h1", "ferry profile"), tag("p", words.title(job)), tag("h2", "Time by size")]
    body += [tag("p", words.means(job)), _times(job)]
    if lacks := gaps.findings(job):
        body += [tag("h2", gaps.TITLE), _findings(lacks)]
    for group in job.groups[:most_groups]:
        body += [tag("h2", words.group_name(group)), _findings(words.findings(group))]
        body.append(tag("div", _traffic(group), _experts(group), _waits(group), class_="charts"))
    if job.skipped:
        files = (tag("li", f"{words.plain(name)}: {why}") for name, why in job.skipped)
        body += [tag("h2", "Skipped files"), tag("ul", *files)]
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("title", "ferry profile"),
        Element("meta", name="viewport", content="width=device-width"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": policy}),
        tag("style", STYLE),
    )
    html = tag("html", head, tag("body", *body), lang="en")
    return f"<!doctype html>{tostring(html, encoding='unicode', method='html')}\n"
