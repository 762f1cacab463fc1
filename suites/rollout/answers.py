"""Puts each answer together from its stream, and holds the stream to its rules."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from vhil import Mismatch

from .configs import Config
from .trace import Mark, Member, Piece, Produced, Request, Row, Trace


class Violation(Mismatch):
    def __init__(self, rule: str, message: str) -> None:
        super().__init__(f"{rule}: {message}")
        self.rule = rule
        self.of_the_model = rule in ("log-probabilities", "distribution")


@dataclass
class Answer:
    """One of a request's `n`."""

    request: Request
    index: int
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Row] | None = None
    last: Piece | None = None
    text_by_tokens: dict[int, int] = field(default_factory=dict)
    """How many characters its reader had got when it had that many tokens."""
    may_be_aborted: bool = False
    weights: list[int] = field(default_factory=list)
    """For each token that the core produced, which weights it had then."""
    drafts: list[int | None] = field(default_factory=list)
    """For each, the token that had been drafted for that position."""

    step_ends: list[int] = field(default_factory=list)
    """How many the core had produced after each step."""

    @property
    def generated(self) -> int:
        """Its tokens, and the accepted drafts that its last step had past a stop string."""
        return next(end for end in [0, *self.step_ends] if end >= len(self.tokens))

    def __str__(self) -> str:
        grouped = self.request.sampling.get("n", 1) > 1
        return f"{self.request.name}[{self.index}]" if grouped else self.request.name


def assemble(trace: Trace, config: Config) -> dict[Member, Answer]:
    answers = {
        (name, index): Answer(request, index)
        for name, request in trace.requests.items()
        for index in range(request.sampling.get("n", 1))
    }
    added, disconnected = set(), set()
    for event in trace.timeline:
        if isinstance(event, Produced):
            if not (answer := answers.get(event.member)):
                raise Violation("stream", f"the engine ran {event.member}, which nobody asked for")
            answer.weights += [event.weights] * event.count
            answer.step_ends.append(len(answer.weights))
            answer.drafts += [*event.drafts, *[None] * event.count][: event.count]
        elif isinstance(event, Mark):
            added.add(event.request)
            disconnected |= {event.request} if event.what == "disconnected" else set()
            aborted = {"all aborted": added, "aborted": {event.request}}.get(event.what, set())
            for (name, _), answer in answers.items():
                answer.may_be_aborted |= name in aborted
    for name, request in trace.requests.items():
        group = [answer for answer in answers.values() if answer.request is request]
        _check_request(request, len(group), name in disconnected)
        for answer in group:
            _read_stream(answer, config, name in disconnected)
    return answers


def _check_request(request: Request, members: int, disconnected: bool) -> None:
    name = request.name
    if request.error:
        raise Violation("request failed", f"{name} raised {request.error}")
    if not (request.ended or disconnected):
        raise Violation("ending", f"{name} never ended, and the engine makes no more tokens")
    for output in request.outputs:
        if (output.request_id, output.prompt) != (name, request.prompt):
            raise Violation("stream", f"{name} got the id or prompt of {output.request_id}")
        indices = [piece.index for piece in output.pieces]
        if not indices or len(set(indices) & set(range(members))) != len(indices):
            raise Violation("stream", f"{name} has {members} answers, and got numbers {indices}")
    final_only = request.sampling.get("output_kind") == "FINAL_ONLY"
    if final_only and not all(output.finished for output in request.outputs):
        raise Violation("stream", f"{name} asked for one final output, and got others")


def _read_stream(answer: Answer, config: Config, disconnected: bool) -> None:
    request = answer.request
    pieces = [p for output in request.outputs for p in output.pieces if p.index == answer.index]
    endings = [place for place, piece in enumerate(pieces, start=1) if piece.finish_reason]
    if endings != [len(pieces)] and not (disconnected and not endings):
        raise Violation("ending", f"{answer} ended in outputs {endings} of its {len(pieces)}")
    if not pieces:
        return
    answer.last = last = pieces[-1]
    kind = request.sampling.get("output_kind", "CUMULATIVE")
    if kind == "DELTA":
        answer.tokens = [token for piece in pieces for token in piece.tokens]
        answer.text = "".join(piece.text for piece in pieces)
        if any(piece.logprobs is not None for piece in pieces):
            answer.logprobs = [row for piece in pieces for row in piece.logprobs or []]
    else:
        answer.tokens, answer.text, answer.logprobs = last.tokens, last.text, last.logprobs
        for earlier, later in pairwise(pieces):
            grew = later.tokens[: len(earlier.tokens)] == earlier.tokens
            if not (grew and later.text.startswith(earlier.text)):
                raise Violation("stream", f"{answer} took back a part of {earlier.text!r}")
    for piece in pieces:
        if piece.logprobs is not None and len(piece.logprobs) != len(piece.tokens):
            raise Violation(
                "stream",
                f"an output of {answer} has {len(piece.tokens)} tokens and {len(piece.logprobs)} "
                f"log-probabilities (finish_reason {piece.finish_reason})",
            )
    if len(answer.tokens) > len(answer.weights):
        raise Violation("stream", f"{answer} has tokens that the engine core never produced")
    if config.lockstep and last.finish_reason == "abort" and answer.weights[len(answer.tokens) :]:
        raise Violation("stream", f"{answer} lost tokens that it had before it was aborted")
    if config.lockstep and kind != "FINAL_ONLY" and not request.slow:
        _check_pace(answer, pieces, kind, config)


def _check_pace(answer: Answer, pieces: list[Piece], kind: str, config: Config) -> None:
    interval = config.arguments().get("stream_interval", 1)
    sizes, texts = [len(p.tokens) for p in pieces], [len(p.text) for p in pieces]
    if kind == "DELTA":
        answer.text_by_tokens = dict(zip(accumulate(sizes[:-1]), accumulate(texts), strict=False))
    else:
        answer.text_by_tokens = dict(zip(sizes[:-1], texts, strict=False))
        sizes = [later - earlier for earlier, later in pairwise([0, *sizes])]
    too_often = kind == "DELTA" and any(size < interval for size in sizes[1:-1])
    if max(sizes) > interval + config.drafts or sizes[0] > 1 or too_often:
        raise Violation("stream", f"{answer} came {sizes} tokens at a time, not every {interval}")
