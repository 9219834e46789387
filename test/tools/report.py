#!/usr/bin/env python3
"""From the build folder: ferry_report on profiles of format 1, good and bad."""

import json
import os
import subprocess
import tempfile
import unittest
from html.parser import HTMLParser
from pathlib import Path

TOOL = Path("ferry_report").resolve()
MARKUP = "<script>alert(1)</script><img src=x>&\"'"
# As release 0.1.0 wrote them, without any optional field.
FIRST_FILES = (
    """\
{"ferry_profile": 1, "source": "ferry", "began": 1798551496, "elapsed_ns": 17035324,
"ended": true, "pid": 9548, "host": "vm",
"group": "9666a89e59b57327", "rank": 0, "ranks": 2, "first_expert": 0,
"operations": [
{"name": "dispatch", "from_bytes": 512, "calls": 4, "bytes": 2048, "ns": 412855, "wait_ns": 382738},
{"name": "combine", "from_bytes": 512, "calls": 4, "bytes": 2048, "ns": 399268, "wait_ns": 368653}],
"peer_rows": [12, 12],
"peer_bytes": [1536, 1536],
"expert_rows": [12, 16],
"nics": [
{"name": "lo", "writes": 24, "bytes": 6912, "retries": 0, "busy_ns": 179365}]}
""",
    """\
{"ferry_profile": 1, "source": "ferry", "began": 1798551496, "elapsed_ns": 17057145,
"ended": true, "pid": 9549, "host": "vm",
"group": "9666a89e59b57327", "rank": 1, "ranks": 2, "first_expert": 2,
"operations": [
{"name": "dispatch", "from_bytes": 512, "calls": 4, "bytes": 2048, "ns": 410981, "wait_ns": 382006},
{"name": "combine", "from_bytes": 512, "calls": 4, "bytes": 2048, "ns": 401212, "wait_ns": 370225}],
"peer_rows": [16, 12],
"peer_bytes": [2048, 1536],
"expert_rows": [20, 16],
"nics": [
{"name": "lo", "writes": 24, "bytes": 6784, "retries": 0, "busy_ns": 189066}]}
""",
    """\
{"ferry_profile": 1, "source": "nccl", "began": 1798551496, "elapsed_ns": 25885769,
"ended": true, "pid": 9497, "host": "vm",
"rank": 0, "ranks": 0,
"operations": [
{"name": "SendRecv", "from_bytes": 1024, "calls": 1, "bytes": 1200, "ns": 77, "wait_ns": 0},
{"name": "AllGather", "from_bytes": 1024, "calls": 1, "bytes": 1200, "ns": 77, "wait_ns": 0}]}
""",
)


def operation(name, ns, wait_ns=0):
    return dict(name=name, from_bytes=4096, calls=10, bytes=51200, ns=ns, wait_ns=wait_ns)


def record(rank, ranks=4, late=2, **changes):
    wait_ns = 10_000 if rank == late else 900_000
    return {
        "ferry_profile": 1,
        "source": "ferry",
        "began": 1,
        "elapsed_ns": 10**9,
        "ended": True,
        "pid": 1,
        "host": f"node{rank // 2}",
        "group": "abc",
        "rank": rank,
        "ranks": ranks,
        "first_expert": 2 * rank,
        "operations": [operation("dispatch", 100_000 + wait_ns, wait_ns)],
        "peer_rows": [5] * ranks,
        "peer_bytes": [500] * ranks,
        "expert_rows": [10, 90 if rank == 1 else 10],
        "nics": [dict(name="cxi0", writes=7, bytes=9, retries=rank, busy_ns=rank * 10**8)],
    } | changes


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


class Report(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder, self.page = Path(scratch.name, "in"), Path(scratch.name, "ferry_report.html")
        self.folder.mkdir()

    def report(self, *records, status=0):
        for i, one in enumerate(records):
            (self.folder / f"{i}.json").write_text(json.dumps(one))
        done = subprocess.run(
            [TOOL, "--html", self.folder], cwd=self.page.parent, capture_output=True, text=True
        )
        self.assertEqual(done.returncode, status, done.stderr)
        self.assertNotIn("Traceback", done.stderr)
        return " ".join(done.stdout.split()), done.stderr

    def test_ranks_are_merged_beside_nccl(self):
        nccl = record(0, source="nccl", operations=[operation("AllGather", 5_000_000)])
        text, errors = self.report(*map(record, range(4)), nccl)
        self.assertEqual(errors, "")
        self.assertIn("ferry dispatch 4 KiB+ 4 10 50 KiB 778 us 77.8 us 87%", text)
        self.assertIn("nccl AllGather 4 KiB+ 1 10 50 KiB 5 ms 500 us -", text)
        self.assertIn("Straggler: rank 2 (node1): the others wait 89 us a call", text)
        self.assertIn("Hottest experts: 3 (4.5x)", text)
        self.assertIn("Busiest NIC: cxi0 of rank 3 (node1): busy 30.0%, 7 writes, 3 retries", text)
        for title in "Traffic", "Expert load", "Wait by rank", "Time by size":
            self.assertIn(title, Page(self.page).text)

    def test_files_without_optional_fields_open_whole(self):
        for i, text in enumerate(FIRST_FILES):
            (self.folder / f"{i}.json").write_text(text)
        text, errors = self.report()
        self.assertEqual(errors, "")
        self.assertIn("ferry dispatch 512 B+ 2 4 2 KiB 412 us 103 us 93%", text)
        self.assertIn("nccl AllGather 1 KiB+ 1 1 1.2 KiB 0.1 us 0.1 us -", text)
        self.assertIn("Hottest experts: 2 (1.2x)", text)
        self.assertIn("Busiest NIC: lo of rank 1 (vm)", text)
        self.assertRegex(text, "Not seen: symmetric.*copy-engine.*broadcasts")

    def test_what_nccl_hides_is_named_by_its_version(self):
        kinds = "symmetric", "copy-engine", "broadcasts", "one-sided", "device API", "single rank"
        for version, unseen, untimed in (
            (4, {"symmetric", "single rank"}, set()),
            (5, {"copy-engine", "device API", "single rank"}, {"symmetric"}),
            *((later, set(kinds[3:]), set(kinds[:3])) for later in (6, 7, 8)),
        ):
            text, _ = self.report(record(0, source="nccl", nccl_interface=version))
            for shown in text, Page(self.page).text:
                first, _, second = shown.split("Not seen")[1].partition("Counted, but untimed")
                self.assertEqual({kind for kind in kinds if kind in first}, unseen)
                self.assertEqual({kind for kind in kinds if kind in second}, untimed)
                self.assertNotIn("Times dropped", shown)
        self.assertNotIn("NCCL", self.report(record(0))[0] + Page(self.page).text)

    def test_untimed_calls_stay_out_of_the_times(self):
        calls = {"operations": [operation("AllGather", 5_000_000)]}
        calls["untimed"] = [operation("AllGather", 0)]
        text, _ = self.report(
            record(0, source="nccl", nccl_interface=7, times_dropped=True, **calls)
        )
        self.assertIn("nccl AllGather 4 KiB+ 1 10 50 KiB 5 ms 500 us -", text)
        self.assertIn("nccl AllGather 4 KiB+ 1 10 50 KiB untimed - -", text)
        for shown in text, Page(self.page).text:
            self.assertRegex(shown, "Times dropped.*NCCL_ALLGATHERV_ENABLE=0")

    def assert_ranks(self, records, ranks, calls, doubt=False):
        """Each file has 10 dispatches of 100 us."""
        for old in self.folder.iterdir():
            old.unlink()
        same = {"operations": [operation("dispatch", 1_000_000)]}
        text, errors = self.report(*(one | same for one in records))
        self.assertEqual(errors, "")
        time = f"{calls // 10} ms" if calls >= 10 else f"{calls * 100} us"
        cells = f"{ranks} {calls} {calls * 5} KiB {time} 100 us"
        self.assertIn(f"dispatch 4 KiB+ {cells}", text)
        self.assertIn(cells.replace(" ", ""), Page(self.page).text.replace(" ", ""))
        self.assertEqual("taken to share ranks" in text, doubt)
        self.assertEqual("taken to share ranks" in Page(self.page).text, doubt)

    def test_a_rank_counts_once_however_many_groups_it_has(self):
        buffers = [record(r, group=g, pid=r) for g in "ab" for r in range(4)]
        self.assert_ranks(buffers, 4, 20)
        subgroups = [record(r % 2, 2, group=f"g{r // 2}", pid=r) for r in range(4)]
        self.assert_ranks(subgroups, 4, 10)
        self.assert_ranks([one | {"host": "h"} for one in buffers + subgroups], 4, 30)

    def test_ranks_that_are_threads_count_apart(self):
        self.assert_ranks([record(r, host="h") for r in range(4)], 4, 10)
        buffers = [record(r, group=g, host="h") for g in "ab" for r in range(4)]
        self.assert_ranks(buffers, 4, 20, doubt=True)
        self.assert_ranks([one | {"job_rank": one["rank"]} for one in buffers], 4, 20)
        self.assert_ranks(
            [record(r % 2, 2, group=f"g{r // 2}", job_rank=r) for r in range(4)], 4, 10
        )
        self.assert_ranks([record(0, source="nccl", local_ranks=2)], 2, 5)

    def test_a_call_of_one_thread_is_not_rounded_away(self):
        once = operation("Reduce", 4000) | {"calls": 1}
        text, _ = self.report(record(0, source="nccl", local_ranks=4, operations=[once]))
        self.assertIn("nccl Reduce 4 KiB+ 4 0.2 12.5 KiB 1 us 4 us", text)

    def test_a_restarted_rank_counts_once(self):
        lives = [record(r, group=f"g{n}", pid=n + r, job_rank=r) for n in (0, 4) for r in range(4)]
        self.assert_ranks(lives, 4, 20)
        unnamed = [record(one["rank"], group=f"x{one['group']}", pid=one["pid"]) for one in lives]
        self.assert_ranks(lives + unnamed, 4, 40)

    def test_a_straggler_has_its_rank_in_the_job(self):
        text, _ = self.report(*(record(rank, job_rank=rank + 4) for rank in range(4)))
        self.assertIn("Straggler: rank 2 (node1, rank 6 of the job)", text)

    def test_even_ranks_have_no_straggler_and_a_missing_one_is_named(self):
        text, _ = self.report(*(record(rank, late=None) for rank in (0, 1, 3)))
        self.assertIn("No profile: rank 2 Straggler: none stands out", text)

    def test_bad_files_are_named_and_skipped(self):
        bad = {
            "cut.json": (json.dumps(record(1))[:200], "cut short"),
            "deep.json": ("[" * 100_000, "not JSON"),
            "foreign.json": ('{"rank": 1}', "not a ferry profile"),
            "newer.json": (json.dumps(record(1, ferry_profile=2)), "format is not 1"),
            "typed.json": (json.dumps(record(1, peer_rows=["5"] * 4)), "peer_rows is missing"),
            "wide.json": (json.dumps(record(1) | {"ranks": 10**9}), "out of range"),
            "named.json": (json.dumps(record(1, job_rank=[1])), "job_rank is missing or damaged"),
            "nobody.json": (json.dumps(record(1, local_ranks=0)), "out of range"),
            "twice.json": (json.dumps(record(0)), "another file has rank 0"),
            "huge.json": (" " * (5 << 20), "the limit is 4 MiB"),
        }
        for name, (text, _) in bad.items():
            (self.folder / name).write_text(text)
        os.mkfifo(self.folder / "pipe")
        text, errors = self.report(record(0), record(2))
        self.assertIn("2 profiles", text)
        for name, (_, why) in (bad | {"pipe": ("", "not a file")}).items():
            self.assertRegex(errors, f"skipped {name}: .*{why}")
            self.assertIn(name, Page(self.page).text)

    def test_markup_stays_text(self):
        (self.folder / "<img src=x>").touch()
        names = {"host": MARKUP + "\x1b[2J\ud800", "group": MARKUP}
        text, _ = self.report(*(record(rank, **names) for rank in range(4)))
        page = Page(self.page)
        self.assertIn(f"rank 2 ({MARKUP}", page.text)
        self.assertFalse(page.tags & {"script", "img", "link"} or page.attributes & {"src", "href"})
        self.assertNotIn("\x1b", text)

    def test_a_large_job_makes_a_small_page(self):
        text, _ = self.report(*(record(rank, 1024, late=777) for rank in range(1024)))
        self.assertIn("Straggler: rank 777", text)
        self.assertIn("rank 777 (node388) waited", Page(self.page).text)
        self.assertLess(self.page.stat().st_size, 1 << 20)

    def test_a_group_without_calls_and_a_folder_without_profiles(self):
        self.assertIn("has no profile", self.report(status=1)[1])
        idle = record(0, 1, operations=[], expert_rows=[], peer_bytes=[0], nics=[])
        self.assertIn("Group abc, of 1 rank", self.report(idle)[0])
        self.folder /= "absent"
        self.assertIn("No such file", self.report(status=1)[1])


if __name__ == "__main__":
    unittest.main()
