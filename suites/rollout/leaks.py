"""Finds where vLLM still keeps the id of a request that has ended.

A failure's script holds this file, so it imports nothing of vhil's.
"""

from collections import Counter, deque
from collections.abc import Collection
from typing import Any

_DEEPEST = 6


def holders_of(ids: Collection[str], root: Any) -> dict[str, int]:
    """How often each attribute that can be reached from `root` has one of `ids`."""
    found: Counter[str] = Counter()
    visited: set[int] = set()
    pending = deque([(root, "", 0)])
    while pending:
        value, holder, depth = pending.popleft()
        if isinstance(value, str):
            found[f"ids in {holder}"] += value in ids
        elif depth < _DEEPEST and id(value) not in visited:
            visited.add(id(value))
            pending += [(part, name or holder, depth + 1) for name, part in _parts(value)]
    return dict(+found)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [("", part) for pair in list(value.items()) for part in pair]
    if isinstance(value, list | tuple | set | deque):
        return [("", part) for part in list(value)]
    kind = type(value)
    if not any(base.__module__.startswith("vllm.v1.") for base in kind.__mro__):
        return []
    return [(f"{kind.__name__}.{n}", part) for n, part in getattr(value, "__dict__", {}).items()]
