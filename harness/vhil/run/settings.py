"""What `vhil run` tells the pytest plugin."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from vhil.core.records import RunInfo
from vhil.profiles.schema import Profile

Tier = Literal["premerge", "nightly"]


class Settings(BaseModel):
    report_dir: Path
    target: str | None = None
    tier: Tier = "premerge"
    command: list[str] = []
    managed: bool = False
    """`vhil run` started this pytest, and will write the reports and the closing text."""
    suites: list[str] = []
    """The built-in suites and required folders that were selected, wholly or in part."""
    whole_suites: list[str] = []
    affected_suites: list[str] | None = None
    """With `--changed`, all the built-in suites that the change calls for."""
    spared: list[str] | None = None
    """With `--coverage-from`, the tests that the change cannot affect."""
    first: list[str] = []
    """Tests to run before the others, in this order."""
    coverage: bool = False
    parents: Path | None = None
    """Where to ask for warm parents, if `vhil run` holds them."""
    watching: bool = False
    quiet: bool = False
    """`vhil run` shows the progress, so only a test in trouble gets a line."""
    pytest_arguments: list[str] = []
    ray: str | None = None
    notes: list[str] = []
    selection_reasons: list[str] = []
    seed: int = 0
    shuffle: int | None = None
    reruns: int = 0
    cold: bool = False
    shard: tuple[int, int] = (1, 1)
    durations: dict[str, float] = {}
    call_seconds: float | None = None
    """In place of the profile's."""
    hooks: list[str] = []
    """Start-up hooks for every child, beside the device plugin's. `vhil prove` injects here."""
    dealt: bool = False
    """This pytest is on a node of a cluster, and runs only the tests that it is dealt."""
    profile: Profile | None = None
    """In place of the file that `target` names, which a node of a cluster does not have."""
    granted: list[str] | None = None
    """The uids of the only devices that may be leased: those that Ray gave."""
    listing: Literal["selected", "collected"] | None = None
    """This pytest only lists the tier's tests: those selected, or the deselected too."""
    config_file: Path | None = None
    """The user's pytest configuration, if this pytest runs under one."""
    assigned: dict[str, bool] | None = None
    """Where several pytests share a plan: each test that this one listed, and if it runs it."""
    done_before: int = 0
    """How many of that plan's tests the earlier pytests had."""
    one_of_several: bool = False
    """On a node: the target has other tests, under another configuration file."""
    mailbox: Path | None = None
    """Where to post facts for `run.json`. With none, this pytest holds the folder and writes it."""
    info: RunInfo | None = None
    """As the run opened."""
    logs: Path | None = None

    def encode(self) -> bytes:
        # Not pydantic's JSON, which cannot hold a path that is not UTF-8.
        return json.dumps(self.model_dump(), default=str).encode()

    @classmethod
    def decode(cls, content: bytes | str) -> "Settings":
        return cls.model_validate(json.loads(content))
