"""After an engine has failed to start: whether the profile asked for what vLLM cannot give."""

import copy
import dataclasses
import traceback
from pathlib import Path
from typing import Any

from vhil.child import user_models
from vhil.child.context import current
from vhil.child.shortcuts import take_shortcuts
from vhil.core.attach import hook
from vhil.core.engine_spec import EngineSpec
from vhil.core.errors import UsageError


def check_model(spec: EngineSpec, architectures: Any) -> None:
    user_models.check(Path(spec.model), bool(spec.overrides.get("trust_remote_code")))
    known = hook("vllm:ModelRegistry").get_supported_archs()
    if not isinstance(architectures, list) or not any(name in known for name in architectures):
        raise UsageError(
            f"this vLLM lacks the architecture of {spec.model}, {architectures}. Check the profile."
        )


def refused_arguments(spec: EngineSpec) -> list[str]:
    """Those of the profile without which vLLM can build its configuration, if it cannot with."""
    take_shortcuts(eager=True)
    names = sorted(spec.from_profile & spec.overrides.keys())
    if _builds(spec, []) or not _builds(spec, names):
        return []
    return [name for name in names if _builds(spec, [name])] or names


def _builds(spec: EngineSpec, without: list[str]) -> bool:
    kept = {name: value for name, value in spec.overrides.items() if name not in without}
    spec = dataclasses.replace(spec, overrides=copy.deepcopy(kept))
    arguments = spec.arguments(current().worker.engine_arguments())
    engine_args = hook("vllm.engine.arg_utils:AsyncEngineArgs")
    own = arguments.keys() & {field.name for field in dataclasses.fields(engine_args)}
    try:
        engine_args(**{name: arguments[name] for name in own}).create_engine_config()
    except Exception:
        traceback.print_exc()
        return False
    return True
