"""ci-cann, with stand-ins for CANN's scripts."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "ci-cann"
IR = "share/info/ascendnpu-ir/bin"


@pytest.fixture
def install(tmp_path):
    def write(folder, name, then=""):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        # Like the real ones, it extends a variable that may be unset.
        (tmp_path / folder / "set_env.sh").write_text(f'export SEEN="$SEEN {name}($*)"\n{then}\n')

    return write


@pytest.fixture
def ci_cann(tmp_path):
    def run(*command, **variables):
        env = {"PATH": os.environ["PATH"], "VHIL_CI_ASCEND_ROOT": str(tmp_path), **variables}
        return subprocess.run([SCRIPT, *command], env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("toolkit", ["ascend-toolkit", "cann"])
def test_all_three_scripts_are_sourced_in_order(tmp_path, install, ci_cann, toolkit):
    install(toolkit, "toolkit", f"export ASCEND_HOME_PATH='{tmp_path}/cann-9.1.0'")
    install(f"cann-9.1.0/{IR}", "ir")
    install("nnal/atb", "atb", "shift")

    seen = ci_cann("printenv", "SEEN", ATB_CXX_ABI="1").stdout

    assert seen.split() == ["toolkit()", "ir()", "atb(--cxx_abi=1)"]


@pytest.mark.parametrize("home", ["other", "other/latest"])
def test_the_images_choice_of_toolkit_stands(tmp_path, install, ci_cann, home):
    install("ascend-toolkit", "default")
    install("other", "chosen")
    install("nnal/atb", "atb")

    seen = ci_cann("printenv", "SEEN", ASCEND_HOME_PATH=str(tmp_path / home)).stdout

    assert seen.split() == ["chosen()", "atb()"]


def test_without_cann_the_command_keeps_its_arguments_and_status(ci_cann):
    done = ci_cann("sh", "-c", 'echo "$1"; exit 75', "sh", "two  words")

    assert (done.returncode, done.stdout, done.stderr) == (75, "two  words\n", "")


def test_a_script_that_fails_stops_the_job(install, ci_cann):
    install("ascend-toolkit", "toolkit", "return 1")

    done = ci_cann("echo", "ran")

    assert (done.returncode, done.stdout) == (2, "")
    assert "ascend-toolkit/set_env.sh failed" in done.stderr


def test_a_command_must_be_named(ci_cann):
    done = ci_cann()

    assert done.returncode == 2
    assert done.stderr.startswith("Usage: ci-cann")
