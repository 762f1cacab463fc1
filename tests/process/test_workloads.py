"""Naming a workload, and the modules that a suite's tests and workloads share."""

import subprocess
import sys
from textwrap import dedent

import pytest

from vhil import UsageError, deferred_imports

FILES = {
    "__init__.py": "",
    "shapes.py": """
        from dataclasses import dataclass

        @dataclass
        class Shape:
            rows: int
    """,
    "workloads.py": """
        import subprocess, sys
        import torch
        from .shapes import Shape

        def doubled(shape: Shape, by: int = 2) -> Shape:
            return Shape(shape.rows * by)

        ENABLED = False

        class Local: ...

        def local(): return Local()
        def rows(): yield 1
        def calls_the_stack_wrongly(): torch.ones().item(1)

        def seen_by_a_worker() -> bool:
            return not subprocess.call([sys.executable, "-c", f"import {__package__}.shapes"])
    """,
    "unparsed.py": "def (",
    "absolute.py": "import shapes",
    "lacking.py": "import no_such_kernels",
    "test_it.py": """
        import sys, pytest
        from functools import partial
        from vhil import OnDevice, deferred_imports
        from .shapes import Shape

        with deferred_imports():
            from . import absent, absolute, lacking, unparsed, workloads
            from .workloads import doubled
            import team.hil.workloads as by_its_whole_name

        def test_typed(on_device: OnDevice) -> None:
            assert on_device(workloads.doubled, Shape(2)) == Shape(4)
            assert on_device(doubled, Shape(2), by=3).rows == 6
            assert on_device(by_its_whole_name.doubled, Shape(1), stock=True).rows == 2
            assert "torch" not in sys.modules

        def test_together(on_devices):
            assert on_devices(partial(doubled, Shape(1), by=5), (doubled, Shape(1))) == [
                Shape(5), Shape(2)
            ]

        def test_worker(on_device):
            assert on_device("seen_by_a_worker")

        def test_called_here():
            doubled(Shape(1))

        def test_absent(on_device):
            on_device(absent.anything)

        def test_lambda(on_device):
            on_device(lambda: 1)

        @pytest.mark.parametrize("workload", [doubled], ids=repr)
        def test_as_a_parameter(on_device, workload):
            assert workload == workloads.doubled != workloads.rows
            assert on_device(workload, Shape(1)).rows == 2

        def test_misspelt(on_device): on_device(workloads.dubled)
        def test_module(on_device): on_device(workloads)
        def test_no_argument(on_device): on_device(doubled)
        def test_lambda_argument(on_device): on_device(doubled, lambda: 1)
        def test_constant(): assert workloads.ENABLED
        def test_constant_compared(): assert workloads.ENABLED != False
        def test_constant_passed(on_device): on_device(doubled, workloads.ENABLED)
        def test_own_class(on_device): on_device(workloads.local)
        def test_generator(on_device): on_device(workloads.rows)
        def test_unparsed(on_device): on_device(unparsed.anything)
        def test_absolute(on_device): on_device(absolute.anything)
        def test_lacking(on_device): on_device(lacking.anything)
        def test_drift(on_device): on_device(workloads.calls_the_stack_wrongly)

        def test_still_no_stack():
            assert "torch" not in sys.modules
    """,
}


@pytest.fixture(scope="module")
def suite(shared_rig):
    folder = shared_rig.root / "my tests" / "team" / "hil"
    folder.mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    for name, text in FILES.items():
        (folder / name).write_text(dedent(text))
    return folder


@pytest.fixture(scope="module", params=["run", "pytest"])
def run(request, shared_rig, suite):
    return getattr(shared_rig, request.param)(suite)


@pytest.mark.parametrize(
    "name", ["typed", "together", "worker", "as_a_parameter[workloads.doubled]", "still_no_stack"]
)
def test_a_package_has_one_name_in_pytest_a_child_and_its_workers(run, name):
    assert run[name].outcome == "passed", run.text


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("called_here", "as in on_device(doubled, ...)"),
        ("absent", "absent.py is missing"),
        ("lambda", "top-level function"),
        ("misspelt", "Did you mean 'doubled'?"),
        ("module", "workloads is a module"),
        ("no_argument", "'shape'. Check the test's call"),
        ("lambda_argument", "an argument of doubled cannot be sent"),
        ("constant", "workloads.ENABLED is a deferred name"),
        ("constant_compared", "workloads.ENABLED is a deferred name"),
        ("constant_passed", "workloads.ENABLED is a deferred name"),
        ("own_class", "a module other than workloads.py"),
        ("generator", "Return plain data"),
        ("unparsed", "unparsed.py:1: SyntaxError"),
        ("absolute", "Write `from . import shapes`"),
    ],
)
def test_a_wrong_name_is_the_users_to_fix(run, name, advice):
    assert run[name].cause.kind == "bad-setup"
    assert advice in run[name].cause.line


@pytest.mark.parametrize(
    ("name", "kind"), [("lacking", "missing-dependency"), ("drift", "api-drift")]
)
def test_what_the_stack_refuses_is_not_put_down_to_the_suite(run, name, kind):
    assert run[name].cause.kind == kind


def test_a_star_import_is_refused():
    source = "with deferred_imports():\n    from workloads import *"

    with pytest.raises(UsageError, match="Name each workload"):
        exec(source, {"deferred_imports": deferred_imports, "__file__": __file__})


def test_a_package_named_like_the_stack_does_not_replace_it(rig):
    rig.suite("def test_it(on_device): assert on_device('version') == '2.0.0'", "torch/test_it.py")
    (rig.root / "torch/__init__.py").write_text("__version__ = 'mine'")
    (rig.root / "torch/workloads.py").write_text(
        "import torch\nversion = lambda: torch.__version__"
    )

    assert rig.run("torch").ended(0).outcomes == {"it": "passed"}


STACK = "torch", "transformers", "vllm", "verl", "ray", "openai", "huggingface_hub"


@pytest.mark.slow
def test_mypy_checks_the_call_and_its_result(suite, tmp_path):
    wrong = suite / "wrong.py"
    wrong.write_text(
        dedent("""
        from vhil import Engine, OnDevice, deferred_imports
        from .shapes import Shape
        with deferred_imports():
            from . import workloads
        def calls(on_device: OnDevice) -> None:
            on_device(workloads.doubled, Shape(1), by=3).rows
            on_device(workloads.doubled, Shape(1), stock=True, timeout=3).rows
            on_device(workloads.doubled, "a shape")  # wrong
            on_device(workloads.doubled, Shape(1)).columns  # wrong
            on_device(workloads.trebled)  # wrong
        """)
    )
    unread = ",".join(f"{name}.*" for name in ("_pytest", *STACK))
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{unread}]\nfollow_imports = skip")

    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", wrong]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    lines = enumerate(wrong.read_text().splitlines(), start=1)
    marked = {str(number) for number, line in lines if line.endswith("# wrong")}
    assert {line.split(":")[1] for line in report.splitlines() if ": error" in line} == marked, (
        report
    )
