"""The xdist scheduler, with real workers and stand-in devices."""

import pytest

MIX = """
@pytest.fixture(scope="session", autouse=True)
def once_a_worker():
    with flag("sessions").open("a") as file:
        file.write(os.environ["PYTEST_XDIST_WORKER_COUNT"] + "\\n")

def meet(name, count):
    import time
    flag(f"{name}.{os.getpid()}").touch()
    while len(list(flag("").glob(f"{name}.*"))) < count:
        time.sleep(0.01)

@pytest.mark.devices(3)
@pytest.mark.parametrize("turn", range(2))
def test_whole(on_device, turn):
    on_device("pid")

@pytest.mark.devices(2)
def test_wide(on_device):
    on_device("pid")
    meet("pair", 2)

def test_narrow(on_device):
    on_device("pid")
    meet("pair", 2)
"""


@pytest.fixture(scope="module")
def run(shared_rig):
    shared_rig.environment["STANDIN_COUNT"] = "3"
    shared_rig.suite(MIX)
    return shared_rig.run("mine", "-n", "auto").ended(0)


def test_auto_means_a_worker_a_device(run, shared_rig):
    assert set(shared_rig.flag("sessions").read_text().split()) == {"3"}


def test_wide_tests_go_first_and_narrow_ones_fill_the_gaps(run):
    assert list(run.outcomes)[:2] == ["whole[0]", "whole[1]"]
    assert sorted(run["wide"].devices + run["narrow"].devices) == ["dev0", "dev1", "dev2"]
    assert "waiting for" not in run.text


def test_session_fixtures_outlast_a_job(run, shared_rig):
    assert len(shared_rig.flag("sessions").read_text().split()) == 2


def test_the_rest_of_a_dead_workers_job_runs_elsewhere(rig):
    rig.suite("""
        @pytest.fixture
        def start_server():
            "Makes one job of these tests."

        @pytest.fixture(autouse=True)
        def grouped(start_server): ...

        def test_first(): ...
        def test_dies(): os.kill(os.getpid(), signal.SIGKILL)
        def test_last(): ...
    """)
    (rig.site / "vllm.py").touch()

    run = rig.run("mine", "-n", 2).ended(1)

    assert len({test.group for test in run.stored.info.planned} - {""}) == 1
    assert run.outcomes == {"first": "passed", "dies": "failed", "last": "passed"}


def test_workers_that_disagree_on_the_tests_are_refused(rig):
    rig.suite("""
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_it(pid): ...
    """)

    assert "collected different tests" in rig.run("mine", "-n", 2).ended(2).text


def test_tests_are_grouped_by_what_they_declare_and_not_by_a_parameters_name(rig):
    rig.suite("""
        @pytest.mark.parametrize("role", "ab")
        def test_plain(role): ...

        @pytest.mark.shares_engine("size")
        @pytest.mark.parametrize("size", [1, 2])
        class TestDeclared:
            def test_x(self, size): ...
            def test_y(self, size): ...

        @pytest.mark.parametrize("role", "ab")
        def test_last(role): ...
    """)

    order = list(rig.run().ended(0).outcomes)

    assert order == ["plain[a]", "plain[b]", "last[a]", "last[b]", "x[1]", "y[1]", "x[2]", "y[2]"]


def test_sharing_by_a_parameter_that_is_not_there_is_refused(rig):
    rig.suite("""
        @pytest.mark.shares_engine("modle")
        @pytest.mark.parametrize("model", "ab")
        def test_it(model): ...
    """)

    assert "Did you mean 'model'?" in rig.run().ended(2).text
