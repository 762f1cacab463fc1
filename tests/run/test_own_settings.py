"""A user's suite runs under their pytest configuration, which reaches no other suite."""

import shlex
import signal
from textwrap import dedent

import pytest

from rig.runs import VHIL, until
from vhil.core.errors import UsageError
from vhil.core.locations import SUITES
from vhil.run.config_files import by_config_file, config_file_of


def write(rig, name, text=""):
    file = rig.root / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(dedent(text))


def configure(rig, folder, *lines):
    write(rig, f"{folder}/pytest.ini", "\n".join(["[pytest]", *lines]))


@pytest.fixture
def projects(rig):
    """Each has a `helper` of its own, which the other must not get."""
    for name in "ab":
        configure(rig, name, "pythonpath = src")
        write(rig, f"{name}/src/helper.py", f"NAME = '{name}'")
        for number in "12":
            source = f"import helper\ndef test_{name}{number}(): assert helper.NAME == '{name}'"
            rig.suite(source, f"{name}/hil/test_{number}.py")


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({}, None),
        ({"pyproject.toml": "[project]\nname = 'x'"}, None),
        ({"tox.ini": "[pytest]", "hil/pyproject.toml": "[project]"}, "tox.ini"),
        ({"setup.cfg": "[tool:pytest]", "hil/pytest.ini": ""}, "hil/pytest.ini"),
        ({"pyproject.toml": "[tool.pytest.ini_options]", "tox.ini": "[pytest]"}, "pyproject.toml"),
    ],
)
def test_the_nearest_file_with_pytest_settings_is_the_suites(rig, files, found):
    for name, text in (files | {"hil/test_it.py": ""}).items():
        write(rig, name, text)

    assert config_file_of(f"{rig.root}/hil/test_it.py::test_a") == (found and rig.root / found)


def test_built_in_suites_have_no_file_and_go_first(rig):
    configure(rig, ".")

    assert list(by_config_file([str(rig.root), str(SUITES / "device")])) == [
        None,
        rig.root / "pytest.ini",
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [("pyproject.toml", b"[x"), ("pytest.ini", b"\xff\xfe\0"), ("setup.cfg", b"[pytest]")],
)
def test_a_broken_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(UsageError, match=f"{name}: .*Correct that file"):
        config_file_of(str(tmp_path))


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_suite_gets_what_plain_pytest_would_give_it(rig, workers):
    del rig.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
    rig.environment["PYTHONOPTIMIZE"] = "1"
    write(rig, "site/ours-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: ours\nVersion: 1")
    write(rig, "site/ours-1.dist-info/entry_points.txt", "[pytest11]\nours = our_plugin")
    write(rig, "site/our_plugin.py", "import pytest\n@pytest.fixture\ndef installed(): ...")
    write(rig, "conftest.py", "import pytest\n@pytest.fixture\ndef above(): ...")
    write(rig, "mine/beside.py")
    configure(
        rig,
        ".",
        "python_files = check_*.py",
        "markers = slow",
        "addopts = --strict-markers -m 'not slow'",
        # The stack may bring a pytest-asyncio that warns as it starts.
        "filterwarnings = error\n  ignore:.*asyncio_default_fixture_loop_scope",
    )
    source = """
        import beside, warnings
        def test_fixtures(above, installed, cache, on_device): on_device("pid")
        def test_warns(): warnings.warn("old")
        def test_asserts(): assert 1 == 2
        @pytest.mark.slow
        def test_slow(): ...
    """
    rig.suite(source, "mine/check_it.py")

    run = rig.run("mine", "-n", workers).ended(1)

    assert run.outcomes == {"fixtures": "passed", "warns": "failed", "asserts": "failed"}
    assert run["warns"].nodeid == "mine/check_it.py::test_warns"
    assert run.stored.info.problems == []


def test_a_suite_with_no_file_has_strict_markers(rig):
    write(rig, "pyproject.toml", "[project]\nname = 'ours'")
    rig.suite("@pytest.mark.unheard_of\ndef test_it(): ...")

    assert "unheard_of" in rig.run().ended(2).text


def test_children_import_from_pythonpath_only_what_nothing_else_provides(rig):
    configure(rig, ".", "pythonpath = 'our @ src'")
    for name in ("myrl", "torch", "editable"):
        write(rig, f"our @ src/{name}.py", "__version__ = 'ours'")
    # As setuptools installs an editable package: by a finder that comes after `sys.path`.
    write(rig, "checkout/editable.py", "__version__ = 'installed'")
    finder = f"""
        import sys, importlib.machinery
        class Finder:
            def find_spec(name, path, target=None):
                return importlib.machinery.PathFinder.find_spec(name, ["{rig.root}/checkout"])
        sys.meta_path.append(Finder)
    """
    write(rig, "site/sitecustomize.py", finder)
    rig.suite("def test_it(on_device, record): record.evidence(seen=on_device('versions'))")
    workload = """
        def versions():
            return [__import__(name).__version__ for name in ("myrl", "torch", "editable")]
    """
    write(rig, "mine/workloads.py", workload)

    for run in (rig.run().ended(0), rig.pytest("mine").ended(0)):
        assert run["it"].evidence["seen"] == ["ours", "2.0.0", "installed"]
        assert run.stored.info.packages["torch"].path.startswith(str(rig.site))


def test_settings_and_conftest_do_not_reach_a_built_in_suite(rig):
    rig.profile('without = ["vllm"]')
    configure(rig, ".", "addopts = -k test_mine", "python_functions = test_mine")
    write(rig, "conftest.py", "def pytest_collection_modifyitems(items): del items[1:]")
    rig.environment["PYTEST_ADDOPTS"] = "-k mine"
    rig.suite("def test_mine(): ...")

    alone, both = rig.run("serving"), rig.run("mine", "serving").ended(0)

    assert len(alone.outcomes) > 1
    assert both.outcomes == alone.outcomes | {"mine": "passed"}


def test_addopts_cannot_bring_in_a_built_in_suite(rig):
    configure(rig, ".", f"addopts = {SUITES / 'device'}")
    rig.suite("def test_it(): ...")

    assert "is a built-in test, and cannot run under" in rig.run().ended(2).text


@pytest.mark.parametrize("option", ["--setup-only", "--collect-only"])
@pytest.mark.slow
def test_addopts_that_runs_no_body_is_no_pass(rig, projects, option):
    configure(rig, "b", "pythonpath = src", f"addopts = {option}")

    run = rig.run("a", "b").ended(1)

    assert run.outcomes == {"a1": "passed", "a2": "passed", "b1": "not-run", "b2": "not-run"}


def test_two_configurations_make_one_run(rig, projects):
    rig.suite("def test_flaky(on_device): on_device('fail_once', 'x')", "b/hil/test_3.py")

    run = rig.run("a/hil", "b/hil", "-n", "2", "--reruns", "1", "--allow-flaky").ended(0)

    assert run.outcomes == dict.fromkeys(["a1", "a2", "b1", "b2"], "passed") | {"flaky": "flaky"}
    assert all(f"{done}/5" in run.text for done in range(1, 6))
    assert run.text.count("standin (float32, premerge) on") == 1
    assert [test.devices for test in run.stored.info.planned] == [0, 0, 0, 0, 1]
    again = rig.start(*VHIL, *shlex.split(run["b1"].rerun)[1:], "--report-dir", "{out}")
    assert again.ended(0).outcomes == {"b1": "passed"}


@pytest.mark.slow
def test_shards_split_one_plan(rig, projects):
    shards = [rig.run("a", "b", "--shard", f"{index}/3").ended(0) for index in (1, 2, 3)]

    assert [list(shard.outcomes) for shard in shards] == [["a1", "b2"], ["a2"], ["b1"]]
    rig.start(*VHIL, "gate", *(shard.folder for shard in shards)).ended(0)
    assert "shard 3/3" in rig.start(*VHIL, "gate", shards[0].folder, shards[1].folder).ended(1).text
    listed = rig.run("a", "b", "--shard", "2/3", "--", "--co", "-q").ended(0).text
    assert [line for line in listed.splitlines() if "::" in line] == ["a/hil/test_2.py::test_a2"]


@pytest.mark.slow
def test_one_configuration_may_have_nothing_to_run(rig, projects):
    rig.suite("pytestmark = pytest.mark.nightly\ndef test_c(): ...", "c/test_it.py")

    assert rig.run("a", "b", "c", "--", "-k", "b1 or test_c").ended(0).outcomes == {"b1": "passed"}


@pytest.mark.slow
def test_a_test_under_nested_files_runs_once_under_the_nearer(rig):
    configure(rig, "outer")
    configure(rig, "outer/inner")
    source = "def test_it(pytestconfig): assert pytestconfig.rootpath.name == 'inner'"
    rig.suite(source, "outer/inner/test_it.py")

    assert rig.run("outer/inner", "outer").ended(0).outcomes == {"it": "passed"}


@pytest.mark.slow
def test_exitfirst_stops_the_run_from_the_command_line_and_one_pytest_from_addopts(rig, projects):
    rig.suite("def test_a1(): assert False", "a/hil/test_1.py")
    stopped = rig.run("a", "b", "--", "-x").ended(1)
    configure(rig, "a", "pythonpath = src", "addopts = -x")

    run = rig.run("a", "b").ended(1)

    assert stopped.outcomes == {"a1": "failed", "a2": "not-run", "b1": "not-run", "b2": "not-run"}
    assert run.outcomes == stopped.outcomes | {"b1": "passed", "b2": "passed"}


@pytest.mark.slow
def test_an_earlier_pytests_failure_does_not_explain_a_later_ones(rig, projects):
    rig.suite("def test_a1(): assert False", "a/hil/test_1.py")
    write(rig, "b/conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 1")

    assert "no test's result says why" in rig.run("a", "b").ended(1).text


@pytest.mark.parametrize(
    ("file", "text", "arguments", "message"),
    [
        ("b/hil/test_3.py", "import absent", [], "No module named 'absent'"),
        ("b/conftest.py", "import absent", [], "cannot collect the tests that run under"),
        ("b/conftest.py", "", ["--", "--nonsense"], "must suit every suite"),
    ],
)
@pytest.mark.slow
def test_no_test_runs_if_one_configuration_cannot_collect(
    rig, projects, file, text, arguments, message
):
    write(rig, file, text)

    run = rig.run("a", "b", *arguments).ended(2)

    assert message in run.text
    assert run.outcomes == {}


@pytest.mark.slow
def test_a_test_that_was_not_there_for_the_plan_is_not_dropped(rig, projects):
    late = rig.root / "b" / "hil" / "test_late.py"
    rig.suite(f"def test_a1(): open('{late}', 'w').write('def test_c(): ...')", "a/hil/test_1.py")

    assert "different tests, such as b/hil/test_late.py" in rig.run("a", "b").ended(2).text


@pytest.mark.slow
def test_an_interrupt_starts_no_further_pytest(rig, projects):
    rig.suite("def test_a2(): flag('busy').touch(); signal.pause()", "a/hil/test_2.py")
    run = rig.run("a", "b")
    until(rig.flag("busy").exists)

    run.process.send_signal(signal.SIGINT)

    rest = dict.fromkeys(["a2", "b1", "b2"], "not-run")
    assert run.ended(130).outcomes == {"a1": "passed"} | rest
