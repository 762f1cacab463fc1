"""All that a scenario's requests got back, and all that the engine did meanwhile.

A failure's script holds this file, so it imports nothing of vhil's.
"""

from dataclasses import dataclass, field
from typing import Any

Row = dict[int, tuple[float, int, str | None]]
"""One position's log-probability, rank and decoded text, by token."""
Member = tuple[str, int]
"""A request's name, and which of its `n` answers."""


@dataclass
class Piece:
    index: int
    tokens: list[int]
    text: str
    logprobs: list[Row] | None
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class Output:
    request_id: str
    finished: bool
    prompt: list[int]
    prompt_logprobs: list[Row] | None
    cached_tokens: int | None
    pieces: list[Piece]


@dataclass
class Request:
    name: str
    prompt: list[int]
    sampling: dict[str, Any]
    adapter: int | None
    salt: str | None
    priority: int
    slow: bool
    outputs: list[Output] = field(default_factory=list)
    ended: bool = False
    error: str = ""

    def tokens(self, index: int) -> list[int]:
        pieces = [p.tokens for output in self.outputs for p in output.pieces if p.index == index]
        whole = self.sampling.get("output_kind") != "DELTA"
        return [token for piece in (pieces[-1:] if whole else pieces) for token in piece]


@dataclass
class Step:
    slots: list[tuple[Member, int, int, int]]
    """Who ran, from which position, over how many tokens, and how many of those were drafts."""
    preempted: list[Member]
    preempted_untold: list[Member]
    """Those of them that the workers are not told of."""
    evicted: list[int]
    evicted_early: list[int]
    """Those of them that went while another cached block had been unused for longer."""
    unindexed: list[int]
    """Blocks that count as cached, and that no lookup can find."""
    waiting: list[Member]
    running: list[Member]
    groups: list[tuple[int, int | None]]
    """Each KV cache group's tokens a block, and its sliding window."""
    sparse_windows: bool
    """Whether vLLM is set to cache only some of a window's blocks."""
    tables: dict[Member, list[list[int | None]]]
    refused: list[tuple[Member, int, int, int]]
    """Who got no blocks, for how many tokens, how many it had or shared, and how many were free."""
    reused: list[tuple[Member, list[int]]]
    """Who was started from the prefix cache, and with how many blocks of each group."""
    common_blocks: list[int]
    """For each group, how many first blocks cascade attention is told that all requests share."""

    @property
    def tokens(self) -> int:
        return sum(count for _, _, count, _ in self.slots)


@dataclass
class Produced:
    member: Member
    count: int
    drafts: list[int]
    weights: int


@dataclass
class Mark:
    what: str
    request: str = ""


@dataclass
class AdapterCall:
    """Of `add_lora` or `remove_lora`, with what `list_loras` said before and after."""

    adds: bool
    lora_id: int
    before: set[int]
    result: bool
    after: set[int]


@dataclass
class Trace:
    requests: dict[str, Request] = field(default_factory=dict)
    timeline: list[Step | Produced | Mark] = field(default_factory=list)
    leftovers: dict[str, int] = field(default_factory=dict)
    adapter_calls: list[AdapterCall] = field(default_factory=list)
    overlooked: set[str] = field(default_factory=set)
    statistics: list[dict[str, Any]] = field(default_factory=list)
