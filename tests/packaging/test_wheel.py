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


def test_it_runs_inside_a_project_with_pytest_settings_of_its_own(installed, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('the project was loaded')")
    (tmp_path / "torch.py").write_text("raise SystemExit('the folder was on the path')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag")
    command = "import sys; del sys.path[0]; from vhil.cli.main import main; sys.exit(main())"
    environment = {**os.environ, "PYTHONPATH": str(installed), "PYTEST_ADDOPTS": "--nor-this"}
    environment.pop("GITHUB_STEP_SUMMARY", None)

    ended = subprocess.run(
        [sys.executable, "-c", command, "run", TEST, "--target", "cpu"],
        cwd=tmp_path,
        env={**environment, "VHIL_LEASE_DIR": str(tmp_path / "leases")},
        capture_output=True,
        text=True,
    )

    assert ended.returncode == 0, ended.stdout + ended.stderr
    result = json.loads((tmp_path / "reports/latest/cpu/results.jsonl").read_text())
    assert (result["nodeid"], result["outcome"]) == (TEST, "passed")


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
