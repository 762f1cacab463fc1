import sys

import pytest

from vhil.devices.cuda import system
from vhil.devices.cuda.host import CudaPlugin

SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Adds tools, or packages, to a host that has none."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(system, "_USUAL_TOOLKIT", tmp_path / "absent")
    for name in ("CUDA_HOME", "CUDA_PATH", SAMPLER):
        monkeypatch.delenv(name, raising=False)

    def add(*files):
        for file in files:
            (tmp_path / file).touch(mode=0o755)

    return add


@pytest.mark.parametrize(
    ("files", "lacking"),
    [
        ([], "nvcc and ninja"),
        (["bin/ninja"], "nvcc"),
        (["bin/nvcc"], "ninja"),
        (["bin/nvcc", "bin/ninja"], None),
        (["flashinfer_jit_cache.py"], None),
    ],
)
def test_flashinfers_sampler_is_off_only_where_it_cannot_work(install, files, lacking):
    install(*files)

    check = system.check_sampler()

    assert CudaPlugin().import_environment().get(SAMPLER) == ("0" if lacking else None)
    assert check.status == ("warn" if lacking else "ok")
    assert not lacking or f"without {lacking}, " in check.detail


def test_a_users_choice_of_sampler_wins(install, monkeypatch, tmp_path):
    # A child's own variables are set after the profile's.
    assert SAMPLER not in CudaPlugin().environment([], tmp_path)

    monkeypatch.setenv(SAMPLER, "1")

    assert SAMPLER not in CudaPlugin().import_environment()
    assert f"{SAMPLER}=1" in system.check_sampler().detail


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_a_named_toolkit_hides_the_compiler_on_the_path(install, monkeypatch, tmp_path, variable):
    install("bin/nvcc")
    monkeypatch.setenv(variable, str(tmp_path / "runtime-only"))

    assert system.find_compiler() is None


def test_the_compiler_is_looked_for_under_cuda_home(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert system.check_compiler().status == "warn"

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(mode=0o755)

    assert system.check_compiler().status == "ok"


def test_a_restricted_ptrace_scope_rules_out_sharing_segments(tmp_path, monkeypatch):
    (tmp_path / "scope").write_text("3\n")
    monkeypatch.setattr(system, "_PTRACE_SCOPE", tmp_path / "scope")

    assert not system.can_take_descriptors()
