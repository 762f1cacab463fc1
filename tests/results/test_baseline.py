import pytest

from results.building import nodeid, result, shard, write_run
from vhil.core.records import DeviceRecord, Measurement, Package
from vhil.results.baseline import compare
from vhil.results.merge import merge
from vhil.results.search import read_runs


def night(tmp_path, day, results, name="", **info):
    started = f"2026-01-0{day}T01:00:00Z"
    write_run(tmp_path / "history" / f"{9 - day}{name}", results, started=started, **info)


def compared(tmp_path, results, **info):
    write_run(tmp_path / "now", results, **info)
    (comparison,) = compare(merge(read_runs(tmp_path / "now")), read_runs(tmp_path / "history"))
    return comparison


def measured(value, kind, card="H100"):
    return {
        "results": [result(measurements={"m": Measurement(value=value, kind=kind)})],
        "devices": [DeviceRecord(uid="0", name=card, health="ok")],
    }


def test_newly_failing_fixed_and_gone(tmp_path):
    outcomes = {
        "broke": ("passed", "failed"),
        "flaked": ("passed", "flaky"),
        "new": (None, "failed"),
        "still": ("failed", "failed"),
        "mended": ("failed", "passed"),
        "upstream": ("known", "passed"),
        "deleted": ("passed", None),
        "silenced": ("failed", "skipped"),
        "unlucky": ("passed", "infra"),
    }
    night(tmp_path, 1, [result("long_gone"), result("broke", "failed")])
    night(tmp_path, 2, [result(name, then) for name, (then, _) in outcomes.items() if then])

    found = compared(tmp_path, [result(name, now) for name, (_, now) in outcomes.items() if now])

    assert found.tests == {
        "newly failing": [nodeid("broke"), nodeid("flaked"), nodeid("new")],
        "fixed": [nodeid("mended"), nodeid("upstream")],
        "gone": [nodeid("deleted"), nodeid("silenced")],
    }


def test_what_exploration_finds_did_not_break_last_night_and_is_not_fixed_by_the_next(tmp_path):
    night(tmp_path, 1, [result("found"), result("elsewhere", "failed")])
    now = [result("found", "failed", exploratory=True), result("elsewhere", exploratory=True)]

    assert compared(tmp_path, now).tests == {"newly found": [nodeid("found")]}


def test_a_night_lost_to_the_machine_is_passed_over(tmp_path):
    night(tmp_path, 1, [result(outcome="failed")])
    night(tmp_path, 2, [result(outcome="infra")])

    assert compared(tmp_path, [result()]).fixed == [nodeid("test_a")]


def test_all_shards_of_the_last_night_count(tmp_path):
    whole = [result("a"), result("b")]
    for index, test in enumerate(whole, start=1):
        night(tmp_path, 1, [test], name=f"-{index}", shard=shard(index, 2, whole))

    assert compared(tmp_path, [result("c")]).gone == [nodeid("a"), nodeid("b")]


@pytest.mark.parametrize(
    ("then", "now"), [({"tier": "nightly"}, {}), ({}, {"selection_reasons": ["a.py changed"]})]
)
def test_what_a_narrower_selection_leaves_out_is_not_gone(tmp_path, then, now):
    night(tmp_path, 1, [result(), result(suite="rl_loop")], **then)

    assert compared(tmp_path, [result()], **now).gone == []


def test_changes_in_the_stack(tmp_path):
    night(tmp_path, 1, [result()], driver={"driver": "25.2.0", "toolkit": "8.3"})

    found = compared(
        tmp_path,
        [result()],
        packages={"vllm": Package(version="0.25.1", commit="abc"), "verl": Package(version="1")},
        driver={"driver": "25.5.1", "toolkit": "8.3"},
    )

    assert found.stack == {
        "vllm": ("0.25.1", "0.25.1 (abc)"),
        "verl": ("absent", "1"),
        "driver": ("25.2.0", "25.5.1"),
    }


@pytest.mark.parametrize(
    ("kind", "past", "now", "drift"),
    [
        ("time", [10, 10.2, 9.9], 10.5, ""),
        ("time", [10, 10.2, 9.9], 13, "worse"),
        ("time", [10, 10.2, 9.9], 5, "better"),
        ("time", [8, 10, 12], 13, ""),
        ("time", [10, 10], 99, ""),
        ("rate", [100, 101, 99], 60, "worse"),
        ("rate", [100, 101, 99], 160, "better"),
        ("memory", [100], 150, "worse"),
        ("error", [1e-6], 1.5e-6, ""),
        ("error", [1e-6], 1e-5, "worse"),
        ("error", [1e-6], None, "worse"),
    ],
)
def test_a_measurement_is_held_against_the_spread(tmp_path, kind, past, now, drift):
    for day, value in enumerate(past, start=1):
        night(tmp_path, day, **measured(value, kind))

    (trend,) = compared(tmp_path, **measured(now, kind)).trends

    assert (trend.past, trend.drift) == (past, drift)


def test_timings_are_not_compared_across_hardware(tmp_path):
    for day in (1, 2, 3):
        night(tmp_path, day, **measured(10, "time"))

    found = compared(tmp_path, **measured(99, "time", card="A10"))

    assert found.trends[0].drift == ""
    assert "like hardware" in found.caveats[0]


def test_a_slow_run_warns_in_every_output_and_passes(tmp_path, gate):
    for day in (1, 2, 3):
        night(tmp_path, day, **measured(10, "time"))
    write_run(tmp_path / "now", **measured(30, "time"))

    gated = gate("now", *(f"--baseline=history/{folder}" for folder in (6, 7, 8)))

    assert gated.code == 0
    warning = "warning: m left its usual range (9 to 11) for the worse: 30"
    assert warning in gated.text
    assert warning in (gated.out / "summary.md").read_text()
    assert "1 measurement outside the usual range" in (gated.out / "index.html").read_text()


def test_a_run_is_not_its_own_baseline(tmp_path, gate):
    write_run(tmp_path / "now", [result()])

    assert "no baseline has results for this target" in gate("now", "--baseline", "now").text
