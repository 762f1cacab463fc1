"""In batch-invariant mode, a request's answer is the same to the bit whatever is beside it."""

from dataclasses import replace

from .answers import Violation, assemble
from .configs import Config
from .scenario import Scenario, without
from .trace import Trace


def alone_and_together(scenario: Scenario) -> list[Scenario]:
    """Its requests, seeded and with no event, as they arrive; and then each by itself."""
    calm = [
        (method, without(arguments, "follows"))
        for method, arguments in scenario.actions
        if method in ("add", "step")
    ]
    together = replace(scenario, actions=calm).with_sampling(
        lambda sampling: without(sampling, "logprob_token_ids") | {"seed": 0, "logprobs": 2}
    )
    together = together.reseeded(scenario.seed)
    return [together, *(Scenario([("add", request)]) for request in together.requests)]


def assert_same_bits(together: Trace, alone: list[Trace], config: Config) -> int:
    """Returns how many positions were compared."""
    batched, compared = assemble(together, config), 0
    for trace in alone:
        for member, answer in assemble(trace, config).items():
            rows = zip(answer.logprobs or [], batched[member].logprobs or [], strict=False)
            for place, (own, other) in enumerate(rows):
                if own != other:
                    raise Violation(
                        "batch invariance",
                        f"{answer} has {own} at position {place} alone, and {other} in a batch",
                    )
                compared += 1
            if answer.tokens != batched[member].tokens:
                raise Violation("batch invariance", f"{answer} has other tokens in a batch")
    return compared
