"""The tool that verl loads from this file, outside its package."""

import json
import os
import uuid
from pathlib import Path

from verl.tools.function_tool import function_tool


@function_tool
def ticket(queue: str) -> str:
    """Takes a ticket.

    Args:
        queue: Its queue.
    """
    # Unguessable, so a rollout that holds the reply must have got it from here.
    reply = uuid.uuid4().hex[:12]
    with Path(os.environ["VHIL_TRAINING_EVENTS"]).open("a") as events:
        events.write(json.dumps({"kind": "tool", "queue": queue, "reply": reply}) + "\n")
    return reply
