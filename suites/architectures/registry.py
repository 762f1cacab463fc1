"""The text architectures that the installed vLLM and transformers both have.

They are read from source, since the pytest process imports neither.
"""

import ast
import importlib.util
from pathlib import Path


def text_architectures() -> dict[str, str]:
    """By vLLM's name for each, transformers' `model_type`."""
    lists = ("_TEXT_GENERATION_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
    in_vllm = [
        key.value
        for table in _assigned("vllm", "model_executor/models/registry.py", *lists)
        if isinstance(table, ast.Dict)
        for key in table.keys
        if isinstance(key, ast.Constant) and isinstance(key.value, str)
    ]
    classes = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
    pairs = [
        ast.literal_eval(node)
        for table in _assigned("transformers", "models/auto/modeling_auto.py", classes)
        for node in ast.walk(table)
        if isinstance(node, ast.Tuple)
    ]
    found = {}
    # Of two types for one class, such as llama4 and llama4_text, the later is the plain one.
    for model_type, name in pairs:
        spellings = [each for each in in_vllm if each.lower() == name.lower()]
        if spellings:
            found[name if name in spellings else spellings[0]] = model_type
    return dict(sorted(found.items()))


def lacks_a_reference(model_type: str) -> bool:
    """transformers 4 would pass over `rope_parameters`, and compute another model."""
    spec = importlib.util.find_spec("transformers")
    if not (spec and spec.origin):
        return False  # The test then fails for want of it.
    folder = Path(spec.origin).parent
    is_old = b"rope_parameters" not in (folder / "configuration_utils.py").read_bytes()
    return is_old or not (folder / "models" / model_type.removesuffix("_text")).is_dir()


def _assigned(package: str, file: str, *names: str) -> list[ast.expr]:
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin and (path := Path(spec.origin).parent / file).is_file()):
        return []
    return [
        node.value
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in names
    ]
