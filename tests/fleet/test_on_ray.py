"""`vhil run --ray` on a real two-node cluster. The last test kills one node."""

import importlib.util
import json
import shutil
import socket
from pathlib import Path

import psutil
import pytest

from fleet.loopback import LoopbackCluster
from rig.runs import PATIENCE, VHIL, register_plugin, until
from vhil.results.folder import read_target

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
]

MIXED = """
def test_first(on_device, record):
    on_device("say", "said on " + os.environ["NODE_NAME"])
    record.evidence(
        process=os.getpid(),
        file=__file__,
        visible=on_device("variable", "STANDIN_VISIBLE"),
        colour=on_device("variable", "COLOUR"),
        ray=[on_device("variable", name) for name in ("RAY_RAYLET_PID", "RAY_AUTH_TOKEN")],
        threads=os.environ.get("OMP_NUM_THREADS"),
        leases=os.listdir(os.environ["VHIL_LEASE_DIR"]),
    )

def test_second(on_device, record, inherited):
    record.evidence(child=on_device("pid"), process=os.getpid())

def test_wrong(on_device):
    on_device("fail", "a wrong answer")

@pytest.mark.needs("graphs")
def test_lacking(): ...

@pytest.mark.other
def test_vendor(): ...

@pytest.mark.standin
@pytest.mark.devices(2)
def test_pair(on_device, record):
    record.evidence(visible=on_device("variable", "STANDIN_VISIBLE"))
"""
HANGING = """
def test_before(on_device):
    on_device("pid")

def test_during(on_device):
    if flag("go").exists():
        return
    on_device("litter")
    on_device("say", "busy")
    on_device("meet", "busy-" + os.environ["NODE_NAME"], "go")

def test_after(on_device):
    on_device("pid")
"""


@pytest.fixture(scope="module")
def cluster(shared_rig):
    """Node a offers its second device as a GPU and as an NPU. Node b offers both, as NPUs."""
    rig = shared_rig
    register_plugin(rig.site, "other", "standin_device:OtherVendor")
    (rig.root / "other.toml").write_text('extends = "standin.toml"\ndevice = "other"\n')
    rig.environment.pop("OMP_NUM_THREADS", None)
    second = {"CUDA_VISIBLE_DEVICES": "1", "ASCEND_RT_VISIBLE_DEVICES": "1"}
    with LoopbackCluster() as made:
        made.add("a", rig.environment | second, num_gpus=1, resources={"NPU": 1})
        made.add("b", rig.environment | {"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, resources={"NPU": 2})
        rig.environment |= made.access | {"STANDIN_COUNT": "0"}
        yield made


def start(rig, cluster, *arguments):
    for flag in rig.state.iterdir():
        flag.unlink()
    own = ("--ray", cluster.address, "--report-dir", "{out}")
    return rig.start(*VHIL, "run", *own, *arguments)


def supervised(rig):
    """The processes of runs, as against Ray's own."""
    found = []
    for process in rig.processes():
        try:
            if any(
                word in " ".join(process.cmdline())
                for word in ("vhil.", "ray::NodeRunner", "wait_in")
            ):
                found.append(process)
        except psutil.Error:
            continue
    return found


@pytest.fixture(scope="module")
def mixed(shared_rig, cluster):
    rig = shared_rig
    rig.profile('environment = {COLOUR = "teal"}\nrequires = {devices = 2}')
    rig.suite(MIXED, "above/mine/test_it.py")
    (rig.root / "above" / "conftest.py").write_text(
        "import pytest\n@pytest.fixture\ndef inherited(): ..."
    )
    targets = ("--target", "standin.toml", "--target", "other.toml")
    return start(rig, cluster, "above/mine", *targets).ended(1)


def other_results(run):
    results = read_target(run.folder / "other").results
    return {result.nodeid.rpartition("::test_")[2]: result for result in results}


def test_one_command_covers_two_kinds_of_device_from_a_machine_with_none(mixed):
    both = {"first": "passed", "second": "passed", "wrong": "failed", "lacking": "skipped"}

    assert mixed.outcomes == both | {"vendor": "skipped", "pair": "passed"}
    outcomes = {name: result.outcome.value for name, result in other_results(mixed).items()}
    assert outcomes == both | {"vendor": "passed", "pair": "skipped"}
    assert mixed["wrong"].rerun.startswith("vhil run above/mine/test_it.py::test_wrong --target")
    assert "--ray 127.0.0.1:" in mixed["wrong"].rerun


def test_each_suite_runs_under_its_own_settings_in_one_sharded_plan(shared_rig, cluster):
    rig = shared_rig
    rig.suite("def test_plain(pytestconfig): assert not pytestconfig.getini('pythonpath')")
    for name in "ab":
        source = f"@pytest.mark.ours\ndef test_{name}(on_device): assert on_device('lib:answer')"
        rig.suite(f"import lib\n{source}", f"project/hil/test_{name}.py")
    (rig.root / "project" / "src").mkdir()
    (rig.root / "project" / "src" / "lib.py").write_text("def answer(): return 42")
    (rig.root / "project" / "pytest.ini").write_text("[pytest]\npythonpath = src\nmarkers = ours")
    rig.profile('requires.suites = ["./hil"]', "project/standin")
    arguments = ("mine/test_it.py", "project/hil", "--target", "project/standin.toml")

    shards = [start(rig, cluster, *arguments, f"--shard={n}/2").ended(0) for n in (1, 2)]

    assert [run.outcomes for run in shards] == [{"plain": "passed", "b": "passed"}, {"a": "passed"}]
    rig.start(*VHIL, "gate", *(run.folder for run in shards), "--require", "standin").ended(0)


def test_a_test_leases_the_devices_that_ray_gave_in_ascending_order(mixed):
    first = other_results(mixed)["first"]

    assert (first.node, first.evidence["visible"]) == ("a", "dev1")
    assert "dev1.users" in first.evidence["leases"]
    assert (mixed["pair"].node, mixed["pair"].evidence["visible"]) == ("b", "dev0,dev1")


def test_tests_that_share_a_child_stay_together(mixed):
    # The child itself goes as soon as the other target waits for node a's device.
    assert mixed["first"].evidence["process"] == mixed["second"].evidence["process"]


def test_the_suite_and_profile_are_sent_and_rays_variables_are_not_inherited(mixed, cluster):
    evidence = mixed["first"].evidence

    assert Path(evidence["file"]).is_relative_to(cluster.root / mixed["first"].node)
    assert (evidence["colour"], evidence["ray"], evidence["threads"]) == ("teal", [None] * 2, None)


def test_logs_and_each_nodes_environment_come_back(mixed, cluster):
    first, stored = mixed["first"], mixed.stored

    assert f"said on {first.node}" in (stored.folder / first.logs[0]).read_text()
    assert "a wrong answer" in (stored.folder / "junit.xml").read_text()
    nodes = [(n.name, len(n.devices), n.packages["torch"].version) for n in stored.info.nodes]
    assert nodes == [("a", 2, "2.0.0"), ("b", 2, "2.0.0")]
    assert "<dt>node</dt><dd><b>b</b>" in (mixed.folder / "index.html").read_text()
    until(lambda: not cluster.task_folders())


def test_a_warm_parent_is_started_once_a_task_and_not_by_the_survey(mixed):
    tasks = [log.parts[-3] for log in mixed.stored.folder.glob("logs/*/*/parents/*.log")]

    assert tasks
    assert len(tasks) == len(set(tasks))
    assert "survey" not in tasks


def test_versions_and_resources_are_checked_before_any_test(shared_rig, cluster):
    rig, site = shared_rig, cluster.root / "b" / "site"
    rig.suite(HANGING)
    (site / "vhil-9.9.dist-info").mkdir()
    (site / "vhil-9.9.dist-info" / "METADATA").write_text("Name: vhil\nVersion: 9.9\n")
    try:
        run = start(rig, cluster, "mine", "--target", "standin.toml", "--target", "cpu").ended(2)
    finally:
        shutil.rmtree(site / "vhil-9.9.dist-info")

    assert "standin: b: it has vhil 9.9 (source" in run.text
    assert run.outcomes == {}
    [problem] = read_target(run.folder / "cpu").info.problems
    assert problem.exit_code == 75
    assert "no node of the cluster offers the resource CPU" in problem.message


def test_sigterm_while_the_cluster_is_silent_ends_with_a_report(rig):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        run = rig.run("device", "--ray", f"ray://127.0.0.1:{silent.getsockname()[1]}")
        silent.settimeout(PATIENCE)
        silent.accept()[0].close()

        run.process.terminate()

        assert "standin: stopped by SIGTERM" in run.ended(143).text
    until(lambda: not rig.processes())


def test_killing_the_command_ends_its_tasks(shared_rig, cluster):
    rig = shared_rig
    rig.suite(HANGING)
    run = start(rig, cluster, "mine", "--target", "other.toml")
    logs = run.folder / "other" / "logs"
    until(lambda: any("busy" in log.read_text() for log in logs.glob("a/*/*/operators.log")))
    assert supervised(rig)

    run.process.kill()

    until(lambda: not supervised(rig) and not cluster.task_folders())
    assert rig.litter() == []
    outcomes = [result.outcome.value for result in other_results(run).values()]
    assert outcomes == ["passed", "not-run", "not-run"]


def test_a_lost_nodes_tests_run_elsewhere_and_are_reported_once(shared_rig, cluster):
    rig = shared_rig
    for name in ("one", "two"):
        rig.suite(HANGING, f"twice/test_{name}.py")
    run = start(rig, cluster, "twice", "--target", "standin.toml")
    until(rig.flag("busy-b").exists)
    until(lambda: any("busy" in log.read_text() for log in run.folder.glob("*/logs/b/*/*/*.log")))

    cluster.kill("b")
    rig.flag("go").touch()

    journal = (run.ended(0).stored.folder / "results.jsonl").read_text().splitlines()
    results = [json.loads(line) for line in journal]
    assert len({result["nodeid"] for result in results}) == len(results) == 6
    assert {result["outcome"] for result in results} == {"passed"}
    moved = [r for r in results if r["earlier_attempts"]]
    assert moved
    for result in moved:
        [lost] = result["earlier_attempts"]
        assert (result["node"], lost["node"], lost["cause"]["kind"]) == ("a", "b", "lost-node")
    rig.start(*VHIL, "gate", run.folder, "--require", "standin").ended(0)
