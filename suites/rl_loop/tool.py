"""The tool that verl loads from this file."""

import uuid

from verl.tools.function_tool import function_tool

from vhil.child.training.events import note


@function_tool
def ticket(queue: str) -> str:
    """Takes a ticket.

    Args:
        queue: Its queue.
    """
    # Unguessable, so a rollout that holds the reply must have got it from here.
    reply = uuid.uuid4().hex[:12]
    note("tool", queue=queue, reply=reply)
    return reply
