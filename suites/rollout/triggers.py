"""What sets off each upstream fault that generated traffic has found.

Where a profile lists a trigger's test as a known issue, the generator keeps that trigger out, so
that the fault hides nothing else. On any other release the trigger is generated like the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .avoiding import (
    Fit,
    abortable,
    dropping,
    has_field,
    less,
    overlooking,
    resets_ahead,
    without_reloads,
)
from .configs import Config, config
from .ordering import AFTER_A_PREEMPTION
from .prompts import ending_whole
from .scenario import Action, Scenario, without
from .stopping import PAST_A_STOP_STRING
from .vocabulary import EOS, PIECES, SECOND_EOS, token_of

Avoid = Callable[[Config, Scenario], Scenario]


@dataclass(frozen=True)
class Trigger:
    config: Config
    actions: list[Action]
    avoid: Avoid
    fit: Fit
    """Takes features from an engine on which no choice of requests would avoid the fault."""


TRIGGERS: dict[str, Trigger] = {}


def id_of(name: str) -> str:
    return f"suites/rollout/test_triggers.py::test_trigger_alone[{name}]"


def _trigger(
    words: str, *actions: Action, fit: Fit = lambda config: config
) -> Callable[[Avoid], Avoid]:
    """The function takes out of a scenario what these actions show."""

    def register(avoid: Avoid) -> Avoid:
        name = avoid.__name__.replace("_", "-")
        TRIGGERS[name] = Trigger(config(words), [*actions], avoid, fit)
        return avoid

    return register


def _add(name: str, length: int = 4, **sampling: Any) -> Action:
    prompt = [ord("abC"[place % 3]) for place in range(length)]
    return "add", {"name": name, "prompt": prompt, "sampling": sampling}


def _with(action: Action, **arguments: Any) -> Action:
    return action[0], action[1] | arguments


def _step(count: int) -> Action:
    return "step", {"count": count}


_PLAIN = "dense raw_logprobs chunked"


@_trigger(_PLAIN, _add("r0", 150, seed=0))
def seeded_prompt_in_chunks(config: Config, scenario: Scenario) -> Scenario:
    return dropping(scenario, "seed") if "chunked" in config else scenario


@_trigger(
    "dense raw_logprobs", *(_add(f"r{n}", seed=0) for n in range(3)), _add("r3", temperature=0)
)
def seeded_beside_unseeded(config: Config, scenario: Scenario) -> Scenario:
    settings = [request["sampling"] for request in scenario.requests]
    all_seeded = all("seed" in each and each.get("temperature", 1) for each in settings)
    return scenario if all_seeded or "fp64_gumbel" in config else dropping(scenario, "seed")


@_trigger(
    "dense raw_logprobs async",
    *(_add(f"r{n}", seed=0, max_tokens=20) for n in range(4)),
    *(_step(3), ("reset_cache", {"running": True})),
)
def seeded_reset_while_scheduling_ahead(config: Config, scenario: Scenario) -> Scenario:
    return dropping(scenario, "seed") if resets_ahead(config, scenario) else scenario


@_trigger(
    "dense raw_logprobs async",
    *(_add("r0", prompt_logprobs=0), _step(1), ("reset_cache", {"running": True})),
)
def scored_prompt_reset_while_scheduling_ahead(config: Config, scenario: Scenario) -> Scenario:
    return dropping(scenario, "prompt_logprobs") if resets_ahead(config, scenario) else scenario


@_trigger(
    "dense raw_logprobs async priority small_cache",
    *(_with(_add("r0", 31, max_tokens=3, ignore_eos=True), priority=1), _step(1)),
    *(_add(f"r{n}", 31, ignore_eos=True) for n in range(1, 6)),
)
def priority_preemption_while_scheduling_ahead(config: Config, scenario: Scenario) -> Scenario:
    """Preemptions stay in, since the fault only makes one request wait a step."""
    can_happen = config.features >= {"async", "priority", "small_cache"}
    return overlooking(scenario, AFTER_A_PREEMPTION) if can_happen else scenario


@_trigger(
    _PLAIN,
    *(_add("r0", max_tokens=1), _add("r1", allowed_token_ids=[97]), _step(3)),
    _add("r2", temperature=0),
)
def allowed_tokens_beside_none(config: Config, scenario: Scenario) -> Scenario:
    if not has_field(scenario, "allowed_token_ids"):
        return scenario
    return scenario.with_sampling(lambda s: {"allowed_token_ids": [*range(len(PIECES))], **s})


@_trigger(_PLAIN, _add("r0", n=2), _step(1), ("abort", {"name": "r0"}))
def group_aborted(config: Config, scenario: Scenario) -> Scenario:
    """Groups are still aborted, since the fault is only an entry that is never removed."""
    groups = {request["name"] for request in scenario.requests if "n" in request["sampling"]}
    for name in sorted(groups & abortable(scenario)):
        scenario = overlooking(scenario, f"{name} in parent_requests")
    return scenario


@_trigger(
    _PLAIN,
    _add("r0", logprobs=0, output_kind="DELTA", ignore_eos=True),
    _step(3),
    ("abort", {"name": "r0"}),
)
def stream_with_logprobs_aborted(config: Config, scenario: Scenario) -> Scenario:
    aborted = abortable(scenario)

    def change(request: dict[str, Any]) -> dict[str, Any]:
        sampling = request["sampling"]
        streams = sampling.get("output_kind") == "DELTA" and request["name"] in aborted
        hit = streams and sampling.keys() & {"logprobs", "logprob_token_ids"}
        return {**request, "sampling": without(sampling, "output_kind")} if hit else request

    return scenario.with_requests(change)


@_trigger(_PLAIN, _add("r0", logprobs=2), _add("r1", logprob_token_ids=[5]))
def logprob_token_ids_beside_logprobs(config: Config, scenario: Scenario) -> Scenario:
    return dropping(scenario, "logprobs") if has_field(scenario, "logprob_token_ids") else scenario


@_trigger("dense raw_logits", _add("r0", prompt_logprobs=0))
def prompt_logits(config: Config, scenario: Scenario) -> Scenario:
    as_logits = config.logprobs_mode.endswith("logits")
    return dropping(scenario, "prompt_logprobs") if as_logits else scenario


@_trigger(_PLAIN, _add("r0", 155, min_tokens=10))
def min_tokens_past_the_context(config: Config, scenario: Scenario) -> Scenario:
    def change(request: dict[str, Any]) -> dict[str, Any]:
        sampling, room = request["sampling"], config.length - len(request["prompt"])
        too_many = sampling.get("min_tokens", 0) > room
        return {**request, "sampling": {**sampling, "min_tokens": room}} if too_many else request

    return scenario.with_requests(change)


@_trigger(_PLAIN, _with(_add("r0", allowed_token_ids=[67]), prompt=[97, 98, 0xE4]))
def prompt_ends_inside_a_character(config: Config, scenario: Scenario) -> Scenario:
    """The generator draws no such prompt either, since nothing says whose that character is."""
    return scenario.with_requests(lambda r: {**r, "prompt": ending_whole(r["prompt"])})


@_trigger(
    "uneven_window raw_logprobs tp short_blocks",
    _add("r0"),
    fit=less("tp short_blocks", lambda c: c.model == "uneven_window"),
)
def window_blocks_of_16(config: Config, scenario: Scenario) -> Scenario:
    return scenario


_DRAFTS = "dense raw_logprobs speculation"


@_trigger(
    "dense processed_logprobs speculation",
    _with(_add("r0", n=4, temperature=0.5, logprobs=0), prompt=[*range(128)]),
)
def sampling_with_drafts(config: Config, scenario: Scenario) -> Scenario:
    """See `repairs.py`."""
    return scenario


_LAST_TOKEN = len(PIECES) - 1


@_trigger(
    _DRAFTS,
    _with(_add("r0", allowed_token_ids=[_LAST_TOKEN]), prompt=[_LAST_TOKEN] * 9),
    *(_step(1), _add("r1", 1, logprobs=2)),
)
def padding_accepted_as_a_draft(config: Config, scenario: Scenario) -> Scenario:
    """See `repairs.py`."""
    return scenario


@_trigger(
    f"{_DRAFTS} chunked partial_prefills",
    *(_add("r0", 2, ignore_eos=True), _step(1), _add("r1", 1, logprobs=0)),
    fit=less("partial_prefills", lambda config: config.longest_chunk <= config.drafts),
)
def padding_cut_by_the_chunk_limit(config: Config, scenario: Scenario) -> Scenario:
    return scenario


@_trigger(_DRAFTS, _add("r0", temperature=0, allowed_token_ids=[97], logprob_token_ids=[5]))
def logprob_token_ids_with_drafts(config: Config, scenario: Scenario) -> Scenario:
    return dropping(scenario, "logprob_token_ids") if "speculation" in config else scenario


@_trigger(
    _DRAFTS, _with(_add("r0", temperature=0, allowed_token_ids=[97], stop=["aaa"]), prompt=[97] * 9)
)
def stop_string_among_drafts(config: Config, scenario: Scenario) -> Scenario:
    """Stop strings stay in, one a request, since its text is right and only its tokens run on."""
    if "speculation" not in config or not has_field(scenario, "stop"):
        return scenario
    one_each = scenario.with_sampling(lambda s: {**s, "stop": s["stop"][:1]} if "stop" in s else s)
    return overlooking(one_each, PAST_A_STOP_STRING)


@_trigger(
    "dense processed_logprobs speculation",
    _with(
        _add("r0", temperature=0, logprobs=2, allowed_token_ids=[97, EOS], min_tokens=5),
        prompt=[97] * 9,
    ),
)
def min_tokens_among_drafts(config: Config, scenario: Scenario) -> Scenario:
    """A minimum that holds to the end is never passed in the middle of a step."""

    def change(sampling: dict[str, Any]) -> dict[str, Any]:
        if "speculation" not in config or sampling.get("min_tokens", 0) < 2:
            return sampling
        ends = {EOS, SECOND_EOS, *sampling.get("stop_token_ids", ())}
        if ends.isdisjoint(sampling.get("allowed_token_ids", ends)):
            return sampling
        return {**sampling, "max_tokens": sampling["min_tokens"]}

    return scenario.with_sampling(change)


@_trigger(_PLAIN, _add("r0", allowed_token_ids=[token_of(b"abc")], stop=["c", "a"]))
def stop_strings_in_one_token(config: Config, scenario: Scenario) -> Scenario:
    def can_meet(one: str, other: str) -> bool:
        ends = one.encode()[-1], other.encode()[-1]
        return ends[0] != ends[1] and any(set(ends) <= set(piece) for piece in PIECES)

    def change(sampling: dict[str, Any]) -> dict[str, Any]:
        stops = sampling.get("stop", [])
        apart = [s for i, s in enumerate(stops) if not any(can_meet(s, t) for t in stops[:i])]
        return {**sampling, "stop": apart} if stops else sampling

    return scenario.with_sampling(change)


@_trigger(_DRAFTS, _add("r0", top_k=5))
def top_k_alone_with_speculation(config: Config, scenario: Scenario) -> Scenario:
    if "speculation" not in config:
        return scenario
    return scenario.with_sampling(lambda s: {"top_p": 0.99, **s} if "top_k" in s else s)


@_trigger("moe raw_logprobs", ("sync", {"mode": "keep"}), ("resume", {}), _add("r0", logprobs=0))
def reload_of_an_moe_model(config: Config, scenario: Scenario) -> Scenario:
    return without_reloads(scenario) if config.model == "moe" else scenario


_LORA = "dense raw_logprobs lora"


@_trigger(_LORA, ("sync", {"mode": "keep"}), ("resume", {}), _add("r0"))
def reload_with_lora(config: Config, scenario: Scenario) -> Scenario:
    return without_reloads(scenario) if "lora" in config else scenario


@_trigger(_LORA, _with(_add("r0"), adapter=0), _with(_add("r1"), adapter=1), _add("r2", logprobs=0))
def no_adapter_beside_full_slots(config: Config, scenario: Scenario) -> Scenario:
    if "lora" not in config or "spare_lora_slots" in config:
        return scenario
    return scenario.with_requests(lambda request: {"adapter": 0, **request})


@_trigger(
    f"{_LORA} lora_head",
    _with(_add("r0", prompt_logprobs=0), adapter=2),
    _with(_add("r1"), adapter=0),
)
def prompt_logprobs_with_lora_head(config: Config, scenario: Scenario) -> Scenario:
    return dropping(scenario, "prompt_logprobs") if "lora_head" in config else scenario


@_trigger(
    "moe raw_logprobs lora",
    _with(_add("r0", logprobs=0), adapter=0),
    fit=less("lora", lambda c: c.model == "moe"),
)
def lora_on_an_moe_model(config: Config, scenario: Scenario) -> Scenario:
    return scenario


@_trigger(
    _LORA,
    *(_with(_add(f"r{n}", logprobs=0, ignore_eos=True), adapter=n) for n in range(2)),
    *(_step(2), ("set_adapter", {"index": 2, "loaded": True})),
)
def adapter_added_while_others_run(config: Config, scenario: Scenario) -> Scenario:
    """See `repairs.py`."""
    return scenario
