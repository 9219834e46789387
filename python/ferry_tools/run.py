"""Usage: ferry-run COMMAND [ARGUMENT]...
Runs a command so that it and its children get ferry for `import deep_ep` and for NCCL EP, whatever
else is installed. It also sets the variables that libfabric must have before MPI or NCCL starts it.
Use it on each machine, inside srun or the container and outside torchrun. It needs no other option.
"""

import os
import signal
import sys
from collections.abc import Mapping, Sequence

from . import DROP_INS, HOME, Refusal, info_of

NCCL_EP = "libnccl_ep.so.0"
#: As a shell's.
CANNOT_RUN, NOT_FOUND, BAD_INPUT = 126, 127, 2


def _ahead(variables: Mapping[str, str], name: str, first: object) -> dict[str, str]:
    rest = [each for each in variables.get(name, "").split(":") if each != str(first)]
    return {name: ":".join([str(first), *rest]) if any(rest) else str(first)}


def variables_for(given: Mapping[str, str]) -> dict[str, str]:
    """The user's own value of a setting stays. A search path gets ferry's folder first."""
    if ":" in str(HOME):
        raise Refusal(f"ferry is installed in {HOME}, and no search path can hold a colon")
    needs = info_of("--env")["libfabric_variables"]
    variables = {need["name"]: need["ferry_sets"] for need in needs if need["needed_here"]}
    # vLLM would otherwise insist on NCCL's device networking, which ferry does not use.
    variables |= {"EP_DISABLE_GIN": "1", **given}
    variables |= _ahead(given, "PYTHONPATH", DROP_INS)
    if not (HOME / "lib" / NCCL_EP).exists():
        print("ferry-run: this build has no libnccl_ep, so NCCL EP is not ferry's", file=sys.stderr)
        return variables
    # Transformer Engine goes by the first, programs that are linked by the second, and Python's
    # nccl.ep only by the third.
    variables["NCCL_EP_HOME"] = str(HOME)
    variables |= _ahead(given, "LD_LIBRARY_PATH", HOME / "lib")
    return variables | _ahead(given, "LD_PRELOAD", NCCL_EP)


def _become(command: Sequence[str]) -> int:
    variables = variables_for(os.environ)
    # Python ignores these, and the command would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), variables)
    except OSError as problem:
        print(f"ferry-run: {command[0]}: {problem.strerror}", file=sys.stderr)
        return NOT_FOUND if isinstance(problem, FileNotFoundError) else CANNOT_RUN


def main(arguments: Sequence[str] | None = None) -> int:
    command = list(sys.argv[1:] if arguments is None else arguments)
    if command[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    if command[:1] == ["--"]:
        del command[0]
    try:
        if not command or not command[0] or command[0].startswith("-"):
            raise Refusal("expected a command first: see --help")
        return _become(command)
    except Refusal as refusal:
        print(f"ferry-run: {refusal}", file=sys.stderr)
        return BAD_INPUT
