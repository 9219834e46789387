#!/usr/bin/env python3
"""From the build folder: ferry_info as users run it."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

import machines

TOP = Path(__file__).resolve().parents[2]


def run(*args, status=0, launch=(), **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("FERRY_", "STANDIN", "FAKE"))}
    env |= {"FI_PROVIDER_PATH": str(Path(".libs").resolve()), "FERRY_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launch, "./ferry_info", *args],
        env=env | variables,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=200,
        check=False,
    )
    assert done.returncode == status, (done.returncode, done.stdout, done.stderr)
    return done


def on(nics):
    """The variables for the real efa provider on fake NICs, or else for the stand-in."""
    if not nics.startswith("efa-"):
        return {"STANDIN": nics}
    return {
        "FAKE_NIC": nics,
        "LD_PRELOAD": str(Path(".libs/libfake-efa.so").resolve()),
        "FI_EFA_ENABLE_SHM_TRANSFER": "0",
    }


def report(*args, **options):
    return json.loads(run("--json", *args, **options).stdout)


def cpus_of(text):
    spans = [span.split("-") for span in text.split(",")]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


class Scratch(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)


class Plan(unittest.TestCase):
    CLUSTER = ("--plan", "--nodes", "64", "--ranks-per-node", "4")

    def test_a_decode_fits_its_send_half_unless_the_budget_forbids(self):
        found = report(*self.CLUSTER, "--fp8", "--link-gb-per-s", "25")
        self.assertEqual((found["ranks"], found["window_bytes"] >> 20), (256, 697))
        rows = 128 * 63 * (1 - (63 / 64) ** 8)
        for call, row_bytes in zip(found["calls"], (7392, 14336), strict=True):
            self.assertTrue(call["fits_send_half"])
            self.assertAlmostEqual(call["wire_limit_us"], rows * row_bytes / 25e3, delta=0.1)
        found = report(*self.CLUSTER, FERRY_WINDOW_BYTES="256M")
        self.assertLessEqual(found["window_bytes"], 256 << 20)
        self.assertGreater(found["calls"][1]["rounds_after_credit"], 0)

    def test_a_token_has_a_write_for_each_other_node(self):
        found = report(*self.CLUSTER, "--tokens", "1")
        self.assertEqual([call["writes"] for call in found["calls"]], [63, 63])

    def test_bad_questions_are_refused(self):
        for args, words in (
            (["--plan"], "--plan needs --nodes"),
            (["--nodes", "4"], "--nodes needs --plan"),
            (["--plan", "--nodes", "512"], "the limit is 2048 ranks"),
            ([*self.CLUSTER, "--topk", "33"], "expected from 1 to 32"),
            ([*self.CLUSTER, "--link-gb-per-s", "nan"], "--link-gb-per-s nan"),
            ([*self.CLUSTER, "--hidden", "4000000"], "a limit of 16 MiB"),
        ):
            self.assertIn(words, run(*args, status=2).stderr)


class Pairing(Scratch):
    def pair(self, machine, model, **variables):
        """Each GPU's NICs, by their place in the machine. The provider lists them backwards."""
        path = self.folder / "My Machine.xml"
        path.write_text(machine.xml())
        found = report(
            FERRY_TOPO_FILE=str(path),
            NIC_BUSES=",".join(reversed(machine.nics)),
            **on(f"{model} nics={len(machine.nics)}"),
            **variables,
        )
        self.ranks = found["ranks"]
        self.assertEqual([rank["on"] for rank in self.ranks], [f"GPU {g}" for g in machine.gpus])
        place = {nic["name"]: machine.nics.index(nic["bus_id"]) for nic in found["nics"]}
        self.cpus = [[cpus_of(rail["proxy_cpus"]) for rail in r["rails"]] for r in self.ranks]
        return [sorted(place[rail["nic"]] for rail in rank["rails"]) for rank in self.ranks]

    def assert_a_near_core_each(self, machine, where):
        taken = [cpus for rank in self.cpus for cpus in rank]
        self.assertEqual({len(cpus) for cpus in taken}, {machine.threads})
        self.assertEqual(len(set().union(*taken)), len(taken) * machine.threads)
        for rank, local in zip(self.cpus, machine.local_cpus, strict=False):
            self.assertLessEqual(set().union(*rank), local)
        self.assertEqual({rank["nics_are"] for rank in self.ranks}, {f"on the same {where}"})

    def test_alps_has_a_nic_on_each_grace(self):
        self.assertEqual(self.pair(machines.ALPS, "cxi-1.22"), [[0], [1], [2], [3]])
        self.assert_a_near_core_each(machines.ALPS, "CPUs")

    def test_perlmutter_has_a_nic_in_each_numa_domain(self):
        self.assertEqual(self.pair(machines.PERLMUTTER, "cxi-1.22"), [[0], [1], [2], [3]])
        self.assert_a_near_core_each(machines.PERLMUTTER, "CPUs")

    def test_p4d_shares_a_nic_between_two_gpus(self):
        self.assertEqual(self.pair(machines.P4D, "efa-read"), [[gpu // 2] for gpu in range(8)])
        self.assert_a_near_core_each(machines.P4D, "PCIe switch")

    def test_p5_has_four_rails(self):
        fours = [list(range(4 * gpu, 4 * gpu + 4)) for gpu in range(8)]
        self.assertEqual(self.pair(machines.P5, "efa-write"), fours)
        self.assert_a_near_core_each(machines.P5, "PCIe switch")

    def test_p5en_splits_a_switch_into_two_rails_each(self):
        nics = self.pair(machines.P5EN, "efa-unsolicited")
        self.assertEqual(sorted(nics), [[2 * gpu, 2 * gpu + 1] for gpu in range(8)])
        self.assertEqual([rank[0] // 4 for rank in nics], [gpu // 2 for gpu in range(8)])
        self.assert_a_near_core_each(machines.P5EN, "PCIe switch")

    def test_a_gpu_whose_nic_is_down_borrows_one(self):
        nics = self.pair(machines.ALPS, "efa-write down=1")
        self.assertEqual(nics[:3], [[0], [1], [2]])
        self.assertIn(nics[3], nics[:3])

    def test_one_nic_down_leaves_three_rails_everywhere(self):
        nics = self.pair(machines.P5, "efa-write down=1")
        self.assertEqual({len(rank) for rank in nics}, {3})
        self.assertEqual(nics[7], [28, 29, 30])

    def test_tcp_gets_a_rail_for_every_two_cores_of_a_rank(self):
        path = self.folder / "machine.xml"
        path.write_text(machines.P5.xml())
        for cpus, rails in ("0-7", 1), ("0-31", 2), ("0-95", 4):
            found = report(
                "-p",
                "tcp",
                FERRY_TOPO_FILE=str(path),
                FERRY_SOCKET_IFNAME="lo",
                FERRY_PROXY_CPUS=cpus,
            )
            for rank in found["ranks"]:
                self.assertEqual([rail["nic"] for rail in rank["rails"]], ["lo"] * rails)

    def test_proxies_stay_in_the_given_cpus(self):
        self.pair(machines.P5, "efa-write", FERRY_PROXY_CPUS="0-1, 48-95")
        self.assertEqual(self.cpus[:4], [[{0, 1}] * 4] * 4)
        self.assertEqual(set().union(*sum(self.cpus[4:], [])), set(range(80, 96)))

    def test_ranks_with_no_near_core_take_none_of_the_others(self):
        self.pair(machines.PERLMUTTER, "cxi-1.22", FERRY_PROXY_CPUS="0-31,64-95")
        self.assertEqual(self.cpus, [[{core, core + 64}] for core in (15, 31, 30, 29)])

    def test_too_few_cores_are_named(self):
        path = self.folder / "machine.xml"
        path.write_text(machines.P5.xml())
        options = {"FERRY_TOPO_FILE": str(path), "FERRY_PROVIDER": "tcp"}
        self.assertNotIn("too_few_cores", report(FERRY_PROXY_CPUS="0-7", **options))
        words = report(FERRY_PROXY_CPUS="0-6,96-102", **options)["too_few_cores"]
        self.assertRegex(words, "has 7 of the 8 cores .* 8 ranks .* FERRY_PROXY_CPUS")

    def test_a_live_groups_core_is_passed_over_but_not_on_a_described_machine(self):
        path = self.folder / "machine.xml"
        path.write_text(machines.ALPS.xml())

        def cores(variable):
            found = report("-p", "tcp", FERRY_PROXY_CPUS="200-287", **{variable: str(path)})
            return {rail["proxy_cpus"] for rank in found["ranks"] for rail in rank["rails"]}

        with socket.socket(socket.AF_UNIX) as lease:
            with contextlib.suppress(OSError):  # a real group has it
                lease.bind("\0ferry-core-287")
            self.assertNotIn("287", cores("HWLOC_XMLFILE"))
            self.assertIn("287", cores("FERRY_TOPO_FILE"))


class Listing(Scratch):
    def test_it_says_what_it_would_choose_and_why(self):
        found = report("-v", STANDIN="cxi-1.22 nics=2", FERRY_NIC="^cxi1")
        self.assertEqual((found["provider"], found["signal"]), ("cxi", "message"))
        self.assertIn("libfabric 2.5", found["signal_why"])
        self.assertEqual(
            [nic.get("why") for nic in found["nics"]], [None, "FERRY_NIC leaves it out"]
        )
        self.assertIn("FI_MR_ENDPOINT", found["nics"][0]["mr_mode"])
        self.assertEqual(found["gpudirect"], "unknown")
        text = run("-v", "-p", "EFA", **on("efa-read nics=2 down=1")).stdout
        for words in (
            "provider: efa-rdm\n",
            "efa-direct: not found",
            "its link is down",
            "FI_ADDR_EFA",
            "built without CUDA",
        ):
            self.assertIn(words, text)

    def test_a_problem_gives_status_1_and_what_could_be_found(self):
        found = report(status=1, **on("efa-read pin_mb=0"))
        self.assertIn("Cannot allocate memory", found["problem"])
        self.assertEqual(found["ranks"][0]["rails"][0]["nic"], "rdmap0s0")

    def test_users_text_stays_text(self):
        name = '"a\\b\x01é%s'
        self.assertIn(name, report("-p", name, status=1)["problem"])
        problem = report("-p", os.fsdecode(b"a\xff\xf5\x80\xc3\xa9"), status=1)["problem"]
        self.assertIn("a\ufffd\ufffd\ufffd\xe9", problem)

    def test_bad_input_gives_status_2(self):
        self.assertIn("FERRY_GDR=maybe", run(status=2, FERRY_GDR="maybe").stderr)
        self.assertIn("--help", run("--nonesuch", status=2).stderr)
        self.assertIn("unexpected argument: cxi", run("cxi", status=2).stderr)
        self.assertIn("did you mean FERRY_NIC?", run("--env", FERRY_NICS="a").stderr)

    def test_the_manual_has_every_variable(self):
        found = report("--env", FERRY_WINDOW_BYTES=" 1g")
        values = {variable["name"]: variable["value"] for variable in found["variables"]}
        self.assertEqual(values["FERRY_WINDOW_BYTES"], str(1 << 30))
        manual = (TOP / "docs/variables.md").read_text()
        self.assertEqual(set(re.findall(r"^\| `(FERRY_\w+)`", manual, re.M)), set(values))
        for variable in found["libfabric_variables"]:
            self.assertIn(f"`{variable['name']}={variable['ferry_sets']}`", manual)

    def test_the_versioned_library_alone_will_do_and_a_missing_one_is_named(self):
        library = self.folder / "libfabric.so.1"
        shutil.copy(report("-p", "tcp")["library"], library)
        path = f"{self.folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        self.assertEqual(report("-p", "tcp", LD_LIBRARY_PATH=path)["library"], str(library))
        library.write_bytes(b"")
        problem = report(status=1, LD_LIBRARY_PATH=path)["problem"]
        self.assertIn("cannot load libfabric.so.1", problem)


class SelfTest(unittest.TestCase):
    def verdicts(self, nics, status=1, **options):
        options = {"FERRY_TIMEOUT_MS": "2000"} | on(nics) | options
        self.tests = report("--selftest", "--cpu", status=status, **options)["tests"]
        return {test["name"]: f"{test['result']} {test['text']}" for test in self.tests}

    def test_three_processes_prove_an_old_cxi(self):
        launch = (TOP / "scripts/launch", "3") if Path("ferry_perf").exists() else ()
        lines = self.verdicts("cxi-1.22", 0, launch=launch, FERRY_TIMEOUT_MS="20000")
        self.assertRegex(lines["host RMA"], f"PASS provider cxi; {3 if launch else 2} ranks")
        self.assertRegex(lines["write with immediate"], "SKIP .*libfabric 2.5")
        self.assertRegex(lines["dispatch and combine"], "PASS")
        rates = [test["rates"] for test in self.tests if test["rates"]]
        self.assertEqual([rate["bytes"] for rate in rates[0]], [256, 8192, 131072, 1048576])

    def test_a_fabric_that_cannot_start_skips_the_rest(self):
        for nics, words in [
            ("efa-read pin_mb=0", "Cannot allocate memory"),
            ("efa-read lose=1", "got 0 of rank 1's 64 writes"),
            ("efa-read spoil=1", r"byte \d+ of a write of 8192 from rank 1 to rank 0 .* is wrong"),
        ]:
            lines = list(self.verdicts(nics).values())[1:]
            self.assertRegex(lines[0], f"FAIL .*{words}")
            self.assertEqual(set(lines[1:]), {"SKIP it needs host RMA"})

    @unittest.skipUnless(os.environ.get("TEST_LIBFABRIC2"), "efa has immediates from 1.18")
    def test_narrow_immediates_fail_and_the_cure_works(self):
        narrow = "efa-unsolicited bits=16"
        recent = {"LD_LIBRARY_PATH": os.environ["TEST_LIBFABRIC2"]}
        lines = self.verdicts(narrow, FERRY_TIMEOUT_MS="700", **recent)
        self.assertRegex(lines["write with immediate"], "FAIL .*above bit 15; FERRY_SIGNAL=message")
        self.assertRegex(lines["ordering"], "FAIL")
        self.verdicts(narrow, 0, FERRY_SIGNAL="message", FERRY_TIMEOUT_MS="20000", **recent)


if __name__ == "__main__":
    unittest.main()
