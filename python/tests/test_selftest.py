"""python -m ferry selftest."""

import os
import subprocess
import sys

import pytest

from commands import TORCHRUN, run
from ferry import selftest
from ferry._launchers import place_of
from ranks import ON_GPU

SELFTEST = "-m", "ferry", "selftest"
STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0"}


def verdicts(text):
    return {line[6:].partition(":")[0]: line[:4] for line in text.splitlines()}


def test_under_torchrun_two_nodes_pass():
    printed = run(*TORCHRUN, "--nproc-per-node=2", *SELFTEST, FERRY_RANKS_PER_NODE="1").stdout
    skipped = {"nccl"} if ON_GPU else {"nccl", "graph"}
    assert verdicts(printed) == {
        n: "SKIP" if n in skipped else "PASS" for n in selftest.Lines.ORDER
    }
    assert "network: tcp on lo" in printed


def test_under_sruns_variables_one_ranks_fault_fails_all():
    def start(rank, **more):
        task = STEP | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NUM_NODES": "1"}
        command = sys.executable, *SELFTEST, "--cpu"
        return subprocess.Popen(command, env=os.environ | task | more, stdout=subprocess.PIPE)

    tasks = start("0"), start("1", FERRY_GDR="maybe")
    printed = tasks[0].communicate(timeout=200)[0].decode()
    assert [task.wait(60) for task in tasks] == [1, 1]
    assert "2 ranks on 1 machine(s), by srun" in printed and "FERRY_GDR=maybe" in printed
    assert verdicts(printed) == {"launch": "PASS", "nccl": "SKIP", "group": "FAIL"}


def test_alone_it_claims_no_network_and_a_wrong_sum_fails():
    spoil = "import ferry.selftest as s; c = s.combine; s.combine = lambda *a, **k: c(*a, **k) + 1"
    printed = run(sys.executable, "-c", f"{spoil}; exit(s.main([]))", status=1).stdout
    assert (
        verdicts(printed).items() >= {"launch": "SKIP", "network": "SKIP", "decode": "FAIL"}.items()
    )
    assert "wrong sums" in printed


def test_a_launchers_variables_are_read_or_refused():
    step = STEP | {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "RANK": "0"}
    place = place_of(step | {"SLURM_STEP_NODELIST": "a[07-09,12]b,c"})
    assert (place.rank, place.ranks, place.host) == (1, 2, "a07b")
    plain = {"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    assert place_of(step | plain | {"WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": ""}).ranks == 8
    for variables, words in [
        (plain, "the rank is 2, but the job has 2"),
        (plain | {"WORLD_SIZE": "many"}, "WORLD_SIZE is 'many'"),
        ({"RANK": "0"}, "MASTER_ADDR"),
        ({"PMI_RANK": "0"}, "a job of MPI's"),
    ]:
        with pytest.raises(ValueError, match=words):
            place_of(variables)
