import re

from vhil.contract import Finding, Kind, describe_drift


def failure(*arguments):
    findings = [
        Finding("verl/a.py", 1, Kind.CALL, "vllm.a.f", name, "", None) for name in arguments
    ]
    return describe_drift(findings).splitlines()


def test_the_offered_known_issue_covers_fewer_findings_but_no_new_one():
    cause = failure("b", "d")[-1].split("'")[1]

    assert re.search(cause, failure("d", "b")[0])
    assert re.search(cause, failure("d")[0])
    for new in ("a", "c", "dd", "e", None):
        assert not re.search(cause, failure("b", "d", new)[0])
