from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from vhil import deferred_imports

from .templates import TEMPLATES

with deferred_imports():
    from . import making


@pytest.fixture
def chat_model(models: Any) -> Callable[[str], Path]:
    """The folder of a model with that template, and no weights."""

    def make(name: str) -> Path:
        template, base = TEMPLATES[name], models.get("llama").path
        arguments = template.model_type, template.special, template.jinja
        return Path(models.make(making.make_chat_model, base, *arguments).path)

    return make
