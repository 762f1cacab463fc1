"""`vhil prove` on a user's suite."""

import json

import pytest

from rig.runs import VHIL
from vhil.cli.main import main

SUITE = """
@pytest.mark.parametrize("count", [1, 8, 9])
def test_sum(on_device, count):
    assert on_device("sum_of_ones", count) == 8, "the sum is wrong"

def test_other(on_device):
    on_device("sum_of_ones", 1)
"""
FAULTS = '''
from vhil.workload import fault, replacing, witness

def add(amount):
    @replacing("torch:ones.item")
    def item(original, tensor):
        witness()
        return original(tensor) + amount

@fault("sum", "test_it.py::test_sum", r"sum is wrong", size=1.0)
def strides_ignored(size):
    """Named as a built-in fault is."""
    add(size)

@fault("sum", "test_it.py::test_other", r"sum is wrong")
def unseen():
    add(1)

@fault("sum", "./test_it.py", r"sum is wrong")
def caught_somewhere_in_the_file():
    add(1)
'''


def test_a_suites_own_faults_are_proved(rig):
    rig.suite(SUITE, "my suite@1/test_it.py")
    folder = rig.root / "my suite@1"
    (folder / "faults.py").write_text(FAULTS)
    (folder / "workloads.py").write_text(
        "import torch\ndef sum_of_ones(count): return torch.ones(count).sum().item()"
    )

    run = rig.start(*VHIL, "prove", "my suite@1", "--target=standin.toml", "--report-dir={out}")

    proofs = json.loads((run.ended(1).folder / "proofs.json").read_text())
    assert {proof["fault"]: proof["verdict"] for proof in proofs} == {
        "strides-ignored": "caught",
        "unseen": "missed",
        "caught-somewhere-in-the-file": "caught",
    }
    assert proofs[0]["test"] == "my suite@1/test_it.py::test_sum"


@pytest.mark.parametrize(
    ("test", "body", "code", "message"),
    [
        ("test_it", "undefined()", 1, "name 'undefined' is not defined"),
        ("test_it", "witness()", 1, "Call it inside the function that replaces"),
        ("test_it", "replacing('torch.ones')", 1, "needs a colon"),
        ("test_absent", "pass", 2, "Correct its name in faults.py"),
        ("test_slow", "pass", 2, "Give its fault nightly=True"),
    ],
)
@pytest.mark.slow
def test_a_fault_that_cannot_be_put_in_says_why(rig, test, body, code, message):
    rig.suite("""
        def test_it(on_device): assert on_device("pid")

        @pytest.mark.nightly
        def test_slow(on_device): assert on_device("pid")
    """)
    (rig.root / "mine/faults.py").write_text(
        "from vhil.workload import fault, replacing, witness\n"
        f"@fault('sum', 'test_it.py::{test}', '')\ndef wrong(): {body}"
    )

    run = rig.start(*VHIL, "prove", "mine", "--target=standin.toml", "--report-dir={out}")

    assert message in run.ended(code).text
    assert "Traceback" not in run.text


@pytest.fixture
def listed(tmp_path, monkeypatch, capsys):
    def listed(source, name="hil"):
        (tmp_path / "hil").mkdir()
        (tmp_path / "hil/test_it.py").touch()
        (tmp_path / "hil/faults.py").write_text(source)
        monkeypatch.chdir(tmp_path)
        return main(["prove", "--list", name]), "".join(capsys.readouterr())

    return listed


def test_one_fault_of_a_folder_can_be_named(listed):
    code, text = listed(FAULTS, "hil::unseen")

    assert (code, text.split()) == (0, ["unseen", "hil", "sum"])


def test_a_test_file_is_not_taken_for_a_folder(listed):
    code, text = listed(FAULTS, "hil/test_it.py")

    assert code == 2
    assert "Name the suite's folder" in text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "has no faults.py with a function under @fault"),
        ("def (", "SyntaxError"),
        ("\nimport absent", "faults.py:2: ModuleNotFoundError"),
        (FAULTS.replace("size=", "sise="), "sise"),
        (FAULTS.replace("test_it.py::test_other", "hil/test_it.py"), "from the suite's folder"),
        (FAULTS.replace("sum is wrong", "sum ("), "no regular expression"),
        (FAULTS.replace("size=1.0", "needs=('graph',)"), "Did you mean 'graphs'?"),
        (FAULTS.replace("size=1.0", "needs=('graphs')"), "takes tuples"),
        (FAULTS.replace("size=1.0", "size=1.0, dtypes=('fp32',)"), "Did you mean 'float32'?"),
        (FAULTS.replace("ignored(size)", "ignored()"), "is called as strides_ignored(size)"),
        (FAULTS.replace("unseen()", "unseen(size)"), "is called as unseen()"),
        (FAULTS.replace("def unseen", "async def unseen"), "never awaited"),
        ("import test_it", "Write `from . import test_it`"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(listed, source, message):
    code, text = listed(source)

    assert code == 2
    assert message in text
    assert "Traceback" not in text


def test_a_required_folders_faults_are_known_by_name_and_have_its_pythonpath(rig):
    rig.suite(SUITE, "hil/test_it.py")
    rig.profile('requires.suites = ["./hil"]')
    (rig.root / "pytest.ini").write_text("[pytest]\npythonpath = src%41")
    (rig.root / "src%41").mkdir()
    (rig.root / "src%41/myrl.py").touch()
    (rig.root / "hil/faults.py").write_text(f"import myrl\n{FAULTS}")
    (rig.root / "hil/workloads.py").write_text(
        "import torch\ndef sum_of_ones(count): return torch.ones(count).sum().item()"
    )

    name = "caught-somewhere-in-the-file"
    run = rig.start(*VHIL, "prove", name, "--target=standin.toml", "--report-dir={out}")

    assert "1 caught" in run.ended(0).text
