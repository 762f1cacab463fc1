"""Holds one scenario's trace to every rule."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from vhil import Logits

from .adapters import check_adapter_call
from .answers import Answer, Violation, assemble
from .configs import Config
from .distribution import Scores, scores_at
from .logprobs import check_decoded, check_tokens_listed, check_values
from .scheduling import check_scheduling
from .sequential_tests import SequentialTests
from .stats import check_statistics
from .stopping import check_stopping
from .trace import Member, Request, Row, Trace
from .vocabulary import PIECES

Version = tuple[int, int | None]
"""Which weights, and which adapter."""
Reference = Callable[[Version, list[list[int]]], list[Logits]]


@dataclass
class Judge:
    config: Config
    reference: Reference
    tests: SequentialTests = field(default_factory=SequentialTests)
    seen: Counter[str] = field(default_factory=Counter)
    worst_error: float = 0.0
    """As a share of its limit."""

    def check(self, trace: Trace, earlier: Trace | None = None) -> None:
        """With `earlier`, its seeded requests of the same names must have had the same answers."""
        answers = assemble(trace, self.config)
        for answer in answers.values():
            if outside := [token for token in answer.tokens if not 0 <= token < len(PIECES)]:
                raise Violation("distribution", f"{answer} has token {outside[0]}, which is none")
            check_stopping(answer, self.config.length, trace.overlooked)
        for call in trace.adapter_calls:
            check_adapter_call(call, self.config)
        self.seen += check_scheduling(trace, answers, self.config)
        if "stats" in self.config and self.config.lockstep:
            check_statistics(trace, answers, self.config)
            self.seen["statistics"] += len(trace.statistics)
        self.seen["requests"] += len(trace.requests)
        logits = self._logits(answers)
        before = assemble(earlier, self.config) if earlier else {}
        for member, answer in answers.items():
            siblings = [answers[member[0], index] for index in range(answer.index)]
            self._check_answer(answer, logits[member], siblings, before.get(member))
        for name, request in trace.requests.items():
            group = [member for member in answers if member[0] == name]
            self._check_prompt(request, [(answers[member], logits[member]) for member in group])
        self.tests.check()

    def _logits(self, answers: dict[Member, Answer]) -> dict[Member, dict[int, Logits]]:
        """For each answer, by the weights that made any of its tokens."""
        wanted: dict[Version, dict[tuple[int, ...], list[Member]]] = defaultdict(dict)
        for member, answer in answers.items():
            sequence = (*answer.request.prompt, *answer.tokens[:-1])
            for weights in set(answer.weights[: len(answer.tokens)]):
                wanted[weights, answer.request.adapter].setdefault(sequence, []).append(member)
        found: dict[Member, dict[int, Logits]] = defaultdict(dict)
        for version, sequences in wanted.items():
            results = self.reference(version, [*map(list, sequences)])
            for members, result in zip(sequences.values(), results, strict=True):
                for member in members:
                    found[member][version[0]] = result
        return found

    def _check_answer(
        self, answer: Answer, logits: dict[int, Logits], siblings: list[Answer], twin: Answer | None
    ) -> None:
        request, tokens, mode = answer.request, answer.tokens, self.config.logprobs_mode
        sampling = request.sampling
        asked = sampling.get("logprob_token_ids", sampling.get("logprobs"))
        self._check_presence(answer, asked is not None)
        seed = sampling["seed"] + answer.index if "seed" in sampling else None
        is_new_draw = seed not in self.tests.seeds and twin is None
        self.tests.seeds |= set() if seed is None else {seed}
        for place, token in enumerate(tokens):
            where, so_far = f"{answer} at output position {place}", tokens[:place]
            reference, position = logits[answer.weights[place]], len(request.prompt) - 1 + place
            limit = float(reference.limits[position])
            values = reference.values[position].astype(float)
            raw, scores = scores_at(sampling, request.prompt, so_far, values, limit)
            if not np.isfinite(scores.values[token]):
                raise Violation("distribution", f"{where} has token {token}, which is ruled out")
            if answer.logprobs and asked is not None:
                check_tokens_listed(answer.logprobs[place], token, asked, where)
                check_decoded(
                    answer.logprobs[place], so_far, sampling.get("detokenize", True), where
                )
            self.seen["positions"] += 1
            if math.isnan(limit):
                continue
            self.seen["positions_judged"] += 1
            if answer.logprobs:
                shown = scores if mode.startswith("processed") else raw
                self._check_values(answer.logprobs[place], shown, isinstance(asked, int), where)
            _check_choice(token, scores, not sampling.get("temperature", 1), where)
            if not (sampling.get("temperature", 1) and scores.is_certain):
                continue
            if is_new_draw:
                self.tests.sampled(token, scores, raw, answer.drafts[place])
                if sibling := next((s for s in siblings if _agree(s, answer, place)), None):
                    self.tests.sampled_beside(
                        token, scores, sibling.tokens[place], seed is not None
                    )
            elif twin and seed is not None and _agree(twin, answer, place):
                self.tests.repeated_token(twin.tokens[place] == token, scores)

    def _check_presence(self, answer: Answer, asked: bool) -> None:
        if not answer.last:
            return
        total = answer.last.cumulative_logprob
        if (answer.logprobs is not None, total is not None) != (asked, asked):
            state = "lacks what it asked for" if asked else "has some that it did not ask for"
            raise Violation("log-probabilities", f"{answer} {state}")
        if answer.logprobs is not None and total is not None and answer.last.finish_reason:
            if len(answer.logprobs) != len(answer.tokens):
                raise Violation("log-probabilities", f"{answer} has some for only a part of it")
            rows = zip(answer.logprobs, answer.tokens, strict=True)
            values = [row[token][0] for row, token in rows if token in row]
            if len(values) == len(answer.tokens) and not math.isclose(
                total, sum(values), abs_tol=1e-9
            ):
                raise Violation(
                    "log-probabilities", f"{answer}'s add up to {sum(values)}, and it says {total}"
                )

    def _check_prompt(
        self, request: Request, group: list[tuple[Answer, dict[int, Logits]]]
    ) -> None:
        asked, name = request.sampling.get("prompt_logprobs"), request.name
        given = [output.prompt_logprobs for output in request.outputs if output.prompt_logprobs]
        if asked is None:
            if given:
                raise Violation("log-probabilities", f"{name} has some for a prompt, unasked")
            return
        versions = {a.weights[0]: logits[a.weights[0]] for a, logits in group if a.tokens}
        # An answer that was aborted before its first token has only the first, empty position.
        if not all(answer.tokens for answer, _ in group):
            given = [rows for rows in given if len(rows) > 1]
        elif request.ended and not 1 <= len(given) <= len(group):
            raise Violation("log-probabilities", f"{name} got its prompt's {len(given)} times")
        for rows in given:
            if len(rows) != len(request.prompt) or rows[0]:
                raise Violation(
                    "log-probabilities",
                    f"{name} has {len(rows)} for a prompt of {len(request.prompt)} tokens",
                )
            violations = []
            for logits in versions.values():
                try:
                    self._check_prompt_rows(request, rows, asked, logits)
                except Violation as violation:
                    violations.append(violation)
            if violations and len(violations) == len(versions):
                raise violations[0]

    def _check_prompt_rows(
        self, request: Request, rows: list[Row], asked: int, logits: Logits
    ) -> None:
        for place, token in list(enumerate(request.prompt))[1:]:
            where, row = f"{request.name} at prompt position {place}", rows[place]
            check_tokens_listed(row, token, asked, where)
            check_decoded(
                row,
                request.prompt[max(1, place - 3) : place],
                request.sampling.get("detokenize", True),
                where,
            )
            if not math.isnan(limit := float(logits.limits[place - 1])):
                self._check_values(
                    row, Scores.of(logits.values[place - 1].astype(float), limit), True, where
                )

    def _check_values(self, row: Row, scores: Scores, ranked: bool, where: str) -> None:
        as_logits = self.config.logprobs_mode.endswith("logits")
        error = check_values(row, scores, as_logits, ranked, where)
        self.worst_error = max(self.worst_error, error)
        self.seen["logprobs"] += len(row)


def _check_choice(token: int, scores: Scores, greedy: bool, where: str) -> None:
    if (
        greedy
        and (behind := scores.values[scores.surely].max() - scores.values[token]) > 2 * scores.limit
    ):
        raise Violation(
            "distribution", f"{where} is greedy, and token {token} is {behind:.4g} behind"
        )
    if not scores.maybe[token]:
        raise Violation(
            "distribution", f"{where} has token {token}, outside its top-k, top-p or min-p"
        )


def _agree(one: Answer, other: Answer, place: int) -> bool:
    """Whether both sampled from the same distribution at that position."""
    same_weights = one.weights[: place + 1] == other.weights[: place + 1]
    return len(one.tokens) > place and one.tokens[:place] == other.tokens[:place] and same_weights
