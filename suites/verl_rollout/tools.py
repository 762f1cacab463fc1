"""The tools that verl loads from this file, outside its package."""

import asyncio

from verl.tools.function_tool import function_tool


@function_tool
async def count(start: int, stop: int) -> tuple[str, float]:
    """Counts.

    Args:
        start: The first number.
        stop: The number after the last.
    """
    # So that calls made together end in another order than they began in.
    await asyncio.sleep(start % 3 / 1000)
    return " ".join(map(str, range(start, stop))), float(start)


@function_tool
def fail(reason: str) -> str:
    """Fails.

    Args:
        reason: Why.
    """
    raise RuntimeError(reason)
