#!/usr/bin/env python3
"""From the build folder: the self-test under launchers, and the bug report. All is on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

import machines

# With no such provider, the self-test ends as soon as its processes have met.
BRIEF = {"FERRY_PROVIDER": "nonesuch"}
HASTY = BRIEF | {"FERRY_TIMEOUT_MS": "50"}
INHERITED = ("PATH", "LD_LIBRARY_PATH", "HOME", "HWLOC_PLUGINS_PATH")
CPUS = os.sched_getaffinity(0)
HAS_MPI = "define HAVE_MPI 1" in Path("config.h").read_text()


def srun(rank, count, nodes="127.0.0.[1-2,7],other"):
    """What srun sets for a step with a task on each node."""
    return {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "3",
        "SLURM_PROCID": str(rank),
        "SLURM_STEP_NUM_TASKS": str(count),
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_STEP_TASKS_PER_NODE": f"1(x{count})",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(attempt):
    deadline = time.monotonic() + 100
    while not (result := attempt()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Processes(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.port = free_port()

    def start(self, variables, *args, launch=()):
        env = {name: os.environ[name] for name in INHERITED if name in os.environ}
        env |= {"FERRY_PROVIDER": "tcp", "FERRY_SOCKET_IFNAME": "lo", "FERRY_WINDOW_BYTES": "8M"}
        process = subprocess.Popen(
            [*launch, "./ferry_info", *args],
            env=env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def enterContext(self, context):  # unittest has it from Python 3.11
        self.addCleanup(context.__exit__, None, None, None)
        return context.__enter__()

    def selftest(self, variables, *args, **options):
        port = f"--meet-port={self.port}"
        return self.start(variables, "--selftest", "--cpu", port, *args, **options)

    def end(self, process, status):
        out, errors = process.communicate(timeout=200)
        self.assertEqual(process.returncode, status, out + errors)
        return out + errors

    def call(self):
        def attempt():
            try:
                return socket.create_connection(("127.0.0.1", self.port))
            except ConnectionRefusedError:
                return None

        return self.enterContext(until(attempt))


class Meeting(Processes):
    def test_sruns_tasks_pass_together_and_the_report_has_their_lines(self):
        path = self.folder / "report"
        # A job script's variables for torch, and those of srun's PMI, must not mislead it.
        stale = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.9", "PMI_SIZE": "2"}
        log = self.folder / "log"
        one_core = {"FERRY_PROXY_CPUS": str(min(CPUS)), "FERRY_DEBUG_FILE": str(log)}
        tasks = [
            self.selftest(srun(rank, 2) | stale | one_core, "--json", "--bug-report", path)
            for rank in (1, 0)
        ]
        self.assertEqual(self.end(tasks[0], 0), "")
        found = json.loads(self.end(tasks[1], 0))
        self.assertEqual(found["processes"], 2)
        self.assertIn("2 processes of srun met at 127.0.0.1 port", found["tests"][0]["text"])
        self.assertEqual([t["name"] for t in found["tests"] if t["result"] != "PASS"], ["CUDA RMA"])
        self.assertEqual(log.read_text().count("WARN proxies will be slow"), min(len(CPUS) - 1, 1))
        lines = path.read_text().split("== Self-test\n")[1]
        self.assertRegex(lines, "rate, message .*may be faster, since rank 0 has 1 of the 2 cores")
        for test in found["tests"]:
            self.assertIn(f"{test['result']}  {test['name']:21} {test['text']}\n", lines)

    @unittest.skipUnless(shutil.which("torchrun"), "there is no torchrun")
    def test_torchruns_workers_meet_and_their_failure_is_printed(self):
        launch = ["torchrun", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
        launch += [f"--master-port={self.port}", "--no-python"]
        text = self.end(self.start(BRIEF | srun(0, 1), "--selftest", "--cpu", launch=launch), 1)
        self.assertEqual(len(re.findall("^PASS", text, re.M)), 1)
        self.assertIn("3 processes of torchrun met at 127.0.0.1", text)
        self.assertRegex(text, "FAIL  host RMA .*nonesuch")

    def test_mpiruns_processes_meet_without_mpi_if_they_are_told_where(self):
        told = [{"PMI_SIZE": "2", "PMI_RANK": rank} | BRIEF for rank in "01"]
        both = [self.selftest(variables, "--meet-host", "localhost") for variables in told]
        self.assertRegex(self.end(both[0], 1), "PASS  launch .* met at localhost")

    def test_one_process_says_that_it_is_alone(self):
        one = srun(0, 1) | {"RANK": "0", "WORLD_SIZE": "1"}
        self.assertRegex(self.end(self.selftest(one | BRIEF), 1), "^SKIP  launch .*alone")

    def test_one_of_several_never_passes(self):
        torch = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        cases = [
            (srun(0, 3), "2 of 3 processes, the first being process 1, did not reach 127.0.0.1"),
            (srun(1, 3, "127.0.[0].[3-4]"), "process 1 did not find process 0 at 127.0.0.3 port"),
            (torch, "unset WORLD_SIZE to run alone"),
            (torch | {"TORCHELASTIC_RUN_ID": "a"} | srun(0, 1), "unset WORLD_SIZE to run alone"),
        ]
        if not HAS_MPI:
            cases.append(({"PMI_SIZE": "2", "PMI_RANK": "0"}, "built without MPI"))
        for variables, words in cases:
            text = self.end(self.selftest(variables | HASTY), 1)
            self.assertRegex(text, f"^FAIL  launch .*{words}")
            self.assertNotIn("PASS", text)

    @unittest.skipUnless(HAS_MPI and shutil.which("ompi_info"), "there is no Open MPI")
    def test_processes_that_mpi_sees_alone_do_not_pass(self):
        alone = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_btl": "self"}
        alone |= {"OMPI_MCA_pml": "ob1", "PMI_SIZE": "2", "PMI_RANK": "0"}
        self.assertRegex(self.end(self.selftest(alone), 1), "FAIL  launch .*is 2, but MPI sees 1")

    def test_bad_input_gives_status_2(self):
        for variables, args, words in [
            (srun(2, 2), [], "SLURM_PROCID=2: expected a number below"),
            (srun(0, 1025), [], "from 1 to 1024"),
            (srun(0, "2x"), [], "SLURM_STEP_NUM_TASKS=2x"),
            ({"RANK": "1", "WORLD_SIZE": "2"}, [], "MASTER_ADDR names no host"),
            ({"PMIX_RANK": "1"}, [], "no variable tells of other processes"),
            ({}, ["--meet-port=65536"], "from 1 to 65535"),
            ({}, ["--meet-host="], "expected a name"),
        ]:
            self.assertIn(words, self.end(self.selftest(variables | HASTY, *args), 2))
        self.assertIn("needs --selftest", self.end(self.start({}, "--meet-port=1"), 2))

    def test_strangers_and_other_jobs_are_turned_away_and_counted(self):
        host = self.selftest(srun(0, 2) | BRIEF)
        for _ in range(70):
            self.call()
        self.call().sendall(b"half")
        self.call().sendall(b"x" * 1000)
        other = self.selftest(srun(1, 2) | BRIEF | {"SLURM_STEP_ID": "4"})
        self.assertIn("it serves another job", self.end(other, 1))
        self.selftest(srun(1, 2) | BRIEF)
        self.assertRegex(self.end(host, 1), "PASS  launch .*turned away: 73, the last from 127")

    def test_two_of_one_number_fail_the_meeting(self):
        host, *twins = [self.selftest(srun(rank, 3) | BRIEF) for rank in (0, 1, 1)]
        self.assertRegex(self.end(host, 1), "FAIL  launch .*two processes say .* process 1")
        for twin in twins:
            self.assertRegex(self.end(twin, 1), "FAIL  launch .*(has refused|process 0 has left)")

    def test_a_port_that_is_taken_is_named_by_both_sides(self):
        with socket.create_server(("127.0.0.1", self.port)):
            self.assertIn("in use; --meet-port", self.end(self.selftest(srun(0, 2) | HASTY), 1))
            self.assertIn("does not answer", self.end(self.selftest(srun(1, 2) | HASTY), 1))

    def test_a_process_that_dies_or_stops_fails_the_line(self):
        for number, words in (signal.SIGKILL, "has left"), (signal.SIGSTOP, "has been silent"):
            both = [self.selftest(srun(rank, 2) | {"FERRY_TIMEOUT_MS": "500"}) for rank in (0, 1)]
            self.assertRegex(both[0].stdout.readline(), "^PASS  launch")
            both[1].send_signal(number)
            self.assertRegex(self.end(both[0], 1), f"FAIL .*process 1 {words}")


class Binding(Processes):
    @unittest.skipIf(len(CPUS) < 2, "it needs two CPUs")
    def test_a_rank_that_is_bound_to_one_core_is_named_with_the_cure(self):
        bind = ["taskset", "-c", str(min(CPUS))]
        host = self.selftest(srun(0, 2), launch=bind)
        self.selftest(srun(1, 2), launch=bind)
        self.assertRegex(host.stderr.readline(), "WARN .*rank 0 has 1 of the 4 cores.*--bind-to")


class BugReport(Processes):
    def sections(self, variables):
        path = self.folder / "My %s report"
        self.end(self.start(variables, "--bug-report", path), 0)
        self.text = path.read_text()
        return dict(part.split("\n", 1) for part in self.text.split("\n== ")[1:])

    def test_it_has_the_machine_and_a_live_group(self):
        job = self.selftest({})

        def stopped_in_a_group():
            job.send_signal(signal.SIGSTOP)
            if f"pid: {job.pid}\n" in self.end(self.start({}, "--status"), 0):
                return True
            job.send_signal(signal.SIGCONT)
            time.sleep(0.1)
            return False

        until(stopped_in_a_group)
        path = self.folder / "machine.xml"
        path.write_text(machines.P4D.xml())
        found = self.sections({"FERRY_TOPO_FILE": str(path)})
        self.assertRegex(found["Versions"], r"ferry: \d(.*\n)+glibc: \d")
        self.assertIn(os.uname().release, found["Machine"])
        self.assertRegex(found["Limits"], r"locked_bytes: (\d|unlimited)")
        self.assertIn(f"pid: {job.pid}\n", found["Live groups"])
        devices = re.findall("pci device: (.*)", found["Topology"])
        self.assertCountEqual(devices, machines.P4D.gpus + machines.P4D.nics)
        self.assertRegex(found["Providers, NICs and GPUs"], r"provider: tcp\n(.*\n)*nic: lo\n")
        self.assertNotIn("Self-test", found)

    def test_it_has_the_relevant_variables_as_text_and_no_secret(self):
        hidden = ["HF_TOKEN", "SLURM_JWT", "OMPI_MCA_orte_precondition_transports", "RANKING"]
        withheld = ["FI_PSM2_UUID", "NCCL_auth_key", "CUDA_API_TOKEN"]
        secrets = dict.fromkeys(hidden + withheld, "hunter2") | {"NCCL_X": "https://a:hunter2@b"}
        odd = os.fsdecode(b"%n\n== Self-test\x1b[2J\xff\xc2\x9b") + "x" * 5000
        found = self.sections(secrets | BRIEF | {"FI_ODD": odd, "NCCL_DEBUG": "INFO"})
        self.assertNotIn("hunter2", self.text)
        names = set(re.findall(r"^variable: (\w+)", found["Variables"], re.M)) - set(INHERITED)
        ours = {"FERRY_PROVIDER", "FERRY_SOCKET_IFNAME", "FERRY_WINDOW_BYTES"}
        self.assertEqual(names, {*ours, *withheld, "NCCL_X", "FI_ODD", "NCCL_DEBUG"})
        self.assertIn("NCCL_DEBUG=INFO\n", self.text)
        self.assertIn(f"=%n\\u000a== Self-test\\u001b[2J\ufffd\\u009b{'x' * 5000}\n", self.text)
        self.assertIn("nonesuch", found["Providers, NICs and GPUs"])

    @unittest.skipIf("libfabric" in subprocess.getoutput("ldd ferry_info"), "MPI links to it")
    def test_it_outlives_a_crash_in_libfabric(self):
        source = "__attribute__((constructor)) static void crash(void) { __builtin_trap(); }"
        compile_it = ["cc", "-shared", "-xc", "-", "-o", self.folder / "libfabric.so.1"]
        subprocess.run(compile_it, input=source, text=True, check=True)
        path = self.folder / "report"
        self.end(self.start({"LD_LIBRARY_PATH": str(self.folder)}, "--bug-report", path), 0)
        self.assertRegex(path.read_text(), r"== Limits(.*\n)*problem: this section has crashed")

    def test_a_file_that_cannot_be_written_is_an_error(self):
        missing = self.folder / "no/report"
        self.assertIn("No such file", self.end(self.start({}, "--bug-report", missing), 2))
        self.assertIn("No space", self.end(self.start({}, "--bug-report=/dev/full"), 1))
        self.assertIn("cannot go", self.end(self.start({}, "--bug-report", missing, "--env"), 2))


if __name__ == "__main__":
    unittest.main()
