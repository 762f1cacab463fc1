import re
import zipfile
from textwrap import dedent

import pytest

from vhil.contract import check, locate

PROVIDER = {
    "__init__.py": """
        from typing import TYPE_CHECKING
        __version__ = "0.10.0+cpu"
        __version_tuple__ = (0, 10, 0)
        LAZY = {"Params": ".config", "Later": ".config"}
        if TYPE_CHECKING:
            from .config import Mode, Params
        __all__ = ["Mode", "Params"]
        def __getattr__(name):
            raise AttributeError(name)
    """,
    "_C.abi3.so": "",
    "inputs/__init__.py": """
        from typing import TYPE_CHECKING
        from .prompts import Gone, Prompt
        from .more import *
        if TYPE_CHECKING:
            from .prompts import Hint
    """,
    "inputs/prompts.py": "class Prompt: ...\nclass Hint: ...",
    "inputs/more.py": "starred = 1",
    "config.py": """
        import enum
        from dataclasses import field
        import msgspec
        from pydantic.dataclasses import dataclass
        class Mode(enum.Enum):
            FULL = 1
        @dataclass
        class Config:
            model: str
            port: int = 0
            derived: int = field(init=False)
            @classmethod
            def from_args(cls, args):
                return cls(**args)
        class Params(msgspec.Struct):
            max_tokens: int = 16
    """,
    "layers.py": """
        from torch import nn
        from elsewhere import Base
        class Layer(nn.Module):
            def __init__(self, size):
                self.register_buffer("cache", None)
            def load(self, weight, name=None): ...
            def unused(self, extra=None): ...
            @property
            def size(self) -> int: ...
        class Foreign(Base): ...
        class Quant:
            def apply(self, x): ...
        class Fp8(Quant):
            block = 1
            def apply(self, x, scale=None): ...
        def FusedMoE(size): ...
        def repack(weight, bits, *, fast=False): ...
        def start(layer: Layer):
            layer.load(weight=1, name="w")
            layer.unused()
    """,
    "engine.py": """
        from abc import ABC, abstractmethod
        from collections.abc import AsyncIterator
        from vllm.config import Config
        class Output:
            def __init__(self):
                self.text, self.ids = "", []
        class Client(ABC):
            @abstractmethod
            async def sleep(self, level): ...
            @abstractmethod
            async def wake_up(self): ...
            def tasks(self):
                raise NotImplementedError
        class Engine(Client):
            config: Config
            @classmethod
            def create(cls) -> "Engine": ...
            async def sleep(self, level): ...
            async def generate(self) -> AsyncIterator[Output]:
                yield Output()
            def reset(self) -> None: ...
            async def collective_rpc(self, method, args=(), kwargs=None): ...
        def current() -> Engine: ...
    """,
    "pools/__init__.py": "from .base import Pool as PublicPool",
    "pools/base.py": "class Pool: ...",
    "pools/renamed.py": """
        from vllm.pools.base import Pool as OldPool
        class Pool(OldPool):
            aliased = 1
    """,
    "pools/exported.py": """
        from vllm.pools import (
            PublicPool as _Base,
        )
        class Exported(  # type: ignore
            _Base
        ):
            exported = 1
    """,
    "pools/assigned.py": """
        from vllm.pools import base as _base
        First = _base.Pool
        Second: TypeAlias = First
        class Assigned(Second):
            assigned = 1
    """,
    "pools/unrelated.py": """
        from vllm.layers import Quant as Pool
        class Unrelated(Pool):
            unrelated = 1
    """,
    "v1/worker/gpu_worker.py": """
        from vllm.config import Config
        class Worker:
            def __init__(self, config: Config):
                self.config = config
            def add_lora(self, request): ...
    """,
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VHIL_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def write_package():
    def write(folder, files):
        for name, text in {"__init__.py": "", **files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(dedent(text), encoding="utf-8")
        return folder

    return write


@pytest.fixture(scope="session")
def write_wheel():
    def write(folder, name, version, files, tag="py3-none-any"):
        folder.mkdir(exist_ok=True)
        path = folder / f"{name}-{version}-{tag}.whl"
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(path, "w") as wheel:
            for file, text in {"__init__.py": "raise SystemExit('ran')", **files}.items():
                wheel.writestr(f"{name}/{file}", text)
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            wheel.writestr(f"{info}/METADATA", f"{metadata}Requires-Dist: absent\n")
            wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
            wheel.writestr(f"{info}/RECORD", "")
        return path

    return write


@pytest.fixture(scope="session")
def provider(tmp_path_factory, write_package):
    return write_package(tmp_path_factory.mktemp("provider") / "vllm", PROVIDER)


@pytest.fixture(scope="session")
def compare(tmp_path_factory, write_package, provider):
    """Checks modules in one go, and gives for each (what was found, what its comments expect).

    A comment reads `# !label`, or `# !label; guard`, and may hold several.
    """

    def run(cases):
        files = {f"{name}.py": text for name, text in cases.items()}
        consumer = write_package(tmp_path_factory.mktemp("consumer") / "verl", files)
        report = check(locate(str(consumer)), locate(str(provider)))
        return {
            name: (
                {
                    (f.line, f.label, f.guard)
                    for f in report.findings
                    if f.file == f"verl/{name}.py"
                },
                {
                    (number, label, guard.strip() or None)
                    for number, line in enumerate(text.split("\n"), start=1)
                    for label, guard in re.findall(r"!([\w.()]+)(?:; ([^!]+))?", line)
                },
            )
            for name, text in cases.items()
        }

    return run
