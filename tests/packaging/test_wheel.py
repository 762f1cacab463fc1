"""A wheel, unpacked away from the checkout and ahead of it on the path."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from vhil.core.locations import ROOT, suite_names
from vhil.core.toml import read_toml

TEST = "suites/device/test_kernels.py::test_kernel_matches_float64[softmax-float32]"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_suite_and_profile(installed):
    package = installed / "vhil"

    assert {path.parent.name for path in package.glob("suites/*/test_*.py")} == set(suite_names())
    assert len(list(package.glob("targets/*.toml"))) == 5
    assert {path.name.partition("-")[0] for path in installed.iterdir()} == {"vhil"}


@pytest.fixture
def vhil(installed, tmp_path):
    """Runs the wheel's command in an empty folder, and returns what it printed."""

    def vhil(*arguments, **variables):
        command = (
            "import sys; del sys.path[0]; from vhil.cli import main; "
            f"assert main.__file__.startswith({str(installed)!r}); sys.exit(main.main())"
        )
        own = {"PYTHONPATH": str(installed), "VHIL_LEASE_DIR": str(tmp_path / "leases")}
        ended = subprocess.run(
            [sys.executable, "-c", command, *arguments],
            cwd=tmp_path,
            env={**os.environ, **own, **variables},
            capture_output=True,
            text=True,
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    return vhil


def test_it_runs_inside_a_project_with_pytest_settings_of_its_own(vhil, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('the project was loaded')")
    (tmp_path / "torch.py").write_text("raise SystemExit('the folder was on the path')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag")

    vhil("run", TEST, "--target", "cpu", PYTEST_ADDOPTS="--nor-this")

    result = json.loads((tmp_path / "reports/latest/cpu/results.jsonl").read_text())
    assert (result["nodeid"], result["outcome"]) == (TEST, "passed")


def test_a_suite_of_many_modules_is_collected(vhil):
    listed = vhil("run", "rl_loop", "--tier=nightly", "--target=cpu", "--", "--collect-only", "-q")

    assert "suites/rl_loop/test_grpo.py::test_rollout_follows_the_trainer" in listed


@pytest.mark.slow
def test_a_built_in_fault_is_caught(vhil):
    assert "\n1 caught\n" in vhil("prove", "matmul-loses-precision", "--target=cpu")


@pytest.mark.slow
def test_the_manuals_suite_passes_and_catches_its_fault(vhil, tmp_path):
    page = (ROOT / "docs" / "writing-tests.md").read_text().partition("## Testing an engine")[0]
    (tmp_path / "my_suite").mkdir()
    for path, code in re.findall(r"```python\n# (my_suite/\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / path).write_text(code)

    ran = vhil("run", "my_suite", "--target=cpu")
    proved = vhil("prove", "my_suite", "--target=cpu")

    assert "2 passed" in ran
    [verdict] = [line for line in proved.splitlines() if " caught " in line]
    assert f"\n{verdict}\n" in page


def test_installing_vhil_cannot_move_the_stack():
    needed = map(Requirement, read_toml(ROOT / "pyproject.toml")["project"]["dependencies"])

    for requirement in needed:
        assert requirement.name not in ("torch", "vllm", "verl", "ray", "transformers")
        assert {bound.operator for bound in requirement.specifier} <= {">="}


@pytest.mark.parametrize("stack", ["cpu", "cuda", "uv"])
def test_every_pin_has_a_hash_and_no_address(stack):
    pins = (ROOT / "targets" / "stacks" / f"{stack}.txt").read_text()

    assert "://" not in pins
    for pin in re.split(r"\n(?=\S)", pins.strip()):
        assert re.match(r"\S+==\S+.*--hash=sha256:", pin, re.DOTALL), pin
