"""What the scheduler may do in a step, and what the prefix cache may and must give."""

from collections import Counter, defaultdict
from itertools import takewhile

from .answers import Answer, Violation
from .configs import MOST_SEQUENCES, Config
from .traffic import Mark, Member, Produced, Step, Trace


def check_scheduling(trace: Trace, answers: dict[Member, Answer], config: Config) -> Counter[str]:
    """Returns how often each thing happened that a test may be about."""
    return _Timeline(answers, config).check(trace)


class _Timeline:
    def __init__(self, answers: dict[Member, Answer], config: Config) -> None:
        self._answers = answers
        self._config = config
        self._seen: Counter[str] = Counter()
        self._paused = False
        self._aborted: set[str] = set()
        self._started: set[Member] = set()
        self._computed: dict[Member, int] = {}
        """How many tokens of each have been run since the cache was last cleared."""
        self._produced: Counter[Member] = Counter()
        self._first_hits: dict[str, set[int]] = defaultdict(set)
        """A prompt that is preempted is looked up again."""

    def check(self, trace: Trace) -> Counter[str]:
        for event in trace.timeline:
            if isinstance(event, Step):
                self._step(event)
            elif isinstance(event, Produced):
                self._produced[event.member] += event.count
                self._seen["accepted_drafts"] += event.count - 1
                self._seen["rejected_drafts"] += event.count <= len(event.drafts)
                self._seen["adapter_tokens"] += (
                    self._answers[event.member].request.adapter is not None
                )
                self._seen["tokens_on_new_weights"] += event.weights > 0
            else:
                self._mark(event)
        if trace.leftovers:
            left = ", ".join(f"{count} {what}" for what, count in trace.leftovers.items())
            raise Violation("clean-up", f"with every request ended, there are {left}")
        for answer in self._answers.values():
            reported = {output.cached_tokens for output in answer.request.outputs}
            hits, alone = self._first_hits[answer.request.name], "n" not in answer.request.sampling
            if alone and answer.tokens and not reported <= hits:
                raise Violation(
                    "prefix cache", f"{answer} reused {hits} tokens, and reports {reported}"
                )
            self._seen["aborts"] += bool(answer.last and answer.last.finish_reason == "abort")
            self._seen["answers_across_a_sync"] += len(set(answer.weights)) > 1
        return +self._seen

    def _mark(self, mark: Mark) -> None:
        self._paused = {"paused": True, "resumed": False}.get(mark.what, self._paused)
        if mark.what == "cache cleared":
            self._computed.clear()
            self._started.clear()
        elif mark.what in ("aborted", "disconnected"):
            self._aborted.add(mark.request)
        self._seen["pauses"] += mark.what == "paused"

    def _step(self, step: Step) -> None:
        config, seen = self._config, self._seen
        seen.update(steps=1, preemptions=len(step.preempted), evictions=step.evicted)
        if unknown := {member for member, *_ in step.slots} - self._answers.keys():
            raise Violation("scheduling", f"the engine ran {unknown}, which nobody asked for")
        tokens = sum(count for _, _, count, _ in step.slots)
        adapters = {self._answers[member].request.adapter for member, *_ in step.slots} - {None}
        for what, count, most in (
            ("tokens", tokens, config.budget),
            ("requests", step.running, MOST_SEQUENCES),
            ("adapters", len(adapters), config.lora_slots),
        ):
            if count > most:
                raise Violation(
                    "scheduling", f"a step had {count} {what}, over the limit of {most}"
                )
        if step.slots and self._paused:
            raise Violation("scheduling", "the engine ran a step while it was paused")
        if (step.preempted or step.evicted) and "small_cache" not in config:
            raise Violation("scheduling", "the engine preempted or evicted, with room to spare")
        for member, start, count, drafts in step.slots:
            answer = self._answers[member]
            if member[0] in self._aborted and config.lockstep:
                raise Violation("scheduling", f"{answer} ran on after it was aborted")
            if member not in self._started:
                self._started.add(member)
                self._check_cache_hit(member, start)
            seen["chunks"] += start + count < len(answer.request.prompt)
            self._computed[member] = max(self._computed.get(member, 0), start + count - drafts)
        self._started -= set(step.preempted)

    def _check_cache_hit(self, member: Member, hit: int) -> None:
        config, answer = self._config, self._answers[member]
        request, sampling = answer.request, answer.request.sampling
        self._seen["cache_hits"] += hit > 0
        if not self._produced[member]:
            self._first_hits[request.name].add(hit)
        tokens = request.prompt + answer.tokens[: self._produced[member]]
        if self._produced[member] > len(answer.tokens):
            return  # Its reader left, so not all of its tokens are known.
        most = least = 0
        skips = sampling.get("skip_reading_prefix_cache", "prompt_logprobs" in sampling)
        for other, count in (
            self._computed.items() if "prefix_caching" in config and not skips else ()
        ):
            theirs = self._answers[other]
            if (theirs.request.adapter, theirs.request.salt) == (request.adapter, request.salt):
                known = theirs.request.prompt + theirs.tokens
                shared = min(_shared_length(tokens[:-1], known), count)
                most = max(most, min(count, len(tokens) - 1) if shared == len(known) else shared)
                # With async scheduling, a sampled token's block is cached a step later.
                least = max(
                    least, min(shared, len(theirs.request.prompt)) if "async" in config else shared
                )
        if "small_cache" in config or config.model == "window" or not config.lockstep:
            least = 0
        least -= least % config.block_size
        if hit % config.block_size or hit < least or (hit > most and config.lockstep):
            raise Violation(
                "prefix cache", f"{answer} reused {hit} cached tokens, not from {least} to {most}"
            )


def _shared_length(one: list[int], other: list[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, one, other)))
