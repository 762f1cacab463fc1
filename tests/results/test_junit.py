from pathlib import Path
from xml.etree import ElementTree

import pytest
import xmlschema

from results.building import result, write_hostile_run, write_reports, write_run
from vhil.core.records import Attempt, Cause

SCHEMA = xmlschema.XMLSchema(Path(__file__).with_name("schema") / "junit-10.xsd")


def junit(folder, **options):
    write_reports(folder.parent, **options)
    SCHEMA.validate(folder / "junit.xml")
    return ElementTree.parse(folder / "junit.xml").getroot()


def test_each_outcome_has_its_element(tmp_path):
    elements = {
        "passed": [],
        "failed": ["failure"],
        "flaky": ["failure"],
        "infra": ["error"],
        "not-run": ["error"],
        "known": ["skipped"],
        "skipped": ["skipped"],
    }
    results = [result(outcome, outcome) for outcome in elements]
    results.append(result("unattached", "failed", kind="cannot-attach"))

    root = junit(write_run(tmp_path, results, target="cpu-bf16"))

    cases = list(root.iter("testcase"))
    found = {case.get("name"): [child.tag for child in case] for case in cases}
    assert found == elements | {"unattached": ["error"]}
    assert {case.get("classname") for case in cases} == {"cpu-bf16.weight_sync.test_weight_sync"}
    assert [root.get(total) for total in ("tests", "failures", "errors")] == ["8", "2", "3"]
    assert root[0].get("skipped") == "2"


def test_a_message_is_the_cause_and_then_the_rerun_command(tmp_path):
    failed = result("test_a[x::y]", "failed", line="wrong weights", rerun="vhil run 'x'")

    case = junit(write_run(tmp_path, [failed])).find(".//testcase")

    assert case.get("name") == "test_a[x::y]"
    assert case[0].get("message") == "wrong weights\nRerun: vhil run 'x'"
    assert case[0].text.startswith(case[0].get("message"))


def test_an_allowed_flaky_test_passes_and_keeps_its_failure(tmp_path):
    first = Attempt(outcome="failed", cause=Cause(kind="hang", line="rank 1 hung"))

    root = junit(write_run(tmp_path, [result(earlier_attempts=[first])]), allow_flaky=True)

    assert root.get("failures") == root.get("errors") == "0"
    assert root.find(".//flakyFailure").get("message").startswith("rank 1 hung")


def test_names_that_print_alike_stay_apart(tmp_path):
    root = junit(write_run(tmp_path, [result("test[\x00]"), result(r"test[\x00]")]))

    assert len({case.get("name") for case in root.iter("testcase")}) == 2


@pytest.mark.parametrize(("failures", "most_bytes"), [(1, 50_000), (400, 5_000_000)])
def test_output_is_capped_and_the_whole_log_is_linked(tmp_path, failures, most_bytes):
    cause = Cause(kind="crash", line="segfault", detail="x" * 20_000)
    results = [result(f"t{n}", "failed", cause=cause, logs=["out.log"]) for n in range(failures)]
    folder = write_run(tmp_path / "run", results)
    (folder / "out.log").write_text("noise\n" * 100_000 + "last words")

    output = junit(folder).find(".//system-out").text

    assert output.endswith("last words\n[[ATTACHMENT|run/cpu/out.log]]")
    assert (folder / "junit.xml").stat().st_size < most_bytes


def test_it_is_legal_whatever_the_log_held(tmp_path):
    root = junit(write_hostile_run(tmp_path))

    assert root.get("tests") == "6"
    assert "<script>alert(2)</script>]]>&amp;" in root.find(".//failure").get("message")
    assert not any("[[ATTACHMENT|/etc" in output.text for output in root.iter("system-out"))
