import pytest

from results.building import problem, result, shard, write_run
from vhil.core.records import Attempt, Measurement, Shard
from vhil.results.search import read_runs
from vhil.results.verdict import judge

PASSED = result("test_passed")
FAILED = result("test_failed", "failed")
INFRA = result("test_infra", "infra")
SKIPPED = result("test_skipped", "skipped", suite="graph_parity")
UNATTACHED = result("test_unattached", "failed", kind="cannot-attach")
LOST = {"unreported": [result("test_lost")]}


def timed(value, kind):
    return result(measurements={"speed": Measurement(value=value, kind=kind)})


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize(
    ("results", "info", "code", "reason"),
    [
        ([PASSED, SKIPPED, result("test_known", "known")], {}, 0, None),
        ([PASSED, FAILED], {}, 1, "1 test in weight_sync failed"),
        ([result(outcome="flaky")], {}, 1, "flaky"),
        ([result(earlier_attempts=[Attempt(outcome="failed")])], {}, 1, "flaky"),
        ([result(earlier_attempts=[Attempt(outcome="infra")])], {}, 0, None),
        ([result(outcome="infra", earlier_attempts=[Attempt(outcome="failed")])], {}, 1, "failed"),
        ([result(outcome="failed"), result()], {}, 1, "flaky"),
        ([PASSED], LOST, 1, "no result for 1 planned test"),
        ([PASSED], {"finished": None}, 1, "never finished"),
        ([], {}, 1, "no test was selected"),
        ([SKIPPED], {}, 1, "every test was skipped"),
        ([PASSED, SKIPPED], {"required_suites": ["graph_parity"]}, 1, "was wholly skipped"),
        ([PASSED], {"required_suites": ["graph_parity"]}, 1, "graph_parity, which the profile"),
        ([], {"nothing_affected": "docs alone", "profile_suites": ["device"]}, 0, None),
        ([INFRA], {"required_suites": ["weight_sync"]}, 75, "fault of the machine"),
        ([], {"problems": problem(75, "no GPU"), "required_suites": ["device"]}, 75, "no GPU"),
        ([PASSED], {"problems": problem(75), **LOST}, 75, "something is wrong"),
        ([PASSED], {"problems": problem(2), **LOST}, 2, "something is wrong"),
        ([PASSED], {"problems": problem(9)}, 1, "something is wrong"),
        ([UNATTACHED, INFRA], {}, 2, "no verdict on the stack"),
        ([FAILED, UNATTACHED, INFRA], {"problems": problem(75)}, 1, "failed"),
        ([timed(11, "time")], {"measurement_limits": {"speed": 10}}, 1, "limit of 10: 11 in"),
        ([timed(10, "time")], {"measurement_limits": {"speed": 10}}, 0, None),
        ([timed(9, "rate")], {"measurement_limits": {"speed": 10}}, 1, "limit of 10"),
        ([timed(11, "rate")], {"measurement_limits": {"speed": 10}}, 0, None),
        ([timed(None, "time")], {"measurement_limits": {"speed": 10}}, 1, "not finite"),
    ],
)
def test_a_run_and_the_gate_agree(tmp_path, results, info, code, reason, gate):
    write_run(tmp_path, results, **info)

    verdict = judge(read_runs(tmp_path), gate=gate)

    assert verdict.exit_code == code
    assert reason in verdict.reasons[0] if reason else verdict.reasons == []


@pytest.mark.parametrize("code", [130, 143])
def test_a_signal_is_the_runs_code_and_missing_tests_to_the_gate(tmp_path, code):
    write_run(tmp_path, [PASSED], problems=problem(code, "stopped"), **LOST)

    alone, gated = judge(read_runs(tmp_path)), judge(read_runs(tmp_path), gate=True)

    assert (alone.exit_code, alone.reasons) == (code, ["cpu: stopped"])
    assert gated.exit_code == 1


def test_an_allowed_flaky_test_is_still_noted(tmp_path):
    write_run(tmp_path, [result(outcome="flaky")])

    verdict = judge(read_runs(tmp_path), allow_flaky=True)

    assert verdict.exit_code == 0
    assert "flaky" in verdict.notes[0]


@pytest.mark.parametrize("results", [[], [SKIPPED], [PASSED]])
def test_only_the_gate_expects_a_shard_to_be_whole(tmp_path, results):
    own = shard(1, 2, [PASSED, SKIPPED, FAILED])
    write_run(tmp_path, results, shard=own, required_suites=["graph_parity"])

    assert judge(read_runs(tmp_path)).exit_code == 0
    assert judge(read_runs(tmp_path), gate=True).exit_code == 1


def test_a_shard_of_an_empty_plan_fails(tmp_path):
    write_run(tmp_path, [], shard=Shard(index=1, count=2))

    assert judge(read_runs(tmp_path)).exit_code == 1


def test_no_runs_are_not_a_pass():
    assert judge([]).exit_code == 1
