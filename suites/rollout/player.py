"""Plays scenarios on one kind of engine. Of the first that fails, it leaves a small script."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from vhil import Engine, Logits, MachineFault, Record, UsageError, deferred_imports

from .answers import Violation
from .configs import MODELS, Config
from .judge import Judge, Version
from .repairs import REPAIRS
from .scenario import Action, Scenario, without
from .script import write_script
from .shrinking import shrink
from .trace import Trace
from .triggers import TRIGGERS
from .vocabulary import ORDINARY_ADDED, SPECIAL, WORDS

with deferred_imports():
    from . import making, workloads

_MOST_REPLAYS = 12
_REPLAY_SEEDS = 1 << 40
_LEAST_JUDGED_SHARE = 0.25
# After these the engine still holds a part of the scenario.
_SPOILING = ("ending", "clean-up", "request failed")


@dataclass
class Fixtures:
    start_engine: Callable[..., Engine]
    models: Any
    reference: Callable[[Any], Any]
    record: Record
    target: Any


class Player:
    def __init__(
        self,
        fixtures: Fixtures,
        config: Config,
        model_seeds: list[int],
        known: Sequence[str] = (),
        variables: dict[str, str] | None = None,
        replaying: bool = False,
    ) -> None:
        """`known` names the triggers to keep out."""
        self.config = config
        self.judge = Judge(config, self._reference)
        self._fixtures = fixtures
        self._earlier = dict(fixtures.record.facts)
        self._model_seeds = model_seeds
        self._known = () if replaying else known
        self._repaired = [name for name in known if name in REPAIRS]
        self._variables = variables or {}
        self._engine: Engine | None = None
        self._merged: dict[Version, Any] = {}

    def check_all(self, scenarios: Iterable[Scenario], shrinking: bool = True) -> None:
        __tracebackhide__ = True
        self._start()
        try:
            for drawn in scenarios:
                scenario = self.avoiding(drawn)
                self.judge.seen["scenarios"] += 1
                try:
                    self._check(scenario, self.judge)
                except (UsageError, MachineFault):
                    raise
                except Exception as failure:
                    raise self._report(scenario, failure, shrinking) from None
        finally:
            self._record()
        seen = self.judge.seen
        if seen["positions_judged"] < _LEAST_JUDGED_SHARE * seen["positions"]:
            raise AssertionError("router near-ties left too few positions to judge")

    def lacking(self) -> list[str]:
        """What this engine's features are about, and has not happened yet."""
        engine, seen = self._start(), self.judge.seen
        wanted = self.config.evidence
        for rank, did in enumerate(engine.activity()):
            seen.update({f"steps_on_rank_{rank}": did.steps, "replays": did.replays})
            wanted += [f"steps_on_rank_{rank}", *["replays"] * ("graphs" in self.config)]
        if "ep" in self.config:
            shares = [rank.share_of_experts for rank in engine.startup]
            assert max(shares) < 1, "expert parallelism is off: a rank holds every expert"
        return [what for what in dict.fromkeys(wanted) if not seen[what]]

    def play(self, scenario: Scenario) -> Trace:
        models, adapters = ([str(m.path) for m in each] for each in (self._models, self._adapters))
        return self._start().on_engine(
            workloads.play, scenario, models, adapters, self.config.lockstep
        )

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None

    def avoiding(self, scenario: Scenario) -> Scenario:
        for name in self._known:
            scenario = TRIGGERS[name].avoid(self.config, scenario)
        return scenario

    def _check(self, scenario: Scenario, judge: Judge) -> None:
        judge.tests.next_scenario()
        for replay in range(1, _MOST_REPLAYS + 1):
            judge.check(trace := self.play(scenario))
            if again := self._again(scenario, trace):
                judge.check(self.play(again), earlier=trace)
            if not judge.tests.suspicious:
                return
            scenario = scenario.reseeded((scenario.seed * 31 + replay) % _REPLAY_SEEDS)

    def _again(self, scenario: Scenario, trace: Trace) -> Scenario | None:
        """The seeded requests once more, in another batch and with other unseeded draws."""
        sampled = [r for r in scenario.requests if r["sampling"].get("temperature", 1)]
        if not (seeded := [request for request in sampled if "seed" in request["sampling"]]):
            return None
        if "speculation" in self.config:
            # What a seed gives depends on the drafts that fit into each step.
            repeats = self.config.lockstep and seeded == sampled
            return replace(scenario, seed=scenario.seed + 1) if repeats else None
        actions: list[Action] = []
        for request in reversed(seeded):
            prompt = trace.requests[request["name"]].prompt
            sampling = without(request["sampling"], "logprobs", "prompt_logprobs")
            actions.append(
                ("add", without(request, "follows") | {"prompt": prompt, "sampling": sampling})
            )
        return self.avoiding(Scenario(actions, scenario.seed + 1))

    def _report(self, scenario: Scenario, failure: Exception, shrinking: bool) -> Exception:
        """Returns the failure of the smallest scenario."""
        failures, before = [failure], len(scenario.actions)

        def fails(candidate: Scenario) -> bool:
            if self.avoiding(candidate) != candidate:
                return False
            try:
                self._check(candidate, Judge(self.config, self._reference))
            except (UsageError, MachineFault):
                raise
            except Exception as other:
                if not isinstance(other, Violation) or other.rule in _SPOILING:
                    self.close()
                if signature(other) == signature(failure):
                    failures.append(other)
                    return True
            finally:
                # Wrong weights would outlast the scenario, and make any other one fail.
                if any(method in ("sync", "sleep") for method, _ in candidate.actions):
                    self.close()
            return False

        seconds = self._fixtures.target.profile.limits.shrink_seconds
        if shrinking and seconds and type(failure).__name__ != "ChildHung":
            self.close()
            recurs = fails(scenario)
            self._fixtures.record.evidence(recurs_on_a_new_engine=recurs)
            if recurs and (small := shrink(scenario, fails, seconds)) != scenario:
                self.close()
                del failures[2:]
                scenario = small if fails(small) else scenario
        # A crash is explained by its log, which is the first engine's.
        found = failures[-1] if isinstance(failure, Violation) else failure
        engine = {"dtype": self._fixtures.target.dtype, **self._arguments()}
        engine |= {"enforce_eager": "graphs" not in self.config, "kv_cache_memory_bytes": 1 << 28}
        engine |= {"gpu_memory_utilization": 0.2}
        finding = str(found).partition("\n")[0]
        text = write_script(
            finding, self._repaired, self.config, scenario, self._model_seeds, engine
        )
        path = self._fixtures.record.attach(f"scenario-{scenario.seed}.py", text)
        self._fixtures.record.evidence(scenario=scenario.actions, shrunk_from=before)
        calls = "\n".join(
            f"  {method}({_shown(arguments)})" for method, arguments in scenario.actions
        )
        found.args = (f"{found}\n\nThe scenario:\n{calls}\nAs a script: {path}",)
        return found

    def _record(self) -> None:
        judge, record = self.judge, self._fixtures.record
        counts = {
            **judge.seen,
            "sampled_tokens": judge.tests.tokens,
            "repeated_tokens": judge.tests.repeated,
        }
        record.evidence(**{name: self._earlier.get(name, 0) + n for name, n in counts.items()})
        record.measure("logprob_error", judge.worst_error, unit="of the limit", limit=1)

    def _arguments(self) -> dict[str, Any]:
        sleeps = "sleep" in self._fixtures.target.capabilities
        return {**self.config.arguments(), "enable_sleep_mode": sleeps}

    def _start(self) -> Engine:
        if self._engine:
            return self._engine
        arguments = self._arguments()
        if "eagle" in self.config:
            drafter = self._fixtures.models.make(making.make_drafter, self._models[0].path)
            arguments["speculative_config"]["model"] = str(drafter.path)
        self._engine = self._fixtures.start_engine(
            self._models[0],
            mode="full_and_piecewise" if "graphs" in self.config else "eager",
            prepare=partial(workloads.prepare, *self._repaired),
            variables=self._variables,
            reloads=True,
            **arguments,
        )
        return self._engine

    @cached_property
    def _models(self) -> list[Any]:
        shape, dtype = MODELS[self.config.model], self._fixtures.target.dtype
        return [
            self._fixtures.models.make(
                making.make_model, shape, seed, dtype, WORDS, SPECIAL, ORDINARY_ADDED
            )
            for seed in self._model_seeds
        ]

    @cached_property
    def _adapters(self) -> list[Any]:
        make, base = self._fixtures.models.make, self._models[0].path
        return [make(making.make_adapter, base, *each) for each in self.config.adapters]

    def _reference(self, version: Version, sequences: list[list[int]]) -> list[Logits]:
        weights, adapter = version
        model = self._models[weights]
        if adapter is not None:
            if version not in self._merged:
                paths = model.path, self._adapters[adapter].path
                self._merged[version] = self._fixtures.models.make(making.make_merged, *paths)
            model = self._merged[version]
        logits: list[Logits] = self._fixtures.reference(model).logits(sequences)
        return logits


def signature(failure: Exception) -> str:
    if isinstance(failure, Violation):
        return failure.rule
    return re.sub(r"\d+", "", str(failure).partition("\n")[0])


def _shown(arguments: dict[str, Any]) -> str:
    short = {
        name: f"<{len(value)} tokens>" if name == "prompt" and len(value) > 8 else value
        for name, value in arguments.items()
    }
    return ", ".join(f"{name}={value}" for name, value in short.items())
