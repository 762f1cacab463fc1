"""Writes a scenario as a script that needs only vLLM, and reads one back."""

import ast
import re
import textwrap
from dataclasses import asdict
from pathlib import Path
from pprint import pformat
from typing import Any

from vhil import UsageError

from .configs import MODELS, Config
from .scenario import Scenario
from .vocabulary import ORDINARY_ADDED, SPECIAL, WORDS

_HELD = (
    "making.py",
    "leaks.py",
    "cache_probe.py",
    "core_probe.py",
    "repairs.py",
    "trace.py",
    "traffic.py",
)
_MOST_BYTES = 4 << 20
_MAIN = """
async def main(folder):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    models = [folder / f"model-{seed}" for seed in MODEL_SEEDS]
    for path, seed in zip(models, MODEL_SEEDS):
        make_model(path, MODEL, seed, ENGINE["dtype"], *TOKENS)
    adapters = [folder / f"adapter-{index}" for index in range(len(ADAPTERS))]
    for path, adapter in zip(adapters, ADAPTERS):
        make_adapter(path, models[0], *adapter)
    if (speculation := ENGINE.get("speculative_config", {})).get("method") == "eagle":
        speculation["model"] = str(folder / "drafter")
        make_drafter(folder / "drafter", models[0])
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(models[0]), **ENGINE))
    traffic = Traffic(llm, [*map(str, models)], [*map(str, adapters)], LOCKSTEP)
    try:
        await traffic.start(SEED)
        for method, arguments in SCENARIO:
            await getattr(traffic, method)(**arguments)
        trace = await traffic.finish()
    finally:
        llm.shutdown()
    for name, request in trace.requests.items():
        print(f"{name}: ended={request.ended} {request.error}")
        for output in request.outputs:
            print(*filter(None, [output.prompt_logprobs]), *output.pieces, sep="\\n")
    print("left behind:", trace.leftovers)


for name in REPAIRED:
    REPAIRS[name][1](importlib.import_module(REPAIRS[name][0]))
attach_probe(importlib.import_module("vllm.v1.engine.core").EngineCoreProc)
if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
"""
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def write_script(
    finding: str,
    repaired: list[str],
    config: Config,
    scenario: Scenario,
    model_seeds: list[int],
    engine: dict[str, Any],
) -> str:
    """`engine` has all of vLLM's arguments but the model."""
    lines = [
        *textwrap.wrap(finding, 96),
        "",
        "This makes SCENARIO's calls of Traffic on a tiny random model, and prints what comes",
        "back. It needs only vLLM. Expected values are from transformers, in float32.",
    ]
    values = {
        "SCENARIO": scenario.actions,
        "ENGINE": engine,
        "SEED": scenario.seed,
        "LOCKSTEP": config.lockstep,
        "MODEL": MODELS[config.model],
        "MODEL_SEEDS": model_seeds,
        "ADAPTERS": config.adapters,
        "TOKENS": (WORDS, SPECIAL, ORDINARY_ADDED),
        "REPAIRED": repaired,
        "VHIL_CONFIG": {**asdict(config), "features": sorted(config.features)},
    }
    parts = ["\n".join(f"# {line}".rstrip() for line in lines)]
    parts += [
        f"{name} = {pformat(value, width=100, compact=True, sort_dicts=False)}"
        for name, value in values.items()
    ]
    parts.append(f"import importlib, os, tempfile\nos.environ.update({_PRIVATE})")
    for name in _HELD:
        source = Path(__file__).with_name(name).read_text("utf-8")
        parts.append(re.sub(r"(?m)^from \.\w+ import .*\n", "", source.split('"""', 2)[2]).strip())
    return "\n\n".join([*parts, _MAIN])


def read_script(path: Path) -> tuple[Config, Scenario, list[int]]:
    """Runs none of it."""
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is not a file of at most 4 MB")
        values = {
            node.targets[0].id: node.value
            for node in ast.parse(path.read_bytes()).body
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        }
        names = "VHIL_CONFIG", "SCENARIO", "SEED", "MODEL_SEEDS"
        fields, actions, seed, model_seeds = (ast.literal_eval(values[name]) for name in names)
        config = Config(**{**fields, "features": frozenset(fields["features"])})
        return config, Scenario([(str(m), dict(a)) for m, a in actions], int(seed)), model_seeds
    except (OSError, SyntaxError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"cannot replay {path}: {error!r}. Name a script that the rollout suite wrote."
        ) from None
