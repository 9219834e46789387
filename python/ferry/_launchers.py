"""Where a process stands in a job of torchrun's or srun's."""

import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

#: Below torchrun's defaults, Kubernetes' node ports and those that Linux hands out.
FIRST_PORT, PORTS = 20000, 9000


class Place(NamedTuple):
    launcher: str
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    host: str = "127.0.0.1"
    port: int = 0


def _number(variables: Mapping[str, str], name: str, default: str = "") -> int:
    text = variables.get(name, default)
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{name} is {text!r}: expected a number")
    return int(text)


def _first_host(hosts: str) -> str:
    """Of a list as Slurm writes it, in which a[07-09,12]b,c starts with a07b."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _place_by_rank(variables: Mapping[str, str]) -> Place:
    if not variables.get("MASTER_ADDR"):
        raise ValueError("RANK is set, but MASTER_ADDR names no host")
    rank, ranks = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
    local_rank, port = _number(variables, "LOCAL_RANK", "0"), _number(variables, "MASTER_PORT")
    launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in variables else "RANK and WORLD_SIZE"
    return Place(launcher, rank, ranks, local_rank, variables["MASTER_ADDR"], port)


def _place_in_step(variables: Mapping[str, str]) -> Place:
    rank, ranks, local_rank, job, step = (
        _number(variables, f"SLURM_{name}")
        for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "JOB_ID", "STEP_ID")
    )
    host = _first_host(variables.get("SLURM_STEP_NODELIST", socket.gethostname()))
    if variables.get("SLURM_STEP_NUM_NODES") == "1":
        host = "127.0.0.1"
    return Place("srun", rank, ranks, local_rank, host, FIRST_PORT + (job * 100 + step) % PORTS)


def place_of(variables: Mapping[str, str]) -> Place:
    """torchrun may run under srun, and job scripts set its variables for whatever they start."""
    if "TORCHELASTIC_RUN_ID" not in variables and "SLURM_STEP_NUM_TASKS" in variables:
        place = _place_in_step(variables)
    elif "RANK" in variables:
        place = _place_by_rank(variables)
    elif {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"} & variables.keys():
        raise ValueError("this is a job of MPI's: use torchrun, srun, or ferry_info --selftest")
    else:
        place = Place("none")
    if place.rank >= place.ranks:
        raise ValueError(f"the rank is {place.rank}, but the job has {place.ranks}")
    return place
