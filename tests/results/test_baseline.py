"""What `vhil gate --baseline` makes of a history, as `verdict.json` has it."""

import json
import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from results.building import HOSTILE, nodeid, result, shard, write_run
from vhil.core.records import AcceptedChange, DeviceRecord, Measurement, Package

LETTERS = {"P": "passed", "F": "failed", "K": "known", "X": "flaky", "I": "infra", "S": "skipped"}


def day(number):
    return (datetime(2026, 1, 1, 1, tzinfo=timezone.utc) + timedelta(days=number)).isoformat()


class Nights:
    def __init__(self, top, gate):
        self.top, self.gate, self.count = top, gate, 0

    def add(self, results, **info):
        """Named so that the folders' order is not the nights'."""
        commit = f"{self.count:02}" * 20
        verl = Package(version="0.9.1", commit=commit, path="/work/verl/verl")
        info = {"started": day(self.count), "packages": {"verl": verl}} | info
        self.last = self.top / "history" / str(999 - self.count)
        write_run(self.last, results, **info)
        self.count += 1

    def measure(self, values, kind="time", unit="s", models=(), **info):
        for value in values:
            got = {"m": Measurement(value=value, kind=kind, unit=unit)}
            self.add([result(measurements=got, models=list(models))], **info)

    def judge(self):
        self.gated = self.gate(str(self.last), "--baseline", "history")
        self.verdict = json.loads((self.gated.out / "verdict.json").read_text())
        return self.verdict["changes"]

    def brief(self):
        return [(each["kind"], each["since"], each["last_good"]) for each in self.judge()]


@pytest.fixture
def nights(tmp_path, gate):
    return Nights(tmp_path, gate)


@pytest.mark.parametrize(
    ("outcomes", "kind", "since", "last_good", "new"),
    [
        ("PPF", "newly-failing", 2, 1, True),
        ("PKF", "newly-failing", 2, 1, True),
        ("PPFFF", "still-failing", 2, 1, False),
        ("PFIF", "still-failing", 1, 0, False),
        ("FFF", "still-failing", 0, None, False),
        ("PFFP", "fixed", 3, 2, True),
        ("KKP", "fixed", 2, 1, True),
        ("FIP", "fixed", 2, 0, True),
        ("PPS", "gone", 2, 1, True),
        ("PPX", "flaky", 2, 1, True),
        ("PFPPFP", "flaky", 1, 0, True),
        ("PFPPFPPF", "flaky", 1, 0, False),
        ("PFFFFPPPPFFFFP", "fixed", 13, 12, True),
        ("PFPPPPPPPPF", "newly-failing", 10, 9, True),
        ("PFPPPFPPPPFFFFFFF", "still-failing", 10, 9, False),
    ],
)
def test_a_tests_standing(nights, outcomes, kind, since, last_good, new):
    for letter in outcomes:
        nights.add([result(outcome=LETTERS[letter]), result("steady")])

    [change] = nights.judge()

    assert (change["target"], change["test"], change["measurement"]) == (
        "cpu",
        nodeid("test_a"),
        None,
    )
    assert (change["kind"], change["since"], change["new"]) == (kind, day(since), new)
    assert change["last_good"] == (None if last_good is None else day(last_good))


@pytest.mark.parametrize("outcomes", ["PPP", "PFPP", "KKK", "PPI", "FPFP" + "P" * 12])
def test_what_is_no_change(nights, outcomes):
    for letter in outcomes:
        nights.add([result(outcome=LETTERS[letter])])

    assert nights.judge() == []


def test_a_test_that_fails_now_and_then_has_a_rate_and_never_looks_fixed(nights):
    kinds = set()
    for letter in "PPFPPFPPPFFPPPPFPPPPPFPFPPPPFP":
        nights.add([result(outcome=LETTERS[letter])])
        if nights.count > 6:
            kinds |= {change["kind"] for change in nights.judge()}

    assert kinds == {"flaky"}
    assert nights.verdict["changes"][0]["failure_rate"] == 8 / 30
    assert "8 of 30 runs failed (27%)" in nights.gated.text


def test_a_failure_in_quarantine_is_still_followed(nights):
    nights.add([result()])
    nights.add([result(outcome="known", quarantined=True)])

    [change] = nights.judge()

    assert (change["kind"], change["quarantined"], nights.gated.code) == ("newly-failing", True, 0)


def test_a_change_names_what_differed_and_the_command_that_finds_it(nights):
    nights.add([result()], driver={"driver": "550"})
    for _ in range(3):
        failed = result(outcome="failed", rerun="vhil run 'a b' --target cpu")
        nights.add([failed], driver={"driver": "560"})

    [change] = nights.judge()

    assert change["differences"]["driver"] == {"before": "550", "after": "560"}
    assert change["bisect"] == [
        f"vhil bisect 'a b' --target cpu --repo /work/verl --good {'00' * 6} --bad {'01' * 6}"
    ]
    assert change["bisect"][0] in nights.gated.text


def test_what_exploration_finds_did_not_break_last_night_and_is_not_fixed_by_the_next(nights):
    nights.add([result("found"), result("elsewhere", "failed")])
    nights.add([result("found", "failed", exploratory=True), result("elsewhere", exploratory=True)])

    assert nights.brief() == [("newly-found", day(1), None)]


def test_all_shards_of_the_last_night_count(nights):
    whole = [result("a"), result("b")]
    nights.add([result("a"), result("long_gone")])
    for index, test in enumerate(whole, start=1):
        nights.add([test], shard=shard(index, 2, whole), started=day(1))
    nights.add([result("c")])

    assert {each["test"] for each in nights.judge()} == {nodeid("a"), nodeid("b")}


@pytest.mark.parametrize(
    ("then", "now"), [({"tier": "nightly"}, {}), ({}, {"selection_reasons": ["a.py changed"]})]
)
def test_what_a_narrower_selection_leaves_out_is_not_gone(nights, then, now):
    nights.add([result(), result(suite="rl_loop")], **then)
    nights.add([result()], **now)

    assert nights.judge() == []


@pytest.mark.parametrize(
    ("kind", "unit", "values", "expected"),
    [
        ("time", "s", [1, 1.02, 0.99, 7], [("worse", 3)]),
        ("time", "s", [1, 1.02, 0.99, 1.3, 1.35, 1.31, 1.29], [("worse", 3)]),
        ("time", "s", [1, 1.02, 0.99, 1.5], []),
        ("time", "s", [1, 1, 1, 7, 1, 1], []),
        ("time", "s", [1, 1, 1, 2, 2, 2, 2, 1, 1, 1], []),
        ("time", "s", [1, 1, 1, 2, 2, 2, 2, 2, 1], []),
        ("time", "s", [2, 2, 2, 1, 1, 1], [("better", 3)]),
        ("time", "s", [2] * 5 + [1] * 6 + [2] * 4, [("worse", 11)]),
        ("time", "s", [1] * 5 + [2] * 6 + [4] * 4, [("worse", 5), ("worse", 11)]),
        ("time", "s", [1, 1, 4, 1, 1, 4, 1, 1, 1, 4], []),
        ("time", "s", [1, 1, 99], []),
        ("time", "s", [0.001] * 5 + [0.003] * 5, []),
        ("rate", "MB/s", [100, 101, 99, 60, 61, 60], [("worse", 3)]),
        ("rate", "MB/s", [100, 101, 99, 160, 161, 160], [("better", 3)]),
        ("memory", "MB", [400, 1600], [("worse", 1)]),
        ("memory", "MB", [400, 400, 1600], [("worse", 2)]),
        ("memory", "MB", [400] * 4 + [1600] * 26, [("worse", 4)]),
        ("memory", "MB", [0.05] * 5 + [0.06] * 5, []),
        ("memory", "MB", [-2, 0, 1, -1, 0.5, 2], []),
        ("memory", "MB", [1000] * 5 + [1020] * 5, []),
        ("error", "", [1e-6, 1.5e-6], []),
        ("error", "", [1e-6, 1e-5], [("worse", 1)]),
        ("error", "", [1e-6, None], [("worse", 1)]),
    ],
)
def test_a_measurements_changes(nights, kind, unit, values, expected):
    nights.measure(values, kind, unit)

    assert nights.brief() == [(word, day(at), day(at - 1)) for word, at in expected]
    assert nights.gated.code == 0


def test_a_creep_is_one_change(nights):
    nights.measure([1.04 ** max(0, n - 9) for n in range(30)])

    [change] = nights.judge()

    assert (change["kind"], change["gradual"], change["since"]) == ("worse", True, day(10))
    assert change["after"] == pytest.approx(1.04**20, rel=0.05)
    assert change["bisect"][0].endswith(f"--good {'09' * 6} --bad {'29' * 6}")


def test_a_change_is_new_once(nights):
    nights.measure([1, 1, 1])
    news = []
    for _ in range(4):
        nights.measure([7])
        news += [change["new"] for change in nights.judge()]

    assert news == [True, False, False, False]


def card(name):
    return [DeviceRecord(uid="0", name=name, health="ok")]


@pytest.mark.parametrize(
    ("then", "now", "is_alike"),
    [
        ({"devices": card("H100")}, {"devices": card("A10")}, False),
        ({"dtype": "bfloat16"}, {"dtype": "float32"}, False),
        ({"models": ["moe, seed 0: tiny"]}, {"models": ["moe, seed 0: Qwen/Qwen3"]}, False),
        ({"models": ["moe, seed 0: tiny"]}, {"models": ["moe, seed 7000: tiny"]}, True),
        ({"devices": card("H100"), "host": "a"}, {"devices": card("H100") * 2, "host": "b"}, True),
    ],
)
def test_only_like_is_compared_with_like(nights, then, now, is_alike):
    nights.measure([100] * 5, "memory", "MB", **then)
    nights.measure([900] * 3, "memory", "MB", **now)

    assert bool(nights.judge()) == is_alike


def test_a_lasting_change_fails_each_night_until_it_is_accepted(nights):
    strict, codes = {"fail_on_worse": ["memory"], "tier": "nightly"}, []
    nights.measure([400] * 4, "memory", "MB", **strict)
    for _ in range(3):
        nights.measure([1600], "memory", "MB", **strict)
        nights.judge()
        codes.append(nights.gated.code)
    assert codes == [0, 1, 1]
    assert f'since = "{day(4)}"' in nights.verdict["reasons"][0]

    accepted = [AcceptedChange(test="*test_a", measurement="m", since=day(4), reason="a new cache")]
    nights.measure([1600], "memory", "MB", accepted=accepted, **strict)
    assert (nights.judge(), nights.gated.code) == ([], 0)

    nights.measure([2400] * 2, "memory", "MB", accepted=accepted, **strict)
    assert (nights.brief(), nights.gated.code) == ([("worse", day(8), day(7))], 1)


def test_a_pull_request_does_not_fail_for_the_nightlys_change(nights):
    nights.measure([1] * 4 + [7] * 3, tier="nightly")
    nights.measure([7], fail_on_worse=["time"])

    assert (len(nights.judge()), nights.gated.code) == (1, 0)


def test_each_report_begins_with_the_date_and_what_got_worse(nights):
    nights.measure([1, 1, 1, 7])

    nights.judge()

    title = "Passed, 2026-01-04, 1 got worse"
    page = (nights.gated.out / "index.html").read_text()
    assert f"<title>vhil: {title}</title>" in page
    assert f"{title}</h1>" in page
    assert "worse from 01-04 0303030" in page
    assert (nights.gated.out / "summary.md").read_text().startswith(f"## ⚠️ vhil: {title}\n")
    assert "--measurement=m --limit=2.646" in nights.gated.text


def test_a_copy_of_tonight_and_a_later_night_are_no_past(nights):
    for outcome in ("passed", "failed", "passed"):
        nights.add([result(outcome=outcome)])
    nights.last = shutil.copytree(nights.top / "history" / "998", nights.top / "now")

    assert nights.brief() == [("newly-failing", day(1), day(0))]


def test_a_run_is_not_its_own_baseline(tmp_path, gate):
    write_run(tmp_path / "now", [result()])

    assert "no baseline has results for this target" in gate("now", "--baseline", "now").text


def test_folders_of_the_first_release_are_history(nights):
    old = Path(__file__).parent / "format-1" / "whole" / "old"
    shutil.copytree(old, nights.top / "history" / "old")
    info = json.loads((old / "run.json").read_text())
    test = json.loads((old / "results.jsonl").read_text().splitlines()[0])["nodeid"]
    failed = result(outcome="failed").model_copy(update={"nodeid": test})
    nights.add([failed], target="old", started="2099-01-01T00:00:00+00:00")

    assert ("newly-failing", "2099-01-01T00:00:00+00:00", info["started"]) in nights.brief()


def test_a_historys_text_stays_text(nights):
    for value in (1, 1, 1, 7):
        got = {HOSTILE: Measurement(value=value, kind="time", unit=HOSTILE)}
        stack = {"verl": Package(version=f"{value}{HOSTILE}")}
        nights.add([result(HOSTILE, measurements=got, rerun=HOSTILE)], packages=stack)

    assert len(nights.judge()) == 1

    for name in ("index.html", "summary.md"):
        assert "<script>" not in (nights.gated.out / name).read_text()
    assert "\x1b" not in nights.gated.text
    assert not any(line.startswith("::") for line in nights.gated.text.splitlines())
