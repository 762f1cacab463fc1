"""What verl and vllm-ascend use of vLLM is there, read from the source without running any."""

from functools import cache

import pytest

from vhil import ContractKind, check_contract, describe_drift

pytestmark = pytest.mark.reads_source
each_kind = pytest.mark.parametrize("kind", list(ContractKind), ids=lambda kind: kind.value)


report_on = cache(check_contract)


def assert_no_drift(report, kind, record):
    findings = [finding for finding in report.findings if finding.kind is kind]
    unguarded = [finding for finding in findings if not finding.guarded]
    record.evidence(
        consumer=str(report.consumer),
        provider=str(report.provider),
        uses_checked=report.uses[kind],
        unguarded=len(unguarded),
        guarded=len(findings) - len(unguarded),
    )
    if unguarded:
        raise AssertionError(describe_drift(unguarded))
    # Some releases of verl override and patch nothing; all of them import, read and call.
    if kind not in (ContractKind.OVERRIDE, ContractKind.PATCH):
        assert report.uses[kind], f"no {kind.value} of {report.provider} was found to check"


@pytest.mark.needs("verl")
@each_kind
def test_verl_fits_vllm(kind, record):
    assert_no_drift(report_on("verl"), kind, record)


@pytest.mark.ascend
@pytest.mark.nightly  # Some of its findings are false, so it must not block a merge.
@each_kind
def test_vllm_ascend_fits_vllm(kind, record):
    assert_no_drift(report_on("vllm-ascend"), kind, record)
