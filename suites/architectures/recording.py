"""The request on which modules are compared."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from vhil import Engine, prompts

PROMPT, TOKENS = 250, 16
"""The prompt is longer than any shrunk window or unscaled context. Its answer crosses a block."""
CONTEXT = 640
EAGER: dict[str, Any] = {"enforce_eager": True, "speculative_config": None}
"""Whatever the profile says."""


def record_text(engine: Engine, seed: int) -> Any:
    return engine.record_modules(prompts(1, PROMPT, seed)[0], TOKENS)


def record_with_image(engine: Engine, seed: int) -> Any:
    """Not square, so that mixing up height and width shows."""
    config = json.loads(Path(engine.spec.model, "config.json").read_bytes())
    marks = [config[f"{name}_token_id"] for name in ("vision_start", "image", "vision_end")]
    [text] = prompts(1, PROMPT - 50, seed)
    image = np.random.default_rng(seed).integers(0, 256, (192, 256, 3), dtype=np.uint8)
    return engine.record_modules([*text[:20], *marks, *text[20:]], TOKENS, image)
