"""What the scheduler may do in a step, and what the prefix cache may and must give."""

from collections import Counter, defaultdict
from itertools import takewhile

from .answers import Answer, Violation
from .blocks import BlockTables, check_pool, check_shared_blocks
from .configs import MOST_SEQUENCES, Config
from .ordering import AFTER_A_PREEMPTION, Ordering
from .trace import Mark, Member, Produced, Step, Trace


def check_scheduling(trace: Trace, answers: dict[Member, Answer], config: Config) -> Counter[str]:
    """Returns how often each thing happened that a test may be about."""
    return _Timeline(answers, config, trace.overlooked).check(trace)


class _Timeline:
    def __init__(self, answers: dict[Member, Answer], config: Config, overlooked: set[str]) -> None:
        self._answers = answers
        self._overlooked = overlooked
        self._config = config
        self._seen: Counter[str] = Counter()
        self._paused = self._pausing = self._has_evicted = False
        self._blocks = BlockTables(answers, config)
        self._ordering = Ordering(answers, config)
        self._prefilling: set[Member] = set()
        self._admitted: set[Member] = set()
        self._aborted: set[str] = set()
        self._started: set[Member] = set()
        self._computed: dict[Member, int] = {}
        """How many tokens of each have been run since the cache was last cleared."""
        self._reached: dict[Member, int] = {}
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
                if (adapter := self._answers[event.member].request.adapter) is not None:
                    self._seen.update(["adapter_tokens", f"tokens_of_adapter_{adapter}"])
                self._seen["tokens_on_new_weights"] += event.weights > 0
            else:
                self._mark(event)
        if trace.leftovers:
            left = ", ".join(f"{count} {what}" for what, count in trace.leftovers.items())
            raise Violation("clean-up", f"with every request ended, there are {left}")
        for answer in self._answers.values():
            reported = {output.cached_tokens for output in answer.request.outputs}
            hits, alone = self._first_hits[answer.request.name], "n" not in answer.request.sampling
            hits = hits if answer.tokens else {0, *hits}
            if alone and self._config.lockstep and not reported <= hits:
                raise Violation(
                    "prefix cache", f"{answer} reused {hits} tokens, and reports {reported}"
                )
            self._seen["aborts"] += bool(answer.last and answer.last.finish_reason == "abort")
            if answer.last and answer.last.finish_reason == "stop":
                kind = "strings" if isinstance(answer.last.stop_reason, str) else "tokens"
                kept = answer.request.sampling.get("include_stop_str_in_output")
                self._seen[f"stop_{kind}_{'kept' if kept else 'cut'}"] += 1
                shares_a_step = len(answer.tokens) - 1 not in [0, *answer.step_ends]
                self._seen[f"stop_{kind}_behind_drafts"] += shares_a_step and not kept
            self._seen["answers_across_a_sync"] += len(set(answer.weights)) > 1
        return +self._seen

    def _mark(self, mark: Mark) -> None:
        self._paused = {"paused": True, "pausing": False, "resumed": False}.get(
            mark.what, self._paused
        )
        if mark.what == "all aborted":
            self._prefilling.clear()
        self._pausing = {"pausing": True, "resumed": False}.get(mark.what, self._pausing)
        if mark.what == "cache cleared":
            self._has_evicted = False
            self._computed.clear()
            self._started.clear()
        elif mark.what in ("aborted", "disconnected"):
            self._aborted.add(mark.request)
        self._seen["pauses"] += mark.what == "paused"

    def _step(self, step: Step) -> None:
        config, seen = self._config, self._seen
        seen.update(steps=1, preemptions=len(step.preempted), evictions=len(step.evicted))
        if unknown := {member for member, *_ in step.slots} - self._answers.keys():
            raise Violation("scheduling", f"the engine ran {unknown}, which nobody asked for")
        adapters = {self._answers[member].request.adapter for member, *_ in step.slots} - {None}
        for what, count, most in (
            ("tokens", step.tokens, config.budget),
            ("requests", len(step.running), MOST_SEQUENCES),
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
        if step.preempted_untold:
            raise Violation("scheduling", "the workers were not told of a preemption")
        check_pool(step)
        check_shared_blocks(step)
        if config.lockstep:
            self._ordering.check_started(step, self._admitted, self._pausing)
            self._ordering.check_chunks(step)
            if not (step.preempted and AFTER_A_PREEMPTION in self._overlooked):
                self._ordering.check_left_out(step, self._reached)
            self._blocks.check_refusals(step)
            self._blocks.forget(step.evicted)
        self._has_evicted |= bool(step.evicted)
        left_out = self._prefilling - {member for member, *_ in step.slots} - {*step.waiting}
        for member in left_out if step.slots else ():
            scored = "prompt_logprobs" in self._answers[member].request.sampling
            seen["scored_prompts_left_out_of_a_step"] += scored and member[0] not in self._aborted
        self._prefilling = set()
        for member, start, count, drafts in step.slots:
            answer = self._answers[member]
            if member[0] in self._aborted and config.lockstep:
                raise Violation("scheduling", f"{answer} ran on after it was aborted")
            seen["cache_hits"] += member not in self._admitted and start > 0
            if member not in self._started and not self._produced[member]:
                self._first_hits[member[0]].add(start)
            # Ranks that run freely have a cache each, and clear it at a moment that is not known.
            if member not in self._started and config.lockstep:
                self._check_cache_hit(member, start, step)
            elif config.lockstep and start < self._reached[member]:
                raise Violation(
                    "scheduling",
                    f"{answer} went back from token {self._reached[member]} to {start}, "
                    "and was not preempted",
                )
            if config.lockstep:
                anew = member not in self._started
                self._blocks.check_held(step, member, start, start + count, anew)
            self._reached[member] = start + count - drafts
            self._started.add(member)
            self._admitted.add(member)
            if start + count < len(answer.request.prompt):
                seen["chunks"] += 1
                self._prefilling.add(member)
            self._computed[member] = max(self._computed.get(member, 0), start + count - drafts)
        self._started -= set(step.preempted)

    def _check_cache_hit(self, member: Member, hit: int, step: Step) -> None:
        config, answer = self._config, self._answers[member]
        request, sampling = answer.request, answer.request.sampling
        if self._produced[member] > len(answer.tokens):
            return  # Its reader left, so not all of its tokens are known.
        tokens = request.prompt + answer.tokens[: self._produced[member]]
        skips = sampling.get("skip_reading_prefix_cache", "prompt_logprobs" in sampling)
        most = least = 0
        for other, count in self._computed.items():
            theirs = self._answers[other].request
            known = theirs.prompt + self._answers[other].tokens
            shared = min(_shared_length(tokens[:-1], known), count)
            if theirs.salt == request.salt and theirs.adapter != request.adapter:
                is_cached = not self._has_evicted or any(other == m for m, *_ in step.slots)
                is_offered = is_cached and shared >= config.block_size and not skips
                self._seen["prefixes_of_another_adapter"] += is_offered
            elif theirs.salt == request.salt:
                usable = min(count, len(tokens) - 1) if shared == len(known) else shared
                # A drafter's state at a position depends on the next token as well.
                if "eagle" in config and shared < len(known):
                    usable = min(usable, _shared_length(tokens, known) - 1)
                most = max(most, usable)
                # With async scheduling, a sampled token's block is cached a step later.
                cached = min(shared, len(theirs.prompt)) if "async" in config else shared
                cached = min(cached, self._reached[other])
                least = max(least, self._blocks.still_cached(step, other, cached))
        if skips or "prefix_caching" not in config:
            most = least = 0
        if hit % config.block_size or not least <= hit <= most:
            raise Violation(
                "prefix cache", f"{answer} reused {hit} cached tokens, not from {least} to {most}"
            )


def _shared_length(one: list[int], other: list[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, one, other)))
