from collections.abc import Callable
from typing import Any

import pytest

from .configs import Config
from .player import Fixtures, Player
from .triggers import TRIGGERS, id_of


@pytest.fixture
def new_player(
    start_engine: Any,
    models: Any,
    reference: Any,
    record: Any,
    target: Any,
    seed: int,
    has_known_issue: Callable[[str], bool],
) -> Callable[..., Player]:
    """It keeps out the trigger of each fault that the profile lists, but for the one `showing`."""
    listed = [name for name in TRIGGERS if has_known_issue(id_of(name))]

    def new(config: Config, showing: str = "", **options: Any) -> Player:
        fitted = config.on(target.capabilities, target.block_size)
        known = [name for name in listed if name != showing]
        for name in known:
            fitted = TRIGGERS[name].fit(fitted)
        lacking = sorted(config.features - fitted.features)
        record.evidence(features=sorted(fitted.features), features_lacking=lacking)
        options.setdefault("model_seeds", [2 * seed, 2 * seed + 1])
        fixtures = Fixtures(start_engine, models, reference, record, target)
        return Player(fixtures, fitted, known=known, **options)

    return new
