import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

# In a process of its own, so that pytest's never imports torch.
COMPARE = """
import dataclasses, json, shutil, sys
from pathlib import Path
from safetensors.torch import load_file, save_file
from vhil.child.tiny_models import make_tiny_model
from suites.rl_loop.checkpoints import compare

old, new = Path(sys.argv[1], "old"), Path(sys.argv[1], "new")
make_tiny_model("dense", 0, "float32", old)
shutil.copytree(old, new)
weights = {name: -tensor if name == "model.norm.weight" else tensor + (name != "lm_head.weight")
           for name, tensor in load_file(old / "model.safetensors").items()}
save_file(weights, new / "model.safetensors", {"format": "pt"})
updates = [compare(old, after, ["a", "a longer prompt"], 4) for after in (old, new)]
print(json.dumps([dataclasses.asdict(update) for update in updates]))
"""


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
@pytest.mark.slow
def test_compare_tells_a_frozen_parameter_and_a_frozen_model(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", COMPARE, tmp_path], text=True)
    same, changed = json.loads(output.splitlines()[-1])

    assert same["stale_gap"] == 0
    assert "model.norm.weight" in same["unmoved"]
    assert changed["stale_gap"] > 1
    assert changed["unmoved"] == ["lm_head.weight"]
