"""`--shard`, `--changed` and several targets, from the command line to the gate."""

from rig.runs import VHIL
from vhil.results.folder import read_target


def test_shards_add_up_to_the_plan_and_keep_a_files_tests_together(rig):
    for name in "abc":
        rig.suite(f"def test_{name}1(): pass\ndef test_{name}2(): pass", f"mine/test_{name}.py")

    shards = [rig.run("mine", "--shard", f"{index}/2") for index in (1, 2)]

    assert [list(shard.ended(0).outcomes) for shard in shards] == [
        ["a1", "a2", "c1", "c2"],
        ["b1", "b2"],
    ]
    rig.start(*VHIL, "gate", *(shard.folder for shard in shards)).ended(0)
    assert "no result for shard 2/2" in rig.start(*VHIL, "gate", shards[0].folder).ended(1).text


def test_recorded_durations_steer_the_split(rig):
    for name in "abc":
        rig.suite(f"def test_{name}(): pass", f"mine/test_{name}.py")
    earlier = rig.run().ended(0)
    slow = earlier["c"].model_copy(update={"seconds": 900.0})
    lines = [result.model_dump_json() for result in (earlier["a"], earlier["b"], slow)]
    (earlier.stored.folder / "results.jsonl").write_text("\n".join(lines))

    run = rig.run("mine", "--shard=1/2", "--durations-from", earlier.folder)

    assert list(run.ended(0).outcomes) == ["c"]


def test_a_change_to_docs_alone_runs_nothing_and_says_so(rig):
    (rig.root / "changed").write_text("docs/index.md\n")

    run = rig.run("--changed", "changed").ended(0)

    assert run.outcomes == {}
    assert "docs/index.md" in run.stored.info.nothing_affected


def test_a_change_runs_the_suites_that_it_can_affect_and_the_users_own(rig):
    (rig.root / "changed").write_text("vllm/entrypoints/openai/api_server.py\n")
    rig.suite("def test_it(): pass")
    rig.profile('without = ["vllm"]')

    run = rig.run("mine", "serving", "device", "--changed", "changed").ended(0)

    assert {test.suite for test in run.stored.info.planned} == {"mine", "serving"}
    assert "api_server.py" in run.text


def test_each_target_has_its_own_report_and_one_failure_fails_the_run(rig):
    rig.suite("def test_it(target): assert target.name == 'standin'")
    rig.profile(name="other")

    run = rig.run("mine", "--target", "other.toml").ended(1)

    assert run.outcomes == {"it": "passed"}
    assert [r.outcome for r in read_target(run.folder / "other").results] == ["failed"]
    assert len(list(run.folder.glob("*/junit.xml"))) == 2


def test_files_of_one_name_in_two_folders_stay_apart(rig):
    rig.suite("def test_it(on_device): on_device('pid')", "a/test_it.py")
    rig.suite("def test_it(): assert False", "b/test_it.py")

    results = rig.run("a", "b/test_it.py").ended(1).stored.results

    assert [(result.nodeid, result.suite, result.outcome) for result in results] == [
        ("a/test_it.py::test_it", "a", "passed"),
        ("b/test_it.py::test_it", "b", "failed"),
    ]


def test_a_report_folder_with_other_files_in_it_is_left_alone(rig):
    rig.suite("def test_it(): pass")
    (rig.root / "out" / "standin").mkdir(parents=True)
    (rig.root / "out" / "standin" / "notes.txt").write_text("mine")

    run = rig.run("mine", "--report-dir=out").ended(2)

    assert "holds files that are not a run's" in run.text
    assert (rig.root / "out" / "standin" / "notes.txt").read_text() == "mine"
