"""Which KV cache blocks a request may hold, when it may be refused more, and what stays cached."""

from collections import Counter
from math import ceil

from .answers import Answer, Violation
from .configs import Config
from .trace import Member, Step

_RULE = "KV cache"


class BlockTables:
    def __init__(self, answers: dict[Member, Answer], config: Config) -> None:
        self._answers = answers
        self._config = config
        self._intact: dict[Member, list[dict[int, int]]] = {}
        """For each cache group, the blocks that still hold what a request put there, by place."""
        self._furthest: Counter[Member] = Counter()

    def check_refusals(self, step: Step) -> None:
        for member, tokens, has, free in step.refused:
            tokens = self._with_drafts(tokens)
            needs = sum(ceil(tokens / length) for length, _ in step.groups) - has
            if needs <= free:
                raise Violation(
                    _RULE, f"{self._answers[member]} was refused {needs} blocks, with {free} free"
                )
        if len(step.preempted) > len(step.refused):
            raise Violation(_RULE, "a request was preempted, though no other lacked a block")

    def forget(self, evicted: list[int]) -> None:
        for blocks in (group for groups in self._intact.values() for group in groups):
            for place in [place for place, block in blocks.items() if block in evicted]:
                del blocks[place]

    def check_held(self, step: Step, member: Member, start: int, end: int, anew: bool) -> None:
        """`anew` is whether it has just been started, or resumed after a preemption."""
        if anew:
            self._intact[member], self._furthest[member] = [{} for _ in step.groups], 0
        self._furthest[member] = max(self._furthest[member], self._with_drafts(end))
        # The last draft is not itself run.
        end = max(end, self._with_drafts(end) - 1)
        # With async scheduling, the step before may still be reading.
        settled = max(0, start - self._config.budget) if "async" in self._config else start
        groups = zip(step.groups, step.tables[member], self._intact[member], strict=True)
        for (length, window), table, intact in groups:
            held = {place: block for place, block in enumerate(table) if block is not None}
            needed = range(_first_read(start, length, window), ceil(end / length))
            allowed = range(
                _first_read(settled, length, window), ceil(self._furthest[member] / length)
            )
            if not {*needed} <= held.keys() <= {*allowed}:
                raise Violation(
                    _RULE,
                    f"{self._answers[member]} holds blocks {[*held]} of {length} tokens, "
                    f"and needs {[*needed]} for positions {start} to {end}",
                )
            intact |= held

    def still_cached(self, step: Step, member: Member, tokens: int) -> int:
        """How many of its first `tokens` another request could go on from."""
        size = self._config.block_size
        groups = [*zip(step.groups, self._intact[member], strict=True)]
        if step.sparse_windows and any(window for _, window in step.groups):
            return 0
        # With a drafter, vLLM wants one more block to match than it uses.
        more = "eagle" in self._config
        for end in range(tokens - tokens % size - more * size, 0, -size):
            if all(
                {*range(_first_read(end, length, window), end // length + more)} <= intact.keys()
                for (length, window), intact in groups
            ):
                return end
        return 0

    def _with_drafts(self, tokens: int) -> int:
        """A drafter that is a model keeps its drafts in the request's blocks."""
        return min(tokens + self._config.drafts * ("eagle" in self._config), self._config.length)


def check_pool(step: Step) -> None:
    if step.evicted_early:
        raise Violation(_RULE, f"blocks {step.evicted_early} were evicted ahead of older ones")
    if step.unindexed:
        raise Violation(_RULE, f"blocks {step.unindexed} are cached, and no lookup finds them")


def check_shared_blocks(step: Step) -> None:
    starts = {member: start for member, start, *_ in step.slots}
    for member, counts in step.reused:
        # A block past the hit would be written to, though it is another request's too.
        if counts != [ceil(starts[member] / length) for length, _ in step.groups]:
            raise Violation(
                _RULE, f"{member[0]} took {counts} cached blocks for {starts[member]} tokens"
            )
    for group, count in enumerate(step.common_blocks if step.tables else ()):
        firsts = {tuple(tables[group][:count]) for tables in step.tables.values()}
        if [len(blocks) for blocks in firsts] != [count]:
            raise Violation(
                _RULE, f"{count} blocks are called common to a step, whose requests have {firsts}"
            )


def _first_read(position: int, length: int, window: int | None) -> int:
    return max(0, position - window + 1) // length if window else 0
