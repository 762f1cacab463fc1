"""The MoE custom operators must tell the compiler the truth about themselves."""

import pytest


@pytest.mark.premerge
@pytest.mark.parametrize("role", ["moe", "ernie"])
def test_moe_operators_match_their_schemas(start_engine, models, record, role):
    engine = start_engine(models.get(role))

    [findings] = engine.on_ranks("check_moe_operators")

    record.evidence(operators=sorted(findings))
    assert findings, "the model called no MoE custom operator"
    wrong = [f"{name} fails opcheck: {finding}" for name, finding in findings.items() if finding]
    assert not wrong, "\n".join(wrong)
