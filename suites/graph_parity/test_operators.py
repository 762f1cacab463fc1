"""The MoE custom operators must tell the compiler the truth about themselves."""

import pytest

from vhil import deferred_imports

with deferred_imports():
    from . import workloads


@pytest.mark.premerge
@pytest.mark.shares_engine("role")
@pytest.mark.parametrize("role", ["moe", "ernie"])
# An engine that verl will reload may take other kernels.
@pytest.mark.parametrize("user", ["vllm", pytest.param("verl", marks=pytest.mark.needs("verl"))])
def test_moe_operators_match_their_schemas(start_engine, models, record, role, user):
    engine = start_engine(models.get(role), verl=user == "verl")

    [findings] = engine.on_ranks(workloads.check_moe_operators)

    record.evidence(operators=sorted(findings))
    wrong = [f"{name} fails opcheck: {finding}" for name, finding in findings.items() if finding]
    assert not wrong, "\n".join(wrong)
