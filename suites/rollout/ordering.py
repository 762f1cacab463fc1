"""Who gets a step's tokens, and how many."""

from .answers import Answer, Violation
from .configs import MOST_SEQUENCES, Config
from .trace import Member, Step

AFTER_A_PREEMPTION = "left out after a preemption"


class Ordering:
    def __init__(self, answers: dict[Member, Answer], config: Config) -> None:
        self._answers = answers
        self._config = config
        self._arrivals = list(dict.fromkeys(name for name, _ in answers))

    def check_started(self, step: Step, admitted: set[Member], pausing: bool) -> None:
        """The order is that of arrival, or under the priority policy that of priority."""
        config, running = self._config, [member for member, *_ in step.slots]
        adapters = {self._answers[member].request.adapter for member in running} - {None}
        # Those that have had no turn yet, and that need no free LoRA slot to have one.
        ready = [
            member
            for member in step.waiting
            if member not in admitted
            and (
                len(adapters) < config.lora_slots
                or self._answers[member].request.adapter in adapters
            )
        ]
        for member in (member for member in running if member not in admitted):
            if "structured_outputs" in self._answers[member].request.sampling:
                continue  # It waits for its grammar in a queue of its own, which goes first.
            if passed := [other for other in ready if self._rank(other) < self._rank(member)]:
                first, other = self._answers[member], self._answers[passed[0]]
                raise Violation("scheduling", f"{first} was started ahead of {other}")
        for victim in step.preempted if "priority" in config else ():
            if kept := [other for other in running if self._rank(other)[0] > self._rank(victim)[0]]:
                first, other = self._answers[victim], self._answers[kept[0]]
                raise Violation("scheduling", f"{first} was preempted, and not {other}")
        # vLLM pads a new request to the size of the drafts, so it may find no room for those.
        room = config.budget - step.tokens > config.drafts
        open_to_all = "chunked" in config and not (step.refused or pausing)
        if ready and room and open_to_all and len(step.running) < MOST_SEQUENCES:
            raise Violation(
                "scheduling", f"{self._answers[ready[0]]} waited in a step that had room"
            )

    def check_chunks(self, step: Step) -> None:
        """A prompt is cut only at the longest chunk, or where the step is full."""
        longest = self._config.longest_chunk
        is_full = step.tokens == self._config.budget
        for member, start, count, drafts in step.slots:
            answer = self._answers[member]
            is_cut = start + count < len(answer.request.prompt)
            # A request that is preempted late gives its tokens back, and nobody takes them.
            is_short = is_cut and count < longest and not (is_full or step.preempted)
            # Later releases let a request that is alone have the whole step.
            is_long = count - drafts > longest and len(step.running) + len(step.waiting) > 1
            if is_short or is_long:
                raise Violation("scheduling", f"{answer} ran a chunk of {count}, not of {longest}")

    def check_left_out(self, step: Step, reached: dict[Member, int]) -> None:
        """A running request misses a step only if that is full, or one ahead found no block."""
        gave_up = any(member in step.preempted for member, *_ in step.refused)
        if step.tokens == self._config.budget or gave_up or not step.slots:
            return
        for member in (member for member in step.running if member not in step.tables):
            answer = self._answers[member]
            # With async scheduling, its last token may be on its way.
            if reached[member] < len(answer.request.prompt) + len(answer.tokens) - 1:
                raise Violation("scheduling", f"{answer} was left out of a step that had room")

    def _rank(self, member: Member) -> tuple[int, int]:
        request = self._answers[member].request
        return request.priority, self._arrivals.index(request.name)
