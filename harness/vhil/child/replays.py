"""Counts graph replays on the graph class itself, so that no caller can be missed."""

from collections.abc import Callable
from typing import Any

from vhil.child.context import current


def count_replays(on_replay: Callable[[], None]) -> None:
    graph_class = current().worker.graph_class()
    if graph_class is None:
        return
    launch = graph_class.replay

    def replay(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = launch(self, *args, **kwargs)
        on_replay()
        return result

    graph_class.replay = replay
