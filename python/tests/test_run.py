"""ferry-run. test/builds/wheel.sh has it installed, beside DeepEP and with libnccl_ep."""

import json
import os
import sys

import pytest

from commands import run, tool

FERRY_RUN = tool("run")
SHOW = sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"


def test_it_wins_over_another_deep_ep_in_the_command_and_its_children(tmp_path):
    for name in "deep_ep", "deep_ep_v25", "hybrid_ep_cpp":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    find = "import importlib.util as u, sys; print(*(u.find_spec(n).origin for n in sys.argv[1:]))"
    child = "sh", "-c", '"$@"; true', "sh", sys.executable, "-c", find, *os.listdir(tmp_path)
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    assert run(*child, PYTHONPATH=path).stdout.count(str(tmp_path)) == 3
    assert run(*FERRY_RUN, *child, PYTHONPATH=path).stdout.count("ferry/drop-ins") == 3


def test_it_sets_what_the_provider_needs_and_keeps_the_users_values():
    def seen(**variables):
        return json.loads(run(*FERRY_RUN, *FERRY_RUN, *SHOW, **variables).stdout)

    found = seen(FERRY_PROVIDER="cxi", FERRY_GDR="auto", FERRY_SIGNAL="immediate")
    assert found["FI_CXI_DISABLE_HOST_REGISTER"] == found["FI_CXI_ENABLE_WRITEDATA"] == "1"
    assert found["EP_DISABLE_GIN"] == "1" and "FI_EFA_FORK_SAFE" not in found
    assert found["PYTHONPATH"].split(":")[1:] == os.environ["PYTHONPATH"].split(":")
    found = seen(FERRY_PROVIDER="cxi", FERRY_GDR="auto", FI_CXI_DISABLE_HOST_REGISTER="0")
    assert found["FI_CXI_DISABLE_HOST_REGISTER"] == "0" and "FI_CXI_ENABLE_WRITEDATA" not in found


def test_the_command_gets_its_arguments_signals_and_status():
    words = "a b", "$HOME;", "--help", ""
    assert run(*FERRY_RUN, "--", "printf", "%s|", *words).stdout == "a b|$HOME;|--help||"
    run(*FERRY_RUN, "sh", "-c", "exit 7", status=7)
    run(*FERRY_RUN, "sh", "-c", "kill -PIPE $$", status=-13)
    assert run(sys.executable, "-m", "ferry", "run", "echo", "-n", "-h").stdout == "-h"


@pytest.mark.parametrize(
    "command, variables, status, words",
    [
        ([], {}, 2, "expected a command"),
        (["--verbose", "true"], {}, 2, "expected a command"),
        (["no such program"], {}, 127, "no such program: No such file"),
        ([__file__], {}, 126, "Permission denied"),
        (["true"], {"FERRY_GDR": "maybe"}, 2, "FERRY_GDR=maybe"),
    ],
)
def test_bad_input_is_named(command, variables, status, words):
    assert words in run(*FERRY_RUN, *command, status=status, **variables).stderr
