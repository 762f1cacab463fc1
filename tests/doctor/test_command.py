"""`vhil doctor` from the outside."""

import importlib.util
import json
import pickle

import numpy as np
import pytest

from devices.standins import Card, Npu, board, info_table
from vhil.cli.main import main
from vhil.doctor import examination, kernel
from vhil.supervisor import Supervisor


@pytest.fixture
def doctor(machine, capsys):
    def run(target):
        code = main(["doctor", "--json", "--target", str(target)])
        report = json.loads(capsys.readouterr().out)
        assert code == (0 if report["fit"] else 75)
        assert all(check["advice"] for check in report["checks"] if check["status"] != "ok")
        return report, {check["name"]: check for check in report["checks"]}

    return run


@pytest.fixture
def profile(machine):
    """Writes a profile for a stack of nothing but a stand-in torch."""

    def write(device, torch="", more=""):
        machine.write(machine.folder / "stack/torch/__init__.py", torch)
        machine.write(
            path := machine.folder / "mine.toml",
            f'device = "{device}"\ndtype = "float32"\nwithout = ["vllm", "verl"]\n{more}\n'
            f'[environment]\nPYTHONPATH = "{machine.folder}/stack"\n'
            "[limits]\nlease_seconds = 0.1\n",
        )
        return path

    return write


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_a_real_kernel_runs_on_the_cpu(doctor):
    report, checks = doctor("cpu-bf16")
    assert report["target"] == "cpu-bf16"
    assert checks["kernel"]["status"] == "ok"
    assert "bfloat16" in checks["kernel"]["detail"]


@pytest.mark.parametrize(("target", "named"), [("cuda", "NVML"), ("ascend", "npu-smi")])
def test_a_missing_accelerator_is_unfit_and_the_rest_is_still_said(doctor, target, named):
    report, checks = doctor(target)
    assert (report["target"], report["fit"], report["devices"]) == (target, False, [])
    assert named in checks["devices"]["detail"]
    assert {"/dev/shm", "disk", "host memory", "lease folder"} <= set(checks)


def test_a_missing_stack_is_not_worth_a_retry(machine, monkeypatch, capsys):
    monkeypatch.setattr(examination, "stack_packages", lambda pythonpath: {})
    assert main(["doctor", "--target", "cpu"]) == 2
    assert "not found: torch, vllm, verl" in capsys.readouterr().out


def test_a_broken_accelerator_does_not_become_cpu(machine, capsys):
    machine.answer("npu-smi info", "dcmi module initialize failed. ret is -8005")
    assert main(["doctor"]) == 75
    text = capsys.readouterr().out
    assert text.split()[:2] == ["target", "ascend"]
    assert "-8005" in text
    assert "not fit" in text


def test_busy_devices_are_listed_and_left_alone(machine, doctor, profile):
    machine.answer("npu-smi info", info_table([Npu(5, used=60000), Npu(7, health="Alarm")]))
    machine.answer("npu-smi info -t board -i 5", board("25.2.0", "7.1.0.5", "NOT OK"))
    report, checks = doctor(profile("ascend"))
    fields = ("name", "health", "memory_used_mb", "memory_total_mb")
    assert [[device[field] for field in fields] for device in report["devices"]] == [
        ["910B3", "ok", 60000, 65536],
        ["910B3", "bad", 2900, 65536],
    ]
    assert report["fit"]
    assert checks["kernel"]["status"] == "unknown"
    assert "25.3.RC1" in checks["device IPC"]["detail"]
    assert (
        "mismatch: driver 25.2.0 with firmware 7.1.0.5" in checks["driver and firmware"]["detail"]
    )


def test_what_the_profile_requires_must_be_there(machine, doctor, profile):
    machine.nvml.install(Card("GPU-a", capability=(7, 5), computing=[1]))
    requires = '[requires]\ndevices = 2\ncapabilities = ["bfloat16", "graphs"]'
    report, checks = doctor(profile("cuda", more=requires))
    assert not report["fit"]
    assert "requires bfloat16 (bfloat16 kernels); 2 devices" in checks["profile"]["detail"]


@pytest.mark.parametrize(
    ("torch", "named"),
    [
        ("raise ImportError('libcudart.so is missing')", "libcudart.so is missing"),
        ("import os; os.write(2, b'last words'); os._exit(9)", "last words"),
    ],
)
def test_a_stack_that_cannot_run_a_kernel_is_unfit(machine, doctor, profile, torch, named):
    machine.nvml.install(Card("GPU-a"))
    report, checks = doctor(profile("cuda", torch))
    assert not report["fit"]
    assert named in checks["kernel"]["detail"]


@pytest.mark.parametrize(
    ("error", "xid", "named"), [(1, 13, "1 wrong"), (np.nan, 13, "1 wrong"), (0, 48, "Xid 48")]
)
def test_a_bad_result_or_a_fault_during_the_kernel_is_unfit(
    machine, monkeypatch, doctor, profile, error, xid, named
):
    class Faulty(Supervisor):
        def run(self, work, seconds):
            (left, right), _ = pickle.loads(work.arguments)
            self.start("kernel")
            machine.nvml.raise_xid(card, xid)
            product = np.array(left, float) @ right
            product[3, 5] += error
            return product

    machine.nvml.install(card := Card("GPU-a"))
    monkeypatch.setattr(kernel, "Supervisor", Faulty)
    report, checks = doctor(profile("cuda"))
    assert not report["fit"]
    assert named in checks["kernel"]["detail"]


@pytest.mark.parametrize(
    ("found", "status"), [(("torch", "vllm"), "warn"), (("vllm", "verl"), "fail")]
)
def test_only_verl_may_be_missing(monkeypatch, doctor, found, status):
    packages = {name: examination.Package(version="1") for name in found}
    monkeypatch.setattr(examination, "stack_packages", lambda pythonpath: packages)
    assert doctor("cuda")[1]["stack"]["status"] == status


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_the_output_holds_no_secret_and_no_terminal_control(machine, monkeypatch, capsys, options):
    monkeypatch.setenv("HF_TOKEN", "hunter2hunter2")
    machine.answer("npu-smi info", "\x1b]0;title\x07 hunter2hunter2 http://me:swordfish@proxy")
    assert main(["doctor", "--target", "ascend", *options]) == 75
    text = capsys.readouterr().out
    assert "proxy" in text
    assert not any(part in text for part in ("hunter2", "swordfish", "\x1b", "\x07"))
