"""Children that never start, and deadlines across several children."""

import pytest

TWO_TESTS = """
def test_first(on_device):
    on_device("pid")

def test_second(on_device):
    flag("mended").touch()
    on_device("pid")
"""


def break_import(rig, how):
    broken = f"from standin_device import flag\nif not flag('mended').exists():\n    {how}\n"
    rig.torch.write_text(broken + rig.torch.read_text())
    rig.suite(TWO_TESTS)


@pytest.mark.parametrize(
    ("how", "line"),
    [
        ("raise ImportError('libcudart.so.13: cannot open shared object file')", "libcudart"),
        ("import os; os.abort()", "SIGABRT"),
    ],
)
def test_a_stack_that_cannot_be_imported_is_named(rig, how, line):
    break_import(rig, how)
    rig.suite(TWO_TESTS.replace('"pid"', '"torch:__dir__"'))

    run = rig.run().ended(1)

    assert run.outcomes == {"first": "failed", "second": "passed"}
    assert line in run["first"].cause.line
    assert "torch.py" in (run.stored.folder / run["first"].logs[0]).read_text()


def test_a_failed_adaptation_is_named(rig):
    with (rig.site / "standin_device.py").open("a") as plugin:
        plugin.write('Plugin.adaptations = {"no_such_adaptation:patch": "a test"}\n')
    rig.suite("def test_it(on_device): on_device('pid')")

    assert "no_such_adaptation" in rig.run().ended(1)["it"].cause.line


def test_a_deadline_saves_the_stacks_of_every_rank_and_of_idle_children(rig):
    rig.profile("limits.call_seconds = 2")
    rig.suite("""
        @pytest.mark.devices(2)
        def test_it(on_device, on_devices):
            on_device("start_worker", timeout=200)
            on_devices(("hang",), ("hang",), ("pid",))
    """)

    run = rig.run().ended(1)

    stacks = [run.stored.folder / log for log in run["it"].logs if log.endswith(".stacks.txt")]
    assert run["it"].cause.kind == "hang"
    assert len(stacks) == 4
    assert all("in serve" in file.read_text() for file in stacks)
    assert "in wait_in_a_collective" in run["it"].cause.detail
