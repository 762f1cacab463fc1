"""The generated prompts, and the reward that verl loads from this file."""

import json
import zlib
from pathlib import Path
from typing import Any


def write_prompts(path: Path, count: int) -> None:
    rows = (
        {
            "data_source": "vhil",
            "prompt": [{"role": "user", "content": f"What is {17 * index + 3} plus {index}?"}],
            "reward_model": {"ground_truth": str(18 * index + 3)},
            "extra_info": {"index": index},
        }
        for index in range(count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def compute_score(solution_str: str, **_: Any) -> float:
    """A hash of the response, so that it varies within a group whatever the model says."""
    return zlib.crc32(solution_str.encode()) / 2**32
